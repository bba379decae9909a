"""NDCG@5, which is the metric of the SPiCe competition, and AUC."""

from collections.abc import Mapping, Sequence

import numpy as np

from spicefast_kernels import Array

NDCG_DISCOUNTS = 1 / np.log2(np.arange(2, 7))
_DISCOUNTS: list[float] = NDCG_DISCOUNTS.tolist()


def compute_ndcg(ranking: Sequence[int], ideal_dcg: float, target_probs: Mapping[int, float]) -> float:
    """Score `ranking` against the true distribution. A repeated symbol occupies a rank but adds no gain."""
    gains: dict[int, float] = {}
    for symbol, discount in zip(ranking, _DISCOUNTS, strict=False):
        gains.setdefault(symbol, discount * target_probs.get(symbol, 0.0))
    return sum(gains.values()) / ideal_dcg


def compute_observed_ndcg(ids: Array, targets: Array) -> float:
    """Return the mean NDCG@5 of the rankings `ids`, which have no duplicates, against the `targets` ids."""
    hits = ids[:, :5] == targets[:, None]
    return float(hits.mean(axis=0) @ NDCG_DISCOUNTS[: hits.shape[1]])


def compute_expected_ndcg(ids: Array, true_probs: Array) -> float:
    """Return the expected mean NDCG@5 of the rankings `ids`, for targets sampled from `true_probs`."""
    gains = np.take_along_axis(true_probs, ids[:, :5], axis=1)
    return float(gains.mean(axis=0, dtype=np.float64) @ NDCG_DISCOUNTS[: gains.shape[1]])


def compute_auc(negative_scores: Array, positive_scores: Array) -> float:
    """Return the probability that a positive example outscores a negative one. A tie counts as 0.5."""
    sorted_scores = np.sort(negative_scores)
    doubled_mean_rank = sum(
        np.searchsorted(sorted_scores, positive_scores, side).mean() for side in ("left", "right")
    )
    return float(doubled_mean_rank / 2 / len(sorted_scores))


def compute_wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Return the 95% confidence interval of a `rate` that was observed in `count` trials."""
    prior_weight = 1.96**2 / count
    center = rate + prior_weight / 2
    margin = (prior_weight * (rate * (1 - rate) + prior_weight / 4)) ** 0.5
    return (center - margin) / (1 + prior_weight), (center + margin) / (1 + prior_weight)
