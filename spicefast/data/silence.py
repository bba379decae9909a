"""A log's export time, and each case's silence: the time elapsed since its last event."""

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY, is_unix_time
from spicefast.data.corpus import Corpus
from spicefast_kernels import Array

MAX_SILENCE_FACTOR = 2
"""A case has ended once its silence is this multiple of the longest wait after its last symbol."""

# The last few times are outliers if the gap before them is this many times any recent gap.
_OUTLIER_GAP_FACTOR = 3
_MAX_OUTLIER_FRACTION = 0.001
_MIN_OUTLIER_LIMIT = 3
# With fewer distinct times than this, only a gap of years between dates is known to be unusual.
_MIN_DISTINCT_TIMES = 20
_MAX_GAP_IN_SMALL_LOG = 365 * SECONDS_PER_DAY


def find_export_time(times: Array) -> float:
    """Return the last of `times` that is not an outlier, such as a mistyped date, or NaN if there is none."""
    distinct = np.unique(times[~np.isnan(times)])
    if not len(distinct):
        return np.nan
    gaps = np.diff(distinct)
    outlier_limit = min(
        max(int(_MAX_OUTLIER_FRACTION * len(distinct)), _MIN_OUTLIER_LIMIT), len(distinct) // 2
    )
    first_candidate = len(gaps) - outlier_limit
    if len(distinct) >= _MIN_DISTINCT_TIMES:
        longest_usual_gap = gaps[len(gaps) // 2 : first_candidate].max()
    else:
        longest_usual_gap = _MAX_GAP_IN_SMALL_LOG if is_unix_time(float(distinct[0])) else np.inf
    (outlier_gaps,) = np.nonzero(gaps[first_candidate:] > _OUTLIER_GAP_FACTOR * longest_usual_gap)
    return float(distinct[first_candidate + outlier_gaps[0]] if len(outlier_gaps) else distinct[-1])


def compute_waits(corpus: Corpus) -> tuple[Array, Array]:
    """Return the indices of the events whose next event has a known time, and the seconds until it."""
    waits = np.diff(corpus.times, append=np.nan)
    waits[corpus.offsets[1:][corpus.lengths > 0] - 1] = np.nan
    (events,) = np.nonzero(~np.isnan(waits))
    return events, waits[events].clip(0)


def compute_silences(corpus: Corpus, as_of: float) -> Array:
    """Return the seconds from each case's last event to `as_of`. That is 0 where either time is unknown."""
    last_times = np.append(np.nan, corpus.times)[corpus.offsets[1:]]
    return np.asarray(np.fmax(as_of - last_times, 0) * (corpus.lengths > 0))
