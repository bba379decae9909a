"""Delimited text tables: CSV, with a comma or any other separator."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats import shapes
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.separators import PUNCTUATION_SEPARATORS
from spicefast.formats.source import NOT_UTF8_MESSAGE, Source
from spicefast.formats.tables import headers, quoting
from spicefast.formats.tables.table_source import SAMPLE_ROWS, Chunk, TableSource, build_padded_sample
from spicefast.parallel.forks import require_polars

if TYPE_CHECKING:
    import polars as pl

CHUNK_BYTES = 1 << 21
# Polars and `csv` accept only a single-byte separator, so this replaces a longer one.
_PLACEHOLDER_SEPARATOR = "\x1f"
_SEPARATORS = (",", ";", "\t", "|", "::")
_COLUMN_OPTIONS = {"case", "activity", "time", "sequence"}
_MAX_EXTRA_CELLS = 64
_MAX_CHECKED_WIDTH = 100


def can_read(source: Source, context: ReadContext) -> bool:
    options = context.options
    trained = context.saved_layout
    if _COLUMN_OPTIONS & options.keys() and (
        _COLUMN_OPTIONS & options.keys() != {"case"} or options["case"] != "1"
    ):
        return True
    if _find_named_header(source, context):
        return True
    # Numeric column names mean that the training data had no header. The input may have the same layout.
    trained_columns = [
        int(x) for x in (trained.get("sequence"), *trained.get("activity", ())) if x and x.isdecimal()
    ]
    if not trained_columns and (
        source.named_format not in ("csv", "tsv") or "case" in options or trained.get("format") == "lines"
    ):
        return False
    separator = (
        trained.get("separator", ",") if trained_columns else _infer_separator_and_header(source, context)[0]
    )
    rows = shapes.drop_title_rows(
        [row for row in _read_sample_rows(source, separator, SAMPLE_ROWS) if any(row)]
    )
    widths = set(map(len, rows))
    are_symbols = context.compute_known_fraction(x for row in rows for x in row if x) == 1
    if not trained_columns:
        return not are_symbols and (len(widths) == 1 or shapes.has_header(rows))
    if len(widths) > 1 or max(widths, default=0) < max(2, *trained_columns):
        return False
    if are_symbols and len({row[0] for row in rows}) < len(rows) and max(widths) > max(trained_columns):
        raise DataError(
            f"{source.name}: this may be a table as in training, or a sequence a line. "
            f"Give --case {trained.get('case', 1)} --activity {trained_columns[0]}, or --format lines."
        )
    return not are_symbols or len({row[0] for row in rows}) < len(rows)


def read(source: Source, context: ReadContext) -> list[TableSource]:
    return [open_table(source, context)[0]]


def has_named_header(source: Source, context: ReadContext) -> bool:
    return _find_named_header(source, context) is not None


def split_row(line: str, separator: str) -> list[str]:
    """Split a row that is all on one line."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(None if separator == " " else separator)]
    delimiter = _get_single_byte_delimiter(separator)
    row = next(
        csv.reader(
            [line.strip(" ").replace(separator, delimiter)],
            delimiter=delimiter,
            skipinitialspace=True,
            strict=True,
        )
    )
    return [cell.replace(delimiter, separator).strip() for cell in row]


def open_table(source: Source, context: ReadContext) -> tuple[TableSource, int]:
    """Return the table, and the number of lines above its data."""
    separator, header = _find_named_header(source, context) or _infer_separator_and_header(source, context)
    lines = _decode_head_lines(source)
    rows, start_lines = _split_rows(lines[: header.start + 2 * SAMPLE_ROWS], separator)
    data_line = start_lines[header.start] if header.start < len(start_lines) else len(lines)
    format_options = {"format": "tsv" if separator == "\t" else "csv", "separator": separator}
    chunks = partial(_read_chunks, source, separator, len(header.names), data_line)
    sample = build_padded_sample(rows[header.start :], len(header.names))
    return TableSource(
        source.name, format_options, header.names, sample, chunks, header.has_header
    ), data_line


def _decode_head_lines(source: Source) -> list[str]:
    return [line.decode(errors="replace") for line in source.lines]


