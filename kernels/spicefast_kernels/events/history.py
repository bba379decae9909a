"""A case's history as a fixed-size row, and the network inputs that are derived from it.

The row holds the fields below, then `FIELDS_PER_ATTRIBUTE` values for each attribute, and then for each
counted symbol its number of occurrences and the time of the last. Unknown values are NaN.
"""

import numpy as np

from spicefast_kernels import Array, inline, kernel

MAX_TEXT_CODE = -(2.0**52)
"""Text values are encoded as numbers of at most this value."""
WINDOW = 5
GAPS = 2
# The number of events, the number since the last one with a time, and the first and last known times.
LENGTH, EVENTS_SINCE_TIMESTAMP, FIRST_TIME, LAST_TIME = range(4)
# The last symbols and the last times, the newest first.
SYMBOLS = 4
TIMES = 4 + WINDOW
ATTRIBUTES = 5 + WINDOW + GAPS
# An attribute's fields: its last known value, the value before the last change, and the first value; whether
# the last change reverted the previous one; the number of changes; the number of events with a value since
# the last change, and the time of that change; the number of events since the last one with a value.
(
    VALUE,
    PREVIOUS_VALUE,
    FIRST_VALUE,
    IS_REVERTED,
    CHANGE_COUNT,
    RUN_LENGTH,
    CHANGED_AT,
    EVENTS_SINCE_VALUE,
    FIELDS_PER_ATTRIBUTE,
) = range(9)

# The inputs are the window's symbols, then these, then `INPUTS_PER_ATTRIBUTE` for each attribute, and then
# each counted symbol's count and the time since its last occurrence.
PAIR, TRIPLE, WEEKDAY, PREFIX_LENGTH, TIMESTAMP_STALENESS, ELAPSED_TIME, TIME_OF_DAY, DATE, GAP = range(
    WINDOW, WINDOW + 9
)
SHARED_INPUT_COUNT = GAP + GAPS
CATEGORICAL_VALUE, CATEGORY_WITH_SYMBOL, PREVIOUS_CATEGORY, FIRST_CATEGORY, REVERSION_FLAGS = range(5)
(
    NUMERIC_VALUE,
    TIME_UNTIL_VALUE,
    VALUE_CHANGES,
    EVENTS_SINCE_CHANGE,
    TIME_SINCE_CHANGE,
    VALUE_STALENESS,
    INPUTS_PER_ATTRIBUTE,
) = range(5, 12)

_SECONDS_PER_DAY = 86_400


def create_empty_history(attribute_count: int, counted_symbol_count: int, eos_id: int) -> Array:
    """Return the history of the empty prefix, as a table of one row."""
    attribute_fields = [np.nan, np.nan, np.nan, 0, 0, 0, np.nan, 0] * attribute_count
    return np.array(
        [
            [
                0,
                0,
                np.nan,
                np.nan,
                *[eos_id] * WINDOW,
                *[np.nan] * (GAPS + 1),
                *attribute_fields,
                *[0, np.nan] * counted_symbol_count,
            ]
        ]
    )


@inline
def _add_event(row: Array, symbol: int, columns: Array, position: int, attribute_count: int) -> None:
    for j in range(WINDOW - 1, 0, -1):
        row[SYMBOLS + j] = row[SYMBOLS + j - 1]
    for j in range(GAPS, 0, -1):
        row[TIMES + j] = row[TIMES + j - 1]
    time = columns[position, 0] if columns.shape[1] else np.nan
    row[SYMBOLS] = symbol
    row[TIMES] = time
    row[LENGTH] += 1
    row[EVENTS_SINCE_TIMESTAMP] += 1
    if not np.isnan(time):
        row[EVENTS_SINCE_TIMESTAMP] = 0
        row[LAST_TIME] = time
        if np.isnan(row[FIRST_TIME]):
            row[FIRST_TIME] = time
    for j in range(attribute_count):
        base = ATTRIBUTES + j * FIELDS_PER_ATTRIBUTE
        value = columns[position, j + 1] if j + 1 < columns.shape[1] else np.nan
        row[base + EVENTS_SINCE_VALUE] += 1
        if np.isnan(value):
            continue
        if np.isnan(row[base + VALUE]):
            row[base + FIRST_VALUE] = value
            row[base + CHANGED_AT] = time
        elif value != row[base + VALUE]:
            row[base + IS_REVERTED] = value == row[base + PREVIOUS_VALUE]
            row[base + PREVIOUS_VALUE] = row[base + VALUE]
            row[base + RUN_LENGTH] = 0
            row[base + CHANGED_AT] = time
            row[base + CHANGE_COUNT] += 1
        row[base + VALUE] = value
        row[base + EVENTS_SINCE_VALUE] = 0
        row[base + RUN_LENGTH] += 1


