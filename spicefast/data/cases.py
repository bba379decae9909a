"""Start and end times of an event log's cases, and detection of open cases."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from spicefast.data.columns import Schema, is_unix_time
from spicefast.data.corpus import Corpus
from spicefast.data.silence import MAX_SILENCE_FACTOR, compute_waits, find_export_time
from spicefast_kernels import Array

# Minimum probability at which a case is classified as open. It is low because a false negative trains the
# model on a false END, whereas a false positive costs little.
_MIN_OPEN_PROBABILITY = 0.25
_MAX_REPORTED_LAST_ACTIVITIES = 5
_EM_STEPS = 40
_MAX_SAME_START_FRACTION = 0.9
_MIN_PAIR_COUNT = 30
_MIN_FINAL_FRACTION = 0.9
_DURATION_QUANTILE = 0.9
# Numeric times are relative to each case's start if the starts span under this fraction of the time range.
_MIN_START_SPAN = 0.05


def has_times(corpus: Corpus) -> bool:
    return corpus.columns is not None and not np.isnan(corpus.times).all()


def get_start_times(corpus: Corpus) -> Array:
    """Return each case's earliest time, or NaN."""
    earliest = np.fmin.reduceat(np.append(corpus.times, np.nan), corpus.offsets[:-1])
    return np.where(corpus.lengths > 0, earliest, np.nan)


def get_end_times(corpus: Corpus) -> Array:
    """Return the time of each case's last event, or NaN."""
    return _gather_per_case(corpus, corpus.times, corpus.offsets[1:] - 1, np.nan)


def find_later_occurrences(corpus: Corpus, symbol: int) -> Array:
    """Return whether `symbol` occurs later in the case, for every prefix."""
    counts = np.cumsum(np.insert(corpus.symbols == symbol, corpus.offsets[:-1], False))
    prefix_counts = corpus.lengths + 1
    return np.asarray(counts < counts[np.cumsum(prefix_counts) - 1].repeat(prefix_counts))


def get_last_symbols(corpus: Corpus) -> Array:
    """Return each case's last symbol, or -1."""
    return _gather_per_case(corpus, corpus.symbols, corpus.offsets[1:] - 1, -1)


def _gather_per_case(corpus: Corpus, values: Array, event_indices: Array, default: float) -> Array:
    out = np.full(len(corpus), default, values.dtype)
    has_events = corpus.lengths > 0
    out[has_events] = values[event_indices[has_events]]
    return out


def compute_time_targets(corpus: Corpus) -> tuple[Array, Array, Array]:
    """Return each prefix's last event time, time to the next event and remaining time. NaN if unknown."""
    current_times = np.insert(corpus.times, corpus.offsets[:-1], np.nan)
    prefix_counts = corpus.lengths + 1
    next_times = np.roll(current_times, -1)
    last_indices = np.cumsum(prefix_counts) - 1
    next_times[last_indices] = current_times[last_indices]
    return (
        current_times,
        (next_times - current_times).clip(0),
        (current_times[last_indices].repeat(prefix_counts) - current_times).clip(0),
    )


def truncate_at_time(corpus: Corpus, time: float) -> Corpus:
    """Return the log truncated before `time`. An event with no time is kept if the previous event is."""
    later_event_counts = np.append(0, np.cumsum(corpus.times >= time))
    is_known = later_event_counts[1:] == later_event_counts[corpus.offsets[:-1]].repeat(corpus.lengths)
    lengths = np.diff(np.append(0, np.cumsum(is_known))[corpus.offsets])
    has_begun = get_start_times(corpus) < time
    return corpus.gather_ranges(corpus.offsets[:-1][has_begun], lengths[has_begun])


def has_distinct_start_times(corpus: Corpus) -> bool:
    """Whether the cases can be ordered by their start times. They cannot if nearly all start together."""
    if not has_times(corpus):
        return False
    starts = get_start_times(corpus)
    counts = np.unique(starts[~np.isnan(starts)], return_counts=True)[1]
    return len(counts) > 1 and bool(counts.max() <= _MAX_SAME_START_FRACTION * len(corpus))


def get_export_time(corpus: Corpus) -> float:
    """Return the log's export time, or NaN if times are relative to each case's start."""
    if not has_times(corpus):
        return np.nan
    export_time = find_export_time(corpus.times)
    first_time = float(np.nanmin(corpus.times))
    # Cases that all start on one real date are a cohort, whose times can be compared.
    if is_unix_time(first_time):
        return export_time
    start_span = np.nanmax(get_start_times(corpus)) - first_time
    is_comparable = has_distinct_start_times(corpus) and start_span >= _MIN_START_SPAN * (
        export_time - first_time
    )
    return export_time if is_comparable else np.nan


def detect_open_cases(
    corpus: Corpus, ends_with: Sequence[int] = (), export_time: float | None = None
) -> Array:
    """Return a mask of the open cases: those whose last symbol is not in `ends_with`, or else by times."""
    if ends_with:
        return np.asarray(~np.isin(get_last_symbols(corpus), ends_with))
    export_time = get_export_time(corpus) if export_time is None else export_time
    if np.isnan(export_time):
        return np.zeros(len(corpus), bool)
    return _estimate_open_probabilities(_number_contexts(corpus), export_time) >= _MIN_OPEN_PROBABILITY


