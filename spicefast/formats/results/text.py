"""Format columns of numbers and labels as lines of text, using a compiled kernel."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from spicefast_kernels import Array
from spicefast_kernels.text import write
from spicefast_kernels.text.write import StringTable


def pack_strings(texts: Sequence[str]) -> StringTable:
    joined = "".join(texts)
    sizes = map(len, texts if joined.isascii() else map(str.encode, texts))
    ends = np.fromiter(accumulate(sizes, initial=0), np.int64, len(texts) + 1)
    return np.frombuffer(joined.encode() + bytes(write.PADDING_BYTES), np.uint8), ends


class LineBuilder:
    """Each call appends cells to every line. A 2-D array appends one per column, separated by `between`."""

    def __init__(self, row_count: int, labels: StringTable, is_table: bool = False) -> None:
        """With `is_table`, each label of -1 and each NaN is written as an empty cell."""
        self._row_count = row_count
        self._labels = labels
        self._is_table = is_table
        self._layout: list[list[int]] = []
        self._literals = [""]
        self._texts = list[str]()
        self._codes = list[Array]()
        self._numbers = list[Array]()
        self._lists = np.empty(0, np.int32), np.empty(0, np.int64)

    def add_literal(self, text: str) -> None:
        self._literals[-1] += text

    def add_labels(self, ids: Array, between: str = "") -> None:
        self._add_cells(write.LABELS, *self._append_block(self._codes, ids), 0, between)

    def add_words(self, codes: Array, words: Sequence[str]) -> None:
        self._add_cells(write.WORDS, *self._append_block(self._codes, codes), len(self._texts))
        self._texts += words

    def add_texts(self, texts: Sequence[str]) -> None:
        self._add_cells(write.TEXT, 0, 1, len(self._texts))
        self._texts += texts

    def row_numbers(self, first_row: int) -> None:
        self._add_cells(write.ROW_NUMBER, 0, 1, first_row)

    def add_numbers(self, values: Array, between: str = "") -> None:
        self._add_cells(
            write.NUMBERS, *self._append_block(self._numbers, values), values.dtype.kind == "f", between
        )

    def add_lists(self, ids: Array, offsets: Array, between: str, first_label: int) -> None:
        """A line has at most one list."""
        self._lists = np.array(ids), np.array(offsets)
        self._add_cells(write.LIST, 0, 1, first_label, between)

    def build_text(self) -> memoryview:
        # The literals come first in `texts`, so the indices of other texts are offset by their count.
        base_offsets = dict.fromkeys((write.WORDS, write.TEXT), len(self._literals))
        layout = np.array(
            [[*fields, base + base_offsets.get(fields[0], 0)] for *fields, base in self._layout], np.int64
        )
        texts = pack_strings([*self._literals[:-1], self._literals[-1] + "\n", *self._texts])
        dtype = np.float32 if all(x.dtype == np.float32 for x in self._numbers) else np.float64
        codes = self._stack_blocks(self._codes, np.int32)
        numbers = self._stack_blocks(self._numbers, dtype)
        return write.write_rows(layout, self._labels, texts, codes, numbers, self._lists, self._is_table).data

    def _add_cells(self, cell_type: int, column: int, width: int, base: int, between: str = "") -> None:
        self._layout.append([cell_type, column, width, base])
        self._literals += [between, ""]

    def _append_block(self, blocks: list[Array], values: Array) -> tuple[int, int]:
        blocks.append(values[:, None] if values.ndim == 1 else values)
        return sum(x.shape[1] for x in blocks[:-1]), blocks[-1].shape[1]

    def _stack_blocks(self, blocks: list[Array], dtype: Any) -> Array:
        matrix = (
            blocks[0] if len(blocks) == 1 else np.hstack([np.empty((self._row_count, 0), dtype), *blocks])
        )
        return np.ascontiguousarray(matrix, dtype)
