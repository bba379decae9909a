"""The destination of a table of results. The file suffix determines the format."""

import gzip
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from spicefast.errors import UsageError
from spicefast.formats.registry import get_file_suffix, infer_format_from_path
from spicefast.formats.results import npy
from spicefast.parallel.forks import require_polars
from spicefast.parallel.threads import Pool
from spicefast.store.files import PathLike, atomic_write, check_suffix, is_stream

_GZIP_MEMBER_BYTES = 1 << 20
_TABLE_FORMATS = ("csv", "tsv", "jsonl", "parquet")
END_LABEL = "(case ends)"


class Output:
    def __init__(self, path: PathLike, default: str | None = None, by_suffix: bool = True) -> None:
        self.path = path
        suffix = get_file_suffix(path) if by_suffix else ""
        if by_suffix:
            supported_suffixes = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".npy", ".txt"
            check_suffix(
                Path(path).name.lower().removesuffix(".gz"), "a table of results", *supported_suffixes
            )
        self.kind = (
            "npy"
            if suffix == ".npy"
            else name
            if (name := infer_format_from_path(f"_{suffix}")) in _TABLE_FORMATS
            else default
        )
        if self.kind == "parquet":
            require_polars()
        self.is_terminal = is_stream(path)
        self._is_gzipped = Path(path).name.lower().endswith(".gz")
        if self._is_gzipped and self.kind in ("npy", "parquet"):
            raise UsageError(f"{path}: .{self.kind} output is not gzipped. Leave out the .gz.")

    @property
    def separator(self) -> str:
        return "\t" if self.kind == "tsv" else ","

    def require_table(self) -> None:
        if self.kind == "npy":
            raise UsageError(f"{self.path}: these results are a table. Write .csv, .jsonl or .parquet.")

    def write(self, parts: Iterable[Any], pool: Pool) -> None:
        """Write arrays to .npy, Polars frames to Parquet, and otherwise bytes."""
        if self._is_gzipped:
            # Gzip members can be concatenated, so they are compressed in parallel.
            parts = pool.map(lambda text: gzip.compress(text, 4, mtime=0), _split_gzip_members(parts))
        with atomic_write(self.path) as stream:
            if self.kind == "npy":
                npy.write_array_batches(stream, parts)
            elif self.kind == "parquet":
                require_polars()
                from spicefast.formats.results import parquet

                parquet.write_frames(stream, parts)
            else:
                for part in parts:
                    stream.write(part)
                    if pool.is_paused():
                        stream.flush()


def _split_gzip_members(parts: Iterable[Any]) -> Iterator[bytearray]:
    """Split at fixed offsets, so that the output does not depend on the sizes of `parts`."""
    buffer = bytearray()
    for part in parts:
        buffer += part
        while len(buffer) > _GZIP_MEMBER_BYTES:
            yield buffer[:_GZIP_MEMBER_BYTES]
            del buffer[:_GZIP_MEMBER_BYTES]
    yield buffer


def format_labels_with_end(labels: Iterable[Any]) -> list[str]:
    """Return `labels` as text, followed by a label for END that differs from all of them."""
    texts = [str(label).encode(errors="backslashreplace").decode() for label in labels]
    end_label = END_LABEL
    while end_label in texts:
        end_label = f"({end_label})"
    return [*texts, end_label]
