"""Convert a trie's counts to the probabilities that `backoff` reads, and tune the smoothing parameters."""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, kernel
from spicefast_kernels.ngram.backoff import MIN_PROB

# Unsmoothed relative frequencies leave no mass for lower orders, which must still rank the unseen symbols.
_TINY_BACKOFF = 1e-7


class TrieLinks(NamedTuple):
    """`estimate_interpolated_probs` describes the arrays."""

    children: Array
    parent: Array
    link: Array


@kernel
def estimate_interpolated_probs(
    first_context: int,
    stop_context: int,
    trie: TrieLinks,
    count: Array,
    parameters: Array,
    prob: Array,
    backoff: Array,
) -> None:
    """Estimate the contexts `first_context` to `stop_context`, whose links must already be estimated.

    trie: children (contexts + 1,), parent (nodes,) and link (nodes,).
    count: (nodes,), the count of each n-gram.
    parameters: (5,), the discounts of counts 1, 2 and 3 or more, a strength that is added to each context's
        total, and the weight of this order relative to the lower orders.
    prob: (nodes,), receives the probabilities of the contexts' children.
    backoff: (contexts,), receives the contexts' backoff weights.
    """
    children = trie.children
    parent = trie.parent
    link = trie.link
    discount = np.array([0, parameters[0], parameters[1], parameters[2]])
    strength = parameters[3]
    weight = parameters[4]
    is_unsmoothed = weight == 1 and not parameters[:4].any()
    # Flat passes over a block of contexts: a loop for each context would mispredict its exit branch.
    block_size = 1024
    totals = np.empty(block_size)
    discounted_mass = np.empty(block_size)
    for block_start in range(first_context, stop_context, block_size):
        size = min(block_size, stop_context - block_start)
        start = np.uint64(children[block_start])
        stop = np.uint64(children[block_start + size])
        totals[:] = strength
        discounted_mass[:] = strength
        for child in range(start, stop):
            index = np.uint64(parent[child] - block_start)
            totals[index] += count[child]
            discounted_mass[index] += discount[np.uint32(min(count[child], 3))]
        backoff_weights = backoff[block_start : block_start + size]
        for j in range(size):
            # An n-gram that ends with EOS has no children, and is never used as a context.
            totals[j] = weight / max(totals[j], 1.0)
            backoff_weights[j] = (
                _TINY_BACKOFF if is_unsmoothed else 1 - weight + totals[j] * discounted_mass[j]
            )
        for child in range(start, stop):
            index = np.uint64(parent[child] - block_start)
            discounted_prob = np.float32(
                totals[index] * (count[child] - discount[np.uint32(min(count[child], 3))])
            )
            backoff_prob = max(backoff_weights[index] * prob[np.uint32(link[child])], MIN_PROB)
            prob[child] = (
                max(discounted_prob, backoff_prob) if is_unsmoothed else discounted_prob + backoff_prob
            )


@kernel
def compute_loss_and_gradient(
    statistics: Array, parameters: Array, uniform_prob: float, gradient: Array
) -> float:
    """Return the mean negative log-likelihood, and write its gradient.

    statistics: (rows, order, 5), from `backoff.gather_count_statistics`.
    parameters: (order, 5), each row as in `estimate_interpolated_probs`. The last column is not used.
    gradient: (order, 4), receives the gradient with respect to the three discounts and the strength.
    """
    row_count, order, _ = statistics.shape
    probs = np.empty(order + 1)
    backoff_weights = np.empty(order)
    loss = 0.0
    probs[0] = uniform_prob
    gradient[:] = 0
    for r in range(row_count):
        depth = 0
        while depth < order and statistics[r, depth, 1]:
            n = depth
            count = statistics[r, depth, 0]
            total = statistics[r, n, 1] + parameters[n, 3]
            discounted_mass = parameters[n, 3]
            for j in range(3):
                discounted_mass += parameters[n, j] * statistics[r, n, 2 + j]
            backoff_weights[n] = discounted_mass / total
            discounted_count = count - parameters[n, min(count, 3) - 1] if count else 0.0
            probs[n + 1] = discounted_count / total + backoff_weights[n] * probs[n]
            depth += 1
        target_prob = max(probs[depth], 1e-300)
        loss -= np.log(target_prob)
        prob_gradient = -1 / (target_prob * row_count)
        for n in range(depth - 1, -1, -1):
            scaled_gradient = prob_gradient / (statistics[r, n, 1] + parameters[n, 3])
            count = statistics[r, n, 0]
            for j in range(3):
                gradient[n, j] += scaled_gradient * statistics[r, n, 2 + j] * probs[n]
            if count:
                gradient[n, min(count, 3) - 1] -= scaled_gradient
            gradient[n, 3] += scaled_gradient * (probs[n] - probs[n + 1])
            prob_gradient *= backoff_weights[n]
    return loss / row_count  # type: ignore[no-any-return]
