"""Estimate n-gram models: `3gram`, `wngm` and `kn` differ only in each order's smoothing parameters."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.formatting import format_count
from spicefast.parallel.threads import limit_blas_threads
from spicefast.predictors.ngram import NGramModel
from spicefast.tasks.evaluate.evaluation import MIN_NDCG_GAIN, compute_validation_ndcg
from spicefast.training.context import FitFunction, FitResult, TrainingContext
from spicefast.training.ngram.counts import Trie, count_ngrams
from spicefast.training.registry import KneserNey, Trigram, WeightedNGram
from spicefast_kernels import Array
from spicefast_kernels.ngram import backoff, counting, smoothing

_PAPER_WEIGHTS = {2: 0.3, 3: 0.2, 4: 0.2, 5: 0.15, 6: 0.15}

ORDERS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20)
_ORDER_WITHOUT_VALIDATION = 4
# With more symbols nearly every longer n-gram is new, so each order is costly and gains less.
_HUGE_ALPHABET = 1 << 16
_FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
_ORDER_SEARCH_BUDGET_FRACTION = 0.5


def train_trigram(context: TrainingContext, options: Trigram) -> FitResult:
    return context.fit_on_corpus(
        lambda corpus: _fit_weighted(corpus, context.vocabulary, options.name, {3: 1.0})
    )


def train_weighted(context: TrainingContext, options: WeightedNGram) -> FitResult:
    return context.fit_on_corpus(
        lambda corpus: _fit_weighted(corpus, context.vocabulary, options.name, _resolve_weights(options))
    )


def _fit_weighted(
    corpus: Corpus, vocabulary: Vocabulary, method: str, order_weights: dict[int, float]
) -> NGramModel:
    """Fit a weighted mean of relative frequencies, over the orders whose context was seen."""
    trie = count_ngrams(corpus, len(vocabulary), max(order_weights))
    weights = np.array([order_weights.get(n, 0) for n in range(1, trie.order + 1)])
    lower_weights = np.cumsum(weights) - weights
    parameters = np.zeros((2, trie.order, 5))
    # A context that starts the sequence is the whole history, so it gets the higher orders' weights too.
    for table, top_weights in zip(parameters, (weights, weights.sum() - lower_weights), strict=True):
        table[:, 4] = np.divide(
            top_weights, top_weights + lower_weights, out=np.ones(trie.order), where=lower_weights > 0
        )
    settings = (
        {} if method == "3gram" else {"orders": list(order_weights), "weights": list(order_weights.values())}
    )
    return _estimate(trie, _copy_raw_counts(trie), parameters[0], parameters[1], method, vocabulary, settings)


def _resolve_weights(options: WeightedNGram) -> dict[int, float]:
    orders = options.orders or list(_PAPER_WEIGHTS)
    default = [1 / len(orders)] * len(orders) if options.orders else list(_PAPER_WEIGHTS.values())
    weights = options.weights or default
    if len(set(orders)) != len(orders) or len(weights) != len(orders):
        raise UsageError(
            f"The orders are {list(orders)}, with {format_count(len(weights), 'weight')}. "
            "Give each order one weight."
        )
    return {int(order): float(weight) for order, weight in zip(orders, weights, strict=True)}


class OrderSearchResult(NamedTuple):
    score: float
    order: int
    smoothing_parameters: dict[int, Array | None]
    """The smoothing parameters of each order that was tried. None for the standard discounts."""
    curve: list[dict[str, Any]]
    """The score of each order that was tried."""


def train_kneser_ney(context: TrainingContext, options: KneserNey) -> FitResult:
    return context.fit_on_corpus(
        _choose_hyperparameters(context.with_budget_fraction(_ORDER_SEARCH_BUDGET_FRACTION), options)
    )


def _choose_hyperparameters(context: TrainingContext, options: KneserNey) -> FitFunction:
    """Choose on validation data the hyperparameters that `options` leave unset."""
    order = options.order
    tuned = options.discounts == "tuned"
    if (order and not tuned) or not context.has_holdout:
        return lambda corpus: fit_kneser_ney(
            corpus, context.vocabulary, order or _ORDER_WITHOUT_VALIDATION, None, context.threads
        )
    result = search_orders(context, (order,) if order else ORDERS, tuned)

    def fit(corpus: Corpus) -> NGramModel:
        model = fit_kneser_ney(
            corpus,
            context.vocabulary,
            result.order,
            result.smoothing_parameters[result.order],
            context.threads,
        )
        model.settings |= {
            "seed": context.seed,
            "validation_ndcg5": round(result.score, 6),
            "curve": result.curve,
        }
        return model

    return fit


def fit_kneser_ney(
    corpus: Corpus, vocabulary: Vocabulary, order: int, smoothing_parameters: Array | None, threads: int = 1
) -> NGramModel:
    trie = count_ngrams(corpus, len(vocabulary), order, threads)
    return _estimate_kneser_ney(trie, _compute_adjusted_counts(trie), smoothing_parameters, vocabulary)


def _estimate_kneser_ney(
    trie: Trie, counts: Array, parameters: Array | None, vocabulary: Vocabulary
) -> NGramModel:
    settings = {"discounts": "standard" if parameters is None else "tuned"}
    parameters = _compute_standard_parameters(trie, counts) if parameters is None else parameters
    return _estimate(trie, counts, parameters, parameters, "kn", vocabulary, settings)


def search_orders(context: TrainingContext, orders: Sequence[int], tuned: bool) -> OrderSearchResult:
    """Raise the order until two in a row fail to raise the score, or one in a huge alphabet."""
    best = OrderSearchResult(-math.inf, 0, {}, [])
    stall_count = 0
    last_seconds = 0.0
    for order in orders:
        if order > _ORDER_WITHOUT_VALIDATION and stall_count >= 2:
            break
        if stall_count and len(context.vocabulary) > _HUGE_ALPHABET:
            break
        # Each order takes longer than the previous one. If time is short, only the default order is tried.
        is_time_short = not context.budget.has_time_for(2 * last_seconds)
        if is_time_short and order < min(_ORDER_WITHOUT_VALIDATION, orders[-1]):
            continue
        if order > _ORDER_WITHOUT_VALIDATION and best.order and is_time_short:
            break
        started = time.monotonic()
        trie = count_ngrams(context.train, len(context.vocabulary), order, context.threads)
        parameters = None
        counts = _compute_adjusted_counts(trie)
        model = _estimate_kneser_ney(trie, counts, None, context.vocabulary)
        if tuned:
            parameters = _tune_smoothing(
                model, counts, _compute_standard_parameters(trie, counts), context.valid
            )
            model = _estimate_kneser_ney(trie, counts, parameters, context.vocabulary)
        score = compute_validation_ndcg(model, context.valid, context.threads)
        stall_count = stall_count + 1
        best.smoothing_parameters[order] = parameters
        best.curve.append({"order": order, "validation_ndcg5": round(score, 6)})
        # On a tie the validation data is uninformative, and the higher order may help on the full data.
        is_tied = score == best.score and order <= _ORDER_WITHOUT_VALIDATION
        if is_tied or score > best.score + MIN_NDCG_GAIN:
            best = best._replace(score=score, order=order)
            stall_count = 0
        del trie, counts, model
        last_seconds = time.monotonic() - started
    return best


def _copy_raw_counts(trie: Trie) -> Array:
    counts = trie.count.copy()
    # The start marker is never predicted.
    counts[trie.initial_offsets[1]] = 0
    return counts


def _compute_adjusted_counts(trie: Trie) -> Array:
    """Below the top order, count an n-gram's distinct preceding symbols, unless it starts the sequence."""
    counts = _copy_raw_counts(trie)
    for n in range(1, trie.order):
        counts[trie.levels[n] : trie.initial_offsets[n]] = 0
    counting.accumulate_counts(trie.link[trie.levels[2] :], counts)
    return counts


