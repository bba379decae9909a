"""Predict each case's time to the next event and its remaining time."""

import numpy as np

from spicefast.data.columns import Clock, to_datetime64
from spicefast.data.corpus import Corpus
from spicefast.formats.results.table import DatetimeColumn
from spicefast.predictors.events import QUANTILE_LEVELS, TimePredictor, TimeQuantiles
from spicefast.predictors.query import (
    OutputMask,
)
from spicefast.predictors.silent_times import sample_times
from spicefast.predictors.waits import WaitTable
from spicefast_kernels import Array
from spicefast_kernels.events import history

_LOW, _MEDIAN, _HIGH = range(len(QUANTILE_LEVELS))
_CANDIDATE_COUNT = 32
_MAX_SAMPLED_ROWS = 256


def predict_time_columns(
    model: TimePredictor, histories: Array, clock: Clock | None
) -> dict[str, Array | DatetimeColumn]:
    """`clock` is the clock type of the prefixes' timestamps, or None if it is unknown."""
    return build_time_columns(model, model.predict_quantiles(histories), clock)


def build_time_columns(
    model: TimePredictor, time_quantiles: TimeQuantiles, clock: Clock | None
) -> dict[str, Array | DatetimeColumn]:
    columns: dict[str, Array | DatetimeColumn] = {}
    for name, (low, median, high) in (
        ("wait", time_quantiles.wait.T),
        ("remaining", time_quantiles.remaining.T),
    ):
        columns |= {name: median, f"{name}_low": low, f"{name}_high": high}
    if model.schema.has_dates:
        is_utc = (clock or model.schema.clock) == "utc"
        columns["next_at"] = DatetimeColumn(
            to_datetime64(time_quantiles.last + time_quantiles.wait[:, _MEDIAN]), is_utc
        )
        columns["ends_at"] = DatetimeColumn(
            to_datetime64(time_quantiles.last + time_quantiles.remaining[:, _MEDIAN]), is_utc
        )
    return columns


def predict_times(
    model: TimePredictor,
    waits: WaitTable,
    corpus: Corpus,
    silences: Array,
    end_probs: Array,
    continues: Array,
) -> TimeQuantiles:
    """Predict the time quantiles of each case, conditioned on its silence (time since its last event).

    Args:
        end_probs: The probability that each case has ended, given its silence.
        continues: Boolean, of shape (cases, suffixes per case): whether each predicted suffix is non-empty.

    Returns:
        One row per suffix. An empty suffix has medians of 0. Otherwise the times are conditioned on the case
        continuing, so they all exceed the silence.
    """
    histories = model.history_encoder.compute_histories(corpus, corpus.lengths)
    time_quantiles = model.predict_quantiles(histories)
    # `if_continued` and `if_ended` have shape (2, cases, len(LEVELS)): the wait, then the remaining time.
    if_continued = np.stack([time_quantiles.wait, time_quantiles.remaining])
    is_silent = silences > 0
    if_ended = if_continued * ~is_silent[:, None]
    last_classes = waits.get_classes(model.vocabulary)[histories[:, history.SYMBOLS].astype(np.int64)]
    # A median wait of 0 is consistent with a non-empty suffix only where timestamps are often tied.
    has_false_zero = (
        (time_quantiles.wait[:, _MEDIAN] == 0) & ~waits.is_often_tied[last_classes] & (corpus.lengths > 0)
    )
    may_continue = continues.any(axis=1)
    is_sampled = np.where(
        is_silent, may_continue | (end_probs < QUANTILE_LEVELS[_HIGH]), may_continue & has_false_zero
    )
    (sampled_rows,) = np.nonzero(is_sampled)
    for start in range(0, len(sampled_rows), _MAX_SAMPLED_ROWS):
        rows = sampled_rows[start : start + _MAX_SAMPLED_ROWS]
        ranking = _rank_symbols(model, corpus.take(rows))
        for index, samples in enumerate(sample_times(model, waits, histories[rows], silences[rows], ranking)):
            if_continued[index, rows] = _compute_quantiles(samples, np.zeros(len(rows)))
            if_ended[index, rows] = _compute_quantiles(samples, end_probs[rows])
    if_ended[:, :, [_LOW, _MEDIAN]] = 0
    quantiles = np.where(continues[:, :, None], if_continued[:, :, None], if_ended[:, :, None])
    wait, remaining = quantiles.reshape(2, -1, len(QUANTILE_LEVELS))
    return TimeQuantiles(time_quantiles.last.repeat(continues.shape[1]), wait, np.maximum(wait, remaining))


def compute_exceedance(model: TimePredictor, histories: Array, limits: Array) -> Array:
    """Return the probability that each history's remaining time exceeds its limit, ignoring silence."""
    bins = model.arrays["remaining_bins"]
    quantile_counts = np.searchsorted(bins.ravel(), limits, "right")[:, None] - bins.shape[1] * np.arange(
        len(bins)
    )
    fractions_above = 1 - quantile_counts.clip(0, bins.shape[1]) / bins.shape[1]
    return np.asarray((model.predict_bins(histories)[1] * fractions_above).sum(axis=1).clip(0, 1))


def predict_lateness(
    model: TimePredictor,
    waits: WaitTable | None,
    corpus: Corpus,
    silences: Array,
    end_probs: Array,
    due_times: Array,
) -> Array:
    """Return the probability that each case ends after its due time, from the distribution of its bounds.

    It is NaN for a case with no times. The other arguments are as in `predict_times`.
    """
    histories = model.history_encoder.compute_histories(corpus, corpus.lengths)
    limits = due_times - histories[:, history.LAST_TIME]
    probs = compute_exceedance(model, histories, limits)
    (silent_rows,) = np.nonzero((silences > 0) & (limits >= 0))
    for start in range(0, len(silent_rows), _MAX_SAMPLED_ROWS):
        assert waits is not None
        rows = silent_rows[start : start + _MAX_SAMPLED_ROWS]
        ranking = _rank_symbols(model, corpus.take(rows))
        _, samples = sample_times(model, waits, histories[rows], silences[rows], ranking)
        probs[rows] = (1 - end_probs[rows]) * (samples > limits[rows, None]).mean(axis=1)
    return np.where(np.isnan(limits), np.nan, np.where(limits < 0, 1, probs)).astype(np.float32)


def _rank_symbols(model: TimePredictor, corpus: Corpus) -> tuple[Array, Array]:
    symbol_count = len(model.vocabulary)
    without_end = OutputMask(np.arange(model.vocabulary.output_size) < symbol_count)
    result = model.query_prefixes(corpus, corpus.lengths, min(_CANDIDATE_COUNT, symbol_count), without_end)
    return result.ids, result.probs


def _compute_quantiles(samples: Array, end_probs: Array) -> Array:
    """Return the `QUANTILE_LEVELS` quantiles of a mixture of 0 (weight `end_probs`) and each sorted
    `samples` row.
    """
    levels = (QUANTILE_LEVELS - end_probs[:, None]) / np.maximum(1 - end_probs[:, None], 1e-12)
    indices = (levels * samples.shape[1]).clip(0, samples.shape[1] - 1).astype(np.int64)
    return np.asarray(np.take_along_axis(samples, indices, axis=1) * (levels > 0))
