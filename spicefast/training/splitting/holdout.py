"""The train/validation split that all the models of a run share."""

from functools import cached_property

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import iter_prefix_batches, zero_prefix_lengths
from spicefast_kernels import Array

_HOLDOUT_FRACTION = 0.1
MAX_POSITIONS = 50_000
# The minimum corpus size for holding out whole sequences, and the minimum holdout taken from long ones.
_MIN_SEQUENCES = 10
_MIN_POSITIONS = 100
# The last 1/4 of the newest data stays in training, so that no model misses a recent change.
_NEWEST_TRAIN_DIVISOR = 4
# The number of a long sequence's first symbols that are prepended to its held-out range.
_HEAD_LENGTH = 64


class HoldoutSplit:
    """Holds out a tenth of the positions, up to 50,000, evenly from short sequences and from long ones.

    Short sequences are held out whole. From one longer than the holdout size, a range near its end is taken.
    If the corpus is too small, `train` and `valid` are the corpus itself. The split is computed lazily.
    """

    def __init__(self, corpus: Corpus, seed: int, holds_out_newest: bool = False) -> None:
        """With `holds_out_newest`, half of the held-out sequences come from the end, to measure drift."""
        self.corpus = corpus
        self._seed = seed
        self._holds_out_newest = holds_out_newest
        self.max_valid_positions = MAX_POSITIONS

    def limit_validation(self, positions: int) -> "HoldoutSplit":
        """Return the same split with the validation data limited to about `positions` positions."""
        if positions >= self.max_valid_positions:
            return self
        return self._copy_with(self.train, positions)

    def subsample_train(self, positions: int) -> "HoldoutSplit":
        """Return the same split with the training data sampled down to about `positions` positions."""
        return self._copy_with(_sample_corpus(self.train, positions, self._seed), self.max_valid_positions)

    def _copy_with(self, train: Corpus, max_positions: int) -> "HoldoutSplit":
        other = HoldoutSplit(self.corpus, self._seed, self._holds_out_newest)
        other._train_sizes = self._train_sizes
        other.train = train
        other.max_valid_positions = max_positions
        return other

    @cached_property
    def _train_sizes(self) -> Array:
        """How many positions of each sequence are trained on."""
        sizes = self.corpus.lengths + 1
        total = self.corpus.positions
        holdout_size = min(int(total * _HOLDOUT_FRACTION), MAX_POSITIONS)
        train_sizes = sizes.copy()
        is_long = sizes > holdout_size
        if holdout_size >= _MIN_POSITIONS:
            train_sizes[is_long] -= sizes[is_long] * holdout_size // total
        short_rows = np.flatnonzero(~is_long)
        if len(short_rows) and len(sizes) >= _MIN_SEQUENCES:
            quota = int(sizes[short_rows].sum()) * holdout_size // total
            if self._holds_out_newest:
                # Hold out a contiguous block: adjacent sequences are similar, and would hide the drift.
                sizes_from_end = np.cumsum(sizes[short_rows[::-1]])
                newest_train_size = quota // 2 // (_NEWEST_TRAIN_DIVISOR - 1)
                recent = short_rows[::-1][
                    (sizes_from_end > newest_train_size) & (sizes_from_end <= newest_train_size + quota // 2)
                ]
                train_sizes[recent] = 0
                quota -= int(sizes[recent].sum())
                short_rows = short_rows[short_rows < recent.min(initial=len(sizes))]
            order = np.random.default_rng(self._seed).permutation(short_rows)
            count = np.searchsorted(np.cumsum(sizes[order]), quota, side="right")
            train_sizes[order[: max(int(count), len(short_rows) >= _MIN_SEQUENCES)]] = 0
        return train_sizes

    @cached_property
    def has_holdout(self) -> bool:
        return bool(self._train_sizes.sum() < self.corpus.positions)

    @cached_property
    def train(self) -> Corpus:
        if not self.has_holdout:
            return self.corpus
        rows = np.flatnonzero(self._train_sizes)
        start, stop = self._find_holdout_ranges(rows)
        return self._splice_sequences(rows, start, stop, self.corpus.lengths[rows])

    @cached_property
    def valid(self) -> Corpus:
        return (
            _sample_corpus(self._build_holdout(0), self.max_valid_positions, self._seed)
            if self.has_holdout
            else self.corpus
        )

    def sample_train(self, positions: int = MAX_POSITIONS) -> Corpus:
        return _sample_corpus(self.train, min(positions, self.max_valid_positions), self._seed)

    def sample_corpus(self, positions: int) -> Corpus:
        return _sample_corpus(self.corpus, positions, self._seed)

    @cached_property
    def refit_data(self) -> Corpus:
        """The held-out data, for refitting a validated model. If time is short, only the newest part."""
        held_out = self._build_holdout(_HEAD_LENGTH)
        if self.max_valid_positions == MAX_POSITIONS:
            return held_out
        first_offset = max(len(held_out.symbols) - self.max_valid_positions, 0)
        rows = np.flatnonzero(held_out.offsets[1:] >= first_offset)[-self.max_valid_positions :]
        starts = np.maximum(held_out.offsets[rows], first_offset)
        return held_out.gather_ranges(starts, held_out.offsets[rows + 1] - starts)

    def _find_holdout_ranges(self, rows: Array) -> tuple[Array, Array]:
        """Return the start and stop of the held-out range in each sequence of `rows`."""
        lengths = self.corpus.lengths[rows]
        train_sizes = self._train_sizes[rows]
        size = np.minimum(lengths + 1 - train_sizes, lengths)
        stop = lengths - (train_sizes > 0) * (size // (_NEWEST_TRAIN_DIVISOR - 1))
        return stop - size, stop

    def _build_holdout(self, head_length: int) -> Corpus:
        """Prepend a sequence's first `head_length` symbols to its range, which is not a sequence start."""
        rows = np.flatnonzero(self._train_sizes <= self.corpus.lengths)
        start, stop = self._find_holdout_ranges(rows)
        # The data for refitting continues to the sequence's true end.
        return self._splice_sequences(
            rows, np.minimum(start, head_length), start, self.corpus.lengths[rows] if head_length else stop
        )

    def _splice_sequences(self, rows: Array, head: Array, start: Array, stop: Array) -> Corpus:
        """Return each sequence's first `head` symbols, followed by those from `start` to `stop`."""
        corpus = self.corpus
        offsets = self.corpus.offsets[rows]
        starts = np.column_stack([offsets, offsets + start])
        lengths = np.column_stack([head, stop - start])
        segments = corpus.gather_ranges(starts.ravel(), lengths.ravel())
        return segments.select_events(slice(None), segments.offsets[::2])


def _sample_corpus(corpus: Corpus, positions: int, seed: int) -> Corpus:
    """Return random sequences with about `positions` positions in total, or the start of a longer one."""
    if corpus.positions <= 1.5 * positions:
        return corpus
    sample = corpus.select(corpus.sample_mask(positions, seed))
    return next(iter_prefix_batches(sample, zero_prefix_lengths(sample), positions))[1]
