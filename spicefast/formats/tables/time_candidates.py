"""Nominate the columns, and groups of columns, that could order a table's events.

Names and a sample nominate them. `time_profiles` then reads each as a whole, and `ordering` decides.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.parsing import times
from spicefast.formats.parsing.time_formats import MONTHS, Part, get_shape, infer_format, looks_like_time
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import columns
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import TableSource
from spicefast.options import DATE_ORDERS
from spicefast_kernels import Array
from spicefast_kernels.text import dates

# The rank of a name that is not a conventional one for the time, and what a group adds to its rank.
_UNCONVENTIONAL = 1000
_GROUP_PENALTY = 100
_MAX_CANDIDATES = 32
_MAX_PARTS = 128
_PATTERN_SAMPLE_SIZE = 5
_MIN_UNPADDED_CLOCK_COUNT = 20
_MIDNIGHT = re.compile(r"(?<![\d:+-])(0?0:00(:00([.,]0+)?)?(?![\d:.,])|12:00(:00)?\s?[Aa][Mm])")
_SPREADSHEET_FIRST_DAYS = ("1899-12-3", "1900-01-0", "1904-01-01")
_TIME_DIGITS = re.compile(r"(?<!\d)(19|20)\d\d|\d:\d\d|1\d{12}")
# The last word of a part's name, and the part's range.
_NUMBER_PARTS = {
    Part.YEAR_ONLY: ("year|yr|yyyy", 1000, 10_000),
    Part.MONTH_ONLY: ("month|mon", 1, 13),
    Part.DAY_ONLY: ("day|date|dd", 1, 32),
    Part.HOUR_ONLY: ("hour|hr|hh", 0, 25),
    Part.MINUTE_ONLY: ("minute|min", 0, 60),
    Part.SECOND_ONLY: ("second|sec", 0, 61),
    Part.MILLISECOND: ("millis|milliseconds?", 0, 10**3),
    Part.MICROSECOND: ("micros|microseconds?", 0, 10**6),
}


class Kind(IntEnum):
    """What a candidate holds, the best time first."""

    TIMESTAMP = 0
    DATE = 1
    CLOCK = 2
    COUNTER = 3
    """Numbers, under a conventional name for the time."""
    NUMBER = 4
    """Numbers that may be times, by their name or their size."""
    POSITION = 5
    """Numbers, under a name for a position in the case or for a fraction of a second."""
    ROW_ID = 6
    INTEGER = 7
    """Small integers, which matter only if they turn out to count each case's events."""

    @property
    def has_dates(self) -> bool:
        return self <= Kind.DATE

    @property
    def is_time(self) -> bool:
        """Whether it can be chosen as the time. The others only verify the order, or break ties."""
        return self <= Kind.COUNTER

    @property
    def may_count(self) -> bool:
        return self >= Kind.POSITION


class TimeCandidate(NamedTuple):
    indices: tuple[int, ...]
    """Its columns in the table where it was found."""
    names: tuple[str, ...]
    parts: tuple[Part, ...]
    kind: Kind
    name_rank: int
    distinct_count: int
    is_derived: bool
    """Whether it comes from directory names alone."""
    pattern: str | None = None
    """The value of --dates, if that is a pattern that fits."""

    @property
    def is_conventional(self) -> bool:
        return self.name_rank < _UNCONVENTIONAL


class _Column(NamedTuple):
    index_in_table: int
    name: str
    part: Part | None
    kind: Kind | None
    """None if it is of no use alone."""


def find_candidates(
    table: TableSource, context: ReadContext, used: Collection[int]
) -> tuple[list[TimeCandidate], bool]:
    """Return the candidates, the best first, and whether the user or the model named them.

    `used` has the indices of the columns that have another role.
    """
    dates_option = context.options.get("dates", context.saved_layout.get("dates"))
    pattern = dates_option if dates_option and "%" in dates_option else None
    given = columns.find_requested_columns(table, "time", context)
    if given is None:
        free = (i for i, name in enumerate(table.names) if i not in used and not roles.is_other_time(name))
        classified = [_classify(table, index, pattern) for index in free]
        groups = _find_groups([column for column in classified if not _is_duration(column)])
        groups = [_add_half_day(table, group, classified) for group in groups]
    else:
        groups = _group_given(table, given, pattern)
    candidates = [_build_candidate(table, group, pattern) for group in groups]
    if given is None:
        candidates = sorted(candidates, key=lambda x: (x.kind, x.is_derived, x.name_rank, -x.distinct_count))[
            :_MAX_CANDIDATES
        ]
    if pattern and "dates" in context.options and candidates and table.is_text:
        _require_some_fit(table, candidates, pattern)
    return candidates, given is not None


