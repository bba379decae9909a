"""Query an interpolated n-gram model, stored as a trie.

Node 0 is the empty context. Contexts are the nodes below the highest order. The arrays are:

children: (contexts + 1,). A node's children are `children[node]` to `children[node + 1]`, sorted by symbol.
symbol: (nodes,), the last symbol of each n-gram.
link: (contexts,), the suffix link: the node of the n-gram without its first symbol.
prob: (nodes,), the probability of the last symbol, given the parent as context.
backoff: (contexts,). A symbol without a child has its probability under the link, times this weight.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.simd import prefetch

# Lower bound on probabilities, so that a long backoff chain cannot underflow. Symbols that reach it tie.
MIN_PROB = np.float32(1e-30)
# Above `_CACHED` contexts the trie exceeds the CPU cache, so `_PREFETCHED` rows are prefetched together.
_CACHED = 1 << 16
_PREFETCHED = 32


class Trie(NamedTuple):
    """The module's docstring describes the arrays. Contexts from `first_full_context` on have full length."""

    children: Array
    symbol: Array
    link: Array
    order: int
    first_full_context: int
    initial_context: int
    eos_id: int


class Rankings(NamedTuple):
    """`slots` has each context's row in `ids` and `values`, or -1. Those are (rankings, at least k)."""

    slots: Array
    ids: Array
    values: Array


class MatchStates(NamedTuple):
    """`track_approximate_matches` describes the arrays."""

    contexts: Array
    confidences: Array


@inline
def _find_child(children: Array, symbol: Array, node: int, target_symbol: int, eos_id: int) -> int:
    """Return the child of `node` for `target_symbol`, or 0."""
    low = np.int64(children[np.uint64(node)])
    size = children[np.uint64(node + 1)] - low
    if size >= eos_id and symbol[np.uint64(low + target_symbol)] == target_symbol:
        return low + target_symbol  # type: ignore[return-value]
    if size == 0:
        return 0
    while size > 1:
        half = size >> 1
        low += half * (symbol[np.uint64(low + half)] <= target_symbol)
        size -= half
    return low if symbol[np.uint64(low)] == target_symbol else 0  # type: ignore[return-value]


@inline
def _advance_context(
    children: Array,
    symbol: Array,
    link: Array,
    first_full_context: int,
    eos_id: int,
    node: int,
    next_symbol: int,
) -> tuple[int, int]:
    """Return the longest known context after `next_symbol`, and how many leading symbols it dropped."""
    child = dropped_count = 0
    if next_symbol < eos_id:
        if node >= first_full_context:
            node = link[np.uint64(node)]
            dropped_count = 1
        child = _find_child(children, symbol, node, next_symbol, eos_id)
        while child == 0 and node != 0:
            node = link[np.uint64(node)]
            dropped_count = dropped_count + 1
            child = _find_child(children, symbol, node, next_symbol, eos_id)
    return child, dropped_count


@kernel
def find_contexts(
    symbols: Array, offsets: Array, min_prefix_lengths: Array, packed_trie: Packed, out: Array
) -> None:
    """Write the longest known context of each prefix.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    packed_trie: see the module's docstring.
    out: (rows,), receives the context nodes.
    """
    trie = Trie(*packed_trie)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    first_full_context = trie.first_full_context
    initial_context = trie.initial_context
    eos_id = trie.eos_id
    if order == 1:
        out[:] = 0
        return
    if len(out) == len(min_prefix_lengths) and len(link) > _CACHED:
        for block_start in range(0, len(out), _PREFETCHED):
            nodes = out[block_start : block_start + _PREFETCHED]
            ends = offsets[block_start + 1 :]
            for r in range(len(nodes)):
                nodes[r] = initial_context if min_prefix_lengths[block_start + r] < order - 1 else 0
            for distance in range(order - 1, 0, -1):
                for node in nodes:
                    prefetch(symbol, children[np.uint64(node)])
                    prefetch(children, link[np.uint64(node)])
                for r in range(len(nodes)):
                    if distance <= min_prefix_lengths[block_start + r]:
                        nodes[r] = _advance_context(
                            children,
                            symbol,
                            link,
                            first_full_context,
                            eos_id,
                            nodes[r],
                            symbols[ends[r] - distance],
                        )[0]
                        prefetch(children, nodes[r])
                        prefetch(link, nodes[r])
        return
    row = 0
    for i in range(len(min_prefix_lengths)):
        sequence_start = offsets[i]
        stop = offsets[i + 1]
        first_output = sequence_start + min_prefix_lengths[i]
        start = max(first_output - order + 1, sequence_start)
        node = initial_context if min_prefix_lengths[i] < order - 1 else 0
        for position in range(start, stop):
            if position >= first_output:
                out[row] = node
                row += 1
            node = _advance_context(
                children, symbol, link, first_full_context, eos_id, node, symbols[np.uint64(position)]
            )[0]
        out[row] = node
        row += 1


