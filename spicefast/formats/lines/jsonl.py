"""JSON Lines, where each line is a list of symbols, an object that holds such a list, or an event."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import tokens
from spicefast.formats.lines.blocks import InvalidLineError, LineFormat, ParsedBlock
from spicefast.formats.source import Source
from spicefast.formats.tables import records
from spicefast.formats.tables.table_source import SAMPLE_ROWS, TableSource
from spicefast.options import ReadOptions
from spicefast_kernels.text.jsonl import SYMBOL_DELIMITER, extract_json_lists

_INVALID_LINE_MESSAGE = f"the line is not one whole JSON value. {records.JSON_FORMAT_HINT}"


def can_read(source: Source, context: ReadContext) -> bool:
    is_json = source.head.startswith((b'{"', b'["')) or isinstance(
        records.decode_first_line(source), list | dict
    )
    return is_json or source.named_format == "jsonl"


def read(source: Source, context: ReadContext) -> LineFormat | list[TableSource]:
    first = records.decode_first_line(source)
    sample = []
    for line in source.lines[:SAMPLE_ROWS] if type(first) is dict else ():
        with suppress(InvalidLineError, UnicodeError):
            sample.append(_decode_json(line.decode()))
    sample = sample or [first]
    if records.holds_events(records.choose_example(sample), context):
        return [
            records.open_records(source.name, "jsonl", sample, partial(_read_event_batches, source), context)
        ]
    return LineFormat(
        {"format": "jsonl"}, partial(_parse_block, context.options), supported_options={"case", "sequence"}
    )


def _decode_json(text: str) -> Any:
    try:
        return records.DECODER.decode(text)
    except (ValueError, RecursionError):
        raise InvalidLineError(_INVALID_LINE_MESSAGE) from None


def _decode_lines(lines: list[bytes]) -> list[Any]:
    # Decode all lines in one call. The null sentinels land on odd indices only if each line is one value.
    values = _decode_json(f"[{b',null,'.join(lines).decode()}]")
    if values[1::2] != [None] * (len(lines) - 1) or len(values) != max(2 * len(lines) - 1, 0):
        raise InvalidLineError(_INVALID_LINE_MESSAGE)
    return list(values[::2])


def _read_event_batches(source: Source) -> Iterator[list[Any]]:
    line_count = 0
    for block in source.iter_blocks():
        lines = [line if line.strip() else b"{}" for line in block.splitlines()]
        try:
            yield _decode_lines(lines)
        except (InvalidLineError, UnicodeError):
            for line_number, line in enumerate(lines, line_count + 1):
                try:
                    _decode_lines([line])
                except (InvalidLineError, UnicodeError):
                    raise DataError(
                        f"{source.name}, line {line_number}: this is not a JSON object. Correct it."
                    ) from None
            raise
        line_count += len(lines)


def _parse_block(options: ReadOptions, block: bytes) -> ParsedBlock:
    data = _parse_flat_block(options, block)
    if data is None:
        data = records.parse_sequences(_decode_lines(list(filter(bytes.strip, block.splitlines()))), options)
    return ParsedBlock(data, int(np.count_nonzero(np.frombuffer(block, np.uint8) == 10)))


def _parse_flat_block(options: ReadOptions, block: bytes) -> Dataset | None:
    """Fast path for lines with the first line's keys and no nesting. Return None if any line differs."""
    # The kernel stops only at a line feed, and a block may end with a carriage return.
    if not block.endswith(b"\n"):
        return None
    try:
        first = _decode_json(block[: block.index(b"\n")].decode())
        keys = records.find_id_and_sequence_keys(first, options) if isinstance(first, dict) else ("", "")
        id_key, list_key = (np.frombuffer(json.dumps(key).encode(), np.uint8) for key in keys)
        text, offsets = np.frombuffer(block, np.uint8), np.empty(len(block) // 3 + 2, np.int64)
        symbols, ids = np.empty_like(text), np.empty_like(text)
        count, symbol_bytes, id_bytes = extract_json_lists(
            text, bool(keys[0]), id_key, list_key, symbols, ids, offsets
        )
        if count < 0:
            return None
        tokenized = tokens.tokenize_block(
            symbols[:symbol_bytes].tobytes() + b"\n", bytes([SYMBOL_DELIMITER])
        ).data
        labels = _decode_json(f"[{','.join(tokens.decode_labels(tokenized))}]")
        sequence_ids = ids[:id_bytes].tobytes().decode().split("\n")[:-1] if keys[0] else None
        # `join` raises for a non-string, and `encode` for a lone surrogate.
        "".join(labels).encode()
    except (InvalidLineError, ValueError, TypeError):
        return None
    corpus = Corpus.unchecked(tokenized.corpus.symbols, offsets[: count + 1].copy(), len(labels))
    data = Dataset(corpus, labels, sequence_ids)
    # 7 and "7" are one symbol.
    return data if len(set(labels)) == len(labels) else data.relabel(labels)


def encode_json_objects(data: Dataset) -> Iterator[str]:
    data = data.as_text()
    encoded = replace(data, labels=list(map(json.dumps, data.labels or ())))
    for sequence_id, row in zip(data.get_names(), encoded, strict=True):
        yield f'{{"id": {json.dumps(sequence_id, default=str)}, "symbols": [{", ".join(row)}]}}'


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    return (f"{text}\n".encode() for text in encode_json_objects(data))
