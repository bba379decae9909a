"""The forward pass of weighted automata and hidden Markov models, and the E step that builds on it.

After symbol `a`, only the columns from `spans[a, 0]` to `spans[a, 1]` of the transitions can be reached.
States of negligible weight are skipped, so every product here is a weighted sum of a few rows of a flat
matrix. It is computed in whole SIMD vectors, so matrices are padded with `pad_rows`, and emissions are zero
past their span.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.simd import (
    absolute,
    compare_greater,
    copy_aligned,
    count_trailing_zeros,
    load,
    reduce_sum,
    splat,
    store,
)

# Probability mass that is spread uniformly over the outputs, so that none has probability 0.
PROB_FLOOR = 1e-7
# Sentinels for a state's last symbol: the state is the `start` or the `restart` vector.
START_MARKER = -1
_RESTART_MARKER = -2
_LANES = 8
# The widths of the vectors that cover a row, widest first. 64 floats fill eight AVX2 registers.
_VECTOR_WIDTHS = (64, 32, 16, _LANES)


class PaddedAutomaton(NamedTuple):
    """`run_forward_pass` describes the arrays."""

    start: Array
    transitions: Array
    emissions: Array
    readout: Array
    mass: Array
    restart: Array


class Arcs(NamedTuple):
    """`run_forward_pass` describes the arrays."""

    indptr: Array
    columns: Array
    values: Array
    leaks: Array


def pad_rows(matrix: Array) -> Array:
    """Return a float32 copy whose rows are vector-aligned, with padding for a load past the last column."""
    columns = matrix.shape[-1]
    out = copy_aligned(
        np.broadcast_to(np.float32(0), (*matrix.shape[:-1], (columns + 15) // _LANES * _LANES))
    )
    out[..., :columns] = matrix
    return out


def pad_emissions(emissions: Array, spans: Array) -> Array:
    return pad_rows(emissions * (np.arange(emissions.shape[1]) < spans[:, 1:2] - spans[:, :1]))


@intrinsic  # type: ignore[untyped-decorator]
def _sum_rows(
    _: Any, out: Any, width: Any, matrix: Any, base: Any, rows: Any, weights: Any, count: Any
) -> Any:
    """Set `out[:width]` to the sum of `weights[k] * matrix[base + rows[k]:][:width]`, for k below `count`.

    LLVM keeps a loop's running vector in memory. Written as wide vectors, it stays in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, matrix, rows, weights = (
            context.make_array(signature.args[n])(context, builder, args[n]).data for n in (0, 2, 4, 5)
        )
        base = args[3]
        count = args[6]
        index_type = args[1].type
        column = index_type(0)
        width = builder.add(args[1], index_type(_LANES - 1))
        for lanes in _VECTOR_WIDTHS:
            vector_type = ir.VectorType(ir.FloatType(), lanes)
            vector_count = builder.udiv(builder.sub(width, column), index_type(lanes))
            accumulator = cgutils.alloca_once(builder, vector_type)
            with cgutils.for_range(builder, vector_count) as vector_loop:
                offset = builder.add(column, builder.mul(vector_loop.index, index_type(lanes)))
                builder.store(vector_type(None), accumulator)
                with cgutils.for_range(builder, count) as loop:
                    row, weight = (builder.load(builder.gep(x, [loop.index])) for x in (rows, weights))
                    address = builder.gep(matrix, [builder.add(builder.add(base, offset), row)])
                    values = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=4)
                    product = builder.fmul(splat(builder, weight, lanes), values, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator
                    )
                out_address = builder.bitcast(builder.gep(out, [offset]), vector_type.as_pointer())
                builder.store(builder.load(accumulator), out_address, align=4)
            column = builder.add(column, builder.mul(vector_count, index_type(lanes)))

    index_type = types.intp
    return types.void(out, index_type, matrix, index_type, rows, weights, index_type), generate


@inline
def _apply_emissions(state: Array, width: int, emissions: Array, offset: Any) -> Any:
    """Multiply `state` by the row of `emissions` at flat index `offset`, and return its L1 norm."""
    magnitudes = absolute(load(emissions, offset, _LANES)) * 0
    for j in range(0, width, _LANES):
        vector = load(state, j, _LANES) * load(emissions, offset + j, _LANES)
        store(state, j, vector)
        magnitudes = magnitudes + absolute(vector)
    return reduce_sum(magnitudes)