@kernel
def continue_contexts(
    symbols: Array,
    offsets: Array,
    min_prefix_lengths: Array,
    packed_trie: Packed,
    initial_contexts: Array,
    out: Array,
) -> None:
    """Like `find_contexts`, but each sequence continues from a given context.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    packed_trie: see the module's docstring.
    initial_contexts: (sequences,), the context node before each sequence.
    out: (rows,), receives the context nodes.
    """
    trie = Trie(*packed_trie)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    first_full_context = trie.first_full_context
    eos_id = trie.eos_id
    row = 0
    for i in range(len(min_prefix_lengths)):
        node = initial_contexts[i]
        for position in range(offsets[i], offsets[i + 1] + 1):
            if position >= offsets[i] + min_prefix_lengths[i]:
                out[row] = node
                row += 1
            if position < offsets[i + 1] and order > 1:
                node = _advance_context(
                    children, symbol, link, first_full_context, eos_id, node, symbols[np.uint64(position)]
                )[0]


@kernel
def advance_contexts(contexts: Array, next_symbols: Array, packed_trie: Packed) -> Array:
    """Return (rows,): the longest known context after one more symbol.

    contexts: (rows,), context nodes.
    next_symbols: (rows,), the symbol id to append to each context.
    packed_trie: see the module's docstring.
    """
    trie = Trie(*packed_trie)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    first_full_context = trie.first_full_context
    eos_id = trie.eos_id
    out = np.zeros(len(contexts), np.int32)
    for r in range(len(contexts) if order > 1 else 0):
        out[r] = _advance_context(
            children, symbol, link, first_full_context, eos_id, contexts[r], next_symbols[r]
        )[0]
    return out


@kernel
def track_approximate_matches(
    symbols: Array,
    offsets: Array,
    min_prefix_lengths: Array,
    trie: Trie,
    prob: Array,
    decay: float,
    initial_states: MatchStates,
    out: MatchStates,
) -> None:
    """Like `continue_contexts`, but replace a symbol unseen in its context by the most probable child.

    A state has an exact context, an approximate context, and a confidence in the latter: the moving average
    of matches, multiplied by `decay` at each step. The exact context replaces the approximate one whenever
    its confidence, `1 - decay**depth`, is at least as high. The model's order must be above 1.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    trie, prob: see the module's docstring.
    initial_states: contexts (sequences, 3) and confidences (sequences,). The three columns are the exact
        context, its length and the approximate context.
    out: contexts (rows, 3) and confidences (rows,), which receive the states.
    """
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    first_full_context = trie.first_full_context
    eos_id = trie.eos_id
    initial_contexts = initial_states.contexts
    initial_confidences = initial_states.confidences
    contexts = out.contexts
    confidences = out.confidences
    row = 0
    for i in range(len(min_prefix_lengths)):
        exact_node = initial_contexts[i, 0]
        depth = initial_contexts[i, 1]
        node = initial_contexts[i, 2]
        confidence = initial_confidences[i]
        for position in range(offsets[i], offsets[i + 1] + 1):
            if position >= offsets[i] + min_prefix_lengths[i]:
                contexts[row, 0] = exact_node
                contexts[row, 1] = depth
                contexts[row, 2] = node
                confidences[row] = confidence
                row += 1
            if position == offsets[i + 1]:
                break
            next_symbol = symbols[position]
            exact_node, dropped_count = _advance_context(
                children, symbol, link, first_full_context, eos_id, exact_node, next_symbol
            )
            depth = depth - dropped_count + 1 if exact_node else 0
            context = link[node] if node >= first_full_context else node
            node = _find_child(children, symbol, context, next_symbol, eos_id) if next_symbol < eos_id else 0
            confidence = confidence * decay + (1 - decay) * (node != 0)
            if node == 0:
                for child in range(children[context], children[context + 1]):
                    if symbol[child] < eos_id and (node == 0 or prob[child] > prob[node]):
                        node = child
            if node == 0 or 1 - decay**depth >= confidence - 1e-7:
                node = exact_node
                confidence = 1 - decay**depth


