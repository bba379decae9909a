"""Data augmentation for the transitions at which an attribute's value determines the next symbol.

A network forgets a rare transition between epochs, or memorises its few cases by their timestamps. So the
value and its outcome are copied into other prefixes with the same last symbol, where no other input can
explain the outcome.
"""

from typing import NamedTuple, Self

import numpy as np

from spicefast.data.columns import TEXT
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast.training.events.targets import find_unfinished
from spicefast_kernels import Array

# Given the last symbol, a decisive value gives some next symbol a probability of at least `_MIN_RATE`, which
# is at least `_MIN_LIFT` above its baseline.
_MIN_RATE = 0.8
_MIN_LIFT = 0.5
# The value's log-likelihood ratio must also exceed log(number of tests) by this margin.
_SIGNIFICANCE_MARGIN = 5
_MIN_CELL_SIZE = 3
_CONTEXT_LENGTH = 4
_NUMBER_BINS_PER_ROOT_OF_CASES = 3
_NEAR_LEVELS = 2
# Augmented examples as a fraction of an epoch's examples: per decisive cell, and the maximum in total.
_AUGMENTED_FRACTION_PER_CELL = 0.015
_MAX_AUGMENTED_FRACTION = 0.06
# This fraction of the augmented prefixes has its columns masked from a random event on, like the events that
# `complete` generates.
_MASKED_FRACTION = 0.5
# An attribute that changes within more than this fraction of the cases is unstable: it is uninformative at an
# event where it is masked.
_MAX_CHANGING_FRACTION = 0.1
# An unstable attribute must also explain at least `_MIN_EXPLAINED_FRACTION` of a transition that occurs at
# most `_MAX_RARE_STEP_COUNT` times.
_MIN_EXPLAINED_FRACTION = 0.5
_MAX_RARE_STEP_COUNT = 1000
_MAX_AUGMENTED_EVENTS = 1 << 20


class DecisiveSteps(NamedTuple):
    """Arrays with a row for each event in a decisive cell: a (last symbol, attribute level) pair."""

    last_symbols: Array
    attributes: Array
    values: Array
    next_symbols: Array
    weights: Array
    """The weights sum to 1 in each cell."""
    is_stable: Array
    """Whether the attribute keeps its value throughout most cases."""

    @classmethod
    def from_corpus(cls, corpus: Corpus, attribute_count: int, end_id: int) -> Self:
        assert corpus.columns is not None
        is_event = compute_prefix_lengths(corpus, zero_prefix_lengths(corpus)) > 0
        next_symbols = build_targets(corpus, end_id)[is_event]
        is_known = ~find_unfinished(corpus)[is_event]
        bin_count = int(_NUMBER_BINS_PER_ROOT_OF_CASES * len(corpus) ** 0.5)
        expected_rates = _compute_expected_rates(corpus, next_symbols)
        parts = []
        for attribute in range(attribute_count):
            values = _fill_forward(corpus, corpus.columns[:, 1 + attribute])
            (events,) = np.nonzero(is_known & ~np.isnan(values))
            levels = _discretize(values[events], bin_count)
            weights, is_explained = _compute_weights(
                corpus.symbols[events], levels, next_symbols[events], expected_rates[events]
            )
            is_stable = _is_stable(corpus, values)
            if not is_stable:
                weights *= _explains_rare_step(corpus.symbols[events], next_symbols[events], is_explained)
            events = events[weights > 0]
            attributes = np.full(len(events), attribute)
            parts.append(
                (
                    corpus.symbols[events],
                    attributes,
                    values[events],
                    next_symbols[events],
                    weights[weights > 0],
                    np.full(len(events), is_stable),
                )
            )
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def get_numbers(self, attribute: int) -> Array:
        return np.asarray(self.values[(self.attributes == attribute) & (self.values > TEXT)])

    def augment_prefixes(self, corpus: Corpus, rng: np.random.Generator) -> tuple[Corpus, Array]:
        """Return prefixes of `corpus` with decisive values, and the next symbol of each."""
        assert corpus.columns is not None
        symbol_counts = np.bincount(corpus.symbols, minlength=self.last_symbols.max(initial=0) + 1)
        weights = self.weights * (symbol_counts[self.last_symbols] > 0)
        count = int(
            min(_AUGMENTED_FRACTION_PER_CELL * weights.sum(), _MAX_AUGMENTED_FRACTION) * corpus.positions
        )
        sources = (
            rng.choice(len(weights), count, p=weights / weights.sum()) if count else np.empty(0, np.int64)
        )
        last_symbols = self.last_symbols[sources]
        sorted_indices = symbol_counts.cumsum()[last_symbols] - 1 - rng.integers(symbol_counts[last_symbols])
        events = np.argsort(corpus.symbols, kind="stable")[sorted_indices]
        starts = corpus.offsets[corpus.offsets.searchsorted(events, "right") - 1]
        is_kept = np.cumsum(events + 1 - starts) <= _MAX_AUGMENTED_EVENTS
        sources = sources[is_kept]
        prefixes = corpus.gather_ranges(starts[is_kept], (events + 1 - starts)[is_kept])
        is_masked = self.is_stable[sources] & (rng.random(len(sources)) < _MASKED_FRACTION)
        augmented = _replace_values(
            prefixes, 1 + self.attributes[sources], self.values[sources], is_masked, rng
        )
        return augmented, self.next_symbols[sources].astype(np.int64)


