"""Tables with a whole sequence in each row: in one cell, or spread over its columns."""

import json
import logging
import re
from ast import literal_eval
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats import layout_checks
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import separators
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables import columns
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.tables.values import CategoryEncoder, cast_to_string, clean_column

_log = logging.getLogger(__name__)
_BRACKETS = "[]() "
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[0-9][0-9.]*"""
_PRINTED_LIST = r"(?s)^(?:[\[({]|[\w.]+\(\[).*[\])}]$"
_TRUNCATED_LIST = r"^[\[(].*\s\.\.\.(?:,?\s.*)?[\])]$"
# NumPy prints no commas.
_LIST_OF_STRINGS = rf"^[\[(]\s*(?:(?:{_ITEM})(?:,\s*|\s+))*(?:{_ITEM})?[\])]$"


def read_row_sequences(table: TableSource, context: ReadContext) -> Iterator[Dataset]:
    format_name = table.format_options["format"]
    layout = dict(table.format_options)
    sequence_index = None if table.is_wide(context) else table.find_sequence_column(context)
    case_index = columns.find_id_column(table, context, [] if sequence_index is None else [sequence_index])
    if sequence_index is None:
        activity_indices = columns.find_requested_columns(
            table, "activity", replace(context, saved_layout={})
        )
        symbol_indices = activity_indices or _find_step_columns(table, case_index)
        layout["format"] = "wide"
    else:
        symbol_indices = [sequence_index]
        layout["sequence"] = table.names[sequence_index]
        separator = _detect_symbol_separator(table, sequence_index, context)
        layout |= {"format": "chars"} if separator == "" else {}
    layout |= {} if case_index is None else {"case": table.names[case_index]}
    sequence_count = 0
    for chunk in table.read_chunks(symbol_indices + [case_index] * (case_index is not None)):  # type: ignore[list-item]
        parts = [clean_column(column, format_name) for column in chunk.columns]
        frame = pl.DataFrame({str(i): part for i, part in enumerate(parts)})
        is_blank = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
        lacks_symbols = (
            frame.select(pl.all_horizontal(pl.nth(range(len(symbol_indices))).is_null())).to_series()
            & ~is_blank
        )
        if lacks_symbols.any() and sequence_index is None and context.purpose != "answer":
            raise DataError(
                f"{table.name}, row {chunk.rows[lacks_symbols.arg_true()[0]]}: there are no symbols. "
                "Fill them in or delete the row."
            )
        frame = frame.filter(~is_blank)
        if sequence_index is None:
            lists = frame.select(
                pl.concat_list(frame.columns[: len(symbol_indices)]).list.drop_nulls()
            ).to_series()
        elif frame.dtypes[0].is_nested():
            lists = frame.to_series()
            if any(part.has_nulls() for part in (parts[0], lists.filter(lists.list.len() > 0).explode())):
                raise DataError(
                    f"{table.name}: {quote_excerpt(layout['sequence'])} has a missing sequence or symbol. "
                    "Drop that row."
                )
        else:
            texts = _unwrap_lists(cast_to_string(frame.to_series()))
            if len(truncated_rows := texts.str.contains(_TRUNCATED_LIST).arg_true()):
                row = chunk.rows[(~is_blank).arg_true()[truncated_rows[0]]]
                raise DataError(
                    f"{table.name}, row {row}: the list was cut short with ... when it was printed, as NumPy "
                    "does to a long array. Save the arrays as lists, or as Parquet."
                )
            lists = _split_cells(texts, separator)
        ids = None if case_index is None else frame.to_series(len(symbol_indices))
        data = _build_dataset(lists, ids, format_name, layout)
        should_check_layout = (
            context.purpose != "answer" and "format" not in context.options and not sequence_count
        )
        if (
            should_check_layout
            and sequence_index is not None
            and lists.dtype != frame.dtypes[0]
            and layout_checks.has_only_single_events(data.corpus.lengths)
        ):
            raise DataError(
                f"{table.name}: every cell of {quote_excerpt(layout['sequence'])} is one symbol. "
                "If each character is a symbol, give --format chars too."
            )
        sequence_count += len(data)
        if len(data):
            yield data
    if not sequence_count:
        raise DataError(f"{table.name}: the table has no sequences. Add at least one.")


def _find_step_columns(table: TableSource, case_index: int | None) -> list[int]:
    """Return the step columns in order. If most names share a numbered pattern, the others are attributes."""
    names = {
        i: name for i, name in enumerate(table.names) if i != case_index and (name or table.get_cells(i))
    }
    name_patterns = {i: re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", name)) for i, name in names.items()}
    ((common_pattern, count),) = Counter(name_patterns.values()).most_common(1) or [("", 0)]
    if not count:
        raise DataError(f"{table.name}: the table has only its id column. Add a column for each step.")
    if "9" not in common_pattern or count * 2 <= len(names):
        return list(names)
    steps = [i for i in names if name_patterns[i] == common_pattern]
    if ignored_names := [quote_excerpt(names[i]) for i in names if name_patterns[i] != common_pattern]:
        _log.warning(
            "%s: not taken as steps: %s. Name the steps with --activity.",
            table.name,
            ", ".join(ignored_names),
        )
    is_one_series = common_pattern.count("9") == 1 and len({re.sub(r"\d+", "", names[i]) for i in steps}) == 1
    return sorted(steps, key=lambda i: int(re.sub(r"\D", "", names[i])[:18])) if is_one_series else steps


def _detect_symbol_separator(table: TableSource, sequence_index: int, context: ReadContext) -> str:
    """Return the separator between the symbols in a cell, or "" if each character is a symbol."""
    if context.options.get("format", context.saved_layout.get("format")) == "chars":
        return ""
    texts = _unwrap_lists(
        pl.Series([x for x in table.get_cells(sequence_index) if isinstance(x, str)], dtype=pl.String)
    ).to_list()
    if _are_lists_of_strings(pl.Series(texts, dtype=pl.String)):
        return ","
    texts = [text.strip(_BRACKETS) for text in texts]
    # In delimited text, the `separator` option applies between cells, not within them.
    options: Any = {} if "separator" in table.format_options else context.options
    separator = separators.choose_separator(
        texts, table.name, replace(context, options=options, saved_layout={})
    )
    # As TraMineR writes them: `school-work-work`.
    is_dashed = not any(" " in text for text in texts) and sum(x.count("-") for x in texts) > len(texts)
    return "-" if separator == " " and is_dashed and not context.compute_known_fraction(texts) else separator


def _unwrap_lists(column: pl.Series) -> pl.Series:
    """Rewrite PostgreSQL's `{1,2}`, and NumPy's `array([1, 2])` and `[np.int64(1)]`, as plain lists."""
    if not column.str.contains(_PRINTED_LIST).all():
        return column
    column = column.str.replace(r"(?s)^(?:\{(.*)\}|[\w.]+\(\[(.*)\](?:,[^\]]*)?\))$", "[${1}${2}]")
    return column.str.replace_all(rf"\b(?:np\.\w+|tensor)\(({_ITEM})\)", "${1}").str.replace_all(
        r"\r?\n", " "
    )


def _split_cells(column: pl.Series, separator: str) -> pl.Series:
    """A cell may be a list as Python or JSON prints it."""
    if separator == "":
        return column.fill_null("").str.extract_all(r"(?s).")
    if _are_lists_of_strings(column):
        lists = column.fill_null("").str.extract_all(_ITEM)
        items = lists.filter(lists.list.len() > 0).explode().unique()
        symbol = pl.element().replace_strict(items, list(map(_parse_item, items)), return_dtype=pl.String)
        return lists.list.eval(symbol.filter(symbol != ""))
    is_list = column.str.contains(r"^[\[(].*[\])]$").all()
    column = column.fill_null("")
    column = column.str.slice(1).str.head(-1) if is_list else column
    lists = column.str.extract_all(r"\S+") if separator == " " else column.str.split(separator)
    symbol = pl.element().str.strip_chars(" ,'\"" if is_list else None)
    return lists.list.eval(symbol.filter(symbol != ""))


def _are_lists_of_strings(column: pl.Series) -> bool:
    """In such lists, quotes delimit each symbol, so it may contain spaces or commas."""
    return column.str.contains_any(["'", '"']).any() and column.str.contains(_LIST_OF_STRINGS).all()


def _parse_item(item: str) -> str:
    """Read a number, or a string with JSON's or Python's escapes."""
    if "\\" in item:
        for parse in json.loads, literal_eval:
            with suppress(ValueError, SyntaxError):
                return str(parse(item)).encode().decode().strip()
    return item[1:-1].strip() if item[0] in "'\"" else item


def _build_dataset(
    lists: pl.Series, ids: pl.Series | None, format_name: str, layout: dict[str, Any]
) -> Dataset:
    lengths = lists.list.len().to_numpy()
    numbering = CategoryEncoder(format_name)
    numbering.add(lists.filter(lengths > 0).explode().drop_nulls())
    symbols, labels = numbering.finish()
    corpus = Corpus.unchecked(symbols, np.append(0, np.cumsum(lengths, dtype=np.int64)), len(labels))
    if format_name == "frame":
        return Dataset(corpus, labels, None if ids is None else ids.to_list(), layout)
    return Dataset(
        corpus, labels, None if ids is None else cast_to_string(ids).to_list(), layout
    ).normalize_labels()