@inline
def _interpolate_row(
    row: Array, lower_order_row: Array, node: int, trie: Trie, prob: Array, backoff: Array
) -> None:
    """Write the distribution of `node` to `row`, given that of its link in `lower_order_row`."""
    children = trie.children
    symbol = trie.symbol
    weight = backoff[np.uint64(node)]
    for j in range(len(row)):
        row[j] = max(lower_order_row[j] * weight, MIN_PROB)
    for child in range(np.uint64(children[np.uint64(node)]), np.uint64(children[np.uint64(node + 1)])):
        if symbol[child] < len(row):
            row[np.uint32(symbol[child])] = prob[child]


@kernel
def fill_distributions(contexts: Array, packed_trie: Packed, prob: Array, backoff: Array, out: Array) -> None:
    """Write the next-symbol distribution of each context.

    contexts: (rows,), context nodes.
    packed_trie, prob, backoff: see the module's docstring.
    out: (rows, outputs), receives the probabilities.
    """
    trie = Trie(*packed_trie)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    chain = np.empty(order, np.int32)
    unigrams = np.empty(out.shape[1], np.float32)
    prefetch_nodes = np.empty(_PREFETCHED, np.int32)
    for r in range(len(contexts)):
        if r % _PREFETCHED == 0 and len(link) > _CACHED:
            # Fetch the next rows' chains a link at a time.
            count = min(_PREFETCHED, len(contexts) - r)
            prefetch_nodes[:count] = contexts[r : r + count]
            for _ in range(order - 1):
                for node in prefetch_nodes[:count]:
                    prefetch(children, node)
                    prefetch(link, node)
                    prefetch(backoff, node)
                for j in range(count):
                    prefetch(symbol, children[np.uint64(prefetch_nodes[j])])
                    prefetch(prob, children[np.uint64(prefetch_nodes[j])])
                    prefetch_nodes[j] = link[np.uint64(prefetch_nodes[j])]
        depth = 0
        chain[0] = contexts[r]
        while chain[depth]:
            chain[depth + 1] = link[chain[depth]]
            depth += 1
        row = out[r]
        if r == 0:
            unigrams[:] = prob[0]
            _interpolate_row(unigrams, unigrams, 0, trie, prob, backoff)
        for j in range(len(row) * (depth == 0)):
            row[j] = unigrams[j]
        for level in range(depth - 1, -1, -1):
            if level == depth - 1:
                _interpolate_row(row, unigrams, chain[level], trie, prob, backoff)
            else:
                _interpolate_row(row, row, chain[level], trie, prob, backoff)


@kernel
def fill_likelihoods(
    contexts: Array, targets: Array, packed_trie: Packed, prob: Array, backoff: Array, out: Array
) -> None:
    """Write the probability that `fill_distributions` would give each target, or 0 for an unknown symbol.

    contexts: (rows,), context nodes.
    targets: (rows,), symbol ids.
    packed_trie, prob, backoff: see the module's docstring.
    out: (rows,), receives the probabilities.
    """
    trie = Trie(*packed_trie)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    eos_id = trie.eos_id
    chain = np.empty(order, np.int32)
    for r in range(len(contexts)):
        if targets[r] > eos_id:
            out[r] = 0
            continue
        node = contexts[r]
        depth = 0
        child = _find_child(children, symbol, node, targets[r], eos_id + 1)
        while child == 0:
            chain[depth] = node
            depth += 1
            if node == 0:
                break
            node = link[np.uint64(node)]
            child = _find_child(children, symbol, node, targets[r], eos_id + 1)
        probability = max(prob[np.uint64(child)], MIN_PROB)
        for level in range(depth - 1, -1, -1):
            probability = max(probability * backoff[np.uint64(chain[level])], MIN_PROB)
        out[r] = probability


