import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus, Vocabulary
from spicefast.predictors.automaton import Automaton, HiddenMarkov
from tests import naive
from tests.samples import build_small_automaton, draw_prefix_requests


@pytest.mark.kernels
@given(draw_prefix_requests(8, 6), st.booleans())
def test_automaton_with_leak_matches_reference(request, is_sparse):
    model = build_small_automaton(is_sparse)
    assert model.is_sparse == is_sparse
    automaton = tuple(model.arrays.values())
    expected = [
        naive.run_forward_pass(automaton, True, prefix, leak=0.01) for prefix in naive.list_prefixes(*request)
    ]
    actual = model.probabilities(Corpus.from_sequences(request[0]), request[1])
    np.testing.assert_allclose(actual, np.reshape(expected, (-1, 8)), atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize(("state_count", "skip_threshold"), [(1, 1e-12), (13, 0.02), (70, 1e-4)])
def test_batched_forward_pass_is_bit_identical_to_sequential(state_count, skip_threshold):
    rng = np.random.default_rng(state_count)
    transitions = np.pad(rng.dirichlet(np.ones(state_count), state_count + 1), [(0, 0), (0, 1)])
    # Symbol 5 cannot be emitted, and 7 and 8 are not symbols.
    emissions = rng.dirichlet(np.ones(8), state_count).T * (np.arange(8) != 5)[:, None]
    arrays = {
        "transitions": transitions * (transitions > 0.5 / state_count),
        "emissions": emissions,
        "spans": [[0, state_count]] * 8,
        "occupancy": transitions[0],
    }
    model = HiddenMarkov("hmm", Vocabulary(range(7)), arrays, {"skips_below": skip_threshold}).validate()
    symbol_probs = np.array([20, 20, 20, 20, 17, 1, 0, 1, 1]) / 100
    batch = Corpus.from_sequences([rng.choice(9, n, p=symbol_probs) for n in rng.integers(30, size=150)])
    expected = model.predict_proba(
        model.compute_states(batch, batch.lengths, model.initial_states(len(batch)))
    )
    np.testing.assert_array_equal(model.probabilities(batch, batch.lengths), expected)


@pytest.mark.kernels
@given(draw_prefix_requests(4, 6), st.sampled_from([1, 2, 9, 27, 123]), st.integers(0, 99), st.booleans())
def test_spectral_forward_pass_matches_reference(request, rank, seed, signed):
    rng = np.random.default_rng(seed)
    shapes = [rank, (3, rank, rank), (rank, 4), rank, rank]
    automaton = tuple(rng.normal(0.3, 1, shape).astype(np.float32) for shape in shapes)
    automaton[1][2] = 0
    expected = np.reshape(
        [naive.run_forward_pass(automaton, signed, p) for p in naive.list_prefixes(*request)], (-1, 4)
    )
    arrays = dict(zip(Automaton.ARRAYS, automaton, strict=True))
    model = Automaton("spectral", spicefast.Vocabulary(range(3)), arrays, {"recover": not signed})
    actual = model.probabilities(Corpus.from_sequences(request[0]), request[1])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["spectral", "spectral-baseline"])
def test_spectral_automaton_is_stable_on_prefix_of_100000_symbols(trained, name):
    long_probs, short_probs = (
        trained(name).rank([np.arange(100_000) % 7, np.arange(100_000 % 7 + 70) % 7]).probs
    )
    assert long_probs[0] > 0.5
    np.testing.assert_allclose(long_probs, short_probs, atol=1e-3)
