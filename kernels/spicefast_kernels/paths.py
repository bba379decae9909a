"""Roll out a model's continuations: sampled paths, or weighted sets of paths."""

import numpy as np

from spicefast_kernels import Array, inline, kernel

_HASH_TABLE_SIZE = 1024


@inline
def _mix_bits(x: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def generate_uniforms(seed: int, streams: Array, step: int) -> Array:
    """Return (n,): a uniform random number in [0, 1) for each stream.

    Each depends only on `seed`, its stream and `step`, not on the rest of the batch.

    streams: (n,), integer stream ids.
    """
    out = np.empty(len(streams))
    golden_ratio = np.uint64(0x9E3779B97F4A7C15)
    key = _mix_bits((np.uint64(seed) << np.uint64(32) | np.uint64(step)) + golden_ratio)
    for i in range(len(streams)):
        out[i] = (_mix_bits(key + np.uint64(streams[i]) * golden_ratio) >> np.uint64(11)) * 2.0**-53
    return out


@kernel
def sample_columns(rows: Array, row_indices: Array, uniforms: Array, out: Array) -> None:
    """Write the first column at which a row's cumulative sum exceeds `uniforms[i]` times the row's total.

    rows: (n, columns), probabilities, which need not be normalised.
    row_indices: (samples,), each sample's row.
    uniforms: (samples,), uniform random numbers between 0 and 1.
    out: (samples,), receives the column indices.
    """
    cumulative_sums = np.empty(rows.shape[1])
    for i in range(len(row_indices)):
        if i == 0 or row_indices[i] != row_indices[i - 1]:
            total = 0.0
            for j in range(len(cumulative_sums)):
                total += rows[row_indices[i], j]
                cumulative_sums[j] = total
        threshold = cumulative_sums[-1] * uniforms[i]
        low = 0
        size = len(cumulative_sums)
        while size > 1:
            low += (size >> 1) * (cumulative_sums[low + (size >> 1) - 1] <= threshold)
            size -= size >> 1
        out[i] = low


@kernel
def regroup_samples(state_indices: Array, symbols: Array, eos_id: int) -> tuple[Array, Array, Array, Array]:
    """Group the samples that did not draw `eos_id` into new states, by their state and their symbol.

    state_indices: (samples,), sorted, the state of each sample.
    symbols: (samples,), the symbol that each drew.

    Return the indices of the continuing samples, in the order of their new states, and those new states, each
    (continuing,). Then return each new state's parent state and symbol, each (new states,).
    """
    order = np.empty(len(state_indices), np.int64)
    children = np.empty(len(state_indices), np.int64)
    parents = np.empty(len(state_indices), np.int64)
    added_symbols = np.empty(len(state_indices), np.int32)
    # A hash collision can create a duplicate state, which costs only time.
    hash_table = np.full(_HASH_TABLE_SIZE, -1)
    state_count = 0
    active_count = 0
    for i in range(len(state_indices)):
        if symbols[i] != eos_id:
            child = hash_table[symbols[i] % _HASH_TABLE_SIZE]
            if child < 0 or parents[child] != state_indices[i] or added_symbols[child] != symbols[i]:
                (
                    hash_table[symbols[i] % _HASH_TABLE_SIZE],
                    parents[state_count],
                    added_symbols[state_count],
                ) = state_count, state_indices[i], symbols[i]
                child = state_count
                state_count = state_count + 1
            children[i] = child
            active_count = active_count + 1
    starts = np.zeros(state_count + 1, np.int64)
    new_indices = np.empty(active_count, np.int64)
    for i in range(len(state_indices)):
        if symbols[i] != eos_id:
            starts[children[i] + 1] += 1
    starts = np.cumsum(starts)
    for i in range(len(state_indices)):
        if symbols[i] != eos_id:
            order[starts[children[i]]], new_indices[starts[children[i]]] = i, children[i]
            starts[children[i]] += 1
    return order[:active_count], new_indices, parents[:state_count], added_symbols[:state_count]


@kernel
def expand_weighted_paths(
    rows: Array, weights: Array, root_indices: Array, max_paths: int, min_weight: float, uniform: float
) -> tuple[Array, Array, Array]:
    """Extend each path by each symbol, and resample to about `max_paths` paths per root, without bias.

    Child `j` of path `r` has the weight `weights[r] * rows[r, j]`. A child below its root's threshold is kept
    with a probability proportional to its weight, and then has the threshold as its weight. The threshold is
    `min_weight`, or higher if there are too many children.

    rows: (paths, outputs), next-symbol probabilities.
    weights: (paths,).
    root_indices: (paths,), sorted, the initial state of each path.

    Return the parent, the symbol and the weight of each new path, each (new paths,).
    """
    capacity = (max_paths + 2) * (root_indices[-1] - root_indices[0] + 1) if len(root_indices) else 0
    parents = np.empty(capacity, np.int64)
    symbols = np.empty(capacity, np.int32)
    new_weights = np.empty(capacity)
    start = count = 0
    while start < len(rows):
        stop = start
        total = 0.0
        child_count = 0
        while stop < len(rows) and root_indices[stop] == root_indices[start]:
            for j in range(rows.shape[1]):
                total += weights[stop] * rows[stop, j]
                child_count += rows[stop, j] > 0
            stop += 1
        threshold = max(total / max_paths if child_count > max_paths else 0.0, min_weight)
        residual = uniform * threshold
        for r in range(start, stop):
            for j in range(rows.shape[1]):
                weight = weights[r] * rows[r, j]
                if weight < threshold:
                    residual += weight
                    weight = threshold if residual >= threshold else 0.0
                    residual -= weight
                if weight > 0 and count < capacity:
                    parents[count] = r
                    symbols[count] = j
                    new_weights[count] = weight
                    count += 1
        start = stop
    return parents[:count], symbols[:count], new_weights[:count]