@kernel
def compute_cumulative_masses(trie: Trie, prob: Array, backoff: Array) -> Array:
    """Return (nodes,): the cumulative sum over siblings of the probability that is not due to backoff.

    trie, prob, backoff: see the module's docstring.
    """
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    eos_id = trie.eos_id
    out = np.zeros(len(prob), np.float32)
    for node in range(len(link)):
        total = 0.0
        for child in range(children[node], children[node + 1]):
            if symbol[child] <= eos_id:
                lower_order_node = (
                    _find_child(children, symbol, link[node], symbol[child], eos_id + 1) if node else 0
                )
                total += max(prob[child] - np.float64(backoff[node]) * prob[lower_order_node], 0.0)
            out[child] = total
    return out


@kernel
def sample_from_contexts(
    contexts: Array, uniforms: Array, trie: Trie, backoff: Array, cumulative_masses: Array
) -> Array:
    """Return (rows,): one sampled symbol id per context.

    It samples among the context's children or else backs off, so the cost does not grow with the alphabet.

    contexts: (rows,), context nodes.
    uniforms: (rows,), uniform random numbers between 0 and 1.
    trie, backoff: see the module's docstring.
    cumulative_masses: (nodes,), from `compute_cumulative_masses`.
    """
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    eos_id = trie.eos_id
    out = np.empty(len(contexts), np.int32)
    for r in range(len(contexts)):
        node = contexts[r]
        uniform = uniforms[r]
        while True:
            low = children[np.uint64(node)]
            high = children[np.uint64(node + 1)] - 1
            children_mass = np.float64(cumulative_masses[np.uint64(high)]) if high >= low else 0.0
            uniform *= children_mass + backoff[np.uint64(node)]
            if uniform < children_mass:
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (
                        (middle + 1, high)
                        if cumulative_masses[np.uint64(middle)] <= uniform
                        else (low, middle)
                    )
                out[r] = min(symbol[np.uint64(low)], eos_id)
                break
            uniform = (uniform - children_mass) / max(backoff[np.uint64(node)], MIN_PROB)
            if node == 0:
                out[r] = min(int(uniform * (eos_id + 1)), eos_id)
                break
            node = link[np.uint64(node)]
    return out


@inline
def _insert_sorted(ids: Array, values: Array, r: int, rank: int, new_id: int, value: Any) -> None:
    """Insert an entry into row `r` at index `rank`, or earlier if it outranks the preceding entries."""
    while rank and (
        value > values[r, rank - 1] or (value == values[r, rank - 1] and new_id < ids[r, rank - 1])
    ):
        ids[r, rank], values[r, rank] = ids[r, rank - 1], values[r, rank - 1]
        rank -= 1
    ids[r, rank] = new_id
    values[r, rank] = value


@kernel
def _fill_tied_ids(ids: Array, kept_count: int) -> None:
    """Fill `ids[kept_count:]` with the lowest unused ids, which rank first among those tied at `MIN_PROB`."""
    next_id = 0
    for j in range(kept_count, len(ids)):
        while next_id in ids[:kept_count]:
            next_id += 1
        ids[j] = next_id
        next_id += 1


