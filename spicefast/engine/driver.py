"""NVIDIA driver calls that onnxruntime does not expose: the GPU count, total memory and pinned memory."""

import ctypes
import functools
import sys
from contextlib import suppress

import numpy as np

from spicefast_kernels import Array

_PORTABLE = 1
# In bytes. Assumed if the driver cannot be queried.
_DEFAULT_MEMORY = 1 << 31


@functools.cache
def load_driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def get_device_count() -> int:
    count = ctypes.c_int(1)
    driver = load_driver_library()
    if driver is None or driver.cuInit(0):
        return 0
    # If cuInit succeeds, there is at least one GPU.
    with suppress(AttributeError):
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def get_total_memory() -> int:
    """Return total GPU bytes. Using free memory would vary the batch size, and so results, between runs."""
    size = ctypes.c_size_t()
    driver = load_driver_library()
    if driver is None or driver.cuInit(0) or driver.cuDeviceTotalMem_v2(ctypes.byref(size), 0):
        return _DEFAULT_MEMORY
    return size.value


def allocate_pinned(byte_count: int) -> Array:
    """Return a pinned host buffer. If pinning fails, the buffer still works, but copies are slower.

    The caller must keep it until the process exits: only a thread that has used the device could unpin it.
    """
    array = np.zeros(byte_count, np.uint8)
    if (driver := load_driver_library()) is not None:
        driver.cuMemHostRegister_v2(
            ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(byte_count), _PORTABLE
        )
    return array
