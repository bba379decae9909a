"""Size Polars' thread pool, which is fixed for the process when Polars is first imported."""

import os
import sys
import threading

_THREADS_VARIABLE = "POLARS_MAX_THREADS"
# Polars sets this for its allocator, which reads it during the import.
_ALLOCATOR_VARIABLE = "_RJEM_MALLOC_CONF"
_IMPORT_LOCK = threading.Lock()


def import_polars(thread_count: int | None) -> None:
    """Import Polars with `thread_count` threads, or its default for None, and restore `os.environ`.

    An earlier import, or the user's own POLARS_MAX_THREADS, takes precedence.
    """
    if "polars" in sys.modules:
        return
    with _IMPORT_LOCK:
        previous_values = {name: os.environ.get(name) for name in (_THREADS_VARIABLE, _ALLOCATOR_VARIABLE)}
        if thread_count is not None:
            os.environ.setdefault(_THREADS_VARIABLE, str(thread_count))
        try:
            import polars as pl

            # The pool starts lazily, and must read the variable before it is restored.
            pl.thread_pool_size()
        finally:
            for name, value in previous_values.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
