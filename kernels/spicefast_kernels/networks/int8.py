"""int8 layers for the cases where onnxruntime is slow: a single row, and rows that are mostly zeros."""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.simd import (
    INTERLEAVE_ORDER,
    ROUNDING_BIAS,
    compare_equal,
    copy_aligned,
    count_trailing_zeros,
    exp,
    interleave,
    load,
    maximum,
    minimum,
    multiply_add_quads,
    reduce_sum,
    store,
    to_float32,
)

BLOCK_COLUMNS = 64
_BYTES = 4 * BLOCK_COLUMNS
_HALF_COLUMNS = BLOCK_COLUMNS // 2
_LANES = 16
ZERO_POINT = 128


class PackedWeights(NamedTuple):
    """The result of `pack_weights`."""

    blocks: Array
    offsets: Array


def pack_weights(weights: Array) -> PackedWeights:
    """Pack int8 `weights`, (outputs, inputs), for `multiply_quantized`.

    Each magnitude must be at most 64, and `inputs` a multiple of 4.
    """
    weights = np.pad(weights, [(0, -len(weights) % BLOCK_COLUMNS), (0, 0)])
    blocks = weights.reshape(-1, BLOCK_COLUMNS, weights.shape[1] // 4, 4).transpose(0, 2, 1, 3)
    return PackedWeights(copy_aligned(blocks), -ZERO_POINT * weights.sum(axis=1, dtype=np.int32))


@kernel
def multiply_quantized(rows: Array, weights: PackedWeights, out: Array) -> None:
    """Multiply quantized rows by packed weights.

    rows: (n, inputs) uint8, in which `ZERO_POINT` represents 0.
    weights: from `pack_weights`, blocks (blocks, inputs / 4, BLOCK_COLUMNS, 4) and the zero-point
        corrections (blocks * BLOCK_COLUMNS,).
    out: (n, blocks * BLOCK_COLUMNS) int32, receives the products.
    """
    blocks = weights.blocks
    offsets = weights.offsets
    quads = rows.view(np.int32)
    for r in range(len(rows)):
        for block in range(len(blocks)):
            sums = load(offsets, block * BLOCK_COLUMNS, BLOCK_COLUMNS)
            base = block * quads.shape[1]
            for k in range(quads.shape[1]):
                sums = sums + multiply_add_quads(load(blocks, (base + k) * _BYTES, _BYTES), quads[r, k])
            store(out, r * out.shape[1] + block * BLOCK_COLUMNS, sums)


def pack_weights_by_input(weights: Array) -> Array:
    """Pack int8 `weights`, (outputs, inputs), for `apply_sparse_layer`.

    Each magnitude must be at most 64, and both dimensions multiples of `BLOCK_COLUMNS`.
    """
    halves = weights.reshape(-1, 2, _HALF_COLUMNS, weights.shape[1])[:, :, np.argsort(INTERLEAVE_ORDER)]
    return copy_aligned(halves.transpose(0, 3, 1, 2))


@inline
def _multiply_four_rows(weights: Array, base: int, starts: Array, k: Any, quad: Any) -> Any:
    a = load(weights, base + starts[k, 0], _HALF_COLUMNS)
    b = load(weights, base + starts[k, 1], _HALF_COLUMNS)
    c = load(weights, base + starts[k, 2], _HALF_COLUMNS)
    d = load(weights, base + starts[k, 3], _HALF_COLUMNS)
    return multiply_add_quads(interleave(a, b, c, d), quad)


@kernel
def apply_sparse_layer(rows: Array, weights: Array, biases: Array, scales: Array, out: Array) -> None:
    """Write `(rows @ weights + biases) * scales`, rounded and clipped to uint8, skipping the zero inputs.

    rows: (n, inputs) uint8.
    weights: (outputs / BLOCK_COLUMNS, inputs, 2, BLOCK_COLUMNS / 2), from `pack_weights_by_input`.
    biases, scales: (outputs,).
    out: (n, outputs) uint8, receives the activations.
    """
    row_count, input_count = rows.shape
    # The non-zero inputs and the offsets of their weights, in groups of four. Row r's start at `indptr[r]`.
    starts = np.empty(rows.size, np.uint32)
    values = np.empty(rows.size, np.uint8)
    indptr = np.zeros(row_count + 1, np.uint64)
    count = np.uint64(0)
    one = np.uint64(1)
    for r in range(row_count):
        for block_start in range(0, input_count, BLOCK_COLUMNS):
            vector = load(rows, r * input_count + block_start, BLOCK_COLUMNS)
            bits = ~compare_equal(vector, vector * 0)
            while bits:
                j = np.uint64(block_start + count_trailing_zeros(bits))
                starts[count], values[count] = j * np.uint64(BLOCK_COLUMNS), rows[r, j]
                count = count + one
                bits = bits & (bits - 1)
        while count % np.uint64(4):
            starts[count] = 0
            values[count] = 0
            count = count + one
        indptr[r + 1] = count // np.uint64(4)
    quad_starts = starts.reshape(-1, 4)
    quads = values.view(np.int32)
    for column in range(0, out.shape[1], BLOCK_COLUMNS):
        for r in range(row_count):
            left = load(biases, column, _HALF_COLUMNS)
            right = load(biases, column + _HALF_COLUMNS, _HALF_COLUMNS)
            for k in range(indptr[r], indptr[r + 1]):
                left = left + _multiply_four_rows(weights, column * input_count, quad_starts, k, quads[k])
                right = right + _multiply_four_rows(
                    weights, column * input_count + _HALF_COLUMNS, quad_starts, k, quads[k]
                )
            for half_start, sums in (column, left), (column + _HALF_COLUMNS, right):
                clipped = minimum(maximum(to_float32(sums) * load(scales, half_start, _HALF_COLUMNS), 0), 255)
                store(out, r * out.shape[1] + half_start, clipped + ROUNDING_BIAS - ROUNDING_BIAS)


@kernel
def apply_scaled_softmax(products: Array, factors: Array, biases: Array, out: Array) -> None:
    """Write the softmax of `products * factors + biases`.

    products: (n, padded outputs) int32.
    factors, biases: (padded outputs,). The padding takes part in the softmax, so its biases must be large
        negative numbers.
    out: (n, outputs), receives the probabilities.
    """
    width = products.shape[1]
    output_count = out.shape[1]
    padded_count = -(-output_count // _LANES) * _LANES
    row = np.empty(padded_count, np.float32)
    lane_maxima = np.empty(_LANES, np.float32)
    for r in range(len(out)):
        running_max: Any = load(biases, 0, _LANES) * 0 - 1e30
        for j in range(0, padded_count, _LANES):
            logits = to_float32(load(products, r * width + j, _LANES)) * load(factors, j, _LANES)
            store(row, j, logits + load(biases, j, _LANES))
            running_max = maximum(running_max, load(row, j, _LANES))
        store(lane_maxima, 0, running_max)
        max_logit = lane_maxima[0]
        sums = load(biases, 0, _LANES) * 0
        for value in lane_maxima:
            max_logit = max(max_logit, value)
        for j in range(0, padded_count, _LANES):
            store(row, j, exp(load(row, j, _LANES) - max_logit))
            sums = sums + load(row, j, _LANES)
        scale = np.float32(1) / reduce_sum(sums)
        for j in range(output_count):
            out[r, j] = row[j] * scale
