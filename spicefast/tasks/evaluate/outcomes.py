"""Score the probabilities of a target, of outcomes and of lateness, on held-out cases.

A prefix is scored unless it is empty or ends with a final symbol. That rule reads only the prefix: choosing
the prefixes that turned out to continue would bias the scores against a model that allows for END.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset, Label
from spicefast.data.prefixes import compute_prefix_lengths, iter_prefix_batches, zero_prefix_lengths
from spicefast.data.targets import split_target
from spicefast.errors import DataError
from spicefast.predictors.base import Predictor
from spicefast.tasks.evaluate.metrics import compute_auc
from spicefast.tasks.outcomes import OutcomeEstimator, OutcomeQuestions
from spicefast.tasks.time_prediction import compute_exceedance
from spicefast_kernels import Array

_CALIBRATION_BIN_COUNT = 10
# Each range of prefix lengths starts at one of these.
_LENGTH_EDGES = np.array([1, 2, 3, 4, 6, 11, 21, 41])
_BATCH_ROWS = 4096


class _Predictions(NamedTuple):
    """The probabilities of one event, with a row for each scored prefix."""

    probs: Array
    happened: Array
    lengths: Array


class OutcomeScorer:
    """Pools the predictions of one or more models, each on its own held-out cases."""

    def __init__(
        self,
        target: str | None,
        symbols: Sequence[Label],
        deadline: float | None,
        requires_target: bool = False,
    ) -> None:
        """`target` is the name of an attribute of the scored data. Unless it is required, it may be empty."""
        self._requires_target = requires_target
        self.target = target
        self.symbols = symbols
        self._deadline = deadline
        self._parts: dict[tuple[str, Any], list[_Predictions]] = defaultdict(list)

    def add_cases(
        self, predictor: Predictor, data: Dataset, is_open: Array | None = None, ends_with: Sequence[int] = ()
    ) -> None:
        """By default, the open cases are detected in `data`."""
        if self.target is None and not self.symbols and self._deadline is None:
            return
        corpus = predictor.vocabulary.encode(data)
        if is_open is None:
            is_open = cases.detect_open_cases(corpus, ends_with)
        is_final = cases.find_final_symbols(corpus)
        if self.target in data.schema.attributes:
            self._add_target(predictor, corpus, data, is_final)
        closed_cases = corpus.select(cases.select_unbiased_cases(corpus, ~is_open))
        for label in self.symbols:
            self._add_outcome(predictor, closed_cases, label, is_final)
        if self._deadline is not None and cases.has_times(corpus):
            self._add_deadline(predictor, corpus, self._deadline, is_open, is_final)

    def build_questions(self, predictor: Predictor) -> OutcomeQuestions:
        return OutcomeQuestions([predictor.vocabulary.ids[x] for x in self.symbols], self._deadline)

    def compute_metrics(self) -> dict[str, Any]:
        """Return {"outcomes": a list of scores}, or {} if no prefix was scored."""
        pooled = {
            key: _Predictions(*map(np.concatenate, zip(*x, strict=True))) for key, x in self._parts.items()
        }
        scores = [
            {"kind": kind, "name": name, **_compute_scores(predictions), **_compute_details(predictions)}
            for (kind, name), predictions in pooled.items()
            if len(predictions.probs)
        ]
        if self._requires_target and not any(score["kind"] == "target" for score in scores):
            raise DataError(f"No case has a label under {self.target!r}. Correct --target.")
        return {"outcomes": scores} if scores else {}

    def _add_target(self, predictor: Predictor, corpus: Corpus, data: Dataset, is_final: Array) -> None:
        """Score each label against the others. One that the model never saw has a probability of 0."""
        model = predictor.outcome_model
        assert model is not None
        assert self.target is not None
        _, target = split_target(data, self.target)
        is_labelled = cases.select_unbiased_cases(corpus, target.classes >= 0)
        labelled_cases = corpus.select(is_labelled)
        first = np.ones(len(labelled_cases), np.int64)
        is_scored = ~is_final[labelled_cases.symbols]
        probs = model.predict_outcomes(labelled_cases, first).target[is_scored]
        lengths = compute_prefix_lengths(labelled_cases, first)[is_scored]
        classes = target.classes[is_labelled].repeat(labelled_cases.lengths)[is_scored]
        # Labels are read regardless of their letter case.
        texts = np.array([label.casefold() for label in target.labels], object)[classes]
        trained_texts = {label.casefold() for label in model.target_labels}
        probs_by_label = dict(zip(model.target_labels, probs.T, strict=True))
        probs_by_label |= {
            x: np.zeros(len(probs)) for x in target.labels if x.casefold() not in trained_texts
        }
        for label, label_probs in probs_by_label.items():
            self._parts["target", label].append(_Predictions(label_probs, texts == label.casefold(), lengths))

    def _add_outcome(self, predictor: Predictor, corpus: Corpus, label: Label, is_final: Array) -> None:
        """Score the prefixes before the symbol's first occurrence."""
        symbol = predictor.vocabulary.ids[label]
        if not len(corpus):
            return
        estimator = OutcomeEstimator(predictor, predictor.unwrap(), None, np.nan)
        first = zero_prefix_lengths(corpus)
        lengths = compute_prefix_lengths(corpus, first)
        occurrence_counts = np.cumsum(np.insert(corpus.symbols == symbol, corpus.offsets[:-1], False))
        has_occurred = occurrence_counts > occurrence_counts[lengths == 0].repeat(corpus.lengths + 1)
        is_scored = _find_unfinished_prefixes(corpus, is_final) & ~has_occurred
        batches = iter_prefix_batches(corpus, first, _BATCH_ROWS)
        probs = np.concatenate(
            [estimator.predict_chances(x, x_first, [symbol])[:, 0] for _, x, x_first in batches]
        )
        happened = cases.find_later_occurrences(corpus, symbol)
        self._parts["outcome", label].append(
            _Predictions(probs[is_scored], happened[is_scored], lengths[is_scored])
        )

    def _add_deadline(
        self, predictor: Predictor, corpus: Corpus, deadline: float, is_open: Array, is_final: Array
    ) -> None:
        """Score the prefixes that are not yet late. An open case that was due before the export is late."""
        model = predictor.time_model
        if model is None:
            return
        due_times = cases.get_start_times(corpus) + deadline
        is_known = select_decided_cases(corpus, due_times, is_open)
        is_late = is_open | (cases.get_end_times(corpus) > due_times)
        corpus = corpus.select(is_known)
        first = zero_prefix_lengths(corpus)
        lengths = compute_prefix_lengths(corpus, first)
        last_times, _, remaining_times = cases.compute_time_targets(corpus)
        time_left = due_times[is_known].repeat(corpus.lengths + 1) - last_times
        probs = np.empty(len(lengths))
        for rows, part, part_first in iter_prefix_batches(corpus, first, _BATCH_ROWS):
            histories = model.history_encoder.compute_histories(part, part_first)
            probs[rows] = compute_exceedance(model, histories, time_left[rows])
        is_scored = (
            _find_unfinished_prefixes(corpus, is_final) & (time_left >= 0) & ~np.isnan(remaining_times)
        )
        happened = is_late[is_known].repeat(corpus.lengths + 1)
        self._parts["deadline", "late"].append(
            _Predictions(probs[is_scored], happened[is_scored], lengths[is_scored])
        )


