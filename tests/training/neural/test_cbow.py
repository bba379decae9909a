from importlib.util import find_spec

import numpy as np
import pytest

from spicefast import Corpus, Vocabulary
from spicefast.training.budget import Budget
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import get_ring_sequences

requires_gensim = pytest.mark.skipif(find_spec("gensim") is None, reason="gensim is not installed")


@requires_gensim
def test_cbow_vectors_are_frozen_unless_tuned(trained):
    from spicefast.training.neural import cbow

    vectors = cbow.train_cbow_embedding(
        HoldoutSplit(Corpus.from_sequences(get_ring_sequences()), 0).train,
        Vocabulary(range(7)),
        8,
        0,
        Budget(),
    )
    np.testing.assert_array_equal(trained("mlp").predictor.network.embedding, vectors)
    assert not np.allclose(trained("mlp-sum").predictor.network.embedding, vectors)


@requires_gensim
def test_cbow_gives_interchangeable_symbols_nearby_vectors():
    rng = np.random.default_rng(0)
    rows = [[20 + group, 2 * group + rng.integers(2), 30 + group] for group in rng.integers(10, size=3000)]
    vocabulary, corpus = Vocabulary.learn(rows)
    from spicefast.training.neural import cbow

    vectors = cbow.train_cbow_embedding(corpus, vocabulary, 8, 0, Budget())[:20]
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2) + 99 * np.eye(20)
    assert np.mean(distances.argmin(axis=1) == np.arange(20) ^ 1) > 0.8
