"""Train the model of outcomes: a linear model, averaged with networks where the latest cases reward that."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths, zero_prefix_lengths
from spicefast.data.targets import CaseTarget
from spicefast.parallel.threads import limit_blas_threads
from spicefast.predictors.base import Predictor
from spicefast.predictors.outcomes import OutcomePredictor
from spicefast.tasks.explanation import compute_attribute_effects
from spicefast.training.budget import Budget
from spicefast.training.context import TrainingContext
from spicefast.training.events import networks
from spicefast.training.events.linear import LinearTrainer
from spicefast.training.events.outcome_targets import build_outcome_corpus, build_outcome_targets
from spicefast.training.events.targets import UNKNOWN, Targets
from spicefast.training.overhead import has_time_for_torch
from spicefast.training.splitting.holdout import HoldoutSplit
from spicefast_kernels import Array
from spicefast_kernels.events import history, tabular

_log = logging.getLogger(__name__)
# A rare activity may decide an outcome, so far more are counted than for the next symbol.
_MAX_COUNTED_SYMBOLS = 512
_MAX_LINEAR_POSITIONS = 30_000
# The penalties are tried in turn while the validation loss falls.
_PENALTIES = (3000, 1000, 300, 100, 30, 10, 3, 1, 0.3, 0.1)
_DEFAULT_PENALTY = 10
# Each validation fold is a range of the cases by start, and is predicted from all the cases before it.
_FOLD_STARTS = (0.55, 0.7, 0.85)
# With fewer cases, validation cannot tell a network's gain from chance.
_MIN_NETWORK_CASES = 500
_NETWORK_TRAIN_FRACTION = 0.85
# The prefixes of a case share its label, so more epochs would memorise the cases.
_NETWORK_EPOCHS = 6
_NETWORK_DROPOUT = 0.2
_LINEAR_BUDGET_FRACTION = 0.4
_MAX_VALIDATION_POSITIONS = 30_000
_MAX_RANKING_POSITIONS = 3000


class _ExampleSet(NamedTuple):
    """The non-empty prefixes of some cases."""

    inputs: Array
    targets: Array
    case_fractions: Array
    """The fraction of the cases that come before each example's case."""


def train_outcome_model(
    context: TrainingContext,
    corpus: Corpus,
    target: CaseTarget | None,
    symbols: Sequence[int],
    is_open: Array,
    epochs: int | None,
) -> networks.WrapperNetwork:
    """`corpus` has the cases as they were observed, without the suffixes that `context.corpus` imputes."""
    attribute_names = list(context.schema.attributes)
    corpus = build_outcome_corpus(corpus, len(attribute_names), target, is_open)
    context = replace(context, split=HoldoutSplit(corpus, context.seed))
    labels = target.labels if target else []
    targets = build_outcome_targets(len(labels), symbols)
    features = networks.fit_features(context, uses_date=False, max_counted_symbols=_MAX_COUNTED_SYMBOLS)
    with limit_blas_threads():
        layers = _fit_ensemble(context, features, targets, epochs)
    arrays, settings = features.export(layers, latest=0.0)
    label_counts = np.bincount(target.classes[target.classes >= 0]) if target else [0]
    settings |= {
        "target": target.name if target else None,
        "labels": labels,
        "rarest_label": int(np.argmin(label_counts)),
        "outcomes": list(symbols),
        "attribute_effects": [],
    }
    return networks.WrapperNetwork(OutcomePredictor, arrays, settings)


def rank_attributes(predictor: Predictor, corpus: Corpus, names: Sequence[str], seed: int) -> None:
    """Record how far hiding each attribute moves the outcomes' probabilities, on average over `corpus`."""
    model = predictor.outcome_model
    assert model is not None
    sample = corpus.select(corpus.sample_mask(_MAX_RANKING_POSITIONS, seed))

    def predict_all(batch: Corpus) -> Array:
        return np.hstack(model.predict_outcomes(batch, np.minimum(batch.lengths, 1)))

    effects = [
        np.abs(x).max(axis=1).mean() for x in compute_attribute_effects(predict_all, sample, len(names))
    ]
    ranking = sorted(zip(names, effects, strict=True), key=lambda item: -item[1])
    model.settings["attribute_effects"] = [[name, round(float(effect), 4)] for name, effect in ranking]


