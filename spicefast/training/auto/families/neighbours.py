"""The item-to-item model, for large alphabets."""

from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import StandaloneFamily, StandaloneFit
from spicefast.training.context import TrainingContext
from spicefast.training.neighbours.fit import fit_neighbours_with_holdout

# In a smaller alphabet, exact contexts are common enough.
_MIN_OUTPUTS = 1000
# Building the tables cannot stop early, and takes about this long.
_SECONDS_PER_POSITION = 1e-5


class NeighboursFamily(StandaloneFamily):
    name = "neighbours"
    budget_fraction = 0.6

    def is_applicable(self, context: TrainingContext) -> bool:
        table_seconds = context.corpus.positions * _SECONDS_PER_POSITION
        return context.vocabulary.output_size >= _MIN_OUTPUTS and context.budget.has_time_for(table_seconds)

    def fit_standalone(self, context: TrainingContext) -> StandaloneFit:
        model, refit, _ = fit_neighbours_with_holdout(context, self.epochs)
        latency = 7500 + 100 * min(self.latency.prefix_length, 32)
        candidate = Candidate(self.name, model, refit, group=self.name, latency=latency)
        return StandaloneFit(candidate, model.describe()["validation_ndcg5"])
