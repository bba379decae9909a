"""The manifest that every model file contains."""

import json
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from spicefast.data.dataset import Label
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError, UnavailableError, UsageError
from spicefast.validation import check_setting

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Manifest:
    """A model's metadata, separate from its predictor. Both the zip and the ONNX format store it."""

    reading: Mapping[str, Any] = field(default_factory=dict)
    """The options with which the training data was read."""
    detector: Mapping[str, Any] | None = None
    """The anomaly detector, in its stored form."""
    choice: Mapping[str, Any] | None = None
    """The model that `compact` selected, and the scores on which the selection was based."""
    cut_short_by: str | None = None
    format_version: int | None = FORMAT_VERSION
    """The format version of the source file, or None for a model that spicefast did not create."""
    ends_with: Sequence[int] = ()
    """The ids of the symbols that finish a case, if the user named them."""
    waits: Mapping[str, Any] | None = None
    """The serialised table of waiting times between symbols, if the training data had timestamps."""
    reads_silence: bool = False
    """Whether predictions are conditioned by default on the time elapsed since the last event."""
    training_sample: Mapping[str, Any] | None = None
    """Hashes by which `evaluate` recognises the training data."""

    @property
    def is_interrupted(self) -> bool:
        return self.cut_short_by == "Ctrl-C"

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Manifest":
        notes = header["notes"]
        field_values = {
            name: field_type(notes[key]) for name, (key, field_type) in _STORED_FIELDS.items() if key in notes
        }
        return cls(**field_values, format_version=header["format_version"])

    def dumps(self, method: str, vocabulary: Vocabulary, fields: Mapping[str, Any]) -> str:
        """Return the file's JSON header. `fields` are the entries specific to the predictor's type."""
        notes = {key: value for name, (key, _) in _STORED_FIELDS.items() if (value := getattr(self, name))}
        header = {"format_version": FORMAT_VERSION, "method": method, **fields, "notes": notes}
        return json.dumps({**header, "vocabulary": encode_labels(vocabulary)}, separators=(",", ":"))


# Maps each Manifest field to its key in the header's "notes" and its type.
_STORED_FIELDS: dict[str, tuple[str, Any]] = {
    "choice": ("compact", dict),
    "detector": ("surprise", dict),
    "reading": ("reading", dict),
    "cut_short_by": ("cut_short_by", str),
    "ends_with": ("ends_with", list),
    "waits": ("waits", dict),
    "reads_silence": ("reads_silence", bool),
    "training_sample": ("training_sample", dict),
}


def encode_labels(vocabulary: Vocabulary) -> list[Any]:
    if set(map(type, vocabulary.labels)) <= {str, int}:
        return list(vocabulary.labels)
    labels = list(map(_encode_label, vocabulary.labels))
    texts = [x for x in labels if isinstance(x, str)]
    if len(set(texts)) < len(texts):
        raise DataError("Two symbols have the same text, and could not be told apart in a file. Rename one.")
    return labels


def _encode_label(label: Label) -> Any:
    """Keep Python literals. Store any other object as `str(label)`, which still matches it on lookup."""
    if type(label) in (str, int):
        return label
    with suppress(ValueError, SyntaxError):
        if type(label) in (tuple, float, bool, bytes) and literal_eval(repr(label)) == label:
            return {"literal": repr(label)}
    return str(label)


def read_vocabulary(header: Mapping[str, Any]) -> Vocabulary:
    labels = header["vocabulary"]
    check_setting("vocabulary", labels, isinstance(labels, list), "be a list")
    return Vocabulary(x if type(x) in (str, int) else literal_eval(x["literal"]) for x in labels)


def read_header(text: str | bytes, name: str) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(text)
    version = header["format_version"]
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{name}: the model has format version {version}, and this spicefast reads up to "
            f"{FORMAT_VERSION}. Upgrade spicefast."
        )
    check_setting("format_version", version, version >= 1, "be at least 1")
    return header


class ModelFileError(DataError):
    """A model file is damaged, too new, or not a spicefast model."""


@contextmanager
def translate_decode_errors(name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert decoding errors and `error_types` to a ModelFileError that reports `name` as damaged."""
    error_types += (
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
        RecursionError,
        SyntaxError,
        MemoryError,
    )
    try:
        yield
    except error_types as error:
        if (
            isinstance(error, ModelFileError | UsageError | UnavailableError)
            and type(error) not in error_types
        ):
            raise
        cause = str(error).removesuffix(".") if type(error) is ValueError else "it cannot be decoded"
        raise ModelFileError(
            f"{name}: the model is damaged or cut short: {cause}. Copy it again, or train it again."
        ) from error


def build_not_a_model_error(name: str) -> ModelFileError:
    return ModelFileError(
        f"{name}: not a spicefast model. Give a file that `spicefast train` wrote, or an ONNX classifier."
    )