@kernel
def compute_histories(
    symbols: Array,
    offsets: Array,
    min_prefix_lengths: Array,
    columns: Array,
    attribute_count: int,
    counter_indices: Array,
    initial_histories: Array,
    out: Array,
) -> None:
    """Write the history of each prefix.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    columns: (total_length, 1 + attributes), each event's time and attribute values. Absent columns are NaN.
    counter_indices: (inputs,), each symbol's index among the counted symbols, or -1.
    initial_histories: (sequences or 1, history_size), the history before each sequence.
    out: (rows, history_size), receives the histories.
    """
    row = np.empty(out.shape[1])
    out_row = 0
    for i in range(len(min_prefix_lengths)):
        for j in range(len(row)):
            row[j] = initial_histories[min(i, len(initial_histories) - 1), j]
        for position in range(offsets[i], offsets[i + 1] + 1):
            if position - offsets[i] >= min_prefix_lengths[i]:
                for j in range(len(row)):
                    out[out_row, j] = row[j]
                out_row += 1
            if position < offsets[i + 1]:
                _add_event(row, symbols[position], columns, position, attribute_count)
                if counter_indices[symbols[position]] >= 0:
                    counter = (
                        ATTRIBUTES
                        + attribute_count * FIELDS_PER_ATTRIBUTE
                        + 2 * counter_indices[symbols[position]]
                    )
                    row[counter], row[counter + 1] = row[counter] + 1, row[TIMES]


@inline
def _compute_remainder(seconds: float, period: int) -> float:
    return float(seconds - np.floor(seconds / period) * period)


@inline
def _cross_features(value: float, symbol: float) -> float:
    """Return a category for the pair of `value` and `symbol`. Distinct pairs almost never collide."""
    return (value + np.e) * (symbol + np.pi)


@kernel
def compute_network_inputs(rows: Array, attribute_count: int, max_date: float) -> Array:
    """Return the network's inputs for each history, with dates clipped to at most `max_date`.

    rows: (n, history_size), from `compute_histories`.

    The result is (n, SHARED_INPUT_COUNT + attribute_count * INPUTS_PER_ATTRIBUTE + 2 * counted symbols).
    """
    counters_start = ATTRIBUTES + attribute_count * FIELDS_PER_ATTRIBUTE
    width = SHARED_INPUT_COUNT + attribute_count * INPUTS_PER_ATTRIBUTE
    out = np.empty((len(rows), width + rows.shape[1] - counters_start))
    for r in range(len(rows)):
        now = rows[r, LAST_TIME]
        symbol = rows[r, SYMBOLS]
        for j in range(WINDOW):
            out[r, j] = rows[r, SYMBOLS + j]
        out[r, PAIR] = _cross_features(symbol, rows[r, SYMBOLS + 1])
        out[r, TRIPLE] = _cross_features(out[r, PAIR], rows[r, SYMBOLS + 2])
        for j in range(GAPS):
            out[r, GAP + j] = rows[r, TIMES + j] - rows[r, TIMES + j + 1]
        out[r, WEEKDAY], out[r, TIME_OF_DAY] = (
            np.floor(_compute_remainder(now, 7 * _SECONDS_PER_DAY) / _SECONDS_PER_DAY),
            _compute_remainder(now, _SECONDS_PER_DAY),
        )
        out[r, PREFIX_LENGTH], out[r, TIMESTAMP_STALENESS] = rows[r, LENGTH], rows[r, EVENTS_SINCE_TIMESTAMP]
        out[r, ELAPSED_TIME] = now - rows[r, FIRST_TIME]
        out[r, DATE] = max_date if now > max_date else now
        for j in range(attribute_count):
            base = ATTRIBUTES + j * FIELDS_PER_ATTRIBUTE
            out_base = SHARED_INPUT_COUNT + j * INPUTS_PER_ATTRIBUTE
            value = rows[r, base + VALUE]
            # Adding `0 * value` makes an input NaN whenever `value` is NaN.
            zero_or_nan = 0 * value
            number = value if value > MAX_TEXT_CODE else np.nan
            out[r, out_base + CATEGORICAL_VALUE] = value
            out[r, out_base + NUMERIC_VALUE] = number
            out[r, out_base + TIME_UNTIL_VALUE] = number - now
            out[r, out_base + CATEGORY_WITH_SYMBOL] = _cross_features(value, symbol)
            out[r, out_base + PREVIOUS_CATEGORY], out[r, out_base + FIRST_CATEGORY] = (
                rows[r, base + PREVIOUS_VALUE],
                rows[r, base + FIRST_VALUE],
            )
            out[r, out_base + REVERSION_FLAGS] = (
                zero_or_nan + (value == rows[r, base + FIRST_VALUE]) + 2 * rows[r, base + IS_REVERTED]
            )
            out[r, out_base + VALUE_CHANGES] = zero_or_nan + rows[r, base + CHANGE_COUNT]
            out[r, out_base + EVENTS_SINCE_CHANGE] = zero_or_nan + rows[r, base + RUN_LENGTH]
            out[r, out_base + TIME_SINCE_CHANGE] = now - rows[r, base + CHANGED_AT]
            out[r, out_base + VALUE_STALENESS] = zero_or_nan + rows[r, base + EVENTS_SINCE_VALUE]
        for j in range(0, rows.shape[1] - counters_start, 2):
            out[r, width + j], out[r, width + j + 1] = (
                rows[r, counters_start + j],
                now - rows[r, counters_start + j + 1],
            )
    return out
