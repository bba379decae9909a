import numpy as np
import pytest

import spicefast
from spicefast import Corpus
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast_kernels.ngram import backoff
from tests import naive
from tests.queries import rank_prefixes
from tests.samples import get_ring_sequences


def test_ngram_top_k_is_exact_on_large_alphabet():
    rng = np.random.default_rng(0)
    rows = np.minimum(rng.zipf(1.3, (3000, 8)), 3000).tolist()
    model = spicefast.train(rows, "kn", order=4).predictor
    batch = model.vocabulary.encode(rows[:20] + [row[::-1] for row in rows[:20]])
    expected = naive.select_top_k(model.probabilities(batch, zero_prefix_lengths(batch)), 40)
    for k in 5, 40:
        assert rank_prefixes(model, batch, k, zero_prefix_lengths(batch))[0].tolist() == [
            row[:k] for row in expected
        ]


def test_ngram_prefers_lower_id_on_ties_and_backs_off_on_unseen_symbols():
    model = spicefast.train([[0, 1, 5], [0, 1, 3], [2, 1, 5], [2, 1, 4]], "3gram")
    assert model.rank([[0, 1], [9, 1]], 3) == [[3, 5, 4], [5, 3, 4]]


@pytest.mark.kernels
def test_ngram_top_k_matches_probabilities_when_table_exceeds_cache():
    rng = np.random.default_rng(0)
    rows = rng.integers(6, size=(2000, 30))
    predictor = spicefast.train(rows, "kn", order=9, discounts="standard", threshold=False).predictor
    assert len(predictor.arrays["link"]) > backoff._CACHED
    batch = Corpus.from_sequences(
        [[*row[: n % 14], *[7] * (n % 5 == 0), *row[20 : 20 + n % 3]] for n, row in enumerate(rows[:200])]
    )
    expected = predictor.probabilities(batch, zero_prefix_lengths(batch))[np.cumsum(batch.lengths + 1) - 1]
    assert rank_prefixes(predictor, batch, 5)[0].tolist() == naive.select_top_k(expected, 5)


def test_ngram_reuses_context_rankings_when_top_changes(monkeypatch):
    model = spicefast.train(get_ring_sequences(), "kn", order=8)
    rows = get_ring_sequences()[:3]
    widths = []
    expected = model.rank(rows, 7)
    rank_contexts = model.predictor._rank_contexts
    monkeypatch.setattr(
        model.predictor, "_rank_contexts", lambda k, above: widths.append(k) or rank_contexts(k, above)
    )
    for top in [5, 3, 7, 1] * 200:
        assert model.rank(rows, top) == [row[:top] for row in expected]
    assert len(widths) <= 3
