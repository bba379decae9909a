"""Batch EM at 64 states against hmmlearn, which has one thread, from the same initial parameters."""

import numpy as np
import pytest

import spicefast
from spicefast.parallel.threads import Pool
from spicefast.training.hmm import em
from spicefast.training.hmm.topologies import Counts, StandardHmmTopology

STATE_COUNT = 64
ITERATION_COUNT = 3


@pytest.mark.parametrize("problem", [1, 8])
def test_em(compare_speed, get_training_file, problem, threads):
    """Symbols per second for each pass. No state is skipped, and END is a symbol for both."""
    models = pytest.importorskip("hmmlearn.hmm")
    vocabulary, corpus = spicefast.Vocabulary.learn(
        spicefast.read(get_training_file(problem)).corpus.slice(0, 2000)
    )
    chunks = em.SequenceChunks.from_corpus(corpus, vocabulary.eos_id)
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(STATE_COUNT), STATE_COUNT + 1)
    emissions = rng.dirichlet(np.ones(vocabulary.output_size), STATE_COUNT)
    initial_parameters = np.pad(transitions, [(0, 0), (0, 1)]), emissions.T
    topology = StandardHmmTopology(np.ones(vocabulary.output_size), STATE_COUNT)
    peer_history = []

    def ours():
        counts = Counts(*(np.ascontiguousarray(x, np.float32) for x in initial_parameters))
        history = []
        with Pool(threads) as pool:
            for _ in range(ITERATION_COUNT):
                likelihood, counts = em.run_e_step(
                    topology.run_m_step(counts, None), topology.spans, chunks, pool, 0
                )
                history.append(likelihood)
        return history

    def peer():
        # "scaling" is the faster of its two modes.
        model = models.CategoricalHMM(
            STATE_COUNT, n_iter=ITERATION_COUNT, tol=-np.inf, init_params="", implementation="scaling"
        )
        model.startprob_ = transitions[-1]
        model.transmat_ = transitions[:-1]
        model.emissionprob_ = emissions
        peer_history[:] = model.fit(chunks.stream[:, None], chunks.stops - chunks.starts).monitor_.history

    history = compare_speed(
        ours, peer, "hmmlearn", goal=20, item_count=ITERATION_COUNT * corpus.positions, rounds=3
    )
    np.testing.assert_allclose(history, peer_history, rtol=1e-6)
