"""Learn a weighted automaton from the truncated SVD of a Hankel matrix."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import diags_array

from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.parallel.threads import limit_blas_threads
from spicefast.predictors.automaton import Automaton
from spicefast.tasks.evaluate.evaluation import MIN_NDCG_GAIN, compute_validation_ndcg
from spicefast.training.context import FitResult, TrainingContext
from spicefast.training.overhead import MIN_VALIDATION_POSITIONS, limit_validation_data
from spicefast.training.registry import Spectral
from spicefast.training.spectral.hankel import ANCHORS, Hankel, count_words
from spicefast.training.spectral.svd import truncated_svd
from spicefast_kernels import Array

_DEFAULT_BASIS_LENGTH = 4
_BASIS_SIZES = (50, 300, 800, 2000, 5000, 10_000)
_RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
# The most weights, alphabet x rank x rank, that the search tries and that a user may ask for.
_MAX_SEARCH_WEIGHTS = 1 << 24
_MAX_WEIGHTS = 1 << 29
# Added to a word's count before scaling by it, so that the rarest words' noise is not amplified.
_PSEUDO_COUNT = 5
# Positions x outputs that one trial scores.
_MAX_VALIDATION_CELLS = 1 << 26
# Consecutive ranks without improvement after which the search stops in that direction.
_MAX_STALLED_RANKS = 2
# Rows x rank of the H_a that are multiplied together.
_BLOCK_CELLS = 1 << 19
_TIME_GROWTH_FACTOR = 8


class _Factors(NamedTuple):
    """The automaton of the function that the Hankel matrix counts. Its leading block gives a lower rank."""

    start: Array
    transitions: Array
    stop: Array


class _Trial(NamedTuple):
    score: float
    size: int | None
    model: Automaton


def train_spectral(context: TrainingContext, options: Spectral) -> FitResult:
    """Choose on validation data the hyperparameters that `options` leave unset, and fit the automaton."""
    vocabulary = context.vocabulary
    seed = context.seed
    is_baseline = options.baseline
    variant = options.variant
    length = _DEFAULT_BASIS_LENGTH if options.basis_length is None else options.basis_length
    rank = options.rank or (4 if is_baseline else None)
    if rank is not None and len(vocabulary) * rank**2 > _MAX_WEIGHTS:
        max_rank = math.isqrt(_MAX_WEIGHTS // len(vocabulary))
        raise UsageError(f"rank is {rank}. With {len(vocabulary):,} symbols it can be at most {max_rank}.")
    is_basis_fixed = is_baseline or options.basis_length is not None or options.basis_size
    sizes = (options.basis_size,) if is_basis_fixed else _BASIS_SIZES
    ranks = [rank] if rank else [r for r in _RANKS if r == 1 or len(vocabulary) * r**2 <= _MAX_SEARCH_WEIGHTS]
    context = limit_validation_data(context, len(ranks) * ranks[-1] * (ranks[-1] + vocabulary.output_size))
    settings: dict[str, Any] = {
        "variant": variant,
        "basis_length": length,
        "scaled": not is_baseline,
        "recover": not is_baseline,
    }

    def fit(corpus: Corpus, size: int | None, rank: int) -> Automaton:
        hankel = Hankel(count_words(corpus, vocabulary, variant, length), vocabulary, variant, length, size)
        factors = _factorise_hankel(hankel, rank, not is_baseline, seed)
        metadata = {"rank": len(factors.start), "basis": list(map(int, hankel.matrix.shape)), **settings}
        return _build_automaton(factors, len(factors.start), vocabulary, metadata)

    if len(sizes) * len(ranks) == 1:
        return context.fit_on_corpus(lambda corpus: fit(corpus, sizes[0], ranks[0]), can_cross_validate=False)
    best, curve = _search_basis_and_rank(context, sizes, ranks, settings)
    if context.has_holdout:
        settings |= {"seed": seed, "validation_ndcg5": round(best.score, 6), "curve": curve}
    return FitResult(fit(context.corpus, best.size, len(best.model.start)), lambda _: best.model, context)


def _search_basis_and_rank(
    context: TrainingContext, sizes: Sequence[int | None], ranks: list[int], settings: dict[str, Any]
) -> tuple[_Trial, list[dict[str, Any]]]:
    """Grow the basis for as long as that helps. Return the best trial, and the scores of all."""
    vocabulary = context.vocabulary
    variant = settings["variant"]
    length = settings["basis_length"]
    trie = count_words(context.train, vocabulary, variant, length)
    valid = context.split.limit_validation(
        max(_MAX_VALIDATION_CELLS // vocabulary.output_size, MIN_VALIDATION_POSITIONS)
    ).valid

    def run_trial(factors: _Factors, size: int | None, rank: int) -> _Trial:
        model = _build_automaton(factors, rank, vocabulary, settings)
        return _Trial(compute_validation_ndcg(model, valid, context.threads), size, model)

    best = None
    shape = None
    curve = []
    for size in sizes:
        started = time.monotonic()
        hankel = Hankel(trie, vocabulary, variant, length, size)
        if shape == (shape := hankel.matrix.shape):
            break
        factors = _factorise_hankel(hankel, ranks[-1], settings["scaled"], context.seed)
        feasible_ranks = sorted({min(rank, len(factors.start)) for rank in ranks})
        initial_rank = len(best.model.start) if best else feasible_ranks[len(feasible_ranks) // 2]
        for rank, trial in _search_ranks(feasible_ranks, initial_rank, partial(run_trial, factors, size)):
            curve.append({"basis": int(shape[0]), "rank": rank, "validation_ndcg5": round(trial.score, 6)})
            if best is None or trial.score > best.score + MIN_NDCG_GAIN:
                best = trial
        assert best is not None
        # A larger basis takes a few times as long, and may have to be factorised again.
        if best.size != size or not context.budget.has_time_for(
            _TIME_GROWTH_FACTOR * (time.monotonic() - started)
        ):
            break
    assert best is not None
    return best, curve


def _search_ranks(
    ranks: list[int], initial_rank: int, run_trial: Callable[[int], _Trial]
) -> list[tuple[int, _Trial]]:
    """Search up and down from `initial_rank` until the score stops rising. Return trials sorted by rank."""
    middle = min(bisect_left(ranks, initial_rank), len(ranks) - 1)
    trials = {ranks[middle]: run_trial(ranks[middle])}
    for direction in ranks[middle + 1 :], ranks[:middle][::-1]:
        best_score = trials[ranks[middle]].score
        failures = 0
        for rank in direction:
            result = trials[rank] = run_trial(rank)
            if result.score > best_score:
                best_score = result.score
                failures = 0
            else:
                failures += 1
            if failures == _MAX_STALLED_RANKS:
                break
    return sorted(trials.items())


@limit_blas_threads()
def _factorise_hankel(hankel: Hankel, rank: int, scaled: bool, seed: int) -> _Factors:
    """Scaling rows and columns keeps a few frequent words from taking up the whole rank."""
    matrix = hankel.matrix
    if scaled:
        row_scale, column_scale = (
            (c + _PSEUDO_COUNT) ** -0.5 for c in (hankel.row_counts, hankel.column_counts)
        )
        left, singular_values, right = truncated_svd(
            diags_array(row_scale) @ matrix @ diags_array(column_scale), rank, seed
        )
        left = left * row_scale[:, None]
        right = right * column_scale[:, None]
    else:
        left, singular_values, right = truncated_svd(matrix, rank, seed)
    left = np.ascontiguousarray(left / singular_values)
    right = np.ascontiguousarray(right)
    transitions = np.empty((len(hankel.vocabulary), len(singular_values), len(singular_values)))
    # A large alphabet has thousands of tiny H_a, which are read many at a time.
    rows = hankel.shifted_rows
    indptr = hankel.indptr
    block_starts = np.unique(indptr[:-1] // (_BLOCK_CELLS // len(singular_values)), return_index=True)[
        1
    ].tolist()
    for low, high in pairwise([*block_starts, len(transitions)]):
        right_product = hankel.read_blocks(low, high) @ right
        ends = (indptr[low : high + 1] - indptr[low]).tolist()
        left_rows = left[rows[indptr[low] : indptr[high]]]
        for symbol, (start, stop) in enumerate(pairwise(ends), low):
            transitions[symbol] = left_rows[start:stop].T @ right_product[start:stop]
    return _Factors(
        (matrix[:1] @ right)[0] / hankel.sequences, transitions, matrix[:, :1].toarray()[:, 0] @ left
    )


@limit_blas_threads()
def _build_automaton(
    factors: _Factors, rank: int, vocabulary: Vocabulary, settings: dict[str, Any]
) -> Automaton:
    """Turn the weights of prefixes, suffixes or factors into those of whole sequences."""
    start = factors.start[:rank]
    transitions = factors.transitions[:, :rank, :rank]
    stop = factors.stop[:rank]
    at_start, at_end = ANCHORS[settings["variant"]]
    identity_minus_sum = np.eye(rank) - transitions.sum(axis=0)
    # `restart` sums the states of all prefixes, and `mass` the weights of all continuations.
    start, restart = (
        (start, start @ np.linalg.pinv(identity_minus_sum))
        if at_start
        else (start @ identity_minus_sum, start)
    )
    stop, mass = (
        (stop, np.linalg.pinv(identity_minus_sum) @ stop) if at_end else (identity_minus_sum @ stop, stop)
    )
    readout = np.column_stack([(transitions @ mass).T, stop])
    arrays = {
        "start": start,
        "transitions": transitions,
        "readout": readout,
        "mass": mass,
        "restart": restart,
    }
    return Automaton("spectral", vocabulary, arrays, settings)
