"""Find the fields of a time in its shape, which is its text with every digit replaced by 0."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.options import DATE_ORDERS
from spicefast_kernels.text import dates
from spicefast_kernels.text.dates import DAY, HALF_DAY, HOUR, MINUTE, MONTH, NANOSECOND, SECOND, YEAR

PART_SEPARATOR = "\x1f"
"""Joins the cells of a time that is spread over several columns."""
DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
UTC_OFFSETS = {
    name: hours
    for hours, names in {
        -8: "PST",
        -7: "PDT MST",
        -6: "MDT CST",
        -5: "CDT EST",
        -4: "EDT",
        0: "UTC GMT WET",
        1: "WEST BST CET MEZ",
        2: "CEST MESZ EET",
        3: "EEST",
        10: "AEST",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for name in names.split()
}

_MAX_LENGTH = 100
_FIELD_ORDERS = dict(
    zip(DATE_ORDERS, [(DAY, MONTH, YEAR), (MONTH, DAY, YEAR), (YEAR, MONTH, DAY)], strict=True)
)
_MONTH_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:length]: i for i, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)}
_IGNORED_WORD = re.compile(
    r"(mon|tue|wed|thu|fri|sat|sun)([a-z]*day|s|rs?)?|t|at|of|st|nd|rd|th|uhr|[年月日년월일]"
)
_COLON_CLOCK = re.compile(
    r"(?<!0)(?P<hour>00?):(?P<minute>00?)(:(?P<second>00?)((?P<mark>[.,:])(?P<fraction>0+))?)?(?!0)"
)
_CLOCK_AFTER_DATE = re.compile(
    r"(0{8}|0{6}|0{1,4}([-/._])\w{1,9}\2(0000|00?))[T _-](?P<hour>00?)"
    r"([.h-]?(?P<minute>00)([.m-]?(?P<second>00)((?P<mark>[.,]?)(?P<fraction>0+))?)?)?(?!0)"
)
_AFTER_CLOCK = re.compile(
    r"(\s?(?P<half_day>[AaPp])\.?[Mm]\b\.?)?"
    r"( ?(?P<name>(?i:utc|gmt)|[A-Z]{3,5}\b|[A-Z][a-z]+/\w+)?"
    r"(?P<offset>[Zz]\b|(?P<sign>[+-])(?P<hours>00?)(:?(?P<minutes>00))?(?!0))?)"
    r"( ?\[\w+/\w+\]| \([A-Za-z ]+\)| [A-Z]{3,5}$)?"
)
_DIGITS = re.compile(r"(?P<whole>0+)([.,](?P<fraction>0+))?")
_MARKED_DATE = re.compile(r"(?!0\.0+\.00?$)0{1,4}([-/.])\w{1,9}\1(0{2,4})(?![-/.0])")
_DISTINCT_CLOCK = re.compile(r"0:00|0{6}[T _-]0{6}|0{8}T0{4}")


class Part(Enum):
    """What a column contributes to a time. The value is its first field, its last, and its digit count."""

    TIMESTAMP = YEAR, SECOND, 0
    DATE = YEAR, DAY, 0
    MONTH_AND_DAY = MONTH, DAY, 0
    CLOCK = HOUR, SECOND, 0
    HHMM = HOUR, MINUTE, 4
    HHMMSS = HOUR, SECOND, 6
    YEAR_ONLY = YEAR, YEAR, 4
    MONTH_ONLY = MONTH, MONTH, 2
    DAY_ONLY = DAY, DAY, 2
    HOUR_ONLY = HOUR, HOUR, 2
    MINUTE_ONLY = MINUTE, MINUTE, 2
    SECOND_ONLY = SECOND, SECOND, 2
    MILLISECOND = NANOSECOND, NANOSECOND, 3
    MICROSECOND = NANOSECOND, NANOSECOND, 6
    AM_PM = HALF_DAY, HALF_DAY, 0

    # Enum's own hash is a Python function, and parts are keys for every live event.
    __hash__ = object.__hash__

    def __init__(self, first_field: int, last_field: int, digit_count: int) -> None:
        self.first_field = first_field
        self.last_field = last_field
        self.digit_count = digit_count


class Field(NamedTuple):
    """Its value is `int(text[start:stop]) * scale + constant`."""

    start: int = 0
    stop: int = 0
    scale: int = 1
    constant: int = 0


class TimeFormat(NamedTuple):
    fields: Mapping[int, Field]
    zone: str | None = None
    """A zone's name, or "UTC" for any offset."""

    @property
    def period(self) -> int | None:
        """The seconds after which these times repeat, if they have no year or no date."""
        if YEAR in self.fields:
            return None
        return SECONDS_PER_DAY * (365 if MONTH in self.fields else 1)


