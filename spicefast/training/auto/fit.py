"""The trainers of `auto` and `compact`, which mix the candidates whose gain justifies their latency."""

import logging
from typing import cast

from spicefast.predictors.arrays import ArrayModel
from spicefast.training.auto import policy
from spicefast.training.auto.ensemble import Ensemble, fit_ensemble, refit_ensemble
from spicefast.training.auto.search import CandidateSearch
from spicefast.training.context import FitResult, HoldoutFit, TrainingContext
from spicefast.training.ngram.fit import train_kneser_ney
from spicefast.training.registry import Auto, KneserNey

_log = logging.getLogger(__name__)
_TEACHER_BUDGET_FRACTION = 0.5


def train_auto(context: TrainingContext, options: Auto) -> FitResult:
    if not context.has_holdout:
        _log.warning("There is too little data to compare models on, so this is a Kneser-Ney model.")
        return train_kneser_ney(context, KneserNey())
    search = CandidateSearch(context, options.epochs)
    return refit_ensemble(search, fit_ensemble(search, search.run()))


def train_compact(context: TrainingContext, options: Auto) -> FitResult:
    """Run `auto`'s search, distil its mixture, and choose again with a higher latency penalty."""
    if not context.has_holdout:
        return train_auto(context, options)
    search = CandidateSearch(context, options.epochs)
    teacher = fit_ensemble(search, search.run(_TEACHER_BUDGET_FRACTION))
    search.fit_students(teacher.holdout_model, teacher.members)
    ensemble = fit_ensemble(search, search.choose_members(policy.COMPACT_PENALTY))
    choice = {
        "method": "compact",
        "chosen": "; ".join(search.candidates[index].name for index in ensemble.members),
        "validation_ndcg5": ensemble.holdout_model.settings["validation_ndcg5"],
        "auto_validation_ndcg5": teacher.holdout_model.settings["validation_ndcg5"],
    }
    return _refit_compact(search, ensemble)._replace(choice=choice)


def _refit_compact(search: CandidateSearch, ensemble: Ensemble) -> FitResult:
    """A single model is saved without a mixture around it, so that it can be exported."""
    candidate = search.candidates[ensemble.members[0]]
    if len(ensemble.members) > 1 or candidate.reads_columns:
        return refit_ensemble(search, ensemble, may_add_baseline=False)
    if candidate.fit_subset:
        fit_result = search.context.fit_on_corpus(candidate.fit_subset)
        cast(ArrayModel, fit_result.model).settings["curve"] = search.candidates[0].get_curve()
        return fit_result
    context = search.selection.context if search.selection else search.context
    return HoldoutFit(candidate.model, candidate.refit, context).to_fit_result()
