"""Folds that hold out both whole sequences and the suffixes of the training sequences."""

from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast_kernels import Array

# A fold holds out this fraction of the sequences entirely. Of the remaining sequences, every second one has
# its last `1 / _SUFFIX_DIVISOR` held out.
_WHOLE_SEQUENCE_FRACTION = 0.04
_SUFFIX_DIVISOR = 10
_MIN_SEQUENCES = 10
# Applies separately to whole sequences and to suffixes. The newest positions are held out.
_MAX_HELD_OUT_POSITIONS = 80_000


class SuffixFold(NamedTuple):
    train: Corpus
    held_out: Corpus
    """The sequences whose suffixes are held out, followed by those that are held out whole."""
    min_prefix_lengths: Array
    """The first held-out position of each sequence in `held_out`."""
    whole_count: int
    """The number of sequences that are held out whole."""


def split_suffixes(corpus: Corpus, fold_index: int) -> SuffixFold:
    whole_count = 0
    if len(corpus) >= _MIN_SEQUENCES:
        whole_count = max(
            min(
                int(len(corpus) * _WHOLE_SEQUENCE_FRACTION),
                _MAX_HELD_OUT_POSITIONS * len(corpus) // corpus.positions,
            ),
            1,
        )
    order = np.roll(np.arange(len(corpus)), fold_index * whole_count)
    retained_indices, whole_indices = np.split(order, [len(corpus) - whole_count])
    lengths = corpus.lengths[retained_indices]
    suffix_lengths = np.select(
        [lengths > 3, lengths == 3], [np.clip(lengths // _SUFFIX_DIVISOR, 2, _MAX_HELD_OUT_POSITIONS), 1]
    )
    if len(corpus) > 1:
        suffix_lengths[(retained_indices + fold_index) % 2 == 1] = 0
    suffix_lengths[np.cumsum(suffix_lengths[::-1])[::-1] > _MAX_HELD_OUT_POSITIONS] = 0
    train = corpus.gather_ranges(corpus.offsets[retained_indices], lengths - suffix_lengths)
    if not (whole_count or suffix_lengths.any()):
        # The corpus is too small to hold anything out, so `held_out` is the training data.
        whole_indices = retained_indices
    held_out_indices = np.append(retained_indices[suffix_lengths > 0], whole_indices)
    held_out = corpus.take(held_out_indices)
    min_prefix_lengths = np.append(
        (lengths - suffix_lengths)[suffix_lengths > 0],
        np.maximum(corpus.lengths[whole_indices] - _MAX_HELD_OUT_POSITIONS, 0),
    )
    return SuffixFold(train, held_out, min_prefix_lengths, whole_count)
