"""Save a predictor and its manifest to one file, and load them from it."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Placement, resolve_device
from spicefast.errors import DataError, UsageError
from spicefast.options import Device, Precision
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import Predictor
from spicefast.store import archive
from spicefast.store.files import PathLike, atomic_write, check_output, check_suffix
from spicefast.store.manifest import Manifest
from spicefast.validation import check_invariant

_MAX_DEPTH = 4
_ZIP_SUFFIXES = (".zip", ".npz")


def is_model_file(path: PathLike) -> bool:
    """An ONNX file starts with the tag of its IR version. A workbook is also a zip, but has no manifest."""
    with Path(path).open("rb") as stream:
        header = stream.read(64)
    return header.startswith(b"\x08") or (
        header.startswith(archive.MAGIC) and archive.MANIFEST_ENTRY.encode() in header
    )


def check_model_output(path: PathLike, inputs: Sequence[PathLike], method: str, is_network: bool) -> None:
    check_output(path, inputs)
    check_suffix(path, f"a model of method {method}", *[".onnx"] * is_network, *_ZIP_SUFFIXES)


def save_model(predictor: Predictor, manifest: Manifest, path: PathLike) -> None:
    with atomic_write(path) as stream:
        if not isinstance(predictor, ArrayModel) and Path(path).suffix.lower() in _ZIP_SUFFIXES:
            archive.write_network_archive(
                serialize_model(predictor, manifest), predictor.describe()["method"], stream
            )
        else:
            _write_model(predictor, manifest, stream)


def serialize_model(predictor: Predictor, manifest: Manifest) -> bytes:
    _write_model(predictor, manifest, stream := io.BytesIO())
    return stream.getvalue()


def _write_model(predictor: Predictor, manifest: Manifest, stream: BinaryIO) -> None:
    if isinstance(predictor, ArrayModel):
        archive.write_archive(
            predictor, manifest, (serialize_model(x, Manifest()) for x in predictor.members), stream
        )
    else:
        from spicefast.store import onnx_file

        stream.write(onnx_file.serialize_network(cast(Any, predictor).network, manifest))


def can_save(predictor: Predictor) -> bool:
    if isinstance(predictor, ArrayModel):
        return all(map(can_save, predictor.members))
    from spicefast.engine.network import Network

    return isinstance(getattr(predictor, "network", None), Network)


class ModelFile(NamedTuple):
    """All that another process needs to open a model."""

    content: bytes
    name: str
    classes: Iterable[str]
    """The ArrayModels that it may hold, as `module:name`."""
    vocabulary: Vocabulary | None = None
    """The labels of a user's own classifier."""

    def open(self, device: Device, precision: Precision) -> tuple[Placement, Manifest]:
        # GPU results are verified against a CPU reference in fp32.
        is_reference = resolve_device(device, precision) == "cuda" and precision == "auto"
        predictor, manifest = self._open_on_cpu("fp32" if is_reference else precision)
        return Placement(predictor, device, precision), manifest

    def _open_on_cpu(self, precision: Precision) -> tuple[Predictor, Manifest]:
        def read_model(data: bytes, depth: int = 0) -> tuple[Predictor, Manifest]:
            check_invariant(
                depth <= _MAX_DEPTH, "its members must be nested at most {} deep, got {}", _MAX_DEPTH, depth
            )
            if data.startswith(archive.MAGIC):
                return archive.read_archive(
                    data, self.name, self.classes, lambda member_data: read_model(member_data, depth + 1)
                )

            from spicefast.engine.classifier import Classifier
            from spicefast.engine.cpu import open_engine
            from spicefast.engine.network import Network
            from spicefast.store import onnx_file

            content, manifest = onnx_file.parse_onnx_model(data, self.name)
            if isinstance(content, Network):
                return open_engine(content, precision), manifest
            check_invariant(
                not depth,
                "a member must be a spicefast network with a valid checksum, got another ONNX graph",
            )
            if precision not in ("auto", "fp32"):
                raise UsageError(f"{self.name} runs as it was saved. Leave the precision on auto.")
            if isinstance(content, onnx_file.ExportedOnnxModel):
                from spicefast.store.exported import open_exported

                return open_exported(content, self.name, self.classes), manifest
            labels = content.vocabulary or (
                None
                if (user_vocabulary := self.vocabulary) and user_vocabulary.is_numeric
                else self.vocabulary
            )
            return Classifier(content.model, self.name, labels), manifest

        predictor, manifest = read_model(self.content)
        if (user_vocabulary := self.vocabulary) is not None and user_vocabulary != predictor.vocabulary:
            if manifest.format_version:
                raise UsageError(f"{self.name} holds another vocabulary. Leave out --vocabulary.")
            # An integer symbol is its own output index, so the maximum must be the last index before END.
            if (max_id := int(user_vocabulary.numbers.max())) != len(predictor.vocabulary) - 1:
                raise DataError(
                    f"{self.name} has {predictor.vocabulary.output_size:,} outputs, and symbols up to "
                    f"{max_id:,} need {max_id + 2:,}. Export one for each number from 0, and one for END."
                )
        if precision == "int8" and not _has_network(predictor):
            method = predictor.describe()["method"]
            raise UsageError(
                f"This {method} model has no network to run in int8. Leave the precision on auto."
            )
        return predictor, manifest


def _has_network(predictor: Predictor) -> bool:
    return not isinstance(predictor, ArrayModel) or any(map(_has_network, predictor.members))
