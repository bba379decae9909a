"""A model's latency: the nanoseconds to rank one prefix on one core, including file input and output.

Latency is estimated from the model's size, not measured, so that a run is reproducible. The constants, here
and in each family, are fitted to AVX2, and only need to be accurate to within about 50%.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from spicefast.data.corpus import Corpus

MULTIPLY_ADDS_PER_NANOSECOND = 95
"""With int8 weights."""
# A longer sequence is usually traversed once, and not ranked from its start at each prefix length.
_MAX_PREFIX_LENGTH = 64
_SAMPLE_SIZE = 2000


class LatencyEstimator(NamedTuple):
    """The typical workload, and the parts of the estimate that all families share."""

    prefix_length: float
    output_size: int
    sample_prefixes: Corpus

    @classmethod
    def from_corpus(cls, corpus: Corpus, output_size: int) -> Self:
        prefix_length = min(len(corpus.symbols) / len(corpus) / 2, _MAX_PREFIX_LENGTH)
        sample_lengths = np.minimum(corpus.lengths[:_SAMPLE_SIZE] // 2, _MAX_PREFIX_LENGTH)
        sample_prefixes = corpus.gather_ranges(corpus.offsets[: len(sample_lengths)], sample_lengths)
        return cls(prefix_length, output_size, sample_prefixes)

    def estimate_total(self, member_latencies: Sequence[float]) -> float:
        """Return the members' latencies plus I/O and, for several, the gate's passes over their outputs."""
        member_count = len(member_latencies)
        gate_latency = 250 + member_count * (60 + self.output_size) if member_count > 1 else 0
        return 100 + 3 * self.prefix_length + sum(member_latencies) + gate_latency

    def estimate_output_layer(self, units: int) -> float:
        return self.output_size * (units / MULTIPLY_ADDS_PER_NANOSECOND + 1.5)
