"""How cases will turn out: their target's label, the chance of a symbol, and the chance of being late."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.silence import compute_silences
from spicefast.errors import UsageError
from spicefast.formats.results.table import Column, LabelledNumbers, ObjectColumn
from spicefast.predictors.base import Predictor
from spicefast.predictors.outcomes import OutcomePredictor
from spicefast.predictors.rollout import estimate_outcome_probability
from spicefast.predictors.waits import WaitTable
from spicefast.tasks.explanation import AnswerFunction, explain_answers
from spicefast.tasks.time_prediction import predict_lateness
from spicefast_kernels import Array

# A trained chance is adjusted for silence over this many of the likeliest next symbols.
_NEXT_SYMBOL_COUNT = 3
_MIN_PROBABILITY = 1e-6
_MIN_START_PROBABILITY = 0.9


@dataclass(frozen=True)
class OutcomeEstimator:
    predictor: Predictor
    conditioned: Predictor
    """`predictor`, unwrapped, and conditioned on the silence up to `as_of`."""
    waits: WaitTable | None
    as_of: float
    """NaN to ignore silence."""
    max_length: int = 1000
    seed: int = 0

    def predict_chances(self, corpus: Corpus, first: Array, symbols: Sequence[int]) -> Array:
        """Return (prefixes, symbols). A symbol that the model has no head for is summed over paths."""
        model = self.predictor.outcome_model
        chances = {}
        if model and not set(symbols).isdisjoint(model.outcome_symbols):
            trained_chances = model.predict_outcomes(corpus, first).chances
            if self.waits and not np.isnan(self.as_of):
                trained_chances = self._adjust_for_silence(model, corpus, trained_chances)
            chances = dict(zip(model.outcome_symbols, trained_chances.T, strict=True))
        if other_symbols := [x for x in symbols if x not in chances]:
            states, state_indices = self.conditioned.compute_states(corpus, first).deduplicate()
            for symbol in other_symbols:
                probs = estimate_outcome_probability(
                    self.conditioned, states, symbol, self.max_length, self.seed
                )
                chances[symbol] = probs[state_indices]
        return np.column_stack([chances[x] for x in symbols])

    def predict_lateness(self, corpus: Corpus, due_times: Array) -> Array:
        """Return the probability that each case ends after its due time."""
        time_model = self.predictor.time_model
        assert time_model is not None
        silences = compute_silences(corpus, self.as_of)
        end_ids = np.full(len(corpus), self.predictor.vocabulary.eos_id, np.int32)
        end_probs = self.conditioned.query_prefixes(corpus, corpus.lengths, targets=end_ids).likelihoods
        return predict_lateness(time_model, self.waits, corpus, silences, end_probs, due_times)

    def _adjust_for_silence(self, model: OutcomePredictor, corpus: Corpus, chances: Array) -> Array:
        """Silence changes which symbol comes next. Shift the log odds by what that does, one step ahead."""
        (rows,) = np.nonzero(compute_silences(corpus, self.as_of) > 0)
        if not len(rows):
            return chances
        silent_cases = corpus.take(rows)
        with_silence, without_silence = (
            _to_log_odds(self._look_ahead(model, predictor, silent_cases))
            for predictor in (self.conditioned, self.predictor)
        )
        chances[rows] = 1 / (1 + np.exp(without_silence - with_silence - _to_log_odds(chances[rows])))
        return chances

    def _look_ahead(self, model: OutcomePredictor, predictor: Predictor, corpus: Corpus) -> Array:
        """Return the expected chances, if the likeliest next symbols of `predictor` occur at `as_of`."""
        assert corpus.columns is not None
        eos_id = predictor.vocabulary.eos_id
        ids, probs, _ = predictor.query_prefixes(corpus, corpus.lengths, _NEXT_SYMBOL_COUNT)
        next_event = np.full(corpus.columns.shape[1], np.nan)
        next_event[0] = self.as_of
        columns = np.insert(corpus.columns, corpus.offsets[1:], next_event, axis=0)
        offsets = corpus.offsets + np.arange(len(corpus) + 1)
        total = np.zeros((len(corpus), len(model.outcome_symbols)))
        for next_symbols, next_probs in zip(ids.T, probs.T, strict=True):
            symbols = np.insert(corpus.symbols, corpus.offsets[1:], next_symbols)
            extended = Corpus.unchecked(symbols, offsets, predictor.vocabulary.input_size, columns)
            later_chances = model.predict_outcomes(extended, extended.lengths).chances
            is_outcome = next_symbols[:, None] == model.outcome_symbols
            total += np.maximum(later_chances, is_outcome) * (next_probs * (next_symbols != eos_id))[:, None]
        return np.asarray(total / probs.sum(axis=1, keepdims=True))


def _to_log_odds(probs: Array) -> Array:
    clipped = probs.astype(np.float64).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.asarray(np.log(clipped / (1 - clipped)))


@dataclass(frozen=True)
class OutcomeQuestions:
    """What `complete` answers about each case, besides its suffix and its times."""

    symbols: Sequence[int] = ()
    deadline: float | None = None
    """In the unit of the log's times, from each case's start."""
    explain: bool = False

    def compute_chance_columns(
        self, estimator: OutcomeEstimator, corpus: Corpus, rows: Array
    ) -> dict[str, Column]:
        """`rows` has the case of each output row."""
        if not self.symbols:
            return {}
        chances = estimator.predict_chances(corpus, corpus.lengths, self.symbols)[rows]
        if len(self.symbols) == 1:
            return {"chance": chances[:, 0]}
        labels = estimator.predictor.vocabulary.labels
        return {"chances": LabelledNumbers([labels[x] for x in self.symbols], chances)}

    def compute_other_columns(
        self, estimator: OutcomeEstimator, corpus: Corpus, data: Dataset, rows: Array
    ) -> dict[str, Column]:
        """`corpus` is `data` with the model's ids."""
        columns: dict[str, Column] = {}
        model = estimator.predictor.outcome_model
        if model and model.target_labels:
            probs = model.predict_outcomes(corpus, corpus.lengths).target
            columns["target"] = LabelledNumbers(model.target_labels, probs[rows])
        if self.deadline is not None:
            if len(corpus.symbols) and not cases.has_times(corpus):
                raise UsageError("--deadline needs an event log with times, and this data has none.")
            columns["late"] = estimator.predict_lateness(
                corpus, cases.get_start_times(corpus) + self.deadline
            )[rows]
        if self.explain:
            reasons = self.explain_cases(estimator, corpus, data)
            columns["reasons"] = ObjectColumn([reasons[row] for row in rows.tolist()])
        return columns

    def explain_cases(
        self, estimator: OutcomeEstimator, corpus: Corpus, data: Dataset
    ) -> list[list[dict[str, Any]]]:
        answer = self._choose_answer(estimator, corpus)
        return explain_answers(answer, corpus, data, _find_start_symbol(estimator.predictor))

    def _choose_answer(self, estimator: OutcomeEstimator, corpus: Corpus) -> AnswerFunction:
        """Explain lateness, or else the target, the first outcome, or the likeliest next symbol."""
        model = estimator.predictor.outcome_model
        if self.deadline is not None:
            due_times = cases.get_start_times(corpus) + self.deadline
            return lambda batch, originals: estimator.predict_lateness(batch, due_times[originals])
        if model and model.target_labels:
            return _build_label_answer(model, corpus)
        if self.symbols:
            return lambda batch, _: estimator.predict_chances(batch, batch.lengths, self.symbols[:1])[:, 0]
        query = estimator.conditioned.query_prefixes
        next_symbols = query(corpus, corpus.lengths, 1).ids[:, 0]
        return lambda batch, originals: (
            query(batch, batch.lengths, targets=next_symbols[originals]).likelihoods
        )


def _find_start_symbol(predictor: Predictor) -> int | None:
    """Return the symbol that nearly every case begins with, if there is one."""
    empty_case = Corpus.from_sequences([[]])
    ids, probs, _ = predictor.query_prefixes(empty_case, empty_case.lengths, 1)
    return int(ids[0, 0]) if probs[0, 0] >= _MIN_START_PROBABILITY else None


def _build_label_answer(model: OutcomePredictor, corpus: Corpus) -> AnswerFunction:
    """Of two labels, explain the rarer. Of more, explain each case's likeliest."""
    labels = model.predict_outcomes(corpus, corpus.lengths).target.argmax(axis=1)
    if len(model.target_labels) == 2:
        labels[:] = model.settings["rarest_label"]

    def predict_label(batch: Corpus, originals: Array) -> Array:
        return np.asarray(
            model.predict_outcomes(batch, batch.lengths).target[np.arange(len(batch)), labels[originals]]
        )

    return predict_label
