"""Numba kernels: arrays in, arrays out, and no bounds checks, so callers validate.

Kernels release the GIL and are threaded by their callers, because Numba's own threading layers
are unsafe with forks or with concurrent calls.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core import event
from numpy.typing import NDArray

from spicefast_kernels.cache import KernelCache

type Array = NDArray[Any]
type Packed = tuple[Any, ...]
"""The fields of a named tuple as a plain one, which is `named[:]`.

Numba takes about a microsecond longer to pass a named tuple. So the kernels that serve a single prefix take
these, and name the fields again in their first lines.
"""


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Logs one notice per process when a kernel is not in the cache and must be compiled."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].__module__.startswith(__name__):
            self.has_logged = True
            logging.getLogger("spicefast.kernels").info(
                "Compiling for this processor. Later runs start faster."
            )

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, and cache the result if a cache directory is writable."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):
        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` inline into its calling kernels, where a call would cost more than its body."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))
