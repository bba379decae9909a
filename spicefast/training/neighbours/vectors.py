"""Spectral and learned int8 item embeddings, which relate items that the pruned tables do not."""

import numpy as np
from scipy.sparse import csr_array

from spicefast.training.context import TrainingContext
from spicefast_kernels import Array
from spicefast_kernels.neighbours import cooccurrence, item_vectors
from spicefast_kernels.neighbours.item_vectors import BATCH_SIZE, DIMENSIONS, NEGATIVE_COUNT, WINDOW

_ITERATIONS = 12
# A graph with more edges keeps only the strongest in each row, because each edge costs a cache miss.
_MAX_EDGES = 6_000_000
_MIN_EDGES_PER_ROW = 24
# By default, train for `_MAX_EPOCHS`, limited to `_MAX_EXAMPLES` examples but at least one epoch.
_MAX_EPOCHS = 25
_MAX_EXAMPLES = 4_000_000
_BATCHES_PER_CALL = 1024


def compute_spectral_embeddings(table: tuple[Array, Array, Array], seed: int) -> Array:
    """Return unit vectors in the leading eigenspace of the graph of neighbours, by subspace iteration."""
    indptr, neighbours, weight_codes = table
    if len(neighbours) > _MAX_EDGES:
        row_sizes = np.minimum(np.diff(indptr), max(_MAX_EDGES // len(indptr), _MIN_EDGES_PER_ROW))
        row_starts = indptr[:-1]
        indptr = np.append(0, np.cumsum(row_sizes))
        kept_indices = np.arange(indptr[-1]) + np.repeat(row_starts - indptr[:-1], row_sizes)
        neighbours = neighbours[kept_indices]
        weight_codes = weight_codes.take(kept_indices, axis=0)
    after, before, near = (
        cooccurrence.STRENGTH_VALUES[weight_codes[:, x]]
        for x in (cooccurrence.AFTER, cooccurrence.BEFORE, cooccurrence.NEAR)
    )
    weights = (after + before) / 2 + near
    node_count = len(indptr) - 1
    # The boundary symbol's row would connect all the items that start sequences.
    weights[indptr[-3] :] = 0
    graph = csr_array((weights, neighbours, indptr.astype(np.int32)), (node_count, node_count))
    degrees: Array = graph.sum(axis=0) + graph.sum(axis=1)
    scale = ((degrees + 0.1 * degrees.mean() + 1e-9) ** -0.5).astype(np.float32)[:, None]
    basis = np.random.default_rng(seed).standard_normal((node_count, DIMENSIONS), np.float32)
    for _ in range(_ITERATIONS):
        eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        basis = (
            basis
            @ (eigenvectors / np.sqrt(eigenvalues.clip(0) + 1e-5 * eigenvalues[-1] + 1e-9)).astype(np.float32)
            * scale
        )
        basis = (graph @ basis + graph.T @ basis) * scale
    return np.round(127 * basis / (np.linalg.norm(basis, axis=1, keepdims=True) + 1e-9)).astype(np.int8)


def train_item_embeddings(context: TrainingContext, tokens: Array, epochs: int | None) -> tuple[Array, Array]:
    """Return the input and output embeddings. `tokens` has the boundary symbol around each sequence."""
    rng = np.random.default_rng(context.seed)
    eos_id = tokens[0]
    input_size = context.vocabulary.input_size
    input_embeddings = rng.standard_normal((input_size, DIMENSIONS), np.float32) / 20
    input_embeddings[eos_id:] = 0
    state = item_vectors.AdagradState(
        input_embeddings,
        input_embeddings.copy(),
        np.full(input_size, 1e-3, np.float32),
        np.full(input_size, 1e-3, np.float32),
    )
    positions = np.flatnonzero((tokens[1:] != eos_id) & (tokens[:-1] != eos_id)) + 1
    example_count = (
        len(positions) * epochs
        if epochs
        else min(len(positions) * _MAX_EPOCHS, max(len(positions), _MAX_EXAMPLES))
    )
    for remaining_batches in range(-(-example_count // BATCH_SIZE), 0, -_BATCHES_PER_CALL):
        if context.budget.is_expired():
            break
        batch_count = min(remaining_batches, _BATCHES_PER_CALL)
        # Half of the negatives are sampled by popularity. A quarter of the context items are masked.
        negatives = rng.integers(eos_id, size=(batch_count, NEGATIVE_COUNT), dtype=np.int32)
        negatives[:, ::2] = tokens[rng.choice(positions, (batch_count, NEGATIVE_COUNT // 2))]
        is_kept = np.bitwise_or(*rng.integers(1 << WINDOW, size=(2, batch_count, BATCH_SIZE)))
        item_vectors.train_item_vectors(
            tokens, rng.choice(positions, (batch_count, BATCH_SIZE)), is_kept, negatives, state
        )
    return _quantise_vectors(state.input_embeddings), _quantise_vectors(state.output_embeddings)


def _quantise_vectors(vectors: Array) -> Array:
    """Scale to a fixed RMS and round to int8, so that one scorer works with embeddings from any fold."""
    scale = 30 / (np.sqrt(np.square(vectors).mean(dtype=np.float64)) + 1e-9)
    return np.asarray(np.round(vectors * np.float32(scale)).clip(-127, 127), np.int8)