def select_decided_cases(corpus: Corpus, due_times: Array, is_open: Array) -> Array:
    """Return a mask of the cases whose lateness can be scored.

    If some that are not yet due are open, only the quick ones of those have ended, so none is selected.
    """
    is_due = due_times <= cases.get_export_time(corpus)
    return np.asarray(is_due if (is_open & ~is_due).any() and is_due.any() else is_due | ~is_open)


def _find_unfinished_prefixes(corpus: Corpus, is_final: Array) -> Array:
    return np.insert(~is_final[corpus.symbols], corpus.offsets[:-1], False)


def _compute_scores(predictions: _Predictions) -> dict[str, Any]:
    """The baseline always answers with the scored prefixes' own rate, so its AUC is 0.5."""
    probs, happened, _ = predictions
    rate = float(happened.mean())
    return {
        "prefixes": len(probs),
        "rate": rate,
        "auc": compute_auc(probs[~happened], probs[happened]) if 0 < rate < 1 else None,
        "brier": float(np.mean((probs.astype(np.float64) - happened) ** 2)),
        "baseline_brier": rate * (1 - rate),
    }


def _compute_details(predictions: _Predictions) -> dict[str, Any]:
    probs, happened, lengths = predictions
    bins = np.minimum((probs * _CALIBRATION_BIN_COUNT).astype(np.int64), _CALIBRATION_BIN_COUNT - 1)
    calibration = [
        {
            "prefixes": int(np.count_nonzero(bins == x)),
            "predicted": float(probs[bins == x].mean()),
            "observed": float(happened[bins == x].mean()),
        }
        for x in np.unique(bins)
    ]
    ranges = _LENGTH_EDGES.searchsorted(lengths, "right")
    by_length = [
        {
            "min_length": int(lengths[ranges == x].min()),
            "max_length": int(lengths[ranges == x].max()),
            **_compute_scores(_Predictions(*(array[ranges == x] for array in predictions))),
        }
        for x in np.unique(ranges)
    ]
    error = sum(x["prefixes"] * abs(x["predicted"] - x["observed"]) for x in calibration) / len(probs)
    return {"calibration_error": error, "calibration": calibration, "by_length": by_length}
