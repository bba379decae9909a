import numpy as np
import pytest

import spicefast
from spicefast import UsageError
from tests.training.neural.helpers import train_mlp


def test_oversized_network_is_rejected_before_allocation():
    with pytest.raises(UsageError, match="the limit is"):
        train_mlp(hidden=[16384] * 4)


def test_rnn_learns_dependency_longer_than_window():
    rows = [[symbol, *[2] * 18, symbol] for symbol in (0, 1)] * 300
    model = spicefast.train(rows, "rnn", units=32, threads=1)
    assert model.rank([row[:-1] for row in rows[:2]], 1).probs.min() > 0.9
    assert model.rank([row[:-1] for row in rows[:2]], 1) == [[0], [1]]


def test_mlp_reaches_published_score_on_spice_problem(problem):
    data, prefixes, targets = problem(4)
    model = spicefast.train(data, "mlp", epochs=2)
    assert spicefast.score(model.rank(prefixes).symbols, targets) > 0.528351


def test_sampled_softmax_matches_full_softmax_perplexity(monkeypatch):
    rng = np.random.default_rng(0)
    starts = rng.zipf(1.3, 3000) % 200
    rows = np.column_stack([starts, (starts * 7 + rng.integers(2, size=3000)) % 200])
    full = spicefast.train(rows, "rnn", threads=1).info()["validation_perplexity"]
    monkeypatch.setattr("spicefast.training.neural.examples._SAMPLED_OUTPUTS", 20)
    sampled = spicefast.train(rows, "rnn", threads=1).info()["validation_perplexity"]
    assert sampled != full
    assert sampled == pytest.approx(full, rel=0.05)
