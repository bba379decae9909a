import numpy as np
import pytest

import spicefast
from spicefast import Corpus, Vocabulary
from spicefast.parallel.threads import Pool
from spicefast.training.context import TrainingContext
from spicefast.training.hmm import em
from spicefast.training.hmm import fit as hmm
from spicefast.training.hmm.topologies import PfaTopology, StandardHmmTopology
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import get_ring_sequences, serialize_model


@pytest.mark.parametrize("topology_class", [StandardHmmTopology, PfaTopology])
def test_split_states_preserves_likelihood_without_noise(topology_class):
    rng = np.random.default_rng(0)
    chunks = em.SequenceChunks.from_corpus(Corpus.from_sequences(get_ring_sequences()), 7)
    unsplit = topology_class(np.ones(8), 5), em.sample_initial_counts(topology_class(np.ones(8), 5), rng)
    with Pool(1) as pool:
        before, after, noisy = (
            em.run_e_step(topology.run_m_step(counts, None), topology.spans, chunks, pool, 0)[0]
            for topology, counts in (
                unsplit,
                *(unsplit[0].split_states(unsplit[1], 12, noise, rng) for noise in (0, 1)),
            )
        )
    assert after == pytest.approx(before, rel=1e-5) != noisy


@pytest.mark.parametrize("topology_class", [StandardHmmTopology, PfaTopology])
def test_state_splitting_learns_pattern_that_smallest_model_cannot(topology_class):
    # Symbol 2 follows every five random symbols.
    rows = np.random.default_rng(0).integers(2, size=(600, 24))
    rows[:, 5::6] = 2
    context = TrainingContext(HoldoutSplit(Corpus.from_sequences(rows.tolist()), 0), Vocabulary(range(3)))
    config = em.EmConfig(15, 1e-4, batch=500, anneals=True)
    models = [
        fit.refit()
        for fit in hmm.train_by_state_splitting(
            context, topology_class, [(n, config) for n in (3, 6, 12, 24)]
        )
    ]
    smallest_model_prob, largest_model_prob = (
        model.probabilities(Corpus.from_sequences([[0, 1, 1, 0, 1]]), np.array([5]))[0, 2]
        for model in models[::3]
    )
    assert smallest_model_prob < 0.6 < 0.9 < largest_model_prob


def test_hmm_trains_on_long_sequence_in_chunks():
    model = spicefast.train([(np.arange(20_000) % 5).tolist()], "hmm", tied=True, states=12, epochs=3)
    assert model.rank([np.arange(100_003) % 5], 1) == [[3]]


def test_multithreaded_hmm_training_is_reproducible():
    first, second = (spicefast.train(get_ring_sequences(), "hmm", epochs=3, threads=3) for _ in range(2))
    assert serialize_model(first) == serialize_model(second)


@pytest.mark.parametrize("seed", range(5))
def test_hmm_distinguishes_symbols_of_small_alphabet(seed):
    model = spicefast.train([list("abc")] * 20, "hmm", seed=seed)
    assert model.rank([[], ["a"], ["a", "b"], ["a", "b", "c"]], 1) == [["a"], ["b"], ["c"], [None]]


def test_hmm_distinguishes_symbols_of_large_alphabet():
    assert spicefast.train([range(100)] * 20, "hmm").evaluate([range(100)])["accuracy"] == 1
