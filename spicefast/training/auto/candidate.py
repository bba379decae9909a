"""A trained model, with everything that the search and the ensemble need to know about it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from spicefast.predictors.base import Predictor
from spicefast.training.context import FitFunction, TrainingContext


class Candidate(NamedTuple):
    name: str
    model: Predictor
    """The model trained without the validation data."""
    refit: Callable[[], Predictor]
    """Returns the final member, refitted with the validation data included."""
    group: Hashable
    """A key shared by all sizes of the same model. A mixture has at most one member of each group."""
    latency: float
    """The estimated nanoseconds to rank one prefix, excluding input and output."""
    is_required: bool = False
    """Whether every mixture includes it, regardless of latency."""
    is_averaged: bool = False
    """Whether `auto` includes its group's best candidate on a small dataset, regardless of latency."""
    reads_columns: bool = False
    """Whether it reads the events' times and attributes."""
    add_replica: Callable[[TrainingContext], object] | None = None
    """Retrains it with the given context's seed, and adds the result to the selection. None if too slow."""
    fit_subset: FitFunction | None = None
    """Fits it on any subset of the corpus. Set only if that is cheap enough for cross-validation."""
    curve: list[dict[str, Any]] | None = None
    """The training curve, if the model does not store it."""

    def get_curve(self) -> list[dict[str, Any]]:
        return self.model.describe().get("curve", []) if self.curve is None else self.curve
