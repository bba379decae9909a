"""Size and train the whole-prefix network."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from spicefast.training.context import FitResult, HoldoutFit, TrainingContext
from spicefast.training.neural import loop, networks, recipe
from spicefast.training.neural.examples import SequenceExamples
from spicefast.training.registry import Rnn

# Weight count x training positions processed in a default run: a few minutes on two cores.
_DEFAULT_COMPUTE_BUDGET = 4e12
_MAX_POSITIONS = 128
_MAX_EPOCHS = 12
_MIN_STEPS = 200
# Above this many outputs, the output layer holds most of the weights and is tied to the embedding.
_WEIGHT_TYING_THRESHOLD = 200
# Learning rates for a small corpus. They are scaled down to as little as half for a long run.
_LEARNING_RATES = {"muon": 0.03, "adamw": 0.03, "sgd": 0.5, "rmsprop": 0.003}


class RnnHyperparameters(NamedTuple):
    units: int
    dim: int
    hidden: Sequence[int]
    dropout: float
    schedule: loop.Schedule
    weight_count: int
    """The approximate number of weights that each time step multiplies by."""


def train_rnn(context: TrainingContext, options: Rnn) -> FitResult:
    return fit_rnn_with_holdout(
        recipe.prepare_torch_context(context), choose_rnn_hyperparameters(context, options)
    ).to_fit_result()


def choose_rnn_hyperparameters(
    context: TrainingContext, options: Rnn, work: float = _DEFAULT_COMPUTE_BUDGET
) -> RnnHyperparameters:
    """Derive the hyperparameters that `options` leaves unset from the size of the training data."""
    positions = context.train.positions
    output_size = context.vocabulary.output_size
    units = options.units or min(
        max(32 * round(math.sqrt(positions) / 40), 32), 256 if output_size < 2048 else 192
    )
    dim = options.dim or (units if output_size > _WEIGHT_TYING_THRESHOLD else min(max(units // 2, 1), 64))
    batch_size = options.batch_size or min(max(1 << round(math.log2(2 * math.sqrt(positions))), 64), 2048)
    weight_count = units * (4 * (dim + units) + output_size)
    epochs = min(max(round(work / weight_count / positions), 1), _MAX_EPOCHS)
    schedule = loop.Schedule(
        options.optimizer,
        options.learning_rate
        or _LEARNING_RATES[options.optimizer] * min(max((100_000 / positions) ** 0.15, 0.5), 1),
        batch_size,
        options.epochs or max(epochs, min(math.ceil(_MIN_STEPS * batch_size / positions), _MIN_STEPS)),
        largest_gradient=1.0,
        averaged_share=0.1,
    )
    # Dropout increases with the number of weights per training position.
    dropout = round(min(max(0.1 + 0.07 * math.log(weight_count / positions), 0), 0.25), 2)
    return RnnHyperparameters(
        units,
        dim,
        options.hidden,
        dropout if options.dropout is None else options.dropout,
        schedule,
        weight_count,
    )


def fit_rnn_with_holdout(context: TrainingContext, hyperparameters: RnnHyperparameters) -> HoldoutFit:
    vocabulary = context.vocabulary
    positions = min(int(context.train.lengths.max()) + 1, _MAX_POSITIONS)
    widths = [*hyperparameters.hidden, vocabulary.output_size]
    build = partial(
        networks.WholePrefixNetwork,
        vocabulary.input_size,
        hyperparameters.dim,
        hyperparameters.units,
        widths,
        positions,
        hyperparameters.dropout,
    )
    examples = partial(SequenceExamples.from_corpus, vocabulary)
    return recipe.train_network(
        context,
        recipe.NetworkTrainingConfig(
            "rnn",
            positions,
            build,
            examples,
            hyperparameters.schedule,
            networks.validate_parameter_count(build),
        ),
    )
