"""Candidate generation, the scorer and sparse queries, on one shared model."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spicefast import Corpus, Vocabulary
from spicefast.data.corpus import as_readonly
from spicefast.predictors.filters import FilteredPredictor, RankingFilter
from spicefast.predictors.neighbours import LAYER_SHAPES, Neighbours
from spicefast.training.context import TrainingContext
from spicefast.training.neighbours import tables
from spicefast.training.splitting.holdout import HoldoutSplit
from spicefast_kernels.neighbours import candidates, scorer
from tests import naive, naive_neighbours
from tests.kernels.strategies import seeds
from tests.queries import rank_prefixes
from tests.samples import generate_baskets

pytestmark = pytest.mark.kernels
ITEM_COUNT = 400
prefixes = st.lists(st.integers(0, ITEM_COUNT - 1) | st.sampled_from([1, 2, ITEM_COUNT + 1]), max_size=40)


@functools.cache
def build_model(repeats):
    """Build a model with a random scorer, whose windows reach more than `MAX_CANDIDATE_ROWS` items."""
    corpus = Corpus.from_sequences(generate_baskets(ITEM_COUNT, 600))
    rng = np.random.default_rng(0)
    context = TrainingContext(HoldoutSplit(corpus, 0), Vocabulary(range(ITEM_COUNT)))
    layers = {name: rng.normal(0, 0.2, shape) for name, shape in LAYER_SHAPES.items()}
    # The item frequencies are skewed, so that popular items compete with the candidates.
    arrays = tables.build_item_arrays(context, corpus, 1) | {
        "shares": np.append(rng.dirichlet([0.5] * ITEM_COUNT), [0, 0])
    }
    return Neighbours("neighbours", context.vocabulary, arrays | layers, {"repeats": repeats}).validate()


def compute_candidates(model, prefix):
    batch = Corpus.from_sequences([prefix])
    windows = as_readonly(model.compute_states(batch, batch.lengths)["windows"])
    buffers = candidates.allocate_candidate_buffers()
    slots = model.allocate_slots()
    row_count, count = candidates.compute_candidate_features(windows[0], model.catalogue, slots, buffers)
    candidates.release_slots(count, slots, buffers)
    assert not slots.any()
    return windows, (
        buffers.items[candidates.FIRST_ITEM_ROW : row_count].tolist(),
        buffers.features[:row_count] / candidates.FEATURE_SCALE,
        buffers.context[0],
    )


@given(prefixes, st.booleans())
def test_candidates_and_features_match_reference(prefix, repeats):
    items, features, context = compute_candidates(build_model(repeats), prefix)[1]
    window = naive_neighbours.list_recent_items(build_model(repeats), prefix)
    window_items = [x for x in dict.fromkeys(window) if x < ITEM_COUNT and repeats]
    scores = {
        x: sums[-1, -1]
        for x, sums in naive_neighbours.find_reached_items(build_model(repeats), prefix).items()
        if x not in window
    }
    assert items[: len(window_items)] == window_items
    assert (
        len(set(items))
        == len(items)
        == min(len(window_items) + len(scores), candidates.MAX_CANDIDATE_ROWS - candidates.FIRST_ITEM_ROW)
    )
    selected_scores = [scores.pop(x) for x in items[len(window_items) :]]
    assert min(selected_scores, default=1) * 1.05 > max(scores.values(), default=0)
    expected, expected_context = naive_neighbours.compute_features(build_model(repeats), prefix, items)
    # The kernel and the reference may round a query component in opposite directions.
    np.testing.assert_allclose(features, expected, atol=0.03)
    assert np.isclose(features, expected, atol=3e-3).mean() > 0.95
    np.testing.assert_allclose(context, expected_context, atol=1e-4)


@settings(max_examples=30)
@given(prefixes, st.booleans(), st.integers(0, ITEM_COUNT), st.booleans(), seeds)
def test_scorer_and_gradient_match_reference(prefix, repeats, target, may_end, seed):
    model = build_model(repeats)
    network = tuple(build_model(repeats).arrays[name].copy() for name in LAYER_SHAPES)
    windows, candidate_data = compute_candidates(model, prefix)
    may_end = may_end or target == ITEM_COUNT
    target = (
        candidate_data[0][target % len(candidate_data[0])] if target % 2 and candidate_data[0] else target
    )
    expected = naive_neighbours.compute_distribution(model, prefix, *candidate_data, network)
    batch = Corpus.from_sequences([prefix])
    np.testing.assert_allclose(model.probabilities(batch, batch.lengths)[0], expected, rtol=0.02)
    network = scorer.Network(*network)
    networks = network, scorer.convert_to_fixed_point(network)
    direction = [np.random.default_rng(seed).normal(size=x.shape) for x in network]

    def compute_loss(step):
        perturbed = [x + step * d for x, d in zip(network, direction, strict=True)]
        row = naive_neighbours.compute_distribution(model, prefix, *candidate_data, perturbed)
        return -np.log(row[target] / (1 if may_end else 1 - row[-1]))

    gradient = scorer.Network(*map(np.zeros_like, network))
    example = scorer.Examples(windows, np.array([target], "i4"), np.array([may_end]))
    assert scorer.fill_gradient(
        example, model.catalogue, model.allocate_slots(), *networks, gradient
    ) == pytest.approx(compute_loss(0), abs=0.02)
    # The kernel's forward pass is in fixed point, and the reference's is exact.
    slope = sum((g * d).sum() for g, d in zip(gradient, direction, strict=True))
    scale = np.sqrt(sum((g**2).sum() for g in gradient))
    assert slope == pytest.approx((compute_loss(1e-8) - compute_loss(-1e-8)) / 2e-8, abs=0.1 * float(scale))


@given(st.lists(prefixes, min_size=1, max_size=3), st.booleans(), st.sampled_from([1, 20, 150, 999]), seeds)
def test_sparse_queries_match_dense_distributions(rows, repeats, k, seed):
    model = build_model(repeats)
    batch = Corpus.from_sequences(rows)
    rng = np.random.default_rng(seed)
    states = model.compute_states(batch, batch.lengths)
    is_allowed = rng.random(ITEM_COUNT + 1) < rng.choice([0.05, 0.5, 1])
    distributions = model.predict_proba(states)
    is_allowed[0] = True
    ids, probs = rank_prefixes(
        FilteredPredictor(model, RankingFilter(as_readonly(is_allowed), bool(seed % 2))), batch, k
    )
    for actual, ranking, row in zip(
        ids, naive.select_top_k(distributions, ITEM_COUNT + 1), rows, strict=True
    ):
        assert (
            actual[actual >= 0].tolist()
            == [i for i in ranking if is_allowed[i] and not (seed % 2 and i in row)][:k]
        )
    np.testing.assert_array_equal(probs, np.where(ids < 0, np.nan, np.take_along_axis(distributions, ids, 1)))
    targets = rng.integers(ITEM_COUNT + 1, size=len(rows), dtype=np.int32)
    np.testing.assert_array_equal(
        model.query(states, targets=targets).likelihoods, distributions[np.arange(len(rows)), targets]
    )
    samples = model.sample_symbols(states, (np.arange(5000) + 0.5) / 5000, np.zeros(5000, np.int64))
    np.testing.assert_allclose(
        np.bincount(samples, minlength=ITEM_COUNT + 1) / 5000, distributions[0], atol=5e-4
    )
