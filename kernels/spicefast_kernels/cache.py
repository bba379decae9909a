"""Numba's cache of machine code, made safe across upgrades and against corrupt files.

Numba compares only the file of the cached function, so it would reuse code that has an outdated callee from
another file compiled in. Kernels check no bounds, so that could corrupt memory.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


@cache
def compute_source_digest() -> bytes:
    """Return a hash of every source file of this package."""
    return hashlib.sha256(b"\0".join(_read_sources(files("spicefast_kernels")))).digest()


def _read_sources(directory: Traversable) -> Iterator[bytes]:
    for path in sorted(directory.iterdir(), key=lambda path: path.name):
        if path.name.endswith(".py"):
            yield path.read_bytes()
        elif path.name != "__pycache__" and path.is_dir():
            yield from _read_sources(path)


class _ChecksummedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Each data file stores its key, and a checksum that also covers the package's source files.

    Numba writes the index before the data, so an index can point to an older file.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        super().save(key, (self._compute_checksum(payload), payload))

    def load(self, key: Any) -> Any:
        # Unpickling a corrupt file can raise any exception.
        with suppress(Exception):
            checksum, payload = super().load(key)
            if checksum == self._compute_checksum(payload):
                saved_key, data = pickle.loads(payload)
                return data if saved_key == key else None
        return None

    def _load_index(self) -> Any:
        with suppress(Exception):
            return super()._load_index()
        return {}

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(compute_source_digest() + payload).digest()


class KernelCache(FunctionCache):  # type: ignore[misc]
    """An entry that is outdated, corrupt or cannot be written only causes a recompilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, compute_source_digest()
        )

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, data)
