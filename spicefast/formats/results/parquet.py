"""Results in Parquet."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import polars as pl


def write_frames(stream: BinaryIO, parts: Iterable[pl.DataFrame]) -> None:
    """Polars writes a file in one call, so `parts` are spilled to disk to bound memory use."""
    with tempfile.TemporaryDirectory(prefix="spicefast-") as temporary_directory:
        paths: list[Path] = []
        for part in parts:
            paths.append(Path(temporary_directory, f"{len(paths)}.arrow"))
            try:
                paths[-1].write_bytes(part.write_ipc(None).getbuffer())
            except OSError as error:
                error.filename = tempfile.gettempdir()
                raise
        combined = pl.concat([pl.scan_ipc(path, glob=False) for path in paths], how="vertical_relaxed")
        try:
            combined.sink_parquet(stream, row_group_size=1 << 17)
        except pl.exceptions.ComputeError as error:
            # Polars reports a failed write as `ComputeError`.
            raise OSError(None, str(error).rpartition("error: ")[2].partition("\n")[0]) from error
