"""The distance from a sequence's symbol count vector to that of the nearest training sequence."""

from typing import Any, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.validation import check_setting, check_shape
from spicefast_kernels import Array
from spicefast_kernels.surprise import compute_fingerprints, compute_nearest_count_distances

# These bound the model file's size. In a larger alphabet, several symbols share a column.
_MAX_COLUMNS = 256
_MAX_REFERENCES = 2048
_MAX_NONZERO_COUNTS = 1 << 16
_MAX_FINGERPRINTS = 20_000
# Keeps a novel count vector from tying with a known one (distance 0), however long the sequence.
_MIN_DISTANCE = 1e-4


class CountIndex:
    """The fingerprints of the training count vectors, and a subset of the full vectors as references."""

    def __init__(self, known_fingerprints: Array, references: Array) -> None:
        """`references` has shape (count vector length, number of references)."""
        self._known_fingerprints = known_fingerprints
        self._references = references
        self._sqrt_references = np.sqrt(references, dtype=np.float32)
        self._reference_norms = self._sqrt_references.sum(axis=0) + np.float32(1)

    def compute_distances(self, corpus: Corpus, unknown: int) -> Array:
        is_novel = ~is_in_sorted(
            compute_fingerprints(corpus.symbols, corpus.offsets), self._known_fingerprints
        )
        return self.find_nearest(corpus, unknown, is_novel, np.full(len(corpus), -1))

    def find_nearest(
        self, corpus: Corpus, unknown_id: int, is_novel: Array, excluded_references: Array
    ) -> Array:
        """Return 0 where `is_novel` is false. Sequence `i` is not compared with `excluded_references[i]`."""
        distances = compute_nearest_count_distances(
            corpus.symbols,
            corpus.offsets,
            unknown_id,
            self._sqrt_references,
            self._reference_norms,
            is_novel,
            excluded_references,
        )
        return np.maximum(distances, is_novel * _MIN_DISTANCE)

    def serialize(self) -> dict[str, Any]:
        nonzero_indices = np.flatnonzero(self._references)
        return {
            "known": self._known_fingerprints.tolist(),
            "shape": list(self._references.shape),
            "gaps": np.diff(nonzero_indices, prepend=0).tolist(),
            "counts": self._references.ravel()[nonzero_indices].tolist(),
        }

    @classmethod
    def deserialize(cls, stored: dict[str, Any]) -> Self:
        (column_count, reference_count) = stored["shape"]
        known_fingerprints, gaps, counts = (
            np.array(stored[key], np.int64) for key in ("known", "gaps", "counts")
        )
        is_valid_shape = 0 < column_count <= _MAX_COLUMNS and 0 < reference_count <= _MAX_REFERENCES
        check_setting(
            "surprise.counts.shape",
            stored["shape"],
            is_valid_shape,
            "be positive and at most {}",
            [_MAX_COLUMNS, _MAX_REFERENCES],
        )
        check_shape("surprise.counts.known", known_fingerprints, (None,))
        min_count = counts.min(initial=0)
        check_setting("surprise.counts.counts", min_count, min_count >= 0, "be non-negative")
        references = np.zeros((column_count, reference_count), np.int64)
        references.ravel()[np.cumsum(gaps)] = counts
        return cls(known_fingerprints, references)


class TrainingCounts:
    """Builds the `CountIndex`, and computes leave-one-out distances for training sequences."""

    def __init__(self, corpus: Corpus, alphabet_size: int) -> None:
        self._fingerprints, first_indices, self._frequencies = np.unique(
            compute_fingerprints(corpus.symbols, corpus.offsets), return_index=True, return_counts=True
        )
        # Most frequent count vectors first. Ties stay in hash order, which is effectively random.
        order = np.argsort(-self._frequencies, kind="stable")
        column_count = max(min(alphabet_size, _MAX_COLUMNS), 1)
        # If most sequences have a unique count vector, omit those: a new sequence would seldom match one.
        self._min_frequency = 1 + int(np.count_nonzero(self._frequencies == 1) * 2 > len(corpus))
        if len(order) > _MAX_FINGERPRINTS:
            self._min_frequency = max(
                self._min_frequency, int(self._frequencies[order[_MAX_FINGERPRINTS]]) + 1
            )
        references = []
        nonzero_count = 0
        for index in first_indices[order[:_MAX_REFERENCES]]:
            references.append(
                np.bincount(corpus.slice(index, index + 1).symbols % column_count, None, column_count)
            )
            if (nonzero_count := nonzero_count + int(np.count_nonzero(references[-1]))) > _MAX_NONZERO_COUNTS:
                break
        self._reference_indices = np.full(len(order), -1)
        self._reference_indices[order[: len(references)]] = range(len(references))
        self.index = CountIndex(
            self._fingerprints[self._frequencies >= self._min_frequency], np.column_stack(references)
        )

    def compute_distances(self, corpus: Corpus, unknown: int) -> Array:
        queries = compute_fingerprints(corpus.symbols, corpus.offsets)
        indices = np.minimum(np.searchsorted(self._fingerprints, queries), len(self._fingerprints) - 1)
        # The held-out suffix of a long sequence is not itself in the index.
        other_counts = np.where(self._fingerprints[indices] == queries, self._frequencies[indices] - 1, -1)
        excluded_references = np.where(other_counts == 0, self._reference_indices[indices], -1)
        return self.index.find_nearest(
            corpus, unknown, other_counts < self._min_frequency, excluded_references
        )


def is_in_sorted(values: Array, sorted_values: Array) -> Array:
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return np.asarray(sorted_values.take(np.searchsorted(sorted_values, values), mode="clip") == values)
