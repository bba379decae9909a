"""Find the nearest neighbours of a window in the training text, and predict by a vote of their next symbols.

An `Index` has:

text: (length,), the sequences, each followed by EOS, with `WINDOW` more EOS on either side.
order: (positions,), positions in `text`, sorted by key.
keys: (ceil(positions / STRIDE),), every `STRIDE`th key in that order.

A key packs the symbols before a position, the latest in the highest bits, so adjacent positions in `order`
share the longest contexts. Looking up the key from `lag` symbols earlier, and advancing its neighbours by
`lag`, finds the matches that a recent mismatch would hide.

`Matches` has:

masks: (rows, max_neighbours), with a bit for each symbol in which the neighbour agrees with the window.
next_symbols: (rows, max_neighbours), the symbol after each neighbour.
counts: (rows,), the number of neighbours.
lengths: (rows,), the number of symbols in the window.

`Weights` has:

factors: (4, 256). A neighbour's weight is the product of `factors[i, byte i of its mask]`.
null: (WINDOW + 1,), the weight of the uniform distribution, by the number of symbols in the window.
substitutions: (outputs, outputs padded to a multiple of `LANES`), or (0, 0) for none. A vote for `a` is
    distributed according to `substitutions[a]`.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.simd import compare_equal, count_trailing_zeros, load, prefetch, store

WINDOW = 32
STRIDE = 4
LANES = 8
# This many windows are searched together, so that their cache misses overlap.
_PREFETCH_ROWS = 16


class Index(NamedTuple):
    """The module's docstring describes the arrays."""

    text: Array
    order: Array
    keys: Array
    bits_per_symbol: int
    eos_id: int


class Matches(NamedTuple):
    """The module's docstring describes the arrays."""

    masks: Array
    next_symbols: Array
    counts: Array
    lengths: Array


class Weights(NamedTuple):
    """The module's docstring describes the arrays."""

    factors: Array
    null: Array
    substitutions: Array


@inline
def _advance_key(key: int, symbol: int, bits: int, eos_id: int) -> int:
    return (key >> bits if symbol != eos_id else 0) | ((symbol + 1) & ((1 << bits) - 1)) << (63 - bits)


@kernel
def fill_keys(text: Array, bits: int, eos_id: int, out: Array) -> None:
    """Write the key of each position of `text`, with `bits` bits per symbol.

    text: (length,), symbol ids.
    out: (length,) int64, receives the keys.
    """
    key = 0
    for position in range(len(text)):
        out[position] = key
        key = _advance_key(key, text[position], bits, eos_id)


