"""Kneser-Ney n-gram models: the baseline, which every search trains."""

import time
from functools import partial

from spicefast.training.anomaly.held_out import count_folds
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import StandaloneFamily, StandaloneFit
from spicefast.training.auto.policy import is_small_dataset
from spicefast.training.auto.selection import Selection
from spicefast.training.context import TrainingContext
from spicefast.training.ngram.fit import fit_kneser_ney, search_orders

_ORDERS = (1, 2, 3, 4, 5, 6, 8, 12, 16)
# Retrieval finds long matches more cheaply, so in a mixture with it a lower order may suffice.
_CHEAPER_ORDERS = (2, 4, 6, 8, 12)
# On a small dataset, a lower order could score best by chance.
_MIN_SMALL_DATASET_ORDER = 8
_MAX_CACHED_CONTEXTS = 1 << 20


class NGramFamily(StandaloneFamily):
    name = "kn"
    budget_fraction = 0.3

    def fit_standalone(self, context: TrainingContext) -> StandaloneFit:
        min_order = _MIN_SMALL_DATASET_ORDER if is_small_dataset(context.corpus) else 1
        self._search = search_orders(context, [order for order in _ORDERS if order >= min_order], tuned=True)
        start_time = time.monotonic()
        candidate = self._fit_candidate(context, self._search.order)._replace(curve=self._search.curve)
        self._counting_seconds = time.monotonic() - start_time
        # The n-grams are counted again on all the data, and once for each fold of the anomaly thresholds.
        _, evaluated_fold_count = count_folds(context.corpus)
        reserved_seconds = self._counting_seconds * (2 + 1.5 * evaluated_fold_count)
        return StandaloneFit(candidate, self._search.score, reserved_seconds)

    def add_variants(self, selection: Selection) -> None:
        for order in _CHEAPER_ORDERS:
            if order < self._search.order and selection.context.budget.has_time_for(self._counting_seconds):
                selection.add(self._fit_candidate(selection.context, order))

    def _fit_candidate(self, context: TrainingContext, order: int) -> Candidate:
        fit = partial(
            fit_kneser_ney,
            vocabulary=context.vocabulary,
            order=order,
            smoothing_parameters=self._search.smoothing_parameters.get(order),
            threads=context.threads,
        )
        model = fit(context.train)
        lookup_latency = 70 if len(model.arrays["link"]) > _MAX_CACHED_CONTEXTS else 15
        return Candidate(
            f"kn, order {order}",
            model,
            refit=partial(fit, context.corpus),
            group=self.name,
            latency=lookup_latency * model.order,
            fit_subset=fit,
        )
