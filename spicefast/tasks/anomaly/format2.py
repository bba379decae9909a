"""The detector of model format 2, retained so that such models flag the same sequences.

Each of five statistics is converted to a rarity (-ln p-value) among held-out normal sequences. Fisher's
method sums those, and the score is the rarity of the sum.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.tasks.anomaly import verdicts
from spicefast.tasks.anomaly.counts import CountIndex
from spicefast.tasks.anomaly.statistics import SequenceStatistics
from spicefast.tasks.anomaly.tail import EmpiricalSurvivalFunction
from spicefast.tasks.anomaly.verdicts import LEGACY_DEFAULT_RATE, AnomalyScores, Reason
from spicefast.validation import check_setting
from spicefast_kernels import Array

# Each statistic's weight in the sum, and the rarity above which it counts, in the order of `Reason`.
_WEIGHTS = np.array([[1], [0.25], [1], [0.6], [0]])
_RARITY_THRESHOLDS = np.array([[3], [0], [0], [0], [0]])
_UNSEEN_SURPRISAL = 20.0


@dataclass(frozen=True)
class Format2Detector:
    tails: list[EmpiricalSurvivalFunction]
    """The survival function of each statistic, followed by that of their sum."""
    counts: CountIndex
    sequence_count: int
    thresholds: Array
    member: int | None
    excluded_share: float
    """The fraction of normal sequences that were excluded from threshold calibration, and are flagged."""

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        tails = [EmpiricalSurvivalFunction.deserialize(tail) for tail in stored["tails"]]
        excluded_fraction = float(stored["given_up"])
        tail_count = len(Reason) + 1
        check_setting("surprise.tails", len(tails), len(tails) == tail_count, "have {} tables", tail_count)
        check_setting("surprise.given_up", excluded_fraction, 0 <= excluded_fraction < 1, "be in [0, 1)")
        counts = CountIndex.deserialize(stored["counts"])
        return cls(
            tails, counts, *verdicts.deserialize_thresholds(stored), stored["member"], excluded_fraction
        )

    def compute_verdicts(
        self, observed: SequenceStatistics, corpus: Corpus, unknown_id: int, rate: float | None
    ) -> AnomalyScores:
        rate = rate or LEGACY_DEFAULT_RATE
        has_unseen = observed.unseen_counts > 0
        statistics = [
            observed.max_surprisal - np.log(observed.positions),
            observed.new_ngrams / observed.positions,
            (observed.total_surprisal + _UNSEEN_SURPRISAL * observed.unseen_counts) / observed.positions,
            self.counts.compute_distances(corpus, unknown_id),
            has_unseen.astype(float),
        ]
        rarities = np.array(list(map(EmpiricalSurvivalFunction.compute_rarities, self.tails, statistics)))
        fisher_sum = (np.maximum(rarities - _RARITY_THRESHOLDS, 0) * _WEIGHTS).sum(axis=0)
        score = np.maximum(self.tails[-1].compute_rarities(fisher_sum), rarities[Reason.UNSEEN_SYMBOL])
        anomalous = score > self.thresholds[verdicts.get_rate_index(rate)]
        new_counts = anomalous & (rarities[Reason.UNUSUAL_COUNTS] > -math.log(rate))
        reason = np.where(has_unseen, Reason.UNSEEN_SYMBOL, rarities.argmax(axis=0))
        return AnomalyScores(score, anomalous, new_counts, reason)

    def warn_of_limits(self, rate: float | None) -> None:
        rate = rate or LEGACY_DEFAULT_RATE
        verdicts.warn_if_too_few(self.sequence_count, rate, self.excluded_share)
        (unseen_rarity,) = self.tails[Reason.UNSEEN_SYMBOL].compute_rarities(np.ones(1))
        if unseen_rarity <= self.thresholds[verdicts.get_rate_index(rate)]:
            verdicts.warn_of_common_unseen_symbols()