def _require_some_fit(table: TableSource, candidates: list[TimeCandidate], pattern: str) -> None:
    """A pattern may be that of a date alone, which then only gives the order of its fields."""
    time = candidates[0]
    if not time.kind.is_time or not time.distinct_count or any(x.pattern for x in candidates):
        return
    if not _fits(table.get_texts(time.indices[0]), pattern):
        example = " ".join(table.get_texts(index)[0] for index in time.indices)
        raise DataError(
            f"{table.name}: the time {quote_excerpt(example)} does not fit the pattern {pattern!r}. "
            "Correct --dates."
        )


def _fits(texts: Sequence[str], pattern: str) -> bool:
    return not np.isnan(times.parse_with_pattern(texts[:_PATTERN_SAMPLE_SIZE], pattern)).all()


def _get_readable_share(texts: Sequence[str], part: Part) -> float:
    parsed = times.parse_times(times.join_lines(texts), (part,), DATE_ORDERS, is_order_given=False)
    return max((float(np.isfinite(array).mean()) for array in parsed.seconds.values()), default=0)


def _classify(table: TableSource, index: int, pattern: str | None) -> _Column:
    name = table.names[index]
    texts = table.get_texts(index)
    is_conventional = roles.get_name_rank(name, "time") is not None
    if not table.sample and is_conventional:
        return _Column(index, name, Part.TIMESTAMP, Kind.TIMESTAMP)
    is_list = any(
        text.startswith(("['", '["', "[{", "[]", "[datetime")) for text in texts[:_PATTERN_SAMPLE_SIZE]
    )
    if not texts or (not is_conventional and (is_list or len(texts) * 2 < len(table.sample))):
        return _Column(index, name, None, None)
    numbers = list(filter(times.NUMBER.fullmatch, texts))
    if len(numbers) == len(texts) or (roles.is_position_name(name) and len(numbers) * 2 > len(texts)):
        part, kind = _classify_numbers(name, numbers)
    else:
        part, kind = _classify_texts(name, texts)
    if pattern and (kind is None or kind > Kind.CLOCK) and _fits(texts, pattern):
        part = Part.TIMESTAMP
        kind = Kind.TIMESTAMP
    return _Column(index, name, part, kind)


def _is_duration(column: _Column) -> bool:
    return (column.kind is None or not column.kind.has_dates) and roles.is_duration_name(column.name)


def _classify_texts(name: str, texts: list[str]) -> tuple[Part | None, Kind | None]:
    distinct = {text.lower() for text in texts}
    if distinct <= MONTHS.keys():
        return Part.MONTH_ONLY, None if roles.get_name_rank(name, "time") is None else Kind.DATE
    if {text.replace(".", "") for text in distinct} <= {"am", "pm"}:
        return Part.AM_PM, None
    if roles.is_date_name(name) and all(re.fullmatch(r"\d\d?[-/.]\d\d?\.?", text) for text in texts):
        return Part.MONTH_AND_DAY, Kind.DATE
    is_named = roles.is_time_name(name) and not roles.is_identifier_name(name)
    is_unreadable_time = roles.get_name_rank(name, "time") is not None or (
        is_named and all(map(_TIME_DIGITS.search, texts))
    )
    readable = list(filter(looks_like_time, texts))
    if len(readable) * 2 < len(texts) and not is_unreadable_time:
        return None, None
    formats = [infer_format(shape, (Part.TIMESTAMP,), DATE_ORDERS[0]) for shape in {*map(get_shape, texts)}]
    fields = {field for time_format in formats if time_format for field in time_format.fields}
    if not fields:
        return (Part.DATE, Kind.DATE) if roles.is_date_name(name) else (Part.TIMESTAMP, Kind.TIMESTAMP)
    if dates.MONTH not in fields or all(text.startswith(_SPREADSHEET_FIRST_DAYS) for text in texts):
        return Part.CLOCK, Kind.CLOCK
    if not all(map(_MIDNIGHT.search, filter(_has_clock, texts))):
        # No further part can follow a fraction of a second.
        return None if dates.NANOSECOND in fields else Part.TIMESTAMP, Kind.TIMESTAMP
    return Part.DATE if dates.YEAR in fields else Part.MONTH_AND_DAY, Kind.DATE


