"""One JSON document: an array of sequences or of events, or an object from ids to sequences."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import jsonl
from spicefast.formats.lines.blocks import InvalidLineError
from spicefast.formats.source import NOT_UTF8_MESSAGE, Source
from spicefast.formats.tables import names as roles
from spicefast.formats.tables import records
from spicefast.formats.tables.table_source import SAMPLE_ROWS, TableSource

_NESTED_ARRAY = re.compile(rb"\s*\[\s*(\[\s*[\"\d\]-]|\{\s*\")")
# The first line ends before its value does.
_MULTILINE_VALUE = re.compile(rb"\s*(\[\s*[\r\n]\s*[\"\d\[{]|\{\s*[\r\n]\s*\"|\{\"[^\r\n]*[,\[{]\s*[\r\n])")
_WHITESPACE = re.compile(r"\s*")


def can_read(source: Source, context: ReadContext) -> bool:
    if _NESTED_ARRAY.match(source.head) or _MULTILINE_VALUE.match(source.head):
        return True
    is_one_line = sum(map(bool, map(bytes.strip, source.lines))) == 1
    return (
        is_one_line
        and type(first := records.decode_first_line(source)) is dict
        and _extract_items(first, context) is not None
    )


def read(source: Source, context: ReadContext) -> Iterator[TableSource | Dataset]:
    values = []
    for document in _decode_documents(source):
        is_single_sequence = type(document) is list and document and type(document[0]) not in (list, dict)
        items = (
            _extract_items(document, context)
            if type(document) is dict
            else None
            if is_single_sequence
            else document
        )
        values += items if type(items) is list else [document]
    if not values:
        raise DataError(f"{source.name}: the file has no sequences. Add at least one.")
    if (
        type(first_row := values[0]) is list
        and all(type(x) is str for x in first_row)
        and roles.is_header(first_row, context)
    ):
        rows = values[1:] or [{}]
        values = [dict(zip(first_row, row, strict=False)) if type(row) is list else row for row in rows]
    if records.holds_events(records.choose_example(values[:SAMPLE_ROWS]), context):
        yield records.open_records(source.name, "json", values[:SAMPLE_ROWS], lambda: [values], context)
        return
    try:
        data = records.parse_sequences(values, context.options)
    except InvalidLineError as error:
        raise DataError(f"{source.name}: {error}") from None
    except UnicodeError:
        raise DataError(f"{source.name}: {NOT_UTF8_MESSAGE}") from None
    yield replace(data.normalize_labels(), reading={"format": "json"})


def _decode_documents(source: Source) -> Iterator[Any]:
    """A file may hold several concatenated documents, as `jq` prints them."""
    try:
        text, position = b"".join(source.iter_chunks()).decode(), 0
        while (position := _WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            document, position = records.DECODER.raw_decode(text, position)
            yield document
    except json.JSONDecodeError as error:
        raise DataError(
            f"{source.name}, line {error.lineno}: the JSON is damaged or cut short. Correct it."
        ) from None
    except UnicodeError:
        raise DataError(f"{source.name}: {NOT_UTF8_MESSAGE}") from None
    except RecursionError:
        raise DataError(f"{source.name}: the JSON is nested too deep. Flatten it.") from None


def _extract_items(document: dict[str, Any], context: ReadContext) -> list[Any] | None:
    """Return the sequences or events in an object, or None if it is itself one."""
    lists = [value for value in document.values() if type(value) is list]
    # A column-oriented table, as pandas writes it.
    columns = [[*x.values()] if type(x) is dict else x for x in document.values() if type(x) in (list, dict)]
    if (
        len(columns) == len(document)
        and len(set(map(len, columns))) == 1
        and roles.is_header([*document], context)
    ):
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if len(lists) == len(document) > 1 and "sequence" not in context.options and "symbols" not in document:
        return [{"id": name, "events": row} for name, row in document.items()]
    # An envelope, such as {"count": 2, "data": [...]}. A case with its events has an id beside them.
    nested_lists = [value for value in lists if value and type(value[0]) in (list, dict)]
    scalar_keys = [key for key, value in document.items() if type(value) is not list]
    has_id = (
        roles.find_conventional_columns(scalar_keys, "case") or context.options.get("case") in scalar_keys
    )
    return nested_lists[0] if len(nested_lists) == 1 and not has_id else None


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    yield from (
        f"{',' if index else '['}\n{text}".encode()
        for index, text in enumerate(jsonl.encode_json_objects(data))
    )
    yield b"\n]\n"
