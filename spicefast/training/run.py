"""One training run, from users' data to a predictor and its manifest."""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pkgutil import resolve_name
from typing import NamedTuple

from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset, Label
from spicefast.data.targets import split_target
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError, UsageError
from spicefast.formats.targets import find_target
from spicefast.options import Device, ReadOptions, validate_option
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import list_event_models
from spicefast.store.files import PathLike
from spicefast.store.manifest import FORMAT_VERSION, Manifest
from spicefast.tasks.evaluate.overlap import TrainingSample
from spicefast.training.anomaly.thresholds import fit_detector
from spicefast.training.auto import policy
from spicefast.training.budget import Budget
from spicefast.training.checkpoints import Checkpoints
from spicefast.training.context import FitResult, TrainingContext
from spicefast.training.events import limits
from spicefast.training.events.outcome_targets import NO_OUTCOMES, OutcomeSpec, validate_outcomes
from spicefast.training.extra import require_train_extra
from spicefast.training.options import Method
from spicefast.training.overhead import has_time_for_torch
from spicefast.training.splitting.holdout import HoldoutSplit
from spicefast.version import __version__

_log = logging.getLogger(__name__)
_OUTCOME_BUDGET_FRACTION = 0.3
_TIME_NETWORK_BUDGET_FRACTION = 0.3


class TrainingResult(NamedTuple):
    predictor: Predictor
    manifest: Manifest
    checkpoints: Checkpoints


class TrainingRun:
    """The constructor starts the time budget and rejects unusable settings, before any data is read."""

    def __init__(
        self,
        method: Method,
        seed: int,
        device: Device,
        threads: int,
        progress: bool = True,
        outcomes: OutcomeSpec = NO_OUTCOMES,
    ) -> None:
        self._method = method
        self._outcomes = outcomes
        self._seed = seed
        self._device = device
        self._threads = threads
        self._progress = validate_option("progress", progress)
        self._budget = Budget(getattr(method, "budget", None) or math.inf)
        if not outcomes.is_empty:
            option = "--outcome" if outcomes.target is None else "--target"
            if not method.is_ensemble:
                raise UsageError(
                    f"Method {method.name} learns only the next symbol. "
                    f"Leave out {option}, or use auto or compact."
                )
            require_train_extra(option)
        if not method.may_use_gpu():
            if device == "cuda":
                raise UsageError(f"Training {method.name} runs on the CPU. Leave the device on auto.")
        elif method.is_network() or device == "cuda":
            require_train_extra(f"Method {method.name}")
            if device == "cuda":
                from spicefast.training.neural.devices import resolve_training_device

                resolve_training_device(device)

    def validate_read_options(self, reading: ReadOptions) -> None:
        if "use" in reading:
            if not self._method.is_ensemble:
                raise UsageError(
                    f"Method {self._method.name} reads only symbols. Leave out --use, or use auto or compact."
                )
            require_train_extra("--use")

    def train(
        self,
        sequences: Dataset,
        threshold: bool = False,
        output: PathLike | None = None,
        resume: bool = False,
        ends_with: Sequence[Label] = (),
        export_time: float | None = None,
    ) -> TrainingResult:
        """`export_time` is the time at which the event log was exported, if that is known."""
        # Imported lazily, so that commands that only rank do not load the trainers.
        from spicefast.training.events import networks, outcomes
        from spicefast.training.events.open_cases import find_open_cases
        from spicefast.training.events.prepare import prepare_event_log

        method = self._method
        seed = self._seed
        budget = self._budget
        target = None
        if self._outcomes.target is not None:
            sequences, target = split_target(sequences, find_target(sequences, self._outcomes.target))
        vocabulary, corpus = learn_vocabulary(sequences)
        observed_corpus = corpus
        outcome_ids = list(dict.fromkeys(vocabulary.resolve_labels(self._outcomes.symbols, "--outcome")))
        validate_outcomes(target, outcome_ids)
        if method.is_ensemble and self._outcomes.is_empty:
            _check_attributes_are_usable(sequences.schema, vocabulary)
        end_ids = vocabulary.resolve_labels(ends_with, "--ends-with")
        training_sample = TrainingSample.from_corpus(corpus)
        open_cases = find_open_cases(corpus, vocabulary, end_ids, export_time, sequences.schema.has_dates)
        corpus, schema = prepare_event_log(
            corpus, sequences.schema, vocabulary, method.is_ensemble, open_cases, seed, self._threads
        )
        run_identity = __version__, FORMAT_VERSION, method.name, seed, asdict(method) | {"budget": None}
        checkpoints = Checkpoints(output, resume, corpus, run_identity)
        split = HoldoutSplit(
            corpus, seed, holds_out_newest=method.is_ensemble and not policy.is_small_dataset(corpus)
        )
        context = TrainingContext(
            split,
            vocabulary,
            seed,
            self._device,
            self._threads,
            self._progress,
            budget,
            checkpoints,
            schema,
            open_cases.export_time,
            open_cases.waits,
        )
        with budget.expire_on_sigint() if method.is_ensemble else nullcontext():
            epochs = getattr(method, "epochs", None)
            outcome_network = None
            if not self._outcomes.is_empty:
                outcome_context = context.with_budget_fraction(_OUTCOME_BUDGET_FRACTION)
                outcome_network = outcomes.train_outcome_model(
                    outcome_context, observed_corpus, target, outcome_ids, open_cases.is_open, epochs
                )
            time_predictor = None
            if schema.clock and has_time_for_torch(context):
                time_predictor = networks.train_time_network(
                    context.with_budget_fraction(_TIME_NETWORK_BUDGET_FRACTION), epochs
                )
            elif schema.clock:
                _log.warning("For lack of time, the model has not learned to say when.")
            fit_result: FitResult = resolve_name(method.trainer)(context, method)
            detector = fit_detector(fit_result).serialize() if threshold else None
        if budget.stop_reason == "budget":
            _log.warning("The budget cut training short. With more time, the model may be more accurate.")
        predictor = time_predictor.with_predictor(fit_result.model) if time_predictor else fit_result.model
        if outcome_network:
            predictor = outcome_network.with_predictor(predictor)
            outcomes.rank_attributes(predictor, observed_corpus, list(schema.attributes), seed)
        read_options = {
            **sequences.reading,
            "use": list(schema.attributes) if list_event_models(predictor) else [],
        }
        manifest = Manifest(
            {name: value for name, value in read_options.items() if name != "use" or value},
            detector,
            fit_result.choice,
            budget.stop_reason,
            ends_with=end_ids,
            training_sample=training_sample._asdict(),
            waits=open_cases.waits.serialize() if open_cases.waits else None,
            reads_silence=method.is_ensemble and open_cases.waits is not None,
        )
        return TrainingResult(predictor, manifest, checkpoints)


def _check_attributes_are_usable(schema: Schema, vocabulary: Vocabulary) -> None:
    """With a large alphabet, only the time prediction network reads attributes."""
    if schema.attributes and not schema.clock and vocabulary.output_size > limits.MAX_EVENT_OUTPUTS:
        raise UsageError(
            f"--use needs fewer than {limits.MAX_EVENT_OUTPUTS:,} symbols in a log with no times, "
            f"and this one has {len(vocabulary):,}. Leave it out."
        )


def learn_vocabulary(sequences: Dataset) -> tuple[Vocabulary, Corpus]:
    vocabulary, corpus = Vocabulary.learn(sequences)
    if not len(corpus):
        raise DataError("There are no sequences to learn from. Give at least one.")
    return vocabulary, corpus
