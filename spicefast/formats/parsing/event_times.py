"""Read the times of single events, for trackers, `watch` and options. A bad one leaves the others valid."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple, get_args

import numpy as np

from spicefast.data.columns import (
    CLOCK_NAMES,
    SECONDS_PER_DAY,
    Clock,
    is_missing,
    is_unix_time,
    to_unix_seconds,
)
from spicefast.errors import DataError, UsageError
from spicefast.formats.parsing import times
from spicefast.formats.parsing.time_formats import PART_SEPARATOR, Part
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables.names import is_date_name
from spicefast.options import DATE_ORDERS
from spicefast_kernels import Array

type ClockCheck = Callable[[Clock | None], None]
"""Raises DataError for a kind of time that the model cannot read."""
type _Result = tuple[float, Clock | None] | str
"""A time's seconds and clock, or an error message."""

_NO_TIME = math.nan, None


class EventTimes(NamedTuple):
    seconds: list[float]
    """NaN for an event with no time, or with an error."""
    clock: Clock | None
    errors: dict[int, str]
    """The message for each index whose time is unreadable, or of a kind that the model refuses."""


class TimeReader:
    def __init__(
        self, trained: Mapping[str, Any], dates: str | None = None, check_clock: ClockCheck = lambda _: None
    ) -> None:
        """`trained` is the `Layout` of the model's training data, and `dates` is the user's --dates."""
        self._given_dates = dates
        self._dates: str | None = dates or trained.get("dates")
        self._order = times.get_date_order(self._dates)
        is_date = any(map(is_date_name, trained.get("time", ())[:1]))
        self._default_parts = (Part.DATE if is_date else Part.TIMESTAMP,)
        self._clock_errors: dict[Clock | None, str] = {}
        for clock in get_args(Clock.__value__):
            try:
                check_clock(clock)
            except DataError as error:
                self._clock_errors[clock] = str(error)

    def read(self, values: Sequence[Any], all_parts: Sequence[tuple[Part, ...]] | None = None) -> EventTimes:
        """`values` may hold dates, datetimes, numbers, missing values, and text.

        `all_parts` says for each text what its cells hold, if it may be joined from several.
        """
        results = list(map(_read_typed, values))
        indices_by_parts: dict[tuple[Part, ...], list[int]] = defaultdict(list)
        for index, result in enumerate(results):
            if result is None:
                indices_by_parts[all_parts[index] if all_parts else self._default_parts].append(index)
        for parts, indices in indices_by_parts.items():
            texts = [str(values[index]).strip(" \t\r\n") for index in indices]
            for index, result in zip(indices, self._read_texts(texts, parts), strict=True):
                results[index] = result
        seconds = [math.nan] * len(values)
        errors = {}
        clock = None
        for index, result in enumerate(results):
            assert result is not None
            if isinstance(result, str):
                errors[index] = result
            elif result[1] in self._clock_errors:
                errors[index] = self._clock_errors[result[1]]
            else:
                seconds[index] = result[0]
                clock = clock or result[1]
        return EventTimes(seconds, clock, errors)

    def _read_texts(self, texts: list[str], parts: tuple[Part, ...]) -> list[_Result]:
        if self._dates is None or "%" not in self._dates:
            return self._read_without_pattern(texts, parts)
        spaced = [text.replace(PART_SEPARATOR, " ") for text in texts]
        all_seconds = times.parse_with_pattern(spaced, self._dates).tolist()
        unfit = [text for text, seconds in zip(texts, all_seconds, strict=True) if math.isnan(seconds)]
        # A model's pattern holds only where it fits.
        others = iter(self._read_without_pattern(unfit, parts) if unfit and not self._given_dates else ())
        return [
            next(
                others,
                f"the time {quote_excerpt(text)} does not fit the pattern {self._dates!r}. Correct it.",
            )
            if math.isnan(seconds)
            else (seconds, times.get_clock(times.get_pattern_zone(self._dates, text)))
            for text, seconds in zip(spaced, all_seconds, strict=True)
        ]

    def _read_without_pattern(self, texts: list[str], parts: tuple[Part, ...]) -> list[_Result]:
        given_order = self._order if self._given_dates else None
        parsed = times.parse_times(
            times.join_lines(texts), parts, [given_order] if given_order else DATE_ORDERS, bool(given_order)
        )
        clocks = [x and times.get_clock(x.zone, bool(x.period)) for x in parsed.formats]
        columns = {
            order: array.tolist() for order, array in self._select_orders(parsed.seconds, texts[0]).items()
        }
        results: list[_Result] = []
        for row, (text, format_id) in enumerate(zip(texts, parsed.format_ids.tolist(), strict=True)):
            readings = {
                order: column[row] for order, column in columns.items() if not math.isnan(column[row])
            }
            if times.NUMBER.fullmatch(text) and (number := self._read_number(text, bool(readings))):
                results.append(number)
            elif not readings:
                results.append(_describe_bad_time(text))
            elif self._order in readings or len(set(readings.values())) == 1:
                results.append((readings.get(self._order or "", max(readings.values())), clocks[format_id]))
            else:
                results.append(times.describe_ambiguous_date(text, list(readings)))
        return results

    def _select_orders(self, seconds: dict[str, Array], example: str) -> dict[str, Array]:
        """Keep the model's order, and those that fit every readable time, as a column of a file would."""
        if len(set(map(id, seconds.values()))) <= 1:
            return {order: seconds[order] for order in list(seconds)[:1]}
        is_unreadable = np.isnan(list(seconds.values())).all(axis=0)
        fitting = {x: array for x, array in seconds.items() if np.array_equal(np.isnan(array), is_unreadable)}
        orders = times.select_plausible_orders(fitting, example) if fitting else list(seconds)
        return {order: array for order, array in seconds.items() if order in (*orders, self._order)}

    def _read_number(self, text: str, may_be_date: bool) -> _Result | None:
        """Return None if the number is a date with no punctuation."""
        number = float(text.replace(",", "."))
        if not math.isfinite(number):
            return _describe_bad_time(text)
        if self._dates == times.SERIAL:
            return float(times.convert_serial_dates(np.array(number))), "local"
        ticks_per_second, clock = times.get_number_scale(number)
        # In a file, the rest of the column shows that such a number is a date only by coincidence. Here, the
        # model's kind of time does.
        is_expected = bool(self._clock_errors) and clock not in self._clock_errors
        if may_be_date and not (is_expected and (times.is_epoch(text) or not is_unix_time(number))):
            return None
        return number / ticks_per_second, clock


