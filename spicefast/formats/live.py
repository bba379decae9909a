"""Stream events from JSON Lines or a table with a header. Invalid lines are logged and skipped."""

import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress, takewhile
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.columns import LiveEvents, warn_missing_column
from spicefast.data.dataset import normalize_label_text
from spicefast.errors import DataError, UsageError
from spicefast.formats import cells, refused
from spicefast.formats.context import NONE, ReadContext
from spicefast.formats.parsing.attributes import parse_attribute
from spicefast.formats.parsing.event_times import ClockCheck, TimeReader
from spicefast.formats.parsing.time_formats import PART_SEPARATOR, Part
from spicefast.formats.reading import open_source
from spicefast.formats.source import NOT_UTF8_MESSAGE, Source, quote_excerpt
from spicefast.formats.tables import columns, delimited, records
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.suggestions import add_suggestion
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.tables.time_candidates import find_candidates
from spicefast.formatting import format_count
from spicefast.parallel.forks import require_polars
from spicefast.store.files import PathLike

_log = logging.getLogger(__name__)
_MAX_WARNINGS = 20
_MAX_TITLE_LINES = 10
_MAX_CACHED_LAYOUTS = 1000
# A comment needs whitespace after `#`, because `#1001` may be a case id.
_BLANK_OR_COMMENT = re.compile(rb"\s*(#+\s|//|$)")
_OBJECT = re.compile(rb'\s*\{\s*".*\}\s*')
_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")


class _ColumnLayout(NamedTuple):
    """The index of each role's column in a table, or key in an object. An absent column is None."""

    case: int | None
    activity: list[int]
    time: list[int]
    attributes: list[int | None]
    time_parts: tuple[Part, ...] = ()
    decimal_mark: str | None = None

    @classmethod
    def from_table(cls, table: TableSource, context: ReadContext) -> "_ColumnLayout":
        case, activity = columns.find_case_and_activity(table, context)
        if not (context.reads_times or "use" in context.saved_layout or "use" in context.options):
            return cls(case, activity, [], [])
        require_polars()
        from spicefast.formats.tables import attributes

        used = [i for i in (case, *activity) if i is not None]
        candidates, is_given = find_candidates(table, context, used) if context.reads_times else ([], False)
        # Events are processed in arrival order, so a column that only breaks ties is not needed.
        time = next((x for x in candidates if is_given or x.kind.is_time), None)
        return cls(
            case,
            activity,
            list(time.indices) if time else [],
            list(attributes.resolve_attribute_columns(table.names, context, table.name).values()),
            time.parts if time else (),
            attributes.get_default_decimal_mark(table.format_options, context),
        )

    def parse_event(self, row: Sequence[Any]) -> "_Event | None":
        """Parse `row` as an event. Return None if both its case and its activity are empty."""
        case = "0" if self.case is None else row[self.case]
        try:
            case, (symbol, has_activity) = (
                "" if case is None else case.strip(),
                _build_symbol(*[row[i] for i in self.activity]),
            )
        except (AttributeError, TypeError):
            raise DataError("a case or an activity is not a string or a number.") from None
        if not (case and has_activity):
            if case or symbol:
                raise DataError(f"it has no {'activity' if case else 'case'}.")
            return None
        if not (self.time or self.attributes):
            return case, symbol, "", (), self
        time_cells, values = (
            ["" if i is None or row[i] is None else str(row[i]).strip() for i in indices]
            for indices in (self.time, self.attributes)
        )
        return case, symbol, PART_SEPARATOR.join(time_cells), values, self


@lru_cache(1 << 16)
def _build_symbol(*cells: str | None) -> tuple[str, bool]:
    """Return the joined activity `cells`, and whether the first cell is non-empty."""
    parts = ["" if cell is None else cell.strip() for cell in cells]
    return normalize_label_text("+".join(filter(None, parts))), bool(parts[0])


type _Event = tuple[str, str, str, Sequence[str], _ColumnLayout]
"""A case, a symbol, a time, the attributes, and the layout that they were read by."""
type _Parser = Callable[[str], _Event | None]


