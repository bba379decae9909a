"""The state of a long run's iterative stages, stored next to the output file until that is written."""

import hashlib
import logging
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from spicefast.data.corpus import Corpus
from spicefast.errors import DataError, UsageError
from spicefast.store.files import PathLike, atomic_write, is_stream

_log = logging.getLogger(__name__)
SAVE_INTERVAL_SECONDS = 15.0


class Checkpoint:
    """The checkpoint file of one stage. If `path` is None, nothing is stored."""

    def __init__(self, path: Path | None = None, resume: bool = False) -> None:
        self._path = path
        self._resume = resume
        self._last_save_time = time.monotonic()
        self._is_written = False

    def load(self) -> bytes | None:
        if not (self._resume and self._path and self._path.exists()):
            return None
        data = self._path.read_bytes()
        if zlib.crc32(data[:-4]).to_bytes(4) != data[-4:] or len(data) < 5:
            raise DataError(f"{self._path}: the checkpoint is damaged. Delete it, and resume again.")
        self._is_written = True
        return data[:-4]

    def save(self, state: Callable[[], bytes], is_finished: bool) -> None:
        """Write the state periodically. A finished stage is written too, unless it is quick to recompute."""
        elapsed = time.monotonic() - self._last_save_time
        if self._path and (
            elapsed >= SAVE_INTERVAL_SECONDS
            or (is_finished and (self._is_written or elapsed >= SAVE_INTERVAL_SECONDS / 3))
        ):
            self._path.parent.mkdir(exist_ok=True)
            with atomic_write(self._path) as stream:
                stream.writelines([data := state(), zlib.crc32(data).to_bytes(4)])
            self._last_save_time = time.monotonic()
            self._is_written = True


class Checkpoints:
    def __init__(self, output: PathLike | None, resume: bool, corpus: Corpus, settings: object) -> None:
        """A checkpoint is valid only for the same `corpus` and `settings`."""
        self._directory = None if output is None or is_stream(output) else Path(f"{output}.checkpoints")
        self._resume = resume
        self._corpus = corpus
        self._settings = settings
        if self._directory is None:
            if resume:
                raise UsageError(
                    "Checkpoints lie beside the output, so resuming needs one. Name the same file."
                )
        elif resume and self._list_run_files():
            _log.info("Resuming from %s.", self._directory)
        elif resume and any(self._directory.glob("*.state")):
            raise UsageError(
                f"{self._directory} is from other data or options. Give the same ones, or leave out --resume."
            )
        elif resume and output is not None and Path(output).exists():
            raise UsageError(
                f"{output} is there already, and has no checkpoint to resume from. "
                "Name another output, or leave out --resume to replace it."
            )
        elif resume:
            _log.warning(
                "There is no checkpoint in %s, so training starts from the beginning.", self._directory
            )
        elif self._list_run_files():
            _log.warning(
                "Starting afresh. To go on from %s instead, stop now and give --resume.", self._directory
            )

    @cached_property
    def _run_digest(self) -> str:
        return _compute_digest(
            self._settings, zlib.crc32(self._corpus.symbols.data), zlib.crc32(self._corpus.offsets.data)
        )

    def _list_run_files(self) -> list[Path]:
        return (
            list(self._directory.glob(f"{self._run_digest}-*.state"))
            if self._directory and self._directory.is_dir()
            else []
        )

    def open_stage(self, *key: object) -> Checkpoint:
        path = self._directory and self._directory / f"{self._run_digest}-{_compute_digest(*key)}.state"
        return Checkpoint(path, self._resume)

    def clear(self) -> None:
        if self._directory and self._directory.is_dir():
            for path in self._list_run_files():
                path.unlink()
            with suppress(OSError):
                self._directory.rmdir()


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
