"""Each predictor's graph gives the probabilities of its kernels."""

import numpy as np
import pytest
from hypothesis import given, settings

import spicefast
from spicefast import Corpus
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.engine.cuda import open_graph
from spicefast.engine.lowering import ngram
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.training import retrieval
from tests.engine.saved_models import SAVED_MODELS
from tests.queries import rank_prefixes
from tests.samples import DEVICES, draw_columns, draw_corpora, generate_baskets, get_ring_sequences


def draw_prefixes(vocabulary, count=60):
    """Return prefixes that are longer than any window, with some unknown symbols, times and attributes."""
    rng = np.random.default_rng(0)
    ids = [*range(len(vocabulary))] * 4 + [vocabulary.unk_id]
    rows = [rng.choice(ids, length).tolist() for length in [0, 1, 2, *rng.integers(70, size=count)]]
    batch = Corpus.from_sequences(
        rows + [[x % len(vocabulary) for x in row] for row in get_ring_sequences()[:count]]
    )
    return batch.with_columns(draw_columns(len(batch.symbols)))


def assert_graph_matches_kernels(predictor, batch, min_prefix_lengths, device="cpu", tolerance=1e-4):
    engine = open_graph(predictor, device, "fp32")
    probs = engine.probabilities(batch, min_prefix_lengths)
    np.testing.assert_allclose(probs, predictor.probabilities(batch, min_prefix_lengths), atol=tolerance)
    # The probabilities are bitwise identical at other indices of a batch.
    shifted_probs = engine.probabilities(
        Corpus.concatenate([batch.slice(0, 1), batch]), np.append(min_prefix_lengths[:1], min_prefix_lengths)
    )
    np.testing.assert_array_equal(shifted_probs[-len(probs) :], probs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", SAVED_MODELS, ids=lambda path: path.stem)
def test_graph_of_saved_model_matches_kernels(path, device):
    predictor = spicefast.load(path, device="cpu", precision="fp32").predictor.symbol_predictor
    batch = draw_prefixes(predictor.vocabulary)
    # A spectral model subtracts large numbers, and the scorer of `neighbours` rounds to fixed point.
    tolerance = 1e-3 if path.stem in ("spectral", "neighbours") else 1e-4
    assert_graph_matches_kernels(predictor, batch, batch.lengths, device, tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mlp", "mlp-sum", "cnn", "lstm", "dan", "rnn", "hmm"])
def test_reduced_precision_graph_stays_close_to_kernels(name, device):
    predictor = spicefast.load(SAVED_MODELS[0].with_stem(name), device="cpu", precision="fp32").predictor
    batch = Corpus.from_sequences(get_ring_sequences()[:40])
    probs = open_graph(predictor, device, "auto").probabilities(batch, zero_prefix_lengths(batch))
    np.testing.assert_allclose(probs, predictor.probabilities(batch, zero_prefix_lengths(batch)), atol=5e-3)


@pytest.mark.parametrize("dense_entries", [0, 1 << 20])
@pytest.mark.parametrize(
    "options",
    [{"method": "3gram"}, {"method": "wngm"}, {"method": "kn", "order": 1}, {"method": "kn", "order": 20}],
    ids=str,
)
@settings(max_examples=8)
@given(training=draw_corpora(min_size=1), prefixes=draw_corpora(largest=6))
def test_ngram_graph_matches_kernels(options, dense_entries, training, prefixes):
    model = spicefast.train(training, threshold=False, threads=1, **options).predictor
    batch = model.vocabulary.encode(prefixes + training)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngram, "MAX_DENSE_ENTRIES", dense_entries)
        assert_graph_matches_kernels(model, batch, zero_prefix_lengths(batch), tolerance=1e-6)
        if model.order > 1:
            assert_graph_matches_kernels(
                ApproximateMatchNGram(model, 0.8), batch, zero_prefix_lengths(batch), tolerance=1e-6
            )


@pytest.mark.parametrize("device", DEVICES)
def test_sparse_ngram_graph_ranks_large_alphabet_as_kernels_do(device, monkeypatch):
    monkeypatch.setattr(ngram, "MAX_DENSE_ENTRIES", 10_000)
    visits = generate_baskets(600, 2000)
    model = spicefast.train(visits, "kn", order=3, threshold=False).predictor
    batch = model.vocabulary.encode(visits[:100])
    ids, probs = rank_prefixes(open_graph(model, device, "fp32"), batch, 30)
    expected_ids, expected_probs = rank_prefixes(model, batch, 30)
    assert (np.diff(expected_probs) == 0).any()
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(probs, expected_probs, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_retrieval_graph_matches_kernels_on_large_alphabet(device):
    vocabulary, corpus = spicefast.Vocabulary.learn(generate_baskets(300, 500))
    model = retrieval.fit_retrieval(retrieval.build_index(corpus, vocabulary), vocabulary, (0, 3, 24), 16, 0)
    batch = Corpus.concatenate([corpus.slice(0, 50), draw_prefixes(vocabulary)])
    assert_graph_matches_kernels(model, batch, batch.lengths, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("has_repeats", [True, False])
def test_neighbours_graph_matches_kernels_with_more_items_than_candidates(has_repeats, device):
    visits = [row if has_repeats else list(dict.fromkeys(row)) for row in generate_baskets(600, 3000)]
    model = spicefast.train(visits, "neighbours", epochs=1, threshold=False, threads=1).predictor
    assert model.settings["repeats"] == has_repeats
    batch = Corpus.concatenate([model.vocabulary.encode(visits[:50]), draw_prefixes(model.vocabulary)])
    assert_graph_matches_kernels(model, batch, batch.lengths, device, tolerance=1e-3)
