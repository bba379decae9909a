"""Read a candidate for the time as a whole, under every interpretation that fits it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from spicefast.data.columns import SECONDS_PER_DAY, Clock, infer_ticks_per_second, is_unix_time
from spicefast.formats.context import ReadContext
from spicefast.formats.parsing import amounts, times
from spicefast.formats.parsing.time_formats import PART_SEPARATOR, UTC_OFFSETS
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.quoting import count_byte
from spicefast.formats.tables.time_candidates import Kind, TimeCandidate
from spicefast.formats.tables.values import cast_to_string
from spicefast.options import DATE_ORDERS
from spicefast_kernels import Array

type Locator = Callable[[int], str]
"""Returns the file and the row of an index into a chunk."""

# The interpretation, and the zone, of times that are plain numbers.
_NUMBERS = "numbers"
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_NULL_TEXTS = ["NULL", "null", "None", "NA", "N/A", "NaT", "NaN", "nan", "-"]
_MICROSECONDS = {"us": 1, "ms": 1000, "day": SECONDS_PER_DAY * 10**6}
_SAMPLE_SIZE = 1000
_MAX_ROUNDING_SECONDS = 0.05
_EPOCH_SECONDS = 6e8, 4e9


class TimeProfile(NamedTuple):
    candidate: TimeCandidate
    seconds: Mapping[str, Array]
    """Each row's time, or NaN, for each plausible value of --dates, or for "" if that has no effect."""
    residuals: Array | None
    """What `seconds` has lost to rounding, if that is not always 0."""
    clock: Clock
    period: int | None
    """The seconds after which the times repeat, if they have no year or no date."""
    example: str
    error: str | None
    """The message for the first cell that is no time."""
    missing: str | None
    """The message for the first cell that is empty."""
    is_partial: bool
    """Whether some table lacks these columns."""
    varies: bool = True
    """Whether it differs between the events of some case, or may do so."""

    @property
    def has_unnamed_dates(self) -> bool:
        """Whether it holds numbers that only their size shows to be dates."""
        return self.candidate.kind is Kind.NUMBER and self.clock != "numbers"

    def get_seconds(self, dates: str = "") -> Array:
        """Fall back on any order of dates. Each keeps equal times equal, and most keep their order."""
        return self.seconds.get(dates, next(iter(self.seconds.values())))

    def select_rows(self, rows: Array) -> Self:
        residuals = None if self.residuals is None else self.residuals[rows]
        return self._replace(
            seconds={x: array[rows] for x, array in self.seconds.items()}, residuals=residuals
        )


class _Chunk(NamedTuple):
    seconds: Mapping[str, Array]
    residuals: Array | None
    zones: Mapping[str | None, int]
    """The first row of each zone."""


