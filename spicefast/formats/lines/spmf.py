"""SPMF sequence files: items, with -1 after each itemset and -2 after each sequence."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from spicefast.data.dataset import Dataset
from spicefast.data.vocabulary import parse_integer_label
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import tokens
from spicefast.formats.lines.blocks import InvalidLineError, LineFormat, ParsedBlock
from spicefast.formats.lines.counted import split_fields
from spicefast.formats.source import Source
from spicefast_kernels.text.parse import SEPARATORS

_COMMENT_PREFIXES = (b"#", b"%", b"@")
_COMMENT = re.compile(rb"(?<![^\r\n])[#%@][^\r\n]*")
_ITEM_NAME = re.compile(rb"@ITEM=(\d+)=([^\r\n]+)")
_SAMPLE_LINES = 24
_TIMESTAMP = re.compile(r"<\d+>")


def can_read(source: Source, context: ReadContext) -> bool:
    rows = list(
        islice(
            filter(None, (split_fields(x) for x in source.lines if not x.startswith(_COMMENT_PREFIXES))),
            _SAMPLE_LINES,
        )
    )
    terminated_count = sum(
        row[-1] == b"-2" and b"-1" in row[-2:-1] + [b"-1"] * (len(row) == 1) for row in rows
    )
    # One line may be longer than the head.
    is_truncated = len(rows) == 1 and set(rows[0][1::2]) == {b"-1"}
    return (
        terminated_count * 2 > len(rows)
        or is_truncated
        or source.head.startswith((b"@CONVERTED_FROM_TEXT", b"@ITEM="))
    )


def read(source: Source, context: ReadContext) -> LineFormat:
    item_names = []
    for block in source.peek_blocks():
        item_names += _ITEM_NAME.findall(block)
        if not block.splitlines()[-1].startswith(_COMMENT_PREFIXES):
            break
    try:
        return LineFormat(
            {"format": "spmf"}, partial(_parse_block, {n.decode(): x.decode().strip() for n, x in item_names})
        )
    except UnicodeError:
        raise DataError(f"{source.name}: an item's name is not UTF-8. Save the file as UTF-8.") from None


def _parse_block(item_names: Mapping[str, str], block: bytes) -> ParsedBlock:
    parsed = tokens.tokenize_block(
        _COMMENT.sub(b"", block) if any(c in block for c in _COMMENT_PREFIXES) else block, SEPARATORS
    )
    corpus = parsed.data.corpus
    labels = tokens.decode_labels(parsed.data)
    is_terminator = np.array([label == "-2" for label in labels], bool)[corpus.symbols]
    if not is_terminator[corpus.offsets[1:] - 1].all() or np.count_nonzero(is_terminator) != len(corpus):
        raise InvalidLineError(
            "an SPMF line must end with its only -2. Restore the line, or give --format lines."
        )
    items = [None if x in ("-1", "-2") or _TIMESTAMP.fullmatch(x) else item_names.get(x, x) for x in labels]
    is_item = np.array([item is not None for item in items], bool)[corpus.symbols]
    has_multi_item_sets = (is_item[1:] & is_item[:-1]).any()
    return parsed._replace(
        data=parsed.data.relabel(items),
        notice="some itemsets have several items, which are read one after another."
        if has_multi_item_sets
        else None,
    )


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    labels = data.labels or ()
    if None in map(parse_integer_label, labels):
        if any(not label or label != str(label).strip() or set(str(label)) & set("\r\n") for label in labels):
            raise DataError("SPMF cannot hold a line break, or spaces round a symbol. Write .jsonl instead.")
        yield b"@CONVERTED_FROM_TEXT\n"
        yield from (f"@ITEM={n}={label}\n".encode() for n, label in enumerate(labels, 1))
        data = replace(data, labels=[str(n + 1) for n in range(len(labels))])
    yield from (" -1 ".join([*row, "-2\n"]).encode() for row in data)
