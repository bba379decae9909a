"""A small network over categories and numbers, whose every layer is a weighted sum of table rows.

An `Encoding` has these arrays:

keys: (keys,), increasing within each input. Each key has a row of the first table.
starts: (inputs + 1,). Input `j` has the keys from `starts[j]` to `starts[j + 1]`.
input_types: (inputs,), each `CATEGORY`, `NUMBER` or `COUNT`.

An input that is NaN, or has no keys, selects no row. The last row of each table is its bias.
"""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel, simd

CATEGORY, NUMBER, COUNT = range(3)
"""A category selects the row of its key, or else the input's last row. A number interpolates linearly between
its two adjacent keys. A count above 0 selects one row, and a second weighted by its logarithm."""
LANES = 64
"""Every table's width is a multiple of this."""


class Encoding(NamedTuple):
    """The module's docstring describes the arrays."""

    keys: Array
    starts: Array
    input_types: Array


class Layers(NamedTuple):
    """`run_tabular_network` describes the arrays."""

    input_tables: Array
    hidden_tables: Array
    output_tables: Array


@inline
def _encode_example(
    inputs: Array, r: int, encoding: Encoding, row_indices: Array, weights: Array, count: int
) -> int:
    keys = encoding.keys
    starts = encoding.starts
    input_types = encoding.input_types
    for j in range(len(input_types)):
        value = inputs[r, j]
        index = starts[j]
        last = starts[j + 1] - 1
        if np.isnan(value) or last < index or (input_types[j] == COUNT and value == 0):
            continue
        if input_types[j] == COUNT:
            row_indices[count] = index
            weights[count] = 1
            row_indices[count + 1], weights[count + 1] = last, np.log(np.float32(value))
            count += 1 + (value > 1)
            continue
        size = last - index
        while size > 1:
            index += (size >> 1) * (keys[np.uint64(index + (size >> 1))] <= value)
            size -= size >> 1
        if input_types[j] == CATEGORY:
            row_indices[count] = index if keys[index] == value else last
            weights[count] = 1
            count += 1
        else:
            fraction = min(max((value - keys[index]) / (keys[index + 1] - keys[index]), 0), 1)
            row_indices[count] = index
            weights[count] = 1 - fraction
            count += fraction < 1
            row_indices[count] = index + 1
            weights[count] = fraction
            count += fraction > 0
    row_indices[count] = len(keys)
    weights[count] = 1
    return count + 1


@kernel
def encode_inputs(inputs: Array, encoding: Encoding) -> tuple[Array, Array, Array]:
    """Return the table rows that the inputs select, in CSR form.

    inputs: (examples, inputs).
    encoding: see the module's docstring.

    The result is the row indices (entries,), their weights (entries,), and the offsets (examples + 1,).
    """
    capacity = len(inputs) * (2 * inputs.shape[1] + 1)
    row_indices = np.empty(capacity, np.int64)
    weights = np.empty(capacity, np.float32)
    offsets = np.zeros(len(inputs) + 1, np.int64)
    for r in range(len(inputs)):
        offsets[r + 1] = _encode_example(inputs, r, encoding, row_indices, weights, offsets[r])
    return row_indices[: offsets[-1]], weights[: offsets[-1]], offsets


@kernel
def fill_table_gradient(
    row_indices: Array, weights: Array, offsets: Array, example_grads: Array, out: Array
) -> None:
    """Write the gradient of the first table.

    row_indices, weights: (entries,), as from `encode_inputs`.
    offsets: (examples + 1,), the start of each example's entries.
    example_grads: (examples, width), the gradient of each example's weighted sum of rows.
    out: (table rows, width), receives the gradient.
    """
    width = out.shape[1]
    out[:] = 0
    for r in range(len(example_grads)):
        for column in range(0, width, LANES):
            grad = simd.load(example_grads, r * width + column, LANES)
            for j in range(offsets[r], offsets[r + 1]):
                offset = row_indices[j] * width + column
                simd.store(out, offset, simd.load(out, offset, LANES) + grad * weights[j])


@inline
def _apply_layer(
    tables: Array, member: int, row_indices: Array, weights: Array, count: int, out: Array
) -> None:
    row_count, width = tables.shape[1:]
    for column in range(0, width, LANES):
        start = member * row_count * width + column
        total = simd.load(tables, start + row_indices[0] * width, LANES) * weights[0]
        for j in range(1, count):
            total = (
                total
                + simd.load(tables, start + row_indices[np.uint64(j)] * width, LANES) * weights[np.uint64(j)]
            )
        simd.store(out, column, total)