def _has_clock(text: str) -> bool:
    time_format = infer_format(get_shape(text), (Part.TIMESTAMP,), DATE_ORDERS[0])
    return time_format is not None and dates.HOUR in time_format.fields


def _classify_numbers(name: str, texts: list[str]) -> tuple[Part | None, Kind | None]:
    is_named = roles.is_time_name(name)
    is_conventional = roles.get_name_rank(name, "time") is not None or "timestamp" in roles.normalize_name(
        name
    )
    numbers = np.array([float(text.replace(",", ".")) for text in texts])
    date_part = Part.DATE if roles.is_date_name(name) else Part.TIMESTAMP
    is_compact = numbers.min() >= 10_000 and _get_readable_share(texts, date_part) == 1
    if is_compact or all(map(times.is_epoch, texts)):
        is_day = numbers.max() < 10**8
        if is_named:
            return (Part.DATE, Kind.DATE) if is_day else (None, Kind.TIMESTAMP)
        if not roles.is_identifier_name(name):
            return None, Kind.NUMBER
    if (
        date_part is Part.DATE
        and times.SERIAL_RANGE[0] <= numbers.min() <= numbers.max() < times.SERIAL_RANGE[1]
    ):
        return None, Kind.DATE

    part = _get_number_part(name, texts, numbers)
    if roles.is_fraction_name(name):
        return part, Kind.POSITION
    if is_conventional:
        return part, Kind.COUNTER
    if roles.is_position_name(name):
        return part, Kind.POSITION
    if is_named:
        return part, Kind.NUMBER
    if roles.is_row_id_name(name):
        return part, Kind.ROW_ID
    starts_low = numbers.min() in (0, 1) and not re.search("(id|key|code)$", roles.normalize_name(name))
    may_count_events = (starts_low or roles.has_position_word(name)) and not (numbers % 1).any()
    return part, Kind.INTEGER if may_count_events else None


def _get_number_part(name: str, texts: list[str], numbers: Array) -> Part | None:
    words = list(takewhile("of".__ne__, roles.split_words(name.rpartition(".")[2]))) or [""]
    for part, (word, low, stop) in _NUMBER_PARTS.items():
        # A name such as `query_millis` is more likely that of a duration.
        fits_name = re.fullmatch(word, words[-1]) and (len(words) == 1 or part.first_field < dates.NANOSECOND)
        if fits_name and low <= numbers.min() and numbers.max() < stop:
            return part
    widths = set(map(len, texts))
    # With fewer digits, the number may count the seconds or minutes since midnight.
    is_hhmm = max(widths) == 4 and (len(widths) == 1 or len(set(texts)) >= _MIN_UNPADDED_CLOCK_COUNT)
    part = Part.HHMM if is_hhmm else Part.HHMMSS
    is_clock = words[-1] == "time" and (is_hhmm or max(widths) == 6) and _get_readable_share(texts, part) == 1
    return part if is_clock else None


def _can_follow(first: _Column, second: _Column) -> bool:
    """Whether `second` holds the next finer fields of the time that `first` begins."""
    if first.part is None or second.part is None:
        return False
    if second.part is Part.AM_PM:
        return first.part.last_field >= dates.HOUR
    return second.part.first_field == first.part.last_field + 1


def _find_predecessors(column: _Column, others: list[_Column]) -> list[_Column]:
    """Prefer the columns that are named alike, as `end_date` and `end_time` are, then conventional names."""
    subject = roles.get_subject(column.name)
    scores = {}
    for other in others:
        other_subject = roles.get_subject(other.name)
        is_related = subject == other_subject or not (subject and other_subject) or column.kind is Kind.CLOCK
        is_related &= subject == other_subject or other.part is not Part.YEAR_ONLY
        if is_related and _can_follow(other, column):
            is_conventional = roles.get_name_rank(other.name, "time") is not None
            scores[other] = bool(subject) and subject == other_subject, is_conventional, not other_subject
    best_score = max(scores.values(), default=None)
    return [other for other, score in scores.items() if score == best_score]


