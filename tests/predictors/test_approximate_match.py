import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.predictors.states import States
from tests import naive
from tests.queries import rank_prefixes
from tests.samples import draw_corpora, draw_prefix_requests
from tests.training.ngram.helpers import build_kneser_ney, generate_smoothing_parameters


@pytest.mark.kernels
@given(draw_corpora(2, min_size=1), draw_prefix_requests(5), st.integers(2, 6))
def test_approximate_match_probabilities_match_reference(rows, request, order):
    model = build_kneser_ney(rows, generate_smoothing_parameters(0, order))[0]
    actual = ApproximateMatchNGram(model, 0.8).probabilities(Corpus.from_sequences(request[0]), request[1])
    ngrams = [(), *sorted(naive.count_ngrams(rows, 4, order), key=lambda key: (len(key), key))]
    ngram_probs = dict(zip(ngrams, model.arrays["prob"], strict=True))
    for row, prefix in zip(actual, naive.list_prefixes(*request), strict=True):
        context, confidence = naive.follow_match(ngram_probs, 4, order, 0.8, prefix)
        expected = model.predict_proba(States(contexts=np.array([ngrams.index(context)], np.int32)))[0]
        np.testing.assert_allclose(row, confidence * expected + (1 - confidence) / 5, atol=1e-6)


def test_approximate_match_recovers_from_substituted_symbol():
    model = spicefast.train([[*range(12), 20, 30], [21, 31], [21, 31]], "kn", order=10).predictor
    prefix = model.vocabulary.encode([[*range(12), 21]])
    top_symbols = [
        model.vocabulary.labels[rank_prefixes(predictor, prefix, 1)[0].item()]
        for predictor in (model, ApproximateMatchNGram(model, 0.9))
    ]
    assert top_symbols == [31, 30]