@inline
def _select_active_states(
    state: Array,
    width: int,
    scale: Any,
    skip_threshold: float,
    first_row: int,
    stride: int,
    rows: Array,
    weights: Array,
) -> int:
    """Scale `state`, and return the number of entries whose magnitude is above `skip_threshold`.

    Their values are written to `weights`, and the flat offsets of their matrix rows to `rows`.
    """
    count = np.uint64(0)
    for block_start in range(0, width, 64):
        bits = 0
        for j in range(0, min(width - block_start, 64), _LANES):
            vector = load(state, block_start + j, _LANES) * scale
            store(state, block_start + j, vector)
            bits |= compare_greater(absolute(vector), skip_threshold) << j
        while bits:
            j = block_start + count_trailing_zeros(bits)
            rows[count], weights[count] = (first_row + j) * stride, state[np.uint64(j)]
            count += np.uint64(1)
            bits &= bits - 1
    return np.int64(count)  # type: ignore[return-value]


@kernel
def run_forward_pass(
    symbols: Array,
    offsets: Array,
    min_prefix_lengths: Array,
    packed_automaton: Packed,
    packed_arcs: Packed,
    spans: Array,
    signed: bool,
    skip_threshold: float,
    initial_symbols: Array,
    initial_weights: Array,
    out_symbols: Array,
    out_weights: Array,
    out: Array,
) -> None:
    """For each prefix, write its next-symbol distribution to `out`, or else its state.

    Reading `a` multiplies the state by `transitions[a]` and then by `emissions[a]`. If either array has
    length 1, all symbols share it. If the state vanishes, or the prefix's weight turns negative and `signed`
    is false, the symbol is read from `restart` instead. An unknown symbol sets the state to `restart`.
    Entries below `skip_threshold` times the state's L1 norm are skipped.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    packed_automaton: these six arrays, with shapes before `pad_rows`:
        start: (states,), the initial state.
        transitions: (alphabet or 1, states, states).
        emissions: (at least alphabet, or 1, max_width), by index within the symbol's span.
        readout: (states, outputs). A state times this scores the next symbols.
        mass: (states,). A state times this is the prefix's weight.
        restart: (states,), the fallback state.
    packed_arcs: `Arcs`, with no rows where unused. `leaks` is (alphabet, states), padded,
        and `leaks[a]` is added to the product with `transitions[a]`. The others, which require `leaks`, are
        a CSR form that replaces `transitions`: `indptr` is (alphabet, states + 1), and indexes `columns` and
        `values`, which are (nonzeros,) plus padding.
    spans: (alphabet, 2), the start and stop of the states that each symbol can reach.
    initial_symbols, initial_weights: each state's last symbol (sequences,), and the weights in its span
        (sequences, max_width). With no rows, each sequence begins at `start`.
    out_symbols, out_weights: the same with one row per prefix, or no rows to write `out` instead.
    out: (rows, outputs), or no rows if the states are written.
    """
    automaton = PaddedAutomaton(*packed_automaton)
    arcs = Arcs(*packed_arcs)
    start = automaton.start
    transitions = automaton.transitions
    emissions = automaton.emissions
    readout = automaton.readout
    mass = automaton.mass
    restart = automaton.restart
    (_, state_count, stride) = transitions.shape
    output_count = out.shape[1]
    one = np.float32(1)
    transition_stride = state_count * stride if len(transitions) > 1 else 0
    emission_stride = emissions.shape[1] if len(emissions) > 1 else 0
    state = np.zeros(stride, np.float32)
    scores = np.empty(readout.shape[1], np.float32)
    indptr = arcs.indptr
    columns = arcs.columns
    values = arcs.values
    leaks = arcs.leaks
    row_stride = 1 if len(indptr) else stride
    max_arc_count = _LANES
    for a in range(len(indptr)):
        max_arc_count = max(max_arc_count, indptr[a, -1] - indptr[a, 0] + _LANES)
    arc_targets = np.empty(max_arc_count, np.uint32)
    arc_weights = np.empty(max_arc_count, np.float32)
    rows = np.empty(stride, np.int64)
    score_rows = np.empty(stride, np.int64)
    weights = np.empty(stride, np.float32)
    zero = load(state, 0, _LANES)
    row = 0
    for i in range(len(min_prefix_lengths)):
        last_symbol = initial_symbols[i] if len(initial_symbols) else START_MARKER
        span_start = 0
        width = state_count
        if last_symbol < 0:
            for j in range(0, state_count, _LANES):
                store(
                    state,
                    j,
                    load(start, j, _LANES) if last_symbol == START_MARKER else load(restart, j, _LANES),
                )
        else:
            span_start = spans[last_symbol, 0]
            width = spans[last_symbol, 1] - spans[last_symbol, 0]
            store(state, (width - 1) & -_LANES, zero)
            for j in range(width):
                state[j] = initial_weights[i, j]
        count = _select_active_states(
            state, width, one, skip_threshold, span_start, row_stride, rows, weights
        )
        first_output = offsets[i] + min_prefix_lengths[i]
        stop = offsets[i + 1]
        for position in range(offsets[i], stop + 1):
            if position >= first_output and len(out_symbols):
                out_symbols[row] = last_symbol
                for j in range(width if last_symbol >= 0 else 0):
                    out_weights[row, j] = state[j]
                row += 1
            elif position >= first_output:
                _select_active_states(
                    state, width, one, skip_threshold, span_start, len(scores), score_rows, weights
                )
                _sum_rows(scores, output_count, readout, 0, score_rows, weights, count)
                score_sums = zero
                for j in range(0, output_count, _LANES):
                    vector = load(scores, j, _LANES)
                    vector = vector + absolute(vector)
                    store(scores, j, vector)
                    score_sums = score_sums + vector
                if 1e-30 < reduce_sum(score_sums) < 1e30:
                    scale = np.float32(1 - PROB_FLOOR) / reduce_sum(score_sums)
                    floor = np.float32(PROB_FLOOR / output_count)
                    for j in range(output_count):
                        out[row, j] = scores[j] * scale + floor
                else:
                    out[row] = 1 / output_count
                row += 1
            if position == stop:
                break
            symbol = np.uint32(symbols[np.uint64(position)])
            attempt_count = 0
            while True:
                if symbol < len(spans) and attempt_count < 2:
                    span_start = spans[symbol, 0]
                    width = spans[symbol, 1] - spans[symbol, 0]
                    if len(indptr):
                        arc_count = 0
                        # Storing whole vectors and overwriting the excess avoids a branch on row length.
                        for k in range(count):
                            arc = indptr[symbol, np.uint64(rows[k])]
                            arc_stop = indptr[symbol, np.uint64(rows[k] + 1)]
                            while True:
                                store(arc_targets, arc_count, load(columns, arc, _LANES))
                                store(arc_weights, arc_count, load(values, arc, _LANES) * weights[k])
                                arc_count = arc_count + min(arc_stop - arc, _LANES)
                                arc = arc + _LANES
                                if arc >= arc_stop:
                                    break
                        for j in range(0, width, _LANES):
                            store(state, j, load(leaks, symbol * stride + j, _LANES))
                        for k in range(arc_count):
                            state[arc_targets[k]] += arc_weights[k]
                    else:
                        _sum_rows(
                            state,
                            width,
                            transitions,
                            symbol * transition_stride + span_start,
                            rows,
                            weights,
                            count,
                        )
                        for j in range(0, width * (len(leaks) > 0), _LANES):
                            store(state, j, load(state, j, _LANES) + load(leaks, symbol * stride + j, _LANES))
                    state_norm = _apply_emissions(state, width, emissions, symbol * emission_stride)
                    if 1e-30 < state_norm < 1e30 and (signed or _dot(state, width, mass, span_start) > 0):
                        count = _select_active_states(
                            state,
                            width,
                            one / state_norm,
                            skip_threshold,
                            span_start,
                            row_stride,
                            rows,
                            weights,
                        )
                        last_symbol = np.int32(symbol)
                        break
                for j in range(0, state_count, _LANES):
                    store(state, j, load(restart, j, _LANES))
                last_symbol = _RESTART_MARKER
                span_start = 0
                width = state_count
                attempt_count = attempt_count + 1
                count = _select_active_states(
                    state, width, one, skip_threshold, span_start, row_stride, rows, weights
                )
                if symbol >= len(spans) or attempt_count == 2:
                    break


