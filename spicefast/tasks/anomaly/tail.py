"""The empirical survival function of a statistic among normal sequences."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from spicefast.validation import check_magnitude, check_setting, check_shape, check_sorted
from spicefast_kernels import Array

_KNOT_COUNT = 128


class EmpiricalSurvivalFunction(NamedTuple):
    """A non-decreasing map from a value to its rarity: -ln of the fraction of normal values >= it."""

    values: Array
    neg_log_p_values: Array

    @classmethod
    def fit(cls, normal_values: Array) -> Self:
        sorted_values = np.sort(normal_values)
        size = len(sorted_values)
        ranks = np.geomspace(1, size, _KNOT_COUNT).round().astype(np.int64)
        values = np.unique(sorted_values[size - ranks])
        rarities = np.log(size / (size - np.searchsorted(sorted_values, values)))
        # The last knot, with a rarity of ln(size + 1), is the maximum plus the mean excess of the tail.
        top_values = sorted_values[-max(size // 50, 5) - 1 :]
        mean_excess = max(float(top_values.mean() - top_values[0]), 1)
        return cls(np.append(values, values[-1] + mean_excess), np.append(rarities, math.log(size + 1)))

    @classmethod
    def deserialize(cls, stored: Any) -> Self:
        table = np.array(stored, float)
        check_shape("surprise.tail", table, (2, None))
        check_setting("surprise.tail", table.shape[1], table.shape[1] > 1, "have at least 2 columns")
        check_magnitude("surprise.tail", table, 1e12)
        check_sorted("surprise.tail[0]", table[0], strict=True)
        return cls(*table)

    def serialize(self) -> list[list[float]]:
        return [self.values.tolist(), self.neg_log_p_values.tolist()]

    def compute_rarities(self, values: Array) -> Array:
        # There is no data past the last knot, so extrapolate with a heavy (power-law) tail.
        excess = np.maximum(values - self.values[-1], 0) / (self.values[-1] - self.values[-2])
        return np.asarray(np.interp(values, self.values, self.neg_log_p_values) + np.log1p(excess))
