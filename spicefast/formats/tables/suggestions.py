"""Find options that read a table whose columns have no conventional names, by trying them on its sample."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise, permutations
from typing import cast

import numpy as np

from spicefast.errors import DataError
from spicefast.formats import layout_checks, shapes
from spicefast.formats.ambiguity import Options, filter_working_options, format_alternatives
from spicefast.formats.context import NONE, ReadContext
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.columns import UnknownColumnsError
from spicefast.formats.tables.table_source import TableSource
from spicefast.options import ReadOptions
from spicefast.parallel.forks import require_polars

type TableOpener = Callable[[ReadContext], TableSource]

_MAX_COLUMNS = 20
_MAX_TRIALS = 12
_MIN_ROWS_TO_JUDGE = 8


def suggest_options(open_table_source: TableOpener, context: ReadContext) -> str | None:
    """Return the likeliest options under which the table's sample passes every check, or None."""
    require_polars()
    table = open_table_source(context)
    if not table.sample:
        return None
    run_trial = partial(_run_trial, open_table_source, context)
    if by_row := list(filter_working_options(run_trial, _list_row_layouts(table))):
        return format_alternatives(by_row)
    by_event = filter_working_options(run_trial, islice(_list_event_layouts(table), _MAX_TRIALS))
    return format_alternatives(islice(by_event, 1)) or None


def add_suggestion(error: UnknownColumnsError, context: ReadContext) -> DataError:
    table = error.table
    options = suggest_options(lambda _: table, context)
    message = f"{error.cause} Say what the columns hold, perhaps with {options}." if options else str(error)
    if "case" not in context.options and not roles.find_conventional_columns(table.names, "case"):
        message += " If all the rows are one sequence, the case is `none`."
    if table.is_text:
        return DataError(f"{message} If each line is a sequence, give --format lines.")
    if table.format_options["format"] != "xlsx":
        return DataError(f"{message} If a list in each row is a sequence, name it with --sequence.")
    return DataError(message)


def _run_trial(open_table_source: TableOpener, context: ReadContext, options: Options) -> None:
    from spicefast.formats.tables import rows
    from spicefast.formats.tables.events import EventLogBuilder

    trial = replace(context, options=cast(ReadOptions, {**context.options, **options}), is_trial=True)
    table = open_table_source(trial).limit_to_sample()
    if table.holds_events(trial):
        events = EventLogBuilder(table, trial)
        events.add(table)
        data = events.finish()
    else:
        data = next(rows.read_row_sequences(table, trial))
    corpus = data.corpus
    is_constant = len(corpus.symbols) > _MIN_ROWS_TO_JUDGE and all(len(np.unique(row)) < 2 for row in corpus)
    never_repeats = len(corpus) == 1 and corpus.bound == len(corpus.symbols) > _MIN_ROWS_TO_JUDGE
    if layout_checks.has_only_single_events(corpus.lengths) or is_constant or never_repeats:
        raise DataError("The sequences hold nothing to learn.")


def _get_option_name(table: TableSource, index: int) -> str:
    return table.names[index] or str(index + 1)


def _get_columns(table: TableSource) -> list[list[str]]:
    return [table.get_texts(index)[: shapes.SAMPLE_SIZE] for index in range(len(table.names))]


def _is_distinct(cells: list[str]) -> bool:
    return len(set(cells)) == len(cells) > 1


def _list_row_layouts(table: TableSource) -> Iterator[Options]:
    """Yield the options for each column that holds whole sequences, or else for a wide table."""
    columns = _get_columns(table)
    named = [
        i
        for i in roles.find_conventional_columns(table.names, "sequence")
        if not all(map(str.isdecimal, columns[i]))
    ]
    sequences = table.find_list_columns() or named or shapes.find_sequence_columns(columns)
    ids = [i for i, cells in enumerate(columns) if _is_distinct(cells) and i not in sequences]
    for index in sequences:
        case = next((i for i in ids if i < index or roles.score_role_hint(table.names[i], "case")), None)
        options = {} if case is None else {"case": _get_option_name(table, case)}
        options["sequence"] = _get_option_name(table, index)
        yield options | ({"format": "chars"} if all(map(str.isalpha, columns[index])) else {})
    if not sequences and not any(map(shapes.is_time_like_column, columns)) and _is_wide(table, columns):
        has_ids = 0 in ids and not any(set(columns[0]) & set(cells) for cells in columns[1:])
        yield {"format": "wide"} | ({"case": _get_option_name(table, 0)} if has_ids else {})


def _is_wide(table: TableSource, columns: list[list[str]]) -> bool:
    """Whether most columns draw on the same symbols. Small numbers do that by chance, so they need more."""
    recent = columns[-shapes.SAMPLE_SIZE :]
    if len(recent) < 3:
        return False
    is_numbered = table.has_header and sum(any(map(str.isdigit, x)) for x in table.names) * 2 > len(columns)
    are_words = not all(cell.isdecimal() for cell in recent[-1])
    if is_numbered or (are_words and table.has_header):
        return sum(not set(a).isdisjoint(b) for a, b in pairwise(recent)) * 2 >= len(recent) - 1
    is_ragged = len(recent[-1]) < len(recent[0]) and not table.has_header
    return is_ragged or (are_words and all(shapes.share_symbols(a, b) for a, b in pairwise(recent[1:])))


def _list_event_layouts(table: TableSource) -> Iterator[Options]:
    """Yield the options for pairs of a case and an activity, the likeliest first."""
    names = table.names
    columns = _get_columns(table)[:_MAX_COLUMNS]
    times = [i for i, cells in enumerate(columns) if shapes.is_time_like_column(cells)]
    # Neither a case nor an activity is a time, a row's own number or a measurement.
    usable = [
        i
        for i, cells in enumerate(columns)
        if i not in (*times, *table.find_list_columns())
        and not (roles.is_time_related(names[i]) or shapes.is_increasing_counter(cells))
        and (
            roles.score_role_hint(names[i], "case")
            or not any(re.fullmatch(r"-?\d+\.\d+", cell) for cell in cells)
        )
    ]

    def score_pair(pair: tuple[int, int]) -> tuple[int, ...]:
        case, activity = pair
        has_unique_symbols = (
            table.has_header
            and len(columns[activity]) > _MIN_ROWS_TO_JUDGE
            and _is_distinct(columns[activity])
        )
        activity_hint = roles.score_role_hint(names[activity], "activity") or -has_unique_symbols
        return -activity_hint, -roles.score_role_hint(names[case], "case"), case, activity < case, activity

    # With a header, the time is found again by its name and its values.
    time = {"time": [names[i] for i in times[:2]]} if times and not table.has_header else {}
    for case, activity in sorted(permutations(usable, 2), key=score_pair):
        yield {"case": _get_option_name(table, case), "activity": _get_option_name(table, activity), **time}
    if len(usable) == 1:
        yield {"case": NONE, "activity": _get_option_name(table, usable[0]), **time}
