"""Evaluate a method on held-out data: k-fold cross-validation by case, or a back-test after a date."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset, Label
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError, UsageError
from spicefast.formatting import format_count
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.predictors.waits import WaitTable
from spicefast.tasks.as_of import build_default_silence
from spicefast.tasks.evaluate import evaluation, suffixes
from spicefast.tasks.evaluate.evaluation import EvaluationConfig, MetricAccumulator
from spicefast.tasks.evaluate.open_cases import score_open_cases
from spicefast.tasks.evaluate.outcomes import OutcomeScorer
from spicefast.tasks.evaluate.risks import describe_risks
from spicefast.tasks.evaluate.steps import GroundTruth
from spicefast.training.run import TrainingResult, TrainingRun, learn_vocabulary
from spicefast.training.splitting.folds import KFoldSplitter, OrderedSplitter, Splitter, TimeSplitter
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
_TRAIN_FRACTION = 0.8


class CrossValidator:
    """Trains and scores a model for each fold.

    If `on_fold_trained` is given, models get anomaly thresholds, and it is called with each model and its
    finished held-out cases.
    """

    def __init__(
        self,
        sequences: Dataset,
        create_run: Callable[[], TrainingRun],
        seed: int,
        pool: Pool,
        ends_with: Sequence[Label],
        create_config: Callable[[Vocabulary], EvaluationConfig],
        outcome_scorer: OutcomeScorer,
        on_fold_trained: Callable[[TrainingResult, Dataset], None] | None = None,
    ) -> None:
        self._vocabulary, self._corpus = learn_vocabulary(sequences)
        self._data = replace(sequences, corpus=self._corpus, labels=self._vocabulary.labels, ids=None)
        self._case_ids = sequences.ids
        self._create_run = create_run
        self._seed = seed
        self._pool = pool
        self._end_ids = self._vocabulary.resolve_labels(ends_with, "--ends-with")
        self._config = create_config(self._vocabulary)
        self._outcome_scorer = outcome_scorer
        self._on_fold_trained = on_fold_trained

    def run_k_fold(self, fold_count: int) -> dict[str, Any]:
        corpus = self._corpus
        accumulators = []
        fold_scores = []
        if len(corpus) < fold_count:
            raise DataError(
                f"{fold_count} folds are too many for {format_count(len(corpus), 'sequence')}. "
                "Use fewer folds."
            )
        is_open = cases.find_declared_open_cases(corpus, self._end_ids)
        is_finished = ~cases.detect_open_cases(corpus, self._end_ids)
        for number, (train_set, is_test) in enumerate(KFoldSplitter(fold_count, self._seed).split(corpus), 1):
            predictor = self._train_fold(train_set, is_test & is_finished).predictor
            self._outcome_scorer.add_cases(predictor, self._data.select(is_test), ~is_finished[is_test])
            accumulators.append(
                self._score_fold(predictor, is_test, is_open, predictor.time_model is not None)
            )
            fold_scores.append(evaluation.compute_metrics(accumulators[-1], self._config))
            _log.info("Fold %d of %d: accuracy %.4f.", number, fold_count, fold_scores[-1]["accuracy"])
        total = accumulators[0]
        for accumulator in accumulators[1:]:
            total += accumulator
        return {**self._build_result(total, predictor), "folds": fold_scores}

    def run_back_test(self, start: float | None) -> dict[str, Any]:
        """Train on the events before `start`, and score the cases that begin at or after it."""
        corpus = self._corpus
        has_clock = cases.has_distinct_start_times(self._corpus)
        if start is not None and not has_clock:
            raise UsageError("--from needs an event log whose cases start at different times. Leave it out.")
        if len(corpus) < 2:
            raise DataError(
                f"A back-test needs at least 2 sequences, got {len(corpus)}. Split the data, and use --model."
            )
        splitter: Splitter = OrderedSplitter(_TRAIN_FRACTION)
        format_time = self._data.schema.format_time
        if has_clock:
            if start is None:
                start = TimeSplitter.from_fraction(corpus, _TRAIN_FRACTION).start_time
            splitter = TimeSplitter(start)
        train_set, is_test = next(splitter.split(corpus))
        start_text = None if start is None else format_time(start)
        if has_clock and not (len(train_set) and is_test.any()):
            starts = cases.get_start_times(corpus)
            raise DataError(
                f"No case starts {'after' if len(train_set) else 'before'} {start_text}. They start from "
                f"{format_time(np.nanmin(starts))} to {format_time(np.nanmax(starts))}. "
                "Give --from a time between those."
            )
        is_running = cases.detect_open_cases(corpus, self._end_ids)
        if start is not None:
            train_set = self._hide_later_labels(train_set, start, is_running)
        trained = self._train_fold(train_set, is_test & ~is_running, start)
        predictor = trained.predictor
        self._outcome_scorer.add_cases(predictor, self._data.select(is_test), is_running[is_test])
        accumulator = self._score_fold(predictor, is_test, is_running, True)
        # In a case that is censored at `start`, the successor of the last event is unknown.
        train_steps = GroundTruth.from_corpus(train_set, self._vocabulary.eos_id)
        is_open = cases.detect_open_cases(train_set, self._end_ids, start).repeat(train_set.lengths + 1)
        train_steps.remaining[is_open] = np.nan
        train_steps = train_steps.take(~is_open | (train_steps.targets != self._vocabulary.eos_id))
        result = self._build_result(accumulator, predictor, train_steps)
        result["back_test"] = {"from": start_text, "trained_on": len(train_set)}
        manifest = trained.manifest
        waits = None
        if manifest.waits and manifest.reads_silence:
            waits = WaitTable.deserialize(manifest.waits, predictor.vocabulary)
        if start is not None and self._config.allows_rests:
            result |= self._score_open_cases(predictor, waits, is_running, start)
        questions = self._outcome_scorer.build_questions(predictor)
        silence = build_default_silence(waits, True)
        log = replace(self._data, ids=self._case_ids)
        return result | describe_risks(predictor, questions, silence, log, manifest.ends_with)

    def _hide_later_labels(self, train_set: Corpus, start: float, is_running: Array) -> Corpus:
        """Clear the target of the cases that were still running at `start`, when it was not yet known."""
        if (target := self._outcome_scorer.target) is None or train_set.columns is None:
            return train_set
        has_begun = cases.get_start_times(self._corpus) < start
        is_hidden = is_running[has_begun] | (train_set.lengths < self._corpus.lengths[has_begun])
        columns = train_set.columns.copy()
        target_column = 1 + list(self._data.schema.attributes).index(target)
        columns[is_hidden.repeat(train_set.lengths), target_column] = np.nan
        return train_set.with_columns(columns)

    def _score_open_cases(
        self, predictor: Predictor, waits: WaitTable | None, is_running: Array, start: float
    ) -> dict[str, Any]:
        log = predictor.vocabulary.encode(self._data)
        scores = score_open_cases(predictor, waits, log, is_running, start, may_end=not self._end_ids)
        return {"open_cases": scores} if scores else {}

    def _train_fold(
        self, corpus: Corpus, is_evaluated: Array, export_time: float | None = None
    ) -> TrainingResult:
        end_labels = [self._vocabulary.labels[i] for i in self._end_ids if (corpus.symbols == i).any()]
        if self._end_ids and not end_labels:
            raise DataError("None of the cases to train on has finished. Give --from a later date.")
        for label in self._outcome_scorer.symbols:
            if self._vocabulary.resolve_labels([label], "--outcome")[0] not in corpus.symbols:
                raise DataError(
                    f"--outcome {label!r} occurs only in the held-out cases, so it is too rare to evaluate. "
                    "Leave it out, or give more data."
                )
        trained = self._create_run().train(
            replace(self._data, corpus=corpus),
            threshold=bool(self._on_fold_trained),
            ends_with=end_labels,
            export_time=export_time,
        )
        if trained.manifest.is_interrupted:
            raise KeyboardInterrupt
        if self._on_fold_trained:
            self._on_fold_trained(trained, self._data.select(is_evaluated))
        return trained

    def _score_fold(
        self, predictor: Predictor, is_test: Array, is_open: Array, with_suffixes: bool
    ) -> MetricAccumulator:
        vocabulary: Vocabulary = predictor.vocabulary
        held_out = vocabulary.encode(self._data.select(is_test))
        is_open = is_open[is_test]
        accumulator = evaluation.accumulate_metrics(
            predictor, [(held_out, is_open)], self._config, self._pool, True, self._vocabulary
        )
        if with_suffixes and self._config.allows_rests:
            accumulator.suffix_similarities = [
                suffixes.compute_suffix_similarities(
                    predictor, held_out.select(~is_open), self._seed, self._pool
                )
            ]
        return accumulator

    def _build_result(
        self, accumulator: MetricAccumulator, predictor: Predictor, train_steps: GroundTruth | None = None
    ) -> dict[str, Any]:
        details = evaluation.compute_report_data(
            accumulator, self._vocabulary, self._data.schema, train_steps
        )
        return {
            **evaluation.compute_metrics(accumulator, self._config),
            **details,
            **self._outcome_scorer.compute_metrics(),
            "curve": predictor.describe().get("curve", []),
        }
