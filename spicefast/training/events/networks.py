"""Train the two networks that read event columns: one predicts the next symbol, the other durations."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import EventModelWrapper, EventNetwork, HistoryEncoder, TimePredictor
from spicefast.training.budget import Budget
from spicefast.training.context import HoldoutFit, TrainingContext
from spicefast.training.events import encoding
from spicefast.training.events.decisive import DecisiveSteps
from spicefast.training.events.encoding import InputEncoding
from spicefast.training.events.examples import Examples
from spicefast.training.events.targets import (
    Targets,
    build_symbol_targets,
    build_time_targets,
    compute_durations,
)
from spicefast_kernels import Array
from spicefast_kernels.events import history

if TYPE_CHECKING:
    from spicefast.training.neural.tabular import EnsembleMember


class EnsembleSize(NamedTuple):
    member_count: int
    hidden: tuple[int, int]


# Below `_SMALL_DATASET_POSITIONS`, average 4 networks instead of 2 to reduce seed variance. Larger datasets
# get wider layers, except for times and outcomes, which are too noisy to benefit.
_SMALL = EnsembleSize(4, (128, 64))
_LARGE = EnsembleSize(2, (192, 128))
NARROW_ENSEMBLE = EnsembleSize(2, (128, 64))
_SMALL_DATASET_POSITIONS = 100_000
_MAX_COUNTED_SYMBOLS = 64
_SAMPLE_POSITIONS = 200_000
_POSITIONS_FOR_DECISIVE_STEPS = 1_000_000
LEARNING_RATE = 0.01
REFIT_LEARNING_RATE = 0.006
REFIT_FRACTION = 0.5
# The number of epochs, and the limit on the total number of examples across them.
_DEFAULT_EPOCHS = 20
_MAX_EXAMPLES = 2_200_000
# The time network trains on this fraction of the usual number of examples. Durations are noisier than
# symbols, and longer training makes the prediction intervals too narrow.
_TIME_NETWORK_EXAMPLE_FRACTION = 0.6
_BATCH_SIZE_RANGE = (32, 512)
_DROPOUT = 0.2
# The time constant of weight decay, in epochs. Decay per step is therefore stronger on smaller datasets.
_WEIGHT_DECAY_EPOCHS = 3
_MAX_WEIGHT_DECAY = 5
# The maximum fraction of events whose dates are later than the result of `_compute_max_date`.
_MAX_CLAMPED_DATE_FRACTION = 0.2


class Features(NamedTuple):
    """How a prefix becomes a network's inputs."""

    history_encoder: HistoryEncoder
    encoding: InputEncoding
    texts: list[list[str]]
    """Each attribute's known texts. An exported graph receives raw strings, and cannot hash them."""

    def export(self, members: list[list[Array]], latest: float) -> tuple[dict[str, Array], dict[str, Any]]:
        """Return the arrays and the settings of an `EventModel`. Each of its `members` has three tables."""
        first, second, third = map(np.stack, zip(*members, strict=True))
        arrays = {
            "keys": self.encoding.keys,
            "starts": self.encoding.starts,
            "kinds": self.encoding.kinds,
            "counted": np.append(self.history_encoder.counted_symbols, -1),
            "first": first,
            "second": second,
            "third": third,
        }
        settings = {"attributes": self.history_encoder.attribute_count, "latest": latest, "texts": self.texts}
        return arrays, settings


def fit_features(
    context: TrainingContext,
    uses_date: bool,
    decisive_steps: DecisiveSteps | None = None,
    max_counted_symbols: int = _MAX_COUNTED_SYMBOLS,
) -> Features:
    sample = sample_corpus(context)
    symbol_counts = np.bincount(context.corpus.symbols, minlength=len(context.vocabulary))
    attribute_count = len(context.schema.attributes)
    counted_symbols = np.argsort(-symbol_counts, kind="stable")[:max_counted_symbols]
    if max_counted_symbols > _MAX_COUNTED_SYMBOLS:
        # Longer histories take more memory.
        sample_size = (
            _SAMPLE_POSITIONS * _MAX_COUNTED_SYMBOLS // max(len(counted_symbols), _MAX_COUNTED_SYMBOLS)
        )
        sample = context.split.sample_corpus(sample_size)
    encoder = HistoryEncoder(context.vocabulary, attribute_count, counted_symbols)
    histories = encoder.compute_histories(sample, zero_prefix_lengths(sample))
    inputs = history.compute_network_inputs(histories, attribute_count, np.inf)
    encoded = encoding.fit_input_encoding(
        inputs, attribute_count, context.schema.has_dates, uses_date, decisive_steps
    )
    texts = [
        [
            texts_by_value[x]
            for x in encoding.list_known_values(inputs, encoded, index)
            if x <= history.MAX_TEXT_CODE and x in texts_by_value
        ]
        for index, texts_by_value in enumerate(context.schema.attributes.values())
    ]
    return Features(encoder, encoded, texts)


