"""The contract of every Predictor. An entry in `samples.SMALL` adds a model to these tests."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import spicefast
from spicefast import Corpus, DataError, Predictor, Vocabulary
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast.engine.cpu import CpuEngine, CpuRecurrentEngine
from spicefast.engine.cuda import open_graph
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.predictors.base import iter_probability_blocks
from spicefast.predictors.filters import FilteredPredictor, RankingFilter
from spicefast.predictors.query import gather_likelihoods
from spicefast.predictors.rollout import MultiStepPredictor
from spicefast.runner import ExecutionOptions
from tests import naive
from tests.queries import rank_and_score, rank_prefixes
from tests.samples import (
    NETWORKS,
    ON_GPU,
    SMALL,
    CountingPredictor,
    build_classifier,
    build_small_automaton,
    build_small_mixture,
    build_small_retrieval,
    build_small_time_predictor,
    get_ring_sequences,
    serialize_model,
)

ENGINES = {
    "fp32": lambda network: CpuEngine(network, int8=False),
    "int8": lambda network: CpuEngine(network, int8=True),
}
CASES = [pytest.param((name, None), id=name) for name in SMALL if name not in NETWORKS] + [
    pytest.param((name, engine), id=f"{name}-{engine}") for name in NETWORKS for engine in ENGINES
]
COMPOSED = {
    "mixture": build_small_mixture,
    "tolerant": lambda trained: ApproximateMatchNGram(trained("kn-order-9").predictor, 0.9),
    "retrieval": lambda trained: build_small_retrieval(),
    "events": lambda trained: build_small_time_predictor().inner,
    "timed": lambda trained: build_small_time_predictor(),
    "sparse-automaton": lambda trained: build_small_automaton(is_sparse=True),
    "after-next": lambda trained: MultiStepPredictor(trained("hmm").predictor, 2),
    "four-ahead": lambda trained: MultiStepPredictor(trained("kn").predictor, 4),
    "users-own": lambda trained: spicefast.Model(CountingPredictor()).predictor,
    "classifier": lambda trained: (
        spicefast.Model.open(build_classifier(7), "own", ExecutionOptions("cpu")).predictor
    ),
    "rnn-fp32": lambda trained: CpuRecurrentEngine(trained("rnn").predictor.network, False),
    "rnn-int8": lambda trained: CpuRecurrentEngine(trained("rnn").predictor.network, True),
}
CASES += [pytest.param((name, None), id=name) for name in COMPOSED]
GRAPH_DEVICES = {"graph": "cpu", "graph-on-cuda": "cuda"}
# Together, these models cover every lowering. tests/engine compares each model's graph with its kernels.
CASES += [
    pytest.param((name, engine), id=f"{name}-{engine}", marks=ON_GPU if device == "cuda" else ())
    for name in (
        "kn",
        "cnn",
        "lstm",
        "spectral",
        "neighbours",
        "mixture",
        "retrieval",
        "events",
        "sparse-automaton",
    )
    for engine, device in GRAPH_DEVICES.items()
]
UNK_ID = 8
SEQUENCES = [[], [0], [UNK_ID], [0, 1, UNK_ID, 3, 4], [6] * 9, *get_ring_sequences()[:30]]
BATCH = Corpus.from_sequences(SEQUENCES)


@pytest.fixture(scope="module", params=CASES)
def predictor(request, trained):
    name, engine = request.param
    predictor = COMPOSED[name](trained) if name in COMPOSED else trained(name).predictor
    if engine in GRAPH_DEVICES:
        return open_graph(predictor, GRAPH_DEVICES[engine], "auto")
    return ENGINES[engine](predictor.network) if engine else predictor


@pytest.fixture(scope="module")
def distributions(predictor):
    return predictor.probabilities(BATCH, zero_prefix_lengths(BATCH))


class ConstantPredictor(Predictor):
    vocabulary = Vocabulary(range(4))

    def __init__(self, rows):
        self.rows = rows

    def probabilities(self, batch, first):
        return self.rows


def test_probabilities_are_normalized_distributions(predictor, distributions):
    assert predictor.vocabulary.unk_id == UNK_ID
    assert (distributions.shape, distributions.dtype) == ((BATCH.positions, 8), np.float32)
    assert distributions.min() >= 0
    np.testing.assert_allclose(distributions.sum(axis=1), 1, atol=1e-5)


def test_probabilities_do_not_depend_on_later_symbols(predictor, distributions):
    prefixes = Corpus.from_sequences(naive.list_prefixes(SEQUENCES, zero_prefix_lengths(BATCH)))
    np.testing.assert_array_equal(predictor.probabilities(prefixes, prefixes.lengths), distributions)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_probabilities_do_not_depend_on_batch(predictor, distributions, batch_size):
    parts = [BATCH.slice(start, start + batch_size) for start in range(0, len(BATCH), batch_size)]
    with ThreadPoolExecutor(3) as pool:
        actual = np.concatenate(
            list(pool.map(lambda part: predictor.probabilities(part, part.lengths), parts))
        )
    np.testing.assert_array_equal(actual, distributions[np.cumsum(BATCH.lengths + 1) - 1])


@pytest.mark.parametrize("k", [1, 5, 8, 50])
def test_top_k_matches_distributions(predictor, distributions, k):
    ids, probs = rank_prefixes(predictor, BATCH, k, zero_prefix_lengths(BATCH))
    assert ids.tolist() == naive.select_top_k(distributions, k)
    np.testing.assert_array_equal(probs, np.take_along_axis(distributions, ids, 1))
    np.testing.assert_array_equal(
        rank_prefixes(predictor, BATCH, k)[0], ids[np.cumsum(BATCH.lengths + 1) - 1]
    )


@pytest.mark.parametrize("k", [1, 3, 50])
@pytest.mark.parametrize(
    "options", [(True, False, None), (False, True, None), (False, True, [1, 2, 6, None])]
)
def test_filtered_top_k_ranks_allowed_outputs(predictor, distributions, k, options):
    ranking_filter = RankingFilter.from_options(predictor.vocabulary, *options)
    prefixes = naive.list_prefixes(SEQUENCES, zero_prefix_lengths(BATCH))
    expected = [
        [i for i in ranking if ranking_filter.outputs[i] and not (ranking_filter.no_repeats and i in prefix)][
            :k
        ]
        for ranking, prefix in zip(naive.select_top_k(distributions, 8), prefixes, strict=True)
    ]
    filtered = FilteredPredictor(predictor, ranking_filter)
    *observed, likelihoods = rank_and_score(filtered, BATCH, k)
    np.testing.assert_array_equal(likelihoods, gather_likelihoods(distributions, build_targets(BATCH, 7)))
    for ids, probs in (
        observed,
        rank_prefixes(filtered, BATCH, k, zero_prefix_lengths(BATCH)),
        filtered.query(filtered.compute_states(BATCH, zero_prefix_lengths(BATCH)), k)[:2],
    ):
        assert [row[row >= 0].tolist() for row in ids] == expected
        np.testing.assert_array_equal(
            probs, np.where(ids < 0, np.nan, np.take_along_axis(distributions, ids, 1))
        )


def test_probability_blocks_concatenate_to_distributions(predictor, distributions, monkeypatch):
    monkeypatch.setattr("spicefast.predictors.base._MAX_BLOCK_ELEMENTS", 0)
    blocks = [block for _, block in iter_probability_blocks(predictor, BATCH, zero_prefix_lengths(BATCH))]
    assert len(blocks) > 10
    np.testing.assert_array_equal(np.concatenate(blocks), distributions)


def test_query_with_targets_matches_distributions(predictor, distributions):
    ids, _, likelihoods = rank_and_score(predictor, BATCH, 3)
    targets = naive.list_targets(SEQUENCES, zero_prefix_lengths(BATCH), 7)
    assert ids.tolist() == naive.select_top_k(distributions, 3)
    assert likelihoods.tolist() == [
        0 if target == UNK_ID else row[target] for row, target in zip(distributions, targets, strict=True)
    ]


def test_advance_matches_whole_prefix_queries(predictor, distributions):
    states = predictor.initial_states(len(BATCH))
    active = np.arange(len(BATCH))
    starts = BATCH.offsets[:-1]
    targets = build_targets(BATCH, 7)
    for length in range(BATCH.lengths.max() + 1):
        row_indices = starts[active] + active + length
        np.testing.assert_array_equal(predictor.predict_proba(states), distributions[row_indices])
        assert predictor.query(states, 3).ids.tolist() == naive.select_top_k(distributions[row_indices], 3)
        expected = [
            0 if target == UNK_ID else row[target]
            for row, target in zip(distributions[row_indices], targets[row_indices], strict=True)
        ]
        assert predictor.query(states, targets=targets[row_indices]).likelihoods.tolist() == expected
        # Reversed at each step, as states may be dropped and reordered freely.
        continuing = np.flatnonzero(BATCH.lengths[active] > length)[::-1]
        active = active[continuing]
        states = predictor.advance(states.take(continuing), BATCH.symbols[starts[active] + length])


def test_compute_states_resumes_from_any_state(predictor, distributions):
    split_points = BATCH.lengths // 2
    prefixes = BATCH.gather_ranges(BATCH.offsets[:-1], split_points)
    suffixes = BATCH.gather_ranges(BATCH.offsets[:-1] + split_points, BATCH.lengths - split_points)
    states = predictor.compute_states(
        suffixes, suffixes.lengths // 3, predictor.compute_states(prefixes, split_points)
    )
    is_requested = compute_prefix_lengths(BATCH, zero_prefix_lengths(BATCH)) >= (
        split_points + suffixes.lengths // 3
    ).repeat(BATCH.lengths + 1)
    np.testing.assert_array_equal(predictor.predict_proba(states), distributions[is_requested])


def test_sample_symbols_follows_distributions(predictor):
    batch = BATCH.slice(0, 6)
    sample_count = 2000
    states = predictor.compute_states(batch, batch.lengths)
    uniforms = (np.arange(sample_count) + 0.5) / sample_count
    for i, row in enumerate(predictor.predict_proba(states)):
        samples = predictor.sample_symbols(states, uniforms, np.full(sample_count, i))
        np.testing.assert_allclose(np.bincount(samples, minlength=8) / sample_count, row, atol=0.004)


def test_tracker_matches_ranking_of_each_prefix(predictor, distributions):
    cases = np.random.default_rng(0).permutation(np.arange(len(SEQUENCES)).repeat(BATCH.lengths)).tolist()
    iterators = [iter(row) for row in SEQUENCES]
    tracker = spicefast.Model(predictor).tracker(3)
    symbols = [next(iterators[case]) for case in cases]
    results = [
        *tracker.add_many(cases[:100], symbols[:100]),
        *map(tracker.add, cases[100:120], symbols[100:120]),
    ]
    results += tracker.add_many(cases[120:], symbols[120:])
    for result, case, symbol in zip(results, cases, symbols, strict=True):
        row_index = BATCH.offsets[case] + case + result["position"]
        assert result["next"] == [
            None if i == 7 else i for i in naive.select_top_k(distributions[row_index : row_index + 1], 3)[0]
        ]
        assert result["probs"] == sorted(distributions[row_index].tolist())[:-4:-1]
        assert np.exp(-result["surprise"]) == pytest.approx(
            0 if symbol == UNK_ID else distributions[row_index - 1, symbol]
        )


def test_empty_batch_gives_empty_rankings(predictor):
    assert rank_prefixes(predictor, Corpus.from_sequences([]), 5)[0].shape == (0, 5)


@pytest.mark.parametrize(("row", "min_length"), [([9], 0), ([1], 2), ([1], -1)])
def test_out_of_range_symbol_or_prefix_length_is_rejected(predictor, row, min_length):
    with pytest.raises(DataError):
        predictor.probabilities(Corpus.from_sequences([row]), np.array([min_length]))
    with pytest.raises(DataError):
        rank_prefixes(predictor, Corpus.from_sequences([row]), 5, np.array([min_length]))


def test_filtered_query_computes_each_distribution_once(monkeypatch):
    monkeypatch.setattr("spicefast.predictors.base._MAX_BLOCK_ELEMENTS", 0)
    counting_predictor = CountingPredictor()
    row_counts = []

    def record_probabilities(batch, first):
        distributions = CountingPredictor().probabilities(batch, first)
        row_counts.append(len(distributions))
        return distributions

    counting_predictor.probabilities = record_probabilities
    filtered = FilteredPredictor(
        spicefast.Model(counting_predictor).predictor,
        RankingFilter.from_options(counting_predictor.vocabulary, True, True, None),
    )
    ids = rank_and_score(filtered, BATCH, 3)[0]
    assert len(row_counts) > 10
    assert sum(row_counts) == BATCH.positions
    np.testing.assert_array_equal(ids, rank_prefixes(filtered, BATCH, 3, zero_prefix_lengths(BATCH))[0])


@pytest.mark.parametrize("row_type", [np.float32, np.float64, list])
def test_top_k_prefers_lower_id_on_ties_for_any_row_type(row_type):
    ids, probs = rank_prefixes(
        ConstantPredictor(row_type([[0.1, 0.3, 0.1, 0.3, 0.2]])), Corpus.from_sequences([[]]), 4
    )
    assert (ids.tolist(), probs[0].tolist()) == ([[1, 3, 4, 0]], pytest.approx([0.3, 0.3, 0.2, 0.1]))


@pytest.mark.parametrize(
    ("row", "message"), [([0.5, 0.5], "shape"), ([2, -1, 0, 0, 0], "not a distribution")]
)
def test_invalid_distribution_is_rejected(row, message):
    with pytest.raises(DataError, match=message):
        rank_prefixes(ConstantPredictor(np.array([row])), Corpus.from_sequences([[]]), 4)


@pytest.mark.parametrize("name", SMALL)
def test_save_and_load_preserve_model(trained, name, tmp_path):
    model = trained(name)
    model.save(tmp_path / "model")
    loaded = spicefast.load(tmp_path / "model", device="cpu")
    assert (loaded.vocabulary, loaded.info()) == (model.vocabulary, model.info())
    np.testing.assert_array_equal(loaded.rank(SEQUENCES, 8).probs, model.rank(SEQUENCES, 8).probs)
    assert serialize_model(loaded) == (tmp_path / "model").read_bytes()


@pytest.mark.parametrize("name", SMALL)
def test_rankings_are_independent_of_thread_count(trained, name):
    serial, parallel = (trained(name).rank(SEQUENCES * 100, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(serial.symbols, parallel.symbols)
    np.testing.assert_array_equal(serial.probs, parallel.probs)


@pytest.mark.parametrize("name", SMALL)
def test_model_learns_ring_sequences(trained, name):
    assert [ranking[0] for ranking in trained(name).rank([[0], [0, 1], [0, 1, 2, 3]])] == [1, 2, 4]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    "data", [[[3]], [[]], [[4, 7, 8]], [[1, 1, 1]] * 12, [[n, n + 20] for n in range(12)]]
)
def test_model_trained_on_tiny_corpus_ranks_every_known_symbol(name, data, tmp_path):
    spicefast.train(data, output=tmp_path / "model", threads=1, **SMALL[name])
    for ranking in spicefast.load(tmp_path / "model").rank([[], data[0], [99]], 30):
        assert Counter(ranking) == Counter({None}.union(*data))
