"""Sequences as a table with an event in each row, for `convert`."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import polars as pl

from spicefast.data.columns import to_datetime64
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats import cells
from spicefast.formats.tables.values import format_iso_datetimes
from spicefast_kernels import Array

type _Escaper = Callable[[list[str]], list[str]]


def to_text(data: Dataset, separator: str, is_terminal: bool) -> bytes:
    def escape(texts: list[str]) -> list[str]:
        return cells.encode_csv_cells(texts, is_terminal)

    table = pl.DataFrame(list(map(format_iso_datetimes, to_table(data, escape))))
    header = separator.join(escape(table.columns)) + "\n"
    return (header + table.write_csv(separator=separator, quote_style="never", include_header=False)).encode()


def to_table(data: Dataset, escape: _Escaper = list) -> pl.DataFrame:
    data = data.as_text()
    cases = np.repeat(np.arange(len(data)), data.corpus.lengths)
    ids, labels = (
        pl.Series(list(map(str, x or ())), dtype=pl.String) for x in (data.get_names(), data.labels)
    )
    texts = pl.concat([ids, labels])
    if ids.n_unique() < len(ids) or (texts == "").any() or (texts != texts.str.strip_chars()).any():
        raise DataError(
            "An event table holds no repeated id, and no id or symbol that is blank or has spaces round it. "
            "Write .jsonl instead."
        )
    ids, labels = (pl.Series(escape(x.to_list()), dtype=pl.String) for x in (ids, labels))
    table = pl.DataFrame({"case": ids.gather(cases), "activity": labels.gather(data.corpus.symbols)})
    table = table.hstack(list(build_time_and_attribute_columns(data, "timestamp", table.columns, escape)))
    if data.schema.clock and table["timestamp"].has_nulls():
        # An event table cannot have missing times, so fill them from adjacent events of the same case.
        time = pl.col("timestamp")
        table = table.with_columns(time.forward_fill().backward_fill().over("case").fill_null(time.min()))
    return table


def build_time_and_attribute_columns(
    data: Dataset, time_name: str, reserved_names: list[str], escape: _Escaper = list
) -> Iterator[pl.Series]:
    """Yield the times as `time_name`, then the attributes, renamed where they clash with `reserved_names`."""
    schema = data.schema
    names = [*reserved_names, time_name]
    times, *attributes = data.corpus.resize_columns(1 + len(schema.attributes)).T
    if schema.has_dates:
        yield pl.Series(time_name, to_datetime64(times, "us")).dt.replace_time_zone(
            "UTC" if schema.clock == "utc" else None
        )
    elif schema.clock:
        yield _format_column(times, {}, escape).alias(time_name)
    for (name, texts), values in zip(schema.attributes.items(), attributes, strict=True):
        while name in names:
            name += "_"
        names.append(name)
        yield _format_column(values, texts, escape).alias(name)


def _format_column(values: Array, texts: Mapping[float, str], escape: _Escaper) -> pl.Series:
    column = pl.Series(values, nan_to_null=True)
    if texts:
        distinct = column.drop_nulls().unique()
        escaped_texts = escape([texts.get(x) or repr(x).removesuffix(".0") for x in distinct])
        return column.replace_strict(distinct, escaped_texts, return_dtype=pl.String)
    return column.cast(pl.Int64) if ((column == column.round()) & (column.abs() < 2**53)).all() else column
