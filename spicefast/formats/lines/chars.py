"""One sequence per line, with one symbol per character."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import LineFormat, ParsedBlock
from spicefast.formats.source import Source
from spicefast.formats.tables import delimited
from spicefast.formats.tables.table_source import TableSource


def can_read(source: Source, context: ReadContext) -> bool:
    """Match only for a character model, unless the text has spaces that are not in its vocabulary."""
    is_spaced = b" " in source.head.strip() and not context.compute_known_fraction(" ")
    return context.saved_layout.get("format") in ("chars", "fasta") and not is_spaced


def read(source: Source, context: ReadContext) -> LineFormat | list[TableSource]:
    if "sequence" in context.options:
        return delimited.read(source, context)
    # If no line has an interior space, trailing spaces are accidental and are stripped.
    has_spaces = any(b" " in line.strip() for line in source.lines) or bool(
        context.compute_known_fraction(" ")
    )
    return LineFormat({"format": "chars"}, partial(_parse_block, has_spaces))


def _parse_block(has_spaces: bool, block: bytes) -> ParsedBlock:
    text = unicodedata.normalize("NFC", block.decode())
    text = text if has_spaces or " " not in text else re.sub(r"(?<! ) +(?=[\r\n])", "", text)
    return ParsedBlock(split_characters(text), block.count(b"\n"))


def split_characters(text: str, keep_empty: bool = False) -> Dataset:
    code_points = np.frombuffer(text.encode("utf-32-le"), "<i4")
    is_end = (code_points == 10) | (code_points == 13)
    ends = np.flatnonzero(is_end)
    code_points = code_points[~is_end]
    offsets = np.append(0, ends - np.arange(len(ends)))
    is_present = np.bincount(code_points, minlength=1) > 0
    symbols = (np.cumsum(is_present, dtype=np.int32) - 1)[code_points]
    labels = np.flatnonzero(is_present).tolist()
    offsets = offsets if keep_empty else offsets[np.diff(offsets, prepend=-1) > 0]
    return Dataset(Corpus.unchecked(symbols, offsets, len(labels)), list(map(chr, labels)))


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    if any(len(str(label)) != 1 or label in ("\r", "\n") for label in data.labels or ()):
        raise DataError("Not every symbol is a single character. Write .jsonl instead.")
    if " " in (data.labels or ()) and not any(" " in "".join(row).strip() for row in data.slice(0, 20)):
        raise DataError("Spaces that stand only at the ends of lines would be lost. Write .jsonl instead.")
    return ("".join(row).encode() + b"\n" for row in data)
