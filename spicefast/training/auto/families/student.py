"""Small window networks, distilled from the mixture."""

import logging
import math
from dataclasses import replace

from spicefast.errors import UnavailableError
from spicefast.predictors.base import Predictor
from spicefast.training import extra
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import StudentFamily
from spicefast.training.auto.latency import MULTIPLY_ADDS_PER_NANOSECOND
from spicefast.training.auto.policy import COMPACT_PENALTY
from spicefast.training.auto.selection import MemberIndices, Selection
from spicefast.training.context import TrainingContext
from spicefast.training.overhead import has_time_for_torch

_log = logging.getLogger(__name__)
# These sizes keep the first layer's table in the cache.
_HIDDEN_SIZES = ((128, 64), (256, 128))
# With more, the output layer alone costs more than an n-gram lookup, and the soft targets fill memory.
_MAX_OUTPUTS = 256
# These fractions leave time for two students.
_SOFT_TARGETS_BUDGET_FRACTION = 0.25
_STUDENT_BUDGET_FRACTION = 0.45


class MlpStudentFamily(StudentFamily):
    name = "student"

    def is_applicable(self, context: TrainingContext) -> bool:
        return context.vocabulary.output_size <= _MAX_OUTPUTS and not extra.find_missing_packages()

    def add_students(
        self, context: TrainingContext, selection: Selection, teacher: Predictor, members: MemberIndices
    ) -> None:
        soft_targets = None
        optimistic_loss = selection.compute_loss(members)
        window = _choose_window(len(context.corpus.symbols) / len(context.corpus))
        for hidden in _HIDDEN_SIZES:
            latency = self._estimate_latency(window, hidden)
            if not (has_time_for_torch(context) and _could_be_chosen(selection, optimistic_loss, latency)):
                return
            from spicefast.training.neural.devices import resolve_training_device
            from spicefast.training.neural.distillation import SoftTargets

            if soft_targets is None:
                context = replace(context, device=resolve_training_device(context.device))
                sampling_context = context.with_budget_fraction(_SOFT_TARGETS_BUDGET_FRACTION)
                soft_targets = SoftTargets(sampling_context, teacher, window)
            name = f"mlp, {hidden[0]} and {hidden[1]} units"
            student_context = context.with_budget_fraction(_STUDENT_BUDGET_FRACTION)
            try:
                fit = soft_targets.distil(student_context, hidden, self.epochs)
            except UnavailableError as error:
                _log.warning("%s Going on without %s.", error, name)
                continue
            candidate = Candidate(name, fit.holdout_model, fit.refit, group=self.name, latency=latency)
            index = selection.add_trained(candidate, fit.context)
            # The next size is expected to close at most half of the loss gap to the teacher.
            optimistic_loss = (selection.compute_loss(members) + selection.compute_loss((index,))) / 2

    def _estimate_latency(self, window: int, hidden: tuple[int, int]) -> float:
        """The first layer is a sum of lookup-table rows."""
        unit_latency = window / 60 + hidden[1] / MULTIPLY_ADDS_PER_NANOSECOND
        return 60 + hidden[0] * unit_latency + self.latency.estimate_output_layer(hidden[1])


def _could_be_chosen(selection: Selection, loss: float, latency: float) -> bool:
    """Whether a model with `loss` and `latency` would match the best choice so far."""
    objective = -loss - selection.compute_penalty((), COMPACT_PENALTY, latency)
    best_members = selection.choose_members(COMPACT_PENALTY)
    return objective >= selection.compute_objective(best_members, COMPACT_PENALTY)


def _choose_window(mean_length: float) -> int:
    """A lookup table makes a long window cheap, and one that covers the start also encodes the position."""
    return min(8 * math.ceil(1.25 * mean_length / 8 + 0.1), 40)