@inline
def _dot(vector: Array, width: int, matrix: Array, offset: int) -> Any:
    product = load(vector, 0, _LANES) * load(matrix, offset, _LANES)
    for j in range(_LANES, width, _LANES):
        product = product + load(vector, j, _LANES) * load(matrix, offset + j, _LANES)
    return reduce_sum(product)


@kernel
def accumulate_expected_counts(
    stream: Array,
    starts: Array,
    stops: Array,
    transitions: Array,
    emissions: Array,
    spans: Array,
    skip_threshold: float,
    transition_counts: Array,
    emission_counts: Array,
) -> float:
    """Run the E step on segments of `stream`, and return their log-likelihood.

    States with a probability below `skip_threshold` are skipped.

    stream: (positions,), symbol ids.
    starts, stops: (segments,), the bounds of each segment in `stream`.
    transitions: (states, columns), padded with `pad_rows`. The last row is each segment's initial state.
    emissions: (outputs, max_width), padded likewise.
    spans: (outputs, 3), the start and stop of the columns that each symbol can reach, and the row of the
        first of those states.
    transition_counts: shaped like the transitions, or empty to skip the backward pass and both counts.
        Accumulates the expected counts of transitions, divided by the transitions' probabilities.
    emission_counts: shaped like the emissions. Accumulates their expected counts.
    """
    max_length = np.max(stops - starts)
    (state_count, stride) = transitions.shape
    max_width = emissions.shape[1]
    flat_transitions = transitions.reshape(-1)
    flat_counts = transition_counts.reshape(-1)
    # Entries `indptr[t]` to `indptr[t + 1]` are the active states before symbol t.
    indptr = np.empty(max_length + 2, np.int64)
    scales = np.empty(max_length, np.float32)
    active_states = np.empty(max_length * max_width + 1, np.int64)
    alpha = np.empty(max_length * max_width + 1, np.float32)
    state = np.empty(max_width, np.float32)
    beta = np.empty(max_width, np.float32)
    rows = np.empty(max_width, np.int64)
    weights = np.empty(max_width, np.float32)
    columns = np.empty(max_width, np.uint64)
    emitted_beta = np.zeros(max_width, np.float32)
    indptr[0] = 0
    indptr[1] = 1
    active_states[0] = state_count - 1
    alpha[0] = 1
    log_likelihood = 0.0
    for segment in range(len(starts)):
        start = starts[segment]
        length = stops[segment] - starts[segment]
        count = 1
        rows[0] = (state_count - 1) * stride
        weights[0] = 1
        for t in range(length):
            symbol = np.uint32(stream[np.uint64(start + t)])
            span_start = spans[symbol, 0]
            width = spans[symbol, 1] - spans[symbol, 0]
            _sum_rows(state, width, flat_transitions, span_start, rows, weights, count)
            probability = max(
                _apply_emissions(state, width, emissions, symbol * max_width), np.float32(1e-30)
            )
            scales[t] = scale = np.float32(1) / probability
            log_likelihood += np.log(probability)
            count = _select_active_states(
                state, width, scale, skip_threshold, spans[symbol, 2], 1, rows, weights
            )
            current_start = np.uint64(indptr[t + 1])
            indptr[t + 2] = indptr[t + 1] + count
            for k in range(np.uint64(count)):
                active_states[current_start + k], alpha[current_start + k] = rows[k], weights[k]
                rows[k] *= stride
        beta[:] = 1
        for t in range(length - 1 if len(transition_counts) else -1, -1, -1):
            symbol = np.uint32(stream[np.uint64(start + t)])
            span_start = spans[symbol, 0]
            width = spans[symbol, 1] - spans[symbol, 0]
            first_row = spans[symbol, 2]
            current_start = np.uint64(indptr[t + 1])
            count = indptr[t + 2] - indptr[t + 1]
            previous_start = np.uint64(indptr[t])
            for k in range(np.uint64(count)):
                column = columns[k] = np.uint64(active_states[current_start + k] - first_row)
                emission_counts[symbol, column] += alpha[current_start + k] * beta[k]
                emitted_beta[column] = beta[k] * emissions[symbol, column] * scales[t]
            for i in range(current_start - previous_start):
                offset = active_states[previous_start + i] * stride + span_start
                weight = alpha[previous_start + i]
                # With few active states, a scalar loop over them is faster than SIMD over the row.
                if count * _LANES < width:
                    previous_beta = np.float32(0)
                    for k in range(np.uint64(count)):
                        index = np.uint64(offset) + columns[k]
                        previous_beta += flat_transitions[index] * emitted_beta[columns[k]]
                        flat_counts[index] += weight * emitted_beta[columns[k]]
                else:
                    previous_beta = _dot(emitted_beta, width, flat_transitions, offset)
                    for j in range(0, width, _LANES):
                        store(
                            flat_counts,
                            offset + j,
                            load(flat_counts, offset + j, _LANES) + load(emitted_beta, j, _LANES) * weight,
                        )
                beta[i] = previous_beta
            for k in range(np.uint64(count)):
                emitted_beta[columns[k]] = 0
    return log_likelihood
