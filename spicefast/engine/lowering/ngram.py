"""N-gram models, as in `spicefast_kernels.ngram.backoff`.

A trie traversal would need a graph node for each symbol and each comparison. Instead, one cumulative sum
hashes every suffix of a prefix, and one binary search finds them all among the contexts' hashes.
"""

import itertools
from dataclasses import replace

import numpy as np

from spicefast.data.windows import get_narrowest_dtype
from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.tensor import Tensor, concatenate, look_up, search_sorted, where
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.predictors.ngram import NGramModel
from spicefast.predictors.states import States
from spicefast_kernels import Array
from spicefast_kernels.ngram.backoff import MIN_PROB

# The dense table (contexts x outputs) has as many entries as there are n-grams, clamped to this range.
MIN_DENSE_ENTRIES = 1 << 20
MAX_DENSE_ENTRIES = 1 << 24
# A context with at most this many children never gets a dense row.
_MIN_SPARSE_CHILDREN = 2
# Stands for the logarithm of a back-off weight of 0.
_LOG_ZERO = -200.0


class _ContextIndex:
    """Finds the contexts that are suffixes of a prefix.

    The hash of a context is the sum of a random number for each (distance from its end, symbol). A suffix
    collides with another context with probability `contexts / 2**bits`, where `bits` is 59 up to order 17.
    """

    def __init__(self, model: NGramModel) -> None:
        self._vocabulary = model.vocabulary
        levels = model.arrays["levels"]
        self.depth = max(int(np.count_nonzero(np.diff(levels[1:-1]))), 1)
        self._bits = 63 - (self.depth - 1).bit_length() - (self.depth == 1)
        # A context that ends with END is never reached.
        nodes = 1 + np.flatnonzero(model.arrays["symbol"][1 : levels[-2]] != model.vocabulary.eos_id)
        for seed in itertools.count():
            shape = self.depth, model.vocabulary.input_size
            self._terms = np.random.default_rng(seed).integers(1 << self._bits, size=shape)
            hashes = self._hash_contexts(model)[nodes]
            order = np.argsort(hashes)
            # The first key is a sentinel, which stands for the root.
            self._keys = np.append(-1, hashes[order])
            if np.diff(self._keys).all():
                break
        self._nodes = np.append(0, nodes[order]).astype(np.int32)

    def _hash_contexts(self, model: NGramModel) -> Array:
        levels, children, link = (model.arrays[name] for name in ("levels", "children", "link"))
        hashes = np.zeros(len(link), np.int64)
        first_symbols = model.arrays["symbol"][levels[1] : levels[2]]
        for length in range(1, min(self.depth + 1, model.order)):
            level = slice(levels[length], levels[length + 1])
            hashes[level] = hashes[link[level]] + self._terms[length - 1, first_symbols]
            first_symbols = first_symbols.repeat(np.diff(children[level.start : level.stop + 1]))
        return hashes % (1 << self._bits)

    def find_contexts(self, prefixes: Prefixes) -> Tensor:
        """Return int32 (batch, depth): the node of each suffix from length 1 up, or 0 if it is no context."""
        boundary = self._vocabulary.eos_id
        # In the trie, the start mark has the id that the unknown symbol has in a prefix. No context has END.
        terms = self._terms[:, [*range(boundary), boundary + 1, boundary]]
        window = prefixes.read_window(self.depth, newest_first=True)
        term_indices = window + np.arange(self.depth) * terms.shape[1]
        hashes = look_up(terms.ravel(), term_indices).cumsum() % (1 << self._bits)

        bucket_count = 1 << (len(self._keys) // 4).bit_length()
        bucket_size = (1 << self._bits) // bucket_count
        bucket_starts = np.searchsorted(self._keys, np.arange(bucket_count) * bucket_size) - 1
        last_index = len(self._keys) - 1
        max_span = int(np.diff(bucket_starts, append=last_index).max())
        keys = prefixes.graph.add_constant(self._keys)
        low = look_up(bucket_starts.astype(np.int32), hashes / bucket_size)
        indices = search_sorted(keys, hashes, low, last_index, max_span)
        return where(keys.take(indices).equals(hashes), look_up(self._nodes, indices), 0)


def lower_ngram(model: NGramModel, prefixes: Prefixes) -> Tensor:
    index = _ContextIndex(model)
    return _interpolate(model, prefixes, index.find_contexts(prefixes), index.depth)


def _interpolate(model: NGramModel, prefixes: Prefixes, chain: Tensor, depth: int) -> Tensor:
    """Return the distribution after `chain`, which is (batch, depth) nodes from the shortest context up.

    A context with many children is dense: it has a precomputed row, and so have its suffixes. The result is
    the longest dense context's row times the back-off weights of the sparse contexts, overwritten by their
    children. A longer context's entry is never below a shorter one's, so a maximum picks the right one.
    """
    children, symbol, prob = (model.arrays[name] for name in ("children", "symbol", "prob"))
    outputs = model.vocabulary.output_size
    child_counts = np.diff(children)
    max_children = _choose_max_children(child_counts, outputs, len(prob))
    is_dense = child_counts > max_children
    is_dense[0] = True
    dense_nodes = np.flatnonzero(is_dense).astype(np.int32)
    with np.errstate(divide="ignore"):
        log_backoff = np.maximum(np.log(model.arrays["backoff"]), _LOG_ZERO) * ~is_dense
    prefixes.require_row_width(max(outputs, depth * max_children))

    log_weights = look_up(log_backoff, chain)
    dense_row_table = (np.cumsum(is_dense) - 1) * is_dense
    dense_rows = look_up(dense_row_table.astype(get_narrowest_dtype(len(dense_nodes))), chain).astype(
        "float32"
    )
    rows = look_up(
        model.predict_proba(States(contexts=dense_nodes)), dense_rows.max(keepdims=False).astype("int32")
    )
    rows = rows * log_weights.sum_rows(depth).exp()

    ranks = np.arange(max_children)
    sparse_counts = (child_counts * ~is_dense).astype(get_narrowest_dtype(max_children + 1))
    is_child = look_up(sparse_counts, chain).astype("int32").unsqueeze() > ranks
    child_nodes = (look_up(children, chain).unsqueeze() + ranks).clip(high=len(prob) - 1)
    weights = log_weights.cumsum(exclusive=1, reverse=1).exp().unsqueeze()
    values = where(is_child, look_up(prob, child_nodes) * weights, 0)
    ids = look_up(np.minimum(symbol, outputs - 1).astype(get_narrowest_dtype(outputs)), child_nodes).astype(
        "int32"
    )
    shape = -1, depth * max_children
    return rows.put_along_rows(ids.reshape(*shape), values.reshape(*shape), "max").clip(low=float(MIN_PROB))


def _choose_max_children(child_counts: Array, outputs: int, ngram_count: int) -> int:
    """Return the smallest number of children above which all contexts' rows fit in the dense table."""
    row_count = int(np.clip(ngram_count, MIN_DENSE_ENTRIES, MAX_DENSE_ENTRIES)) // outputs
    contexts_above = len(child_counts) - np.cumsum(np.bincount(child_counts))
    return max(int(np.argmax(contexts_above <= row_count)), _MIN_SPARSE_CHILDREN)


def lower_approximate_match(expert: ApproximateMatchNGram, prefixes: Prefixes) -> Tensor:
    """As `backoff.track_approximate_matches` and `ApproximateMatchNGram.predict_proba`."""
    model = expert.model
    graph = prefixes.graph
    index = _ContextIndex(model)
    boundary = model.vocabulary.eos_id
    levels = model.arrays["levels"]
    start_node = int(levels[2]) - 1
    children, symbol, link = (graph.add_constant(model.arrays[x]) for x in ("children", "symbol", "link"))
    best_children = graph.add_constant(_find_best_children(model))

    def follow_symbol(offsets: Tensor, node: Tensor, confidence: Tensor) -> list[Tensor]:
        lengths = (offsets + 1).clip(low=0)
        consumed = replace(prefixes, ends=prefixes.ends - prefixes.lengths + lengths, lengths=lengths)
        chain = index.find_contexts(consumed)
        exact_depth = (chain > 0).astype("int32").sum()
        exact_node = chain.take_along_rows((exact_depth - 1).clip(low=0))
        exact_confidence = look_up(1 - expert.decay ** np.arange(index.depth + 1), exact_depth)

        input_symbol = prefixes.read_symbols(offsets)
        context = where(node >= int(levels[-3]), link.take(node), node)
        first_child = children.take(context)
        last_child = children.take(context + 1) - 1
        low = first_child.clip(high=last_child)
        child = search_sorted(symbol, input_symbol, low, last_child, model.vocabulary.input_size)
        is_match = (
            symbol.take(child).equals(input_symbol) & (input_symbol < boundary) & (first_child <= last_child)
        )
        next_node = where(is_match, child, best_children.take(context))
        confidence = confidence * expert.decay + is_match.astype("float64") * (1 - expert.decay)
        # Before its first symbol, a prefix stays at the start mark, which is its exact context.
        is_exact = next_node.equals(0) | (exact_confidence >= confidence - 1e-7) | (offsets < 0)
        return [where(is_exact, exact_node, next_node), where(is_exact, exact_confidence, confidence)]

    initial = [prefixes.fill_rows(1, start_node, "int32"), prefixes.fill_rows(1, 0, "float64")]
    node, confidence = prefixes.scan(follow_symbol, initial, stride=1)
    chain = [node]
    while len(chain) < index.depth:
        chain.insert(0, link.take(chain[0]))
    confidence = confidence.astype("float32")
    rows = _interpolate(model, prefixes, concatenate(chain), index.depth)
    return rows * confidence + (1 - confidence) / model.vocabulary.output_size


def _find_best_children(model: NGramModel) -> Array:
    """Return each context's most probable child other than END, or 0. The lower id wins a tie."""
    children = model.arrays["children"]
    parents = np.arange(len(children) - 1).repeat(np.diff(children))
    nodes = np.flatnonzero(model.arrays["symbol"][1:] < model.vocabulary.eos_id) + 1
    nodes = nodes[np.lexsort((-model.arrays["prob"][nodes], parents[nodes - 1]))]
    contexts, first_indices = np.unique(parents[nodes - 1], return_index=True)
    best_children = np.zeros(len(children) - 1, np.int32)
    best_children[contexts] = nodes[first_indices]
    return best_children
