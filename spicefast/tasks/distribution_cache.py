"""Run a model once for both a ranking and the next event's likelihood."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.predictors.base import iter_state_blocks
from spicefast.predictors.states import States
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast_kernels import Array


class DistributionCache(PredictorWrapper):
    """Keeps each state's output distribution in the state."""

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        return self._attach_rows(super().compute_states(batch, first, origin).inner)

    def advance(self, states: States, symbols: Array) -> States:
        return self._attach_rows(self.inner.advance(states.inner, symbols))

    def predict_proba(self, states: States) -> Array:
        return states["rows"]

    def _attach_rows(self, inner_states: States) -> States:
        rows = np.empty((len(inner_states), self.vocabulary.output_size), np.float32)
        for span, block in iter_state_blocks(self.inner, inner_states):
            rows[span] = block
        return States(inner_states, rows=rows)
