"""The interfaces between the search and a model family, one for each stage of the search.

The search creates each family once per run. It calls a family's training method only if `is_applicable` is
true, and with a context whose budget is `budget_fraction` of the remaining time.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from spicefast.predictors.base import Predictor
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.latency import LatencyEstimator
from spicefast.training.auto.selection import MemberIndices, Selection
from spicefast.training.context import TrainingContext


class Family:
    name: ClassVar[str]
    budget_fraction: float = 1

    def __init__(self, latency: LatencyEstimator, epochs: int | None) -> None:
        """`epochs` is the user's limit on the passes over the data, if any."""
        self.latency = latency
        self.epochs = epochs

    def is_applicable(self, context: TrainingContext) -> bool:
        """Whether the data suits this family, and `context` has enough time left to start it."""
        return True

    def requires_mixture(self, context: TrainingContext) -> bool:
        """Whether to try mixtures even where the alphabet's size would rule them out."""
        return False

    def report_skipped(self, context: TrainingContext) -> None:
        """Warn, if the user should know that this family was not trained."""


class StandaloneFit(NamedTuple):
    candidate: Candidate
    validation_ndcg: float
    reserved_seconds: float = 0
    """The time to set aside for its refit and its anomaly thresholds."""


class StandaloneFamily(Family, ABC):
    """Trained first. Its model ranks without scoring the whole alphabet, so it may be the only member."""

    @abstractmethod
    def fit_standalone(self, context: TrainingContext) -> StandaloneFit: ...

    def add_variants(self, selection: Selection) -> None:
        """Add any other sizes that are useful only in a mixture."""


class MemberFamily(Family, ABC):
    """Trained only if mixtures are tried."""

    @abstractmethod
    def add_members(self, context: TrainingContext, selection: Selection) -> None:
        """Train candidates, and pass each to `selection.add_trained`."""


class StudentFamily(Family, ABC):
    """Trained last, and only by `compact`, to imitate the mixture that `auto` would choose."""

    @abstractmethod
    def add_students(
        self, context: TrainingContext, selection: Selection, teacher: Predictor, members: MemberIndices
    ) -> None:
        """Train candidates, and pass each to `selection.add_trained`. `teacher` mixes `members`."""
