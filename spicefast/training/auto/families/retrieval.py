"""Approximate matches in the training text."""

from functools import partial

import numpy as np

from spicefast.training import retrieval
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import MemberFamily
from spicefast.training.auto.policy import AUTO_PENALTY
from spicefast.training.auto.selection import Selection
from spicefast.training.context import TrainingContext

_LAGS = (0, 1, 2, 3, 5, 7, 9, 11, 14, 17, 20, 24)
# The lookup lags, and the neighbours per lag. Each size takes twice as long as the previous one.
_SIZES = ((_LAGS[::2], 8), (_LAGS, 16), (_LAGS, 48))
# An upper bound on the time to index a position twice.
_SECONDS_PER_POSITION = 2e-6


class RetrievalFamily(MemberFamily):
    name = "retrieval"

    def is_applicable(self, context: TrainingContext) -> bool:
        indexed_positions = min(context.corpus.positions, retrieval.MAX_POSITIONS)
        return context.budget.has_time_for(indexed_positions * _SECONDS_PER_POSITION)

    def add_members(self, context: TrainingContext, selection: Selection) -> None:
        """Train larger sizes while the last one is chosen."""
        text_index = retrieval.build_index(context.train, context.vocabulary)
        for lags, width in _SIZES:
            model = retrieval.fit_retrieval(text_index, context.vocabulary, lags, width, context.seed)
            candidate = Candidate(
                f"retrieval, {len(lags) * width} neighbours",
                model,
                refit=partial(retrieval.rebuild_index, model, context.corpus),
                group=self.name,
                latency=self._estimate_latency(lags, width),
            )
            index = selection.add_trained(candidate, context)
            if context.budget.is_expired() or index not in selection.choose_members(AUTO_PENALTY):
                return

    def _estimate_latency(self, lags: tuple[int, ...], width: int) -> float:
        lag_count = int(np.count_nonzero(np.array(lags) <= self.latency.prefix_length + 1))
        return 150 + self.latency.output_size + lag_count * (70 + 4.5 * width)
