"""Training targets for the event networks. The unobserved part of an open case is right-censored."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spicefast.data.cases import compute_time_targets
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets
from spicefast.data.vocabulary import Vocabulary
from spicefast.predictors.waits import WaitTable
from spicefast_kernels import Array

UNKNOWN = -1
"""A target that is excluded from the loss."""


class Targets(NamedTuple):
    """A target below its head's class count is a class index. Any higher target is censored.

    For a head of n classes, target n + i means that class j has likelihood `likelihoods[head][i, j]`.
    """

    compute: Callable[[Corpus], Array]
    """Returns an int64 row for every prefix, with a column for each head."""
    likelihoods: list[Array]

    @property
    def class_counts(self) -> list[int]:
        return [table.shape[1] for table in self.likelihoods]


def find_unfinished(corpus: Corpus) -> Array:
    """Mark the prefixes whose next event is unobserved. A training corpus flags them in its last column."""
    assert corpus.columns is not None
    return np.insert(corpus.columns[:, -1] > 0, corpus.offsets[:-1], False)


def _compute_ages(corpus: Corpus, export_time: float) -> Array:
    """Return the seconds from each prefix's last event to `export_time`."""
    return np.asarray(export_time - np.insert(corpus.times, corpus.offsets[:-1], np.nan))


def build_symbol_targets(
    full_corpus: Corpus, vocabulary: Vocabulary, waits: WaitTable | None, export_time: float
) -> Targets:
    """Build next-symbol targets, which are censored after an open case's last event.

    There, a symbol's likelihood is the probability that its waiting time exceeds the time already elapsed.
    """
    output_size = vocabulary.output_size

    def compute_exact(corpus: Corpus) -> Array:
        next_symbols = build_targets(corpus, vocabulary.eos_id).astype(np.int64)
        return np.where(find_unfinished(corpus), UNKNOWN, next_symbols)[:, None]

    if waits is None:
        return Targets(compute_exact, [np.ones((0, output_size))])
    classes = waits.get_classes(vocabulary)

    def find_censored(corpus: Corpus) -> tuple[Array, Array]:
        ages = _compute_ages(corpus, export_time)
        (positions,) = np.nonzero(find_unfinished(corpus) & (ages > 0))
        last_symbols = build_targets(corpus, vocabulary.eos_id)[positions - 1]
        return positions, waits.find_evidence(classes[last_symbols], ages[positions], may_end=False).rows

    used_rows = np.unique(find_censored(full_corpus)[1])
    likelihoods = waits.ratios[used_rows][:, classes[:output_size]]
    likelihoods[:, vocabulary.eos_id] = 1

    def compute_targets(corpus: Corpus) -> Array:
        targets = compute_exact(corpus)
        positions, rows = find_censored(corpus)
        targets[positions, 0] = output_size + used_rows.searchsorted(rows)
        return targets

    return Targets(compute_targets, [likelihoods / likelihoods.max(axis=1, keepdims=True)])


class Durations(NamedTuple):
    """Arrays with a row for each prefix. NaN is unknown."""

    seconds: Array
    is_censored: Array
    """Whether `seconds` is only a lower bound."""

    def get_observed(self) -> Array:
        return np.asarray(self.seconds[~self.is_censored & ~np.isnan(self.seconds)])


def compute_durations(corpus: Corpus, export_time: float) -> tuple[Durations, Durations]:
    """Return each prefix's time to the next event and its remaining time."""
    _, time_to_next_event, remaining_time = compute_time_targets(corpus)
    is_unfinished = find_unfinished(corpus)
    prefix_counts = corpus.lengths + 1
    is_in_open_case = is_unfinished[np.cumsum(prefix_counts) - 1].repeat(prefix_counts)
    ages = _compute_ages(corpus, export_time)
    return (
        Durations(np.where(is_unfinished, ages, time_to_next_event), is_unfinished),
        Durations(np.where(is_in_open_case, ages, remaining_time), is_in_open_case),
    )


def build_time_targets(all_bins: list[Array], export_time: float) -> Targets:
    """`all_bins` holds the bins of the time to the next event and those of the remaining time."""

    def compute_head(bins: Array, durations: Durations) -> Array:
        exact = np.searchsorted(bins[:-1, -1], durations.seconds)
        # A bin remains possible if its median exceeds the lower bound.
        first_possible = np.searchsorted(bins[:-1, bins.shape[1] // 2], durations.seconds, "right")
        targets = np.where(durations.is_censored, len(bins) + first_possible, exact)
        return np.where(np.isnan(durations.seconds), UNKNOWN, targets)

    def compute_targets(corpus: Corpus) -> Array:
        return np.column_stack(list(map(compute_head, all_bins, compute_durations(corpus, export_time))))

    return Targets(compute_targets, [np.triu(np.ones((len(bins), len(bins)))) for bins in all_bins])
