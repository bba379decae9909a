"""The context that a trainer receives besides its method's options, and the results that it returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.options import Device
from spicefast.predictors.base import Predictor
from spicefast.predictors.waits import WaitTable
from spicefast.training.budget import Budget
from spicefast.training.checkpoints import Checkpoint, Checkpoints
from spicefast.training.splitting.holdout import HoldoutSplit

type FitFunction = Callable[[Corpus], Predictor]
"""Fits a model whose hyperparameters are all fixed."""


class FitResult(NamedTuple):
    model: Predictor
    fit_holdout_model: FitFunction
    """Returns the same model trained only on `context.train`."""
    context: "TrainingContext"
    can_cross_validate: bool = False
    """Whether `fit_holdout_model` accepts any subset of the corpus, and is cheap enough to repeat."""
    member_index: int | None = None
    """The mixture member that `fit_holdout_model` corresponds to, or None for the whole model."""
    choice: Mapping[str, Any] | None = None
    """What `compact` chose, and the scores that it chose by."""


class HoldoutFit(NamedTuple):
    holdout_model: Predictor
    """The model trained only on `context.train`."""
    refit: Callable[[], Predictor]
    """Returns the model refitted with the held-out data included."""
    context: "TrainingContext"

    def to_fit_result(self) -> FitResult:
        return FitResult(self.refit(), lambda _: self.holdout_model, self.context)


@dataclass(frozen=True)
class TrainingContext:
    split: HoldoutSplit
    vocabulary: Vocabulary
    seed: int = 0
    device: Device = "cpu"
    threads: int = 1
    progress: bool = False
    budget: Budget = field(default_factory=Budget)
    checkpoints: Checkpoints | None = None
    schema: Schema = field(default_factory=Schema)
    """Describes the corpus's columns. One more column follows them, which marks where open cases stop."""
    export_time: float = math.nan
    """The time up to which the open cases are known to have had no further event."""
    waits: WaitTable | None = None

    def open_checkpoint(self, *key: object) -> Checkpoint:
        """`key` distinguishes one stage of this run from the others."""
        return self.checkpoints.open_stage(self.seed, *key) if self.checkpoints else Checkpoint()

    @property
    def corpus(self) -> Corpus:
        return self.split.corpus

    @property
    def train(self) -> Corpus:
        return self.split.train

    @property
    def valid(self) -> Corpus:
        return self.split.valid

    @property
    def has_holdout(self) -> bool:
        """Whether there was enough data to keep `valid` out of `train`."""
        return self.split.has_holdout

    def with_budget_fraction(self, fraction: float) -> Self:
        """Return this context with `fraction` of the remaining time."""
        return replace(self, budget=self.budget.allot_fraction(fraction))

    def with_budget_seconds(self, seconds: float) -> Self:
        """Return this context with a new budget of `seconds`, which were reserved earlier."""
        return replace(self, budget=self.budget.allot_seconds(seconds))

    def with_reserved_seconds(self, seconds: float) -> Self:
        """Return this context with a budget that leaves `seconds` for later work."""
        return replace(self, budget=self.budget.reserve_seconds(seconds))

    def with_split(self, split: HoldoutSplit) -> Self:
        return replace(self, split=split)

    def fit_on_corpus(self, fit: FitFunction, can_cross_validate: bool = True) -> FitResult:
        """Call `fit` on all the data."""
        return FitResult(fit(self.corpus), fit, self, can_cross_validate)
