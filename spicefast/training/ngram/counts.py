"""Every n-gram of a corpus up to some order, with its count, as a trie in flat arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.windows import get_narrowest_dtype
from spicefast.errors import DataError
from spicefast.parallel.threads import Pool
from spicefast_kernels import Array
from spicefast_kernels.ngram import counting

MAX_NGRAMS = 500_000_000
# Sorting takes up to 28 bytes a symbol, so a larger corpus is counted in parts, which are then merged.
_PART = 1 << 23
# With fewer positions, starting a thread costs more than it saves.
_POSITIONS_PER_THREAD = 1 << 16


@dataclass(frozen=True)
class Trie:
    """Nodes are n-grams, sorted by order and then by symbols. Node 0 is the empty one.

    Each sequence is counted between a start marker (id `end + 1`) and an end marker (id `end`). The count of
    the empty n-gram includes every symbol and end marker, and no start marker.
    """

    end: int
    levels: Array
    """The n-grams of order `n` are the nodes from `levels[n]` to `levels[n + 1]`."""
    symbol: Array
    """The last symbol."""
    count: Array
    link: Array
    """The n-gram without its first symbol."""
    parent: Array
    """The n-gram without its last symbol."""

    @property
    def order(self) -> int:
        return len(self.levels) - 2

    @cached_property
    def children(self) -> Array:
        """Below the top order, a node's children are the nodes from `children[i]` to `children[i + 1]`."""
        children = np.zeros(self.levels[-2] + 1, np.int32)
        children[0] = 1
        counting.accumulate_counts(self.parent[1:], children[1:])
        return as_readonly(np.cumsum(children, out=children))

    @cached_property
    def initial_offsets(self) -> list[int]:
        """The first node of each order that begins with the start marker. The rest of that order do too."""
        offsets = [1, int(self.levels[2]) - 1]
        while len(offsets) <= self.order:
            offsets.append(int(self.children[offsets[-1]]))
        return offsets

    def decode_ngram(self, node: int) -> list[int]:
        symbols = []
        while node:
            symbols.append(int(self.symbol[node]))
            node = self.parent[node]
        return symbols[::-1]


