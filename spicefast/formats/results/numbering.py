"""`vocabulary.json`: the list of labels that the ids in `windows.npy` index."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from spicefast.data.dataset import Label
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast.store.files import PathLike, atomic_write
from spicefast.store.manifest import encode_labels, read_vocabulary

VOCABULARY_FILE_NAME = "vocabulary.json"


def load_vocabulary(source: PathLike | Vocabulary | Iterable[Label]) -> Vocabulary:
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, Vocabulary) else Vocabulary(source)
    try:
        return read_vocabulary({"vocabulary": json.loads(Path(source).read_bytes())})
    except (ValueError, LookupError, TypeError, SyntaxError, RecursionError):
        raise DataError(
            f"{source} is not a JSON list of distinct labels. "
            f"Give the {VOCABULARY_FILE_NAME} that `build-windows` wrote."
        ) from None


def save_vocabulary(vocabulary: Vocabulary, path: PathLike) -> None:
    with atomic_write(path) as stream:
        stream.write(json.dumps(encode_labels(vocabulary)).encode() + b"\n")
