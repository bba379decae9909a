"""An order-preserving parallel map over a scheduler's workers. Only this module imports Dask."""

import ctypes
import logging
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from spicefast.engine import driver
from spicefast.errors import UnavailableError
from spicefast.parallel.threads import resolve_thread_count
from spicefast.version import __version__

try:
    import dask
    import distributed
except ImportError:
    raise UnavailableError(
        "A scheduler needs the `cluster` extra. Run `pip install '.[cluster]'` in spicefast's folder."
    ) from None

_log = logging.getLogger(__name__)
_CONNECT_SECONDS = 4
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NO_HTTP_ROUTES: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Cluster:
    def __init__(self, client: Any, stack: ExitStack) -> None:
        self._client = client
        self._stack = stack

    @property
    def threads(self) -> int:
        """The total thread count of the current workers. More may join."""
        return max(sum(self._client.nthreads().values()), 1)

    def share(self, name: str, value: Any) -> None:
        """Broadcast `value` to all current and future workers, until the `connect_cluster` context exits."""
        self._client.register_plugin(_SharedValuePlugin(value), name=name)
        self._stack.callback(self._unregister_plugin, name)

    def _unregister_plugin(self, name: str) -> None:
        with suppress(Exception):
            self._client.unregister_worker_plugin(name)

    def map[Out](self, function: Callable[..., Out], items: Iterable[tuple[Any, ...]]) -> Iterator[Out]:
        """Yield the results in order, with a bounded number in flight. A lost worker's items are retried."""
        pending: deque[Any] = deque()
        max_pending = 0
        for item in items:
            pending.append(self._submit(function, item))
            if len(pending) > max_pending:
                # Workers may have joined or left.
                max_pending = 3 * self.threads
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def as_completed[Out](
        self, function: Callable[..., Out], items: list[tuple[Any, ...]]
    ) -> Iterator[tuple[int, Out]]:
        """Yield each item's index and result, in order of completion."""
        indices = {self._submit(function, item): index for index, item in enumerate(items)}
        completed = distributed.as_completed(indices, loop=self._client.loop)
        return ((indices[future], future.result()) for future in completed)

    def _submit(self, function: Callable[..., Any], item: tuple[Any, ...]) -> Any:
        return self._client.submit(_OpaqueCall(__version__, function, item), pure=False)


class _OpaqueCall:
    """Hides the arguments from Dask, which would search lists and tuples for tasks."""

    __name__ = "spicefast"

    def __init__(self, version: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._version = version
        self._function = function
        self._arguments = arguments

    def __call__(self) -> Any:
        if self._version != __version__:
            raise UnavailableError(
                f"A worker has spicefast {__version__}, not {self._version}. Install one on all."
            )
        return self._function(*self._arguments)


class _SharedValuePlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    def __init__(self, value: Any) -> None:
        self.value = value

    def setup(self, worker: Any) -> None:
        # Dask makes glibc return freed memory to the OS immediately, so each batch would page-fault again.
        if platform.libc_ver()[0] == "glibc":
            for option in _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD:
                ctypes.CDLL(None).mallopt(option, 1 << 25)


def get_shared_value(name: str) -> Any:
    """On a worker, return the value that `Cluster.share` broadcast as `name`."""
    return distributed.get_worker().plugins[name].value


def _start_local_cluster(stack: ExitStack, threads: int, gpu_count: int) -> Any:
    """Start one worker per thread, or one per GPU, because each process reserves its own GPU memory."""
    worker_count = min(gpu_count, threads) or threads
    stack.enter_context(dask.config.set(_NO_HTTP_ROUTES))
    cluster = stack.enter_context(
        distributed.LocalCluster(
            n_workers=0,
            threads_per_worker=threads // worker_count,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
    )
    device_ids = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count)))).split(",")
    for index in range(worker_count):
        gpu_options = {"env": {"CUDA_VISIBLE_DEVICES": device_ids[index]}} if gpu_count else {}
        cluster.worker_spec[index] = {
            **cluster.new_spec,
            "options": {**cluster.new_spec["options"], **gpu_options},
        }
    cluster.scale(worker_count)
    cluster.wait_for_workers(worker_count)
    return cluster


@contextmanager
def connect_cluster(address: str, threads: int | None, use_gpus: bool = False) -> Iterator[Cluster]:
    """The address `local` starts a cluster with `threads` threads in total, bound only to 127.0.0.1."""
    with ExitStack() as stack:
        target: Any = address
        if address == "local":
            target = _start_local_cluster(
                stack, resolve_thread_count(threads), driver.get_device_count() if use_gpus else 0
            )
        try:
            client = distributed.Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UnavailableError(
                f"No scheduler answers at {address}. Start one with `dask scheduler` and give its address, "
                "such as tcp://host:8786, or give `local`."
            ) from error
        stack.enter_context(client)
        if not client.nthreads():
            _log.warning("The scheduler has no workers yet. Waiting for `dask worker %s`.", address)
        try:
            yield Cluster(client, stack)
        except distributed.KilledWorker as error:
            raise UnavailableError("Several workers died on the same part. Give them more memory.") from error
        except (
            CancelledError,
            distributed.comm.CommClosedError,
            distributed.client.ClosedClientError,
        ) as error:
            raise UnavailableError(
                f"The scheduler at {address} was lost. Start it, and run again."
            ) from error
