"""Sparse Hankel matrices of a corpus."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Label
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast.training.ngram.counts import Trie, count_ngrams
from spicefast.training.registry import Variant
from spicefast_kernels import Array
from spicefast_kernels.ngram.hankel import CountTrie, CsrArrays, count_descendants, fill_hankel

type Word = tuple[Label, ...]
type SparseMatrix = csr_array[np.float64, tuple[int, int]]

MAX_ENTRIES = 400_000_000
# Whether a variant's rows are prefixes, and whether its columns are suffixes. Otherwise they are factors.
ANCHORS = {
    "classic": (True, True),
    "prefix": (True, False),
    "suffix": (False, True),
    "factor": (False, False),
}


def count_words(corpus: Corpus, vocabulary: Vocabulary, variant: Variant, length: int) -> Trie:
    """Count n-grams long enough for a row word, a symbol and a column word, with words up to `length`."""
    return count_ngrams(corpus, len(vocabulary), 2 * length + 1 + sum(ANCHORS[variant]))


class Hankel:
    """The Hankel matrices of some sequences, as `spicefast.hankel` returns them.

    With a count c, H[u, v] = c(uv) for a row's word u and a column's word v. Each symbol a also has a shifted
    matrix, H_a[u, v] = c(uav). Words are ordered by length and then by symbols, so the empty word is first.

    Attributes:
        matrix: H, as a SciPy CSR array.
        rows: Each row's word, as a tuple of labels.
        columns: Each column's word.
        variant: What c counts.

    Example:
        >>> hankel = spicefast.hankel([["a", "b"], ["b"]], length=1)
        >>> hankel.columns
        [(), ('a',), ('b',)]
        >>> hankel.matrix.toarray()[1].tolist()  # The row of "a"
        [1.0, 0.0, 1.0]
    """

    def __init__(
        self, trie: Trie, vocabulary: Vocabulary, variant: Variant, length: int, size: int | None
    ) -> None:
        self.vocabulary = vocabulary
        self.variant = variant
        self._trie = trie
        at_start, at_end = ANCHORS[variant]
        self._rows = _select_basis(trie, length, size, at_start, False)
        self._columns = _select_basis(trie, length, size, False, at_end)
        self._column_depth = length + at_end
        self._node_columns = np.full(trie.levels[self._column_depth + 1], -1, np.int32)
        self._node_columns[self._columns] = np.arange(len(self._columns))
        self.sequences = int(trie.count[trie.initial_offsets[1]])
        self.row_counts, self.column_counts = trie.count[self._rows], trie.count[self._columns]
        self.matrix = self._read_rows(self._rows)
        # Row u of H_a is the row that the word ua would have in H.
        node_rows = np.full(trie.levels[length + at_start + 1], -1, np.int32)
        node_rows[self._rows] = np.arange(len(self._rows))
        nodes = np.arange(1, trie.levels[length + at_start + 2], dtype=np.int32)
        nodes = nodes[(node_rows[trie.parent[nodes]] >= 0) & (trie.symbol[nodes] < trie.end)]
        self._shifted_nodes = nodes[np.argsort(trie.symbol[nodes], kind="stable")]
        self.shifted_rows = node_rows[trie.parent[self._shifted_nodes]]
        """From `cuts[a]` to `cuts[a + 1]`, the indices of the rows of H_a that can have entries."""
        self.indptr = np.searchsorted(trie.symbol[self._shifted_nodes], np.arange(len(vocabulary) + 1))

    @cached_property
    def rows(self) -> list[Word]:
        return self._decode_words(self._rows)

    @cached_property
    def columns(self) -> list[Word]:
        return self._decode_words(self._columns)

    def shifted(self, symbol: Label) -> SparseMatrix:
        """Build H_a, which counts the words that have a symbol between the row's and the column's.

        Args:
            symbol: The label a. One that the data lacks gives a matrix of zeros.

        Returns:
            A SciPy CSR array with the shape of `matrix`.

        Example:
            >>> spicefast.hankel([["a", "b"], ["b"]], length=1).shifted("b").toarray()[:, 0].tolist()
            [2.0, 1.0, 0.0]
        """
        (symbol_id,) = self.vocabulary.encode([[symbol]]).symbols
        if symbol_id == self.vocabulary.unk_id:
            return csr_array(self.matrix.shape)
        rows = self.shifted_rows[self.indptr[symbol_id] : self.indptr[symbol_id + 1]]
        block = self.read_blocks(symbol_id, symbol_id + 1)
        indptr = np.zeros(len(self._rows) + 1, np.int32)
        indptr[rows + 1] = np.diff(block.indptr)
        return csr_array((block.data, block.indices, np.cumsum(indptr, out=indptr)), self.matrix.shape)

    def read_blocks(self, low: int, high: int) -> SparseMatrix:
        """Return the `shifted_rows` of H_a for each id from `low` up to `high`, stacked vertically."""
        return self._read_rows(self._shifted_nodes[self.indptr[low] : self.indptr[high]])

    def _read_rows(self, row_nodes: Array) -> SparseMatrix:
        trie = self._trie
        capacity = count_descendants(row_nodes, self._column_depth, trie.children) + 1
        if capacity > MAX_ENTRIES:
            raise DataError(
                f"The Hankel matrix could have over {MAX_ENTRIES:,} entries (up to {capacity:,}). "
                "Shorten the basis."
            )
        data, indices, indptr = csr = CsrArrays(
            np.empty(capacity),
            np.empty(capacity, np.int32),
            np.empty(len(row_nodes) + 1, np.int32),
        )
        depths = np.searchsorted(trie.levels, row_nodes, side="right") - 1
        fill_hankel(
            row_nodes,
            depths,
            self._column_depth,
            CountTrie(trie.children, trie.link, trie.count),
            self._node_columns,
            csr,
        )
        return csr_array(
            (data[: indptr[-1]], indices[: indptr[-1]], indptr), (len(row_nodes), len(self._columns))
        )

    def _decode_words(self, nodes: Array) -> list[Word]:
        labels = self.vocabulary.labels
        return [tuple(labels[s] for s in self._trie.decode_ngram(node) if s < len(labels)) for node in nodes]


def _select_basis(trie: Trie, length: int, max_size: int | None, at_start: bool, at_end: bool) -> Array:
    """Return the nodes of the prefixes if `at_start`, of the suffixes if `at_end`, or else of the factors."""
    spans = [
        (trie.initial_offsets[n], trie.levels[n + 1])
        if at_start
        else (trie.levels[n], trie.initial_offsets[n])
        for n in range(at_start + at_end, length + at_start + at_end + 1)
    ]
    nodes = np.concatenate([np.arange(low, high, dtype=np.int32) for low, high in spans])
    nodes = nodes[((trie.symbol[nodes] == trie.end) & (nodes > 0)) == at_end]
    if max_size is not None:
        nodes = np.sort(nodes[np.argsort(-trie.count[nodes], kind="stable")[:max_size]])
    return np.asarray(nodes)