class TimeProfiler:
    """Takes a candidate's columns in chunks, and keeps the interpretations that fit the most cells."""

    def __init__(self, candidate: TimeCandidate, context: ReadContext) -> None:
        self.candidate = candidate
        self.row_count = 0
        self._context = context
        self._given_order = times.get_date_order(context.options.get("dates"))
        self._interpretations = [self._given_order] if self._given_order else list(DATE_ORDERS)
        self._interpretations += [_NUMBERS] * (len(candidate.names) == 1)
        if candidate.pattern:
            is_given = "dates" in context.options
            self._interpretations = [candidate.pattern, *([] if is_given else self._interpretations)]
        self._chunks: list[dict[str, Array]] = []
        self._residuals: list[tuple[int, Array]] = []
        self._zones: dict[str | None, None] = {}
        self._period: int | None = None
        self._is_duration = False
        self._is_partial = False
        self._decimal_mark: str | None = None
        self._example = ""
        self._error: str | None = None
        self._missing: str | None = None

    def add_missing(self, row_count: int, message: str) -> None:
        if row_count:
            self._is_partial = True
            self._missing = self._missing or message
            self._chunks.append(dict.fromkeys(self._interpretations, np.full(row_count, np.nan)))
            self.row_count += row_count

    def add(self, parts: Sequence[pl.Series], locate: Locator) -> None:
        if not self._interpretations or not len(parts[0]):
            self.row_count += len(parts[0])
            return
        column = _join_parts(parts)
        chunk = self._parse(column)
        failure_counts = _count_failures(chunk, column)
        if 0 not in failure_counts.values() and column.dtype == pl.String:
            column = column.replace(_NULL_TEXTS, None)
            chunk = self._parse(column)
            failure_counts = _count_failures(chunk, column)
        if column.has_nulls():
            self._record_missing(parts, int(column.is_null().arg_max() or 0), locate)
        if column.count():
            self._example = self._example or _get_text(column, _find_first_value(column))

        best = [x for x, count in failure_counts.items() if count == min(failure_counts.values())]
        failure_count = failure_counts[best[0]] if best else column.count()
        if failure_count:
            self._record_error(column, chunk.seconds[best[0]] if best else None, best, locate)
        # A column that is mostly something else is not worth the time.
        self._interpretations = best if failure_count * 2 <= len(column) else []
        self._chunks.append({name: chunk.seconds[name] for name in self._interpretations})
        if chunk.residuals is not None and chunk.residuals.any():
            self._residuals.append((self.row_count, chunk.residuals))
        if not failure_count:
            self._record_zones(column, chunk.zones, locate)
        self.row_count += len(column)

    def _parse(self, column: pl.Series) -> _Chunk:
        if not column.count():
            return _Chunk(dict.fromkeys(self._interpretations, np.full(len(column), np.nan)), None, {})
        if column.dtype.is_temporal():
            return self._convert_typed(column)
        first_row = _find_first_value(column)
        seconds: dict[str, Array] = {}
        residuals = None
        zones: dict[str | None, int] = {}
        if orders := [name for name in self._interpretations if name in DATE_ORDERS]:
            parsed = times.parse_times(
                _join_lines(column), self.candidate.parts, orders, bool(self._given_order)
            )
            seconds |= parsed.seconds
            residuals = parsed.residuals
            for format_id, time_format in enumerate(parsed.formats):
                if time_format and time_format.zone not in zones:
                    zones[time_format.zone] = int((parsed.format_ids == format_id).argmax())
                self._period = self._period or (time_format.period if time_format else None)
        if (pattern := self.candidate.pattern) in self._interpretations:
            assert pattern is not None
            texts = cast_to_string(column).str.replace_all(PART_SEPARATOR, " ", literal=True)
            seconds[pattern] = np.full(len(column), np.nan)
            seconds[pattern][texts.is_not_null()] = times.parse_with_pattern(
                texts.drop_nulls().to_list(), pattern
            )
            if np.isfinite(seconds[pattern]).sum() == column.count():
                zones = {times.get_pattern_zone(pattern, texts[first_row]): first_row}
        if _NUMBERS in self._interpretations and _NUMBER.fullmatch(_get_text(column, first_row)):
            seconds[_NUMBERS], number_residuals = self._parse_numbers(column)
            residuals = residuals if number_residuals is None else number_residuals
        return _Chunk(seconds, residuals, zones)

    def _convert_typed(self, column: pl.Series) -> _Chunk:
        self._is_duration = column.dtype in (pl.Time, pl.Duration)
        unit = "ns" if column.dtype == pl.Time else getattr(column.dtype, "time_unit", "day")
        ticks = column.to_physical().cast(pl.Int64)
        microseconds = ticks // 1000 if unit == "ns" else ticks * _MICROSECONDS[unit]
        residuals = (ticks % 1000).cast(pl.Int16).fill_null(0).to_numpy() if unit == "ns" else None
        names = [name for name in self._interpretations if name != _NUMBERS]
        zone = "UTC" if getattr(column.dtype, "time_zone", None) else None
        seconds = dict.fromkeys(names, microseconds.to_numpy() / 1e6)
        return _Chunk(seconds, residuals, {zone: _find_first_value(column)})

    def _parse_numbers(self, column: pl.Series) -> tuple[Array, Array | None]:
        numbers = column if column.dtype.is_numeric() else column.cast(pl.Int64, strict=False)
        if numbers.count() < column.count():
            self._decimal_mark = self._decimal_mark or _choose_decimal_mark(column)
            thousands_mark = "." if self._decimal_mark == "," else ","
            numbers = column.str.replace_many({thousands_mark: "", self._decimal_mark: "."})
        floats = numbers.cast(pl.Float64, strict=False)
        residuals = None
        if numbers.dtype.is_integer() and floats.max() >= 2**53:  # type: ignore[operator]
            lost = numbers.cast(pl.Int64, strict=False) - floats.cast(pl.Int64, strict=False)
            residuals = lost.fill_null(0).cast(pl.Int16).to_numpy()
        values = floats.to_numpy()
        return np.where(np.isfinite(values), values, np.nan), residuals

    def _record_missing(self, parts: Sequence[pl.Series], row: int, locate: Locator) -> None:
        if self._missing is None:
            names = [
                name
                for name, part in zip(self.candidate.names, parts, strict=True)
                if not part[row : row + 1].count()
            ]
            self._missing = (
                f"{locate(row)}: {quote_excerpt([*names, *self.candidate.names][0])} is empty. "
                "Fill it in or delete "
                "the row, name another column with --time, or keep the file's order with --time none."
            )

    def _record_error(
        self, column: pl.Series, seconds: Array | None, best: list[str], locate: Locator
    ) -> None:
        is_failure = column.is_not_null().to_numpy() & (True if seconds is None else np.isnan(seconds))
        row = int(is_failure.argmax())
        text = quote_excerpt(_get_text(column, row))
        if (best or self._interpretations) == [_NUMBERS]:
            cause = f"the time {text} is not a number, as {quote_excerpt(self._example)} is. Correct it."
        elif self._interpretations == [self.candidate.pattern]:
            cause = f"the time {text} does not fit the pattern {self.candidate.pattern!r}. Correct it."
        else:
            cause = (
                f"{text} is not a time. Correct it, give its pattern with --dates, such as '%d.%m.%Y %H:%M', "
                "or keep the file's order with --time none."
            )
        self._error = self._error or f"{locate(row)}: {cause}"

    def _record_zones(self, column: pl.Series, zones: Mapping[str | None, int], locate: Locator) -> None:
        for zone, row in zones.items():
            self._zones[zone] = None
            if len(self._zones) > 1 and not self._zones.keys() <= UTC_OFFSETS.keys():
                cause = "have a time zone and some do not" if None in self._zones else "name another zone"
                self._error = self._error or (
                    f"{locate(row)}: some times {cause}, such as {quote_excerpt(_get_text(column, row))}. "
                    "Give them all an offset such as +02:00."
                )

    def finish(self) -> TimeProfile:
        """Call it once. Numbers that are all dates too are dates."""
        trained = self._context.saved_layout.get("dates")
        names = [name for name in self._interpretations if name != _NUMBERS] or self._interpretations
        if trained in names and "dates" not in self._context.options:
            names = [trained]
        if len(names) > 1 and all(len({id(chunk[name]) for name in names}) == 1 for chunk in self._chunks):
            seconds = {"": self._concatenate(names[0])}
        else:
            seconds = {name: self._concatenate(name) for name in names}
        clock = times.get_clock(next(iter(self._zones), None), self._is_duration)
        period = None
        if names == [_NUMBERS]:
            seconds, clock = self._scale_numbers(seconds[_NUMBERS])
        elif names != [self.candidate.pattern] and self._period:
            period = self._period
            clock = "numbers"
        if len(seconds) > 1:
            seconds = {name: seconds[name] for name in times.select_plausible_orders(seconds, self._example)}

        residuals = np.zeros(self.row_count, np.int16) if self._residuals else None
        for start, chunk_residuals in self._residuals:
            assert residuals is not None
            residuals[start : start + len(chunk_residuals)] = chunk_residuals
        self._chunks.clear()
        seconds = seconds or {"": np.full(self.row_count, np.nan)}
        return TimeProfile(
            self.candidate,
            seconds,
            residuals,
            clock,
            period,
            self._example,
            self._error,
            self._missing,
            self._is_partial,
        )

    def _concatenate(self, name: str) -> Array:
        return np.concatenate([np.empty(0), *(chunk[name] for chunk in self._chunks)])

    def _scale_numbers(self, numbers: Array) -> tuple[dict[str, Array], Clock]:
        low = np.fmin.reduce(numbers, initial=np.inf)
        high = np.fmax.reduce(numbers, initial=-np.inf)
        sample = numbers[:: len(numbers) // _SAMPLE_SIZE + 1]
        known = sample[~np.isnan(sample)]
        if self._is_serial(low, high, known):
            return {times.SERIAL: times.convert_serial_dates(numbers)}, "local"
        ticks_per_second, clock = times.get_number_scale(float(np.median(known)) if len(known) else 0)
        if clock == "utc" and infer_ticks_per_second(low) != infer_ticks_per_second(high):
            # Some programs log seconds, and others milliseconds.
            seconds = numbers / 1000.0 ** (np.log10(np.fmax(numbers, 1e8) / 1e8) // 3)
            if not ((seconds < _EPOCH_SECONDS[0]) | (seconds > _EPOCH_SECONDS[1])).any():
                return {"": seconds}, clock
        numbers /= ticks_per_second
        return {"": numbers}, clock

    def _is_serial(self, low: float, high: float, sample: Array) -> bool:
        """Seconds since midnight have the range of serial dates, so more must say which these are."""
        context = self._context
        if context.options.get("dates") == times.SERIAL and self.candidate.kind.is_time:
            return not is_unix_time(high)
        if context.vocabulary is None:
            is_expected = roles.is_calendar_name(self.candidate.names[0]) or _are_fractions_of_days(sample)
        else:
            is_expected = context.saved_layout.get("dates") == times.SERIAL
        return is_expected and times.SERIAL_RANGE[0] <= low <= high < times.SERIAL_RANGE[1]


def _are_fractions_of_days(numbers: Array) -> bool:
    """Whether the fractions are whole seconds of a day, and have more digits than milliseconds would."""
    are_whole_seconds = np.abs((numbers * SECONDS_PER_DAY + 0.5) % 1 - 0.5) < _MAX_ROUNDING_SECONDS
    return bool(are_whole_seconds.all() and (numbers.round(3) != numbers).any())


def _join_parts(parts: Sequence[pl.Series]) -> pl.Series:
    if len(parts) == 1:
        return (
            parts[0]
            if parts[0].dtype.is_temporal() or parts[0].dtype.is_numeric()
            else cast_to_string(parts[0])
        )
    clocks = (
        x.dt.total_nanoseconds().cast(pl.Time, strict=False) if x.dtype == pl.Duration else x for x in parts
    )
    texts = (x.dt.to_string("%H:%M:%S%.f") if x.dtype == pl.Time else cast_to_string(x) for x in clocks)
    return pl.select(pl.concat_str(map(pl.lit, texts), separator=PART_SEPARATOR)).to_series()


def _join_lines(column: pl.Series) -> bytes:
    texts = cast_to_string(column).fill_null("")
    lines: bytes = texts.str.join("\n").cast(pl.Binary).item()
    if count_byte(lines, b"\n") >= len(texts):
        return _join_lines(texts.str.replace_all("\n", " ", literal=True))
    return lines + b"\n"


def _count_failures(chunk: _Chunk, column: pl.Series) -> dict[str, int]:
    return {x: int(np.isnan(array).sum()) - column.null_count() for x, array in chunk.seconds.items()}


def _find_first_value(column: pl.Series) -> int:
    return int(column.is_not_null().arg_max() or 0) if column.has_nulls() else 0


def _get_text(column: pl.Series, row: int) -> str:
    return str(cast_to_string(column[row : row + 1])[0]).replace(PART_SEPARATOR, " ")


def _choose_decimal_mark(column: pl.Series) -> str:
    """With no other evidence, the comma of 1,250 marks thousands only beside a number such as 950."""
    marked = column.filter(column.str.contains_any([".", ","]))
    if mark := amounts.detect_decimal_mark(marked.head(_SAMPLE_SIZE)):
        return mark
    return "," if column.str.contains(",", literal=True).all() else "."
