"""FASTA: a `>name` line before each sequence of letters, which may be wrapped."""

import re
from collections.abc import Iterator
from dataclasses import replace

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import chars
from spicefast.formats.source import Source, quote_excerpt

_FIRST_HEADER = re.compile(rb"(\s*;[^\r\n]*)*\s*>[^\r\n]*[\r\n]")
_RESIDUES = re.compile(rb"[A-Za-z*. \t-]*")
_COMMENT = re.compile(rb"(?m)^;.*")
_WHITESPACE = b" \t\n"


def can_read(source: Source, context: ReadContext) -> bool:
    sequence_lines = [line.strip() for line in source.lines if not line.startswith((b">", b";"))]
    return (
        bool(_FIRST_HEADER.match(source.head))
        and any(sequence_lines)
        and all(map(_RESIDUES.fullmatch, sequence_lines))
    )


def read(source: Source, context: ReadContext) -> Iterator[Dataset]:
    if not _FIRST_HEADER.match(source.head + b"\n"):
        raise DataError(
            f"{source.name}: a FASTA file starts with a `>name` line. Add one, or give --format chars."
        )
    pending: list[bytes] = []
    for block in source.iter_blocks():
        block = _COMMENT.sub(b"", block.replace(b"\r", b"\n"))
        # The last record may continue in the next block.
        complete_records, delimiter, last_record = (b"\n" + block).rpartition(b"\n>")
        if delimiter and (text := b"".join([*pending, complete_records])).strip():
            yield _parse_records(text, source.name)
        pending = [delimiter + last_record] if delimiter else [*pending, last_record]
    yield _parse_records(b"".join(pending), source.name)


def _parse_records(text: bytes, source_name: str) -> Dataset:
    records = [record.partition(b"\n") for record in text.strip().removeprefix(b">").split(b"\n>")]
    sequences = [body.translate(None, _WHITESPACE) for _, _, body in records]
    for (title, _, _), sequence in zip(records, sequences, strict=True):
        if not _RESIDUES.fullmatch(sequence):
            raise DataError(
                f"{source_name}: the record {quote_excerpt(title)} holds more than letters. Correct it."
            )
    ids = [(title.split() or [b""])[0].decode(errors="replace") or None for title, _, _ in records]
    data = chars.split_characters(b"\n".join([*sequences, b""]).decode(), keep_empty=True)
    return replace(data, ids=ids, reading={"format": "fasta"})


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    if not all(re.fullmatch(r"[A-Za-z*.-]", str(label)) for label in data.labels or ()):
        raise DataError("FASTA holds only single letters. Write .jsonl instead.")
    if any(len(str(name).split()) != 1 or str(name) != str(name).strip() for name in data.get_names()):
        raise DataError("FASTA cannot hold an id with a space. Write .jsonl instead.")
    return (f">{name}\n{''.join(row)}\n".encode() for name, row in zip(data.get_names(), data, strict=True))
