"""Measure the anomaly statistics of normal sequences that were held out of training."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.tasks.anomaly.counts import TrainingCounts
from spicefast.tasks.anomaly.detector import compute_statistics
from spicefast.tasks.anomaly.statistics import compute_sequence_statistics
from spicefast.training.context import FitResult
from spicefast.training.splitting.folds import KFoldSplitter
from spicefast_kernels import Array

# The smaller a fold, the closer its model is to the final one.
_MIN_FOLDS = 5
_MAX_FOLDS = 20
# Enough held-out sequences for a threshold at a 0.1% rate. No further folds are fitted beyond this.
_TARGET_SEQUENCES = 3000
# Fewer held-out sequences than this miss much normal behaviour, so some training sequences are added.
_MIN_SEQUENCES = 230
_MAX_POSITIONS_PER_FOLD = 2_000_000
_MAX_COUNTED_POSITIONS = 20_000_000


class HeldOut(NamedTuple):
    statistics: Array
    """As `compute_statistics` returns them, with a column for each sequence."""
    has_unseen: Array
    sequence_count: int
    """The number of held-out sequences, excluding any training sequences that were added."""


def count_folds(corpus: Corpus) -> tuple[int, int]:
    """Return the number of cross-validation folds, and the number of those to evaluate."""
    max_recounts = max(_MAX_COUNTED_POSITIONS // corpus.positions, 1)
    fold_count = max(min(max_recounts, _MAX_FOLDS), _MIN_FOLDS, corpus.positions // _MAX_POSITIONS_PER_FOLD)
    fold_count = min(fold_count, len(corpus))
    return fold_count, min(math.ceil(_TARGET_SEQUENCES * fold_count / len(corpus)), max_recounts, fold_count)


def measure_held_out(fit_result: FitResult, counts: TrainingCounts, mean_positions: float) -> HeldOut:
    context = fit_result.context
    final_model: Predictor = fit_result.model
    if fit_result.member_index is not None:
        final_model = final_model.members[fit_result.member_index]

    def measure_model(holdout_model: Predictor, train: Corpus, held_out: Corpus) -> list[tuple[Array, Array]]:
        is_known = np.append(np.bincount(train.symbols, minlength=len(context.vocabulary)) > 0, True)

        def measure_part(part: Corpus) -> tuple[Array, Array]:
            distances = counts.compute_distances(part, context.vocabulary.unk_id)
            # Take the maximum over both models, so that a sequence that is normal under `holdout_model` is
            # not flagged only because `final_model` scores it differently.
            observations = [
                compute_sequence_statistics(model, part, is_known)
                for model in {holdout_model.unwrap(), final_model.unwrap()}
            ]
            statistics = [compute_statistics(x, distances, mean_positions) for x in observations]
            return np.max(statistics, axis=0), observations[0].unseen_counts > 0

        with Pool(context.threads) as pool:
            return pool.run(measure_part, held_out.split_by_size(1 << 15))

    parts = []
    sequence_count = 0
    for holdout_model, train, held_out in _generate_holdout_models(fit_result):
        parts += measure_model(holdout_model, train, held_out)
        sequence_count += len(held_out) * (train is not held_out)
    if sequence_count < min(_MIN_SEQUENCES, len(context.corpus)):
        parts += measure_model(final_model, context.corpus, context.split.sample_train())
    statistics, has_unseen = map(np.hstack, zip(*parts, strict=True))
    return HeldOut(statistics, has_unseen, sequence_count)


def _generate_holdout_models(fit_result: FitResult) -> Iterator[tuple[Predictor, Corpus, Corpus]]:
    """Yield `(model, train, held_out)` for models trained like the final one."""
    context = fit_result.context
    corpus = context.corpus
    if not fit_result.can_cross_validate or len(corpus) == 1:
        yield fit_result.fit_holdout_model(context.train), context.train, context.valid
        return
    fold_count, used_count = count_folds(corpus)
    start_time = time.monotonic()
    for train, is_test in islice(KFoldSplitter(fold_count, context.seed).split(corpus), used_count):
        yield fit_result.fit_holdout_model(train), train, corpus.select(is_test)
        if context.budget.remaining_seconds < time.monotonic() - start_time:
            return
        start_time = time.monotonic()
