"""Tables in Parquet."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.source import Source
from spicefast.formats.tables.table_source import Chunk, TableSource
from spicefast.parallel.forks import require_polars


def can_read(source: Source, context: ReadContext) -> bool:
    return source.start.startswith(b"PAR1") and b"\0" in source.start


def read(source: Source, context: ReadContext) -> Iterator[TableSource]:
    require_polars()
    import polars as pl

    from spicefast.formats.tables import frames

    with _translate_read_errors(source.name):
        table = frames.open_lazy_frame(
            pl.scan_parquet(source.read_bytes()), source.name, {"format": "parquet"}, 1, context
        )

    def read_chunks(indices: list[int]) -> Iterator[Chunk]:
        with _translate_read_errors(source.name):
            loaded_chunks = list(table.read_chunks(indices))
        return iter(loaded_chunks)

    yield replace(table, read_chunks=read_chunks)


@contextmanager
def _translate_read_errors(source_name: str) -> Iterator[None]:
    import polars as pl

    from spicefast.formats.tables.frames import allow_any_zone

    try:
        with allow_any_zone():
            yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise DataError(f"{source_name}: the Parquet file is damaged or cut short. Copy it again.") from None


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    require_polars()
    from spicefast.formats.tables.event_table import to_table

    to_table(data).write_parquet(stream := io.BytesIO())
    yield stream.getvalue()
