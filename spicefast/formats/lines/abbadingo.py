"""Abbadingo files: a `count alphabet_size` header, then `label length s1 ... sn` lines."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.vocabulary import parse_integer_label
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import tokens
from spicefast.formats.lines.blocks import InvalidLineError, LineFormat, ParsedBlock
from spicefast.formats.lines.counted import detect_counted_format, read_header, split_fields
from spicefast.formats.source import Source
from spicefast_kernels.text.parse import SEPARATORS


def can_read(source: Source, context: ReadContext) -> bool:
    return detect_counted_format(source, context) == "abbadingo"


def read(source: Source, context: ReadContext) -> LineFormat:
    return LineFormat(
        {"format": "abbadingo"}, partial(_parse_block, context.purpose == "answer"), read_header(source)
    )


def _parse_block(keeps_negatives: bool, block: bytes) -> ParsedBlock:
    parsed = tokens.tokenize_block(block, SEPARATORS)
    corpus = parsed.data.corpus
    labels = tokens.decode_labels(parsed.data)
    numbers = np.array(
        [-1 if x == "-1" else -2 if (n := parse_integer_label(x)) is None else n for x in labels]
    )
    starts = corpus.offsets[:-1]
    lengths = corpus.lengths - 2
    if (lengths < 0).any() or (np.abs(class_labels := numbers[corpus.symbols[starts]]) > 1).any():
        raise InvalidLineError("a line must start with a label (1, 0 or -1) and a length. Correct the line.")
    if (numbers[corpus.symbols[starts + 1]] != lengths).any():
        declared_length = labels[corpus.symbols[1]][:20]
        raise InvalidLineError(
            f"the line promises {declared_length} symbol{'s' * (declared_length != '1')} "
            f"and has {lengths[0]}. Correct or restore the line."
        )
    symbols = np.delete(corpus.symbols, np.append(starts, starts + 1))
    offsets = np.append(0, np.cumsum(lengths))
    kept = Corpus.unchecked(symbols, offsets, corpus.bound).select((class_labels != 0) | keeps_negatives)
    skipped_count = len(corpus) - len(kept)
    notice = "left out {count:,} negative string{s}." if skipped_count else None
    return ParsedBlock(
        Dataset(kept, labels).without_unused_labels(), parsed.line_feeds, skipped_count, notice
    )


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    labels = [str(label).encode() for label in data.labels or ()]
    if any(split_fields(label) != [label] or len(label.splitlines()) > 1 for label in labels):
        raise DataError("Abbadingo cannot hold a symbol with a space or a comma. Write .jsonl instead.")
    yield f"{len(data)} {len(labels)}\n".encode()
    yield from (" ".join(["1", str(len(row)), *row]).encode() + b"\n" for row in data)
