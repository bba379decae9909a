"""Size and train hidden Markov models and probabilistic automata."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.training.context import FitResult, HoldoutFit, TrainingContext
from spicefast.training.hmm import em
from spicefast.training.hmm.topologies import ClonedHmmTopology, SplittableTopology, StandardHmmTopology
from spicefast.training.overhead import limit_validation_data, reserve_overhead
from spicefast.training.registry import Hmm
from spicefast_kernels import Array

# The total positions that a default run trains on, with free states and with tied states.
_TRAINING_POSITIONS = (40_000_000, 16_000_000)
_MAX_EPOCHS = 150
_SKIP_THRESHOLD = 1e-5
# With more outputs, tied states would need too large a matrix to be the default.
_MAX_TIED_OUTPUTS = 1024
# The standard deviation of the log-normal noise that perturbs the copies of a split state.
_SPLIT_NOISE = 1.5


def train_hmm(context: TrainingContext, options: Hmm) -> FitResult:
    train = context.train
    output_size = context.vocabulary.output_size
    # With fewer free states than symbols, the state could not even encode the last symbol.
    is_better_tied = (
        options.states is None and choose_free_state_count(train) < output_size <= _MAX_TIED_OUTPUTS
    )
    tied = is_better_tied if options.tied is None else options.tied
    states = options.states or (
        choose_tied_state_count(train, output_size) if tied else choose_free_state_count(train)
    )
    epochs = options.epochs or min(max(_TRAINING_POSITIONS[tied] // train.positions, 3), _MAX_EPOCHS)
    return train_from_random_init(
        context,
        ClonedHmmTopology if tied else StandardHmmTopology,
        states,
        em.EmConfig(epochs, _SKIP_THRESHOLD),
    ).to_fit_result()


def train_from_random_init(
    context: TrainingContext,
    topology_type: type[ClonedHmmTopology | StandardHmmTopology],
    state_count: int,
    config: em.EmConfig,
) -> HoldoutFit:
    topology = topology_type(_count_outputs(context), state_count)
    # Only one symbol's states are active at a time.
    weight_count = topology.width * (state_count + context.vocabulary.output_size)
    context = limit_validation_data(context, weight_count)
    initial_counts = em.sample_initial_counts(topology, np.random.default_rng(context.seed))
    result = em.run_em(reserve_overhead(context, weight_count), topology, initial_counts, config)
    return em.build_holdout_fit(context, topology, result, config.least)


def train_by_state_splitting(
    context: TrainingContext,
    topology_type: type[SplittableTopology],
    schedule: Sequence[tuple[int, em.EmConfig]],
) -> Iterator[HoldoutFit]:
    """Yield a model per state count in `schedule`, initialised by splitting the previous one's states."""
    rng = np.random.default_rng(context.seed)
    topology = topology_type(_count_outputs(context), schedule[0][0])
    counts = em.sample_initial_counts(topology, rng)
    for state_count, config in schedule:
        if context.budget.is_expired():
            return
        if state_count > topology.states:
            topology, counts = topology.split_states(counts, state_count, _SPLIT_NOISE, rng)
        result = em.run_em(context, topology, counts, config)
        yield em.build_holdout_fit(context, topology, result, config.least)
        counts = result.counts


def choose_free_state_count(corpus: Corpus) -> int:
    return min(max(int(math.sqrt(corpus.positions) / 4), 2), 64)


def choose_tied_state_count(corpus: Corpus, output_size: int, scale: float = 1.5) -> int:
    return max(min(int(scale * math.sqrt(corpus.positions)), 1024), 2 * output_size)


def _count_outputs(context: TrainingContext) -> Array:
    counts = np.bincount(context.train.symbols, minlength=context.vocabulary.output_size) + 0.5
    counts[-1] += len(context.train)
    return counts
