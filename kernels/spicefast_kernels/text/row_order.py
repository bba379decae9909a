"""Sort a log's events by case, and within each case by time."""

import numpy as np

from spicefast_kernels import Array, inline, kernel

_INSERTION_SORT_SIZE = 16


@kernel
def group_rows(cases: Array, offsets: Array, order: Array) -> None:
    """Write the row indices grouped by case, in file order within each case.

    cases: (rows,), each row's case index.
    offsets: (cases + 1,), the start of each case in `order`.
    order: (rows,), receives the row indices.
    """
    ends = offsets[:-1].copy()
    for row in range(len(cases)):
        order[ends[cases[row]]] = row
        ends[cases[row]] += 1


@inline
def _find_table(table_starts: Array, row: int) -> int:
    low = 0
    high = len(table_starts)
    while high - low > 1:
        middle = (low + high) // 2
        if table_starts[middle] <= row:
            low = middle
        else:
            high = middle
    return low


@kernel
def count_steps(order: Array, offsets: Array, values: Array, table_starts: Array) -> tuple[int, int, int]:
    """Return how often `values` rises, falls and ties between consecutive rows of one case and one table.

    order: (rows,), the row indices grouped by case.
    offsets: (cases + 1,), the start in `order` of each case to count.
    values: (rows,), by row index.
    table_starts: (tables,), the first row of each table.
    """
    rising = falling = tied = 0
    for case in range(len(offsets) - 1):
        for index in range(offsets[case] + 1, offsets[case + 1]):
            previous_row = order[index - 1]
            row = order[index]
            if len(table_starts) == 1 or _find_table(table_starts, previous_row) == _find_table(
                table_starts, row
            ):
                rising += values[row] > values[previous_row]
                falling += values[row] < values[previous_row]
                tied += values[row] == values[previous_row]
    return rising, falling, tied


@kernel
def sort_cases(order: Array, offsets: Array, times: Array, reverses_ties: bool) -> None:
    """Sort each case's rows by `times`. Ties keep their order, unless `reverses_ties` reverses it.

    order: (rows,), the row indices grouped by case. Sorted in place.
    offsets: (cases + 1,), the start of each case in `order`.
    times: (rows,), the sort key of each row index.
    """
    max_length = np.max(offsets[1:] - offsets[:-1])
    rows = np.empty((2, max_length), order.dtype)
    keys = np.empty((2, max_length), times.dtype)
    for case in range(len(offsets) - 1):
        case_rows = order[offsets[case] : offsets[case + 1]]
        descent_count = 0
        size = len(case_rows)
        for j in range(size):
            rows[0, j] = case_rows[size - 1 - j if reverses_ties else j]
            keys[0, j] = times[rows[0, j]]
        for j in range(1, size):
            descent_count += keys[0, j] < keys[0, j - 1]
        buffer = 0
        width = _INSERTION_SORT_SIZE
        for j in range(size if descent_count else 0):
            row = rows[0, j]
            key = keys[0, j]
            index = j
            while index % _INSERTION_SORT_SIZE and keys[0, index - 1] > key:
                rows[0, index], keys[0, index] = rows[0, index - 1], keys[0, index - 1]
                index -= 1
            rows[0, index] = row
            keys[0, index] = key
        while descent_count and width < size:
            for low in range(0, size, 2 * width):
                left = low
                right = low + width
                high = min(low + 2 * width, size)
                for index in range(low, high):
                    takes_left = left < low + width and (
                        right >= high or keys[buffer, left] <= keys[buffer, right]
                    )
                    source = left if takes_left else right
                    rows[1 - buffer, index], keys[1 - buffer, index] = (
                        rows[buffer, source],
                        keys[buffer, source],
                    )
                    left = left + takes_left
                    right = right + 1 - takes_left
            buffer = 1 - buffer
            width = 2 * width
        for j in range(size):
            case_rows[j] = rows[buffer, j]