def _split_rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows, and the line index of each. An unmatched quote in a title consumes no later rows."""
    rows = []
    start_lines = []
    line_index = 0
    lines = [
        line.strip(" \r\n") + "\n"
        if separator == " "
        else line.replace(separator, _get_single_byte_delimiter(separator))
        for line in lines
    ]
    while line_index < len(lines):
        reader = csv.reader(
            lines[line_index : line_index + 50],
            delimiter=_get_single_byte_delimiter(separator),
            skipinitialspace=True,
            strict=True,
        )
        row = lines[line_index].split(_get_single_byte_delimiter(separator))
        line_count = 1
        with suppress(csv.Error):
            row, line_count = next(reader), reader.line_num
        rows.append([cell.strip() for cell in row])
        start_lines.append(line_index)
        line_index += line_count
    return rows, start_lines


def _read_sample_rows(source: Source, separator: str, count: int) -> list[list[str]]:
    return _split_rows([line.decode(errors="replace") for line in source.lines[:count]], separator)[0]


def _get_single_byte_delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _PLACEHOLDER_SEPARATOR


def _list_candidate_separators(source: Source, context: ReadContext) -> list[str]:
    if "separator" in context.options:
        return [context.options["separator"]]
    # A space is a candidate only if the options name a column or the format, or training used a table.
    allows_spaces = (
        bool({*_COLUMN_OPTIONS, "format"} & context.options.keys()) or "activity" in context.saved_layout
    )
    if "sequence" in context.options:
        # A cell's symbols have spaces between them, and a table may have no other column.
        allows_spaces = False
    candidates = dict.fromkeys(
        [*_SEPARATORS, context.saved_layout.get("separator", ","), *[" "] * bool(allows_spaces)]
    )
    present = [
        separator
        for separator in candidates
        if separator.encode() in source.head and (separator != " " or allows_spaces)
    ]
    return present or [","]


def _find_named_header(source: Source, context: ReadContext) -> tuple[str, headers.TableHeader] | None:
    headers_by_separator = {
        x: headers.find_named_header(_read_sample_rows(source, x, 2 * shapes.MAX_TITLE_ROWS), context)
        for x in _list_candidate_separators(source, context)
    }
    matches = [
        (separator, header) for separator, header in headers_by_separator.items() if header is not None
    ]
    return min(matches, key=lambda x: (x[0] == " ", x[1].start, -len(x[1].names)), default=None)


def _infer_separator_and_header(source: Source, context: ReadContext) -> tuple[str, headers.TableHeader]:
    """Choose the separator that gives the largest fraction of rows the same width."""
    tables = {
        x: _read_sample_rows(source, x, SAMPLE_ROWS) for x in _list_candidate_separators(source, context)
    }

    def score_separator(separator: str) -> tuple[float, bool, int]:
        widths = Counter(len(row) for row in tables[separator] if any(row))
        width, count = max(((w, n) for w, n in widths.items() if w > 1), key=lambda x: x[1], default=(0, 0))
        return round(count / max(widths.total(), 1), 1), separator in (*PUNCTUATION_SEPARATORS, "::"), width

    separator = max(tables, key=score_separator)
    return separator, headers.infer_header(tables[separator], context)


def _read_chunks(
    source: Source, separator: str, width: int, data_line: int, indices: list[int]
) -> Iterator[Chunk]:
    """`data_line` is the number of lines above the data."""
    pending = []
    size = 0
    quote_count = 0
    first_row = data_line + 1
    for block in chain(source.iter_blocks(sum(map(len, source.lines[:data_line]))), [b""]):
        pending.append(block)
        size += len(block)
        quote_count += quoting.count_byte(block, b'"')
        # A chunk must not end inside a quoted cell.
        if size and (not block or (size >= CHUNK_BYTES and quote_count % 2 == 0)):
            columns = _parse_chunk(pending, separator, width, indices, source.name, first_row)
            yield Chunk(columns, range(first_row, first_row + len(columns[0])))
            pending = []
            size = 0
            quote_count = 0
            first_row += len(columns[0])


def _parse_chunk(
    blocks: list[bytes], separator: str, width: int, indices: list[int], source_name: str, first_row: int
) -> list["pl.Series"]:
    import polars as pl

    delimiter = _get_single_byte_delimiter(separator)
    has_line_feeds = b"\n" in blocks[0].rstrip(b"\n") or b"\r" not in blocks[0].rstrip(b"\r\n")
    line_end = "\n" if has_line_feeds else "\r"
    text = b"".join(blocks)
    if delimiter != separator:
        text = text.replace(separator.encode(), delimiter.encode())
    elif separator == " " and re.search(rb"  |\n | [\r\n]|^ ", text):
        text = re.sub(rb"(?m)^ +| +(?=\r?$)| (?= )", b"", text)
    try:
        text = quoting.normalize_quotes(text, delimiter.encode())
    except quoting.UnclosedQuote as error:
        row = first_row + text.count(line_end.encode(), 0, error.position)
        raise DataError(
            f"{source_name}, row {row}: a quote is not closed where its cell ends. Correct the row."
        ) from None

    def parse_columns(count: int) -> pl.DataFrame:
        # Given a header, Polars keeps empty rows, so row numbers stay correct.
        header = (delimiter.join(map(str, range(count))) + line_end).encode()
        return pl.read_csv(
            header + text, separator=delimiter, infer_schema=False, encoding="utf8-lossy", eol_char=line_end
        )

    try:
        frame = parse_columns(width)
    except pl.exceptions.PolarsError:
        frame = _parse_long_rows(parse_columns, width, source_name, first_row)
    if 2 < width <= _MAX_CHECKED_WIDTH and b'"' in text and quoting.count_byte(text, b"\n") > len(frame):
        _reject_merged_rows(frame, delimiter, width, source_name, first_row)
    columns = [frame.to_series(index) for index in indices]
    if not text.isascii():
        _require_utf8(columns, text, source_name, first_row)
    return (
        columns
        if delimiter == separator
        else [x.str.replace_all(delimiter, separator, literal=True) for x in columns]
    )


def _parse_long_rows(
    parse_columns: Callable[[int], "pl.DataFrame"], width: int, source_name: str, first_row: int
) -> "pl.DataFrame":
    """Accept rows that have more cells than the header, if those cells are empty."""
    import polars as pl

    try:
        frame = parse_columns(width + _MAX_EXTRA_CELLS)
    except pl.exceptions.PolarsError:
        raise DataError(
            f"{source_name}: a row from row {first_row} on has many more cells than the table's {width}. "
            "Correct it."
        ) from None
    is_filled = frame.select(
        pl.nth(range(width, frame.width)).str.strip_chars().fill_null("") != ""
    ).to_numpy()
    rows, extra_indices = is_filled.nonzero()
    if len(rows):
        cell_count = width + 1 + extra_indices[rows == rows[0]].max()
        raise DataError(
            f"{source_name}, row {first_row + rows[0]}: the row has {cell_count} cells "
            f"and the table has {width}. Put quotes round a cell that holds the separator."
        )
    return frame


def _reject_merged_rows(
    frame: "pl.DataFrame", delimiter: str, width: int, source_name: str, first_row: int
) -> None:
    """Two stray quotes merge the rows between them into one cell. Unlike prose, its lines look like rows."""
    separator = rf"\x{ord(delimiter):02x}"
    cell = rf"(?:[^{separator}\n ][^{separator}\n]*)?"

    def build_line(separator_count: int) -> str:
        return rf"{cell}(?:{separator}{cell}){{{separator_count}}}"

    for index, column in enumerate(frame.get_columns()[:width]):
        if column.str.contains("\n", literal=True).any():
            pattern = rf"^{build_line(width - 1 - index)}(?:\n{build_line(width - 1)})*\n{build_line(index)}$"
            if len(rows := column.str.contains(pattern).arg_true()):
                raise DataError(
                    f"{source_name}, row {first_row + rows[0]}: a quote takes in the rows below it. "
                    "Remove it."
                )


def _require_utf8(columns: list["pl.Series"], text: bytes, source_name: str, first_row: int) -> None:
    """Invalid UTF-8 is an error only in the selected `columns`. Valid text may itself contain U+FFFD."""
    for column in columns:
        rows = column.str.contains("\ufffd", literal=True).arg_true()
        if len(rows) and text.decode(errors="replace").count("\ufffd") > text.count("\ufffd".encode()):
            raise DataError(f"{source_name}, row {first_row + rows[0]}: {NOT_UTF8_MESSAGE}")


def write(data: Dataset, is_terminal: bool, separator: str = ",") -> Iterator[bytes]:
    require_polars()
    from spicefast.formats.tables.event_table import to_text

    yield to_text(data, separator, is_terminal)
