"""The base class of the predictors that are built around one other."""

from spicefast.data.corpus import Corpus
from spicefast.predictors.base import Predictor, StatefulPredictor
from spicefast.predictors.states import States
from spicefast_kernels import Array


class PredictorWrapper(StatefulPredictor):
    """Delegates the states and the distributions to `inner`. A subclass overrides what it changes.

    A state is that of `inner`, as `states.inner`, and the arrays from `compute_own_arrays`. `query` is not
    delegated, so it follows a subclass's `predict_proba`.
    """

    def __init__(self, inner: Predictor) -> None:
        self.inner = inner.unwrap()
        self.vocabulary = inner.vocabulary
        self.max_state_rows = self.inner.max_state_rows

    @property
    def runs_on(self) -> str:
        return self.inner.runs_on

    def compute_own_arrays(self, batch: Corpus, first: Array, origin: States | None) -> dict[str, Array]:
        """Return the arrays that this wrapper adds to each state. The arguments are those of
        `compute_states`.
        """
        return {}

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        inner_states = self.inner.compute_states(batch, first, None if origin is None else origin.inner)
        return States(inner_states, **self.compute_own_arrays(batch, first, origin))

    def predict_proba(self, states: States) -> Array:
        return self.inner.predict_proba(states.inner)
