from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus, DataError
from spicefast.training.ngram import counts
from tests import naive
from tests.samples import draw_corpora, get_ring_sequences


@pytest.mark.kernels
@given(
    draw_corpora(3, 20, min_size=1),
    st.integers(1, 24),
    st.sampled_from([1, 20_000]),
    st.sampled_from([9, 10**6]),
)
def test_count_ngrams_matches_brute_force(rows, order, symbol_stride, part_size):
    rows = [[symbol * symbol_stride for symbol in row] for row in rows]
    eos_id = 4 * symbol_stride
    with mock.patch.object(counts, "_PART", part_size):
        trie = counts.count_ngrams(Corpus.from_sequences(rows), eos_id, order)
    ngrams = [tuple(trie.decode_ngram(node)) for node in range(len(trie.symbol))]
    expected = naive.count_ngrams(rows, eos_id, order)
    assert ngrams[1:] == sorted(expected, key=lambda key: (len(key), key))
    assert trie.count.tolist() == [sum(len(row) + 1 for row in rows), *(expected[key] for key in ngrams[1:])]
    assert [ngrams[link] for link in trie.link] == [key[1:] for key in ngrams]


def test_count_ngrams_merges_parts_in_subquadratic_time(monkeypatch):
    corpus = Corpus(np.arange(6400), np.arange(0, 6401, 100))
    merge = counts._merge
    sizes = []
    monkeypatch.setattr(counts, "_PART", 101)
    monkeypatch.setattr(
        counts, "_merge", lambda *tries: sizes.extend(len(x.symbol) for x in tries) or merge(*tries)
    )
    node_count = len(counts.count_ngrams(corpus, 6400, 2).symbol)
    assert node_count < sum(sizes) < 10 * node_count


@pytest.mark.kernels
@given(draw_corpora(5, 30), st.integers(1, 9), st.integers(2, 9))
def test_count_ngrams_is_independent_of_thread_count(rows, order, threads):
    # The last row makes the corpus large enough for threads, and leaves some threads without a symbol.
    corpus = Corpus.from_sequences([*rows, [3] * 250])
    with mock.patch.object(counts, "_POSITIONS_PER_THREAD", 1):
        serial, parallel = (counts.count_ngrams(corpus, 6, order, n) for n in (1, threads))
    for name in "levels", "symbol", "count", "link", "parent":
        np.testing.assert_array_equal(getattr(serial, name), getattr(parallel, name))


def test_training_rejects_more_than_max_ngrams(monkeypatch):
    monkeypatch.setattr(counts, "MAX_NGRAMS", 100)
    with pytest.raises(DataError, match="Lower the order"):
        spicefast.train(get_ring_sequences(), "wngm")
