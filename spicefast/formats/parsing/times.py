"""Parse many times at once, under each order of day, month and year."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY, Clock, infer_ticks_per_second, is_unix_time
from spicefast.formats.parsing import time_formats
from spicefast.formats.parsing.time_formats import DIGITS_TO_ZERO, UTC_OFFSETS, Field, Part, TimeFormat
from spicefast.formats.source import quote_excerpt
from spicefast.options import DATE_ORDERS
from spicefast.parallel.forks import require_polars
from spicefast_kernels import Array
from spicefast_kernels.text import dates

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE)
SERIAL = "serial"
"""The value of --dates for a spreadsheet's day numbers."""
SERIAL_RANGE = 32_874, 54_789
"""The serial dates of 1990 and 2050."""

# From 1989 to 2103, in seconds, milliseconds, microseconds or nanoseconds.
_EPOCH = re.compile(r"([6-9]\d{8}|[1-3]\d{9})(\d{3}){0,3}(\.\d+)?")
_SERIAL_OF_1970 = 25_569
# A time with no year counts from the start of this leap year.
_DEFAULT_YEAR = 2000
_DEFAULT_YEAR_HOURS = int(datetime(_DEFAULT_YEAR, 1, 1, tzinfo=UTC).timestamp()) // 3600
_MAX_SPAN_RATIO = 10
_ALWAYS_PLAUSIBLE_SPAN = 2 * 365 * SECONDS_PER_DAY
# Python's `strptime` is faster than Polars for up to this many texts.
_MAX_STRPTIME_COUNT = 64
_PYTHON_PATTERN = re.compile(r"([^%]|%[aAbBcdfGHIjmMpSuUVwWxXyYzZ%])*")


class ParsedTimes(NamedTuple):
    seconds: dict[str, Array]
    """For each order that fits some shape, with NaN for a text that does not fit. Equal arrays are shared."""
    residuals: Array | None
    """The nanoseconds past the last whole microsecond."""
    format_ids: Array
    formats: Sequence[TimeFormat | None]


def parse_times(
    lines: bytes, parts: tuple[Part, ...], orders: Sequence[str], is_order_given: bool
) -> ParsedTimes:
    """Each of the `lines` is one time, and ends with a line feed."""
    format_ids, shapes = _number_shapes(lines.translate(DIGITS_TO_ZERO))
    line_lengths, tables, formats = _build_tables(shapes, parts, tuple(orders), is_order_given)
    seconds: dict[str, Array] = {}
    residuals = None
    for names, table in tables:
        array, residuals = dates.parse_lines(np.frombuffer(lines, np.uint8), format_ids, line_lengths, table)
        seconds |= dict.fromkeys(names, array)
    return ParsedTimes(seconds, residuals, format_ids, formats)


def join_lines(texts: Sequence[str]) -> bytes:
    """Return the `lines` of `parse_times`."""
    return "".join([text.replace("\n", " ") + "\n" for text in texts]).encode(errors="replace")


def _number_shapes(shapes: bytes) -> tuple[Array, tuple[bytes, ...]]:
    first_line = shapes[: shapes.index(b"\n") + 1]
    line_count = len(shapes) // len(first_line)
    if shapes == first_line * line_count:
        return np.zeros(line_count, np.int32), (first_line[:-1],)
    ids = defaultdict[bytes, int](count().__next__)
    return np.fromiter(map(ids.__getitem__, shapes.split(b"\n")[:-1]), np.int32), tuple(ids)


@lru_cache(64)
def _build_tables(
    shapes: tuple[bytes, ...], parts: tuple[Part, ...], orders: tuple[str, ...], is_order_given: bool
) -> tuple[Array, list[tuple[list[str], Array]], list[TimeFormat | None]]:
    """Return the shapes' lengths, each distinct kernel table with its orders, and a format for each shape."""
    tables: dict[bytes, tuple[list[str], Array]] = {}
    any_formats: list[TimeFormat | None] = [None] * len(shapes)
    for order in orders:
        formats = [time_formats.infer_format(x.decode(), parts, order, is_order_given) for x in shapes]
        if any(formats):
            table = np.array(list(map(_list_fields, formats)), np.int64)
            tables.setdefault(table.tobytes(), ([], table))[0].append(order)
            any_formats = [old or new for old, new in zip(any_formats, formats, strict=True)]
    return np.array(list(map(len, shapes))), list(tables.values()), any_formats


def _list_fields(time_format: TimeFormat | None) -> list[Field]:
    """With no format, the month is 0, which the kernel rejects."""
    fields = {}
    if time_format is not None:
        fields = {dates.MONTH: Field(constant=1), dates.DAY: Field(constant=1), **time_format.fields}
        if time_format.period:
            offset = fields.get(dates.OFFSET_HOURS, Field())
            fields[dates.YEAR] = Field(constant=_DEFAULT_YEAR)
            fields[dates.OFFSET_HOURS] = offset._replace(constant=offset.constant + _DEFAULT_YEAR_HOURS)
    return [fields.get(index, Field()) for index in range(dates.FIELD_COUNT)]