class EnsembleTrainer:
    """Trains an ensemble of networks with different seeds, whose probabilities are averaged."""

    def __init__(
        self,
        context: TrainingContext,
        features: Features,
        targets: Targets,
        epochs: int | None,
        dropout: float,
        large_size: EnsembleSize,
        decisive_steps: DecisiveSteps | None = None,
    ) -> None:
        from spicefast.training.neural.devices import use_single_torch_thread
        from spicefast.training.neural.tabular import EnsembleMember

        self._epochs = epochs or _DEFAULT_EPOCHS
        sample = sample_corpus(context)
        kernel_encoding = features.encoding.to_kernel_encoding()
        self._examples = Examples(features.history_encoder, kernel_encoding, targets, dropout, decisive_steps)
        class_counts = [
            np.bincount(classes[(classes >= 0) & (classes < count)], minlength=count) + 0.5
            for classes, count in zip(targets.compute(sample).T, targets.class_counts, strict=True)
        ]
        self.curve: list[dict[str, float]] = []
        """The validation loss curve of the first ensemble member."""
        class_priors = [x / x.sum() for x in class_counts]
        member_count, hidden = _SMALL if context.corpus.positions < _SMALL_DATASET_POSITIONS else large_size
        with use_single_torch_thread():
            self._members = [
                EnsembleMember(
                    features.encoding, hidden, class_priors, targets.likelihoods, context.seed * 16 + n
                )
                for n in range(member_count)
            ]

    def train(
        self,
        context: TrainingContext,
        corpus: Corpus,
        example_fraction: float,
        learning_rate: float,
        valid: Corpus | None = None,
    ) -> None:
        from spicefast.training.neural.devices import use_single_torch_thread
        from spicefast.training.neural.tabular import OptimizerConfig

        example_count = min(self._epochs * corpus.positions, _MAX_EXAMPLES)
        batch_size = int(np.clip(example_count**0.5 / 2.5, _BATCH_SIZE_RANGE[0], _BATCH_SIZE_RANGE[-1]))
        weight_decay = min(
            batch_size / corpus.positions / _WEIGHT_DECAY_EPOCHS / LEARNING_RATE, _MAX_WEIGHT_DECAY
        )
        config = OptimizerConfig(
            int(example_fraction * example_count / batch_size) + 1,
            learning_rate,
            weight_decay,
            self._examples.dropout,
        )
        valid_batch = None if valid is None else self._examples.build_full_batch(valid)

        def train_member(budget: Budget, member: "EnsembleMember") -> list[tuple[float, float]]:
            return member.train(
                self._examples.iter_batches(corpus, batch_size, member.rng), config, budget, valid_batch
            )

        with use_single_torch_thread(), Pool(context.threads) as pool:
            for start in range(0, len(self._members), context.threads):
                budget = context.budget.allot_fraction(min(context.threads / (len(self._members) - start), 1))
                (points, *_) = pool.run(
                    partial(train_member, budget), self._members[start : start + context.threads]
                )
                self.curve = self.curve or [
                    {
                        "epoch": round(progress * example_fraction * example_count / corpus.positions, 2),
                        "validation_loss": round(loss, 6),
                    }
                    for progress, loss in points
                ]

    def export_layers(self) -> list[list[Array]]:
        return [member.export_layers() for member in self._members]


def sample_corpus(context: TrainingContext) -> Corpus:
    return context.split.sample_corpus(_SAMPLE_POSITIONS)