def find_declared_open_cases(corpus: Corpus, ends_with: Sequence[int]) -> Array:
    """Return a mask of the cases whose END is not scored: none without `ends_with`, as in the literature."""
    return detect_open_cases(corpus, ends_with) if ends_with else np.zeros(len(corpus), bool)


def select_unbiased_cases(corpus: Corpus, is_known: Array) -> Array:
    """Of the cases that began shortly before the export, only the quick ones are known, so drop those too.

    They are kept if they are most of the known cases.
    """
    export_time = get_export_time(corpus)
    if is_known.all() or not is_known.any() or np.isnan(export_time):
        return is_known
    starts = get_start_times(corpus)
    durations = np.nan_to_num(get_end_times(corpus) - starts)
    is_recent = starts > export_time - np.quantile(durations[is_known], _DURATION_QUANTILE)
    is_selected = is_known & ~is_recent
    return is_selected if 2 * is_selected.sum() >= is_known.sum() else is_known


def find_final_symbols(corpus: Corpus) -> Array:
    """Return a mask of the symbols that nearly always end the case in which they occur."""
    last_counts = np.bincount(get_last_symbols(corpus)[corpus.lengths > 0], minlength=corpus.bound)
    return np.asarray(
        last_counts >= _MIN_FINAL_FRACTION * np.bincount(corpus.symbols, minlength=corpus.bound)
    )


def describe_event_log(corpus: Corpus, schema: Schema, labels: Sequence[Any]) -> dict[str, Any]:
    """Return the fields that `info` adds for an event log."""
    metadata: dict[str, Any] = {}
    if schema.has_dates and has_times(corpus):
        times = corpus.times
        metadata = {
            "first_time": schema.format_time(np.nanmin(times)),
            "last_time": schema.format_time(np.nanmax(times)),
        }
    if not np.isnan(export_time := get_export_time(corpus)):
        metadata["open_cases"] = int(detect_open_cases(corpus, (), export_time).sum())
        most_common = Counter(get_last_symbols(corpus)[corpus.lengths > 0].tolist()).most_common(
            _MAX_REPORTED_LAST_ACTIVITIES
        )
        metadata["last_activities"] = {str(labels[symbol]): count for symbol, count in most_common}
    return metadata | ({"attributes": list(schema.unused)} if schema.unused else {})


def _number_contexts(corpus: Corpus) -> Corpus:
    """Give a new id to each (predecessor, symbol) pair that occurs at least `_MIN_PAIR_COUNT` times.

    The same activity may end a case after one predecessor, and precede a long wait after another.
    """
    predecessors = np.roll(corpus.symbols, 1).astype(np.int64)
    predecessors[corpus.offsets[:-1][corpus.lengths > 0]] = corpus.bound
    _, pairs, counts = np.unique(predecessors << 32 | corpus.symbols, return_inverse=True, return_counts=True)
    contexts = np.where(counts[pairs] >= _MIN_PAIR_COUNT, corpus.bound + pairs, corpus.symbols)
    return corpus.with_symbols(contexts.astype(np.int32), corpus.bound + len(counts))


def _estimate_open_probabilities(corpus: Corpus, export_time: float) -> Array:
    """Fit a mixture cure model by EM: after each symbol, a case either ends or waits as observed elsewhere.

    The longer a case's silence relative to those waits, the more probable it is that the case has ended. A
    short log cannot contain the longest waits, so their mass comes from an exponential with the same mean.
    """
    events, waits = compute_waits(corpus)
    symbols = corpus.symbols[events]
    all_silences = export_time - get_end_times(corpus)
    all_last_ids = get_last_symbols(corpus)
    # Each of these has an entry for each symbol.
    wait_counts = np.bincount(symbols, minlength=corpus.bound)
    wait_sums = np.bincount(symbols, waits, corpus.bound)
    stop_counts = np.bincount(all_last_ids[all_last_ids >= 0], minlength=corpus.bound)
    longest_waits = np.zeros(corpus.bound)
    np.maximum.at(longest_waits, symbols, waits)

    (candidates,) = np.nonzero(all_silences < MAX_SILENCE_FACTOR * longest_waits[all_last_ids])
    last_ids = all_last_ids[candidates]
    silences = all_silences[candidates].clip(0)
    # One key sorts by symbol and then by wait.
    key_span = MAX_SILENCE_FACTOR * waits.max(initial=0) + 1
    keys = np.sort(symbols * key_span + waits)
    longer_counts = np.cumsum(wait_counts)[last_ids] - keys.searchsorted(
        last_ids * key_span + silences, "right"
    )
    observed_survival = longer_counts / np.maximum(wait_counts[last_ids], 1)
    horizons = np.maximum(silences, longest_waits[last_ids])

    probabilities = np.zeros(len(candidates))
    for _ in range(_EM_STEPS):
        exposures = wait_sums + np.bincount(last_ids, probabilities * silences, corpus.bound)
        unobserved_mass = np.exp(-horizons * wait_counts[last_ids] / np.maximum(exposures[last_ids], 1e-12))
        survival = np.maximum(observed_survival, unobserved_mass)
        continuing_counts = wait_counts + np.bincount(last_ids, probabilities, corpus.bound)
        prior = continuing_counts[last_ids] / (wait_counts + stop_counts)[last_ids]
        probabilities = prior * survival / np.maximum(prior * survival + 1 - prior, 1e-12)
    return np.bincount(candidates, probabilities, len(corpus))
