"""Write an event log as XES (IEEE 1849)."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING
from xml.sax.saxutils import quoteattr

import numpy as np

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.source import quote_excerpt
from spicefast.parallel.forks import require_polars

if TYPE_CHECKING:
    import polars as pl

NAME_KEY = "concept:name"
NOT_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_TRACES_PER_BLOCK = 1 << 12
_EXTENSIONS = {
    "concept": "Concept",
    "time": "Time",
    "org": "Organizational",
    "lifecycle": "Lifecycle",
    "cost": "Cost",
}
# These extensions define only strings.
_TEXT_PREFIXES = ("concept:", "org:", "lifecycle:")


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    labels = [_format_element("string", NAME_KEY, str(label)) for label in data.labels or ()]
    event_columns, trace_columns = _build_columns(data)
    yield _format_header([NAME_KEY, *(column.name for column in (*event_columns, *trace_columns))])
    for start in range(0, len(data), _TRACES_PER_BLOCK):
        part = data.slice(start, start + _TRACES_PER_BLOCK)
        events = [labels[symbol] for symbol in part.corpus.symbols.tolist()]
        events = _append_elements(events, event_columns, int(data.corpus.offsets[start]))
        traces = [_format_element("string", NAME_KEY, str(name)) for name in part.get_names(start)]
        traces = _append_elements(traces, trace_columns, start)
        for trace, (low, high) in zip(traces, pairwise(part.corpus.offsets.tolist()), strict=True):
            body = b"".join(b"<event>%s</event>\n" % event for event in events[low:high])
            yield b"<trace>%s\n%s</trace>\n" % (trace, body)
    yield b"</log>\n"


def _format_header(keys: list[str]) -> bytes:
    lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        '<log xes.version="1849-2016" xes.features="" xmlns="http://www.xes-standard.org/">',
    ]
    lines += [
        f'<extension name="{name}" prefix="{prefix}" uri="http://www.xes-standard.org/{prefix}.xesext"/>'
        for prefix, name in _EXTENSIONS.items()
        if any(key.startswith(f"{prefix}:") for key in keys)
    ]
    return "\n".join([*lines, ""]).encode()


def _format_element(kind: str, key: str, text: str) -> bytes:
    if NOT_XML.search(key + text):
        raise DataError(f"XML cannot hold {quote_excerpt(text)}. Write .jsonl instead.")
    return f"<{kind} key={quoteattr(key)} value={quoteattr(text)}/>".encode()


def _append_elements(elements: list[bytes], columns: list["pl.Series"], start: int) -> list[bytes]:
    """Add to each of the `elements` its values in the `columns`, from row `start` on."""
    for column in columns:
        from spicefast.formats.tables.values import format_iso_datetimes

        dtype = column.dtype
        kind = (
            "date"
            if dtype.is_temporal()
            else "int"
            if dtype.is_integer()
            else "float"
            if dtype.is_float()
            else "string"
        )
        kind = "string" if column.name.startswith(_TEXT_PREFIXES) else kind
        texts = format_iso_datetimes(column.slice(start, len(elements))).cast(str).to_list()
        formatted = {x: b"" if x is None else _format_element(kind, column.name, x) for x in set(texts)}
        elements = [element + formatted[text] for element, text in zip(elements, texts, strict=True)]
    return elements


def _build_columns(data: Dataset) -> tuple[list["pl.Series"], list["pl.Series"]]:
    """Return the columns of the events, and those of the traces."""
    if data.corpus.columns is None:
        return [], []
    require_polars()
    from spicefast.formats.tables.event_table import build_time_and_attribute_columns

    # The time extension's key must hold a date.
    time_key = "time:timestamp" if data.schema.has_dates else "time"
    lengths = data.corpus.lengths
    first_rows = data.corpus.offsets[:-1]
    event_columns = []
    trace_columns = []
    for column in build_time_and_attribute_columns(data, time_key, [NAME_KEY]):
        column = _convert_dates(column, data.reading.get("dates"))
        key = column.name.removeprefix("case:")
        if key not in (column.name, NAME_KEY) and column.gather(first_rows.repeat(lengths)).equals(column):
            trace_columns.append(
                column.extend_constant(None, 1).gather(np.where(lengths, first_rows, len(column))).alias(key)
            )
        else:
            event_columns.append(column)
    return event_columns, trace_columns


def _convert_dates(column: "pl.Series", dates: str | None) -> "pl.Series":
    """Give a column of text the type of dates, if that is what it holds."""
    import polars as pl

    from spicefast.data.columns import to_datetime64
    from spicefast.formats.parsing.attributes import parse_dates

    if column.dtype != pl.String:
        return column
    texts = column.drop_nulls().unique()
    if (parsed := parse_dates(texts.to_list(), dates)) is None:
        return column
    times = pl.Series(to_datetime64(np.array(parsed.seconds), "us")).dt.replace_time_zone(
        "UTC" if parsed.clock == "utc" else None
    )
    return column.replace_strict(texts, times)