class OptionTime(NamedTuple):
    option: str
    seconds: float
    clock: Clock

    def get_seconds(self, log_clock: Clock | None) -> float:
        """Raise UsageError unless this is the kind of time that the log has. A day alone may be in UTC."""
        if log_clock is None:
            raise UsageError(f"{self.option} needs an event log with times, and this data has none.")
        is_utc_day = (self.clock, log_clock) == ("local", "utc") and self.seconds % SECONDS_PER_DAY == 0
        if self.clock != log_clock and not is_utc_day:
            raise UsageError(
                f"{self.option} is for {CLOCK_NAMES[self.clock]}, and the log has {CLOCK_NAMES[log_clock]}. "
                "Write it as the log does."
            )
        return self.seconds


def read_option_time(value: object, dates: str | None, option: str) -> OptionTime:
    """Read a time that a user gave for `option`. `dates` is how the log spells its own."""
    (seconds,), clock, _ = TimeReader({"dates": dates}).read([value])
    if clock is None:
        raise UsageError(
            f"{option} is {value!r}. Give a date such as 2024-07-30, or a number if the log has those."
        )
    return OptionTime(option, seconds, clock)


def _read_typed(value: Any) -> _Result | None:
    """Return None for a value that is read from its text."""
    if isinstance(value, str):
        return None if value.strip(f" \t{PART_SEPARATOR}") else _NO_TIME
    if isinstance(value, date | np.datetime64):
        if math.isnan(seconds := to_unix_seconds(value)):
            return _NO_TIME
        return seconds, "utc" if getattr(value, "tzinfo", None) else "local"
    # NumPy's float32 is no subclass of float.
    return _NO_TIME if is_missing(value) or str(value) == "nan" else None


def _describe_bad_time(text: str) -> str:
    example = quote_excerpt(text.replace(PART_SEPARATOR, " "))
    return f"{example} is not a time. Give ISO 8601 text, a datetime or a number."
