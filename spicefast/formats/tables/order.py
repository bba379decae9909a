"""Sort the rows of an event table by case, and within each case by time."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array
from spicefast_kernels.text import row_order

# The share of a newest-first file's steps that may go forward in time all the same.
_MAX_FORWARD_SHARE = 0.05
# NumPy widens indices to 64 bits, so long arrays are indexed in parts.
_PART_SIZE = 1 << 20
_SAMPLE_SIZE = 1 << 12


class Direction(Enum):
    OLDEST_FIRST = auto()
    NEWEST_FIRST = auto()
    UNKNOWN = auto()


class StepCounts(NamedTuple):
    """How often a value rises, falls and stays from one event of a case to the next."""

    rising: int
    falling: int
    tied: int


class Cases:
    def __init__(
        self,
        numbers: Array,
        case_count: int,
        table_starts: Sequence[int] = (0,),
        are_traces: bool = False,
    ) -> None:
        """`numbers` has each row's case, and `table_starts` the first row of each table.

        If the cases `are_traces` of XES, their events are in order wherever the times do not say otherwise.
        """
        self.numbers = numbers
        self.table_starts = np.array(table_starts, np.int64)
        self.are_traces = are_traces
        self.offsets = np.zeros(case_count + 1, np.int64)
        for start in range(0, len(numbers), _PART_SIZE):
            self.offsets[1:] += np.bincount(numbers[start : start + _PART_SIZE], minlength=case_count)
        np.cumsum(self.offsets, out=self.offsets)

    def select_rows(self, rows: Array) -> "Cases":
        """`rows` is in ascending order."""
        table_starts = rows.searchsorted(self.table_starts).tolist()
        return Cases(self.numbers[rows], len(self.offsets) - 1, table_starts)

    @cached_property
    def file_order(self) -> Array:
        """The rows, case by case."""
        order = np.empty(len(self.numbers), np.uint32)
        row_order.group_rows(self.numbers, self.offsets, order)
        return order

    def count_steps(self, values: Array, order: Array, within_tables: bool = False) -> StepCounts:
        table_starts = self.table_starts if within_tables else self.table_starts[:1]
        return StepCounts(*row_order.count_steps(order, self.offsets, values, table_starts))

    def sample_steps(self, values: Array, within_tables: bool = False) -> StepCounts:
        """Count the steps in the file's order, in only the first cases if `values` varies in those."""
        table_starts = self.table_starts if within_tables else self.table_starts[:1]
        steps = StepCounts(
            *row_order.count_steps(self.file_order, self.offsets[:_SAMPLE_SIZE], values, table_starts)
        )
        is_enough = steps.rising + steps.falling >= _SAMPLE_SIZE or len(self.offsets) <= _SAMPLE_SIZE
        return steps if is_enough else self.count_steps(values, self.file_order, within_tables)

    def sort_rows(self, keys: Sequence[Array], order: Array, reverses_ties: bool = False) -> Array:
        """Sort by each key in turn. Rows that tie on all of them keep their `order`, or take its reverse."""
        if len(keys) > 2:
            # The first key often has no ties, and the others then cannot matter.
            sorted_rows = self.sort_rows(keys[:1], order)
            if not self.count_steps(keys[0], sorted_rows).tied:
                return sorted_rows
        order = order.copy()
        for index, key in enumerate(reversed(keys)):
            row_order.sort_cases(order, self.offsets, key, reverses_ties and index == 0)
        return order

    def detect_direction(self, keys: Sequence[Array]) -> Direction:
        """Return which way the file runs, by the first of the `keys` that varies within a case."""
        if self.are_traces:
            return Direction.OLDEST_FIRST
        all_steps = (self.sample_steps(key, within_tables=True) for key in keys)
        rising, falling, _ = next((x for x in all_steps if x.rising or x.falling), StepCounts(0, 0, 0))
        if rising > _MAX_FORWARD_SHARE * falling:
            return Direction.OLDEST_FIRST
        if falling > 1:
            return Direction.NEWEST_FIRST
        # The cases themselves show too little, so the whole file is judged.
        differences = np.diff(keys[0])
        if not (differences < 0).any() or (differences > 0).any():
            return Direction.OLDEST_FIRST
        # Cases whose rows are mixed were sorted by time alone. Whole cases may be listed newest first.
        is_mixed = np.count_nonzero(np.diff(self.numbers)) >= len(self.offsets) - 1
        if falling or is_mixed:
            return Direction.NEWEST_FIRST
        return Direction.UNKNOWN if np.count_nonzero(differences) > 1 else Direction.OLDEST_FIRST

    def fill_missing(self, values: Array, order: Array) -> Array:
        """Give each NaN the value before it in its case's `order`, or else the lowest value of all."""
        if not np.isnan(values.sum()):
            return values
        ordered = gather_rows(values, order)
        is_source = ~np.isnan(ordered)
        is_source[self.offsets[:-1][np.diff(self.offsets) > 0]] = True
        filled = np.empty_like(values)
        filled[order] = ordered[np.maximum.accumulate(np.arange(len(order)) * is_source)]
        return np.nan_to_num(filled, copy=False, nan=np.fmin.reduce(values, initial=0))

    def compute_spans(self, values: Array, order: Array) -> Array:
        """Return the last value minus the first, for each case that has events."""
        has_events = np.diff(self.offsets) > 0
        firsts = order[self.offsets[:-1][has_events]]
        lasts = order[self.offsets[1:][has_events] - 1]
        return np.asarray(values[lasts] - values[firsts])


def gather_rows(values: Array, order: Array, out: Array | None = None) -> Array:
    """Return `values[order]`."""
    out = np.empty(len(order), values.dtype) if out is None else out
    for start in range(0, len(order), _PART_SIZE):
        out[start : start + _PART_SIZE] = values[order[start : start + _PART_SIZE]]
    return out
