import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus, Vocabulary
from spicefast.parallel.threads import Pool
from spicefast.predictors.automaton import HiddenMarkov
from spicefast.training.hmm import em
from spicefast.training.hmm.topologies import Counts, PfaTopology, StandardHmmTopology
from tests import naive
from tests.samples import draw_corpora, get_ring_sequences


@pytest.mark.kernels
@given(draw_corpora(1, 3, min_size=1), st.booleans(), st.integers(0, 99), st.integers(1, 2))
def test_hmm_e_step_and_forward_pass_match_sum_over_paths(rows, tied, seed, threads):
    rng = np.random.default_rng(seed)
    corpus = Corpus.from_sequences(rows)
    spans = np.array([[0, 2], [2, 3], [3, 4]] if tied else [[0, 4]] * 3)
    transitions = np.pad(rng.dirichlet(np.ones(4), 5), [(0, 0), (0, 1)]).astype(np.float32)
    emissions = (np.ones((3, 2)) if tied else rng.dirichlet(np.ones(3), 4).T.copy()).astype(np.float32)

    def expand_to_all_states(table):
        return np.array(
            [
                np.pad(row[: high - low], (low, 4 - high))
                for row, (low, high) in zip(table, spans, strict=True)
            ]
        )

    expected = naive.compute_hmm_counts(
        transitions, expand_to_all_states(emissions), [[*row, 2] for row in rows]
    )
    with Pool(threads) as pool:
        likelihood, counts = em.run_e_step(
            Counts(transitions, emissions),
            spans[:, [0, 1, 0]],
            em.SequenceChunks.from_corpus(corpus, 2),
            pool,
            0,
        )
    assert likelihood == pytest.approx(expected[0], abs=1e-4)
    np.testing.assert_allclose(counts.transitions, expected[1], atol=1e-4)
    np.testing.assert_allclose(expand_to_all_states(counts.emissions), expected[2], atol=1e-4)
    arrays = {"transitions": transitions, "emissions": emissions, "spans": spans, "occupancy": transitions[0]}
    report = spicefast.Model(HiddenMarkov("hmm", Vocabulary([0, 1]), arrays, {}).validate()).evaluate(corpus)
    assert np.log(report["perplexity"]) == pytest.approx(-expected[0] / corpus.positions, abs=1e-3)


@pytest.mark.parametrize("state_count", [9, 64, 123])
def test_batch_em_increases_likelihood_at_any_vector_width(state_count):
    rng = np.random.default_rng(0)
    chunks = em.SequenceChunks.from_corpus(Corpus.from_sequences(get_ring_sequences()), 7)
    transitions = np.pad(rng.exponential(size=(state_count + 1, state_count)), [(0, 0), (0, 1)])
    counts = Counts(transitions.astype(np.float32), rng.exponential(size=(8, state_count)).astype(np.float32))
    likelihoods = []
    with Pool(1) as pool:
        for _ in range(8):
            model = StandardHmmTopology(np.ones(8), state_count).run_m_step(counts, None)
            likelihood, counts = em.run_e_step(model, np.tile([0, state_count, 0], (8, 1)), chunks, pool, 0)
            assert counts.transitions.sum() == pytest.approx(len(chunks.stream), rel=1e-3)
            likelihoods.append(likelihood)
    assert (np.diff(likelihoods) > 0).all()


@pytest.mark.kernels
@given(draw_corpora(1, 3, min_size=1), st.integers(0, 99), st.sampled_from([3, 40]))
def test_pfa_e_step_matches_sum_over_paths(rows, seed, state_count):
    # Only three states are reachable. With 40 states, that is few enough for the sparse code path.
    topology = PfaTopology(np.ones(3), state_count)
    reachable = np.array([0, 1, state_count - 1])
    columns = np.append([reachable, reachable + state_count], 2 * state_count)
    transitions = np.zeros((state_count, 2 * state_count + 1), np.float32)
    transitions[reachable[:, None], columns] = np.random.default_rng(seed).dirichlet(np.ones(7), 3)
    # The equivalent HMM has a state for each column, with the transitions of that column's target state.
    sources = np.array([*reachable, *reachable, 0, reachable[-1]])
    emissions = np.eye(3)[:, [0, 0, 0, 1, 1, 1, 2]]
    as_hmm = np.pad(transitions[sources[:, None], columns], [(0, 0), (0, 1)])
    likelihood, transition_counts, _ = naive.compute_hmm_counts(
        as_hmm, emissions, [[*row[:2], 2] for row in rows]
    )
    expected = np.zeros_like(transitions)
    np.add.at(expected, (sources[:, None], columns), transition_counts[:, :-1])
    chunks = em.SequenceChunks.from_corpus(Corpus.from_sequences([row[:2] for row in rows]), 2)
    model = Counts(transitions, np.ones((3, state_count)))
    with Pool(1) as pool:
        actual = em.run_e_step(model, topology.spans, chunks, pool, 0)
    assert actual[0] == pytest.approx(likelihood, abs=1e-4)
    np.testing.assert_allclose(actual[1].transitions, expected, atol=1e-4)