def count_ngrams(corpus: Corpus, alphabet_size: int, order: int, threads: int = 1) -> Trie:
    """Count the n-grams of a corpus of at least one sequence, whose ids are below `alphabet_size`."""
    if not len(corpus):
        raise DataError("`corpus` must have at least 1 sequence, got 0.")
    if corpus.bound > alphabet_size:
        raise DataError(
            f"`corpus.bound` must be at most `alphabet_size` ({alphabet_size}), got {corpus.bound}."
        )
    if (token_count := corpus.positions + len(corpus)) >= 2**31:
        raise DataError(
            f"Counting takes up to 2 billion symbols, including 2 markers per sequence, got {token_count:,}. "
            "Use a sample of the sequences."
        )
    # Each thread has its own range in every symbol's bucket.
    threads = max(
        min(threads, min(corpus.positions, _PART) // max(_POSITIONS_PER_THREAD, 4 * alphabet_size)), 1
    )
    with Pool(threads) as pool:
        return _merge_all(
            _count_part(part, alphabet_size, order, pool) for part in corpus.split_by_size(_PART)
        )


def _count_orders(
    text: Array, bucket_sizes: Array, order: int, pool: Pool
) -> Iterator[list[counting.LevelCounts]]:
    """Yield each thread's counts for each order. N-grams are partitioned among threads by first symbol."""
    bucket_starts = np.cumsum(bucket_sizes) - bucket_sizes
    items = np.empty(len(text), np.uint64)
    scratch = np.empty(len(text), np.uint64)
    symbol_threads = np.minimum(
        (bucket_starts + bucket_sizes // 2) * pool.threads // len(text), pool.threads - 1
    )
    split_points = np.searchsorted(symbol_threads, range(pool.threads + 1))
    capacities = bucket_sizes[None]
    if pool.threads > 1:
        counting.count_pairs(
            text, symbol_threads, capacities := np.zeros((pool.threads, len(bucket_sizes)), np.int64)
        )
    starts = bucket_starts + np.cumsum(capacities, axis=0) - capacities
    counting.distribute_positions(text, stops := bucket_starts.copy(), items)
    buckets = counting.Buckets(items, bucket_starts[None], stops[None], np.zeros(1, np.int64))

    def count_partition(thread: int) -> counting.LevelCounts:
        low, high = split_points[thread : thread + 2]
        links, ends = (np.empty(bucket_sizes[low:high].sum(), np.int32) for _ in range(2))
        result = counting.LevelCounts(links, ends, np.empty(high - low, np.int64))
        counting.count_ngrams_of_order(
            text, buckets, low, next_stops[thread], scratch if n < order else scratch[:0], result
        )
        for array in links, ends:
            array.resize(result.bucket_ends.max(initial=0), refcheck=False)
        return result

    for n in range(1, order + 1):  # noqa: B007
        next_stops = starts.copy()
        yield (result := pool.run(count_partition, list(range(pool.threads))))
        node_offsets = np.cumsum([0, *(len(part.links) for part in result[:-1])])
        buckets, scratch = counting.Buckets(scratch, starts, next_stops, node_offsets), buckets.items


def _count_part(corpus: Corpus, end: int, order: int, pool: Pool) -> Trie:
    # `text` is accessed randomly, so a narrower dtype keeps more of it in cache.
    text = np.empty(corpus.positions + len(corpus), get_narrowest_dtype(end + 2))
    symbol_counts = np.zeros(end + 2, np.int64)
    counting.add_boundary_markers(corpus.symbols, corpus.offsets, end, text, symbol_counts)
    counts_by_order = list[list[counting.LevelCounts]]()
    levels = [0, 1]
    for thread_counts in _count_orders(text, symbol_counts, order, pool):
        counts_by_order.append(thread_counts)
        levels.append(_check_node_count(levels[-1] + sum(len(part.links) for part in thread_counts)))
    symbol, count, link, parent = nodes = counting.TrieNodes(
        *(np.empty(levels[-1], np.int32) for _ in range(4))
    )
    symbol[: levels[2]] = [0, *np.flatnonzero(symbol_counts)]
    count[: levels[2]] = [corpus.positions, *symbol_counts[symbol_counts > 0]]
    link[: levels[2]] = parent[: levels[2]] = 0
    for n in range(2, order + 1):
        offset = levels[n]
        for part in counts_by_order.pop(1):
            parent_node = int(parent[offset - 1]) if offset > levels[n] else levels[n - 1] - 1
            counting.append_trie_level(*part, levels[n - 1], offset, parent_node, end, nodes)
            offset += len(part.links)
    return Trie(end, np.array(levels), *map(as_readonly, nodes))


def _merge_all(tries: Iterable[Trie]) -> Trie:
    """Merge tries of similar size, as merge sort does. Adding each to one total would take quadratic time."""
    pending: list[Trie] = []
    for trie in tries:
        while pending and len(pending[-1].symbol) <= 2 * len(trie.symbol):
            trie = _merge(pending.pop(), trie)
        pending.append(trie)
    return reduce(_merge, reversed(pending))


def _merge(a: Trie, b: Trie) -> Trie:
    width = a.end + 2
    # For each input trie, the index of each of its nodes in the merged trie.
    indices = [np.zeros(len(trie.symbol), np.int64) for trie in (a, b)]
    levels = [0, 1]
    columns = [np.array([[0], [a.count[0] + b.count[0]], [0], [0]], np.int32)]
    for n in range(1, a.order + 1):
        inputs = [
            (t, node_map, slice(t.levels[n], t.levels[n + 1]))
            for t, node_map in zip((a, b), indices, strict=True)
        ]
        keys = [node_map[trie.parent[span]] * width + trie.symbol[span] for trie, node_map, span in inputs]
        # A stable sort merges two sorted runs in linear time.
        merged_keys = np.sort(np.concatenate(keys), kind="stable")
        merged_keys = merged_keys[np.diff(merged_keys, prepend=-1) > 0]
        symbol, count, link, parent = column = np.zeros((4, len(merged_keys)), np.int32)
        parent[:], symbol[:] = np.divmod(merged_keys, width)
        for key, (trie, node_map, span) in zip(keys, inputs, strict=True):
            ranks = np.searchsorted(merged_keys, key)
            node_map[span] = levels[-1] + ranks
            count[ranks] += trie.count[span]
            link[ranks] = node_map[trie.link[span]]
        columns.append(column)
        levels.append(_check_node_count(levels[-1] + len(merged_keys)))
    return Trie(a.end, np.array(levels), *map(as_readonly, np.concatenate(columns, axis=1)))


def _check_node_count(node_count: int) -> int:
    if node_count > MAX_NGRAMS:
        raise DataError(
            f"A model can have at most {MAX_NGRAMS:,} distinct n-grams, got at least {node_count:,}. "
            "Lower the order."
        )
    return node_count
