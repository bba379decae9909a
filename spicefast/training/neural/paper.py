"""Size and train the paper's window networks."""

import math
from functools import partial

import torch

from spicefast.training import extra
from spicefast.training.context import FitResult, TrainingContext
from spicefast.training.neural import loop, networks, recipe
from spicefast.training.neural.examples import WindowExamples
from spicefast.training.registry import WindowMethod

# The default number of training windows per run, about a minute on two cores. A network with more than
# `_PAPER_PARAMETER_COUNT` parameters trains on fewer.
_DEFAULT_WINDOW_COUNTS = {"mlp": 1_500_000, "cnn": 1_500_000, "dan": 4_000_000, "lstm": 4_000_000}
_PAPER_PARAMETER_COUNT = 1_500_000
_MAX_EPOCHS = 10
_MIN_STEPS = 300
_CBOW_BUDGET_FRACTION = 0.1
_LEARNING_RATES = {"adamw": 3e-3, "muon": 3e-3, "sgd": 0.05, "rmsprop": 1e-3}


def train_window_network(context: TrainingContext, options: WindowMethod) -> FitResult:
    vocabulary = context.vocabulary
    context = recipe.prepare_torch_context(context)
    build_untrained = partial(networks.build_window_network, vocabulary, options)
    parameter_count = networks.validate_parameter_count(build_untrained)
    vectors = None
    if extra.uses_cbow(options.vectors):
        from spicefast.training.neural import cbow

        vectors = cbow.train_cbow_embedding(
            context.train,
            vocabulary,
            options.dim,
            context.seed,
            context.budget.allot_fraction(_CBOW_BUDGET_FRACTION),
        )

    def build_model() -> networks.Module:
        model = build_untrained()
        if vectors is not None:
            model.embedding.weight.data.copy_(torch.from_numpy(vectors))
            model.embedding.requires_grad_(options.tune_embeddings)
        return model

    with torch.device("meta"):
        schedule = _build_schedule(
            parameter_count, build_untrained().first.width, context.train.positions, options
        )
    examples = partial(WindowExamples.from_corpus, vocabulary, options.window, context.threads)
    return recipe.train_network(
        context,
        recipe.NetworkTrainingConfig(
            options.name, options.window, build_model, examples, schedule, parameter_count
        ),
    ).to_fit_result()


def _build_schedule(
    parameter_count: int, width: int, position_count: int, options: WindowMethod
) -> loop.Schedule:
    optimizer = options.optimizer
    batch_size = options.batch_size or min(max(position_count // 400, 32), 512)
    window_count = _DEFAULT_WINDOW_COUNTS[options.name] * min(
        math.sqrt(_PAPER_PARAMETER_COUNT / parameter_count), 1
    )
    epochs = min(max(round(window_count / position_count), 1), _MAX_EPOCHS)
    epochs = max(epochs, math.ceil(_MIN_STEPS / math.ceil(position_count / batch_size)))
    # Narrow layers tolerate a higher learning rate.
    learning_rate = _LEARNING_RATES[optimizer] * (1 if optimizer == "sgd" else max(math.sqrt(750 / width), 1))
    return loop.Schedule(
        optimizer,
        options.learning_rate or learning_rate,
        batch_size,
        options.epochs or epochs,
        largest_gradient=1.0 if optimizer == "sgd" else None,
        bfloat16=True,
    )
