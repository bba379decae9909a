"""Read the file that `--only` names, which has one symbol per line."""

import os
from collections.abc import Iterable

from spicefast.data.dataset import Label, normalize_label_text
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.formats.results.output import END_LABEL
from spicefast.formats.source import Source
from spicefast.store.files import PathLike

type AllowedSymbols = PathLike | Iterable[Label | None] | None

_PADDING_CHARACTERS = " \t;,"


def list_symbol_files(only: AllowedSymbols) -> list[PathLike]:
    return [only] if isinstance(only, str | os.PathLike) else []


def read_allowed_labels(only: AllowedSymbols, vocabulary: Vocabulary) -> frozenset[Label | None] | None:
    """Return the labels of a file or a collection. None stands for END."""
    if not isinstance(only, str | os.PathLike):
        return None if only is None else frozenset(only)

    def is_known(text: str) -> bool:
        return vocabulary.ids[text] != vocabulary.unk_id

    text = normalize_label_text(b"".join(Source(only).iter_chunks()).decode(errors="replace"))
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip(_PADDING_CHARACTERS)]
    labels = [line if is_known(line) else _clean_label(line) for line in lines]
    if not any(x == END_LABEL or is_known(x) for x in labels):
        # A file with no known symbol probably has the wrong layout. Python collections are not checked.
        if not labels:
            raise UsageError("--only has no symbols. Give those that may be ranked, one a line.")
        raise UsageError(
            "--only has no symbol that was seen in training. Give one a line, with no other column."
        )
    return frozenset(None if x == END_LABEL and not is_known(x) else x for x in labels if x)


def _clean_label(line: str) -> str:
    """Remove the empty cells and quotes that a spreadsheet adds, and the `.0` that pandas adds."""
    cell = line.strip(_PADDING_CHARACTERS)
    cell = cell[1:-1].replace('""', '"') if cell[:1] == cell[-1:] == '"' else cell
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell
