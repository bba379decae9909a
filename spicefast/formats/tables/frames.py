"""pandas, Polars and Arrow tables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import polars as pl

from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.source import quote_excerpt
from spicefast.formats.tables.nesting import choose_event_list
from spicefast.formats.tables.table_source import SAMPLE_ROWS, Chunk, TableSource
from spicefast.formats.tables.values import mask_distant_dates

_SOURCE_NAME = "The data frame"
_FORMAT_OPTIONS = {"format": "frame"}
_IGNORE_TIME_ZONE_VARIABLE = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
_MAX_DECIMAL_PRECISION = 38


@contextmanager
def allow_any_zone() -> Iterator[None]:
    """Make Polars accept a time zone such as +05:30. Times are stored in UTC regardless of the zone."""
    was_set = _IGNORE_TIME_ZONE_VARIABLE in os.environ
    os.environ.setdefault(_IGNORE_TIME_ZONE_VARIABLE, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_IGNORE_TIME_ZONE_VARIABLE, None)


def open_frame(frame: Any, context: ReadContext) -> TableSource:
    if not hasattr(type(frame), "iloc"):
        with allow_any_zone():
            table = frame.collect() if isinstance(frame, pl.LazyFrame) else pl.DataFrame(frame)
            return open_lazy_frame(table.lazy(), _SOURCE_NAME, _FORMAT_OPTIONS, 0, context)
    if any(frame.index.names) or frame.index.dtype.kind == "M":
        frame = frame.reset_index(allow_duplicates=True).loc[:, lambda x: ~x.columns.duplicated(keep="last")]

    # Polars' own conversion needs PyArrow, and would convert the columns that are not used.
    def read_chunks(indices: list[int]) -> Iterator[Chunk]:
        yield Chunk([_convert_column(frame.iloc[:, i]) for i in indices], range(len(frame)))

    head = frame.head(SAMPLE_ROWS)
    sample = list(zip(*(_list_values(head.iloc[:, i]) for i in range(head.shape[1])), strict=True))
    return TableSource(_SOURCE_NAME, _FORMAT_OPTIONS, list(map(str, frame.columns)), sample, read_chunks)


def _list_values(column: Any) -> list[Any]:
    values = column.astype(object).where(column.notna(), None).tolist()
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


def _convert_column(column: Any) -> pl.Series:
    if hasattr(column.dtype, "pyarrow_dtype"):
        with allow_any_zone():
            values = pl.Series(column.array.__arrow_array__())
            return values.to_frame("").select(next(_list_leaves("", pl.first(), values.dtype))[1]).to_series()
    if column.dtype.kind in "Mm":
        # datetime64[ns] cannot represent the year 9999, and Polars has no time unit of seconds.
        dtype_name = "datetime64" if column.dtype.kind == "M" else "timedelta64"
        times = pl.Series(column.to_numpy(f"{dtype_name}[{'ns' if column.dt.unit == 'ns' else 'us'}]"))
        return times.dt.replace_time_zone("UTC") if getattr(column.dtype, "tz", None) else times
    if column.dtype.kind in "iuf" and not column.hasnans:
        return pl.Series(column.to_numpy())
    cells = _list_values(column)
    cell_types = set(map(type, cells)) - {type(None)}
    has_time_zone = cell_types == {datetime} and any(cell and cell.tzinfo for cell in cells)
    if (
        len(cell_types) > 1
        or has_time_zone
        or not cell_types <= {str, int, float, bool, list, datetime, timedelta}
    ):
        cells = [None if cell is None else str(cell) for cell in cells]
    return pl.Series(cells, strict=False)


def open_lazy_frame(
    frame: pl.LazyFrame,
    source_name: str,
    format_options: dict[str, str],
    first_row: int,
    context: ReadContext,
) -> TableSource:
    """The fields of a struct, or of a list of events, are columns too, under names such as `device.id`."""
    schema = frame.collect_schema()
    event_lists = {
        key: [leaf for leaf, _ in _list_leaves(key, pl.first(), dtype.inner)]
        for key, dtype in schema.items()
        if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct)
    }
    if event_list_key := choose_event_list(
        [key for key in schema if key not in event_lists], event_lists, context, source_name
    ):
        events = pl.nth(schema.names().index(event_list_key))
        frame = frame.filter(events.list.len() > 0).explode(event_list_key)
        schema = frame.collect_schema()
    leaves = dict(
        x for i, (key, dtype) in enumerate(schema.items()) for x in _list_leaves(key, pl.nth(i), dtype)
    )
    names = list(leaves)

    def read_chunks(indices: list[int]) -> Iterator[Chunk]:
        for index in indices:
            if leaves[names[index]] is None:
                raise DataError(
                    f"{source_name}: {quote_excerpt(names[index])} has decimals of over 38 digits. "
                    "Save them as floats."
                )
        table = frame.select(_select_leaves([leaves[names[index]] for index in indices])).collect()
        yield Chunk(table.get_columns(), range(first_row, first_row + len(table)))

    head = frame.head(SAMPLE_ROWS).select(_select_leaves(list(leaves.values()))).collect()
    sample = list(zip(*(mask_distant_dates(column).to_list() for column in head), strict=True))
    return TableSource(source_name, format_options, names, sample, read_chunks)


def _select_leaves(leaves: list[pl.Expr | None]) -> list[pl.Expr]:
    return [(pl.lit(None) if leaf is None else leaf).alias(str(i)) for i, leaf in enumerate(leaves)]


def _list_leaves(name: str, column: pl.Expr, dtype: Any) -> Iterator[tuple[str, pl.Expr | None]]:
    """The expression is None for a column that Polars cannot read."""
    if isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield from _list_leaves(f"{name}.{field.name}", column.struct.field(field.name), field.dtype)
    elif isinstance(dtype, pl.Datetime):
        # A zone's name may be one that neither Polars nor Python knows.
        yield name, column.to_physical().cast(pl.Datetime(dtype.time_unit, dtype.time_zone and "UTC"))
    elif isinstance(dtype, pl.Decimal) and dtype.precision > _MAX_DECIMAL_PRECISION:
        yield name, None
    elif isinstance(dtype, pl.Object):
        yield name, column.map_elements(str, return_dtype=pl.String)
    else:
        yield name, column.arr.to_list() if isinstance(dtype, pl.Array) else column
