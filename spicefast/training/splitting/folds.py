"""Splitters that hold out whole sequences: k-fold, by start time, and by position in the corpus."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol, Self

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast_kernels import Array


class Fold(NamedTuple):
    train: Corpus
    is_test: Array
    """Whether each sequence of the whole corpus is held out."""


class Splitter(Protocol):
    def split(self, corpus: Corpus) -> Iterator[Fold]:
        """Yield each fold. Its training data is built only when it is requested."""


class KFoldSplitter(NamedTuple):
    """Assigns the sequences at random to `fold_count` folds of equal size."""

    fold_count: int
    seed: int

    def split(self, corpus: Corpus) -> Iterator[Fold]:
        fold_indices = np.random.default_rng(self.seed).permutation(len(corpus)) % self.fold_count
        for fold_index in range(self.fold_count):
            is_test = fold_indices == fold_index
            yield Fold(corpus.select(~is_test), is_test)


class TimeSplitter(NamedTuple):
    """Trains on the events before `start_time`, and tests on the cases that start at or after it."""

    start_time: float

    @classmethod
    def from_fraction(cls, corpus: Corpus, train_fraction: float) -> Self:
        """Split after about `train_fraction` of the cases have started, and after the first start time."""
        start_times = cases.get_start_times(corpus)
        quantile = np.nanquantile(start_times, train_fraction, method="higher")
        return cls(float(max(quantile, np.unique(start_times)[1])))

    def split(self, corpus: Corpus) -> Iterator[Fold]:
        is_test = cases.get_start_times(corpus) >= self.start_time
        yield Fold(cases.truncate_at_time(corpus, self.start_time), is_test)


class OrderedSplitter(NamedTuple):
    """Trains on the first `train_fraction` of the sequences, and tests on the others."""

    train_fraction: float

    def split(self, corpus: Corpus) -> Iterator[Fold]:
        is_test = np.arange(len(corpus)) >= int(len(corpus) * self.train_fraction)
        yield Fold(corpus.select(~is_test), is_test)


def split_positions_in_two(prefix_lengths: Array) -> tuple[Array, Array]:
    """Return the position indices of two folds. Sequences alternate between them; a single one is halved."""
    is_first_fold = np.cumsum(prefix_lengths == 0) % 2 == 0
    if is_first_fold.all() or not is_first_fold.any():
        is_first_fold = np.arange(len(is_first_fold)) < len(is_first_fold) // 2
    return np.flatnonzero(is_first_fold), np.flatnonzero(~is_first_fold)
