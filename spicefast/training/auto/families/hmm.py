"""Models with hidden states: an HMM with tied states, one with free states, and a probabilistic automaton."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from spicefast.training import extra
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import MemberFamily
from spicefast.training.auto.latency import LatencyEstimator
from spicefast.training.auto.policy import MIN_LOSS_GAIN
from spicefast.training.auto.selection import Selection
from spicefast.training.context import HoldoutFit, TrainingContext
from spicefast.training.hmm.em import EmConfig
from spicefast.training.hmm.fit import (
    choose_tied_state_count,
    train_by_state_splitting,
    train_from_random_init,
)
from spicefast.training.hmm.topologies import (
    ClonedHmmTopology,
    PfaTopology,
    SplittableTopology,
    StandardHmmTopology,
    Topology,
)

# With more outputs, an HMM of an affordable size has too few states for each symbol.
_MAX_OUTPUTS = 128
# The rnn gains most from time, so these models take little if it follows them.
_BUDGET_FRACTION = 0.25
_BUDGET_FRACTION_WITHOUT_TORCH = 0.5
# The tied HMM's state count as a multiple of sqrt(positions). A step touches few of the states, so there can
# be many.
_TIED_STATE_SCALE = 3
_TIED_EM_CONFIG = EmConfig(30, 1e-4, 200_000, pseudo_count=1, tolerance=0.001)
# The state count is doubled while the remaining doublings, at `_GAIN_FACTOR` times the last gain each, would
# bring the loss within `_MAX_LOSS_GAP` nats of the best loss so far.
_GAIN_FACTOR = 1.5
_MAX_LOSS_GAP = 0.02
# Above this latency, a step with twice the states would be slower than an RNN's.
_MAX_STEP_NANOSECONDS = 250
_MAX_TRANSITIONS = 2_000_000
_MAX_CACHED_WEIGHTS = 100_000


class HmmFamily(MemberFamily):
    name = "hmm"

    def __init__(self, latency: LatencyEstimator, epochs: int | None) -> None:
        super().__init__(latency, epochs)
        has_torch = not extra.find_missing_packages()
        self.budget_fraction = _BUDGET_FRACTION if has_torch else _BUDGET_FRACTION_WITHOUT_TORCH

    def is_applicable(self, context: TrainingContext) -> bool:
        return context.vocabulary.output_size <= _MAX_OUTPUTS

    def add_members(self, context: TrainingContext, selection: Selection) -> None:
        """Give each of the three topologies a third of the time."""
        self._add_tied_hmm(selection, context.with_budget_fraction(1 / 3))
        self._add_growing_sizes(selection, StandardHmmTopology, context.with_budget_fraction(1 / 2))
        self._add_growing_sizes(selection, PfaTopology, context)

    def _add_tied_hmm(self, selection: Selection, context: TrainingContext) -> None:
        if context.budget.is_expired():
            return
        state_count = choose_tied_state_count(
            context.train, context.vocabulary.output_size, _TIED_STATE_SCALE
        )
        config = self._apply_epoch_limit(_TIED_EM_CONFIG)
        fit = train_from_random_init(context, ClonedHmmTopology, state_count, config)
        add_replica = partial(self._add_tied_hmm, selection)
        selection.add_trained(
            self._build_candidate(fit, ClonedHmmTopology, state_count, add_replica), fit.context
        )

    def _add_growing_sizes(
        self,
        selection: Selection,
        topology_type: type[SplittableTopology],
        context: TrainingContext,
        max_states: float = math.inf,
    ) -> None:
        schedule = [
            (state_count, self._apply_epoch_limit(config))
            for state_count, config in _build_growth_schedule(topology_type, context)
            if state_count <= max_states
        ]
        best_loss = min(scores.loss for scores in selection.scores)
        previous_loss = math.inf
        for size_index, fit in enumerate(train_by_state_splitting(context, topology_type, schedule)):
            state_count, _ = schedule[size_index]
            add_replica = partial(self._add_growing_sizes, selection, topology_type, max_states=state_count)
            candidate = self._build_candidate(fit, topology_type, state_count, add_replica)
            loss = selection.compute_loss((selection.add_trained(candidate, fit.context),))
            gain = previous_loss - loss
            optimistic_loss = loss - _GAIN_FACTOR * gain * (len(schedule) - size_index - 1)
            if gain < MIN_LOSS_GAIN or optimistic_loss > best_loss + _MAX_LOSS_GAP:
                return
            if self._estimate_step_latency(candidate.model) > _MAX_STEP_NANOSECONDS:
                return
            previous_loss = loss

    def _apply_epoch_limit(self, config: EmConfig) -> EmConfig:
        return config._replace(rounds=self.epochs or config.rounds)

    def _build_candidate(
        self,
        fit: HoldoutFit,
        topology_type: type[Topology],
        state_count: int,
        add_replica: Callable[[TrainingContext], None],
    ) -> Candidate:
        step_latency = self._estimate_step_latency(fit.holdout_model)
        return Candidate(
            topology_type.name.format(state_count),
            fit.holdout_model,
            fit.refit,
            group=topology_type,
            latency=100 + self.latency.output_size + self.latency.prefix_length * step_latency,
            is_averaged=topology_type is not PfaTopology,
            add_replica=add_replica,
        )

    def _estimate_step_latency(self, model: Any) -> float:
        """Return the latency of one hidden-state update, which reads the rows of the active states."""
        prefixes = self.latency.sample_prefixes
        state_weights = model.compute_states(prefixes, prefixes.lengths)["weights"]
        active_count = (state_weights > model.settings["skips_below"]).sum(axis=1).mean()
        width = state_weights.shape[1]
        transition_count = np.count_nonzero(model.arrays["transitions"])
        if model.settings.get("tied") is False:
            return float(0.03 * transition_count + 0.35 * width)
        if model.is_sparse:
            return float(30 + 0.5 * width + 7 * active_count)
        weights_per_nanosecond = 7 if transition_count > _MAX_CACHED_WEIGHTS else 26
        return float(30 + 0.25 * width + active_count * (1 + width / weights_per_nanosecond))


def _build_growth_schedule(
    topology_type: type[SplittableTopology], context: TrainingContext
) -> list[tuple[int, EmConfig]]:
    """Return the doubling state counts of a free HMM or an automaton, each with its EM settings."""
    root = math.sqrt(context.train.positions)
    if topology_type is StandardHmmTopology:
        config = EmConfig(20, 1e-4, 400_000, 16_000, anneals=True)
        return [(state_count, config) for state_count in _list_state_counts(min(root / 4, 128))]
    max_states = min(0.8 * root, math.sqrt(_MAX_TRANSITIONS / context.vocabulary.output_size))
    # A large automaton needs more smoothing, or many transitions decay to zero before they are needed.
    return [
        (state_count, EmConfig(16, 1e-4, 300_000, pseudo_count=max(state_count / 32, 0.5), anneals=True))
        for state_count in _list_state_counts(max_states)
    ]


def _list_state_counts(max_states: float) -> list[int]:
    return [count for count in (8, 16, 32, 64, 128, 256) if count <= max(max_states, 8)]
