"""Write the rows of a table as lines of text."""

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.simd import load, store

# (text, bounds): string j is `text[bounds[j]:bounds[j + 1]]`. `PADDING_BYTES` bytes follow the last.
PADDING_BYTES = 16
type StringTable = tuple[Array, Array]

# The cell types, which `write_rows` describes.
LABELS, WORDS, TEXT, ROW_NUMBER, NUMBERS, LIST = range(6)
_DECIMALS = 6
_MAX_MAGNITUDE = 1e12
_MAX_NUMBER_WIDTH = 21


@inline
def _write_bytes(out: Array, position: int, text: Array, start: int, stop: int) -> int:
    """Copy `text[start:stop]` to `out`. Most strings fit one vector, so no branch is mispredicted."""
    store(out, position, load(text, start, PADDING_BYTES))
    for j in range(PADDING_BYTES, stop - start, PADDING_BYTES):
        store(out, position + j, load(text, start + j, PADDING_BYTES))
    return position + stop - start


@inline
def _write_digits(out: Array, position: int, number: int, width: int) -> int:
    remaining = np.uint64(number)
    for j in range(width):
        out[np.uint64(position + width - 1 - j)] = np.uint64(48) + remaining % np.uint64(10)
        remaining //= np.uint64(10)
    return position + width


@inline
def _write_integer(out: Array, position: int, number: int) -> int:
    width = 1
    power = 10
    while number >= power:
        width = width + 1
        power = power * 10
    return _write_digits(out, position, number, width)


@kernel
def write_rows(
    layout: Array,
    labels: StringTable,
    texts: StringTable,
    codes: Array,
    numbers: Array,
    lists: tuple[Array, Array],
    is_table: bool,
) -> Array:
    """Return 1-D uint8: one line for each row `r` of `codes`.

    layout: (groups, 4). Each row describes a group of cells: its type, `column`, `width` and `base`.
    labels, texts: string tables, each 1-D uint8 text and bounds (strings + 1,). String `2n` of `texts`
        precedes group `n`, and string `2n + 1` separates its cells. The string after those ends the line.
    codes: (rows, code columns), integers.
    numbers: (rows, number columns), floats.
    lists: items (total_length,) and offsets (rows + 1,) of one list per row. Empty without a `LIST` group.

    The cell types are:

    - LABELS and WORDS: `width` strings of `labels` or of `texts`, with indices `base + codes[r, column:]`.
    - TEXT: string `base + r` of `texts`.
    - ROW_NUMBER: the number `base + r`.
    - NUMBERS: `width` of `numbers[r, column:]`, with six decimals if `base` is non-zero.
    - LIST: the strings of `labels` with indices `base` plus each item of list `r`.

    A label of -1 and a NaN are empty cells if `is_table`. Otherwise they end their group.
    """
    (label_text, label_bounds) = labels
    (text, bounds) = texts
    (items, offsets) = lists
    row_count = len(codes)
    terminator = 2 * len(layout)
    size = PADDING_BYTES + len(text) + row_count * (bounds[terminator + 1] - bounds[terminator])
    for n in range(len(layout)):
        cell_type, column, width, base = layout[n]
        separator = bounds[2 * n + 2] - bounds[2 * n + 1]
        size += row_count * (bounds[2 * n + 1] - bounds[2 * n] + width * separator)
        if cell_type in (LABELS, WORDS):
            ends = label_bounds if cell_type == LABELS else bounds
            if len(ends) < row_count and np.diff(ends).max() <= PADDING_BYTES:
                # With few and short strings, use an upper bound instead of summing the lengths.
                size += row_count * width * PADDING_BYTES
                continue
            for r in range(row_count):
                for j in range(column, column + width):
                    index = np.uint64(base + max(codes[r, np.uint64(j)], 0))
                    size += ends[index + np.uint64(1)] - ends[index]
        elif cell_type == LIST:
            for item in items:
                size += label_bounds[base + item + 1] - label_bounds[base + item] + separator
        else:
            size += row_count * width * _MAX_NUMBER_WIDTH
    out = np.empty(size, np.uint8)
    position = 0
    for r in range(row_count):
        for n in range(len(layout)):
            cell_type = layout[n, 0]
            column = layout[n, 1]
            width = layout[n, 2]
            base = layout[n, 3]
            separator = bounds[2 * n + 1]
            separator_end = bounds[2 * n + 2]
            position = _write_bytes(out, position, text, bounds[2 * n], separator)
            if cell_type == LABELS:
                for j in range(width):
                    code = codes[r, np.uint64(column + j)]
                    if j and (code >= 0 or is_table):
                        position = _write_bytes(out, position, text, separator, separator_end)
                    if code >= 0:
                        index = np.uint64(base + code)
                        position = _write_bytes(
                            out, position, label_text, label_bounds[index], label_bounds[index + np.uint64(1)]
                        )
            elif cell_type == NUMBERS:
                for j in range(width):
                    value = np.float64(numbers[r, np.uint64(column + j)])
                    if j and (is_table or not np.isnan(value)):
                        position = _write_bytes(out, position, text, separator, separator_end)
                    if np.isnan(value):
                        continue
                    scaled = int(
                        (abs(value) if abs(value) < _MAX_MAGNITUDE else _MAX_MAGNITUDE) * 10**_DECIMALS + 0.5
                    )
                    if value < 0 and scaled:
                        out[position] = 45
                        position += 1
                    position = _write_integer(out, position, scaled // 10**_DECIMALS)
                    if base:
                        out[np.uint64(position)] = 46
                        position = _write_digits(out, position + 1, scaled, _DECIMALS)
            elif cell_type == ROW_NUMBER:
                position = _write_integer(out, position, base + r)
            elif cell_type == LIST:
                for j in range(offsets[r], offsets[r + 1]):
                    if j > offsets[r]:
                        position = _write_bytes(out, position, text, separator, separator_end)
                    position = _write_bytes(
                        out,
                        position,
                        label_text,
                        label_bounds[base + items[j]],
                        label_bounds[base + items[j] + 1],
                    )
            else:
                text_index = base + (r if cell_type == TEXT else codes[r, column])
                position = _write_bytes(out, position, text, bounds[text_index], bounds[text_index + 1])
        position = _write_bytes(out, position, text, bounds[terminator], bounds[terminator + 1])
    return out[:position]