def _compute_standard_parameters(trie: Trie, counts: Array) -> Array:
    """Chen and Goodman's discounts, or fixed ones for an order with too few rare n-grams to give any."""
    parameters = np.tile([*_FALLBACK_DISCOUNTS, 0, 1], (trie.order, 1))
    k = np.arange(1, 4)
    for n in range(1, trie.order + 1):
        level_counts = counts[trie.levels[n] : trie.levels[n + 1]]
        counts_of_counts = np.array([np.count_nonzero(level_counts == count) for count in range(1, 5)])
        if counts_of_counts[:3].all():
            discounts = (
                k
                - (k + 1)
                * counts_of_counts[0]
                / (counts_of_counts[0] + 2 * counts_of_counts[1])
                * counts_of_counts[1:]
                / counts_of_counts[:3]
            )
            if (discounts > 0).all():
                parameters[n - 1, :3] = discounts
    return parameters


def _tune_smoothing(model: NGramModel, counts: Array, initial: Array, valid: Corpus) -> Array:
    """Fit each order's three discounts and its strength to the likelihood of `valid`."""
    from scipy.optimize import minimize

    min_prefix_lengths = zero_prefix_lengths(valid)
    vocabulary = model.vocabulary
    statistics = np.zeros((valid.positions, model.order, 5), np.int32)
    targets = build_targets(valid, vocabulary.eos_id)
    contexts = model.compute_states(valid, min_prefix_lengths)["contexts"]
    backoff.gather_count_statistics(contexts, targets, model.trie, counts, statistics)
    # Strengths span many magnitudes, so they are searched as logarithms.
    start = np.column_stack([initial[:, :3], np.zeros(model.order)])

    def unpack_parameters(point: Array) -> Array:
        table = point.reshape(-1, 4)
        return np.column_stack([table[:, :3], np.exp(table[:, 3]), initial[:, 4]])

    def compute_objective(point: Array) -> tuple[float, Array]:
        parameters = unpack_parameters(point)
        gradient = np.empty_like(start)
        loss = smoothing.compute_loss_and_gradient(
            statistics, parameters, 1 / vocabulary.output_size, gradient
        )
        gradient[:, 3] *= parameters[:, 3]
        # An L2 penalty towards the initial values, weighted as a few positions, regularises a small `valid`.
        deviation = point - start.ravel()
        scaled_deviation = deviation * np.tile([1, 1, 1, 0.1], model.order) / len(targets)
        return loss + deviation @ scaled_deviation, gradient.ravel() + 2 * scaled_deviation

    bounds = [(0.01, 1), (0.01, 2), (0.01, 3), (-8, 14)] * model.order
    with limit_blas_threads():
        solver_options: Any = {"maxiter": 60, "ftol": 1e-7}
        result = minimize(
            compute_objective,
            start.ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=solver_options,
        )
    return unpack_parameters(result.x)