def get_shape(text: str) -> str:
    return text.encode(errors="replace").translate(DIGITS_TO_ZERO).decode()


def looks_like_time(text: str) -> bool:
    """Whether `text` is clearly a date, a time of day or both. A number is not, nor is a month alone."""
    return len(text) <= _MAX_LENGTH and _is_time_shape(get_shape(text))


@lru_cache(1024)
def _is_time_shape(shape: str) -> bool:
    if "0" not in shape or (shape.isalnum() and "T" not in shape):
        return False
    if _MARKED_DATE.match(shape):
        return True
    time_format = infer_format(shape, (Part.TIMESTAMP,), DATE_ORDERS[0])
    if time_format is None:
        return False
    # Three numbers with other marks between them may as well be three symbols.
    has_month_name = time_format.fields.get(MONTH, Field()).constant > 0
    return bool(_DISTINCT_CLOCK.search(shape)) or (has_month_name and YEAR in time_format.fields)


@lru_cache(1 << 13)
def infer_format(
    shape: str, parts: tuple[Part, ...], order: str, is_order_given: bool = False
) -> TimeFormat | None:
    """Return the format of `shape` with its date in `order`, or None. The positions count UTF-8 bytes.

    Unless `is_order_given`, only the spellings that are customary for that order are accepted.
    """
    cells = shape.split(PART_SEPARATOR)
    if len(cells) != len(parts) or max(map(len, cells)) > _MAX_LENGTH:
        return None
    fields: dict[int, Field] = {}
    zone = None
    cell_start = 0
    for cell, part in zip(cells, parts, strict=True):
        cell_format = _infer_cell_format(cell, part, order, is_order_given)
        if cell_format is None:
            return None
        # A spreadsheet adds midnight to a date, and its own first day to a time of day.
        drops_clock = len(parts) > 1 and part.last_field <= DAY
        drops_date = len(parts) > 1 and part.first_field >= HOUR
        for index, field in cell_format.fields.items():
            if index == dates.IS_COMPACT or not (drops_date if index <= DAY else drops_clock):
                fields[index] = field._replace(
                    start=cell_start + len(cell[: field.start].encode()),
                    stop=cell_start + len(cell[: field.stop].encode()),
                )
        zone = zone if drops_clock else cell_format.zone or zone
        cell_start += len(cell.encode()) + 1
    return TimeFormat(fields, zone)


def _infer_cell_format(cell: str, part: Part, order: str, is_order_given: bool) -> TimeFormat | None:
    if part is Part.AM_PM:
        half_day = {"am": dates.AM, "pm": dates.PM}.get(cell.lower().replace(".", ""))
        return TimeFormat({HALF_DAY: Field(constant=half_day)}) if half_day else None
    if part is Part.MONTH_ONLY and cell.lower() in MONTHS:
        return TimeFormat({MONTH: Field(constant=MONTHS[cell.lower()])})
    digits = _DIGITS.fullmatch(cell)
    if digits and part is not Part.MONTH_AND_DAY:
        fields = _split_number(digits, part) if part.digit_count else _split_compact(digits, part, order)
        return None if fields is None else TimeFormat(fields)

    clock = _COLON_CLOCK.search(cell) or _CLOCK_AFTER_DATE.match(cell)
    if clock is None:
        fields = _find_date(cell, order, is_order_given, may_lack_year=part is Part.MONTH_AND_DAY)
        return TimeFormat(fields) if fields and part.first_field < HOUR else None
    clock_format, clock_stop = _read_clock(clock)
    clock_start = clock.start("hour")
    without_clock = cell[:clock_start] + " " * (clock_stop - clock_start) + cell[clock_stop:]
    fields = _find_date(without_clock, order, is_order_given, may_lack_year=True)
    return None if fields is None else TimeFormat({**fields, **clock_format.fields}, clock_format.zone)


def _get_fraction(match: re.Match[str]) -> dict[int, Field]:
    if not match["fraction"]:
        return {}
    start, stop = match.span("fraction")
    digit_count = min(stop - start, 9)
    # After a colon, the digits count milliseconds, and may lack their leading zeros.
    decimal_count = max(digit_count, 3) if match.groupdict().get("mark") == ":" else digit_count
    return {NANOSECOND: Field(start, start + digit_count, 10 ** (9 - decimal_count))}


