"""Find where a table starts among its first rows, and whether it has a header."""

from collections.abc import Sequence
from typing import NamedTuple

from spicefast.formats import shapes
from spicefast.formats.context import ReadContext
from spicefast.formats.shapes import MAX_TITLE_ROWS
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import SAMPLE_ROWS


class TableHeader(NamedTuple):
    start: int
    """The index of the first data row."""
    names: list[str]
    has_header: bool


def find_named_header(rows: Sequence[Sequence[str]], context: ReadContext) -> TableHeader | None:
    """Find the first row that names the required columns."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if roles.is_header(row, context):
            return _parse_header(index, rows)
    return None


def infer_header(rows: Sequence[Sequence[str]], context: ReadContext) -> TableHeader:
    """Skip any title, and treat the next row as a header if it is unlike the rows below it."""
    nonempty_indices = [index for index, row in enumerate(rows[: SAMPLE_ROWS + MAX_TITLE_ROWS]) if any(row)]
    if not (table := shapes.drop_title_rows([rows[index] for index in nonempty_indices])):
        return TableHeader(0, [], False)
    start = nonempty_indices[len(nonempty_indices) - len(table)]
    first_row = [name for name in table[0] if name]
    is_unique = len(set(first_row)) == len(first_row) and all(
        set(first_row).isdisjoint(row) for row in table[1:]
    )
    is_wide = context.options.get("format", context.saved_layout.get("format")) == "wide"
    has_known_names = any(roles.find_conventional_columns(first_row, role) for role in ("case", "activity"))
    if (
        any(not name.isdecimal() for name in roles.list_requested_columns(context))
        or (is_unique and (is_wide or (has_known_names and not roles.list_requested_columns(context))))
        or (
            is_wide and all(map(str.isdecimal, first_row[1:])) and shapes.is_increasing_counter(first_row[1:])
        )
        or shapes.has_header(table, by_rarity=0 if roles.list_requested_columns(context) else 0.05)
    ):
        return _parse_header(start, rows)
    return TableHeader(start, [str(n + 1) for n in range(max(map(len, table)))], False)


def _parse_header(header_index: int, rows: Sequence[Sequence[str]]) -> TableHeader:
    names = list(rows[header_index])
    data_rows = [row for row in rows[header_index + 1 : header_index + 20] if any(row)]
    # R writes no header cell for its column of row names.
    has_row_names = (
        len(data_rows) > 1
        and all(len(row) == len(names) + 1 and row[-1] for row in data_rows)
        and len({row[0] for row in data_rows}) == len(data_rows)
    )
    return TableHeader(header_index + 1, [""] * has_row_names + names, True)
