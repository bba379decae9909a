import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

import spicefast
from spicefast import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.training.context import TrainingContext
from spicefast.training.ngram import counts
from spicefast.training.ngram import fit as ngram
from spicefast.training.registry import WeightedNGram
from spicefast.training.splitting.holdout import HoldoutSplit
from spicefast_kernels.ngram import backoff, smoothing
from tests import naive
from tests.queries import rank_prefixes
from tests.samples import draw_corpora, draw_prefix_requests, get_ring_sequences
from tests.training.ngram.helpers import VOCABULARY, build_kneser_ney, generate_smoothing_parameters


@pytest.mark.kernels
@given(
    draw_corpora(3, min_size=1),
    draw_prefix_requests(5, 8),
    st.integers(1, 6),
    st.integers(0, 99),
    st.integers(1, 5),
)
def test_kneser_ney_probabilities_and_top_k_match_reference(rows, request, order, seed, k):
    parameters = generate_smoothing_parameters(seed, order)
    batch = Corpus.from_sequences(request[0])
    min_lengths = request[1]
    model = build_kneser_ney(rows, parameters)[0]
    actual = model.probabilities(batch, min_lengths)
    expected = [
        naive.predict_kneser_ney(rows, 4, parameters, prefix) for prefix in naive.list_prefixes(*request)
    ]
    np.testing.assert_allclose(actual, np.reshape(expected, (-1, 5)), rtol=1e-5)
    for rows_ranked in 0, 10**6:
        model._rows_ranked = rows_ranked
        assert rank_prefixes(model, batch, k, min_lengths)[0].tolist() == naive.select_top_k(actual, k)


@pytest.mark.kernels
@given(
    draw_corpora(3, min_size=1),
    draw_prefix_requests(5, 8),
    st.dictionaries(st.integers(1, 6), st.floats(0.1, 1), min_size=1),
)
def test_weighted_ngrams_match_reference(rows, request, weights):
    options = {"orders": list(weights), "weights": list(weights.values())}
    model = ngram.train_weighted(
        TrainingContext(HoldoutSplit(Corpus.from_sequences(rows), 0), VOCABULARY), WeightedNGram(**options)
    ).model.validate()
    expected = [
        naive.predict_weighted_ngrams(rows, 4, weights, prefix) for prefix in naive.list_prefixes(*request)
    ]
    actual = model.probabilities(Corpus.from_sequences(request[0]), request[1])
    np.testing.assert_allclose(actual, np.reshape(expected, (-1, 5)), atol=1e-5)


@pytest.mark.kernels
@given(draw_corpora(3, min_size=1), draw_corpora(3, min_size=1), st.integers(1, 4), st.integers(0, 99))
def test_smoothing_loss_and_gradient_match_reference(rows, held_out, order, seed):
    parameters = generate_smoothing_parameters(seed, order)
    valid = Corpus.from_sequences(held_out)
    model, adjusted = build_kneser_ney(rows, parameters)
    min_lengths = zero_prefix_lengths(valid)
    targets = build_targets(valid, 4)
    statistics = np.zeros((valid.positions, order, 5), np.int32)
    backoff.gather_count_statistics(
        model.compute_states(valid, min_lengths)["contexts"], targets, model.trie, adjusted, statistics
    )

    def compute_loss(flat, gradient=None):
        gradient = np.empty((order, 4)) if gradient is None else gradient
        return smoothing.compute_loss_and_gradient(statistics, flat.reshape(order, 4), 1 / 5, gradient)

    point = parameters[:, :4].ravel()
    gradient = np.empty((order, 4))
    target_probs = model.probabilities(valid, min_lengths)[np.arange(len(targets)), targets]
    assert compute_loss(point, gradient) == pytest.approx(-np.log(target_probs).mean(), abs=1e-5)
    np.testing.assert_allclose(gradient.ravel(), approx_fprime(point, compute_loss), atol=1e-4)


def test_standard_discounts_match_chen_and_goodman():
    # Including the end symbol: six counts of 1, three of 2, two of 3 and one of 4.
    row = np.repeat(np.arange(11), [1] * 5 + [2] * 3 + [3] * 2 + [4])
    trie = counts.count_ngrams(Corpus.from_sequences([row]), 11, 1)
    assert ngram._compute_standard_parameters(trie, ngram._compute_adjusted_counts(trie))[
        0, :3
    ] == pytest.approx([0.5, 1, 2])


def test_kneser_ney_selects_order_from_data():
    rng = np.random.default_rng(0)
    rows = [np.tile(rng.integers(2, size=4), 6).tolist() for _ in range(400)]
    assert spicefast.train(rows, "kn").info()["order"] >= 5
    assert spicefast.train(get_ring_sequences(), "kn").info()["order"] <= 3


@pytest.mark.parametrize(("problem_number", "published"), [(2, 0.817825), (3, 0.775519)])
def test_3gram_reproduces_published_score(problem, problem_number, published):
    data, prefixes, targets = problem(problem_number)
    assert (
        round(spicefast.score(spicefast.train(data, "3gram").rank(prefixes).symbols, targets), 6) == published
    )