@inline
def _select_active_units(values: Array, width: int, row_indices: Array, weights: Array) -> int:
    """List the positive `values` and the bias row, and return their number. ReLU zeroes most units."""
    count = 0
    for column in range(0, width, LANES):
        mask = simd.compare_greater(simd.load(values, column, LANES), np.float32(0))
        while mask:
            unit = column + simd.count_trailing_zeros(mask)
            row_indices[np.uint64(count)], weights[np.uint64(count)] = unit, values[np.uint64(unit)]
            mask = mask & (mask - 1)
            count = count + 1
    row_indices[count] = width
    weights[count] = 1
    return count + 1


@kernel
def run_tabular_network(
    inputs: Array, packed_encoding: Packed, packed_layers: Packed, head_offsets: Array, out: Array
) -> None:
    """Write the softmax of each head, averaged over the ensemble's members.

    inputs: (examples, inputs).
    packed_encoding: see the module's docstring.
    packed_layers: each (members, table rows, width). The first has a row per key, and the others a row
        per unit of the previous layer, in each case followed by the bias.
    head_offsets: (heads + 1,), the start of each softmax among the outputs.
    out: (examples, head_offsets[-1]), receives the probabilities.
    """
    encoding = Encoding(*packed_encoding)
    layers = Layers(*packed_layers)
    input_tables = layers.input_tables
    hidden_tables = layers.hidden_tables
    output_tables = layers.output_tables
    max_width = (
        max(input_tables.shape[2], hidden_tables.shape[2], output_tables.shape[2], 2 * inputs.shape[1]) + 1
    )
    row_indices = np.empty(max_width, np.int64)
    row_weights = np.empty(max_width, np.float32)
    active_units = np.empty_like(row_indices)
    activations = np.empty_like(row_weights)
    values = np.empty_like(row_weights)
    for r in range(len(inputs)):
        count = _encode_example(inputs, r, encoding, row_indices, row_weights, 0)
        out[r] = 0
        for member in range(len(input_tables)):
            _apply_layer(input_tables, member, row_indices, row_weights, count, values)
            _apply_layer(
                hidden_tables,
                member,
                active_units,
                activations,
                _select_active_units(values, input_tables.shape[2], active_units, activations),
                values,
            )
            _apply_layer(
                output_tables,
                member,
                active_units,
                activations,
                _select_active_units(values, hidden_tables.shape[2], active_units, activations),
                values,
            )
            for head in range(len(head_offsets) - 1):
                max_logit = values[head_offsets[head]]
                for j in range(np.uint64(head_offsets[head]), np.uint64(head_offsets[head + 1])):
                    max_logit = max(max_logit, values[j])
                for column in range(head_offsets[head] // 8 * 8, head_offsets[head + 1], 8):
                    simd.store(activations, column, simd.exp(simd.load(values, column, 8) - max_logit))
                total = np.float32(0)
                for j in range(np.uint64(head_offsets[head]), np.uint64(head_offsets[head + 1])):
                    total += activations[j]
                scale = np.float32(1) / (total * np.float32(len(input_tables)))
                for j in range(np.uint64(head_offsets[head]), np.uint64(head_offsets[head + 1])):
                    out[r, j] += activations[j] * scale


@kernel
def compute_quantiles(rows: Array, start: int, bins: Array, levels: Array) -> Array:
    """Return (n, levels): quantiles of distributions over bins.

    rows: (n, at least start + bins), with the bins' probabilities from column `start`.
    bins: (bins, points), each bin's quantiles at evenly spaced levels.
    levels: (levels,), increasing cumulative probabilities.
    """
    out = np.empty((len(rows), len(levels)))
    for r in range(len(rows)):
        cumulative_prob = 0.0
        bin_index = 0
        for j in range(len(levels)):
            while bin_index < len(bins) - 1 and cumulative_prob + rows[r, start + bin_index] < levels[j]:
                cumulative_prob = cumulative_prob + rows[r, start + bin_index]
                bin_index = bin_index + 1
            fraction = (levels[j] - cumulative_prob) / max(rows[r, start + bin_index], 1e-30)
            out[r, j] = bins[bin_index, round(fraction * (bins.shape[1] - 1)) if 0 <= fraction < 1 else -1]
    return out
