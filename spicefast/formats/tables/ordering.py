"""Order a log's events, and verify that no unused column would order them differently."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from spicefast.errors import DataError
from spicefast.formats.ambiguity import AmbiguousLayout, Options, filter_working_options
from spicefast.formats.context import NONE
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables import time_keys
from spicefast.formats.tables.order import Cases, Direction, gather_rows
from spicefast.formats.tables.time_candidates import Kind
from spicefast.formats.tables.time_profiles import TimeProfile
from spicefast_kernels import Array


class EventOrder(NamedTuple):
    rows: Array
    keys: list[TimeProfile]
    """The first is the time, and each later one breaks ties. With none, the file's order stands."""
    seconds: Mapping[str, Array]
    """Each row's time, for each value of --dates that remains. They all give the same order."""

    @property
    def dates(self) -> str:
        return next(iter(self.seconds), "")


class _Conflict(NamedTuple):
    cause: str
    keys: list[TimeProfile]
    """The alternative to the chosen keys."""


class OrderResolver:
    def __init__(self, name: str, cases: Cases, symbols: Array, profiles: Sequence[TimeProfile]) -> None:
        """`name` is that of the table."""
        self._name = name
        self._cases = cases
        self._symbols = symbols
        self._profiles = profiles

    def resolve(self, is_given: bool, has_dates_option: bool) -> EventOrder:
        """`is_given` says that the user or the model named the profiles' columns, so all are obeyed."""

        def run_trial(options: Options) -> EventOrder:
            dates = options.get("dates", "")
            if "time" in options:
                order = self._sort(self._select_profiles(options["time"]), dates)
            else:
                order = self._sort(self._profiles, dates) if is_given else self._choose_order(dates)
            if not has_dates_option:
                self._verify_period(order)
            return order

        try:
            return run_trial({})
        except AmbiguousLayout as error:
            working = list(filter_working_options(run_trial, error.alternatives))
            raise AmbiguousLayout(error.cause, working) from None

    def _select_profiles(self, names: Sequence[str]) -> list[TimeProfile]:
        for profile in self._profiles:
            count = len(profile.candidate.names)
            if profile.candidate.names == tuple(names[:count]):
                return [profile, *self._select_profiles(names[count:])]
        return []

    def _choose_keys(self, time: TimeProfile | None) -> list[TimeProfile]:
        return time_keys.add_tie_breakers(time, self._profiles, self._cases)

    def _choose_order(self, dates: str) -> EventOrder:
        keys = self._choose_keys(time_keys.choose_time(self._profiles))
        order = self._sort(keys, dates)
        unused = [x for x in self._profiles if not any(x is key for key in keys)]
        conflicts = self._find_conflicts([x for x in unused if self._is_relevant(x, keys)], order)
        if better_keys := self._find_better_time(order, unused):
            better_order = self._sort(better_keys, dates)
            if self._differ(order.rows, better_order.rows) and keys:
                cause = f"{_describe(keys[0])} would order the events differently from"
                conflicts.append(_Conflict(f"{cause} {_describe(better_keys[0])}", keys))
            order = better_order
        if conflicts:
            alternatives = [*(conflict.keys for conflict in conflicts), order.keys]
            cause = f"{self._name}: {conflicts[0].cause}."
            raise AmbiguousLayout(cause, list(map(_get_time_option, alternatives)))
        self._verify_direction(order)
        return order

    def _find_better_time(self, order: EventOrder, unused: list[TimeProfile]) -> list[TimeProfile] | None:
        """Return other keys if another column gives likelier times."""
        keys = order.keys
        for other in unused:
            if not (keys and keys[0].varies) and self._is_unnamed_time(other, order):
                return [other, *keys[1:]]
            if keys and time_keys.is_on_other_days(keys[0], other):
                return self._choose_keys(other)
        return None

    def _sort(self, keys: Sequence[TimeProfile], dates: str) -> EventOrder:
        """Sort under `dates`, or else under each order of dates that fits."""
        if not keys:
            return EventOrder(self._cases.file_order, [], {})
        if error := next(filter(None, (key.error for key in keys)), None):
            raise DataError(error)
        time = keys[0]
        names = [dates] if dates in time.seconds else list(time.seconds)
        combined = {name: time_keys.combine_keys(keys, name) for name in names}
        all_seconds = {name: arrays[0] for name, arrays in combined.items()}
        if time.missing and not self._cases.are_traces and np.isnan(all_seconds[names[0]]).any():
            raise DataError(time.missing)
        rows, *other_rows = (self._sort_rows(keys, arrays) for arrays in combined.values())
        if any(self._differ(rows, other) for other in other_rows):
            raise AmbiguousLayout(
                f"{self._name}: dates such as {quote_excerpt(time.example)} can be read two ways, "
                "which order the events differently.",
                [{"dates": name} for name in names],
            )
        return EventOrder(rows, list(keys), all_seconds)

    def _sort_rows(self, keys: Sequence[TimeProfile], combined: list[Array]) -> Array:
        cases = self._cases
        sort_keys = time_keys.fill_sort_keys(keys, combined, cases, cases.file_order)
        is_newest_first = cases.detect_direction(sort_keys) is Direction.NEWEST_FIRST
        return cases.sort_rows(sort_keys, cases.file_order, is_newest_first)

    def _verify_direction(self, order: EventOrder) -> None:
        cases = self._cases
        if not order.keys or cases.detect_direction([order.seconds[order.dates]]) is not Direction.UNKNOWN:
            return
        sort_keys = time_keys.build_sort_keys(order.keys, order.dates, cases, cases.file_order)
        if self._differ(order.rows, cases.sort_rows(sort_keys, cases.file_order, reverses_ties=True)):
            raise AmbiguousLayout(
                f"{self._name}: the newest cases come first, but each one's events tie, so they may run "
                "either way. If they run backwards, reverse the rows.",
                [_get_time_option(order.keys)],
            )

    def _differ(self, first_rows: Array, second_rows: Array) -> bool:
        first, second = (gather_rows(self._symbols, rows) for rows in (first_rows, second_rows))
        return not np.array_equal(first, second)

    def _verify_period(self, order: EventOrder) -> None:
        if not order.keys or (period := order.keys[0].period) is None:
            return
        spans = self._cases.compute_spans(order.seconds[order.dates], order.rows)
        if (spans * 2 > period).any() and self._differ(order.rows, self._cases.file_order):
            raise DataError(
                f"{self._name}: times such as {quote_excerpt(order.keys[0].example)} lack a year or a date, "
                "and a case seems to run past its end. Add it, or give their pattern with --dates."
            )

    def _is_unnamed_time(self, profile: TimeProfile, order: EventOrder) -> bool:
        """Whether numbers that are dates by their size follow the order of the events."""
        if not profile.has_unnamed_dates or profile.error or profile.missing:
            return False
        seconds = profile.get_seconds()
        steps = self._cases.count_steps(seconds, order.rows)
        are_serial_numbers = np.ptp(seconds) <= 2 * len(seconds)
        return not steps.falling and steps.rising >= time_keys.MIN_STEP_COUNT and not are_serial_numbers

    def _find_conflicts(self, rivals: list[TimeProfile], order: EventOrder) -> list[_Conflict]:
        if not rivals:
            return []
        sort_keys = time_keys.build_sort_keys(order.keys, order.dates, self._cases, order.rows)
        return [conflict for rival in rivals if (conflict := self._find_conflict(rival, order, sort_keys))]

    def _find_conflict(
        self, rival: TimeProfile, order: EventOrder, sort_keys: list[Array]
    ) -> _Conflict | None:
        """Return a conflict if `rival` could be the time, or could break its ties in another way."""
        cases = self._cases
        keys = order.keys
        rival_keys = time_keys.build_sort_keys([rival], order.dates, cases, order.rows)
        refined = cases.sort_rows([*sort_keys, *rival_keys], order.rows)
        agrees = not cases.count_steps(rival_keys[0], refined).falling
        cause = f"{_describe(rival)} would order the events differently from"

        if keys and _could_replace(rival, keys[0], agrees):
            reordered = cases.sort_rows(rival_keys, order.rows if rival.varies else cases.file_order)
            if self._differ(order.rows, reordered):
                # A time of day with no date may be ordered by a day's number.
                others = [rival, *keys] if keys[0].candidate.kind is Kind.CLOCK else self._choose_keys(rival)
                return _Conflict(f"{cause} {_describe(keys[0])}", others)
        elif _could_break_ties(rival, keys, agrees) and self._differ(order.rows, refined):
            if keys and cases.are_traces:
                return None
            if keys:
                cause = (
                    f"{_describe(keys[0])} is the same for some events, such as those of one day, and {cause}"
                )
            others = self._choose_keys(rival) if rival.has_unnamed_dates else [*keys, rival]
            return _Conflict(f"{cause} the file", others)
        return None

    def _is_relevant(self, rival: TimeProfile, keys: Sequence[TimeProfile]) -> bool:
        candidate = rival.candidate
        if keys and candidate.is_derived:
            return False
        if candidate.kind is Kind.INTEGER:
            is_hinted = roles.has_position_word(candidate.names[0])
            is_position = time_keys.is_distinct_in_cases if is_hinted else time_keys.is_consecutive
            order = self._cases.sort_rows([rival.get_seconds()], self._cases.file_order)
            return not rival.error and is_position(rival, self._cases, order)
        return not rival.error or candidate.kind is Kind.POSITION