@kernel
def fill_top_k(
    contexts: Array,
    packed_trie: Packed,
    prob: Array,
    backoff: Array,
    packed_precomputed: Packed,
    ids: Array,
    values: Array,
) -> None:
    """Write the k most probable symbols of each context.

    They are among its children and the top k of its link, so the cost does not grow with the alphabet.

    contexts: (rows,), context nodes.
    packed_trie, prob, backoff: see the module's docstring.
    packed_precomputed: the finished rankings of some contexts.
    ids, values: (rows, k), receive the symbol ids and their probabilities, in descending probability.
    """
    trie = Trie(*packed_trie)
    precomputed = Rankings(*packed_precomputed)
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    order = trie.order
    eos_id = trie.eos_id
    slots = precomputed.slots
    precomputed_ids = precomputed.ids
    precomputed_values = precomputed.values
    k = ids.shape[1]
    chain = np.empty(order, np.int32)
    prefetch_nodes = np.empty(_PREFETCHED, np.int32)
    for r in range(len(contexts)):
        if r % _PREFETCHED == 0 and len(link) > _CACHED:
            # Fetch the next rows' chains a link at a time.
            count = min(_PREFETCHED, len(contexts) - r)
            for j in range(count):
                prefetch_nodes[j] = contexts[r + j]
            while count:
                for node in prefetch_nodes[:count]:
                    prefetch(children, node)
                    prefetch(slots, node)
                    prefetch(link, node)
                    prefetch(backoff, node)
                pending_count = 0
                for node in prefetch_nodes[:count]:
                    prefetch(symbol, children[np.uint64(node)])
                    prefetch(prob, children[np.uint64(node)])
                    prefetch(precomputed_ids, slots[np.uint64(node)] * precomputed_ids.shape[1])
                    prefetch(precomputed_values, slots[np.uint64(node)] * precomputed_ids.shape[1])
                    prefetch_nodes[pending_count] = link[np.uint64(node)]
                    pending_count += (slots[np.uint64(node)] < 0) & (node != 0)
                count = pending_count
        node = contexts[r]
        depth = 0
        slot = slots[np.uint64(node)]
        while slot < 0:
            chain[depth] = node
            depth += 1
            if node == 0:
                break
            node = link[np.uint64(node)]
            slot = slots[np.uint64(node)]
        if slot >= 0:
            for j in range(k):
                ids[r, j], values[r, j] = (
                    precomputed_ids[np.uint64(slot), j],
                    precomputed_values[np.uint64(slot), j],
                )
        else:
            for j in range(k):
                ids[r, j], values[r, j] = j, prob[0]
        for level in range(depth - 1, -1, -1):
            node = chain[level]
            weight = backoff[np.uint64(node)]
            previous_value = np.float32(2)
            has_tie = False
            for j in range(k):
                values[r, j] = value = max(values[r, j] * weight, MIN_PROB)
                previous_value, has_tie = value, has_tie | (value == previous_value)
            # Scaling can round two entries to the same value. The lower id must then rank first.
            for j in range(k if has_tie else 0):
                _insert_sorted(ids, values, r, j, ids[r, j], values[r, j])
            if values[r, k - 1] == MIN_PROB:
                _fill_tied_ids(ids[r], int(np.argmax(values[r] == MIN_PROB)))
            for child in range(children[np.uint64(node)], children[np.uint64(node + 1)]):
                child_symbol = symbol[np.uint64(child)]
                value = prob[np.uint64(child)]
                if value < values[r, k - 1] or child_symbol > eos_id:
                    continue
                rank = 0
                while rank < k - 1 and ids[r, rank] != child_symbol:
                    rank += 1
                if ids[r, rank] == child_symbol or value > values[r, rank] or child_symbol < ids[r, rank]:
                    _insert_sorted(ids, values, r, rank, child_symbol, value)


@kernel
def gather_count_statistics(contexts: Array, targets: Array, trie: Trie, count: Array, out: Array) -> None:
    """Write the counts that determine each prediction, so that discounts can be tuned without the trie.

    contexts: (rows,), context nodes.
    targets: (rows,), symbol ids.
    trie: see the module's docstring.
    count: (nodes,), the count of each n-gram.
    out: (rows, order, 5), zeroed by the caller. `out[row, n]` stays zero if the context of length `n` is
        unknown. Otherwise it receives the target's count, the context's total count, and the numbers of its
        children with a count of 1, 2, and 3 or more.
    """
    children = trie.children
    symbol = trie.symbol
    link = trie.link
    eos_id = trie.eos_id
    # For each context, 1 + the row that already holds its sums, or 0.
    source_rows = np.zeros(len(children), np.int32)
    for r in range(len(contexts)):
        depth = 0
        node = contexts[r]
        while node:
            depth = depth + 1
            node = link[node]
        node = contexts[r]
        for n in range(depth, -1, -1):
            if source_rows[node]:
                for j in range(1, 5):
                    out[r, n, j] = out[source_rows[node] - 1, n, j]
            else:
                source_rows[node] = r + 1
                for child in range(children[node], children[node + 1]):
                    if count[child]:
                        out[r, n, 1] += count[child]
                        out[r, n, 1 + min(count[child], 3)] += 1
            child = _find_child(children, symbol, node, targets[r], eos_id + 1)
            out[r, n, 0] = count[child] if child else 0
            node = link[node]