@kernel
def find_neighbours(
    windows: Array,
    packed_index: Packed,
    lags: Array,
    width: int,
    excluded_positions: Array,
    packed_matches: Packed,
) -> None:
    """Find `width` neighbours of each window at lag 0, and at each other lag that leaves two symbols.

    windows: (rows, WINDOW), the last symbol ids, oldest first, padded on the left with EOS.
    packed_index: see the module's docstring.
    lags: (lags,), increasing from 0.
    excluded_positions: (rows,), a position in `text` that each window must not match, or empty.
    packed_matches: receives the result, where `max_neighbours` is `len(lags) * width`.
    """
    index = Index(*packed_index)
    matches = Matches(*packed_matches)
    text = index.text
    order = index.order
    keys = index.keys
    bits = index.bits_per_symbol
    eos_id = index.eos_id
    masks = matches.masks
    next_symbols = matches.next_symbols
    counts = matches.counts
    lengths = matches.lengths
    width = min(width, len(order))
    max_queries = _PREFETCH_ROWS * len(lags)
    query_keys = np.empty(max_queries, np.int64)
    lows = np.empty(max_queries, np.int64)
    window_keys = np.empty(WINDOW, np.int64)
    narrow_window = np.empty(WINDOW, text.dtype)
    window_query_counts = np.empty(_PREFETCH_ROWS, np.int64)
    for start in range(0, len(windows), _PREFETCH_ROWS):
        stop = min(start + _PREFETCH_ROWS, len(windows))
        query_count = 0
        for r in range(start, stop):
            window = load(windows, r * WINDOW, WINDOW)
            padding = count_trailing_zeros(~compare_equal(window, window * 0 + eos_id))
            lengths[r] = WINDOW - padding
            key = 0
            first_query = query_count
            for t in range(max(padding - 1, 0), WINDOW):
                window_keys[t] = key = _advance_key(key, windows[r, t], bits, eos_id)
            for lag in lags:
                if lag == 0 or lag + 1 < lengths[r]:
                    query_keys[query_count] = window_keys[WINDOW - 1 - lag]
                    lows[query_count] = 0
                    query_count += 1
            window_query_counts[r - start] = query_count - first_query
        remaining = len(keys)
        while remaining > 1:
            half = remaining >> 1
            for q in range(query_count):
                lows[q] += half & -np.int64(keys[np.uint64(lows[q] + half)] < query_keys[q])
            remaining -= half
        for q in range(query_count):
            lows[q] = min(max(lows[q] * STRIDE + (STRIDE - width) // 2 + 1, 0), len(order) - width)
            for j in range(0, width + 15, 16):
                prefetch(order, lows[q] + j)
        q = 0
        for r in range(start, stop):
            store(narrow_window, 0, load(windows, r * WINDOW, WINDOW))
            window_vector = load(narrow_window, 0, WINDOW)
            count = np.uint64(0)
            valid_mask = -1 << max(WINDOW - 1 - lengths[r], 0)
            excluded_position = excluded_positions[r] if len(excluded_positions) else -1
            for lag in lags[: window_query_counts[r - start]]:
                for j in range(np.uint64(lows[q]), np.uint64(lows[q] + width)):
                    position = order[j] + lag
                    masks[r, count] = (
                        compare_equal(window_vector, load(text, position - WINDOW, WINDOW)) & valid_mask
                    )
                    next_symbols[r, count] = text[np.uint64(position)]
                    count += np.uint64(position != excluded_position)
                q += 1
            counts[r] = count


@inline
def _compute_neighbour_weight(factors: Array, mask: Any) -> Any:
    low = factors[0, np.uint8(mask)] * factors[1, np.uint8(mask >> 8)]
    return low * (factors[2, np.uint8(mask >> 16)] * factors[3, np.uint8(mask >> 24)])


@kernel
def fill_vote_distributions(packed_matches: Packed, packed_weights: Packed, out: Array) -> None:
    """Write the next-symbol distribution of each window.

    packed_matches, packed_weights: see the module's docstring.
    out: (rows, outputs), receives the probabilities.
    """
    matches = Matches(*packed_matches)
    weights = Weights(*packed_weights)
    masks = matches.masks
    next_symbols = matches.next_symbols
    counts = matches.counts
    lengths = matches.lengths
    factors = weights.factors
    null = weights.null
    substitutions = weights.substitutions
    output_count = out.shape[1]
    stride = substitutions.shape[1]
    votes = np.empty(output_count, np.float32)
    substituted_votes = np.empty(stride, np.float32)
    for r in range(len(out)):
        votes[:] = 0
        total = uniform_weight = null[lengths[r]]
        for c in range(counts[r]):
            weight = _compute_neighbour_weight(factors, masks[r, c])
            votes[np.uint32(next_symbols[r, c])] += weight
            total += weight
        for j in range(0, stride, LANES):
            vector = load(substitutions, j, LANES) * votes[0]
            for a in range(1, output_count):
                vector = vector + load(substitutions, a * stride + j, LANES) * votes[a]
            store(substituted_votes, j, vector)
        scale = np.float32(1) / total
        uniform_weight = uniform_weight / np.float32(output_count)
        row = substituted_votes if stride else votes
        for j in range(output_count):
            out[r, j] = (row[j] + uniform_weight) * scale


@kernel
def add_gradient(
    rows: Array,
    matches: Matches,
    targets: Array,
    output_count: int,
    weights: Weights,
    gradient: Weights,
) -> float:
    """Return the negative log-likelihood of `rows`, and add its gradient with respect to the log weights.

    rows: (batch,), row indices into `matches` and `targets`.
    matches, weights: see the module's docstring.
    targets: (windows,), the symbol after each window.
    gradient: shaped like `weights`, but without the padding of `substitutions`.
    """
    masks = matches.masks
    next_symbols = matches.next_symbols
    counts = matches.counts
    lengths = matches.lengths
    factors = weights.factors
    null = weights.null
    substitutions = weights.substitutions
    neighbour_weights = np.empty(masks.shape[1])
    target_weights = np.empty(masks.shape[1])
    loss = 0.0
    for r in rows:
        total = uniform_weight = np.float64(null[lengths[r]])
        target_total = uniform_weight / output_count
        for c in range(counts[r]):
            neighbour_weights[c], next_symbol = (
                _compute_neighbour_weight(factors, masks[r, c]),
                next_symbols[r, c],
            )
            target_fraction = (
                substitutions[next_symbol, targets[r]] if len(substitutions) else next_symbol == targets[r]
            )
            target_weights[c] = neighbour_weights[c] * target_fraction
            total = total + neighbour_weights[c]
            target_total = target_total + target_weights[c]
        loss -= np.log(target_total / total)
        gradient.null[lengths[r]] += uniform_weight / total - uniform_weight / output_count / target_total
        for c in range(counts[r]):
            for i in range(4):
                gradient.factors[i, np.uint8(masks[r, c] >> 8 * i)] += (
                    neighbour_weights[c] / total - target_weights[c] / target_total
                )
            if len(substitutions):
                gradient.substitutions[next_symbols[r, c], targets[r]] -= target_weights[c] / target_total
    return loss
