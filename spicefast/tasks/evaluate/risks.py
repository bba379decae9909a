"""List the open cases that are most at risk, with their reasons."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.predictors.base import Predictor
from spicefast.predictors.silence import condition_on_silence
from spicefast.tasks.as_of import Silence
from spicefast.tasks.outcomes import OutcomeEstimator, OutcomeQuestions
from spicefast_kernels import Array

_MAX_LISTED_CASES = 20
_MIN_LISTED_PROBABILITY = 0.01


def describe_risks(
    predictor: Predictor,
    questions: OutcomeQuestions,
    silence: Silence,
    log: Dataset,
    ends_with: Sequence[int],
) -> dict[str, Any]:
    """Return `attribute_effects` and `at_risk`, where they apply. `ends_with` has the model's ids."""
    model = predictor.outcome_model
    effects = model.settings["attribute_effects"] if model else []
    result: dict[str, Any] = {"attribute_effects": dict(effects)} if effects else {}
    if not cases.has_times(log.corpus):
        questions = replace(questions, deadline=None)
    if not (questions.symbols or questions.deadline is not None or (model and model.target_labels)):
        return result
    corpus = predictor.vocabulary.encode(log)
    is_open = cases.detect_open_cases(corpus, ends_with)
    if not is_open.any():
        return result
    as_of = silence.resolve_time(log)
    conditioned = condition_on_silence(predictor.unwrap(), silence.waits, as_of, not ends_with)
    estimator = OutcomeEstimator(predictor, conditioned, silence.waits, as_of)
    open_cases = corpus.select(is_open)
    kind, name, probs = _predict_risks(estimator, questions, open_cases)
    rows = np.argsort(-probs, kind="stable")[:_MAX_LISTED_CASES]
    rows = rows[probs[rows] >= _MIN_LISTED_PROBABILITY]
    listed_cases = replace(log, corpus=log.corpus.select(is_open).take(rows), ids=None)
    reasons = questions.explain_cases(estimator, open_cases.take(rows), listed_cases)
    case_ids = log.get_names()
    entries = [
        {"id": case_ids[case], "probability": float(probability), "reasons": case_reasons}
        for case, probability, case_reasons in zip(
            np.flatnonzero(is_open)[rows].tolist(), probs[rows], reasons, strict=True
        )
    ]
    return result | {"at_risk": {"kind": kind, "name": name, "open_cases": len(probs), "cases": entries}}


def _predict_risks(
    estimator: OutcomeEstimator, questions: OutcomeQuestions, corpus: Corpus
) -> tuple[str, Any, Array]:
    """Return the kind and name of the answer that reasons explain, and its probability for each case.

    The probability is NaN for a case that is not to be listed.
    """
    if questions.deadline is not None:
        due_times = cases.get_start_times(corpus) + questions.deadline
        # A case that is already overdue needs no prediction.
        is_overdue = due_times < np.fmax(estimator.as_of, cases.get_end_times(corpus))
        return "deadline", "late", np.where(is_overdue, np.nan, estimator.predict_lateness(corpus, due_times))
    model = estimator.predictor.outcome_model
    if model and model.target_labels:
        label = model.settings["rarest_label"]
        probs = model.predict_outcomes(corpus, corpus.lengths).target
        is_explained = (probs.argmax(axis=1) == label) | (len(model.target_labels) == 2)
        return "target", model.target_labels[label], np.where(is_explained, probs[:, label], np.nan)
    symbol = questions.symbols[0]
    chances = estimator.predict_chances(corpus, corpus.lengths, [symbol])[:, 0]
    return "outcome", estimator.predictor.vocabulary.labels[symbol], chances
