"""Tell whether some sequences are a model's training data, from a sample of the hashes of that data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.validation import check_not_empty, check_shape
from spicefast_kernels import Array
from spicefast_kernels.surprise import compute_fingerprints

_SAMPLE_SIZE = 256
_HASH_LIMIT = 1 << 53
_POSITION_STRIDE = 0x3779B97F
# Data is classified as training data if it has under this fraction of the expected number of novel sequences.
_MAX_NOVEL_FRACTION = 0.25
_MIN_EXPECTED_NOVEL = 10


def _hash_sequences(corpus: Corpus) -> Array:
    """Model files hold these numbers, so the hash must never change."""
    hashes = [np.empty(0, np.int64)]
    for part in corpus.split_by_size(1 << 20):
        positions = np.arange(len(part.symbols)) - part.offsets[:-1].repeat(part.lengths)
        keys = (part.symbols + positions * _POSITION_STRIDE).astype(np.int32)
        hashes.append(compute_fingerprints(part.with_symbols(keys, part.bound).symbols, part.offsets))
    return np.concatenate(hashes)


class TrainingSample(NamedTuple):
    hashes: list[int]
    """The smallest hashes of the training sequences, in ascending order."""
    novel_share: float
    """The Good-Turing estimate of the fraction of new sequences that differ from all training sequences."""
    sequence_count: int
    checksum: int

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> Self:
        all_hashes = _hash_sequences(corpus)
        hashes, counts = (x[:_SAMPLE_SIZE] for x in np.unique(all_hashes, return_counts=True))
        novel_fraction = np.count_nonzero(counts == 1) / counts.sum()
        return cls(hashes.tolist(), float(novel_fraction), len(corpus), int(all_hashes.sum()) % _HASH_LIMIT)

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        hashes = np.array(stored["hashes"], np.int64)
        check_shape("training_sample.hashes", hashes, (None,))
        check_not_empty("training_sample.hashes", hashes)
        return cls(
            hashes.tolist(),
            float(stored["novel_share"]),
            int(stored["sequence_count"]),
            int(stored["checksum"]),
        )


@dataclass
class OverlapCheck:
    """Compares a stream of corpora with a `TrainingSample`."""

    sample: TrainingSample
    sequence_count: int = 0
    checksum: int = 0
    sampled_count: int = 0
    novel_count: int = 0

    def add_corpus(self, corpus: Corpus) -> None:
        hashes = _hash_sequences(corpus)
        training_hashes = self.sample.hashes
        sampled = hashes[hashes <= training_hashes[-1]] if len(training_hashes) == _SAMPLE_SIZE else hashes
        self.sequence_count += len(hashes)
        self.checksum = (self.checksum + int(hashes.sum())) % _HASH_LIMIT
        self.sampled_count += len(sampled)
        self.novel_count += int(np.count_nonzero(~np.isin(sampled, training_hashes)))

    @property
    def is_training_data(self) -> bool:
        if (self.sequence_count, self.checksum) == (self.sample.sequence_count, self.sample.checksum):
            return True
        expected_count = self.sample.novel_share * self.sampled_count
        return bool(
            expected_count >= _MIN_EXPECTED_NOVEL and self.novel_count < _MAX_NOVEL_FRACTION * expected_count
        )
