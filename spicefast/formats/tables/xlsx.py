"""Excel workbooks."""

import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.source import Source, check_expansion, quote_excerpt
from spicefast.formats.tables import headers
from spicefast.formats.tables.table_source import SAMPLE_ROWS, Chunk, TableSource, build_padded_sample
from spicefast.parallel.forks import require_polars

if TYPE_CHECKING:
    import polars as pl

_log = logging.getLogger(__name__)
_MAX_SPARSE_CELLS = 1 << 24
# A cell with a value, in column AA or further right.
_MULTI_LETTER_CELL = re.compile(rb'c r="([A-Z]{2,3})\d+"[^/>]*>')


def can_read(source: Source, context: ReadContext) -> bool:
    return source.start.startswith(b"PK\x03\x04") and (
        source.named_format == "xlsx"
        or b"xl/workbook.xml" in source.start
        or b"xl/worksheets/" in source.start
    )


def read(source: Source, context: ReadContext) -> Iterator[TableSource]:
    """Read the first sheet whose header names the columns, and the others that have the same header."""
    require_polars()
    sheets = _load_sheets(source)
    rows = {
        name: [[(cell or "").strip() for cell in row] for row in sheet.head(2 * SAMPLE_ROWS).rows()]
        for name, sheet in sheets.items()
    }
    sheet_headers = {
        name: header for name in sheets if (header := headers.find_named_header(rows[name], context))
    }
    sheet_headers = sheet_headers or {name: headers.infer_header(rows[name], context) for name in sheets}
    first_header = next(iter(sheet_headers.values()))
    matching_headers = {
        name: header
        for name, header in sheet_headers.items()
        if {*filter(None, header.names)} == {*filter(None, first_header.names)}
    }
    if len(sheets) > 1:
        _log.warning(
            "%s: of %d sheets, reading %s.",
            source.name,
            len(sheets),
            ", ".join(map(quote_excerpt, matching_headers)),
        )
    for name, header in matching_headers.items():
        location = f"{source.name}, sheet {quote_excerpt(name)}" if len(sheets) > 1 else source.name
        sample = build_padded_sample(rows[name][header.start :], len(header.names))
        chunks = partial(_read_chunks, sheets[name], header.start)
        yield TableSource(location, {"format": "xlsx"}, header.names, sample, chunks, header.has_header)


def _load_sheets(source: Source) -> dict[str, "pl.DataFrame"]:
    """Return the visible sheets that are not empty, as text."""
    import fastexcel
    import polars as pl

    content = source.read_bytes()
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        check_expansion(sum(member.file_size for member in archive.infolist()), len(content), source.name)
        for member in archive.namelist():
            if member.startswith("xl/worksheets/"):
                _check_extent(archive.read(member), source.name)
        workbook = fastexcel.read_excel(content)
        loaded = (
            workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            for name in workbook.sheet_names
        )
        sheets = {x.name: pl.DataFrame(x) for x in loaded if x.visible == "visible" and x.height and x.width}
    except (zipfile.BadZipFile, zlib.error, fastexcel.FastExcelError, pl.exceptions.PolarsError):
        raise DataError(f"{source.name}: the workbook is damaged or cut short. Save it again.") from None
    if not sheets:
        raise DataError(f"{source.name}: the workbook is empty. Add at least one sequence.")
    return sheets


def _check_extent(sheet: bytes, source_name: str) -> None:
    """The library allocates every cell up to the last row and column that hold a value."""
    last_value = sheet.rfind(b"c>")
    last_row = re.match(rb'c r="[A-Z]+(\d+)', sheet[sheet.rfind(b'c r="', 0, max(last_value, 0)) :])
    row_count = int(last_row[1][:9]) if last_row else 0
    max_column_count = max(_MAX_SPARSE_CELLS, len(sheet)) // max(row_count, 1)
    letters = max(_MULTI_LETTER_CELL.findall(sheet), key=lambda x: (len(x), x), default=b"A")
    if sum(26**i * (letter - ord("@")) for i, letter in enumerate(reversed(letters))) > max_column_count:
        raise DataError(
            f"{source_name}: a sheet reaches row {row_count:,} and column {letters.decode()}, "
            f"and is nearly empty. That is over the limit of {_MAX_SPARSE_CELLS:,} cells. "
            "Delete the stray cells."
        )


def _read_chunks(sheet: "pl.DataFrame", start: int, indices: list[int]) -> Iterator[Chunk]:
    yield Chunk([sheet.to_series(i)[start:] for i in indices], range(start + 1, len(sheet) + 1))
