"""Estimate a model's time outside its training steps (validation, refit, export), and fit it to a budget."""

import sys

from spicefast.training.context import TrainingContext
from spicefast.training.splitting.holdout import MAX_POSITIONS

MIN_VALIDATION_POSITIONS = 2000
"""With time to validate on fewer positions, a member's weight cannot be fitted, so it is not tried."""
# Costs are estimated for one slow core, in multiply-adds. A softmax and its ranking cost 100 per output.
_WORK_PER_SECOND = 3e10
_WORK_PER_OUTPUT = 100
# Validating, mixing, refitting and setting thresholds take about this many passes over the held-out data.
_VALIDATION_PASSES = 14
# Exporting, checking and saving a weight costs as much as using it at this many positions.
_WORK_PER_WEIGHT = 6000
_VALIDATION_BUDGET_FRACTION = 0.2
_MIN_LIMITED_POSITIONS = 100
_TORCH_IMPORT_SECONDS = 3


def has_time_to_validate(context: TrainingContext, weight_count: int, startup_seconds: float = 0) -> bool:
    """Whether there is time to validate a model of `weight_count` weights after `startup_seconds`."""
    seconds = _estimate_required_budget(context, weight_count, MIN_VALIDATION_POSITIONS)
    return context.budget.has_time_for(startup_seconds + seconds)


def has_time_for_torch(context: TrainingContext) -> bool:
    return has_time_to_validate(context, 0, 0 if "torch" in sys.modules else _TORCH_IMPORT_SECONDS)


def limit_validation_data(context: TrainingContext, weight_count: int) -> TrainingContext:
    """Return `context` with only as much validation data as a model of `weight_count` has time for."""
    if context.budget.has_time_for(_estimate_required_budget(context, weight_count, MAX_POSITIONS)):
        return context
    seconds = context.budget.remaining_seconds * _VALIDATION_BUDGET_FRACTION
    positions = seconds / _estimate_seconds_per_position(context, weight_count)
    max_positions = int(min(max(positions, _MIN_LIMITED_POSITIONS), MAX_POSITIONS))
    return context.with_split(context.split.limit_validation(max_positions))


def estimate_overhead_seconds(context: TrainingContext, weight_count: int) -> float:
    validation_seconds = _estimate_seconds_per_position(context, weight_count) * context.valid.positions
    return validation_seconds + weight_count * _WORK_PER_WEIGHT / _WORK_PER_SECOND


def reserve_overhead(context: TrainingContext, weight_count: int) -> TrainingContext:
    """Return `context` with the time that remains for the training steps of a model of `weight_count`."""
    return context.with_reserved_seconds(estimate_overhead_seconds(context, weight_count))


def _estimate_required_budget(context: TrainingContext, weight_count: int, positions: int) -> float:
    """Return the smallest budget, in seconds, whose fraction for validation covers `positions`."""
    seconds = min(positions, context.valid.positions) * _estimate_seconds_per_position(context, weight_count)
    return seconds / _VALIDATION_BUDGET_FRACTION


def _estimate_seconds_per_position(context: TrainingContext, weight_count: int) -> float:
    work = weight_count + _WORK_PER_OUTPUT * context.vocabulary.output_size
    return _VALIDATION_PASSES * work / _WORK_PER_SECOND