def _find_groups(all_columns: list[_Column]) -> list[list[_Column]]:
    """Return each longest chain of parts, and each other column that is of use alone."""
    parts = [column for column in all_columns if column.part not in (None, Part.AM_PM)][:_MAX_PARTS]
    predecessors = {column: _find_predecessors(column, parts) for column in parts}

    def extend_chain(chain: list[_Column]) -> Iterator[list[_Column]]:
        successors = [column for column in parts if chain[-1] in predecessors[column]]
        if not successors and len(chain) > 1:
            yield chain
        for successor in successors:
            yield from extend_chain([*chain, successor])

    chains: list[list[_Column]] = []
    for column in parts:
        if _can_start(column) and not _has_earlier_start(column, predecessors):
            chains += islice(extend_chain([column]), _MAX_CANDIDATES)
    linked = {column for chain in chains for column in chain}
    return chains + [[column] for column in all_columns if column.kind is not None and column not in linked]


def _add_half_day(table: TableSource, group: list[_Column], all_columns: list[_Column]) -> list[_Column]:
    """Join the nearest column of AM and PM to a time of day whose hours stop at 12."""
    half_days = [column for column in all_columns if column.part is Part.AM_PM]
    for column in group if half_days else ():
        if column.part in (Part.CLOCK, Part.HOUR_ONLY):
            texts = table.get_texts(column.index_in_table)
            if all(re.fullmatch(r"(0?[1-9]|1[0-2])([:.][\d:.,]*)?", text) for text in texts):
                return [*group, min(half_days, key=lambda x: abs(x.index_in_table - column.index_in_table))]
    return group


def _can_start(column: _Column) -> bool:
    return column.part is not None and column.part.first_field in (dates.YEAR, dates.MONTH, dates.HOUR)


def _has_earlier_start(column: _Column, predecessors: dict[_Column, list[_Column]]) -> bool:
    return any(_can_start(x) or _has_earlier_start(x, predecessors) for x in predecessors[column])


def _group_given(table: TableSource, indices: list[int], pattern: str | None) -> list[list[_Column]]:
    """Join the consecutive columns that are parts of one time. Each later group breaks ties."""
    given = [_classify(table, index, pattern) for index in indices]
    if pattern and given and _fits(_join_sample(table, given), pattern):
        return [given]
    if len(given) >= 3 and all(re.fullmatch(r"[1-9]\d{3}(\.0+)?", x) for x in table.get_texts(indices[0])):
        # A year, a month and a day make a date under any names.
        for index, (column, part) in enumerate(zip(given, list(_NUMBER_PARTS)[:6], strict=False)):
            if index < 3 or (column.part is None and column.kind is not Kind.POSITION):
                given[index] = column._replace(part=part)
    groups: list[list[_Column]] = []
    for column in given:
        if groups and _can_start(groups[-1][0]) and _can_follow(groups[-1][-1], column):
            groups[-1].append(column)
        else:
            groups.append([column])
    return groups


def _join_sample(table: TableSource, group: list[_Column]) -> list[str]:
    texts = (table.get_texts(column.index_in_table) for column in group)
    return list(map(" ".join, zip(*texts, strict=False)))


def _build_candidate(table: TableSource, group: list[_Column], pattern: str | None) -> TimeCandidate:
    indices = tuple(column.index_in_table for column in group)
    names = tuple(column.name for column in group)
    parts = tuple(column.part or Part.TIMESTAMP for column in group)
    ranks = [rank for name in names if (rank := roles.get_name_rank(name, "time")) is not None]
    is_end = roles.is_end_name(names[-1]) and any(roles.are_interval_names(names[-1], x) for x in table.names)
    name_rank = min(ranks, default=_UNCONVENTIONAL + (not is_end)) + _GROUP_PENALTY * (len(group) > 1)
    if len(group) > 1:
        has_date = parts[0].first_field < dates.HOUR
        has_clock = parts[-1].last_field >= dates.HOUR
        kind = Kind.CLOCK if not has_date else Kind.TIMESTAMP if has_clock else Kind.DATE
    else:
        kind = Kind.COUNTER if group[0].kind is None else group[0].kind
        parts = parts if kind <= Kind.CLOCK else (Part.TIMESTAMP,)
    texts = _join_sample(table, group)
    is_derived = all(index in table.derived_indices for index in indices)
    pattern = pattern if pattern and _fits(texts, pattern) else None
    return TimeCandidate(indices, names, parts, kind, name_rank, len(set(texts)), is_derived, pattern)
