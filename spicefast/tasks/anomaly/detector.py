"""The anomaly score and its thresholds.

A sequence's deviation is the sum of three z-scores among held-out normal sequences, and its score is the
rarity (-ln p-value) of that deviation. So a statistic with low variance in normal data has a high weight.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.tasks.anomaly import verdicts
from spicefast.tasks.anomaly.counts import CountIndex
from spicefast.tasks.anomaly.statistics import UNSEEN_SURPRISAL, SequenceStatistics
from spicefast.tasks.anomaly.tail import EmpiricalSurvivalFunction
from spicefast.tasks.anomaly.verdicts import FALSE_POSITIVE_RATES, AnomalyScores, Reason
from spicefast.validation import check_elements, check_magnitude, check_setting, check_shape
from spicefast_kernels import Array

_REASONS = np.array([Reason.UNLIKELY_STEP, Reason.UNLIKELY_OVERALL, Reason.UNUSUAL_COUNTS])
"""One for each row of the statistics."""
_STEP, _OVERALL, _COUNTS = range(3)
# Every long sequence has some unlikely step, so only the excess of the step z-score over this value counts.
_STEP_Z_THRESHOLD = 3
_MIN_SCALES = np.array([0.5, 0.02, 0.001])


def compute_statistics(observed: SequenceStatistics, count_distances: Array, mean_positions: float) -> Array:
    """Return three rows: the maximum surprisal, the mean surprisal and the count distance.

    An open case's length is at least `mean_positions`. Its symbol counts are incomplete, so they are ignored.
    """
    positions = np.maximum(observed.positions, observed.is_open * mean_positions)
    # Correct for length: a sequence twice as long is twice as likely to contain a given rare step.
    max_surprisal = observed.max_surprisal - np.log(positions)
    mean_surprisal = (observed.total_surprisal + UNSEEN_SURPRISAL * observed.unseen_counts) / positions
    return np.array([max_surprisal, mean_surprisal, count_distances * ~observed.is_open])


class Scaler(NamedTuple):
    """Each statistic's mean and standard deviation among normal sequences."""

    means: Array
    scales: Array

    @classmethod
    def fit(cls, statistics: Array) -> Self:
        return cls(statistics.mean(axis=1), np.maximum(statistics.std(axis=1), _MIN_SCALES))

    def compute_terms(self, statistics: Array) -> Array:
        """Return each statistic's contribution to the deviation."""
        terms = (statistics - self.means[:, None]) / self.scales[:, None]
        terms[_STEP] = np.maximum(terms[_STEP] - _STEP_Z_THRESHOLD, 0)
        return np.asarray(terms)


class Threshold(NamedTuple):
    score: float
    flags_unseen: bool
    """Whether an unseen symbol alone makes a sequence anomalous."""


@dataclass(frozen=True)
class Detector:
    scaler: Scaler
    tail: EmpiricalSurvivalFunction
    counts: CountIndex
    mean_positions: float
    """The mean length of the training sequences, END included."""
    member: int | None
    """The index of the mixture member that the statistics come from, or None for the whole model."""
    sequence_count: int
    """The number of held-out sequences on which the thresholds were calibrated."""
    default_threshold: Threshold
    expected_rate: float
    """The estimated false positive rate of `default_threshold`."""
    strict_thresholds: list[Threshold]
    """One threshold for each of `FALSE_POSITIVE_RATES`."""

    def get_threshold(self, rate: float | None) -> Threshold:
        return (
            self.default_threshold if rate is None else self.strict_thresholds[verdicts.get_rate_index(rate)]
        )

    def compute_verdicts(
        self, observed: SequenceStatistics, corpus: Corpus, unknown_id: int, rate: float | None
    ) -> AnomalyScores:
        threshold = self.get_threshold(rate)
        statistics = compute_statistics(
            observed, self.counts.compute_distances(corpus, unknown_id), self.mean_positions
        )
        terms = self.scaler.compute_terms(statistics)
        score = self.tail.compute_rarities(terms.sum(axis=0))
        has_unseen = observed.unseen_counts > 0
        if threshold.flags_unseen:
            score += has_unseen * max(threshold.score, self.default_threshold.score)
        anomalous = score >= threshold.score
        new_counts = anomalous & (self.tail.compute_rarities(terms[_COUNTS]) >= threshold.score)
        reason = np.where(has_unseen, Reason.UNSEEN_SYMBOL, _REASONS[terms.argmax(axis=0)])
        return AnomalyScores(score, anomalous, new_counts, reason)

    def warn_of_limits(self, rate: float | None) -> None:
        if rate is not None:
            verdicts.warn_if_too_few(self.sequence_count, rate)
        if not self.get_threshold(rate).flags_unseen:
            verdicts.warn_of_common_unseen_symbols()

    def serialize(self) -> dict[str, Any]:
        return {
            "scaler": [self.scaler.means.tolist(), self.scaler.scales.tolist()],
            "tail": self.tail.serialize(),
            "counts": self.counts.serialize(),
            "mean_positions": self.mean_positions,
            "member": self.member,
            "sequences": self.sequence_count,
            "default_threshold": list(self.default_threshold),
            "expected_rate": self.expected_rate,
            "thresholds": [threshold.score for threshold in self.strict_thresholds],
            "flags_unseen": [threshold.flags_unseen for threshold in self.strict_thresholds],
        }

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        scaler = np.array(stored["scaler"], float)
        default_score, default_flags_unseen = stored["default_threshold"]
        check_shape("surprise.scaler", scaler, (2, len(_REASONS)))
        check_magnitude("surprise.scaler", scaler, 1e12)
        check_elements(
            "surprise.scaler[1]",
            scaler[1],
            scaler[1] >= _MIN_SCALES,
            "be at least {}",
            np.asarray(_MIN_SCALES).tolist(),
        )
        numbers = np.array([stored["mean_positions"], stored["expected_rate"], default_score], float)
        for key, number in zip(
            ("mean_positions", "expected_rate", "default_threshold"), numbers, strict=True
        ):
            check_setting(
                f"surprise.{key}", number, np.all((number >= 0) & (number < 1e12)), "be in [0, 1e12)"
            )
        flag_count = len(stored["flags_unseen"])
        rate_count = len(FALSE_POSITIVE_RATES)
        check_setting(
            "surprise.flags_unseen", flag_count, flag_count == rate_count, "have {} values", rate_count
        )
        mean_positions, expected_rate, default_score = numbers.tolist()
        sequence_count, scores = verdicts.deserialize_thresholds(stored)
        return cls(
            Scaler(*scaler),
            EmpiricalSurvivalFunction.deserialize(stored["tail"]),
            CountIndex.deserialize(stored["counts"]),
            mean_positions,
            stored["member"],
            sequence_count,
            Threshold(default_score, bool(default_flags_unseen)),
            expected_rate,
            list(map(Threshold, scores.tolist(), map(bool, stored["flags_unseen"]))),
        )
