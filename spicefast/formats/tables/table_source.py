"""The format-independent view of a table: column names, sample rows, and a chunked column reader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from spicefast.formats.context import ReadContext
from spicefast.formats.tables import names as roles

if TYPE_CHECKING:
    import polars as pl

SAMPLE_ROWS = 200


class Chunk(NamedTuple):
    columns: list["pl.Series"]
    rows: Sequence[int]
    """Each row's number as shown in error messages."""


@dataclass(frozen=True)
class TableSource:
    name: str
    format_options: Mapping[str, Any]
    """The format, and any other options detected when opening the table, such as the separator."""
    names: Sequence[str]
    """With no header, these are the columns' numbers from 1."""
    sample: Sequence[Sequence[Any]]
    """Some rows, each as long as `names`. An empty cell is None."""
    read_chunks: Callable[[list[int]], Iterator[Chunk]]
    """Reads the columns at the given indices. It is called once."""
    has_header: bool = True
    case_attribute_indices: Sequence[int] = ()
    """The columns that are known to describe a whole case, and so cannot be an event's time."""
    derived_indices: Sequence[int] = ()
    """The columns that come from the names of directories."""

    @property
    def is_text(self) -> bool:
        """Whether the table is delimited text, whose number format depends on the writer's locale."""
        return "separator" in self.format_options

    def get_cells(self, column: int) -> list[Any]:
        return [row[column] for row in self.sample if row[column] is not None]

    def get_texts(self, column: int) -> list[str]:
        """Return the sample's cells in a column as text, without the empty ones."""
        texts = (
            x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in self.get_cells(column)
        )
        return list(filter(None, map(str.strip, texts)))

    def limit_to_sample(self) -> "TableSource":
        def read_chunks(indices: list[int]) -> Iterator[Chunk]:
            import polars as pl

            columns = [[row[i] if row[i] is None else str(row[i]) for row in self.sample] for i in indices]
            yield Chunk([pl.Series(cells, dtype=pl.String) for cells in columns], range(len(self.sample)))

        return replace(self, read_chunks=read_chunks)

    def find_list_columns(self) -> list[int]:
        return [
            i for i in range(len(self.names)) if any(isinstance(cell, list) for cell in self.get_cells(i)[:1])
        ]

    def is_wide(self, context: ReadContext) -> bool:
        if "format" in context.options or roles.is_header(self.names, context):
            return context.options.get("format") == "wide"
        return context.saved_layout.get("format") == "wide"

    def find_sequence_column(self, context: ReadContext) -> int | None:
        """Return the index of the column that holds a whole sequence in each cell, or None."""
        if "sequence" in context.options:
            return roles.require_column(self.names, context.options["sequence"], "sequence", self.name)
        list_indices = self.find_list_columns()
        if activity_indices := [
            i for i in list_indices if [self.names[i]] == context.options.get("activity")
        ]:
            return activity_indices[0]
        if roles.has_event_columns([x for i, x in enumerate(self.names) if i not in list_indices], context):
            return None
        if "sequence" in context.saved_layout and (
            matches := roles.find_matching_columns(self.names, context.saved_layout["sequence"], "sequence")
        ):
            return matches[0]
        scalar_names = [name for i, name in enumerate(self.names) if i not in list_indices]
        flat_list_indices = [
            i
            for i in list_indices
            if not any(isinstance(x, dict | list) for cell in self.get_cells(i)[:20] for x in cell[:1])
        ]
        matches = [i for i in flat_list_indices if roles.is_sequence_name(self.names[i], scalar_names)]
        return matches[0] if len(matches) == 1 else None

    def holds_events(self, context: ReadContext) -> bool:
        return not self.is_wide(context) and self.find_sequence_column(context) is None

    def with_constants(self, values: Mapping[str, str]) -> "TableSource":
        """Add columns that hold one value each."""
        added = {name: value for name, value in values.items() if name not in self.names}
        if not added or not self.has_header:
            return self
        width = len(self.names)
        constants = list(added.values())

        def read_chunks(indices: list[int]) -> Iterator[Chunk]:
            import polars as pl

            for columns, rows in self.read_chunks([i for i in indices if i < width] or [0]):
                stored_columns = iter(columns)
                yield Chunk(
                    [
                        next(stored_columns)
                        if i < width
                        else pl.repeat(constants[i - width], len(rows), eager=True)
                        for i in indices
                    ],
                    rows,
                )

        sample = [[*row, *constants] for row in self.sample]
        derived = range(width, width + len(added))
        return replace(
            self, names=[*self.names, *added], sample=sample, read_chunks=read_chunks, derived_indices=derived
        )


def build_padded_sample(rows: Sequence[Sequence[str | None]], width: int) -> list[list[str | None]]:
    """Return a sample from rows of text, without the empty ones."""
    stripped_rows = ([(cell or "").strip() or None for cell in row[:width]] for row in rows)
    return [row + [None] * (width - len(row)) for row in stripped_rows if any(row)][:SAMPLE_ROWS]