def _replace_values(
    prefixes: Corpus, column_indices: Array, values: Array, is_masked: Array, rng: np.random.Generator
) -> Corpus:
    """In each prefix, replace every occurrence of its column's latest value with its entry of `values`.

    If the column has no value in that prefix, set it at the last event.
    """
    assert prefixes.columns is not None
    columns = prefixes.columns.copy()
    lengths = prefixes.lengths
    stops = prefixes.offsets[1:]
    events = np.arange(len(columns))
    event_columns = column_indices.repeat(lengths)
    old_values = columns[events, event_columns]
    latest_values = _fill_forward(prefixes, old_values)[stops - 1]
    is_replaced = old_values == latest_values.repeat(lengths)
    is_replaced[stops - 1] |= np.isnan(latest_values)
    (replaced,) = np.nonzero(is_replaced)
    columns[replaced, event_columns[replaced]] = values.repeat(lengths)[replaced]
    first_replaced = replaced[replaced.searchsorted(prefixes.offsets[:-1])]
    mask_starts = np.where(is_masked, rng.integers(first_replaced, stops) + 1, stops)
    columns[events >= mask_starts.repeat(lengths)] = np.nan
    return prefixes.with_columns(columns)


def _fill_forward(corpus: Corpus, values: Array) -> Array:
    """Return the last known value at each event of its case."""
    is_source = ~np.isnan(values)
    is_source[corpus.offsets[:-1][corpus.lengths > 0]] = True
    return np.asarray(values[np.maximum.accumulate(np.arange(len(values)) * is_source)])


def _is_stable(corpus: Corpus, values: Array) -> bool:
    case_indices = np.arange(len(corpus)).repeat(corpus.lengths)
    is_change = (np.abs(np.diff(values)) > 0) & (np.diff(case_indices) == 0)
    return len(np.unique(case_indices[1:][is_change])) <= _MAX_CHANGING_FRACTION * len(corpus)


def _explains_rare_step(last_symbols: Array, next_symbols: Array, is_explained: Array) -> Array:
    """Mark the events whose symbol has a rare outgoing transition that decisive cells mostly explain.

    An unstable attribute such as the resource correlates with the process path, so copying its values into
    other prefixes distorts the transitions that it only partly explains.
    """
    steps, step_counts = _group_rows(last_symbols, next_symbols)
    explained_fractions = np.bincount(steps, is_explained)[steps] / step_counts
    is_rare = (step_counts >= _MIN_CELL_SIZE) & (step_counts <= _MAX_RARE_STEP_COUNT)
    is_rare &= 2 * step_counts < np.bincount(last_symbols)[last_symbols]
    return np.isin(last_symbols, last_symbols[is_rare & (explained_fractions >= _MIN_EXPLAINED_FRACTION)])


def _discretize(values: Array, bin_count: int) -> Array:
    """Map each distinct text to its own level, and each number to the level of its quantile bin."""
    is_number = values > TEXT
    if is_number.any():
        edges = np.quantile(values[is_number], np.arange(bin_count) / bin_count, method="nearest")
        # A number that spans several edges is common enough to have a level of its own.
        first = edges.searchsorted(values)
        stop = edges.searchsorted(values, "right")
        values = np.where(is_number, np.where(stop - first > 1, first + 0.5, stop), values)
    return np.asarray(np.unique(values, return_inverse=True)[1])


def _group_rows(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the index of each row's group of equal pairs, and that group's size."""
    _, groups, sizes = np.unique(left.astype(np.int64) << 32 | right, return_inverse=True, return_counts=True)
    return groups, sizes[groups]


def _compute_expected_rates(corpus: Corpus, next_symbols: Array) -> Array:
    """Return the leave-one-out probability of each next symbol, given the last `_CONTEXT_LENGTH` symbols.

    Against this baseline, a value that only correlates with a path through the process is not decisive.
    """
    positions = np.arange(len(corpus.symbols)) - corpus.offsets[:-1].repeat(corpus.lengths)
    contexts = np.zeros(len(positions), np.int64)
    rates = np.full(len(positions), 1 / (corpus.bound + 1))
    for lag in range(_CONTEXT_LENGTH):
        contexts, sizes = _group_rows(
            contexts, np.where(positions >= lag, np.roll(corpus.symbols, lag), corpus.bound)
        )
        rates = (_group_rows(contexts, next_symbols)[1] - 1 + rates) / sizes
    return rates


def _compute_weights(
    last_symbols: Array, levels: Array, next_symbols: Array, expected_rates: Array
) -> tuple[Array, Array]:
    """Return each event's weight, and whether it has the outcome of a decisive cell.

    The weight is 1 / cell size in a decisive cell, and 0 elsewhere. A cell within `_NEAR_LEVELS` levels that
    has one dominant outcome also counts, because it locates the threshold of a numeric attribute.
    """
    from scipy.special import rel_entr

    cells, cell_sizes = _group_rows(last_symbols, levels)
    outcomes, outcome_counts = _group_rows(cells, next_symbols)
    rates = outcome_counts / cell_sizes
    base_rates = np.bincount(outcomes, expected_rates)[outcomes] / outcome_counts
    log_ratios = cell_sizes * (rel_entr(rates, base_rates) + rel_entr(1 - rates, 1 - base_rates))
    min_log_ratio = np.log(cells.max(initial=0) + 1) + _SIGNIFICANCE_MARGIN
    is_pure = (rates >= _MIN_RATE) & (cell_sizes >= _MIN_CELL_SIZE)
    is_decisive = is_pure & (rates - base_rates >= _MIN_LIFT) & (log_ratios > min_log_ratio)
    keys = last_symbols.astype(np.int64) << 32 | levels
    is_near = np.isin(
        keys, np.unique(keys[is_decisive])[:, None] + np.arange(-_NEAR_LEVELS, _NEAR_LEVELS + 1)
    )
    is_explained = is_pure & is_near
    return np.isin(cells, cells[is_explained]) / cell_sizes, is_explained
