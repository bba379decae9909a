"""Deduplicate windows with a hash table."""

import numpy as np

from spicefast_kernels import Array, kernel


@kernel
def intern_windows(windows: Array, slots: Array, known_windows: Array, known_count: int, out: Array) -> int:
    """Look up each window among the first `known_count` known windows, and append the missing ones.

    Return the new number of known windows.

    windows: (n, window_size), symbol ids.
    slots: 1-D uint64, the hash table, initially zero. Its length is a power of two above `capacity`.
    known_windows: (capacity, window_size), where `capacity` is at least `known_count + n`.
    out: (n,), receives each window's row in `known_windows`.
    """
    window_size = windows.shape[1]
    mask = np.uint64(len(slots) - 1)
    half_bits = np.uint64(32)
    factors = np.cumprod(np.full(window_size, 0x9E3779B97F4A7C15, np.uint64))
    for r in range(len(windows)):
        key = np.uint64(1)
        for j in range(window_size):
            key += np.uint64(windows[r, j]) * factors[j]
        out[r] = key >> np.uint64(33)
    # The hashes are computed in a separate pass, so that the table's cache misses overlap.
    for r in range(len(windows)):
        tag = np.uint64(out[r])
        slot = tag & mask
        while slots[slot]:
            if slots[slot] >> half_bits == tag:
                row = np.uint32(slots[slot]) - np.uint32(1)
                difference = 0
                for j in range(window_size):
                    difference |= known_windows[row, j] ^ windows[r, j]
                if not difference:
                    break
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot]:
            for j in range(window_size):
                known_windows[known_count, j] = windows[r, j]
            known_count += 1
            slots[slot] = tag << half_bits | np.uint64(known_count)
        out[r] = np.uint32(slots[slot]) - np.uint32(1)
    return known_count
