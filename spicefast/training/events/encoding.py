"""Fit an event network's input encoding (category levels and numeric knots), and the bins for durations."""

from typing import NamedTuple

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.data.corpus import as_readonly
from spicefast.training.events.decisive import DecisiveSteps
from spicefast_kernels import Array
from spicefast_kernels.events import history
from spicefast_kernels.events.tabular import CATEGORY, COUNT, NUMBER, Encoding

# A numeric input gets sqrt(example count) / `_KNOT_DIVISOR` knots, clipped to `_KNOT_COUNT_RANGE`. The hour
# gets twice as many.
_KNOT_DIVISOR = 12
_KNOT_COUNT_RANGE = (8, 40)
_DATE_KNOTS = 16
_TIME_SINCE_SYMBOL_KNOTS = 6
_DECISIVE_STEP_KNOTS = 12
_MIN_RUNS_PER_LEVEL = 3
_MAX_LEVELS = 2048
# A category's embedding is scaled by frequency / (frequency + shrinkage count). An attribute's previous and
# first values are shrunk more.
_SHRINKAGE_COUNT = 3
_PAST_VALUE_SHRINKAGE_COUNT = 300
_BIN_COUNT = 64
_FINE_BIN_COUNT = 512
_QUANTILES_PER_BIN = 65
# An attribute whose values are mostly within this many seconds of the event's time is treated as a date, such
# as a deadline.
_MAX_DATE_OFFSET = 3650 * SECONDS_PER_DAY


class InputEncoding(NamedTuple):
    """`keys`, `starts` and `kinds` are the encoding that `spicefast_kernels.events.tabular` describes."""

    keys: Array
    starts: Array
    kinds: Array
    scales: Array
    """The shrinkage factor for each key's embedding row."""

    def to_kernel_encoding(self) -> Encoding:
        return Encoding(self.keys, self.starts, self.kinds)


def fit_input_encoding(
    inputs: Array,
    attribute_count: int,
    has_dates: bool,
    uses_date: bool,
    decisive_steps: DecisiveSteps | None = None,
) -> InputEncoding:
    """Fit the encoding to `inputs`, the network inputs of a sample of prefixes."""
    input_types = np.full(inputs.shape[1], COUNT)
    unused_inputs = set[int]()
    past_value_inputs = set[int]()
    input_types[: history.SHARED_INPUT_COUNT] = NUMBER
    input_types[: history.PREFIX_LENGTH] = CATEGORY
    unused_inputs |= {history.WEEKDAY, history.TIME_OF_DAY} if not has_dates else set()
    unused_inputs |= {history.DATE} if not uses_date else set()
    for offset in range(
        history.SHARED_INPUT_COUNT,
        history.SHARED_INPUT_COUNT + attribute_count * history.INPUTS_PER_ATTRIBUTE,
        history.INPUTS_PER_ATTRIBUTE,
    ):
        input_types[offset : offset + history.INPUTS_PER_ATTRIBUTE] = NUMBER
        input_types[offset : offset + history.NUMERIC_VALUE] = CATEGORY
        past_value_inputs |= {offset + history.PREVIOUS_CATEGORY, offset + history.FIRST_CATEGORY}
        unused_inputs |= {
            offset + field
            for field in _find_unused_fields(
                inputs[:, offset : offset + history.INPUTS_PER_ATTRIBUTE], has_dates
            )
        }
    knot_counts = np.full(
        len(input_types), int(np.clip(len(inputs) ** 0.5 / _KNOT_DIVISOR, *_KNOT_COUNT_RANGE))
    )
    knot_counts[history.TIME_OF_DAY] *= 2
    knot_counts[history.DATE] = _DATE_KNOTS
    time_since_symbol_inputs = slice(
        history.SHARED_INPUT_COUNT + attribute_count * history.INPUTS_PER_ATTRIBUTE + 1, None, 2
    )
    input_types[time_since_symbol_inputs] = NUMBER
    knot_counts[time_since_symbol_inputs] = _TIME_SINCE_SYMBOL_KNOTS
    keys = []
    scales = []
    for j, input_type in enumerate(input_types):
        values = inputs[:, j][~np.isnan(inputs[:, j])]
        if j == history.TIMESTAMP_STALENESS and not np.isnan(inputs[:, history.ELAPSED_TIME]).all():
            input_keys = 2.0 ** np.arange(6) - 1
        elif j in unused_inputs or not len(values) or (values.min() == values.max() and input_type != COUNT):
            input_keys = np.empty(0)
        elif input_type == CATEGORY:
            levels, frequencies = _select_levels(values, _get_run_indices(inputs, j)[~np.isnan(inputs[:, j])])
            keys.append(levels)
            scales.append(
                frequencies
                / (
                    frequencies
                    + (_PAST_VALUE_SHRINKAGE_COUNT if j in past_value_inputs else _SHRINKAGE_COUNT)
                )
            )
            continue
        elif input_type == COUNT:
            input_keys = np.arange(2.0)
        else:
            input_keys = _compute_knots(values, knot_counts[j])
            attribute, field = divmod(j - history.SHARED_INPUT_COUNT, history.INPUTS_PER_ATTRIBUTE)
            if (
                decisive_steps
                and field == history.NUMERIC_VALUE
                and len(numbers := decisive_steps.get_numbers(attribute))
            ):
                input_keys = np.union1d(input_keys, _compute_knots(numbers, _DECISIVE_STEP_KNOTS))
        keys.append(input_keys)
        scales.append(np.full(len(input_keys), 0.5 if input_type == COUNT else 1))
    starts = np.cumsum([0, *map(len, keys)])
    return InputEncoding(
        *map(as_readonly, (np.concatenate(keys), starts, input_types, np.concatenate(scales)))
    )


