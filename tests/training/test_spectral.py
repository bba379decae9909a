from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import DataError, UsageError
from spicefast.training.spectral import hankel as hankel_module
from spicefast.training.spectral import svd
from tests import naive
from tests.samples import draw_corpora, get_ring_sequences

ANCHORS = {
    "classic": (True, True),
    "prefix": (True, False),
    "suffix": (False, True),
    "factor": (False, False),
}


@pytest.mark.kernels
@pytest.mark.parametrize("variant", ANCHORS)
@given(draw_corpora(2, 8, min_size=1), st.integers(0, 3), st.none() | st.integers(1, 6))
def test_hankel_entries_match_brute_force(variant, rows, length, size):
    anchors_start, anchors_end = ANCHORS[variant]
    hankel = spicefast.hankel(rows, variant, length, size)
    word_counts = naive.count_words(rows, anchors_start, anchors_end)
    for basis, basis_counts in (
        (hankel.rows, naive.count_words(rows, anchors_start, False)),
        (hankel.columns, naive.count_words(rows, False, anchors_end)),
    ):
        ordered = sorted(
            (word for word in basis_counts if len(word) <= length), key=lambda word: (len(word), word)
        )
        frequent = sorted(ordered, key=lambda word: -basis_counts[word])[:size]
        assert basis == [word for word in ordered if word in frequent]
    for middle, matrix in [((), hankel.matrix), *(((a,), hankel.shifted(a)) for a in range(4))]:
        assert matrix.toarray().tolist() == [
            [word_counts[u + middle + v] for v in hankel.columns] for u in hankel.rows
        ]


@pytest.mark.parametrize("variant", ANCHORS)
@pytest.mark.parametrize("baseline", [True, False])
def test_full_rank_model_recovers_sample_distribution(variant, baseline):
    rows = [[0, 1]] * 4 + [[0, 1, 1]] * 2 + [[1], [], [1, 0, 0], [1]]
    model = spicefast.train(rows, "spectral", variant=variant, rank=50, basis_length=3, baseline=baseline)
    automaton = model.predictor
    for word in [*rows, [0], [1, 1]]:
        state = reduce(np.matmul, automaton.transitions[word], automaton.start)
        assert state @ automaton.stop == pytest.approx(rows.count(word) / 10, abs=1e-5)
        prefix_count = sum(row[: len(word)] == word for row in rows)
        assert state @ automaton.prefix_stop == pytest.approx(prefix_count / 10, abs=1e-5)
    ranked = model.rank([[0, 1]], 2)
    assert ranked == [[None, 1]]
    np.testing.assert_allclose(ranked.probs, [[2 / 3, 1 / 3]], atol=1e-5)


@pytest.mark.parametrize("max_for_arpack", [0, 8])
def test_sparse_svd_matches_dense_svd(monkeypatch, max_for_arpack):
    monkeypatch.setattr(svd, "_MAX_FOR_ARPACK", max_for_arpack)
    monkeypatch.setattr(svd, "_DENSE_CELLS", 0)
    sparse = (
        spicefast.train(get_ring_sequences(), "spectral", rank=8, basis_size=100)
        .rank(get_ring_sequences()[:50])
        .probs
    )
    monkeypatch.setattr(svd, "_DENSE_CELLS", 10**9)
    dense = (
        spicefast.train(get_ring_sequences(), "spectral", rank=8, basis_size=100)
        .rank(get_ring_sequences()[:50])
        .probs
    )
    np.testing.assert_allclose(sparse, dense, atol=1e-3)


def test_size_limit_errors_name_limit_or_remedy(monkeypatch):
    with pytest.raises(UsageError, match="at most 732"):
        spicefast.train([list(range(1000))], "spectral", rank=1000)
    monkeypatch.setattr(hankel_module, "MAX_ENTRIES", 100)
    with pytest.raises(DataError, match="Shorten the basis"):
        spicefast.hankel(get_ring_sequences())


def test_spectral_baseline_is_near_published_score_on_large_alphabet(problem):
    data, prefixes, targets = problem(11)
    rankings = spicefast.train(data, "spectral", baseline=True).rank(prefixes)
    assert spicefast.score(rankings.symbols, targets) == pytest.approx(0.329707, abs=0.01)
