"""The thread pool that all stages of a job share."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from spicefast.options import validate_option

# The BLAS thread limit is process-wide, and overlapping calls would fail to restore it.
_BLAS_LIMIT_LOCK = threading.RLock()
# The thread count of each Pool whose `with` block is running, on any thread.
_ACTIVE_THREAD_COUNTS: list[int] = []


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or by default the number of cores that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(validate_option("threads", threads))


def get_active_thread_count() -> int | None:
    """Return the thread count of the outermost running Pool, or None outside any."""
    return next(iter(_ACTIVE_THREAD_COUNTS), None)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the loaded BLAS libraries to one thread. BLAS threads spin-wait, so one busy core stalls all."""
    from threadpoolctl import threadpool_limits

    with _BLAS_LIMIT_LOCK, threadpool_limits(1, user_api="blas"):
        yield


class Pool:
    """Maps lazily and in order, so chained maps overlap and hold only a few items at a time."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = resolve_thread_count(threads)
        self.is_paused: Callable[[], bool] = lambda: False
        """Whether the job's input has paused, in which case every stage must flush its pending results."""
        self._executor = ThreadPoolExecutor(self.threads)

    def __enter__(self) -> Self:
        _ACTIVE_THREAD_COUNTS.append(self.threads)
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE_THREAD_COUNTS.remove(self.threads)
        self._executor.shutdown(cancel_futures=True)

    def map[In, Out](self, function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
        if self.threads == 1:
            yield from map(function, items)
            return
        pending: deque[Future[Out]] = deque()
        for item in items:
            pending.append(self._executor.submit(function, item))
            while len(pending) > (0 if self.is_paused() else 2 * self.threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run[In, Out](self, function: Callable[[In], Out], items: list[In]) -> list[Out]:
        """Map eagerly. A single item starts no thread."""
        return [function(items[0])] if len(items) == 1 else list(self.map(function, items))
