import numpy as np
import pytest
from hypothesis import given, settings

from spicefast import Corpus
from spicefast_kernels.neighbours import item_vectors
from tests import naive_neighbours
from tests.kernels.strategies import seeds
from tests.samples import generate_baskets

pytestmark = pytest.mark.kernels
ITEM_COUNT = 400


@settings(max_examples=10)
@given(seeds)
def test_train_item_vectors_step_matches_reference(seed):
    rng = np.random.default_rng(seed)
    corpus = Corpus.from_sequences([*generate_baskets(ITEM_COUNT, 20), list(range(30))])
    text = np.insert(corpus.symbols, corpus.offsets, ITEM_COUNT)
    positions = rng.choice(np.flatnonzero((text[1:] != ITEM_COUNT) & (text[:-1] != ITEM_COUNT)) + 1, (1, 64))
    batch = (
        positions,
        rng.integers(1 << 16, size=(1, 64)),
        rng.integers(ITEM_COUNT, size=(1, 64), dtype=np.int32),
    )
    state = item_vectors.AdagradState(
        *rng.standard_normal((2, ITEM_COUNT, 32), np.float32) / 3, *np.full((2, ITEM_COUNT), 0.01, np.float32)
    )
    expected = [x.astype(float) for x in state]
    naive_neighbours.train_item_vectors(text, *(x[0] for x in batch), expected)
    item_vectors.train_item_vectors(text, *batch, state)
    for actual_array, expected_array in zip(state, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)
