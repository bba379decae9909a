"""Group tables with one event per row into one sequence per case."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import MAX_LABELS, Dataset, build_too_many_labels_error
from spicefast.errors import DataError, UsageError
from spicefast.formats import layout_checks
from spicefast.formats.ambiguity import AmbiguousLayout
from spicefast.formats.context import NONE, ReadContext
from spicefast.formats.parsing import times
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import columns, duplicates
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.attributes import AttributeCollector, AttributeValues
from spicefast.formats.tables.order import Cases, gather_rows
from spicefast.formats.tables.ordering import EventOrder, OrderResolver
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.tables.time_keys import compare_profiles
from spicefast.formats.tables.time_profiles import Locator, TimeProfile
from spicefast.formats.tables.time_reading import TimeColumns
from spicefast.formats.tables.values import CategoryEncoder, clean_column, join_columns
from spicefast.formatting import format_count
from spicefast_kernels import Array

_log = logging.getLogger(__name__)


class EventLogBuilder:
    """Accumulates tables chunk by chunk, and stores only a few numbers per event."""

    def __init__(self, table: TableSource, context: ReadContext) -> None:
        """The case, the activity and the attributes are chosen in `table`. Later tables need them too."""
        self._table = table
        self._context = context
        self._case, self._activity = columns.find_case_and_activity(table, context)
        self._key_indices = [i for i in (self._case, *self._activity) if i is not None]
        self._times = TimeColumns(context)
        self._attributes = AttributeCollector(table, context, self._case)
        self._cases = CategoryEncoder(table.format_options["format"])
        self._symbols = CategoryEncoder(table.format_options["format"])
        self._table_starts: list[int] = []

    @property
    def has_seen_no_rows(self) -> bool:
        """If so, the columns were chosen by name alone, and should be chosen again in the next table."""
        return not self._table.sample and not self._symbols

    def add(self, table: TableSource) -> None:
        self._table_starts.append(len(self._symbols))
        indices = {i: self._find_column(table, i) for i in (*self._key_indices, *self._attributes.columns)}
        time_indices = self._times.open_table(table, [indices[i] for i in self._key_indices])
        selected = list(dict.fromkeys([*indices.values(), *time_indices]))
        for chunk in table.read_chunks(selected):
            cells = {
                i: clean_column(x, table.format_options["format"])
                for i, x in zip(selected, chunk.columns, strict=True)
            }
            kept = _find_event_rows(cells, indices[self._activity[0]], table)
            if kept is not None:
                cells = {i: column.gather(kept) for i, column in cells.items()}
            locate = partial(_locate_row, table, chunk.rows, kept)
            cells_by_column = {i: cells[index] for i, index in indices.items()}
            self._require_keys(cells_by_column, locate)
            _require_scalars(cells, table)
            activities = join_columns([cells_by_column[i] for i in self._activity], "+")
            cases = (
                pl.zeros(len(activities), pl.Int8, eager=True)
                if self._case is None
                else cells_by_column[self._case]
            )
            self._cases.add(cases)
            self._symbols.add(activities)
            self._times.add(cells, cases, locate)
            self._attributes.add(cells_by_column)

    def _find_column(self, table: TableSource, column: int) -> int:
        name = self._table.names[column]
        index = column if table is self._table else roles.find_same_column(table.names, name)
        if index is None:
            raise DataError(
                f"{table.name} has no column {quote_excerpt(name)}, as {self._table.name} has. "
                "Give the tables the same columns, or name only those of one log."
            )
        return index

    def _require_keys(self, cells: dict[int, pl.Series], locate: Locator) -> None:
        for index in self._case, self._activity[0]:
            if index is None or not cells[index].has_nulls():
                continue
            location = locate(cells[index].is_null().arg_true()[0])
            name = quote_excerpt(self._table.names[index])
            if self._table.format_options["format"] == "xes":
                raise DataError(
                    f"{location}: an event has no {name}. Add it, or name another attribute with --activity."
                )
            raise DataError(f"{location}: {name} is empty or missing. Fill it in or delete the row.")

    def finish(self, ids: list[str] | None = None) -> Dataset:
        """With `ids`, the case column holds indices into them, and a case may have no events."""
        table = self._table
        has_many_tables = len(self._table_starts) > 1
        case_numbers, case_ids = self._cases.finish(merges_whole_floats=has_many_tables)
        symbols, labels = self._symbols.finish(merges_whole_floats=has_many_tables)
        if not len(symbols) and ids is None:
            raise DataError(f"{table.name}: the table has no events. Add at least one.")
        if len(labels) > MAX_LABELS:
            raise build_too_many_labels_error()
        if ids is not None:
            case_numbers = np.array(case_ids, np.int32)[case_numbers]
            case_ids = ids
        cases = Cases(case_numbers, len(case_ids), self._table_starts, are_traces=ids is not None)
        if ids is None:
            self._verify_case_column(cases)

        profiles = compare_profiles(self._times.finish(), cases) if len(symbols) else []
        kept_rows = self._find_distinct_rows(cases, symbols, profiles)
        if kept_rows is not None:
            cases = cases.select_rows(kept_rows)
            symbols = symbols[kept_rows]
            profiles = [profile.select_rows(kept_rows) for profile in profiles]
        resolver = OrderResolver(table.name, cases, symbols, profiles)
        order = resolver.resolve(self._times.is_given, "dates" in self._context.options)
        offsets = cases.offsets
        del resolver, profiles, cases, case_numbers
        corpus = Corpus.unchecked(gather_rows(symbols, order.rows), offsets, len(labels))
        del symbols
        layout = self._describe_layout(order)
        event_columns = None
        schema = Schema()
        if len(order.rows):
            attributes = self._attributes.finish(layout.get("dates"))
            if attributes.texts:
                layout["use"] = list(attributes.texts)
            if attributes.decimal_mark:
                layout["decimal"] = attributes.decimal_mark
            event_columns, schema = self._build_columns(order, layout["time"], attributes, kept_rows)
        data = Dataset(corpus.with_columns(event_columns), labels, case_ids, layout, schema)
        return data if table.format_options["format"] == "frame" else data.normalize_labels()

    def _verify_case_column(self, cases: Cases) -> None:
        context = self._context
        is_inferred = context.purpose != "answer" and not {"case", "format"} & context.options.keys()
        if (
            is_inferred
            and self._case is not None
            and layout_checks.has_only_single_events(np.diff(cases.offsets))
        ):
            name = quote_excerpt(self._table.names[self._case])
            raise columns.UnknownColumnsError(
                f"{self._table.name}: every case has one event, if {name} is the case.", self._table
            )

    def _find_distinct_rows(self, cases: Cases, symbols: Array, profiles: list[TimeProfile]) -> Array | None:
        """Return the rows that are not copies from overlapping tables, or None for all rows."""
        policy = self._context.options.get("duplicates")
        if len(self._table_starts) == 1 or policy == "keep" or not len(symbols):
            return None
        copies = duplicates.find_copies(
            self._table.name, cases, symbols, profiles, self._times.is_given, is_requested=policy == "drop"
        )
        if not len(copies):
            return None
        self._log_message(
            logging.WARNING,
            f"{format_count(len(copies), 'event')} that several files repeat will count once.",
        )
        return np.delete(np.arange(len(symbols)), copies)

    def _describe_layout(self, order: EventOrder) -> dict[str, Any]:
        names = self._table.names
        time_names = [name for key in order.keys for name in key.candidate.names]
        layout = {
            **self._table.format_options,
            "case": NONE if self._case is None else names[self._case],
            "activity": [names[i] for i in self._activity],
            "time": time_names or self._context.options.get("time") or [],
        }
        if len(order.seconds) == 1 and order.dates:
            layout["dates"] = order.dates
        ordering = f"by {' + '.join(map(quote_excerpt, time_names))}" if time_names else "as they stand"
        activities = " + ".join(map(quote_excerpt, layout["activity"]))
        self._log_message(
            logging.INFO,
            f"Cases from {quote_excerpt(layout['case'])}, activities from {activities}, ordered {ordering}.",
        )
        return layout

    def _build_columns(
        self, order: EventOrder, time_names: list[str], attributes: AttributeValues, kept_rows: Array | None
    ) -> tuple[Array | None, Schema]:
        """Return the times and the attributes in `order`, whose rows index `kept_rows` if there are any."""
        names = self._table.names
        for name in order.keys[0].candidate.names if order.keys else ():
            if name in [names[i] for i in self._attributes.columns]:
                raise UsageError(
                    f"{self._table.name}: {quote_excerpt(name)} is already the time. Leave it out of --use."
                )
        seconds = self._get_seconds(order)
        used = {*time_names, *(names[i] for i in (*self._key_indices, *self._attributes.columns))}
        unused = [name for name in names if name and name not in used]
        schema = Schema(None if seconds is None else order.keys[0].clock, attributes.texts, unused)
        if seconds is None and not attributes.values:
            return None, schema
        table = np.full((len(order.rows), 1 + len(attributes.values)), np.nan)
        if seconds is not None:
            gather_rows(seconds, order.rows, table[:, 0])
        table_rows = order.rows if kept_rows is None else kept_rows[order.rows]
        for index, values in enumerate(attributes.values, 1):
            if values is not None:
                gather_rows(values, table_rows, table[:, index])
        return table, schema

    def _get_seconds(self, order: EventOrder) -> Array | None:
        """Ambiguous dates may order a log, but they give no times."""
        if not order.keys:
            return None
        source_name = self._table.name
        time_key = order.keys[0]
        seconds, *alternatives = order.seconds.values()
        if time_key.missing and (untimed_count := np.count_nonzero(np.isnan(seconds))):
            self._log_message(
                logging.WARNING,
                f"{source_name}: events with no time ({untimed_count:,}) stay after the one before.",
            )
        if not self._context.reads_times:
            return None
        if not all(np.array_equal(seconds, alternative, equal_nan=True) for alternative in alternatives):
            if self._context.requires_times:
                cause = (
                    f"{source_name}: dates such as {quote_excerpt(time_key.example)} can be read two ways."
                )
                raise AmbiguousLayout(cause, [{"dates": dates} for dates in order.seconds])
            cause = times.describe_ambiguous_date(time_key.example, list(order.seconds))
            self._log_message(
                logging.WARNING, f"{source_name}: the times only order the events, because {cause}"
            )
            return None
        low, high = times.SERIAL_RANGE
        if (
            time_key.clock == "numbers"
            and low <= seconds.min() <= seconds.max() < high
            and (seconds % 1).any()
        ):
            self._log_message(
                logging.WARNING,
                f"{source_name}: {quote_excerpt(time_key.candidate.names[0])} is read as plain numbers, "
                "such as seconds since midnight. "
                "If they are a spreadsheet's serial dates, give --dates serial.",
            )
        return seconds

    def _log_message(self, level: int, message: str) -> None:
        if not self._context.is_trial:
            _log.log(level, "%s", message)


def _require_scalars(cells: dict[int, pl.Series], table: TableSource) -> None:
    for index, column in cells.items():
        if column.dtype.is_nested():
            raise DataError(
                f"{table.name}: {quote_excerpt(table.names[index])} holds lists. "
                "Name a column of single values."
            )


def _locate_row(table: TableSource, row_numbers: Sequence[int], kept: pl.Series | None, row: int) -> str:
    unit = "in the trace at line" if table.format_options["format"] == "xes" else "row"
    return f"{table.name}, {unit} {row_numbers[row if kept is None else kept[row]]}"


def _find_event_rows(
    cells: dict[int, pl.Series], activity_index: int, table: TableSource
) -> pl.Series | None:
    """Return the indices of rows that are not empty, a divider or a repeated header, or None for all rows."""
    has_text_header = table.has_header and table.is_text
    # Markdown and database consoles print a divider line under the header.
    divider = [cell for row in table.sample[:1] for cell in row if cell] if has_text_header else []
    has_divider = len(divider) > 1 and not "".join(divider).strip("-=:+ ")
    may_repeat_header = has_text_header and (cells[activity_index] == table.names[activity_index]).any()
    if table.format_options["format"] == "xes" or not (
        cells[activity_index].has_nulls() or has_divider or may_repeat_header
    ):
        return None
    checked_columns = {
        i: pl.lit(column)
        for i, column in cells.items()
        if i not in table.derived_indices or i == activity_index
    }
    conditions = [[column.is_null() for column in checked_columns.values()]]
    if has_text_header:
        conditions.append(
            [column.eq_missing(pl.lit(table.names[i])) for i, column in checked_columns.items()]
        )
    if has_divider:
        conditions.append([column.is_in(divider).fill_null(False) for column in checked_columns.values()])
    return (~pl.select(pl.any_horizontal(map(pl.all_horizontal, conditions))).to_series()).arg_true()
