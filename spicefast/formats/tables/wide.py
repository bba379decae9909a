"""Wide tables in text: a row for each sequence, and a column for each step."""

from spicefast.formats.context import ReadContext
from spicefast.formats.source import Source
from spicefast.formats.tables import delimited

read = delimited.read


def can_read(source: Source, context: ReadContext) -> bool:
    """Match only if the model was trained on a wide table, and the first row has an unknown symbol."""
    if context.saved_layout.get("format") != "wide":
        return False
    first_row = source.lines[0].decode(errors="replace").split(context.saved_layout.get("separator", ","))
    return (
        len(first_row) > 1 and context.compute_known_fraction(cell.strip('"\r\n ') for cell in first_row) < 1
    )
