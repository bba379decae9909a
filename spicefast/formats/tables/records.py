"""Decoded JSON values as sequences, or as the rows of an event table."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import InvalidLineError
from spicefast.formats.source import Source
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.nesting import choose_event_list
from spicefast.formats.tables.table_source import SAMPLE_ROWS, Chunk, TableSource
from spicefast.options import ReadOptions

# Numbers keep their source text. Python writes a missing number as NaN, which is decoded as null.
DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
JSON_FORMAT_HINT = 'Write each sequence as ["a", "b"] or as {"id": "x", "symbols": ["a", "b"]}.'
_SEQUENCE_KEYS = ("symbols", "sequence", "tokens", "events", "activities", "prefix")


def decode_first_line(source: Source) -> Any:
    """Return the first line decoded as a JSON array or object, or None."""
    if not source.head.lstrip().startswith((b"[", b"{")):
        return None
    line = next(x for block in source.peek_blocks() for x in block.splitlines() if x.strip())
    try:
        return DECODER.decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def flatten_object(value: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested objects' values under keys such as `a.b`."""
    if not prefix and dict not in map(type, value.values()):
        return value
    flat: dict[str, Any] = {}
    for key, inner in value.items():
        flat |= flatten_object(inner, f"{prefix}{key}.") if type(inner) is dict else {prefix + key: inner}
    return flat


def _find_list_keys(record: dict[str, Any], of_objects: bool) -> list[str]:
    return [
        key for key, x in record.items() if type(x) is list and bool(x and type(x[0]) is dict) == of_objects
    ]


def choose_example(values: Sequence[Any]) -> Any:
    """Return the first value that has no empty list, because an empty list does not show what it holds."""
    return next((x for x in values if type(x) is not dict or [] not in x.values()), values[0])


def holds_events(example: Any, context: ReadContext) -> bool:
    """Whether values like `example` are events or hold lists of events, rather than lists of symbols."""
    if type(example) is not dict or "sequence" in context.options:
        return False
    record = flatten_object(example)
    list_keys = _find_list_keys(record, False)
    scalar_keys = [key for key, value in record.items() if type(value) is not list]
    if "symbols" in map(str.lower, list_keys):
        return False
    return roles.has_event_columns(scalar_keys, context) or not any(
        roles.is_sequence_name(key, scalar_keys) for key in list_keys
    )


def find_id_and_sequence_keys(row: dict[str, Any], options: ReadOptions) -> tuple[str, str]:
    """Return the flattened keys of a sequence's id, which may be empty, and of its symbols."""
    record = flatten_object(row)
    names = list(record)
    keys_by_lowercase = {key.lower(): key for key in record}
    if "sequence" in options:
        list_keys = [names[roles.require_column(names, options["sequence"], "sequence", "its keys")]]
    else:
        list_keys = [
            keys_by_lowercase[key]
            for key in _SEQUENCE_KEYS
            if key in keys_by_lowercase and type(record[keys_by_lowercase[key]]) is list
        ][:1]
        list_keys = list_keys or [key for key, value in record.items() if type(value) is list]
    if len(list_keys) != 1:
        raise InvalidLineError(
            f"the object has {len(list_keys)} lists. Name the list of symbols with --sequence."
        )
    if "case" in options:
        return names[roles.require_column(names, options["case"], "case", "its keys")], list_keys[0]
    scalar_keys = [key for key in names if key != list_keys[0]]
    return keys_by_lowercase.get("id") or next(
        (scalar_keys[i] for i in roles.find_conventional_columns(scalar_keys, "case")), ""
    ), list_keys[0]


def parse_sequences(values: list[Any], options: ReadOptions) -> Dataset:
    """Each value is a list of symbols, or an object that holds one."""
    rows = list(values)
    ids = [None] * len(values)
    key_cache = dict[tuple[str, ...], tuple[str, str]]()
    for i, row in enumerate(values):
        if type(row) is dict:
            keys = tuple(record := flatten_object(row))
            id_key, symbols_key = key_cache.get(keys) or key_cache.setdefault(
                keys, find_id_and_sequence_keys(row, options)
            )
            ids[i], rows[i] = record.get(id_key), record[symbols_key]
    try:
        if set(map(type, rows)) - {list} or set(map(type, ids)) - {str, type(None)}:
            raise TypeError
        data = Dataset.from_sequences(rows)
        # `join` raises for a non-string, and `encode` for a lone surrogate.
        "".join([*(data.labels or ()), *filter(None, ids)]).encode()  # type: ignore[list-item]
    except TypeError:
        raise InvalidLineError(f"symbols and ids must be strings or numbers. {JSON_FORMAT_HINT}") from None
    return replace(data, ids=None if ids.count(None) == len(ids) else ids)


def open_records(
    source_name: str,
    format: str,
    sample: list[Any],
    batches: Callable[[], Iterable[list[Any]]],
    context: ReadContext,
) -> TableSource:
    """Each value is either an event, or a case with a list of event objects."""
    objects = [flatten_object(value) for value in sample if type(value) is dict]
    scalar_keys = [key for key, value in next(iter(objects), {}).items() if type(value) is not list]
    event_lists: dict[str, list[str]] = {}
    for record in objects:
        for key in _find_list_keys(record, True):
            event_lists.setdefault(key, list(flatten_object(record[key][0], f"{key}.")))
    event_list_key = choose_event_list(scalar_keys, event_lists, context, source_name)

    def extract_events(value: Any, row: int) -> Iterator[dict[str, Any]]:
        if type(value) is not dict:
            raise DataError(
                f"{source_name}, row {row}: this is not a JSON object, as the first is. Correct it."
            )
        record = flatten_object(value)
        if event_list_key is None or not record:
            yield record
            return
        for event in record.get(event_list_key) or ():
            yield record | flatten_object(event if type(event) is dict else {}, f"{event_list_key}.")

    rows = [event for value in sample if type(value) is dict for event in extract_events(value, 0)][
        :SAMPLE_ROWS
    ]
    names = list(
        {
            key: None
            for row in rows
            for key, value in row.items()
            if type(value) is not list or roles.is_time_related(key)
        }
    )

    def read_chunks(indices: list[int]) -> Iterator[Chunk]:
        import polars as pl

        row_count = 0
        for values in batches():
            numbered_events = [
                (row, event)
                for row, value in enumerate(values, row_count + 1)
                for event in extract_events(value, row)
            ]
            texts = [
                [_convert_to_text(event.get(names[i]), source_name, row) for row, event in numbered_events]
                for i in indices
            ]
            yield Chunk(
                [pl.Series(column, dtype=pl.String) for column in texts], [row for row, _ in numbered_events]
            )
            row_count += len(values)

    return TableSource(
        source_name,
        {"format": format},
        names,
        [[str(x) if type(x := row.get(key)) is list else x for key in names] for row in rows if row],
        read_chunks,
    )


def _convert_to_text(value: Any, source_name: str, row_number: int) -> str | None:
    if value is None or (type(value) is str and value.isascii()):
        return value
    try:
        return json.dumps(value) if type(value) is bool else value.encode().decode()
    except (AttributeError, UnicodeError):
        raise DataError(
            f"{source_name}, row {row_number}: a case, activity or time is not a string or a number. "
            "Correct it."
        ) from None
