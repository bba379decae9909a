"""Learn item vectors by sampled softmax: a decayed sum of the last items' vectors predicts the next item."""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.dense import NO_LOWER_BOUND, multiply_matrices
from spicefast_kernels.simd import exp, load, minimum, prefetch, reduce_sum, store

DIMENSIONS = 32
BATCH_SIZE = 64
NEGATIVE_COUNT = 64
WINDOW = 16
LEARNING_RATE = 0.05
WEIGHT_DECAY = 0.02
POSITION_DECAY = 0.8
_MAX_LOGIT = 30
_DECAY_WEIGHTS = (POSITION_DECAY ** np.arange(WINDOW)).astype(np.float32)
_NORMS = np.sqrt(np.cumsum(_DECAY_WEIGHTS**2))


class AdagradState(NamedTuple):
    """`train_item_vectors` describes the arrays."""

    input_embeddings: Array
    output_embeddings: Array
    input_squares: Array
    output_squares: Array


@inline
def _apply_adagrad_step(
    vectors: Array, squared_gradient_sums: Array, item: int, gradient: Array, weight_decay: float
) -> None:
    """Update the vector of `item` by AdaGrad, with one adaptive rate for all of its dimensions."""
    squared_gradient_sums[item] += reduce_sum(gradient * gradient) / DIMENSIONS
    vector = load(vectors, item * DIMENSIONS, DIMENSIONS)
    store(
        vectors,
        item * DIMENSIONS,
        vector - (gradient + vector * weight_decay) * (LEARNING_RATE / np.sqrt(squared_gradient_sums[item])),
    )


@kernel
def train_item_vectors(
    text: Array, positions: Array, keep_masks: Array, negatives: Array, state: AdagradState
) -> None:
    """Take one optimiser step per batch.

    text: (length,), item ids with EOS before and after each sequence.
    positions: (batches, BATCH_SIZE), the targets' indices in `text`. None is EOS or directly follows it.
    keep_masks: (batches, BATCH_SIZE). Bit `age` keeps the item `age + 1` positions before the target.
    negatives: (batches, NEGATIVE_COUNT), the negative samples' item ids.
    state: input and output embeddings, each (inputs, DIMENSIONS), then their sums of squared gradients, each
        (inputs,). Updated in place.
    """
    input_embeddings = state.input_embeddings
    output_embeddings = state.output_embeddings
    input_squares = state.input_squares
    output_squares = state.output_squares
    eos_id = text[0]
    queries = np.empty((BATCH_SIZE, DIMENSIONS), np.float32)
    query_grads = np.empty((BATCH_SIZE, DIMENSIONS), np.float32)
    keys = np.empty((NEGATIVE_COUNT, DIMENSIONS), np.float32)
    key_grads = np.empty((NEGATIVE_COUNT, DIMENSIONS), np.float32)
    negative_grads = np.empty((BATCH_SIZE, NEGATIVE_COUNT), np.float32)
    zero = np.zeros((1, NEGATIVE_COUNT), np.float32)
    window_lengths = np.empty(BATCH_SIZE, np.int64)
    positive_grads = np.empty(BATCH_SIZE, np.float32)
    for batch in range(len(positions)):
        for n in range(NEGATIVE_COUNT):
            store(keys, n * DIMENSIONS, load(output_embeddings, negatives[batch, n] * DIMENSIONS, DIMENSIONS))
        for example in range(BATCH_SIZE):
            position = positions[batch, example]
            window_lengths[example] = 0
            prefetch(text, positions[min(batch + 1, len(positions) - 1), example])
            prefetch(output_embeddings, text[position] * DIMENSIONS)
            while window_lengths[example] < WINDOW and text[position - 1 - window_lengths[example]] != eos_id:
                prefetch(input_embeddings, text[position - 1 - window_lengths[example]] * DIMENSIONS)
                window_lengths[example] += 1
        for example in range(BATCH_SIZE):
            query = load(zero, 0, DIMENSIONS)
            for age in range(window_lengths[example]):
                embedding = load(
                    input_embeddings, text[positions[batch, example] - 1 - age] * DIMENSIONS, DIMENSIONS
                )
                query = query + embedding * (_DECAY_WEIGHTS[age] * (keep_masks[batch, example] >> age & 1))
            store(queries, example * DIMENSIONS, query / _NORMS[window_lengths[example] - 1])
        multiply_matrices(queries, keys.T.copy(), zero, NO_LOWER_BOUND, negative_grads)
        for example in range(BATCH_SIZE):
            key = load(output_embeddings, text[positions[batch, example]] * DIMENSIONS, DIMENSIONS)
            logit = reduce_sum(load(queries, example * DIMENSIONS, DIMENSIONS) * key)
            odds = exp(
                minimum(load(negative_grads, example * NEGATIVE_COUNT, NEGATIVE_COUNT) - logit, _MAX_LOGIT)
            )
            store(negative_grads, example * NEGATIVE_COUNT, odds / (1 + reduce_sum(odds)))
            positive_grads[example] = 1 / (1 + reduce_sum(odds)) - 1
            store(query_grads, example * DIMENSIONS, key * positive_grads[example])
        multiply_matrices(negative_grads, keys, query_grads, NO_LOWER_BOUND, query_grads)
        multiply_matrices(negative_grads.T, queries, zero, NO_LOWER_BOUND, key_grads)
        for example in range(BATCH_SIZE):
            position = positions[batch, example]
            query = load(queries, example * DIMENSIONS, DIMENSIONS)
            _apply_adagrad_step(
                output_embeddings,
                output_squares,
                text[position],
                query * positive_grads[example],
                WEIGHT_DECAY,
            )
            for age in range(window_lengths[example]):
                if keep_masks[batch, example] >> age & 1:
                    weight = _DECAY_WEIGHTS[age] / _NORMS[window_lengths[example] - 1]
                    grad = load(query_grads, example * DIMENSIONS, DIMENSIONS) * weight
                    _apply_adagrad_step(
                        input_embeddings,
                        input_squares,
                        text[position - 1 - age],
                        grad,
                        WEIGHT_DECAY * weight**2,
                    )
        for n in range(NEGATIVE_COUNT):
            _apply_adagrad_step(
                output_embeddings,
                output_squares,
                negatives[batch, n],
                load(key_grads, n * DIMENSIONS, DIMENSIONS),
                0,
            )
