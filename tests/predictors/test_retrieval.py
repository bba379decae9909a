import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus, Vocabulary
from spicefast.predictors.retrieval import Retrieval
from spicefast.training import retrieval
from tests import naive
from tests.samples import build_small_retrieval, draw_corpora

VOCABULARY = Vocabulary(range(7))


@pytest.mark.kernels
@given(
    draw_corpora(2, 40, min_size=1),
    draw_corpora(2, 40),
    st.sampled_from([1, 8, 300]),
    st.booleans(),
    st.integers(0, 99),
)
def test_retrieval_probabilities_match_reference(rows, prefixes, width, has_substitutions, seed):
    rng = np.random.default_rng(seed)
    lags = [0, 3, 31]
    prefixes = [*prefixes[:3], [1, VOCABULARY.unk_id]]
    weights = {
        "agreement": rng.uniform(-1, 2, 32),
        "null": rng.normal(0, 3, 33),
        "substitutions": rng.dirichlet(np.ones(8), 8) if has_substitutions else np.empty((0, 0)),
    }
    index = retrieval.build_index(Corpus.from_sequences(rows), VOCABULARY)
    batch = Corpus.from_sequences(prefixes)
    model = Retrieval("retrieval", VOCABULARY, index | weights | {"lags": lags}, {"width": width})
    text = index["text"]
    expected = [
        naive.compute_vote_distribution(
            text, 7, prefix, naive.find_neighbours(text.tolist(), 7, prefix, lags, width), **weights
        )
        for prefix in prefixes
    ]
    np.testing.assert_allclose(model.probabilities(batch, batch.lengths), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("order", 10**6), ("order", 0), ("text", 8), ("lags", 32), ("null", np.nan)]
)
def test_retrieval_validate_rejects_corrupt_index(name, value):
    model = build_small_retrieval()
    arrays = {key: array.copy() for key, array in model.validate().arrays.items()}
    arrays[name][-1] = value
    with pytest.raises(ValueError, match=f"`{name}` must have values in"):
        Retrieval(model.method, model.vocabulary, arrays, model.settings).validate()
