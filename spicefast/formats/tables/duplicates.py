"""Find the events that several tables repeat, as overlapping exports do."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl

from spicefast.formats.ambiguity import AmbiguousLayout
from spicefast.formats.tables import names as roles
from spicefast.formats.tables import time_keys
from spicefast.formats.tables.order import Cases, gather_rows
from spicefast.formats.tables.time_candidates import Kind
from spicefast.formats.tables.time_profiles import TimeProfile
from spicefast_kernels import Array

# Where two tables cover the same time of a case, overlapping exports repeat at least the first share of its
# events. Shards of one log repeat at most the second, by chance.
_MIN_OVERLAP_SHARE = 0.9
_MAX_CHANCE_SHARE = 0.25
# A table with this many repeats is also judged alone, because it may be an extract of another.
_MIN_TABLE_REPEAT_COUNT = 10
_MAX_UNTIMED_SAMPLE_SIZE = 1 << 16
_MIN_UNTIMED_COPY_COUNT = 2
_NO_ROWS = np.empty(0, np.int64)


def find_copies(
    name: str,
    cases: Cases,
    symbols: Array,
    profiles: Sequence[TimeProfile],
    is_given: bool,
    is_requested: bool,
) -> Array:
    """Return the rows that repeat the case, the activity and the time of a row in another table.

    `is_given` says that all the `profiles` were named as the time. Unless the removal `is_requested`,
    repeats that chance explains are kept, and doubtful ones raise AmbiguousLayout.
    """
    keys = list(profiles) if is_given else _choose_identity(profiles)
    if any(key.error for key in keys):
        return _NO_ROWS
    if keys:
        seconds = keys[0].get_seconds()
        if _are_disjoint(np.split(seconds, cases.table_starts[1:])):
            return _NO_ROWS
        order = cases.sort_rows([cases.fill_missing(seconds, cases.file_order)], cases.file_order)
        if (
            cases.count_steps(seconds, order).tied
            == cases.count_steps(seconds, order, within_tables=True).tied
        ):
            return _NO_ROWS
    else:
        order = cases.file_order[: None if is_requested else _MAX_UNTIMED_SAMPLE_SIZE]
    events = _match_events(cases, symbols, keys, order)
    copies = events.filter(pl.col("row") != pl.col("original"))
    rows = copies["row"].to_numpy()
    if is_requested or not len(rows):
        return rows

    share = _compute_repeated_share(events)
    if share <= _MAX_CHANCE_SHARE or (
        not keys and (share < _MIN_OVERLAP_SHARE or len(rows) < _MIN_UNTIMED_COPY_COUNT)
    ):
        return _NO_ROWS
    has_exact_times = bool(keys) and keys[0].period is None and keys[0].candidate.kind.is_time
    # A log that is cut by size may have two equal events on either side of each cut.
    may_be_cuts = len(rows) < len(cases.table_starts)
    # Equal events are common within one day.
    is_one_day = bool(keys) and keys[0].candidate.kind is Kind.DATE and copies["time 0"].n_unique() == 1
    differ_elsewhere = any(_differ(x, cases, rows, copies["original"].to_numpy()) for x in profiles)
    if (
        share >= _MIN_OVERLAP_SHARE
        and has_exact_times
        and not (may_be_cuts or is_one_day or differ_elsewhere)
    ):
        return rows
    raise AmbiguousLayout(
        f"{name} and the other files hold some of the same events, which may be copies from overlapping "
        "exports or real repeats.",
        [{"duplicates": "drop"}, {"duplicates": "keep"}],
    )


def _are_disjoint(all_seconds: list[Array]) -> bool:
    """Whether each table covers its own stretch of time, as consecutive exports do."""
    ranges = sorted((seconds.min(), seconds.max()) for seconds in all_seconds if len(seconds))
    return all(earlier[1] < later[0] for earlier, later in pairwise(ranges))


def _choose_identity(profiles: Sequence[TimeProfile]) -> list[TimeProfile]:
    """Return what tells one of a case's events from another, if anything does."""
    time = time_keys.choose_time(profiles)
    unnamed_times = [x for x in profiles if x.has_unnamed_dates and x.varies]
    if unnamed_times and not (time and time.varies):
        return unnamed_times[:1]
    if time is None:
        return [x for x in profiles if x.candidate.kind in (Kind.POSITION, Kind.ROW_ID)][:1]
    # A later export may fill in an activity's end.
    starts = (x for x in profiles if roles.is_start_name(x.candidate.names[-1]) and not x.missing)
    return [next((x for x in starts if time.missing and time_keys.is_interval(time, x)), time)]


def _match_events(cases: Cases, symbols: Array, keys: Sequence[TimeProfile], order: Array) -> pl.DataFrame:
    """Return each event with the row of its `original`. Those of one `instant` share a case and a time.

    With no `keys`, an event's position in its table's part of the case stands for its time.
    """
    events = pl.DataFrame(
        {
            "row": order,
            "case": gather_rows(cases.numbers, order),
            "symbol": gather_rows(symbols, order),
            "table": cases.table_starts.searchsorted(order, "right").astype(np.int32),
        }
    )
    position = pl.int_range(pl.len())
    arrays = [array for key in keys for array in (key.get_seconds(), key.residuals) if array is not None]
    times = [pl.lit(pl.Series(gather_rows(x, order))) for x in arrays] or [position.over("case", "table")]
    events = events.with_columns(time.alias(f"time {index}") for index, time in enumerate(times))
    case_and_times = ["case", *events.columns[-len(times) :]]
    events = events.sort(case_and_times, maintain_order=True)
    events = events.with_columns(instant=pl.struct(case_and_times).rle_id())
    events = events.with_columns(
        occurrence=position.over("instant", "symbol", "table"), size=pl.len().over("instant", "table")
    )
    # The table with most of an instant's events shows their order. Between equals, the later export wins.
    original = pl.col("row").sort_by("size", "table").last()
    return events.with_columns(original=original.over("instant", "symbol", "occurrence"))


def _compute_repeated_share(events: pl.DataFrame) -> float:
    """Only the events that lie within their case's time span in more than one table could be repeats."""
    spans = events.group_by("case", "table").agg(first=pl.min("instant"), last=pl.max("instant"))
    opened = np.bincount(spans["first"].to_numpy(), minlength=len(events) + 1)
    closed = np.bincount(spans["last"].to_numpy() + 1, minlength=len(events) + 1)
    covered = events.filter(np.cumsum(opened - closed)[events["instant"].to_numpy()] > 1)
    is_repeated = covered["original"].is_duplicated().to_numpy()
    repeat_counts = np.bincount(covered["table"].to_numpy(), is_repeated)
    table_shares = repeat_counts / np.bincount(covered["table"].to_numpy()).clip(1)
    return float(table_shares[repeat_counts >= _MIN_TABLE_REPEAT_COUNT].max(initial=is_repeated.mean()))


def _differ(profile: TimeProfile, cases: Cases, copies: Array, originals: Array) -> bool:
    """Whether a column tells most copies from their originals, and is not just the date of each export."""
    values = profile.get_seconds()
    steps = cases.count_steps(values, cases.file_order, within_tables=True)
    is_constant = steps.tied and not (steps.rising or steps.falling)
    differing_share = np.mean(np.abs(values[copies] - values[originals]) > 0)
    return not (is_constant or profile.candidate.is_derived) and bool(differing_share > 0.5)