def select_plausible_orders(seconds: Mapping[str, Array], example: str) -> list[str]:
    """Drop the orders that misplace a two-digit year, which spreads a log of weeks over decades."""
    spans = {order: np.fmax.reduce(array) - np.fmin.reduce(array) for order, array in seconds.items()}
    other_spans = [span for order, span in spans.items() if order != "year-first"]
    # With dots, the year seldom comes first.
    is_dotted = re.match(r"\d\d\.\d\d\.\d\d(?!\d)", example)
    if is_dotted and other_spans and spans.get("year-first", -1) * _MAX_SPAN_RATIO >= min(other_spans):
        del spans["year-first"]
    max_span = max(_MAX_SPAN_RATIO * min(spans.values()), _ALWAYS_PLAUSIBLE_SPAN)
    return [order for order, span in spans.items() if not span > max_span]


def describe_ambiguous_date(example: str, orders: Sequence[str]) -> str:
    options = ", or ".join(f"--dates {order}" for order in orders)
    return f"dates such as {quote_excerpt(example)} can be read two ways. Give {options}."


def get_date_order(dates_option: str | None) -> str | None:
    """Return the order of day, month and year that a value of --dates implies."""
    if dates_option is None or dates_option in DATE_ORDERS:
        return dates_option
    letters = "".join(re.findall("%([dmy])", re.sub("%[bB]", "%m", dates_option).replace("%Y", "%y")))
    return {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}.get(letters)


def get_clock(zone: str | None, has_period: bool = False) -> Clock:
    """A zone whose offset is unknown, such as IST, leaves the time as it is on the wall clock."""
    return "numbers" if has_period else "utc" if zone in UTC_OFFSETS else "local"


def is_epoch(text: str) -> bool:
    return bool(_EPOCH.fullmatch(text))


def get_number_scale(number: float) -> tuple[float, Clock]:
    """Return the ticks per second and the clock of a time that is a number."""
    return infer_ticks_per_second(number), "utc" if is_unix_time(number) else "numbers"


def convert_serial_dates(days: Array) -> Array:
    """A spreadsheet keeps no more than milliseconds."""
    return np.asarray(np.round((days - _SERIAL_OF_1970) * SECONDS_PER_DAY, 3))


def get_pattern_zone(pattern: str, example: str) -> str | None:
    """Return "UTC" if times in a user's `pattern` are instants. No other zone's offset is applied to them."""
    has_offset = re.search(r"%([#:]*z|[s+])", pattern)
    return "UTC" if has_offset or re.search(r"\d ?(Z|UTC|GMT)$", example) else None


def parse_with_pattern(texts: Sequence[str], pattern: str) -> Array:
    """Return seconds, or NaN. Python's `strptime` defines `pattern`, and Polars is used where they agree."""
    prefix = ""
    if not re.search("%[YyCGFDcxs+]", pattern):
        prefix = f"{_DEFAULT_YEAR} "
        pattern = f"%Y {pattern}"
    if not _PYTHON_PATTERN.fullmatch(pattern):
        return _parse_with_polars(texts, prefix, pattern)
    # Polars counts a fraction in nanoseconds unless it follows a point.
    if len(texts) > _MAX_STRPTIME_COUNT and "%f" not in pattern.replace(".%f", ""):
        seconds = _parse_with_polars(texts, prefix, pattern)
        step = len(texts) // _MAX_STRPTIME_COUNT
        expected = [_parse_with_python(prefix + text, pattern) for text in texts[::step]]
        if np.array_equal(seconds[::step], expected) and not np.isnan(seconds).any():
            return seconds
    by_text = {text: _parse_with_python(prefix + text, pattern) for text in set(texts)}
    return np.array([by_text[text] for text in texts], np.float64)


def _parse_with_python(text: str, pattern: str) -> float:
    with suppress(ValueError, OverflowError, re.error):
        time = datetime.strptime(text, pattern)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return np.nan


def _parse_with_polars(texts: Sequence[str], prefix: str, pattern: str) -> Array:
    require_polars()
    import polars as pl

    if not re.search("%[mbBhjFDcxs+]", pattern):
        prefix = f"01 01 {prefix}"
        pattern = f"%m %d {pattern}"
    column = pl.Series(texts, dtype=pl.String)
    column = prefix + column if prefix else column
    translated = pattern.replace(".%f", "%.f").replace("%z", "%#z")
    try:
        times = column.str.to_datetime(translated, strict=False, time_unit="us", cache=False)
    except pl.exceptions.PolarsError:
        return np.full(len(texts), np.nan)
    return np.asarray(times.to_physical().to_numpy() / 1e6)
