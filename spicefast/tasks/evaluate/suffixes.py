"""Score the medoid suffixes that `complete` predicts against the true suffixes."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.tasks.complete import MEDOID_SAMPLE_COUNT, predict_medoid_suffixes
from spicefast_kernels import Array
from spicefast_kernels.medoid import compute_edit_distances

# A suffix takes thousands of predictions, so only a sample of prefixes is scored, within `_COST_BUDGET`.
# The unit of cost is one output probability. A prediction costs its output size plus `_PREDICTION_OVERHEAD`.
_COST_BUDGET = 6e9
_PREDICTION_OVERHEAD = 2000
_MIN_PREFIXES = 20
_MAX_PREFIXES = 2000
_MAX_SUFFIX_LENGTH = 1000
_BATCH_SIZE = 50


def compute_suffix_similarities(predictor: Predictor, cases: Corpus, seed: int, pool: Pool) -> Array:
    """Return 1 - Damerau-Levenshtein distance / longer length, for a sample of proper prefixes."""
    predictor = predictor.unwrap()
    prefix_counts = np.maximum(cases.lengths - 1, 0)
    if not (total_prefixes := int(prefix_counts.sum())):
        return np.empty(0)
    mean_suffix_length = min(
        prefix_counts.astype(float) @ prefix_counts / total_prefixes / 2 + 1, _MAX_SUFFIX_LENGTH
    )
    sample_size = np.clip(
        _COST_BUDGET
        / (
            MEDOID_SAMPLE_COUNT
            * mean_suffix_length
            * (_PREDICTION_OVERHEAD + predictor.vocabulary.output_size)
        ),
        _MIN_PREFIXES,
        _MAX_PREFIXES,
    )
    prefix_indices = np.sort(
        np.random.default_rng(seed).choice(
            total_prefixes, min(int(sample_size), total_prefixes), replace=False
        )
    )
    rows = np.searchsorted(np.cumsum(prefix_counts), prefix_indices, side="right")
    lengths = prefix_indices - (np.cumsum(prefix_counts) - prefix_counts)[rows] + 1

    def score_batch(span: slice) -> Array:
        starts = cases.offsets[rows[span]]
        prefix_lengths = lengths[span]
        case_lengths = cases.lengths[rows[span]]
        predicted = predict_medoid_suffixes(
            predictor,
            predictor.compute_states(cases.gather_ranges(starts, prefix_lengths), prefix_lengths),
            seed,
            _MAX_SUFFIX_LENGTH,
        )
        suffixes = Corpus.concatenate(
            [
                cases.gather_ranges(
                    starts + prefix_lengths, np.minimum(case_lengths - prefix_lengths, _MAX_SUFFIX_LENGTH)
                ),
                predicted,
            ]
        )
        distinct_ids, dense_ids = np.unique(suffixes.symbols, return_inverse=True)
        return 1 - compute_edit_distances(dense_ids.astype(np.int32), suffixes.offsets, len(distinct_ids))

    return np.concatenate(
        pool.run(score_batch, [slice(i, i + _BATCH_SIZE) for i in range(0, len(rows), _BATCH_SIZE)])
    )
