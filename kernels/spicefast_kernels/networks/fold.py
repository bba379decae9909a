"""Run a network's first layer as sums of table rows."""

import numpy as np

from spicefast_kernels import Array, kernel
from spicefast_kernels.simd import load, maximum, minimum, store, to_float32

LANES = 64


@kernel
def apply_folded_layer(
    windows: Array, tables: Array, heights: Array, scale: float, max_value: float, out: Array
) -> None:
    """Slide filters over each window, and write each one's maximum, times `scale`, clipped to [0, max_value].

    windows: (rows, window_size), symbol ids.
    tables: flat, with one block of shape (height, inputs, LANES) per group of `LANES` filters. A block is
        small enough to stay in the cache.
    heights: (groups,), the number of symbols that each group's filters span.
    out: (rows, groups * LANES), receives the activations.
    """
    row_count, window_size = windows.shape
    stride = len(tables) // heights.sum()
    base = 0
    for group in range(len(heights)):
        height = heights[group]
        for row in range(row_count):
            pooled = load(tables, base, LANES) * 0
            for start in range(window_size - height + 1):
                total = load(tables, base + windows[row, np.uint64(start)] * LANES, LANES)
                for j in range(1, height):
                    total = total + load(
                        tables, base + j * stride + windows[row, np.uint64(start + j)] * LANES, LANES
                    )
                pooled = maximum(total, pooled)
            store(out, (row * len(heights) + group) * LANES, minimum(to_float32(pooled) * scale, max_value))
        base += height * stride
