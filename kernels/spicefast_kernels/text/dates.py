"""Convert dates in text to seconds, given the position of each field in each format."""

import numpy as np

from spicefast_kernels import Array, inline, kernel

YEAR, MONTH, DAY, HOUR, MINUTE, SECOND, NANOSECOND = range(7)
OFFSET_HOURS, OFFSET_MINUTES, HALF_DAY, IS_COMPACT = range(7, 11)
FIELD_COUNT = 11
AM = 1
PM = 2
_START, _STOP, _SCALE, _CONSTANT = range(4)
_ZERO = ord("0")
_FIRST_YEAR_OF_LAST_CENTURY = 70


@inline
def _count_days(year: int, month: int, day: int) -> int:
    """Return the days since 1970. Years are counted from March, which puts the leap day last."""
    march_year = year - (month <= 2)
    leap_days = march_year // 4 - march_year // 100 + march_year // 400
    return 365 * march_year + leap_days + (153 * ((month + 9) % 12) + 2) // 5 + day - 719_469


@inline
def _is_valid(values: Array) -> bool:
    year = values[YEAR]
    month = values[MONTH]
    day = values[DAY]
    # Digits with no separators are more likely a number than a date outside 1900 to 2099.
    is_year = 1900 <= year < 2100 if values[IS_COMPACT] else year >= 1
    is_day = 1 <= day <= 28 or (
        day > 28 and _count_days(year, month, day) < _count_days(year + month // 12, month % 12 + 1, 1)
    )
    is_hour = values[HOUR] < 24 or (values[HOUR] == 24 and values[MINUTE] + values[SECOND] == 0)
    is_clock = is_hour and values[MINUTE] < 60 and values[SECOND] <= 60 and values[NANOSECOND] < 10**9
    return bool(is_year and 1 <= month <= 12 and is_day and is_clock)


@kernel
def parse_lines(text: Array, format_ids: Array, line_lengths: Array, formats: Array) -> tuple[Array, Array]:
    """Return each line's seconds since 1970, or NaN, and its nanoseconds past the last whole microsecond.

    text: uint8, the lines, each with one byte after it.
    format_ids: (lines,), each line's index into the next two arrays.
    line_lengths: (formats,), in bytes.
    formats: (formats, FIELD_COUNT, 4). A field is `digits[start:stop] * scale + constant`.
    """
    seconds = np.full(len(format_ids), np.nan)
    residuals = np.zeros(len(format_ids), np.int16)
    values = np.empty(FIELD_COUNT, np.int64)
    line_start = 0
    for row in range(len(format_ids)):
        format_id = format_ids[row]
        for field in range(FIELD_COUNT):
            number = 0
            for index in range(formats[format_id, field, _START], formats[format_id, field, _STOP]):
                number = number * 10 + text[line_start + index] - _ZERO
            values[field] = number * formats[format_id, field, _SCALE] + formats[format_id, field, _CONSTANT]
        line_start += line_lengths[format_id] + 1

        if formats[format_id, YEAR, _STOP] - formats[format_id, YEAR, _START] == 2:
            values[YEAR] += 1900 if values[YEAR] >= _FIRST_YEAR_OF_LAST_CENTURY else 2000
        if values[HALF_DAY] and values[HOUR] <= 12:
            values[HOUR] = values[HOUR] % 12 + 12 * (values[HALF_DAY] == PM)
        if _is_valid(values):
            days = _count_days(values[YEAR], values[MONTH], values[DAY])
            hours = days * 24 + values[HOUR] - values[OFFSET_HOURS]
            minutes = hours * 60 + values[MINUTE] - values[OFFSET_MINUTES]
            microseconds = (minutes * 60 + values[SECOND]) * 10**6 + values[NANOSECOND] // 1000
            seconds[row] = microseconds / 1e6
            residuals[row] = values[NANOSECOND] % 1000
    return seconds, residuals
