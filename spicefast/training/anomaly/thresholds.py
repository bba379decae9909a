"""Set the anomaly detector's thresholds from the statistics of held-out normal sequences."""

import logging

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.tasks.anomaly.counts import TrainingCounts
from spicefast.tasks.anomaly.detector import Detector, Scaler, Threshold
from spicefast.tasks.anomaly.tail import EmpiricalSurvivalFunction
from spicefast.tasks.anomaly.verdicts import CONFIDENCE, FALSE_POSITIVE_RATES, compute_min_rate
from spicefast.training.anomaly.held_out import measure_held_out
from spicefast.training.context import FitResult
from spicefast_kernels import Array

_log = logging.getLogger(__name__)

# The default threshold is the mean of this top fraction of the held-out deviations. That flags about 0.5% of
# sequences if the tail is exponential, and fewer if it is heavier.
_TAIL_FRACTION = 1 / 80
# By default, a sequence with an unseen symbol is flagged, unless the normal sequences that contain one exceed
# both this fraction and this count.
_MAX_UNSEEN_FRACTION = 0.05
_MAX_UNSEEN_COUNT = 3
# The fraction of a requested false positive rate that the held-out sequences may reach. The remainder is a
# margin for drift and variance.
_USABLE_FRACTION = 0.65
# The maximum part of `_USABLE_FRACTION` that is allocated to sequences with unseen symbols.
_USABLE_FRACTION_FOR_UNSEEN = 2 / 3
# With too few sequences for a rate, its threshold is raised by at most this factor in p-value.
_MAX_SHORTFALL = 5
# Upper bounds on the change in each statistic that another device or precision causes.
_TOLERANCES = np.array([[0.05], [0.01], [0]])
_SCORE_TOLERANCE = 1e-4


def fit_detector(fit_result: FitResult) -> Detector:
    corpus = fit_result.context.corpus
    counts = TrainingCounts(corpus, len(fit_result.context.vocabulary))
    mean_positions = corpus.positions / len(corpus)
    statistics, has_unseen, sequence_count = measure_held_out(fit_result, counts, mean_positions)
    unseen_count = count_sequences_with_unique_symbols(corpus)
    unseen_fraction = unseen_count / len(corpus)
    flags_unseen = unseen_fraction <= _MAX_UNSEEN_FRACTION or unseen_count <= _MAX_UNSEEN_COUNT

    # Sequences that an unseen symbol flags anyway do not set the threshold for the others.
    without_unseen = ~has_unseen | has_unseen.all()
    is_reference = without_unseen | (not flags_unseen)
    scaler = Scaler.fit(statistics[:, is_reference])
    tail = EmpiricalSurvivalFunction.fit(scaler.compute_terms(statistics[:, is_reference]).sum(axis=0))
    deviations = scaler.compute_terms(statistics + _TOLERANCES).sum(axis=0)
    scores = tail.compute_rarities(deviations)

    top_deviations = np.sort(deviations[is_reference])[-max(round(_TAIL_FRACTION * is_reference.sum()), 1) :]
    default_score = tail.compute_rarities(top_deviations.mean(keepdims=True)).item() + _SCORE_TOLERANCE
    # By exchangeability, a new sequence has a uniform rank among the held-out ones, hence the + 1 terms.
    tail_rate = (np.count_nonzero(scores[is_reference] >= default_score) + 1) / (is_reference.sum() + 1)
    expected_rate = float(1 - (1 - tail_rate) * (1 - unseen_fraction * flags_unseen))
    _log.info(
        "By default, `surprise` is expected to flag %s of normal sequences.", _format_rate(expected_rate)
    )
    return Detector(
        scaler,
        tail,
        counts.index,
        mean_positions,
        fit_result.member_index,
        sequence_count,
        Threshold(default_score, flags_unseen),
        expected_rate,
        [
            _find_strict_threshold(x, scores, without_unseen, sequence_count, unseen_fraction)
            for x in FALSE_POSITIVE_RATES
        ],
    )


def count_sequences_with_unique_symbols(corpus: Corpus) -> int:
    """Count the sequences that would have an unseen symbol if each were left out of training in turn."""
    sequence_indices = np.arange(len(corpus), dtype=np.int32).repeat(corpus.lengths)
    first_sequences = np.full(corpus.bound, len(corpus), np.int32)
    last_sequences = np.full(corpus.bound, -1, np.int32)
    np.minimum.at(first_sequences, corpus.symbols, sequence_indices)
    np.maximum.at(last_sequences, corpus.symbols, sequence_indices)
    return len(np.unique(first_sequences[first_sequences == last_sequences]))


def _find_strict_threshold(
    rate: float, scores: Array, without_unseen: Array, sequence_count: int, unseen_fraction: float
) -> Threshold:
    """Return a threshold whose false positive rate is at most `rate` with probability `CONFIDENCE`."""
    from scipy.special import bdtr

    candidates = np.arange(int(_USABLE_FRACTION * rate * sequence_count))
    allowed_count = np.count_nonzero(bdtr(candidates, sequence_count, rate) <= 1 - CONFIDENCE)
    flags_unseen = bool(unseen_fraction <= _USABLE_FRACTION_FOR_UNSEEN * _USABLE_FRACTION * rate)
    if flags_unseen:
        allowed_count -= round(unseen_fraction * sequence_count)
        scores = scores[without_unseen]
    rank = int(np.clip(allowed_count, 1, len(scores)))
    shortfall = np.clip(compute_min_rate(sequence_count) / rate, 1, _MAX_SHORTFALL)
    score = np.partition(scores, -rank)[-rank] + np.log(shortfall) + _SCORE_TOLERANCE
    return Threshold(float(score), flags_unseen)


def _format_rate(rate: float) -> str:
    return f"{100 * rate:.2g}%" if rate < 0.1 else f"{rate:.0%}"
