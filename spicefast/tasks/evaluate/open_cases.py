"""Score the predictions for the cases that are open at a given time, against their later events."""

from typing import Any

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.silence import compute_silences
from spicefast.predictors.base import Predictor
from spicefast.predictors.silence import condition_on_silence
from spicefast.predictors.waits import WaitTable
from spicefast.tasks.evaluate.evaluation import sum_time_scores
from spicefast.tasks.time_prediction import predict_times
from spicefast_kernels import Array

_MAX_CASES = 20_000


def score_open_cases(
    predictor: Predictor,
    waits: WaitTable | None,
    log: Corpus,
    is_unfinished: Array,
    as_of: float,
    may_end: bool,
) -> dict[str, Any] | None:
    """Score the cases of `log` that have events both before `as_of` and after it. Return None if none has.

    `is_unfinished` marks the cases whose end is not in `log`. Their remaining time is not scored.
    """
    (started_rows,) = np.nonzero(cases.get_start_times(log) < as_of)
    truncated_log = cases.truncate_at_time(log, as_of)
    (open_indices,) = np.nonzero(truncated_log.lengths < log.lengths[started_rows])
    if not len(open_indices):
        return None
    open_indices = open_indices[:: -(-len(open_indices) // _MAX_CASES)]
    prefixes = truncated_log.take(open_indices)
    rows = started_rows[open_indices]
    next_events = log.offsets[rows] + prefixes.lengths
    conditioned = condition_on_silence(predictor, waits, as_of, may_end)
    states = conditioned.compute_states(prefixes, prefixes.lengths)
    hits = conditioned.query(states, 1).ids[:, 0] == log.symbols[next_events]
    scores: dict[str, Any] = {"cases": len(rows), "accuracy": float(hits.mean())}
    time_model = predictor.time_model
    if time_model is None or waits is None:
        return scores
    end_ids = np.full(len(rows), predictor.vocabulary.eos_id, np.int32)
    end_probs = conditioned.query(states, targets=end_ids).likelihoods
    silences = compute_silences(prefixes, as_of)
    time_quantiles = predict_times(time_model, waits, prefixes, silences, end_probs, end_probs[:, None] < 0.5)
    end_times = np.where(is_unfinished[rows], np.nan, log.times[log.offsets[rows + 1] - 1])
    for name, quantiles, times in (
        ("wait", time_quantiles.wait, log.times[next_events]),
        ("remaining", time_quantiles.remaining, end_times),
    ):
        count, error_sum, covered_count = sum_time_scores(quantiles, times - time_quantiles.last)
        if count:
            scores[f"{name}_error"] = float(error_sum / count)
            scores[f"{name}_coverage"] = covered_count / count
    return scores
