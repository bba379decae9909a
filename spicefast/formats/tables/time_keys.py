"""Choose the column that is each event's time, and those that are sure to break its ties."""

from collections.abc import Sequence

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.formats.parsing.times import SERIAL
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.order import Cases
from spicefast.formats.tables.time_candidates import Kind
from spicefast.formats.tables.time_profiles import TimeProfile
from spicefast_kernels import Array

MIN_STEP_COUNT = 6
"""Two columns that rise together this often do not do so by chance."""

# Two related columns may disagree in this share of the rows, by mistake.
_MAX_STRAY_SHARE = 0.1
_SAMPLE_SIZE = 10_000
# An end that is this far from its start, such as 0001-01-01, stands for none.
_MAX_DURATION = 100 * 365 * SECONDS_PER_DAY


def compare_profiles(profiles: Sequence[TimeProfile], cases: Cases) -> list[TimeProfile]:
    """Note which profiles vary, and keep the orders of dates that fit all of them."""
    if len(profiles) < 2:
        return list(profiles)
    known_orders = [set(x.seconds) for x in profiles if "" not in x.seconds and not x.error]
    shared_orders = set.intersection(*known_orders) if known_orders else set()
    compared = []
    for profile in profiles:
        seconds = {order: array for order, array in profile.seconds.items() if order in shared_orders}
        steps = cases.sample_steps(profile.get_seconds())
        is_standard = cases.are_traces and profile.candidate.is_conventional
        varies = bool(steps.rising or steps.falling or profile.error or is_standard)
        compared.append(profile._replace(seconds=seconds or profile.seconds, varies=varies))
    return compared


def choose_time(profiles: Sequence[TimeProfile]) -> TimeProfile | None:
    """Prefer the finest times that every table has, and that differ between a case's events."""

    def get_priority(profile: TimeProfile) -> tuple[int, ...]:
        candidate = profile.candidate
        is_unfit = profile.is_partial, not candidate.kind.has_dates, candidate.is_derived, not profile.varies
        is_flawed = bool(profile.error or profile.missing)
        return *is_unfit, candidate.kind, candidate.name_rank, is_flawed, -candidate.distinct_count

    return min((x for x in profiles if x.candidate.kind.is_time), key=get_priority, default=None)


def add_tie_breakers(
    time: TimeProfile | None, profiles: Sequence[TimeProfile], cases: Cases
) -> list[TimeProfile]:
    if time is None:
        return []
    others = [x for x in profiles if x is not time and not (x.error or x.candidate.is_derived)]
    positions = (x for x in others if x.candidate.kind.may_count and _is_position(x, time, cases))
    partners = (x for x in others if is_interval(time, x) or _is_time_of_day(time, x))
    # A position is exact, where a start may tie too.
    return [time, *filter(None, [next(positions, None), next(partners, None)])]


def is_distinct_in_cases(profile: TimeProfile, cases: Cases, order: Array) -> bool:
    """`order` sorts the rows by the profile."""
    return not cases.count_steps(profile.get_seconds(), order).tied


def is_consecutive(profile: TimeProfile, cases: Cases, order: Array) -> bool:
    """Whether the profile numbers each case's events in steps of 1. `order` sorts the rows by it."""
    lengths = np.diff(cases.offsets)
    has_no_gaps = (cases.compute_spans(profile.get_seconds(), order) == lengths[lengths > 0] - 1).all()
    return bool(has_no_gaps) and is_distinct_in_cases(profile, cases, order)


def _is_position(profile: TimeProfile, time: TimeProfile, cases: Cases) -> bool:
    """Only a name, or long agreement with the time, tells a position from a rating."""
    order = cases.sort_rows([profile.get_seconds()], cases.file_order)
    if profile.missing or not profile.varies or not is_consecutive(profile, cases, order):
        return False
    min_step_count = 0 if profile.candidate.kind is Kind.POSITION else MIN_STEP_COUNT
    all_steps = (cases.count_steps(seconds, order) for seconds in time.seconds.values())
    return any(not steps.falling and steps.rising >= min_step_count for steps in all_steps)


def is_interval(time: TimeProfile, other: TimeProfile) -> bool:
    """Whether the two are the start and the end of each activity, in either order."""
    time_name = time.candidate.names[-1]
    other_name = other.candidate.names[-1]
    is_alike = (other.candidate.kind, other.clock) == (time.candidate.kind, time.clock)
    if not is_alike or time.error or not roles.are_interval_names(time_name, other_name):
        return False
    if other.candidate.names[0] == time.candidate.names[0]:
        return True
    step = len(time.get_seconds()) // _SAMPLE_SIZE + 1
    durations = time.get_seconds()[::step] - other.get_seconds()[::step]
    is_inverted = durations > 0 if roles.is_end_name(other_name) else durations < 0
    return bool(np.mean(is_inverted & (np.abs(durations) < _MAX_DURATION)) <= _MAX_STRAY_SHARE)


def is_on_other_days(time: TimeProfile, date: TimeProfile) -> bool:
    """Whether a timestamp with no conventional name lies off the days of a date that has one."""
    is_named_date = date.candidate.kind is Kind.DATE and date.candidate.is_conventional and date.varies
    is_usable = not (date.error or date.missing or date.candidate.is_derived or date.period)
    if time.candidate.is_conventional or not (is_named_date and is_usable):
        return False
    # Either may be in another zone.
    return all(
        np.mean(np.abs(time.get_seconds() - x - SECONDS_PER_DAY / 2) > SECONDS_PER_DAY) > _MAX_STRAY_SHARE
        for x in date.seconds.values()
    )


def _is_time_of_day(time: TimeProfile, other: TimeProfile) -> bool:
    """A column under a name such as `time` orders the events of a day that is named as such."""
    is_day = time.candidate.kind is Kind.DATE and time.candidate.is_conventional
    return is_day and other.candidate.kind in (Kind.CLOCK, Kind.COUNTER)


def combine_keys(keys: Sequence[TimeProfile], dates: str = "") -> list[Array]:
    """Return each key's seconds. An activity that lacks its start or its end takes no time."""
    arrays = [key.get_seconds(dates) for key in keys]
    for index, key in enumerate(keys[1:], 1):
        time = arrays[0]
        other = arrays[index]
        if SERIAL in keys[0].seconds and key.candidate.kind is Kind.CLOCK:
            arrays[0] = time + other % SECONDS_PER_DAY
        elif is_interval(keys[0], key):
            is_start = roles.is_start_name(key.candidate.names[-1])
            if is_start and key.candidate.names[0] == keys[0].candidate.names[0]:
                # With one date for both, an end before its start is on the next day.
                time = time + SECONDS_PER_DAY * (time < other)
            lacks_end = is_start & (np.abs(time - other) > _MAX_DURATION) if key.clock != "numbers" else False
            arrays[0] = np.where(np.isnan(time) | lacks_end, other, time)
            arrays[index] = np.where(np.isnan(other), time, other) if key.missing else other
    return arrays


def build_sort_keys(keys: Sequence[TimeProfile], dates: str, cases: Cases, order: Array) -> list[Array]:
    return fill_sort_keys(keys, combine_keys(keys, dates), cases, order)


def fill_sort_keys(
    keys: Sequence[TimeProfile], combined: list[Array], cases: Cases, order: Array
) -> list[Array]:
    """`combined` comes from `combine_keys`. A missing value stays after the one before it in `order`."""
    sort_keys = []
    for key, seconds in zip(keys, combined, strict=True):
        sort_keys.append(cases.fill_missing(seconds, order))
        if key.residuals is not None:
            sort_keys.append(key.residuals.astype(np.float64))
    return sort_keys
