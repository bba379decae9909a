"""Profile the candidates for the time over all the tables of a log, whose columns may differ."""

from collections.abc import Collection, Mapping

import polars as pl

from spicefast.formats.context import ReadContext
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.tables.time_candidates import Kind, find_candidates
from spicefast.formats.tables.time_profiles import Locator, TimeProfile, TimeProfiler


class TimeColumns:
    def __init__(self, context: ReadContext) -> None:
        self.is_given = False
        """Whether the user or the model named the columns."""
        self._context = context
        self._profilers: list[TimeProfiler] = []
        self._current: dict[TimeProfiler, list[int]] = {}
        self._table_names: list[str] = []
        self._row_count = 0

    def open_table(self, table: TableSource, used: Collection[int]) -> list[int]:
        """Return the indices of the columns that `add` needs. `used` has those with another role."""
        self._current = {}
        for profiler in self._profilers:
            matches = [roles.find_same_column(table.names, name) for name in profiler.candidate.names]
            if None not in matches:
                self._current[profiler] = [index for index in matches if index is not None]
        if not self._table_names or (not self.is_given and table.sample):
            candidates, is_given = find_candidates(
                table, self._context, [*used, *table.case_attribute_indices]
            )
            self.is_given = is_given and not self._table_names
            for candidate in candidates:
                indices = list(candidate.indices)
                is_known = any(set(indices) <= set(known) for known in self._current.values())
                is_unnamed = candidate.kind is Kind.INTEGER and not roles.has_position_word(
                    candidate.names[0]
                )
                if not self._table_names or not (is_known or is_unnamed):
                    self._profilers.append(TimeProfiler(candidate, self._context))
                    self._current[self._profilers[-1]] = indices
        self._fill_absent()
        self._table_names.append(table.name)
        return [index for indices in self._current.values() for index in indices]

    def _fill_absent(self) -> None:
        """Give missing values to the profilers whose columns the latest table lacked."""
        for profiler in self._profilers:
            if profiler.row_count < self._row_count:
                names = " + ".join(map(quote_excerpt, profiler.candidate.names))
                profiler.add_missing(
                    self._row_count - profiler.row_count,
                    f"{self._table_names[-1]} has no time column {names}, as another of the files has. "
                    "Give the tables the same columns, or keep their order with --time none.",
                )

    def add(self, cells: Mapping[int, pl.Series], cases: pl.Series, locate: Locator) -> None:
        for profiler, indices in list(self._current.items()):
            parts = [cells[index] for index in indices]
            # Most columns of small integers show in the first chunk that they count nothing.
            is_screened = profiler.candidate.kind is Kind.INTEGER and not (self._row_count or self.is_given)
            if is_screened and pl.DataFrame({"case": cases, "value": parts[0]}).n_unique() < len(cases):
                self._profilers.remove(profiler)
                del self._current[profiler]
            else:
                profiler.add(parts, locate)
        self._row_count += len(cases)

    def finish(self) -> list[TimeProfile]:
        self._fill_absent()
        return [profiler.finish() for profiler in self._profilers]