def list_known_values(inputs: Array, encoded: InputEncoding, attribute: int) -> Array:
    """Return the values of an attribute that have a key, alone or together with a symbol."""
    first_input = history.SHARED_INPUT_COUNT + attribute * history.INPUTS_PER_ATTRIBUTE

    def get_keys(field: int) -> Array:
        return encoded.keys[encoded.starts[first_input + field] : encoded.starts[first_input + field + 1]]

    has_pair_key = np.isin(
        inputs[:, first_input + history.CATEGORY_WITH_SYMBOL], get_keys(history.CATEGORY_WITH_SYMBOL)
    )
    # A category's last key stands for all other values.
    single_keys = [
        get_keys(x)[:-1]
        for x in (history.CATEGORICAL_VALUE, history.PREVIOUS_CATEGORY, history.FIRST_CATEGORY)
    ]
    return np.unique(
        np.concatenate([*single_keys, inputs[has_pair_key, first_input + history.CATEGORICAL_VALUE]])
    )


def _find_unused_fields(inputs: Array, has_dates: bool) -> list[int]:
    """Return the fields of one attribute's `inputs` that do not apply to its type of value."""
    known_rows = inputs[~np.isnan(inputs[:, history.CATEGORICAL_VALUE])]
    unused_fields = [history.TIME_UNTIL_VALUE]
    if has_dates and np.count_nonzero(
        np.abs(known_rows[:, history.TIME_UNTIL_VALUE]) < _MAX_DATE_OFFSET
    ) * 2 > len(known_rows):
        unused_fields = [*range(history.REVERSION_FLAGS), history.NUMERIC_VALUE]
    if not known_rows[:, history.VALUE_CHANGES].any():
        # The attribute is constant in each case, so it must encode identically if only the first event has
        # it.
        unused_fields += [
            history.FIRST_CATEGORY,
            history.EVENTS_SINCE_CHANGE,
            history.TIME_SINCE_CHANGE,
            history.VALUE_STALENESS,
        ]
    return unused_fields


def _get_run_indices(inputs: Array, index: int) -> Array:
    """Return each prefix's run index. In a run, the attribute of input `index` keeps one numeric value.

    For an input that belongs to no attribute, and for a text value, each prefix is its own run.
    """
    if index < history.SHARED_INPUT_COUNT:
        return np.arange(len(inputs))
    levels = inputs[
        :,
        index
        - (index - history.SHARED_INPUT_COUNT) % history.INPUTS_PER_ATTRIBUTE
        + history.CATEGORICAL_VALUE,
    ]
    return np.cumsum((np.diff(levels, prepend=np.nan) != 0) | (levels <= history.MAX_TEXT_CODE))


def _select_levels(values: Array, runs: Array) -> tuple[Array, Array]:
    """Return keys (the most frequent values, then one for all other values) and their frequencies.

    A value must occur in `_MIN_RUNS_PER_LEVEL` distinct `runs` to get a key. Otherwise the network would
    memorise individual cases by their numeric values.
    """
    levels, indices, frequencies = np.unique(values, return_inverse=True, return_counts=True)
    run_counts = np.bincount(np.unique(runs * len(levels) + indices) % len(levels))
    order = np.argsort(-frequencies, kind="stable")
    kept_indices = np.sort(order[run_counts[order] >= _MIN_RUNS_PER_LEVEL][:_MAX_LEVELS])
    if not len(kept_indices):
        return np.empty(0), np.empty(0)
    keys = np.append(levels[kept_indices], np.nextafter(levels[kept_indices[-1]], np.inf))
    return keys, np.append(frequencies[kept_indices], len(values) - frequencies[kept_indices].sum())


def _compute_knots(values: Array, count: int) -> Array:
    knots = np.unique(np.quantile(values, np.linspace(0, 1, count), method="nearest"))
    return knots if len(knots) > 1 else knots[:0]


def compute_time_bins(seconds: Array) -> Array:
    """Return bins for `seconds`, each as a row of observed quantiles, so that round durations stay round.

    Equal-frequency bins suit interval bounds, and widths proportional to 1 / sqrt(density) minimise the
    absolute error. These bins average the two. Durations of exactly 0 have their own bin.
    """
    times = np.sort(seconds[~np.isnan(seconds)])
    if not len(positive := times[times > 0]):
        return np.zeros((1, _QUANTILES_PER_BIN))
    fine_edges = np.unique(
        np.append(0, np.quantile(positive, np.linspace(0, 1, _FINE_BIN_COUNT), method="nearest"))
    )
    fractions = np.diff(np.searchsorted(positive, fine_edges, side="right")) / len(positive)
    roots = np.sqrt(fractions * np.diff(fine_edges))
    edges = np.interp(
        np.linspace(0, 2, _BIN_COUNT)[:-1],
        np.append(0, np.cumsum(roots / roots.sum() + fractions)),
        fine_edges,
    )
    binned_times = np.split(times, np.searchsorted(times, edges, side="right"))
    return np.array(
        [
            np.quantile(x, np.linspace(0, 1, _QUANTILES_PER_BIN), method="nearest")
            for x in binned_times
            if len(x)
        ]
    )
