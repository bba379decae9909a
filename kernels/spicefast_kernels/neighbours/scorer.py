"""The small network that gives each row of `candidates` its probability, and its gradient.

A network has two ReLU layers and a logit. It has these arrays:

input_weights: (FEATURE_COUNT, UNITS), from a row's features to the first layer.
context_weights: (CONTEXT_SIZE, UNITS), from the shared context to the first layer.
hidden_weights: (UNITS, LAST_UNITS), from the first layer to the second.
bias: (1, LAST_UNITS), of the second layer.
output_weights: (LAST_UNITS,), from the second layer to the logit.

The two large products are computed in int16, for which `convert_to_fixed_point` prepares the network.
"""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.dense import BLOCK_ROWS, NO_LOWER_BOUND, multiply_matrices
from spicefast_kernels.neighbours.candidates import (
    EOS_ROW,
    FEATURE_SCALE,
    FIRST_ITEM_ROW,
    MAX_CANDIDATE_ROWS,
    POPULARITY_ROW,
    REACHED_ROW,
    CandidateBuffers,
    Catalogue,
    allocate_candidate_buffers,
    compute_candidate_features,
    release_slots,
)
from spicefast_kernels.simd import exp, load, maximum, minimum, reduce_sum, store, to_float32

UNITS = 32
LAST_UNITS = 16
# Logits are clipped to this far below the maximum, so that no item's probability underflows.
MIN_LOGIT = -40
_LANES = 8
# The fixed-point value of 1 in `input_weights`, in `hidden_weights`, and in the first layer's activations.
_INPUT_WEIGHT_SCALE = 1024
_HIDDEN_WEIGHT_SCALE = 4096
_ACTIVATION_SCALE = 256
ACTIVATION_SHIFT = (FEATURE_SCALE * _INPUT_WEIGHT_SCALE // _ACTIVATION_SCALE).bit_length() - 1
MAX_INT16 = 2**15 - 1


class Network(NamedTuple):
    """The module's docstring describes the arrays."""

    input_weights: Array
    context_weights: Array
    hidden_weights: Array
    bias: Array
    output_weights: Array


class Examples(NamedTuple):
    """`fill_gradient` describes the arrays."""

    windows: Array
    targets: Array
    may_end: Array


def convert_to_fixed_point(network: Network) -> Network:
    def pack_int16_pairs(weights: Array) -> Array:
        pairs = np.round(weights).clip(-MAX_INT16, MAX_INT16).reshape(-1, 2, weights.shape[1]).swapaxes(1, 2)
        return pairs.astype(np.int16, order="C").view(np.int32)[..., 0].copy()

    input_weights = network.input_weights
    context_weights = network.context_weights
    hidden_weights = network.hidden_weights
    bias = network.bias
    output_weights = network.output_weights
    return Network(
        pack_int16_pairs(input_weights * _INPUT_WEIGHT_SCALE),
        (context_weights * (FEATURE_SCALE * _INPUT_WEIGHT_SCALE)).astype(np.float32),
        pack_int16_pairs(hidden_weights * _HIDDEN_WEIGHT_SCALE),
        np.round(bias * (_ACTIVATION_SCALE * _HIDDEN_WEIGHT_SCALE)).clip(-(2**30), 2**30).astype(np.int32),
        (output_weights / (_ACTIVATION_SCALE * _HIDDEN_WEIGHT_SCALE)).astype(np.float32),
    )


@inline
def _round_up_to_block(row_count: int) -> int:
    return row_count + -row_count % BLOCK_ROWS


class LayerBuffers(NamedTuple):
    shared: Array
    sums: Array
    first: Array
    first_pairs: Array
    second: Array
    probs: Array
    """Each row's probability. That of `REACHED_ROW` is divided by the sum of the slots' scores."""


@kernel
def allocate_layer_buffers() -> LayerBuffers:
    """Return zeroed buffers for the activations of one window at a time."""
    first = np.zeros((MAX_CANDIDATE_ROWS, UNITS), np.int16)
    second = np.zeros((MAX_CANDIDATE_ROWS, LAST_UNITS), np.int32)
    shared = np.zeros((2 * BLOCK_ROWS, UNITS), np.float32)
    sums = np.zeros((MAX_CANDIDATE_ROWS + 1, UNITS), np.int32)
    return LayerBuffers(
        shared, sums, first, first.view(np.int32), second, np.zeros(MAX_CANDIDATE_ROWS, np.float32)
    )


@kernel
def score_candidates(
    row_count: int,
    slot_count: int,
    has_items: bool,
    network: Network,
    buffers: CandidateBuffers,
    layers: LayerBuffers,
) -> float:
    """Fill `layers` from the candidates in `buffers`, and return the sum of the slots' scores.

    network: from `convert_to_fixed_point`.
    buffers: filled by `compute_candidate_features`, which also returns `row_count` and `slot_count`.
    layers: from `allocate_layer_buffers`. Its `probs`, (MAX_CANDIDATE_ROWS,), receives the result.
    """
    input_weights = network.input_weights
    context_weights = network.context_weights
    hidden_weights = network.hidden_weights
    bias = network.bias
    output_weights = network.output_weights
    probs = layers.probs
    padded_count = _round_up_to_block(row_count)
    # The last rows of `shared` stay 0.
    multiply_matrices(buffers.context, context_weights, layers.shared[-1:], NO_LOWER_BOUND, layers.shared)
    store(
        layers.sums,
        MAX_CANDIDATE_ROWS * UNITS,
        minimum(maximum(load(layers.shared, 0, UNITS), -(2**30)), 2**30),
    )
    multiply_matrices(
        buffers.feature_pairs[:padded_count], input_weights, layers.sums[MAX_CANDIDATE_ROWS:], 0, layers.sums
    )
    for offset in range(0, padded_count * UNITS, UNITS):
        store(layers.first, offset, minimum(load(layers.sums, offset, UNITS) >> ACTIVATION_SHIFT, MAX_INT16))
    multiply_matrices(layers.first_pairs[:padded_count], hidden_weights, bias, 0, layers.second)
    sums = load(buffers.scores, 0, _LANES)
    max_logit = np.float32(NO_LOWER_BOUND)
    for start in range(_LANES, slot_count, _LANES):
        sums = sums + load(buffers.scores, start, _LANES)
    for row in range(row_count):
        probs[row] = reduce_sum(
            to_float32(load(layers.second, row * LAST_UNITS, LAST_UNITS))
            * load(output_weights, 0, LAST_UNITS)
        )
        max_logit = max(max_logit, probs[row])
    for start in range(0, row_count, _LANES):
        store(probs, start, exp(maximum(load(probs, start, _LANES) - max_logit, MIN_LOGIT)))
    score_sum = reduce_sum(sums)
    probs[row_count:] = 0
    probs[REACHED_ROW] *= score_sum > 0
    probs[POPULARITY_ROW] *= has_items
    sums = load(probs, 0, _LANES)
    for start in range(_LANES, row_count, _LANES):
        sums = sums + load(probs, start, _LANES)
    for start in range(0, row_count, _LANES):
        store(probs, start, load(probs, start, _LANES) / reduce_sum(sums))
    probs[REACHED_ROW] /= max(score_sum, np.float32(1e-20))
    return float(score_sum)


@kernel
def extract_features(
    windows: Array, catalogue: Catalogue, slots: Array, features: Array, contexts: Array
) -> int:
    """Write the network's inputs for each window, and return the total number of candidate rows.

    windows: (n, WINDOW), the last item ids, oldest first, padded on the left with EOS.
    catalogue: see `candidates`.
    slots: (inputs,), zeroed scratch space.
    features: (n * MAX_CANDIDATE_ROWS, FEATURE_COUNT), receives the windows' rows consecutively.
    contexts: (n, CONTEXT_SIZE), receives each window's context.
    """
    buffers = allocate_candidate_buffers()
    total_row_count = 0
    for r in range(len(windows)):
        row_count, slot_count = compute_candidate_features(windows[r], catalogue, slots, buffers)
        for j in range(row_count * features.shape[1]):
            features[total_row_count + j // features.shape[1], j % features.shape[1]] = (
                buffers.features.flat[j] / FEATURE_SCALE
            )
        for j in range(contexts.shape[1]):
            contexts[r, j] = buffers.context[0, j]
        release_slots(slot_count, slots, buffers)
        total_row_count += row_count
    return total_row_count


@kernel
def fill_gradient(
    examples: Examples,
    catalogue: Catalogue,
    slots: Array,
    network: Network,
    fixed_point_network: Network,
    gradient: Network,
) -> float:
    """Return the negative log-likelihood of the examples, and write its gradient.

    examples: windows (n, WINDOW), targets (n,), and may_end (n,), whether EOS is a possible target.
    catalogue: see `candidates`.
    slots: (inputs,), zeroed scratch space.
    fixed_point_network: the result of `convert_to_fixed_point` for `network`.
    gradient: shaped like the network, and zeroed by the caller.
    """
    windows = examples.windows
    targets = examples.targets
    may_end = examples.may_end
    popularity = catalogue.popularity
    output_weights = network.output_weights
    buffers = allocate_candidate_buffers()
    layers = allocate_layer_buffers()
    loss = 0.0
    eos_id = len(popularity) - 2
    transposed_hidden_weights = network.hidden_weights.T.copy()
    zero = np.zeros((1, UNITS), np.float32)
    contributions = np.zeros(MAX_CANDIDATE_ROWS)
    first_layer_grads = np.zeros((MAX_CANDIDATE_ROWS, UNITS), np.float32)
    second_layer_grads = np.zeros((MAX_CANDIDATE_ROWS, LAST_UNITS), np.float32)
    for r in range(len(windows)):
        row_count, slot_count = compute_candidate_features(windows[r], catalogue, slots, buffers)
        score_sum = score_candidates(row_count, slot_count, eos_id > 0, fixed_point_network, buffers, layers)
        probs = layers.probs
        slot = slots[targets[r]]
        padded_count = _round_up_to_block(row_count)
        # Each row's contribution to the probability of the target.
        contributions[:] = 0
        if targets[r] == eos_id:
            contributions[EOS_ROW] = probs[EOS_ROW]
        elif buffers.slot_rows[slot] >= FIRST_ITEM_ROW:
            contributions[buffers.slot_rows[slot]] = probs[buffers.slot_rows[slot]]
        contributions[REACHED_ROW], contributions[POPULARITY_ROW] = (
            probs[REACHED_ROW] * buffers.scores[slot],
            probs[POPULARITY_ROW] * popularity[targets[r]],
        )
        probs[REACHED_ROW], probs[EOS_ROW] = probs[REACHED_ROW] * score_sum, probs[EOS_ROW] * may_end[r]
        likelihood = contributions.sum()
        normaliser = probs.sum()
        loss -= np.log(likelihood / normaliser)
        for row in range(padded_count):
            logit_grad = np.float32(probs[row] / normaliser - contributions[row] / likelihood)
            for j in range(LAST_UNITS):
                gradient.output_weights[j] += logit_grad * np.float32(layers.second[row, j])
                second_layer_grads[row, j] = (
                    logit_grad * output_weights[j] * np.float32(layers.second[row, j] > 0)
                )
                gradient.bias[0, j] += second_layer_grads[row, j]
        multiply_matrices(
            layers.first[:padded_count].T,
            second_layer_grads,
            gradient.hidden_weights,
            NO_LOWER_BOUND,
            gradient.hidden_weights,
        )
        multiply_matrices(
            second_layer_grads[:padded_count],
            transposed_hidden_weights,
            zero,
            NO_LOWER_BOUND,
            first_layer_grads,
        )
        sums = load(zero, 0, UNITS)
        for row in range(padded_count):
            for j in range(UNITS):
                first_layer_grads[row, j] *= np.float32(layers.first[row, j] > 0)
            sums = sums + load(first_layer_grads, row * UNITS, UNITS)
        multiply_matrices(
            buffers.features[:padded_count].T,
            first_layer_grads,
            gradient.input_weights,
            NO_LOWER_BOUND,
            gradient.input_weights,
        )
        for i in range(len(gradient.context_weights)):
            store(
                gradient.context_weights,
                i * UNITS,
                load(gradient.context_weights, i * UNITS, UNITS) + sums * buffers.context[0, i],
            )
        release_slots(slot_count, slots, buffers)
    gradient.input_weights[:] /= FEATURE_SCALE
    gradient.hidden_weights[:] /= _ACTIVATION_SCALE
    gradient.output_weights[:] /= _ACTIVATION_SCALE * _HIDDEN_WEIGHT_SCALE
    return loss
