"""The time steps of an LSTM. For large batches, the caller computes the recurrent matrix product.

Sequences with a common prefix share its steps: each step has one node per distinct prefix.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.networks.int8 import PackedWeights, multiply_quantized
from spicefast_kernels.simd import load, maximum, minimum, store, to_float32

LANES = 16


class LstmStates(NamedTuple):
    """`lengths` is (rows,), and the others are (rows, units)."""

    lengths: Array
    hidden: Array
    cells: Array


class QuantizedLstm(NamedTuple):
    """`apply_lstm_gates` describes the last three arrays."""

    weights: PackedWeights
    factors: Array
    table: Array
    positions: Array


@inline
def _copy_row(target: Array, target_row: int, source: Array, source_row: int) -> None:
    width = source.shape[1]
    for j in range(0, width, LANES):
        store(target, target_row * width + j, load(source, source_row * width + j, LANES))


@kernel
def expand_prefix_nodes(
    symbols: Array,
    cursors: Array,
    length: int,
    node_states: LstmStates,
    out_hidden: Array,
    out_cells: Array,
    scratch: Array,
    parent_hidden: Array,
) -> tuple[int, int]:
    """Output the states of the prefixes of `length`, and move each unfinished sequence to a child node.

    Return the numbers of children and of unfinished sequences.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    cursors: (sequences, 5), the longest first. The columns are the sequence's start in `symbols`, its length,
        the minimum prefix length to output, the row of `out` that length 0 would have, and its node, which is
        updated in place.
    node_states: a row for each node.
    out_hidden, out_cells: (rows, units). The cells may have no rows, to skip them.
    scratch: (3, at least 4 * sequences). Rows 0 and 1 receive each child's parent node and symbol.
    parent_hidden: (at least sequences, units), receives the hidden vector of each child's parent.
    """
    parents = scratch[0]
    child_symbols = scratch[1]
    slots = scratch[2]
    hidden = node_states.hidden
    cells = node_states.cells
    table_size = 2
    while table_size < 2 * len(cursors):
        table_size *= 2
    slots[:table_size] = -1
    child_count = 0
    active_count = 0
    mask = np.uint64(table_size - 1)
    for i in range(len(cursors)):
        parent = cursors[i, 4]
        if length >= cursors[i, 2]:
            _copy_row(out_hidden, cursors[i, 3] + length, hidden, parent)
            if len(out_cells):
                _copy_row(out_cells, cursors[i, 3] + length, cells, parent)
        if length == cursors[i, 1]:
            continue
        active_count = active_count + 1
        symbol = symbols[cursors[i, 0] + length]
        slot = (
            (np.uint64(parent) << np.uint64(24) ^ np.uint64(symbol)) * np.uint64(0x9E3779B97F4A7C15)
        ) >> np.uint64(40) & mask
        while slots[slot] >= 0 and (parents[slots[slot]] != parent or child_symbols[slots[slot]] != symbol):
            slot = (slot + np.uint64(1)) & mask
        if slots[slot] < 0:
            slots[slot] = child_count
            parents[child_count] = parent
            child_symbols[child_count] = symbol
            _copy_row(parent_hidden, child_count, hidden, parent)
            child_count += 1
        cursors[i, 4] = slots[slot]
    return child_count, active_count


@inline
def _approximate_tanh(x: Any) -> tuple[Any, Any]:
    """Return the numerator and denominator of a rational approximation of tanh, accurate to 2e-6."""
    x = minimum(maximum(x, -7.0), 7.0)
    square = x * x
    numerator = ((square * 3.9937514e-06 + 0.00229267844) * square + 0.123217101) * square + 1.0
    return x * numerator, ((square * 0.000143937021 + 0.0211498989) * square + 0.456543726) * square + 1.0


@kernel
def apply_lstm_gates(
    products: Array,
    factors: Array,
    start: int,
    scratch: Array,
    table: Array,
    positions: Array,
    packed_parent_states: Packed,
    packed_child_states: Packed,
) -> None:
    """Compute the states of the child nodes from index `start`.

    A gate's input is its product times its factor, plus the symbol's and the position's rows.
    The gates are input, output, forget and cell. The first three are halved, because sigmoid(x) is
    (1 + tanh(x / 2)) / 2. A uint8 hidden vector has scale 1 / 127 and zero point 128.

    products: (n, 4 * units), the hidden vector of each child's parent times the recurrent weights.
    factors: (4 * units,), the scale of each column of `products`.
    scratch: (at least 2, at least children). Rows 0 and 1 hold each child's parent node and symbol.
    table: (inputs, 4 * units), by symbol.
    positions: (positions, 4 * units), whose last row also applies to all later positions.
    packed_parent_states: a row for each parent.
    packed_child_states: a row for each child. Rows `start` to `start + n` are written.
    """
    parent_states = LstmStates(*packed_parent_states)
    child_states = LstmStates(*packed_child_states)
    lengths = parent_states.lengths
    cells = parent_states.cells
    new_lengths = child_states.lengths
    hidden = child_states.hidden
    new_cells = child_states.cells
    unit_count = cells.shape[1]
    scale, zero_point = (127.0, 128.5) if hidden.itemsize == 1 else (1.0, 0.0)
    for r in range(len(products)):
        child = start + r
        product_offset = r * 4 * unit_count
        symbol_offset = scratch[1, child] * 4 * unit_count
        parent_offset = scratch[0, child] * unit_count
        new_lengths[child] = lengths[scratch[0, child]] + 1
        position_offset = min(new_lengths[child], len(positions) - 1) * 4 * unit_count
        for j in range(0, unit_count, LANES):
            i, i_denominator = _approximate_tanh(
                _load_preactivation(
                    products, factors, product_offset, table, symbol_offset, positions, position_offset, j
                )
            )
            f, f_denominator = _approximate_tanh(
                _load_preactivation(
                    products,
                    factors,
                    product_offset,
                    table,
                    symbol_offset,
                    positions,
                    position_offset,
                    j + 2 * unit_count,
                )
            )
            g, g_denominator = _approximate_tanh(
                _load_preactivation(
                    products,
                    factors,
                    product_offset,
                    table,
                    symbol_offset,
                    positions,
                    position_offset,
                    j + 3 * unit_count,
                )
            )
            retained = (f + f_denominator) / f_denominator * load(cells, parent_offset + j, LANES)
            store(
                new_cells,
                child * unit_count + j,
                (retained + (i + i_denominator) * g / (i_denominator * g_denominator)) * 0.5,
            )
    # A separate pass, because one long dependency chain would keep the CPU from overlapping iterations.
    for r in range(len(products)):
        child = start + r
        product_offset = r * 4 * unit_count
        symbol_offset = scratch[1, child] * 4 * unit_count
        position_offset = min(new_lengths[child], len(positions) - 1) * 4 * unit_count
        for j in range(0, unit_count, LANES):
            o, o_denominator = _approximate_tanh(
                _load_preactivation(
                    products,
                    factors,
                    product_offset,
                    table,
                    symbol_offset,
                    positions,
                    position_offset,
                    j + unit_count,
                )
            )
            c, c_denominator = _approximate_tanh(load(new_cells, child * unit_count + j, LANES))
            store(
                hidden,
                child * unit_count + j,
                (o + o_denominator) * c / (o_denominator * c_denominator) * (scale / 2) + zero_point,
            )


@inline
def _load_preactivation(
    products: Array,
    factors: Array,
    product_offset: int,
    table: Array,
    symbol_offset: int,
    positions: Array,
    position_offset: int,
    j: int,
) -> Any:
    return (
        to_float32(load(products, product_offset + j, LANES)) * load(factors, j, LANES)
        + load(table, symbol_offset + j, LANES)
        + load(positions, position_offset + j, LANES)
    )


@kernel
def run_quantized_lstm(
    symbols: Array,
    offsets: Array,
    min_prefix_lengths: Array,
    packed_model: Packed,
    packed_initial_states: Packed,
    out_hidden: Array,
    out_cells: Array,
) -> None:
    """Run all steps of each sequence in turn, in int8, including the product. This is faster for a few.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    packed_initial_states: a row for each sequence, or one that they share.
    out_hidden, out_cells: (rows, units). The cells may have no rows, to skip them.
    """
    model = QuantizedLstm(*packed_model)
    initial_states = LstmStates(*packed_initial_states)
    weights = model.weights
    factors = model.factors
    table = model.table
    positions = model.positions
    unit_count = out_hidden.shape[1]
    row = 0
    products = np.empty((1, 4 * unit_count), np.int32)
    scratch = np.zeros((2, 1), np.int32)
    for i in range(len(min_prefix_lengths)):
        state_row = slice(i % len(initial_states.lengths), i % len(initial_states.lengths) + 1)
        lengths = initial_states.lengths[state_row].copy()
        hidden = initial_states.hidden[state_row].copy()
        cells = initial_states.cells[state_row].copy()
        state = LstmStates(lengths, hidden, cells)[:]
        for position in range(offsets[i], offsets[i + 1] + 1):
            if position >= offsets[i] + min_prefix_lengths[i]:
                _copy_row(out_hidden, row, hidden, 0)
                if len(out_cells):
                    _copy_row(out_cells, row, cells, 0)
                row += 1
            if position == offsets[i + 1]:
                break
            multiply_quantized(hidden, weights, products)
            scratch[1, 0] = symbols[position]
            apply_lstm_gates(products, factors, 0, scratch, table, positions, state, state)
