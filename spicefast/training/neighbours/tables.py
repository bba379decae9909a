"""The per-item arrays of `neighbours`: co-occurrence table, embeddings and features."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from spicefast.data.corpus import Corpus
from spicefast.parallel.threads import Pool
from spicefast.training.context import TrainingContext
from spicefast.training.neighbours import vectors
from spicefast_kernels import Array
from spicefast_kernels.neighbours import candidates, cooccurrence
from spicefast_kernels.neighbours.cooccurrence import CooccurrenceTable, TableRows

# Maximum entries per row of the direct table, and how many of them the two-hop table expands.
_MAX_DIRECT_NEIGHBOURS = 128
_MAX_EXPANDED_NEIGHBOURS = 40
# Exponent of the popularity boost: popular items are better candidates than co-occurrence alone predicts.
_CANDIDATE_POWER = 0.3
# Items that are not candidates divide their probability in proportion to count ** this exponent. It is below
# 1 because popular items are usually candidates.
_POPULARITY_POWER = 0.5
_MAX_CHUNK_ROWS = 1 << 15
# Decay time constants, as fractions of the corpus, for an item's trend and for its recent count.
_TREND_TIME_CONSTANT = 0.2
_RECENT_TIME_CONSTANT = 0.03
_RECENCY_ITERATIONS = 10


def build_item_arrays(context: TrainingContext, corpus: Corpus, epochs: int | None) -> dict[str, Array]:
    """Assume that `corpus` is in chronological order. If it is not, the scorer learns to ignore recency."""
    eos_id = context.vocabulary.eos_id
    input_size = context.vocabulary.input_size
    tokens = np.insert(corpus.symbols, corpus.offsets, eos_id)
    counts = np.bincount(tokens[:-1], minlength=input_size)

    def count_cooccurrences() -> tuple[CooccurrenceTable, Array]:
        starts = np.append(0, np.cumsum(counts))
        fill_direct = partial(
            cooccurrence.count_direct_neighbours,
            tokens,
            starts,
            cooccurrence.index_occurrences(tokens, starts),
        )
        direct_table = _build_table(fill_direct, input_size, _MAX_DIRECT_NEIGHBOURS, context.threads)
        del fill_direct
        step = partial(
            cooccurrence.count_two_hop_neighbours,
            direct_table,
            _MAX_EXPANDED_NEIGHBOURS,
            ((counts + 1) ** _CANDIDATE_POWER).astype(np.float32),
        )
        return _build_table(
            step, input_size, candidates.MAX_NEIGHBOURS, context.threads
        ), vectors.compute_spectral_embeddings(direct_table, context.seed)

    # The embeddings are trained on one thread, so that they do not depend on thread scheduling.
    with Pool(min(context.threads, 2)) as pool:
        tasks: list[Callable[[], Any]] = [
            count_cooccurrences,
            partial(vectors.train_item_embeddings, context, tokens, epochs),
        ]
        (table, spectral_embeddings), (input_embeddings, output_embeddings) = pool.run(
            lambda step: step(), tasks
        )
    popularity = np.append((counts[:-2] + 0.5) ** _POPULARITY_POWER, [0, 0])
    return {
        **table._asdict(),
        "sources": np.hstack([spectral_embeddings, input_embeddings]),
        "targets": np.hstack([spectral_embeddings, output_embeddings]).view(np.uint8) ^ np.uint8(128),
        "traits": _compute_item_features(corpus, input_size),
        "shares": popularity / max(popularity.sum(), 0.5),
    }


def _build_table(
    fill_rows: Callable[[int, TableRows], None], row_count: int, width: int, threads: int
) -> CooccurrenceTable:
    """`fill_rows(start, out)` writes the sizes and entries of the rows from index `start` on to `out`."""

    def build_chunk(span: tuple[int, int]) -> TableRows:
        sizes = np.empty(span[1] - span[0], np.int64)
        shape = (span[1] - span[0], width)
        neighbours = np.empty(shape, np.int32)
        weights = np.empty((*shape, cooccurrence.CHANNELS), np.uint8)
        fill_rows(span[0], TableRows(sizes, neighbours, weights))
        is_filled = np.arange(width) < sizes[:, None]
        return TableRows(sizes, neighbours[is_filled], weights.view(np.uint64)[is_filled, 0])

    chunk_size = min(_MAX_CHUNK_ROWS, row_count // (4 * threads) + 1)
    with Pool(threads) as pool:
        chunks = pool.run(build_chunk, list(pairwise([*range(0, row_count, chunk_size), row_count])))
    sizes, neighbours, weights = map(np.concatenate, zip(*chunks, strict=True))
    return CooccurrenceTable(np.append(0, np.cumsum(sizes)), neighbours, weights[:, None].view(np.uint8))


def _compute_item_features(corpus: Corpus, input_size: int) -> Array:
    """Return a row of features for each item.

    The columns are log count, trend, recency, rate of ending a sequence, repeat rate, and log recent count.
    """
    symbols = corpus.symbols
    lengths = corpus.lengths
    event_count = max(len(corpus.symbols), 1)
    occurrences = csr_array(
        (np.ones(len(symbols), np.float32), symbols.copy(), corpus.offsets.copy()), (len(corpus), input_size)
    )
    counts = np.bincount(symbols, minlength=input_size)
    ages = np.linspace(1, 0, len(corpus))
    occurrences.sum_duplicates()
    repeat_counts = counts - np.bincount(occurrences.indices, minlength=input_size)
    last_counts = np.bincount(symbols[corpus.offsets[1:][lengths > 0] - 1], minlength=input_size)
    # Estimate recency iteratively: an item is recent if it occurs late in sequences of recent items.
    relative_positions = (
        np.arange(len(symbols)) + 0.5 - corpus.offsets[:-1].repeat(lengths)
    ) / lengths.repeat(lengths)
    position_sums = np.bincount(symbols, relative_positions, input_size)
    recency = (position_sums + 1) / (counts + 2)
    for _ in range(_RECENCY_ITERATIONS):
        recency = (
            position_sums + ((occurrences @ recency - lengths / 2) / (lengths + 0.5)) @ occurrences + 0.25
        ) / (counts + 0.5)
    trend_weights = np.exp(-ages / _TREND_TIME_CONSTANT)
    features = np.zeros((input_size, candidates.ITEM_FEATURE_COUNT), np.float32)
    features[:, 0] = np.log1p(counts)
    features[:, 1] = np.log((trend_weights @ occurrences / trend_weights.mean() + 1) / (counts + 1))
    features[:, 2] = recency
    features[:, 3] = (last_counts + 3 * last_counts.sum() / event_count) / (counts + 3)
    features[:, 4] = (repeat_counts + 3 * repeat_counts.sum() / event_count) / (counts + 3)
    features[:, 5] = np.log1p(3 * np.exp(-ages / _RECENT_TIME_CONSTANT) @ occurrences)
    # Clipped because the scorer converts the features to fixed point.
    return features.clip(-50, 50)
