"""Count n-grams one order at a time, by induced sorting.

Given the occurrences of the n-grams in sorted order, distributing each into the bucket of its preceding
symbol sorts the (n + 1)-grams. So an order costs one pass, with no comparison, hash or packed key.
"""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, kernel


class Buckets(NamedTuple):
    """`count_ngrams_of_order` describes the arrays."""

    items: Array
    starts: Array
    stops: Array
    bases: Array


class LevelCounts(NamedTuple):
    """`count_ngrams_of_order` describes the arrays."""

    links: Array
    ends: Array
    bucket_ends: Array


class TrieNodes(NamedTuple):
    """`append_trie_level` describes the arrays."""

    symbol: Array
    counts: Array
    link: Array
    parent: Array


@kernel
def add_boundary_markers(
    symbols: Array, offsets: Array, eos_id: int, text: Array, symbol_counts: Array
) -> None:
    """Copy each sequence to `text`, between the start marker `eos_id + 1` and `eos_id`.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    text: (total_length + 2 * sequences,), receives the marked sequences.
    symbol_counts: (eos_id + 2,), zeroed by the caller. Receives the count of each symbol and marker.
    """
    for i in range(len(offsets) - 1):
        source = symbols[offsets[i] : offsets[i + 1]]
        target = text[offsets[i] + 2 * i :]
        target[0] = eos_id + 1
        for j in range(len(source)):
            target[j + 1] = source[j]
            symbol_counts[np.uint32(source[j])] += 1
        target[len(source) + 1] = eos_id
    symbol_counts[eos_id] = symbol_counts[eos_id + 1] = len(offsets) - 1


@kernel
def distribute_positions(text: Array, stops: Array, items: Array) -> None:
    """Append each position of `text` to the bucket of its symbol.

    text: (positions,), from `add_boundary_markers`.
    stops: (buckets,), the next free index of each bucket in `items`. Updated in place.
    items: (positions,), receives the positions.
    """
    for position in range(len(text)):
        symbol = np.uint32(text[position])
        items[np.uint64(stops[symbol])] = position
        stops[symbol] += 1


@kernel
def count_pairs(text: Array, bucket_threads: Array, counts: Array) -> None:
    """Add to `counts[t, a]` how often symbol `a` precedes a symbol whose bucket belongs to thread `t`.

    text: (positions,), from `add_boundary_markers`.
    bucket_threads: (buckets,), the thread of each symbol's bucket.
    counts: (threads, buckets).
    """
    for position in range(1, len(text)):
        counts[np.uint32(bucket_threads[np.uint32(text[position])]), np.uint32(text[position - 1])] += 1


@kernel
def count_ngrams_of_order(
    text: Array,
    buckets: Buckets,
    first_bucket: int,
    next_stops: Array,
    next_items: Array,
    out: LevelCounts,
) -> None:
    """Number the distinct n-grams in consecutive buckets, and distribute the occurrences of the next order.

    An item is one occurrence, as a uint64. Its high 32 bits number its link, the n-gram without its first
    symbol. Its low 32 bits are its position.

    text: (positions,), from `add_boundary_markers`.
    buckets: items (positions,), starts and stops (threads, buckets), and bases (threads,). Thread `t` wrote
        items `starts[t, b]` to `stops[t, b]` of bucket `b`, and their links count from `bases[t]`.
    next_stops: (buckets,), this thread's next free index of each bucket in `next_items`. Updated in place.
    next_items: (positions,), receives the items of the next order. Empty to skip that.
    out: (links, ends, bucket_ends). The first two have one element per occurrence in these buckets, and
        receive each n-gram's link and the cumulative count of occurrences. `bucket_ends` has one element per
        bucket to process, from `first_bucket`, and receives the cumulative count of n-grams.
    """
    items = buckets.items
    starts = buckets.starts
    stops = buckets.stops
    bases = buckets.bases
    links = out.links
    ends = out.ends
    bucket_ends = out.bucket_ends
    half_bits = np.uint64(32)
    one = np.uint64(1)
    ngram_count = occurrence_count = np.uint64(0)
    for bucket in range(first_bucket, first_bucket + len(bucket_ends)):
        # The start marker, which has the last bucket, has no preceding symbol.
        should_distribute = len(next_items) > 0 and bucket < starts.shape[1] - 1
        for t in range(len(bases)):
            previous_link = np.uint64(1 << 32)
            base = np.uint64(bases[t])
            for item in items[starts[t, bucket] : stops[t, bucket]]:
                link = item >> half_bits
                # Branchless, because whether an n-gram is new is unpredictable.
                ngram_count += np.uint64(link != previous_link)
                previous_link = link
                occurrence_count += one
                links[ngram_count - one] = link + base
                ends[ngram_count - one] = occurrence_count
                if should_distribute:
                    previous_position = (item & np.uint64(0xFFFFFFFF)) - one
                    symbol = np.uint32(text[previous_position])
                    next_items[np.uint64(next_stops[symbol])] = (
                        ngram_count - one
                    ) << half_bits | previous_position
                    next_stops[symbol] += 1
        bucket_ends[bucket - first_bucket] = ngram_count


@kernel
def append_trie_level(
    links: Array,
    ends: Array,
    bucket_ends: Array,
    lower_level_start: int,
    first_node: int,
    parent_node: int,
    eos_id: int,
    nodes: TrieNodes,
) -> None:
    """Write n-grams of one order above 1 to the trie's arrays, starting at `first_node`.

    The next lower order starts at node `lower_level_start`. Adjacent n-grams share a parent when they share a
    bucket and their links share a parent. Every node of the lower order is a parent, in sequence, unless it
    ends with `eos_id`. The first parent here is the next one after `parent_node`.

    links, ends: (ngrams,), from `count_ngrams_of_order`.
    bucket_ends: (buckets,), from the same call.
    nodes: the trie's symbol, count, link and parent, each (nodes,).
    """
    symbol = nodes.symbol
    count = nodes.counts
    link = nodes.link
    parent = nodes.parent
    start = 0
    occurrence_count = 0
    for stop in bucket_ends:
        previous_link_parent = -1
        for j in range(start, stop):
            node = np.uint64(first_node + j)
            suffix = np.uint64(lower_level_start + links[j])
            parent_node += parent[suffix] != previous_link_parent
            previous_link_parent = parent[suffix]
            while symbol[np.uint64(parent_node)] == eos_id:
                parent_node += 1
            symbol[node], count[node] = symbol[suffix], ends[j] - occurrence_count
            link[node] = suffix
            parent[node] = parent_node
            occurrence_count = ends[j]
        start = stop


@kernel
def accumulate_counts(values: Array, counts: Array) -> None:
    """Increment `counts[value]` for each of `values`.

    values: (n,), non-negative integers below `bins`.
    counts: (bins,).
    """
    for value in values:
        counts[np.uint32(value)] += 1
