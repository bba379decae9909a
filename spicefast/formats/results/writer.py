"""Any task's table as CSV, JSON Lines, Parquet, a NumPy array or the competition's lines."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.formats import cells
from spicefast.formats.results.output import Output, format_labels_with_end
from spicefast.formats.results.table import (
    CategoricalColumn,
    Column,
    DatetimeColumn,
    LabelledNumbers,
    ObjectColumn,
    SymbolColumn,
    Table,
    to_object_array,
)
from spicefast.formats.results.text import LineBuilder, pack_strings


class TableEncoder:
    """Encodes tables with the same columns, on any thread."""

    def __init__(
        self, output: Output, vocabulary: Vocabulary, first_table: Table, as_numbers: bool = False
    ) -> None:
        """With `as_numbers`, END is -1 and the default format is lines, as in the SPiCe competition."""
        self._output = output
        self._vocabulary = vocabulary
        self._format = output.kind or ("lines" if as_numbers else "csv")
        self._is_json = self._format == "jsonl"
        self._label_texts = (
            list(map(str, vocabulary.numbers.tolist()))
            if as_numbers
            else format_labels_with_end(vocabulary.labels)
        )
        self._encoded_labels = self._encode_cells(vocabulary.outcomes if self._is_json else self._label_texts)
        list_labels = []
        if any(isinstance(column, Corpus) for column in first_table.columns.values()):
            # In a cell, a sequence is a JSON array in quotes.
            list_labels = (
                self._encoded_labels[:-1]
                if self._is_json
                else list(map(cells.encode_json_item_in_csv, vocabulary.labels))
            )
        self._labels = pack_strings([*self._encoded_labels, *list_labels])

    def encode(self, table: Table, first_row: int) -> Any:
        if self._format == "npy":
            (column,) = table.columns.values()
            assert isinstance(column, SymbolColumn)
            return self._vocabulary.as_numbers(column.ids)
        if self._format == "parquet":
            from spicefast.formats.results import frames

            ids = (frames.build_typed_series if table.ids is None else frames.build_string_series)(
                table.get_names(first_row)
            )
            return frames.build_frame(table, ids, self._label_series, frames.build_string_series)
        lines = LineBuilder(table.row_count, self._labels, self._format in ("csv", "tsv"))
        separator = self._output.separator
        if self._format != "lines":
            lines.add_literal('{"id": ' * self._is_json)
            if table.ids is None:
                lines.row_numbers(first_row)
            else:
                lines.add_texts(self._encode_cells(table.get_names(first_row)))
        for column_index, (name, column) in enumerate(table.columns.items()):
            if self._is_json:
                lines.add_literal(f', "{name}": ')
                self._add_column(lines, column, ", ")
            elif self._format == "lines":
                lines.add_literal(" # " * bool(column_index))
                self._add_column(lines, column, " ")
            else:
                lines.add_literal(separator)
                self._add_column(lines, column, separator)
        lines.add_literal("}" * self._is_json)
        if first_row or self._format not in ("csv", "tsv"):
            return lines.build_text()
        return (
            separator.join(self._encode_cells(["id", *dict(table.flatten_columns())])) + "\n"
        ).encode() + lines.build_text()

    def _add_column(self, lines: LineBuilder, column: Column, separator: str) -> None:
        values = column.ids if isinstance(column, SymbolColumn) else column
        is_array = self._is_json and isinstance(values, np.ndarray) and values.ndim == 2
        lines.add_literal("[" * is_array)
        match column:
            case SymbolColumn(ids, unseen) if unseen:
                lines.add_texts(
                    SymbolColumn(ids, self._encode_cells(unseen))
                    .to_labels(to_object_array(self._encoded_labels))
                    .tolist()
                )
            case SymbolColumn(ids):
                lines.add_labels(ids, separator)
            case CategoricalColumn(codes, words):
                lines.add_words(
                    codes, self._encode_cells(words if self._is_json else [x or "" for x in words])
                )
            case DatetimeColumn():
                lines.add_texts(
                    cells.encode_json_values(column.to_texts())
                    if self._is_json
                    else [x or "" for x in column.to_texts()]
                )
            case LabelledNumbers(labels, numbers) if self._is_json:
                for index, key in enumerate(self._encode_cells(list(map(str, labels)))):
                    lines.add_literal(f"{', ' if index else '{'}{key}: ")
                    lines.add_numbers(numbers[:, index])
                lines.add_literal("}")
            case LabelledNumbers(_, numbers):
                lines.add_numbers(numbers, separator)
            case ObjectColumn(objects) if self._is_json:
                lines.add_texts([json.dumps(value, default=str) for value in objects])
            case ObjectColumn():
                lines.add_texts(self._encode_cells(column.to_texts()))
            case Corpus():
                lines.add_literal("[" if self._is_json else '"[')
                lines.add_lists(column.symbols, column.offsets, ", ", len(self._encoded_labels))
                lines.add_literal("]" if self._is_json else ']"')
            case _ if column.dtype == bool:
                lines.add_words(column, ["false", "true"])
            case _:
                lines.add_numbers(column, separator)
                if self._is_json and not is_array and (is_missing := np.isnan(column)).any():
                    lines.add_words(is_missing, ["", "null"])
        lines.add_literal("]" * is_array)

    def _encode_cells(self, values: Sequence[Any]) -> list[str]:
        if self._is_json:
            return cells.encode_json_values(values)
        return cells.encode_csv_cells(list(map(str, values)), self._output.is_terminal)

    @cached_property
    def _label_series(self) -> Any:
        from spicefast.formats.results import frames

        return frames.build_string_series(self._label_texts)
