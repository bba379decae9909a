"""Read the rows of Hankel matrices out of an n-gram trie.

The words uv that start with u are u's descendants, and v is reached by one suffix link per symbol of u.
"""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, kernel


class CountTrie(NamedTuple):
    """`fill_hankel` describes the arrays."""

    children: Array
    link: Array
    counts: Array


class CsrArrays(NamedTuple):
    """A sparse matrix's arrays, named as in SciPy."""

    data: Array
    indices: Array
    indptr: Array


@kernel
def count_descendants(prefix_nodes: Array, max_depth: int, children: Array) -> int:
    """Return the number of nodes at most `max_depth` below `prefix_nodes`, which bounds their rows' entries.

    prefix_nodes: (rows,), trie nodes.
    children: (contexts + 1,), the first child of each node, as in `backoff`.
    """
    total = 0
    for node in prefix_nodes:
        start = node
        stop = node + 1
        for _ in range(max_depth):
            total += stop - start
            start = children[start]
            stop = children[stop]
        total += stop - start
    return total


@kernel
def fill_hankel(
    prefix_nodes: Array,
    prefix_lengths: Array,
    max_depth: int,
    trie: CountTrie,
    node_columns: Array,
    csr: CsrArrays,
) -> None:
    """Write one CSR row per prefix.

    prefix_nodes: (rows,), trie nodes.
    prefix_lengths: (rows,), the length of each node's n-gram.
    trie: children (contexts + 1,), link (nodes,) and count (nodes,).
    node_columns: 1-D, the column of each node at most `max_depth` deep, or -1.
    csr: data and indices, each (`count_descendants` + 1,), and indptr (rows + 1,), which receive the matrix.
    """
    children = trie.children
    link = trie.link
    count = trie.counts
    data = csr.data
    indices = csr.indices
    indptr = csr.indptr
    entry_count = np.uint64(0)
    indptr[0] = 0
    for r in range(len(prefix_nodes)):
        start = prefix_nodes[r]
        stop = prefix_nodes[r] + 1
        for level in range(max_depth + 1):
            for node in range(start, stop):
                suffix = np.uint32(node)
                for _ in range(prefix_lengths[r]):
                    suffix = np.uint32(link[suffix])
                column = node_columns[suffix]
                data[entry_count] = count[np.uint32(node)]
                indices[entry_count] = column
                entry_count += np.uint64(column >= 0)
            if level < max_depth:
                start = children[start]
                stop = children[stop]
        indptr[r + 1] = entry_count
