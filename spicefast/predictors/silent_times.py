"""The time to the next event (the wait) and the remaining time of cases that continue after a silence.

The wait follows the network's distribution, left-truncated at the silence. The remaining time is that wait
plus the network's prediction after the next event, over a stratified sample of waits and next symbols.
"""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.predictors.events import TimePredictor
from spicefast.predictors.states import States
from spicefast.predictors.waits import TAIL_INDEX, WaitTable
from spicefast_kernels import Array
from spicefast_kernels.events import history, tabular


def _get_midpoints(count: int) -> Array:
    return (np.arange(count) + 0.5) / count


# With an odd multiple of 5, the levels 0.1, 0.5 and 0.9 are among the midpoints.
_WAIT_LEVELS = _get_midpoints(25)
_LATER_LEVELS = _get_midpoints(15)
# Without tempering, open cases' intervals are too narrow: their future differs from the training data.
_TEMPERING_EXPONENT = 0.75
# A low-discrepancy sequence, so that the next symbols are drawn evenly too.
_SYMBOL_UNIFORMS = (0.5 + np.arange(len(_WAIT_LEVELS)) * (5**0.5 - 1) / 2) % 1


def sample_times(
    model: TimePredictor, waits: WaitTable, histories: Array, silences: Array, ranking: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return sorted samples of the wait and of the remaining time, in seconds from each last event.

    `ranking` has the top-k next symbols and their probabilities, not conditioned on the silence.
    """
    wait_probs = _temper_probabilities(model.predict_bins(histories)[0])
    wait_samples = _sample_waits(wait_probs, model.arrays["wait_bins"], silences)
    symbols = _draw_next_symbols(model, waits, histories, wait_samples, ranking)
    times = (histories[:, history.LAST_TIME, None] + wait_samples).reshape(-1, 1)
    events = Corpus.unchecked(
        symbols.ravel(), np.arange(symbols.size + 1), model.vocabulary.input_size, times
    )
    later_histories = model.history_encoder.compute_histories(
        events, events.lengths, States(histories=histories.repeat(len(_WAIT_LEVELS), axis=0))
    )
    later_probs = _temper_probabilities(model.predict_bins(later_histories)[1])
    later_times = tabular.compute_quantiles(later_probs, 0, model.arrays["remaining_bins"], _LATER_LEVELS)
    remaining = wait_samples.reshape(-1, 1) + later_times
    return wait_samples, np.sort(remaining.reshape(len(histories), -1), axis=1)


def _temper_probabilities(probs: Array) -> Array:
    weights = np.maximum(probs, 1e-30) ** _TEMPERING_EXPONENT
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _sample_waits(probs: Array, bins: Array, silences: Array) -> Array:
    """Sample waits above `silences`. `bins` has a row of quantiles per bin, and `probs` a column per bin."""
    values = bins.ravel()
    values_per_bin = bins.shape[1]
    first_bins, skipped = np.divmod(np.searchsorted(values, silences, "right"), values_per_bin)
    bin_indices = np.arange(len(bins))
    # The number of each bin's values that are longer than the silence.
    sizes = values_per_bin * (bin_indices >= first_bins[:, None])
    sizes -= (bin_indices == first_bins[:, None]) * skipped[:, None]
    masses = probs.astype(np.float64) * sizes
    cumulative = masses.cumsum(axis=1)
    target_masses = cumulative[:, -1:] * _WAIT_LEVELS
    sampled_bins = (cumulative[:, None, :] < target_masses[:, :, None]).sum(axis=2)
    mass, end, size = (np.take_along_axis(x, sampled_bins, axis=1) for x in (masses, cumulative, sizes))
    from_end = ((end - target_masses) / np.maximum(mass, 1e-300) * size).astype(np.int64).clip(0, size - 1)
    tail = silences[:, None] * (1 - _WAIT_LEVELS) ** (-1 / TAIL_INDEX)
    return np.asarray(
        np.where(size > 0, values[(sampled_bins + 1) * values_per_bin - 1 - from_end.clip(0)], tail)
    )


def _draw_next_symbols(
    model: TimePredictor,
    waits: WaitTable,
    histories: Array,
    wait_samples: Array,
    ranking: tuple[Array, Array],
) -> Array:
    """Draw a symbol for each wait, in proportion to P(symbol) * P(wait | last symbol, symbol)."""
    ids, probs = ranking
    classes = waits.get_classes(model.vocabulary)
    last_classes = classes[histories[:, history.SYMBOLS].astype(np.int64), None]
    bins = np.minimum(waits.edges.searchsorted(wait_samples), waits.last_bins[last_classes])
    likelihoods = waits.bin_probabilities[last_classes[:, :, None], classes[ids][:, None], bins[:, :, None]]
    cumulative = np.cumsum(likelihoods * np.nan_to_num(probs)[:, None], axis=2)
    sampled_indices = (cumulative < cumulative[:, :, -1:] * _SYMBOL_UNIFORMS[:, None]).sum(axis=2)
    return np.take_along_axis(ids, sampled_indices, axis=1)