def _estimate(
    trie: Trie,
    counts: Array,
    parameters: Array,
    start_parameters: Array,
    method: str,
    vocabulary: Vocabulary,
    settings: dict[str, Any],
) -> NGramModel:
    """Row `n` of the parameters, in the layout of `smoothing.estimate_interpolated_probs`, is for
    contexts of `n` symbols.
    """
    context_count = trie.levels[-2]
    nodes = smoothing.TrieLinks(trie.children, trie.parent, trie.link)
    prob = np.empty(len(counts), np.float32)
    backoff_weights = np.empty(context_count, np.float32)
    prob[0] = 1 / vocabulary.output_size
    for n in range(trie.order):
        low = int(trie.levels[n])
        middle = trie.initial_offsets[n]
        high = int(trie.levels[n + 1])
        smoothing.estimate_interpolated_probs(
            low, middle, nodes, counts, parameters[n], prob, backoff_weights
        )
        smoothing.estimate_interpolated_probs(
            middle, high, nodes, counts, start_parameters[n], prob, backoff_weights
        )
    arrays = {
        "levels": trie.levels,
        "children": trie.children,
        "symbol": trie.symbol,
        "link": trie.link[:context_count],
    }
    return NGramModel(method, vocabulary, {**arrays, "prob": prob, "backoff": backoff_weights}, settings)
