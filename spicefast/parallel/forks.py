"""Polars hangs in a forked process if its threads had started in the parent."""

import functools
import os
import sys
import threading

from spicefast.errors import UnavailableError
from spicefast.parallel.polars_threads import import_polars
from spicefast.parallel.threads import get_active_thread_count, resolve_thread_count

_TIMEOUT_SECONDS = 1.0
_is_polars_inherited = False


def _reset_after_fork() -> None:
    global _is_polars_inherited
    _is_polars_inherited = "polars" in sys.modules
    _is_polars_responsive.cache_clear()


@functools.cache
def _is_polars_responsive() -> bool:
    import polars as pl

    probe_thread = threading.Thread(target=lambda: pl.read_csv(b"a\n2\n1\n").sort("a"), daemon=True)
    probe_thread.start()
    probe_thread.join(_TIMEOUT_SECONDS)
    return not probe_thread.is_alive()


def require_polars() -> None:
    """Call this before using Polars. Inside a `Pool`, it imports Polars with the pool's thread count."""
    if _is_polars_inherited and not _is_polars_responsive():
        raise UnavailableError(
            "Tables cannot be read or written in a process that was forked after Polars was used. "
            'Start processes with multiprocessing.get_context("spawn"), or use threads.'
        )
    if "polars" not in sys.modules and (count := get_active_thread_count()) is not None:
        # Polars' own default also follows a container's CPU quota.
        import_polars(None if count == resolve_thread_count(None) else count)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
