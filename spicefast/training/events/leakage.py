"""Detect target leakage: an attribute that seems to be recorded after the events that it predicts."""

from collections.abc import Iterator

import numpy as np

from spicefast.data.cases import compute_time_targets, get_last_symbols
from spicefast.data.columns import TEXT
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast_kernels import Array

# An attribute is reported if it leaves less than `_MAX_IMPURITY_RATIO` of the target's Gini impurity, or if
# its absolute rank correlation with the target exceeds `_MIN_CORRELATION`.
_MAX_IMPURITY_RATIO = 0.05
_MIN_CORRELATION = 0.97
# With less initial impurity or fewer examples, the association could be due to chance.
_MIN_IMPURITY = 0.15
_MIN_EXAMPLES = 30
_MAX_TESTED_SYMBOLS = 32


def detect_target_leakage(corpus: Corpus, attribute: int, eos_id: int) -> str | None:
    """Return a description of the target that the attribute at index `attribute` leaks, or None."""
    assert corpus.columns is not None
    values = corpus.columns[:, 1 + attribute]
    is_event = compute_prefix_lengths(corpus, zero_prefix_lengths(corpus)) > 0
    cases = corpus.select(corpus.lengths > 0)
    for description, outcomes in _generate_case_outcomes(cases):
        if _determines_outcomes(np.zeros(len(cases), np.int64), values[cases.offsets[:-1]], outcomes):
            return description
    if _determines_outcomes(corpus.symbols, values, build_targets(corpus, eos_id)[is_event]):
        return "the next activity"
    event_times, time_to_next_event, remaining_time = (x[is_event] for x in compute_time_targets(corpus))
    numbers = np.where(values > TEXT, values, np.nan)
    lengths = cases.lengths
    date_offsets = numbers - event_times
    # Keep the offset only for dates. For any other number, it would be dominated by the event's time.
    date_offsets[~(np.abs(date_offsets) < np.abs(numbers) / 4)] = np.nan
    numeric_targets = {
        "the time until the next event": time_to_next_event,
        "the time that a case has left": remaining_time,
        "how long a case will take": remaining_time[cases.offsets[:-1]].repeat(lengths),
        "how many events a case will have": lengths.repeat(lengths),
    }
    leaked_targets = (
        description
        for description, x in numeric_targets.items()
        if _is_correlated(numbers, x) or _is_correlated(date_offsets, x)
    )
    return next(leaked_targets, None)


def _generate_case_outcomes(cases: Corpus) -> Iterator[tuple[str, Array]]:
    variants: dict[bytes, int] = {}
    yield (
        "all of a case's activities",
        np.array([variants.setdefault(x.tobytes(), len(variants)) for x in cases], np.int64),
    )
    yield "how a case will end", get_last_symbols(cases)
    case_indices = np.arange(len(cases)).repeat(cases.lengths)
    for symbol in np.argsort(-np.bincount(cases.symbols))[:_MAX_TESTED_SYMBOLS]:
        yield (
            "whether a later activity will come",
            np.bincount(case_indices[cases.symbols == symbol], minlength=len(cases)) > 0,
        )


def _determines_outcomes(contexts: Array, values: Array, outcomes: Array) -> bool:
    """Whether `values` almost fully determine `outcomes` among examples with the same context."""
    is_known = ~np.isnan(values)
    contexts = contexts[is_known].astype(np.int64)
    outcomes = outcomes[is_known]
    groups = np.unique(values[is_known], return_inverse=True)[1] * (contexts.max(initial=0) + 1) + contexts
    (context_impurity, _) = _compute_impurity(contexts, outcomes)
    (group_impurity, compared_count) = _compute_impurity(groups, outcomes)
    return (
        compared_count >= max(_MIN_EXAMPLES, len(groups) / 2)
        and context_impurity > _MIN_IMPURITY
        and group_impurity < _MAX_IMPURITY_RATIO * context_impurity
    )


def _compute_impurity(groups: Array, outcomes: Array) -> tuple[float, int]:
    """Return the Gini impurity of `outcomes` within `groups`, and the total size of non-singleton groups."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, cells, cell_sizes = np.unique(
        group_indices << 32 | outcomes.astype(np.int64), return_inverse=True, return_counts=True
    )
    peer_counts = group_sizes[group_indices] - 1
    agreeing_counts = cell_sizes[cells] - 1
    agreement_rates = agreeing_counts[peer_counts > 0] / peer_counts[peer_counts > 0]
    return 1 - float(agreement_rates.sum()) / max(len(agreement_rates), 1), len(agreement_rates)


def _is_correlated(values: Array, targets: Array) -> bool:
    is_known = ~np.isnan(values + targets)
    ranks = [np.unique(x[is_known], return_inverse=True)[1] for x in (values, targets)]
    is_varied = is_known.sum() >= _MIN_EXAMPLES and min(x.max() for x in ranks) >= 4
    return bool(is_varied and abs(np.corrcoef(ranks[0], ranks[1])[0, 1]) > _MIN_CORRELATION)
