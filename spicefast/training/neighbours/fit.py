"""Fit the scorer of `neighbours` on held-out prefixes, then build the tables from all the data."""

import math
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus, as_readonly
from spicefast.parallel.threads import Pool, limit_blas_threads
from spicefast.predictors.neighbours import LAYER_SHAPES, Neighbours, build_scorer_network
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.training.adam import minimize_with_adam
from spicefast.training.context import FitResult, HoldoutFit, TrainingContext
from spicefast.training.events.prepare import sort_by_start_time
from spicefast.training.neighbours import examples, tables
from spicefast.training.registry import IterativeMethod
from spicefast_kernels import Array
from spicefast_kernels.neighbours import candidates, scorer
from spicefast_kernels.neighbours.scorer import Examples

# Folds are added until their total number of examples reaches this.
_TARGET_EXAMPLES = 150_000
_MAX_FOLDS = 8
_DEFAULT_EPOCHS = 8
_MIN_STEPS = 200
_MAX_STEPS = 4000
# Each batch is split into shards, whose gradients are computed in parallel.
_SHARD_COUNT = 2
_SHARD_SIZE = 96
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.1
_STANDARDISER_SAMPLE_SIZE = 500
# If fewer than this fraction of events repeat an item, previously seen items are not made candidates.
_MIN_REPEAT_FRACTION = 0.001
# The last fold's tables are reused for validation if they cover more than this fraction of `context.train`.
_MIN_FRACTION_TO_REUSE_TABLES = 0.95
# Fractions of the remaining time budget. After the scorer is fitted, the tables are built up to twice more:
# for validation and for the final model.
_FOLD_BUDGET_FRACTION = 0.15
_SCORER_BUDGET_FRACTION = 0.4
_HOLDOUT_TABLES_BUDGET_FRACTION = 0.3


def train_neighbours(context: TrainingContext, options: IterativeMethod) -> FitResult:
    return fit_neighbours_with_holdout(context, options.epochs).to_fit_result()


def fit_neighbours_with_holdout(context: TrainingContext, epochs: int | None) -> HoldoutFit:
    """`epochs` applies to both the embeddings (over the data) and the scorer (over its examples)."""
    settings: dict[str, Any] = {"seed": context.seed, "repeats": _has_repeats(context.split.sample_train())}

    def build_model(stage_context: TrainingContext, corpus: Corpus, layers: dict[str, Array]) -> Neighbours:
        with limit_blas_threads():
            arrays = tables.build_item_arrays(stage_context, corpus, epochs)
        return Neighbours("neighbours", context.vocabulary, arrays | layers, settings)

    folds = list[tuple[Neighbours, Examples]]()
    zero_layers = {name: np.zeros(x) for name, x in LAYER_SHAPES.items()}
    for fold_index in range(_MAX_FOLDS):
        fold_train, fold_examples = examples.build_fold(context.train, fold_index, context.vocabulary.eos_id)
        stage_context = context.with_budget_fraction(_FOLD_BUDGET_FRACTION)
        folds.append((build_model(stage_context, fold_train, zero_layers), fold_examples))
        if sum(len(x.targets) for _, x in folds) >= _TARGET_EXAMPLES or stage_context.budget.is_expired():
            break
    layers = _fit_scorer(
        context.with_budget_fraction(_SCORER_BUDGET_FRACTION), folds, epochs or _DEFAULT_EPOCHS
    )
    last_fold_arrays = folds[-1][0].arrays
    del folds
    if context.has_holdout and fold_train.positions > _MIN_FRACTION_TO_REUSE_TABLES * context.train.positions:
        holdout_model = Neighbours("neighbours", context.vocabulary, last_fold_arrays | layers, settings)
    else:
        holdout_model = build_model(
            context.with_budget_fraction(_HOLDOUT_TABLES_BUDGET_FRACTION),
            sort_by_start_time(context.train),
            layers,
        )
    if context.has_holdout:
        score = round(compute_validation_ndcg(holdout_model, context.valid, context.threads), 6)
        holdout_model.settings["validation_ndcg5"] = settings["validation_ndcg5"] = score
        return HoldoutFit(
            holdout_model, lambda: build_model(context, sort_by_start_time(context.corpus), layers), context
        )
    return HoldoutFit(holdout_model, lambda: holdout_model, context)