def _fit_ensemble(
    context: TrainingContext, features: networks.Features, targets: Targets, epochs: int | None
) -> list[list[Array]]:
    """Return the tables of each member."""
    corpus = context.corpus
    examples = _build_examples(features, targets, corpus, _MAX_LINEAR_POSITIONS, context.seed)
    linear = LinearTrainer(features.encoding, examples.inputs)
    budget = context.budget.allot_fraction(_LINEAR_BUDGET_FRACTION)
    heads = [
        _LinearHead(linear, examples, index, class_count, budget)
        for index, class_count in enumerate(targets.class_counts)
    ]
    parameters = [head.fit_cases(1.0) for head in heads]
    linear_only = [linear.export_layers(parameters, [tabular.LANES] * 3)]
    if len(corpus) < _MIN_NETWORK_CASES or not has_time_for_torch(context):
        return linear_only

    train_count = int(_NETWORK_TRAIN_FRACTION * len(corpus))
    trainer = networks.EnsembleTrainer(
        context, features, targets, epochs or _NETWORK_EPOCHS, _NETWORK_DROPOUT, networks.NARROW_ENSEMBLE
    )
    trainer.train(context.with_budget_fraction(0.6), corpus.slice(0, train_count), 1, networks.LEARNING_RATE)
    network_layers = trainer.export_layers()
    widths = [table.shape[1] for table in network_layers[0]]
    holdout_linear = linear.export_layers([head.fit_cases(_NETWORK_TRAIN_FRACTION) for head in heads], widths)
    valid_cases = corpus.slice(train_count, len(corpus))
    valid = _build_examples(features, targets, valid_cases, _MAX_VALIDATION_POSITIONS, context.seed)
    choices = [[holdout_linear], [holdout_linear, *network_layers], network_layers]
    losses = [_compute_loss(features, members, targets, valid) for members in choices]
    choice = int(np.argmin(losses))
    _log.info(
        "For outcomes, the latest cases favour %s.", ("a linear model", "a mixture", "networks")[choice]
    )
    if choice == 0:
        return linear_only
    trainer.train(context, corpus, networks.REFIT_FRACTION, networks.REFIT_LEARNING_RATE)
    return [linear.export_layers(parameters, widths)] * (choice == 1) + trainer.export_layers()


def _build_examples(
    features: networks.Features, targets: Targets, corpus: Corpus, max_positions: int, seed: int
) -> _ExampleSet:
    (case_indices,) = np.nonzero(corpus.sample_mask(max_positions, seed))
    sample = corpus.take(case_indices)
    # A single case may be longer than the whole sample.
    sample = sample.gather_ranges(sample.offsets[:-1], np.minimum(sample.lengths, max_positions))
    encoder = features.history_encoder
    histories = encoder.compute_histories(sample, np.ones(len(sample), np.int64))
    whole_cases = corpus.take(case_indices)
    lengths = compute_prefix_lengths(whole_cases, zero_prefix_lengths(whole_cases))
    return _ExampleSet(
        history.compute_network_inputs(histories, encoder.attribute_count, np.inf),
        targets.compute(whole_cases)[(lengths > 0) & (lengths <= max_positions)],
        (case_indices / len(corpus)).repeat(sample.lengths),
    )


class _LinearHead:
    """One head's regression. The constructor chooses its penalty, by validation on later cases."""

    def __init__(
        self, trainer: LinearTrainer, examples: _ExampleSet, head: int, class_count: int, budget: Budget
    ) -> None:
        self._trainer = trainer
        self._class_count = class_count
        self._budget = budget
        self._classes = examples.targets[:, head]
        self._fractions = np.where(self._classes == UNKNOWN, np.inf, examples.case_fractions)
        self._penalty = self._choose_penalty()

    def fit_cases(self, fraction: float) -> Array:
        """Return the parameters that fit the first `fraction` of the cases."""
        return self._fit_rows(np.flatnonzero(self._fractions < fraction), self._penalty, None, Budget())

    def _fit_rows(self, rows: Array, penalty: float, initial: Array | None, budget: Budget) -> Array:
        return self._trainer.fit(rows, self._classes[rows], self._class_count, penalty, initial, budget)

    def _choose_penalty(self) -> float:
        known_fractions = self._fractions[self._classes != UNKNOWN]
        if not len(known_fractions):
            return _DEFAULT_PENALTY
        bounds = [*np.quantile(np.unique(known_fractions), _FOLD_STARTS), 1.0]
        folds = [
            (
                np.flatnonzero(self._fractions < low),
                np.flatnonzero((self._fractions >= low) & (self._fractions < high)),
            )
            for low, high in pairwise(bounds)
        ]
        folds = [
            (train_rows, valid_rows)
            for train_rows, valid_rows in folds
            if len(train_rows) and len(valid_rows)
        ]
        best_penalty: float = _DEFAULT_PENALTY
        best_loss = np.inf
        parameters: list[Any] = [None] * len(folds)
        for penalty in _PENALTIES if folds else ():
            loss = 0.0
            for index, (train_rows, valid_rows) in enumerate(folds):
                parameters[index] = self._fit_rows(train_rows, penalty, parameters[index], self._budget)
                probs = self._trainer.predict_proba(valid_rows, parameters[index])
                loss += _sum_log_losses(probs, self._classes[valid_rows])
            if loss > best_loss or self._budget.is_expired():
                break
            best_penalty = penalty
            best_loss = loss
        return best_penalty


def _compute_loss(
    features: networks.Features, members: list[list[Array]], targets: Targets, valid: _ExampleSet
) -> float:
    head_offsets = np.cumsum([0, *targets.class_counts])
    layers = tabular.Layers(*(np.array(tables, np.float32) for tables in zip(*members, strict=True)))
    probs = np.empty((len(valid.inputs), head_offsets[-1]), np.float32)
    tabular.run_tabular_network(
        valid.inputs, features.encoding.to_kernel_encoding(), layers, head_offsets, probs
    )
    return sum(map(_sum_log_losses, np.split(probs, head_offsets[1:-1], axis=1), valid.targets.T))


def _sum_log_losses(probs: Array, classes: Array) -> float:
    (rows,) = np.nonzero(classes != UNKNOWN)
    return float(-np.log(np.maximum(probs[rows, classes[rows]], 1e-6)).sum())