def train_next_event_network(context: TrainingContext, epochs: int | None) -> HoldoutFit:
    """Train the next-symbol network. The date is an input, so that it can follow concept drift."""
    has_clock = cases.has_distinct_start_times(context.corpus)
    latest = _compute_max_date(context.corpus, context.export_time) if has_clock else 0.0
    targets = build_symbol_targets(context.corpus, context.vocabulary, context.waits, context.export_time)
    # With fewer epochs, there is less overfitting to prevent.
    dropout = _DROPOUT * min(_MAX_EXAMPLES / context.corpus.positions / _DEFAULT_EPOCHS, 1)
    decisive_steps = None
    if context.schema.attributes:
        sample = context.train.select(context.train.sample_mask(_POSITIONS_FOR_DECISIVE_STEPS, context.seed))
        decisive_steps = DecisiveSteps.from_corpus(
            sample, len(context.schema.attributes), context.vocabulary.eos_id
        )
    features = fit_features(context, has_clock, decisive_steps)
    trainer = EnsembleTrainer(context, features, targets, epochs, dropout, _LARGE, decisive_steps)

    def train_predictor(
        context: TrainingContext,
        corpus: Corpus,
        example_fraction: float,
        learning_rate: float,
        valid: Corpus | None = None,
    ) -> Predictor:
        trainer.train(context, corpus, example_fraction, learning_rate, valid)
        arrays, settings = features.export(trainer.export_layers(), latest)
        return EventNetwork("events", context.vocabulary, arrays, settings | {"curve": trainer.curve})

    # Reserve the time budget for the refit, which includes the held-out data.
    refit_seconds = context.budget.remaining_seconds * REFIT_FRACTION / (1 + REFIT_FRACTION)
    holdout_context = context.with_budget_fraction(1 / (1 + REFIT_FRACTION))
    holdout_model = train_predictor(holdout_context, context.train, 1, LEARNING_RATE, context.valid)
    return HoldoutFit(
        holdout_model,
        lambda: train_predictor(
            context.with_budget_seconds(refit_seconds), context.corpus, REFIT_FRACTION, REFIT_LEARNING_RATE
        ),
        context,
    )


def _compute_max_date(corpus: Corpus, export_time: float) -> float:
    """Return the last date whose cases have had time to finish. Later dates are clamped to it as inputs.

    The last weeks of a log contain only its short cases, which would bias the network towards short
    durations.
    """
    times = corpus.times
    _, (seconds, is_censored) = compute_durations(corpus, export_time)
    durations = np.where(is_censored, np.nan, seconds)[
        (corpus.offsets[:-1] + np.arange(len(corpus)) + 1)[corpus.lengths > 0]
    ]
    duration_p90 = np.quantile(observed, 0.9) if len(observed := durations[~np.isnan(durations)]) else np.inf
    return float(np.fmax(export_time - duration_p90, np.nanquantile(times, 1 - _MAX_CLAMPED_DATE_FRACTION)))


class WrapperNetwork(NamedTuple):
    """An `EventModelWrapper` that is trained before the predictor inside it."""

    wrapper_class: type[EventModelWrapper]
    arrays: dict[str, Array]
    settings: dict[str, Any]

    def with_predictor(self, model: Predictor) -> EventModelWrapper:
        return self.wrapper_class(
            model.describe()["method"], model.vocabulary, self.arrays, self.settings, [model]
        )


def train_time_network(context: TrainingContext, epochs: int | None) -> WrapperNetwork:
    """Train the time network. The date is not an input, because it would leak the time until the export."""
    wait_bins, remaining_bins = (
        encoding.compute_time_bins(durations.get_observed())
        for durations in compute_durations(sample_corpus(context), context.export_time)
    )
    targets = build_time_targets([wait_bins, remaining_bins], context.export_time)
    features = fit_features(context, uses_date=False)
    trainer = EnsembleTrainer(context, features, targets, epochs, _DROPOUT, NARROW_ENSEMBLE)
    trainer.train(context, context.corpus, _TIME_NETWORK_EXAMPLE_FRACTION, LEARNING_RATE)
    arrays, settings = features.export(trainer.export_layers(), 0.0)
    return WrapperNetwork(
        TimePredictor,
        arrays | {"wait_bins": wait_bins, "remaining_bins": remaining_bins},
        settings | {"clock": context.schema.clock},
    )
