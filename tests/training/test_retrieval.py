import numpy as np
import pytest
from scipy.optimize import approx_fprime

import spicefast
from spicefast import Corpus, Vocabulary
from spicefast.predictors.retrieval import BYTE_BITS, to_kernel_weights
from spicefast.training import retrieval
from spicefast_kernels.retrieval import Weights, add_gradient
from tests.queries import rank_prefixes
from tests.samples import build_small_retrieval, get_ring_sequences

VOCABULARY = Vocabulary(range(7))


@pytest.mark.kernels
def test_add_gradient_matches_finite_differences():
    model = build_small_retrieval()
    rng = np.random.default_rng(0)
    batch = Corpus.from_sequences(get_ring_sequences()[40:60])
    neighbours = model.find_neighbours(
        model.compute_states(batch, batch.lengths)["windows"], np.empty(0, int)
    )
    targets = rng.integers(8, size=20)
    point = rng.normal(0, 0.2, 32 + 33 + 64)

    def compute_loss(flat, gradient=None):
        weights = to_kernel_weights(flat[:32], flat[32:65], np.exp(flat[65:]).reshape(8, 8))
        gradient = gradient or Weights(np.zeros((4, 256)), np.zeros(33), np.zeros((8, 8)))
        return add_gradient(np.arange(20), neighbours, targets.astype(np.int32), 8, weights, gradient)

    gradient_parts = Weights(np.zeros((4, 256)), np.zeros(33), np.zeros((8, 8)))
    compute_loss(point, gradient_parts)
    gradient = np.concatenate(
        [(gradient_parts[0] @ BYTE_BITS).ravel(), gradient_parts[1], gradient_parts[2].ravel()]
    )
    np.testing.assert_allclose(gradient, approx_fprime(point, compute_loss, 1e-3), atol=0.02)
    assert np.abs(gradient).max() > 0.5


@pytest.mark.parametrize("symbol_count", [6, 300, 40_000])
def test_retrieval_matches_copy_despite_recent_substitutions(symbol_count):
    rng = np.random.default_rng(0)
    vocabulary = Vocabulary(range(symbol_count))
    originals = rng.integers(symbol_count, size=(100, 30))
    model = retrieval.fit_retrieval(
        retrieval.build_index(Corpus.from_sequences(originals.tolist() * 2), vocabulary),
        vocabulary,
        (0, 4, 9),
        8,
        0,
    )
    prefixes = originals[:, :25].copy()
    prefixes[:, [-1, -3]] = (prefixes[:, [-1, -3]] + 1) % symbol_count
    assert (
        np.mean(
            rank_prefixes(model, Corpus.from_sequences(prefixes.tolist()), 1)[0][:, 0] == originals[:, 25]
        )
        > 0.95
    )


def test_fit_retrieval_excludes_position_from_its_neighbours():
    rows = np.random.default_rng(0).integers(7, size=(300, 30)).tolist()
    model = retrieval.fit_retrieval(
        retrieval.build_index(Corpus.from_sequences(rows[:200]), VOCABULARY), VOCABULARY, (0, 2), 8, 0
    )
    assert spicefast.Model(model).evaluate(rows[200:])["perplexity"] < 8.5