def _could_replace(rival: TimeProfile, time: TimeProfile, agrees: bool) -> bool:
    """Whether `rival` contradicts the chosen `time`, and the names do not settle which one is right."""
    chosen = time.candidate
    other = rival.candidate
    if not rival.varies:
        outranks = other.is_conventional and other.name_rank < chosen.name_rank and other.kind <= chosen.kind
        return outranks and not roles.is_start_name(other.names[-1])
    if agrees or other.kind.may_count:
        return False
    if chosen.kind is Kind.CLOCK and roles.is_date_name(other.names[0]):
        return True
    is_as_complete = rival.clock != "numbers" or (other.kind.has_dates and time.period is not None)
    is_settled = chosen.is_conventional and chosen.name_rank < other.name_rank
    is_settled &= not roles.is_start_name(chosen.names[-1])
    return (is_as_complete or not chosen.kind.has_dates) and not is_settled


def _could_break_ties(rival: TimeProfile, keys: Sequence[TimeProfile], agrees: bool) -> bool:
    """`agrees` says whether `rival` never falls where the `keys` rise."""
    kind = rival.candidate.kind
    if kind is Kind.ROW_ID:
        return agrees and bool(keys) and keys[0].varies
    has_only_days = bool(keys) and keys[0].candidate.kind is Kind.DATE
    may_restart_daily = has_only_days and kind in (Kind.CLOCK, Kind.COUNTER, Kind.NUMBER)
    return agrees or may_restart_daily or kind is Kind.POSITION


def _get_time_option(keys: Sequence[TimeProfile]) -> Options:
    return {"time": [name for key in keys for name in key.candidate.names] or [NONE]}


def _describe(profile: TimeProfile) -> str:
    return " + ".join(map(quote_excerpt, profile.candidate.names))
