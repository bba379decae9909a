"""A per-thread cache of top-k rankings, keyed by window."""

import threading
from collections.abc import Callable

import numpy as np

from spicefast_kernels import Array
from spicefast_kernels.networks.window_cache import intern_windows

_MAX_BYTES = 1 << 24
# Below this many windows, ranking is faster than looking up.
_MIN_WINDOWS = 64


class TopKCache(threading.local):
    """This thread's most recent rankings. The cache is cleared when it is full."""

    _k = _count = 0

    def fill(
        self, windows: Array, ids: Array, probs: Array, rank: Callable[[Array, Array, Array], None]
    ) -> None:
        """Equivalent to `rank(windows, ids, probs)`, but passes only uncached windows to `rank`."""
        if len(windows) < _MIN_WINDOWS:
            rank(windows, ids, probs)
            return
        if self._k != ids.shape[1]:
            self._allocate(windows.shape[1], ids.shape[1])
        capacity = len(self._windows)
        for start in range(0, len(windows), capacity):
            block = windows[start : start + capacity]
            span = slice(start, start + capacity)
            if self._count + len(block) > capacity:
                self._slots[:] = 0
                self._count = 0
            # Mark the cache as full, so that the next call clears it if `rank` is interrupted.
            previous_count = self._count
            self._count = capacity
            entry_indices = np.empty(len(block), np.int64)
            new_entries = slice(
                previous_count,
                intern_windows(block, self._slots, self._windows, previous_count, entry_indices),
            )
            rank(self._windows[new_entries], self._ids[new_entries], self._probs[new_entries])
            self._count = new_entries.stop
            self._ids.take(entry_indices, axis=0, out=ids[span], mode="clip")
            self._probs.take(entry_indices, axis=0, out=probs[span], mode="clip")

    def _allocate(self, window: int, k: int) -> None:
        capacity = 1 << max(_MAX_BYTES // (4 * window + 8 * k + 16), 1).bit_length() - 1
        self._slots = np.zeros(2 * capacity, np.uint64)
        self._windows = np.empty((capacity, window), np.int32)
        self._ids = np.empty((capacity, k), np.int32)
        self._probs = np.empty((capacity, k), np.float32)
        self._k = k
        self._count = 0
