"""The detector of model format 1. It flags a high maximum surprisal, or an unseen symbol count vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.tasks.anomaly import verdicts
from spicefast.tasks.anomaly.counts import is_in_sorted
from spicefast.tasks.anomaly.statistics import UNSEEN_SURPRISAL, SequenceStatistics
from spicefast.tasks.anomaly.verdicts import LEGACY_DEFAULT_RATE, AnomalyScores, Reason
from spicefast.validation import check_setting, check_shape
from spicefast_kernels import Array
from spicefast_kernels.surprise import compute_fingerprints


@dataclass(frozen=True)
class Format1Detector:
    sequence_count: int
    thresholds: Array
    known_fingerprints: Array
    min_counts_rate: float
    """The lowest false positive rate at which an unseen count vector is flagged."""
    member = None

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        known_fingerprints = np.array(stored["counts"], np.int64)
        min_rate = float(stored["counts_from"])
        check_shape("surprise.counts", known_fingerprints, (None,))
        check_setting("surprise.counts_from", min_rate, min_rate > 0, "be positive")
        if not len(known_fingerprints):
            check_setting(
                "surprise.counts_from", min_rate, min_rate >= 1, "be at least 1 if `counts` is empty"
            )
        return cls(*verdicts.deserialize_thresholds(stored), known_fingerprints, min_rate)

    def compute_verdicts(
        self, observed: SequenceStatistics, corpus: Corpus, unknown_id: int, rate: float | None
    ) -> AnomalyScores:
        rate_index = verdicts.get_rate_index(rate or LEGACY_DEFAULT_RATE)
        score = observed.max_surprisal + UNSEEN_SURPRISAL * observed.unseen_counts
        is_unlikely = score > self.thresholds[rate_index]
        new_counts = np.zeros(len(corpus), bool)
        if verdicts.FALSE_POSITIVE_RATES[rate_index] >= self.min_counts_rate:
            new_counts = ~is_in_sorted(
                compute_fingerprints(corpus.symbols, corpus.offsets), self.known_fingerprints
            )
        reason = np.select(
            [observed.unseen_counts > 0, is_unlikely],
            [Reason.UNSEEN_SYMBOL, Reason.UNLIKELY_STEP],
            Reason.UNUSUAL_COUNTS,
        )
        return AnomalyScores(score, is_unlikely | new_counts, new_counts, reason)

    def warn_of_limits(self, rate: float | None) -> None:
        rate = rate or LEGACY_DEFAULT_RATE
        verdicts.warn_if_too_few(self.sequence_count, rate)
        if self.thresholds[verdicts.get_rate_index(rate)] > UNSEEN_SURPRISAL:
            verdicts.warn_of_common_unseen_symbols()
