"""The state and memory use of `no_repeats` in long cases."""

import tracemalloc

import numpy as np
import pytest

import spicefast
from spicefast.data.corpus import Corpus
from spicefast.predictors.filters import FilteredPredictor, RankingFilter
from tests.queries import rank_prefixes


def test_filtered_state_advances_from_middle_of_shared_seen_list(trained):
    predictor = trained("kn").predictor
    filtered = FilteredPredictor(
        predictor, RankingFilter.from_options(predictor.vocabulary, False, True, None)
    )
    states = filtered.compute_states(Corpus.from_sequences([[0, 1, 0, 2]]), np.zeros(1, np.int64))
    forks = filtered.advance(states.take(np.array([4, 1, 1, 0])), np.array([3, 2, 0, 5], np.int32))
    expected = rank_prefixes(filtered, Corpus.from_sequences([[0, 1, 0, 2, 3], [0, 2], [0, 0], [5]]), 8)
    np.testing.assert_array_equal(filtered.query(forks, 8)[:2], expected)


def test_tracker_memory_is_linear_in_case_length():
    event_count = 6000
    symbols = list(range(event_count))
    model = spicefast.train([symbols] * 2, "kn", threads=1)
    # The first call compiles the kernels.
    model.tracker(no_repeats=True).add_many(["bot"] * 100, symbols[:100])
    tracker = model.tracker(no_repeats=True)
    tracemalloc.start()
    try:
        results = tracker.add_many(["bot"] * event_count, symbols)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A copy of the seen symbols for each event would take 72 MB.
    assert peak_bytes < 25e6
    assert results.next[-2:] == [[event_count - 1, None], [None]]


@pytest.mark.parametrize("name", ["kn", "neighbours"])
def test_add_many_matches_add_on_interleaved_cases(trained, name):
    model = trained(name)
    rng = np.random.default_rng(0)
    cases = rng.integers(6, size=80).tolist()
    symbols = rng.integers(8, size=80).tolist()
    reference_tracker = model.tracker(3, no_repeats=True)
    expected = [
        reference_tracker.add(case, symbol)["next"] for case, symbol in zip(cases, symbols, strict=True)
    ]
    tracker = model.tracker(3, no_repeats=True)
    halves = [tracker.add_many(cases[half], symbols[half]).next for half in (slice(15), slice(15, None))]
    assert halves[0] + halves[1] == expected