def _has_repeats(sample: Corpus) -> bool:
    pairs = np.arange(len(sample)).repeat(sample.lengths) << 32 | sample.symbols
    return len(np.unique(pairs)) < len(pairs) * (1 - _MIN_REPEAT_FRACTION)


def _fit_scorer(
    context: TrainingContext, folds: list[tuple[Neighbours, Examples]], epochs: int
) -> dict[str, Array]:
    """Optimise the weights for standardised inputs, and return them converted for raw inputs."""
    rng = np.random.default_rng(context.seed)
    split_points = np.cumsum([math.prod(x) for x in LAYER_SHAPES.values()])
    standardiser = _fit_standardiser(*folds[0], rng)
    slots = [folds[0][0].allocate_slots() for _ in range(_SHARD_COUNT)]

    def unpack_layers(flat_weights: Array) -> scorer.Network:
        parts = zip(LAYER_SHAPES.items(), np.split(flat_weights, split_points[:-1]), strict=True)
        return build_scorer_network({name: part.reshape(shape) for (name, shape), part in parts})

    def transform_input_layers(matrix: Array, flat_weights: Array) -> Array:
        input_layers, other_layers = np.split(flat_weights, split_points[1:2])
        return np.append(matrix @ input_layers.reshape(-1, scorer.UNITS), other_layers)

    weights = np.zeros(split_points[-1])
    input_weights, context_weights, hidden_weights, _, output_weights = unpack_layers(weights)
    for layer, std in (
        (input_weights, 0.07),
        (context_weights[:-1], 0.07),
        (hidden_weights, 0.18),
        (output_weights, 0.1),
    ):
        layer[:] = rng.normal(0, std, layer.shape)

    def compute_shard_gradient(
        task: tuple[Neighbours, Examples, Array, scorer.Network, scorer.Network],
    ) -> Array:
        model, batch, shard_slots, network, fixed_point_network = task
        shard_gradient = np.zeros(split_points[-1], np.float32)
        scorer.fill_gradient(
            batch, model.catalogue, shard_slots, network, fixed_point_network, unpack_layers(shard_gradient)
        )
        return shard_gradient

    def compute_gradient() -> Array:
        network = unpack_layers(transform_input_layers(standardiser, weights).astype(np.float32))
        tasks = []
        fixed_point_network = scorer.convert_to_fixed_point(network)
        for shard_slots in slots:
            model, (windows, targets, may_end) = folds[rng.integers(len(folds))]
            rows = rng.integers(len(targets), size=_SHARD_SIZE)
            batch = Examples(as_readonly(windows[rows]), targets[rows], may_end[rows])
            tasks.append((model, batch, shard_slots, network, fixed_point_network))
        return transform_input_layers(standardiser.T, np.sum(pool.run(compute_shard_gradient, tasks), axis=0))

    example_count = min(sum(len(x.targets) for _, x in folds), context.corpus.positions)
    step_count = int(np.clip(epochs * example_count // (_SHARD_COUNT * _SHARD_SIZE), _MIN_STEPS, _MAX_STEPS))
    with Pool(context.threads) as pool, limit_blas_threads():
        minimize_with_adam(
            weights, compute_gradient, step_count, _LEARNING_RATE, _WEIGHT_DECAY, context.budget
        )
    return dict(zip(LAYER_SHAPES, unpack_layers(transform_input_layers(standardiser, weights)), strict=True))


def _fit_standardiser(model: Neighbours, fold_examples: Examples, rng: np.random.Generator) -> Array:
    """Return the matrix that turns weights for standardised inputs into weights for raw ones."""
    windows = as_readonly(
        fold_examples[0][rng.integers(len(fold_examples[0]), size=_STANDARDISER_SAMPLE_SIZE)]
    )
    features = np.empty(
        (_STANDARDISER_SAMPLE_SIZE * candidates.MAX_CANDIDATE_ROWS, candidates.FEATURE_COUNT), np.float32
    )
    contexts = np.empty((_STANDARDISER_SAMPLE_SIZE, candidates.CONTEXT_SIZE), np.float32)
    row_count = scorer.extract_features(windows, model.catalogue, model.allocate_slots(), features, contexts)
    means, stds = (np.append(f(features[:row_count], 0), f(contexts, 0)) for f in (np.mean, np.std))
    scales = 1 / (stds + 0.05)
    # The last input is the constant 1 of the bias term.
    matrix = np.diag(scales)
    matrix[-1] = *(-means * scales)[:-1], 1
    return matrix
