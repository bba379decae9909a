"""The selection rules that all families share. A family's own constants are in its module."""

from typing import NamedTuple

from spicefast.data.corpus import Corpus


class LatencyPenalty(NamedTuple):
    gain_per_doubling: float
    """Minimum relative gain in validation NDCG@5 required per doubling of inference latency."""
    free_latency: float
    """Latency up to this many nanoseconds per prefix is not penalised."""


AUTO_PENALTY = LatencyPenalty(0.004, 1500)
COMPACT_PENALTY = LatencyPenalty(0.016, 0)
MIN_LOSS_GAIN = 0.0005
"""A larger size or a further replica is trained only while the last one gained this many nats."""
SELECTION_STEP_SECONDS = 2
"""The time to allow for one step of member selection."""
_SMALL_DATASET_POSITIONS = 30_000


def is_small_dataset(corpus: Corpus) -> bool:
    """Whether validation is too noisy to choose by, so that models are averaged instead."""
    return corpus.positions < _SMALL_DATASET_POSITIONS