def _read_clock(clock: re.Match[str]) -> tuple[TimeFormat, int]:
    """Also return the index at which the clock and its zone end."""
    groups = {HOUR: "hour", MINUTE: "minute", SECOND: "second"}
    fields = {index: Field(*clock.span(name)) for index, name in groups.items() if clock[name]}
    fields |= _get_fraction(clock)
    suffix = _AFTER_CLOCK.match(clock.string, clock.end())
    assert suffix is not None
    if suffix["half_day"]:
        fields[HALF_DAY] = Field(constant=dates.PM if suffix["half_day"] in "Pp" else dates.AM)
    zone = "UTC" if suffix["offset"] else suffix["name"] and suffix["name"].upper()
    fields[dates.OFFSET_HOURS] = Field(constant=UTC_OFFSETS.get(zone, 0))
    for index, name in (dates.OFFSET_HOURS, "hours"), (dates.OFFSET_MINUTES, "minutes"):
        if suffix[name]:
            fields[index] = Field(*suffix.span(name), scale=int(f"{suffix['sign']}1"))
    return TimeFormat(fields, zone), suffix.end()


def _lay_out(widths: Mapping[int, int], start: int, stop: int) -> dict[int, Field]:
    """Align adjacent fields with `stop`, because a number loses its leading zeros."""
    fields = {}
    for index, width in reversed(list(widths.items())):
        fields[index] = Field(max(stop - width, start), max(stop, start))
        stop -= width
    return fields


def _split_number(digits: re.Match[str], part: Part) -> dict[int, Field] | None:
    width = len(digits["whole"])
    if width > part.digit_count:
        return None
    if part.first_field == NANOSECOND:
        return {NANOSECOND: Field(0, width, 10 ** (9 - part.digit_count))}
    indices = range(part.first_field, part.last_field + 1)
    fields = _lay_out(dict.fromkeys(indices, part.digit_count // len(indices)), 0, width)
    return fields | _get_fraction(digits) if part.last_field == SECOND else fields


def _split_date_digits(order: str, year_width: int, start: int, stop: int) -> dict[int, Field]:
    widths = {index: year_width if index == YEAR else 2 for index in _FIELD_ORDERS[order]}
    return _lay_out(widths, start, stop) | {dates.IS_COMPACT: Field(constant=1)}


def _split_compact(digits: re.Match[str], part: Part, order: str) -> dict[int, Field] | None:
    """Split a date with no punctuation, such as 31012024 or 202401311000."""
    stop = len(digits["whole"])
    width = stop + stop % 2
    if width == 6 and part is Part.DATE:
        return _split_date_digits(order, 2, 0, stop) if stop == 6 or order != "year-first" else None
    if width not in (8, 12, 14):
        return None
    date_stop = stop - (width - 8)
    clock_widths = dict.fromkeys([HOUR, MINUTE, SECOND][: (width - 8) // 2], 2)
    date_fields = _split_date_digits(order, 4, 0, date_stop)
    return date_fields | _lay_out(clock_widths, date_stop, stop) | _get_fraction(digits)


def _find_date(text: str, order: str, is_order_given: bool, may_lack_year: bool) -> dict[int, Field] | None:
    """Return no fields if `text` is blank, and None if it is no date."""
    fields = {}
    for word in re.findall(r"[^\W\d_]+", text.lower()):
        if word in MONTHS:
            fields[MONTH] = Field(constant=MONTHS[word])
        elif not _IGNORED_WORD.fullmatch(word):
            return None
    spans = [number.span() for number in re.finditer("0+", text)]
    widths = [stop - start for start, stop in spans]
    if not fields and widths == [8]:
        return _split_date_digits(order, 4, *spans[0])
    if not fields and widths == [6] and may_lack_year:
        return _split_date_digits(order if is_order_given else "year-first", 2, *spans[0])

    indices = [index for index in _FIELD_ORDERS[order] if index not in fields]
    if not spans:
        return fields
    if len(spans) == len(indices) - 1 and 4 in widths:
        indices = [YEAR if width == 4 else MONTH for width in widths]
    elif len(spans) == len(indices) - 1 and (fields or may_lack_year):
        indices.remove(YEAR)
    elif widths[0] == 4:
        indices.sort()
    elif order == "year-first" and not is_order_given and widths != [2, 2, 2]:
        return None
    if len(set(indices)) != len(spans):
        return None
    for index, span, width in zip(indices, spans, widths, strict=True):
        if width not in ((2, 4) if index == YEAR else (1, 2)):
            return None
        fields[index] = Field(*span)
    return fields