def stream_events(path: PathLike, context: ReadContext, check_clock: ClockCheck) -> Iterator[LiveEvents]:
    """Yield a batch of events for each block of lines that arrives."""
    source = open_source(path, replace(context, is_live=True))
    while not _can_detect_layout(source, context) and source.lengthen_head():
        pass
    if not source.head.strip():
        return
    refused.check_bytes(source)
    if _ARRAY_OF_OBJECTS.match(source.head):
        raise DataError(
            f"{source.name} is a JSON array, and watch reads one object on each line. "
            "Convert it to JSON Lines, as with `jq -c '.[]'`."
        )
    parse, line_number = (_build_json_parser if _has_objects(source) else _build_table_parser)(
        source, context
    )
    time_reader = TimeReader(context.saved_layout, context.options.get("dates"), check_clock)
    valid_count = invalid_count = 0

    def report_invalid_line(line_number: int, error: Exception) -> None:
        nonlocal invalid_count
        if (invalid_count := invalid_count + 1) <= _MAX_WARNINGS:
            _log.warning(
                "%s, line %d is left out: %s", source.name, line_number, _describe_error(error, source)
            )

    for block in source.iter_blocks(sum(map(len, source.lines[:line_number]))):
        events_by_line = {}
        for line in block.splitlines():
            line_number += 1
            try:
                if line.strip() and (event := parse(line.decode())):
                    events_by_line[line_number] = event
            except (ValueError, RecursionError, csv.Error) as error:
                report_invalid_line(line_number, error)
        if events_by_line and (
            batch := _read_batch(events_by_line, context, time_reader, report_invalid_line)
        ):
            valid_count += len(batch.cases)
            yield batch
    if invalid_count:
        outcome = "was left out. Correct it" if invalid_count == 1 else "were left out. Correct them"
        raise DataError(
            f"{source.name}: {invalid_count:,} of {format_count(valid_count + invalid_count, 'line')} "
            f"{outcome}."
        )


def _count_leading_comments(source: Source) -> int:
    """Count the blank lines and comments at the top."""
    return len(list(takewhile(_BLANK_OR_COMMENT.match, source.lines)))


def _has_objects(source: Source) -> bool:
    """A banner or a partial line may precede the first object. It is reported like any invalid line."""
    first_lines = source.lines[_count_leading_comments(source) :][: _MAX_TITLE_LINES + 1]
    return any(line.lstrip().startswith(b"{") for line in first_lines[:1]) or any(
        map(_OBJECT.fullmatch, first_lines)
    )


def _can_detect_layout(source: Source, context: ReadContext) -> bool:
    """Whether enough input has arrived to distinguish JSON Lines from a table, and to find the header."""
    if _count_leading_comments(source) == len(source.lines):
        return False
    if _has_objects(source) or "activity" in context.options or len(source.lines) > _MAX_TITLE_LINES:
        return True
    refused.check_bytes(source)
    return delimited.has_named_header(source, context)


def _read_batch(
    events_by_line: dict[int, _Event],
    context: ReadContext,
    time_reader: TimeReader,
    report_invalid_line: Callable[[int, Exception], None],
) -> LiveEvents | None:
    """Return the events whose times are valid, or None if there are none."""
    cases, symbols, times, values, layouts = zip(*events_by_line.values(), strict=True)
    if not (any(times) or any(values)):
        return LiveEvents(cases, symbols)
    seconds, clock, errors = time_reader.read(times, [layout.time_parts for layout in layouts])
    if errors:
        line_numbers = list(events_by_line)
        for index, message in errors.items():
            report_invalid_line(line_numbers[index], DataError(message))
        if len(errors) == len(cases):
            return None
        is_valid = [index not in errors for index in range(len(cases))]
        seconds = list(compress(seconds, is_valid))
        cases, symbols, values = (tuple(compress(column, is_valid)) for column in (cases, symbols, values))
    dates = context.options.get("dates", context.saved_layout.get("dates"))
    table = [
        np.array(seconds),
        *(parse_attribute(x, dates, layouts[0].decimal_mark) for x in zip(*values, strict=True)),
    ]
    return LiveEvents(cases, symbols, np.column_stack(table), clock)


def _describe_error(error: Exception, source: Source) -> str:
    if isinstance(error, DataError):
        return str(error).removeprefix(f"{source.name}: ")
    return NOT_UTF8_MESSAGE if isinstance(error, UnicodeError) else f"it cannot be parsed ({error})."


