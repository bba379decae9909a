"""Select entries of each row: the largest ones, or a target's."""

import numpy as np

from spicefast_kernels import Array, kernel
from spicefast_kernels.simd import load_masked, pop_max

_LANES = 64


@kernel
def fill_top_k(rows: Array, ids: Array, values: Array) -> None:
    """Write the k largest entries of each row in descending order. Among ties, the lower id is first.

    rows: (n, columns) float32 with no sign bit set, not even -0.0, so that the bits sort as integers.
    ids, values: (n, k), where k is at most `columns`. They receive the column indices and the entries.
    """
    bits = rows.view(np.int32)
    top_bits = values.view(np.int32)
    width = rows.shape[1]
    k = ids.shape[1]
    for r in range(len(rows)):
        filled_count = 0
        for start in range(0, width, _LANES):
            size = min(width - start, _LANES)
            vector = load_masked(bits, r * width + start, size, _LANES)
            for _ in range(min(size, k)):
                lane, value, vector = pop_max(vector)
                if filled_count == k and value <= top_bits[r, k - 1]:
                    break
                rank = min(filled_count, k - 1)
                while start and rank and value > top_bits[r, rank - 1]:
                    top_bits[r, rank], ids[r, rank] = top_bits[r, rank - 1], ids[r, rank - 1]
                    rank -= 1
                # Only a NaN with its sign bit set could rank below a lane outside the row.
                top_bits[r, rank], ids[r, rank] = value, start + min(lane, size - 1)
                filled_count += filled_count < k


@kernel
def fill_target_probs(rows: Array, targets: Array, min_prob: float, out: Array) -> None:
    """Write each row's entry for its target, but at least `min_prob`, or 0 if the row has no such column.

    rows: (n, columns) float32.
    targets, out: (n,).
    """
    for r in range(len(rows)):
        out[r] = max(rows[r, targets[r]], min_prob) if 0 <= targets[r] < rows.shape[1] else 0


def select_top_k(rows: Array, k: int) -> tuple[Array, Array]:
    """Return the ids and the values that `fill_top_k` writes, with at most `k` columns."""
    shape = len(rows), min(k, rows.shape[1])
    ids = np.empty(shape, np.int32)
    values = np.empty(shape, np.float32)
    fill_top_k(rows, ids, values)
    return ids, values
