"""The forward pass of a sparse standard hidden Markov model, with one sequence in each SIMD lane.

Within one sequence each step depends on the last, and the active states vary. Here every lane processes every
arc. The sums run in the same order as in `forward.run_forward_pass`, so the results are bit-identical.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.simd import absolute, load, minimum, store, transpose, zero_unless_above

LANES = 32


class ArcsByTarget(NamedTuple):
    """`compute_final_states` describes the arrays."""

    indptr: Array
    sources: Array
    probs: Array
    emissions: Array


@inline
def _load_row(array: Array, i: int) -> Any:
    return load(array, i * LANES, LANES)


@kernel
def compute_final_states(
    symbols: Array,
    offsets: Array,
    order: Array,
    model: ArcsByTarget,
    skip_threshold: float,
    last_symbols: Array,
    weights: Array,
) -> None:
    """Write the state after each sequence, in the form of `forward.run_forward_pass`.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    order: (sequences,), the sequence indices by increasing length.
    model: indptr (states + 1,), sources (arcs,), probs (arcs,) and emissions (alphabet + 1, states). Arcs
        `indptr[j]` to `indptr[j + 1]` lead to state `j`, and source `states` is the initial state. The rows
        of the emissions are padded, and the last is zero, for an unknown symbol.
    last_symbols, weights: (sequences,) and (sequences, states), which receive the states. The last symbol
        is -1 if the sequence is empty or its state vanishes.
    """
    indptr = model.indptr
    sources = model.sources
    arc_probs = model.probs
    emissions = model.emissions
    state_count = len(indptr) - 1
    unk_id = len(emissions) - 1
    active_weights = np.empty((state_count + 1, LANES), np.float32)
    state = np.empty((state_count + 8, LANES), np.float32)
    norms = np.empty((8, LANES), np.float32)
    min_norms = np.empty(LANES, np.float32)
    starts = np.empty(LANES, np.int64)
    lengths = np.empty(LANES, np.int64)
    emission_offsets = np.zeros(LANES, np.int64)
    zero = _load_row(np.zeros(LANES, np.float32), 0)
    for group_start in range(0, len(order), LANES):
        group = order[group_start : group_start + LANES]
        finished_count = 0
        for lane, i in enumerate(group):
            starts[lane], lengths[lane] = offsets[i], offsets[i + 1] - offsets[i]
            last_symbols[i], finished_count = -1, finished_count + (lengths[lane] == 0)
        active_weights[:] = 0
        state[:] = 0
        min_norms[:] = 1
        active_weights[state_count] = 1
        for t in range(lengths[len(group) - 1]):
            for lane in range(np.uint64(finished_count), np.uint64(len(group))):
                emission_offsets[lane] = (
                    min(symbols[np.uint64(starts[lane] + t)], unk_id) * emissions.shape[1]
                )
            for j in range(0, state_count, 8):
                for lane in range(0, LANES, 8):
                    transpose(emissions, emission_offsets, lane, j, state)
            for j in range(8):
                store(norms, j * LANES, zero)
            for j in range(state_count):
                total = zero
                for arc in range(np.uint64(indptr[j]), np.uint64(indptr[j + 1])):
                    total = total + _load_row(active_weights, sources[arc]) * arc_probs[arc]
                total = total * _load_row(state, j)
                store(state, j * LANES, total)
                store(norms, (j & 7) * LANES, _load_row(norms, j & 7) + absolute(total))
            for half in 4, 2, 1:
                for j in range(half):
                    store(norms, j * LANES, _load_row(norms, j) + _load_row(norms, j + half))
            store(min_norms, 0, minimum(_load_row(norms, 0), _load_row(min_norms, 0)))
            scale = (zero + 1) / _load_row(norms, 0)
            for j in range(state_count):
                store(
                    active_weights, j * LANES, zero_unless_above(_load_row(state, j) * scale, skip_threshold)
                )
            store(active_weights, state_count * LANES, zero)
            store(norms, 0, scale)
            while finished_count < len(group) and lengths[finished_count] == t + 1:
                if min_norms[finished_count] > 1e-30:
                    last_symbols[group[finished_count]] = symbols[starts[finished_count] + t]
                    for j in range(state_count):
                        weights[group[finished_count], j] = (
                            state[j, finished_count] * norms[0, finished_count]
                        )
                finished_count += 1
