"""Prefix requests: a corpus and `first`, the minimum prefix length requested for each sequence."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast_kernels import Array
from spicefast_kernels.windows import count_prefixes, fill_labels


def count_rows(batch: Corpus, first: Array, vocabulary: Vocabulary | None = None) -> int:
    """Return the number of prefixes requested, after validating the inputs, which kernels do not check."""
    if vocabulary is not None and batch.bound > vocabulary.input_size:
        raise DataError("The corpus holds ids outside the model's vocabulary. Use Vocabulary.encode.")
    if first.dtype != np.int64 or first.shape != (len(batch),):
        raise DataError("`first` must be an int64 array with one entry for each sequence.")
    if (row_count := count_prefixes(batch.offsets, first)) < 0:
        raise DataError("Each entry of `first` must lie between 0 and its sequence's length.")
    return row_count


def zero_prefix_lengths(corpus: Corpus) -> Array:
    """Return the `first` array that requests all prefixes, including the empty one."""
    return np.zeros(len(corpus), np.int64)


def argsort_by_length(corpus: Corpus) -> Array:
    """Return the sequence indices in ascending order of length."""
    return argsort_lengths(corpus.lengths)


def argsort_lengths(lengths: Array) -> Array:
    """Sort as uint16 where `lengths` fit, because NumPy uses radix sort for 16-bit keys."""
    return np.argsort(
        lengths.astype(np.uint16) if lengths.max(initial=0) < 1 << 16 else lengths, kind="stable"
    )


def build_targets(corpus: Corpus, end_id: int, dtype: DTypeLike = np.int32) -> Array:
    """Return the next symbol after every prefix, with `end_id` after each complete sequence."""
    out = np.empty(corpus.positions, dtype)
    fill_labels(corpus.symbols, corpus.offsets, end_id, out)
    return out


def compute_prefix_lengths(corpus: Corpus, first: Array, prior_lengths: Array | None = None) -> Array:
    """Return the length of each row's prefix. `prior_lengths[i]` is added for sequence `i`."""
    counts = corpus.lengths - first + 1
    min_lengths = first if prior_lengths is None else first + prior_lengths
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - min_lengths, counts))


def iter_prefix_batches(corpus: Corpus, first: Array, max_rows: int) -> Iterator[tuple[slice, Corpus, Array]]:
    """Split a request into batches of at most `max_rows` prefixes, inside a long sequence if necessary."""
    row_count = count_rows(corpus, first)
    if row_count <= max_rows:
        yield slice(0, row_count), corpus, first
        return
    ends = np.cumsum(corpus.lengths - first + 1)
    for start in range(0, row_count, max_rows):
        stop = min(start + max_rows, row_count)
        low, high = np.searchsorted(ends, [start, stop - 1], side="right")
        offsets = corpus.offsets[low : high + 2].copy()
        part_first = first[low : high + 1].copy()
        part_first[0] = offsets[1] - offsets[0] - (ends[low] - 1 - start)
        offsets[-1] -= ends[high] - stop
        part = corpus.select_events(slice(offsets[0], offsets[-1]), offsets - offsets[0])
        yield slice(start, stop), part, part_first
