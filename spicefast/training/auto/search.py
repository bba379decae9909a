"""Schedule the model families, cheapest first, so that a budget or Ctrl-C leaves some candidates to mix."""

import logging
import math
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from spicefast.errors import UnavailableError
from spicefast.predictors.base import Predictor
from spicefast.training import extra, registry
from spicefast.training.auto import policy
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import (
    Family,
    MemberFamily,
    StandaloneFamily,
    StandaloneFit,
    StudentFamily,
)
from spicefast.training.auto.latency import LatencyEstimator
from spicefast.training.auto.selection import MemberIndices, Selection
from spicefast.training.context import TrainingContext
from spicefast.training.overhead import has_time_to_validate, limit_validation_data

_log = logging.getLogger(__name__)
# With more outputs, one pass over the alphabet for each prefix costs more than any mixture gains.
_MAX_MIXED_OUTPUTS = 1 << 16
# With fewer, if another standalone model beats the baseline, a network learns too little to justify its time.
_MIN_POSITIONS_PER_SYMBOL = 100
_MAX_REPLICAS = 3
_REPLICA_BUDGET_FRACTION = 0.5


class CandidateSearch:
    """Candidate 0 is the baseline: the first family's model, which must set `fit_subset`."""

    def __init__(self, context: TrainingContext, epochs: int | None) -> None:
        self.context = context
        self.selection: Selection | None = None
        """None if mixtures were not tried, for lack of time or because no gain could justify the latency."""
        self._latency = LatencyEstimator.from_corpus(context.corpus, context.vocabulary.output_size)
        self._families: list[Family] = [
            resolve_name(spec.family)(self._latency, epochs) for spec in registry.AUTO_FAMILIES
        ]
        self._standalone_fits: list[tuple[StandaloneFamily, StandaloneFit]] = []

    @property
    def candidates(self) -> list[Candidate]:
        if self.selection:
            return self.selection.candidates
        return [fit.candidate for _, fit in self._standalone_fits]

    @property
    def validation_ndcgs(self) -> list[float]:
        if self.selection:
            return [scores.ndcg for scores in self.selection.scores]
        return [fit.validation_ndcg for _, fit in self._standalone_fits]

    def run(self, budget_fraction: float = 1) -> MemberIndices:
        """Train the candidates in `budget_fraction` of the remaining time, and return `auto`'s choice."""
        context = self._fit_standalone_families(self.context.with_budget_fraction(budget_fraction))
        members = self.choose_members(policy.AUTO_PENALTY)
        if not (self._may_mix(is_baseline_best=members == (0,)) and has_time_to_validate(context, 0)):
            for family in self._families:
                if isinstance(family, MemberFamily):
                    family.report_skipped(context)
            return members
        self.selection = Selection(limit_validation_data(context, 0))
        for family, fit in self._standalone_fits:
            self.selection.add(fit.candidate)
            family.add_variants(self.selection)
        if self._fit_member_families(self.selection):
            _fit_replicas(self.selection)
        return self.selection.choose_auto_members()

    def fit_students(self, teacher: Predictor, members: MemberIndices) -> None:
        """Distil `teacher`, the mixture of `members`, in the time that `run` has left."""
        selection = self.selection
        if selection is None:
            return
        reserved_seconds = sum(fit.reserved_seconds for _, fit in self._standalone_fits)
        selection.context = replace(
            selection.context, budget=self.context.budget.reserve_seconds(reserved_seconds)
        )
        # A student cannot replace a required member.
        if selection.required_members:
            return
        for family in self._families:
            if isinstance(family, StudentFamily) and family.is_applicable(selection.context):
                family_context = selection.context.with_budget_fraction(family.budget_fraction)
                family.add_students(family_context, selection, teacher, members)

    def choose_members(self, penalty: policy.LatencyPenalty) -> MemberIndices:
        """Return the candidates with the best validation score after `penalty`."""
        if self.selection:
            return self.selection.choose_members(penalty)
        latencies = [self._latency.estimate_total([candidate.latency]) for candidate in self.candidates]
        doublings = np.log2(np.maximum(latencies, penalty.free_latency))
        return (int(np.argmax(self.validation_ndcgs * (1 - penalty.gain_per_doubling) ** doublings)),)

    def _fit_standalone_families(self, context: TrainingContext) -> TrainingContext:
        """Return `context` without the time that these families reserve for their refits."""
        for family in self._families:
            if isinstance(family, StandaloneFamily) and family.is_applicable(context):
                fit = family.fit_standalone(context.with_budget_fraction(family.budget_fraction))
                _log.info("Trained %s.", fit.candidate.name)
                self._standalone_fits.append((family, fit))
                if fit.reserved_seconds:
                    context = context.with_reserved_seconds(fit.reserved_seconds)
        return context

    def _may_mix(self, is_baseline_best: bool) -> bool:
        """Whether any member that scores the whole alphabet could justify its latency."""
        if any(family.requires_mixture(self.context) for family in self._families):
            return True
        output_size = self.context.vocabulary.output_size
        is_sparse = self.context.corpus.positions < output_size * _MIN_POSITIONS_PER_SYMBOL
        return output_size <= _MAX_MIXED_OUTPUTS and (is_baseline_best or not is_sparse)

    def _fit_member_families(self, selection: Selection) -> bool:
        """Return False if a family's training device failed."""
        if extra.find_missing_packages():
            _log.warning("Without the `train` extra, auto uses only the models that need no torch.")
        is_device_usable = True
        for family in self._families:
            if not isinstance(family, MemberFamily):
                continue
            if not family.is_applicable(selection.context):
                family.report_skipped(selection.context)
                continue
            try:
                family.add_members(selection.context.with_budget_fraction(family.budget_fraction), selection)
            except UnavailableError as error:
                _log.warning("%s Going on without the %s.", error, family.name)
                is_device_usable = False
        return is_device_usable


def _fit_replicas(selection: Selection) -> None:
    """Retrain the best member from other seeds. Their errors differ, so their mean beats any one."""
    previous_objective = -math.inf
    for seed_offset in range(1, _MAX_REPLICAS + 1):
        members = selection.choose_auto_members()
        objective = selection.compute_objective(members, policy.AUTO_PENALTY)
        best_member = selection.candidates[min(members, key=lambda index: selection.scores[index].loss)]
        has_time = has_time_to_validate(selection.context, 0, policy.SELECTION_STEP_SECONDS)
        has_stalled = objective < previous_objective + policy.MIN_LOSS_GAIN
        if best_member.add_replica is None or has_stalled or not has_time:
            return
        context = selection.context.with_budget_fraction(_REPLICA_BUDGET_FRACTION)
        try:
            best_member.add_replica(replace(context, seed=context.seed + seed_offset))
        except UnavailableError as error:
            _log.warning("%s Going on without another copy of %s.", error, best_member.name)
            return
        previous_objective = objective
