"""States that are the prefixes themselves, held as references into the corpora that they were read from."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths
from spicefast.predictors.states import States
from spicefast_kernels import Array


@dataclass(frozen=True, eq=False)
class _Source:
    """Wraps a Corpus, which NumPy would otherwise unpack as a sequence."""

    corpus: Corpus


class PrefixSpans(NamedTuple):
    """Each prefix has `lengths` symbols. The last `sizes` of them end at `ends` in `corpus.symbols`."""

    corpus: Corpus
    ends: Array
    sizes: Array
    lengths: Array

    def copy_rows(self, rows: Array | slice) -> Corpus:
        return self.corpus.gather_ranges(self.ends[rows] - self.sizes[rows], self.sizes[rows])


def read_prefixes(batch: Corpus, first: Array, origin: States | None, context: int | None) -> States:
    """As `Predictor.compute_states`. Only the last `context` symbols of `origin` are kept, or all if that is
    None.
    """
    row_counts = batch.lengths - first + 1
    has_one_row_per_sequence = bool((row_counts == 1).all())
    lengths = first.copy() if has_one_row_per_sequence else compute_prefix_lengths(batch, first)
    starts = batch.offsets[:-1]
    earlier_lengths = np.zeros_like(first)
    if origin is not None:
        spans = locate_prefixes(origin, context)
        interleaved = np.arange(2 * len(batch)).reshape(2, -1).T.ravel()
        batch = Corpus.concatenate([spans.copy_rows(slice(None)), batch]).take(interleaved)
        starts = batch.offsets[1::2]
        earlier_lengths = spans.lengths
    if not has_one_row_per_sequence:
        starts = starts.repeat(row_counts)
        earlier_lengths = earlier_lengths.repeat(row_counts)
    # A broadcast has no per-row cost but is read-only, and a tracker writes to its initial, empty states.
    source = np.array([_Source(batch)])
    sources = np.broadcast_to(source, len(lengths)) if len(lengths) > 1 else source[: len(lengths)]
    return States(sources=sources, ends=starts + lengths, lengths=earlier_lengths + lengths)


def locate_prefixes(states: States, context: int | None) -> PrefixSpans:
    """Return the prefixes of `states` in one corpus."""
    sources = states["sources"]
    ends = states["ends"]
    lengths = states["lengths"]
    sizes = lengths if context is None else np.minimum(lengths, context)
    if len(sources) == 1 or (len(sources) and sources.strides == (0,)):
        return PrefixSpans(sources[0].corpus, ends, sizes, lengths)
    rows_by_source = defaultdict(list)
    for row, source in enumerate(sources):
        rows_by_source[source].append(row)
    corpus = Corpus.concatenate(
        PrefixSpans(source.corpus, ends, sizes, lengths).copy_rows(np.array(rows))
        for source, rows in rows_by_source.items()
    )
    joined_ends = np.empty_like(ends)
    joined_ends[[row for rows in rows_by_source.values() for row in rows]] = corpus.offsets[1:]
    return PrefixSpans(corpus, joined_ends, sizes, lengths)
