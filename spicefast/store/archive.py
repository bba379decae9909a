"""The file format of an ArrayModel: an uncompressed zip of a manifest, arrays and member models."""

import io
import zipfile
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.data.windows import get_narrowest_dtype
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import Predictor
from spicefast.store.manifest import (
    Manifest,
    build_not_a_model_error,
    read_header,
    read_vocabulary,
    translate_decode_errors,
)
from spicefast.validation import check_invariant, check_setting
from spicefast_kernels import Array

MAGIC = b"PK\x03\x04"
MANIFEST_ENTRY = "spicefast.json"
_NETWORK_ENTRY = "network.onnx"


def write_archive(model: ArrayModel, manifest: Manifest, members: Iterable[bytes], stream: BinaryIO) -> None:
    fields = {"kind": model.KIND, "settings": model.settings, "members": len(model.members)}
    # A bare ZipInfo has a fixed date, so the same model gives the same bytes.
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(MANIFEST_ENTRY), manifest.dumps(model.method, model.vocabulary, fields)
        )
        for name, array in model.arrays.items():
            if name in model.OFFSET_ARRAYS:
                array = np.diff(array, prepend=array.dtype.type(0))
            if array.dtype.kind == "i":
                array = array.astype(
                    get_narrowest_dtype(max(int(array.max(initial=0)) + 1, -int(array.min(initial=0)))),
                    copy=False,
                )
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
                member.write(array.reshape(-1).view(np.uint8).data)
        for i, content in enumerate(members):
            archive.writestr(zipfile.ZipInfo(f"member{i}"), content)


def write_network_archive(network: bytes, method: str, stream: BinaryIO) -> None:
    """Wrap the ONNX bytes `network` in a zip, for an output path with a zip suffix."""
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(MANIFEST_ENTRY), Manifest().dumps(method, Vocabulary([]), {"kind": "network"})
        )
        archive.writestr(zipfile.ZipInfo(_NETWORK_ENTRY), network)


def read_archive(
    data: bytes, name: str, classes: Iterable[str], read_member: Callable[[bytes], tuple[Predictor, Manifest]]
) -> tuple[Predictor, Manifest]:
    """`classes` are the ArrayModels that the file may hold, as `module:name`."""
    error_types = (zipfile.BadZipFile, EOFError, RuntimeError, OSError, TokenError)
    with translate_decode_errors(name, *error_types), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if MANIFEST_ENTRY not in archive.namelist():
            raise build_not_a_model_error(name)
        # A truncated mixture would otherwise be parsed as the nested zip of one of its members.
        offset = archive.getinfo(MANIFEST_ENTRY).header_offset
        check_setting(MANIFEST_ENTRY, offset, offset == 0, "be at byte offset 0")
        # Entries are never decompressed, so none can use more memory than the file's size.
        for entry in archive.infolist():
            is_uncompressed = entry.compress_type == zipfile.ZIP_STORED
            check_setting(
                entry.filename,
                entry.compress_type,
                is_uncompressed,
                "have compression method 0 (uncompressed)",
            )
        total_size = sum(entry.file_size for entry in archive.infolist())
        check_invariant(
            total_size <= len(data),
            "its entries must total at most the file's {} bytes, got {}",
            len(data),
            total_size,
        )
        header = read_header(archive.read(MANIFEST_ENTRY), name)
        if header["kind"] == "network":
            return read_member(archive.read(_NETWORK_ENTRY))
        kind = {kind.KIND: kind for kind in map(resolve_name, classes)}[header["kind"]]
        arrays = {
            key: _view_array(key, archive.read(f"{key}.npy"), dtype) for key, dtype in kind.ARRAYS.items()
        }
        arrays |= {key: np.cumsum(arrays[key], dtype=kind.ARRAYS[key]) for key in kind.OFFSET_ARRAYS}
        members = [read_member(archive.read(f"member{i}"))[0] for i in range(header["members"])]
        vocabulary = read_vocabulary(header)
        model = kind(str(header["method"]), vocabulary, arrays, header["settings"], members).validate()
        return model, Manifest.from_header(header)


def _view_array(name: str, data: bytes, dtype: str) -> Array:
    """View a .npy entry without copying. `np.load` would allocate the size that its header declares."""
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, is_fortran_order, stored_dtype = np.lib.format.read_array_header_1_0(stream)
    is_castable = stored_dtype.kind == np.dtype(dtype).kind and np.can_cast(stored_dtype, dtype)
    check_setting(name, stored_dtype.str, is_castable, "have dtype {} or a narrower one of that kind", dtype)
    check_invariant(not is_fortran_order, "array {} must be in C order, got Fortran order", name)
    return np.frombuffer(data, stored_dtype, offset=stream.tell()).reshape(shape)