def _build_json_parser(source: Source, context: ReadContext) -> tuple[_Parser, int]:
    """The first event determines the role of each key. Later objects may use variant or additional keys."""
    layout_cache: dict[tuple[str, ...], _ColumnLayout] = {}
    first_event_keys: list[str] = []
    unused_keys: set[str] = set()

    def resolve_layout(record: dict[str, Any]) -> _ColumnLayout:
        row = [None if type(value) is list else value for value in record.values()]
        names = ["" if type(value) is list else key for key, value in record.items()]
        table = TableSource(source.name, {"format": "jsonl"}, names, [row], lambda _: iter(()))
        # Reuse the first event's keys, so that a new key cannot make the choice ambiguous.
        has_first_keys = bool(first_event_keys) and all(
            key in record or key == NONE for key in first_event_keys[:2]
        )
        overrides: Any = (
            {"case": first_event_keys[0], "activity": [x for x in first_event_keys[1:] if x in record]}
            if has_first_keys
            else {}
        )
        if first_event_keys:
            # Only the first event must have every key that the options name.
            options = context.options
            find_matches = partial(roles.find_attribute_columns, names)
            overrides |= {"use": list(filter(find_matches, options["use"]))} if "use" in options else {}
            overrides |= {} if all(map(find_matches, options.get("time", ()))) else {"time": [NONE]}
        layout = _ColumnLayout.from_table(table, replace(context, options={**context.options, **overrides}))
        chosen_keys = [
            NONE if layout.case is None else names[layout.case],
            *(names[i] for i in layout.activity),
        ]
        if not first_event_keys:
            first_event_keys[:] = chosen_keys
            unused_keys.update(set(names) - set(chosen_keys))
        # A key that was unused in the first event, such as its `id`, cannot become the case or the activity.
        for role, key in zip(("case", "activity"), chosen_keys, strict=False):
            if key in unused_keys:
                raise DataError(f"it has no {role}.")
        return layout

    def parse(line: str) -> _Event | None:
        # Much faster than `decode`, which searches for whitespace at both ends.
        record, end = records.DECODER.raw_decode(line := line.strip())
        if type(record) is not dict or end < len(line):
            raise DataError(f"{quote_excerpt(line)} is not a JSON object.")
        if not (record := records.flatten_object(record) if line.find("{", 1) > 0 else record):
            return None
        if (keys := tuple(record)) not in layout_cache:
            if len(layout_cache) > _MAX_CACHED_LAYOUTS:
                layout_cache.clear()
            layout_cache[keys] = resolve_layout(record)
        return layout_cache[keys].parse_event(list(record.values()))

    return parse, _count_leading_comments(source)


def _build_table_parser(source: Source, context: ReadContext) -> tuple[_Parser, int]:
    """Return a parser for one row, and the number of lines before the data."""
    table, skipped_line_count = delimited.open_table(source, context)
    separator = table.format_options["separator"]
    try:
        layout = _ColumnLayout.from_table(table, context)
    except columns.UnknownColumnsError as error:
        raise add_suggestion(error, context) from None
    if "session_gap" in context.options and context.session_gap and not layout.time:
        raise UsageError(f"--session-gap needs times, and {source.name} has none. Name them with --time.")
    for name, column in zip(context.saved_layout.get("use", ()), layout.attributes, strict=True):
        if column is None:
            warn_missing_column(source.name, name)
    key_indices = [i for i in (layout.case, *layout.activity) if i is not None]
    header = [table.names[i] for i in key_indices] if table.has_header else None

    is_quote_open = False

    def parse(line: str) -> _Event | None:
        nonlocal is_quote_open
        has_unpaired_quote = line.count('"') % 2 == 1
        if has_unpaired_quote and is_quote_open:
            is_quote_open = False
            raise DataError("it ends a quoted cell from an earlier line. Put each event on one line.")
        try:
            row = delimited.split_row(line, separator)
        except csv.Error:
            if not has_unpaired_quote:
                raise
            is_quote_open = True
            raise DataError("a quoted cell is not closed. Put each event on one line.") from None
        if any(row[len(table.names) :]):
            raise DataError(f"it has {len(row)} cells, and the header has {len(table.names)}.")
        row += [""] * (len(table.names) - len(row))
        if not any(row) or [row[i] for i in key_indices] == header:
            return None
        return layout.parse_event(
            [cells.remove_formula_guards([x])[0] if x else x for x in row] if "'" in line else row
        )

    return parse, skipped_line_count
