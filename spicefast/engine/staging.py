"""Pinned host memory, which a GPU copies to and from while it computes other batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from queue import LifoQueue

import numpy as np
from numpy.typing import DTypeLike

from spicefast.engine import driver
from spicefast_kernels import Array

CONCURRENT_RUNS = 4
_BUFFER_BYTES = 1 << 24
_ALIGNMENT = 256


class StagingBuffer:
    """A bump allocator over `memory`. An array that does not fit is allocated on the heap."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        self._used_bytes = 0

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        start = self._used_bytes
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if start + size > len(self._memory):
            return np.empty(shape, dtype)
        self._used_bytes += size + -size % _ALIGNMENT
        return self._memory[start : start + size].view(dtype).reshape(shape)

    def copy_padded(self, values: Array, length: int, dtype: DTypeLike) -> Array:
        """Return `values` as `dtype`, followed by zeros up to `length` rows."""
        staged = self.allocate((length, *values.shape[1:]), dtype)
        staged[: len(values)] = values
        staged[len(values) :] = 0
        return staged


@cache
def _allocate_buffers() -> LifoQueue[Array]:
    """Return the pinned buffers, which all engines in a process share."""
    buffers = LifoQueue[Array]()
    for _ in range(CONCURRENT_RUNS):
        buffers.put(driver.allocate_pinned(_BUFFER_BYTES))
    return buffers


class StagingPool:
    """On a GPU, it also limits the concurrent runs, each of which has its own stream and device memory."""

    def __init__(self, device: str) -> None:
        """The driver pins only on a thread that has used the device, so open a session first."""
        self._free_buffers = _allocate_buffers() if device == "cuda" else None

    @contextmanager
    def acquire(self) -> Iterator[StagingBuffer]:
        if self._free_buffers is None:
            yield StagingBuffer(np.empty(0, np.uint8))
            return
        memory = self._free_buffers.get()
        try:
            yield StagingBuffer(memory)
        finally:
            self._free_buffers.put(memory)
