"""Histograms of the time between events (the wait), for conditioning the next symbol on a silence."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.validation import check_range, check_setting, check_shape, check_sorted
from spicefast_kernels import Array

MAX_CLASSES = 64
MAX_BINS = 128
NEUTRAL_ROW = 0
"""The row of `WaitTable.ratios` that leaves a distribution unchanged."""
TAIL_INDEX = 2
"""Beyond the longest observed wait, survival follows a Pareto distribution with this tail index."""
_MAX_END_FACTOR_EXPONENT = 20
_PRIOR_STRENGTHS = 4.0 ** np.arange(8)


class SilenceEvidence(NamedTuple):
    """The likelihood factors that each case's silence applies to its next-symbol distribution."""

    rows: Array
    """An int32 index into `WaitTable.ratios`."""
    end_factors: Array
    """The float32 factor on the probability of END. A case that has ended is certain to be silent."""


@dataclass(frozen=True)
class WaitTable:
    """A histogram of waits for each pair of symbol classes.

    Each of `symbols` is a class, and all other symbols share one more. There are C classes and B bins.
    """

    symbols: Array
    edges: Array
    """(B,): the longest wait in each bin, in seconds. The first bin holds the waits of 0."""
    counts: Array
    """(C, C, B): the waits from the last symbol's class to the next one's."""
    censored_counts: Array
    """(C, B): open cases, by their last symbol's class and the first bin that their wait may fall in."""
    can_end: Array
    """(C,): whether a finished case ended with a symbol of the class."""
    has_dates: bool
    """Whether the waits are in seconds, rather than in the unspecified unit of a numeric time column."""
    has_shared_clock: bool
    """False if times are relative to each case's start, so that the export time gives no silence."""

    def get_classes(self, vocabulary: Vocabulary) -> Array:
        return assign_classes(self.symbols, vocabulary)

    @cached_property
    def weights(self) -> Array:
        """`counts`, with each censored wait redistributed over the longer waits (Kaplan-Meier)."""
        censored = self.censored_counts
        at_risk = _compute_tail_sums(self.counts.sum(axis=1) + censored) - censored
        return np.asarray(self.counts * np.cumprod(1 + censored / np.maximum(at_risk, 1), axis=1)[:, None])

    @cached_property
    def last_bins(self) -> Array:
        """(C,): the last bin that has a wait after each class, or 0."""
        return np.asarray((self.counts.any(axis=1) * np.arange(len(self.edges))).max(axis=1))

    @cached_property
    def longest_waits(self) -> Array:
        """(C,): an upper bound of the waits after each class."""
        return np.asarray(self.edges[self.last_bins])

    @cached_property
    def is_often_tied(self) -> Array:
        """(C,): whether most waits after each class are 0."""
        return np.asarray(2 * self.counts[:, :, 0].sum(axis=1) > self.counts.sum(axis=(1, 2)))

    @cached_property
    def _marginal_bin_probs(self) -> Array:
        """(C, 1, B): the distribution of all the waits after each class."""
        totals = self.weights.sum(axis=1, keepdims=True) + 1 / len(self.edges)
        return np.asarray(totals / totals.sum(axis=2, keepdims=True))

    @cached_property
    def _prior_strengths(self) -> Array:
        """(C, 1, 1): the pseudo-count that smooths each pair's histogram, by leave-one-out likelihood.

        It is very large for a last class after which the wait is independent of the next symbol.
        """
        counts = self.counts
        totals = counts.sum(axis=1, keepdims=True)
        prior_probs = (np.maximum(totals - 1, 0) + 1 / len(self.edges)) / np.maximum(
            totals.sum(axis=2, keepdims=True), 1
        )
        other_counts = np.maximum(counts - 1, 0)
        other_sizes = np.maximum(counts.sum(axis=2, keepdims=True) - 1, 0)
        log_likelihoods = [
            (counts * np.log((other_counts + strength * prior_probs) / (other_sizes + strength))).sum(
                axis=(1, 2)
            )
            for strength in _PRIOR_STRENGTHS
        ]
        return np.asarray(_PRIOR_STRENGTHS[np.argmax(log_likelihoods, axis=0), None, None])

    @cached_property
    def bin_probabilities(self) -> Array:
        """(C, C, B): the distribution of each pair's waits, shrunk towards that of its last class."""
        smoothed = self.weights + self._prior_strengths * self._marginal_bin_probs
        return np.asarray(smoothed / smoothed.sum(axis=2, keepdims=True))

    @cached_property
    def _survival(self) -> Array:
        """(C, B): the fraction of the waits after each class that reach each bin."""
        tail_counts = _compute_tail_sums(self.weights.sum(axis=1))
        return np.asarray((tail_counts + 1) / (tail_counts[:, :1] + 1))

    @cached_property
    def ratios(self) -> Array:
        """(C * B, C): the likelihood ratio of each next class, given that the wait has reached a bin.

        A pair with few waits, and a bin that few waits reach, are both shrunk towards 1.
        """
        tail_counts = _compute_tail_sums(self.weights)
        survival = self._survival[:, None]
        strengths = self._prior_strengths
        ratios = (tail_counts / survival + strengths) / (tail_counts[:, :, :1] + strengths)
        sample_sizes = _compute_tail_sums(self.counts.sum(axis=1))[:, None]
        shrunk = (sample_sizes * ratios + 1) / (sample_sizes + 1)
        return np.asarray(shrunk.transpose(0, 2, 1).reshape(-1, len(self.counts)), np.float32)

    def find_evidence(self, last_classes: Array, silences: Array, may_end: bool) -> SilenceEvidence:
        """Without `may_end`, the cases are known to be open, so END's probability gets no factor."""
        is_silent = silences > 0
        # A silence longer than every observed wait uses the bin of the longest wait.
        bins = np.minimum(np.searchsorted(self.edges, silences, "right"), self.last_bins[last_classes])
        rows = np.where(is_silent, last_classes * len(self.edges) + bins, NEUTRAL_ROW)
        with np.errstate(divide="ignore", invalid="ignore"):
            doublings = np.log2(np.fmax(silences / self.longest_waits[last_classes], 1))
        # Rounded, so that many cases share a state.
        exponents = np.minimum(np.ceil(TAIL_INDEX * doublings), _MAX_END_FACTOR_EXPONENT)
        end_factors = np.exp2(exponents) / self._survival[last_classes, bins]
        suggests_end = is_silent & self.can_end[last_classes] & may_end
        return SilenceEvidence(
            rows.astype(np.int32), np.where(suggests_end, end_factors, 1).astype(np.float32)
        )

    def serialize(self) -> dict[str, Any]:
        cells = np.flatnonzero(self.counts)
        return {
            "symbols": self.symbols.tolist(),
            "edges": self.edges.tolist(),
            "cell_gaps": np.diff(cells, prepend=0).tolist(),
            "counts": self.counts.ravel()[cells].tolist(),
            "censored_counts": self.censored_counts.tolist(),
            "can_end": self.can_end.tolist(),
            "has_dates": self.has_dates,
            "has_shared_clock": self.has_shared_clock,
        }

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any], vocabulary: Vocabulary) -> Self:
        symbols = np.array(stored["symbols"], np.int64)
        edges = np.array(stored["edges"], float)
        censored_counts = np.array(stored["censored_counts"], np.int64)
        can_end = np.array(stored["can_end"], bool)
        check_shape("waits.symbols", symbols, (None,))
        check_setting(
            "waits.symbols", len(symbols), len(symbols) <= MAX_CLASSES, "have at most {} values", MAX_CLASSES
        )
        check_range("waits.symbols", symbols, 0, len(vocabulary) - 1, allow_empty=True)
        check_shape("waits.edges", edges, (None,))
        check_setting("waits.edges", len(edges), 0 < len(edges) <= MAX_BINS, "have 1 to {} values", MAX_BINS)
        check_setting("waits.edges[0]", edges[0], edges[0] == 0, "be 0")
        check_setting("waits.edges[-1]", edges[-1], np.isfinite(edges[-1]), "be finite")
        check_sorted("waits.edges", edges, strict=True)
        class_count = len(symbols) + 1
        check_shape("waits.censored_counts", censored_counts, (class_count, len(edges)))
        check_shape("waits.can_end", can_end, (class_count,))
        counts = np.zeros((class_count, class_count, len(edges)), np.int64)
        counts.ravel()[np.cumsum(stored["cell_gaps"], dtype=np.int64)] = stored["counts"]
        for name, array in ("waits.counts", counts), ("waits.censored_counts", censored_counts):
            min_count = array.min()
            check_setting(name, min_count, min_count >= 0, "be non-negative")
        return cls(
            symbols,
            edges,
            counts,
            censored_counts,
            can_end,
            bool(stored["has_dates"]),
            bool(stored["has_shared_clock"]),
        )


def assign_classes(symbols: Array, vocabulary: Vocabulary) -> Array:
    """Return the class of each of the vocabulary's input ids: its index in `symbols`, or `len(symbols)`."""
    classes = np.full(vocabulary.input_size, len(symbols))
    classes[symbols] = np.arange(len(symbols))
    return classes


def _compute_tail_sums(counts: Array) -> Array:
    return np.asarray(np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1])
