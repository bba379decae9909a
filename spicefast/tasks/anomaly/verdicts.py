"""The result type of every detector, and the false positive rates for which detectors store thresholds."""

import logging
import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from spicefast.formatting import format_count
from spicefast.validation import check_finite, check_integer, check_shape
from spicefast_kernels import Array

_log = logging.getLogger(__name__)

FALSE_POSITIVE_RATES = np.array(
    [digit / 10**exponent for exponent in range(4, 0, -1) for digit in range(1, 10)]
)
"""Any other rate is rounded down to one of these."""
CONFIDENCE = 0.9
"""The probability that a threshold's false positive rate on new data is at most its nominal rate."""
LEGACY_DEFAULT_RATE = 0.01
"""The default of the detectors in model formats 1 and 2."""


class Reason(IntEnum):
    UNLIKELY_STEP = 0
    NEW_RUNS_OF_SYMBOLS = 1
    UNLIKELY_OVERALL = 2
    UNUSUAL_COUNTS = 3
    UNSEEN_SYMBOL = 4


class AnomalyScores(NamedTuple):
    """Arrays with a row for each sequence."""

    score: Array
    anomalous: Array
    new_counts: Array
    reason: Array


def deserialize_thresholds(stored: Mapping[str, Any]) -> tuple[int, Array]:
    """Return the number of held-out sequences, and the threshold for each of `FALSE_POSITIVE_RATES`."""
    sequence_count = stored["sequences"]
    thresholds = np.array(stored["thresholds"], float)
    check_integer("surprise.sequences", sequence_count, 0, 2**63 - 1)
    check_shape("surprise.thresholds", thresholds, FALSE_POSITIVE_RATES.shape)
    check_finite("surprise.thresholds", thresholds)
    return sequence_count, thresholds


def get_rate_index(rate: float) -> int:
    return int(np.searchsorted(FALSE_POSITIVE_RATES, rate * 1.000001)) - 1


def compute_min_rate(sequence_count: int) -> float:
    """Return the lowest false positive rate that `sequence_count` held-out sequences can guarantee."""
    return 1 - math.pow(1 - CONFIDENCE, 1 / sequence_count) if sequence_count else 1


def warn_if_too_few(sequence_count: int, rate: float, excluded_fraction: float = 0) -> None:
    """`excluded_fraction` is the fraction of normal sequences that are flagged at any threshold."""
    min_rate = compute_min_rate(sequence_count) + excluded_fraction
    if min_rate > rate:
        _log.warning(
            "The threshold rests on %s, so it can promise only %.3g%% false alarms. "
            "%g%% needs %s. Train on more.",
            format_count(sequence_count, "held-out sequence"),
            math.ceil(1e4 * min_rate) / 100,
            100 * rate,
            f"{math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate)):,}",
        )


def warn_of_common_unseen_symbols() -> None:
    _log.warning("Normal sequences often had unseen symbols, so one alone need not raise the flag.")
