"""The LSTM over the whole prefix. Except on a small dataset, a pilot run decides whether to train it."""

import math
from dataclasses import replace
from functools import partial

from spicefast.training import extra
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import MemberFamily
from spicefast.training.auto.latency import MULTIPLY_ADDS_PER_NANOSECOND, LatencyEstimator
from spicefast.training.auto.policy import AUTO_PENALTY, is_small_dataset
from spicefast.training.auto.selection import Selection
from spicefast.training.context import TrainingContext
from spicefast.training.overhead import has_time_for_torch, has_time_to_validate
from spicefast.training.registry import Rnn

# Work is the number of weights times the number of positions trained on.
_PILOT_WORK = 6e10
_PILOT_UNITS = 64
_PILOT_POSITIONS = 1_000_000
_PILOT_BUDGET_FRACTION = 0.25
# The full run is expected to gain this many times as much as the pilot.
_FULL_GAIN_FACTOR = 4
_FULL_BUDGET_FRACTION = 0.8
# Beyond these limits, the full run gains little.
_FULL_WORK = 1e12
_MAX_NANOSECONDS = 22_000
_MAX_UNITS = 192
_MAX_REPLICATED_WORK = 5e10
# The training cost per position besides the matrix products, as an equivalent number of weights.
_OVERHEAD_WEIGHTS = 35_000
# Small embeddings train faster at no loss, until there are so many that the output layer must share them.
_EMBEDDING_DIM = 32
_MAX_OUTPUTS_FOR_SMALL_EMBEDDINGS = 1000


class RnnFamily(MemberFamily):
    name = "rnn"

    def __init__(self, latency: LatencyEstimator, epochs: int | None) -> None:
        super().__init__(latency, epochs)
        self._finished_run_keys: list[object] = []

    def is_applicable(self, context: TrainingContext) -> bool:
        return not extra.find_missing_packages() and has_time_for_torch(context)

    def add_members(self, context: TrainingContext, selection: Selection) -> None:
        from spicefast.training.neural import devices, rnn

        # The device is resolved once, for the replicas and the students too.
        context = replace(context, device=devices.resolve_training_device(context.device))
        selection.context = replace(selection.context, device=context.device)
        units = min(rnn.choose_rnn_hyperparameters(context, Rnn()).units, _MAX_UNITS)
        while units > _PILOT_UNITS and self._estimate_latency(units) > _MAX_NANOSECONDS:
            units -= 16
        if is_small_dataset(context.corpus) or self._run_pilot(context, selection, units):
            # The pilot may have limited the validation data.
            context = context.with_split(selection.context.split)
            self._add_rnn(selection, units, _FULL_WORK, context.with_budget_fraction(_FULL_BUDGET_FRACTION))

    def _run_pilot(self, context: TrainingContext, selection: Selection, full_units: int) -> bool:
        """Add a small RNN, and return whether one of `full_units` is likely to justify its latency."""
        members = selection.choose_auto_members()
        pilot_context = context.with_split(context.split.subsample_train(_PILOT_POSITIONS))
        pilot_index = self._add_rnn(
            selection, _PILOT_UNITS, _PILOT_WORK, pilot_context.with_budget_fraction(_PILOT_BUDGET_FRACTION)
        )
        if pilot_index is None:
            return False
        pilot_loss = min(
            selection.compute_loss((pilot_index,)),
            selection.compute_loss(selection.include_member(members, pilot_index)),
        )
        expected_gain = _FULL_GAIN_FACTOR * (selection.compute_loss(members) - pilot_loss)
        full_penalty = selection.compute_penalty(members, AUTO_PENALTY, self._estimate_latency(full_units))
        return expected_gain >= full_penalty - selection.compute_penalty(members, AUTO_PENALTY)

    def _add_rnn(self, selection: Selection, units: int, work: float, context: TrainingContext) -> int | None:
        """Return the candidate's index, or None if the same run has finished or there is no time."""
        from spicefast.training.neural import rnn

        dim = _EMBEDDING_DIM if context.vocabulary.output_size <= _MAX_OUTPUTS_FOR_SMALL_EMBEDDINGS else None
        options = Rnn(units=units, dim=dim, epochs=self.epochs)
        weight_count = rnn.choose_rnn_hyperparameters(context, options).weight_count
        hyperparameters = rnn.choose_rnn_hyperparameters(
            context, options, work * weight_count / (weight_count + _OVERHEAD_WEIGHTS)
        )
        schedule = hyperparameters.schedule
        if not (self.epochs or is_small_dataset(context.corpus)):
            epochs = math.ceil(schedule.epochs * _compute_distinct_fraction(context))
            schedule = replace(schedule, epochs=epochs)
            hyperparameters = hyperparameters._replace(schedule=schedule)
        run_key = hyperparameters, context.train.positions, context.seed
        if run_key in self._finished_run_keys or not has_time_to_validate(context, weight_count):
            return None
        fit = rnn.fit_rnn_with_holdout(context, hyperparameters)
        self._finished_run_keys.append(run_key)
        total_work = (weight_count + _OVERHEAD_WEIGHTS) * context.train.positions * schedule.epochs
        add_replica = partial(self._add_rnn, selection, units, work)
        candidate = Candidate(
            f"rnn, {units} units" + (", briefly" if work < _FULL_WORK else ""),
            fit.holdout_model,
            fit.refit,
            group=self.name,
            latency=self._estimate_latency(units),
            is_averaged=True,
            add_replica=add_replica if total_work < _MAX_REPLICATED_WORK else None,
        )
        return selection.add_trained(candidate, fit.context)

    def _estimate_latency(self, units: int) -> float:
        """Prefixes share their first steps, which are not counted."""
        step_count = max(self.latency.prefix_length - 2, 1)
        unit_latency = 4 * units / MULTIPLY_ADDS_PER_NANOSECOND + 2.7
        return step_count * units * unit_latency + self.latency.estimate_output_layer(units)


def _compute_distinct_fraction(context: TrainingContext) -> float:
    """Return the fraction of positions left after deduplication. An epoch over duplicates acts as several."""
    sample = context.split.sample_train()
    return sum({row.tobytes(): len(row) + 1 for row in sample}.values()) / sample.positions
