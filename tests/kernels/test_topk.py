"""Top-k selection, and the cache of its results for each window."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast.engine import top_k_cache
from spicefast.engine.cpu import CpuEngine
from spicefast_kernels import topk
from tests import naive
from tests.kernels.strategies import seeds
from tests.queries import rank_prefixes
from tests.samples import get_ring_sequences

pytestmark = pytest.mark.kernels


@given(seeds, st.integers(1, 200), st.sampled_from([1, 2, 5, 8, 70]))
def test_fill_top_k_matches_reference_on_ties(seed, width, k):
    rows = np.random.default_rng(seed).integers(0, 20, (6, width)).astype(np.float32)
    ids = np.empty((6, min(k, width)), np.int32)
    values = np.empty((6, min(k, width)), np.float32)
    topk.fill_top_k(rows, ids, values)
    assert ids.tolist() == naive.select_top_k(rows, k)
    assert (values == np.take_along_axis(rows, ids, 1)).all()


@given(seeds, st.lists(st.integers(0, 4)))
def test_fill_target_probs_matches_reference(seed, targets):
    rows = np.random.default_rng(seed).integers(0, 3, (len(targets), 4)).astype(np.float32)
    out = np.empty(len(targets), np.float32)
    topk.fill_target_probs(rows, np.array(targets, np.int32), 0.5, out)
    assert out.tolist() == [max(row[x], 0.5) if x < 4 else 0 for row, x in zip(rows, targets, strict=True)]


@given(seeds, st.lists(st.integers(0, 300), max_size=5))
def test_top_k_cache_ranks_each_window_once_until_full(seed, sizes):
    rng = np.random.default_rng(seed)
    cache = top_k_cache.TopKCache()
    ranked = []
    requested = set()

    def rank_windows(windows, ids, probs):
        ranked.extend(map(tuple, windows))
        ids[:] = probs[:] = windows @ [[100], [10], [1]]

    for size in sizes:
        rows = rng.integers(6, size=(size + top_k_cache._MIN_WINDOWS, 3), dtype=np.int32)
        ids = np.empty((len(rows), 2), np.int32)
        probs = np.empty((len(rows), 2), np.float32)
        cache.fill(rows, ids, probs, rank_windows)
        assert ids[:, 1].tolist() == probs[:, 0].tolist() == [100 * a + 10 * b + c for a, b, c in rows]
        requested |= set(map(tuple, rows))
    assert sorted(ranked) == sorted(requested)


def test_top_k_cache_gives_correct_rankings_after_reset(trained, monkeypatch):
    monkeypatch.setattr(top_k_cache, "_MAX_BYTES", 8000)
    engine = CpuEngine(trained("mlp").predictor.network, False)
    batch = Corpus.from_sequences(get_ring_sequences())
    min_lengths = np.zeros(len(batch), np.int64)
    assert (
        rank_prefixes(engine, batch, 3, min_lengths)[0]
        == topk.select_top_k(engine.probabilities(batch, min_lengths), 3)[0]
    ).all()
