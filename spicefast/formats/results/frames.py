"""A table of results as a Polars frame."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets
from spicefast.formats.results.table import (
    CategoricalColumn,
    Column,
    DatetimeColumn,
    ObjectColumn,
    SymbolColumn,
    Table,
)


def build_typed_series(values: Sequence[Any]) -> pl.Series:
    """Return an Int64 series if every value is an integer or None, and otherwise a String series."""
    if isinstance(values, range):
        return pl.int_range(values.start, values.stop, values.step, eager=True)
    if all(x is None or (type(x) is int and abs(x) < 2**63) for x in values):
        return pl.Series(values, dtype=pl.Int64)
    return build_string_series(values)


def build_string_series(values: Sequence[Any]) -> pl.Series:
    return pl.Series([None if x is None else str(x) for x in values], dtype=pl.String)


def build_frame(
    table: Table, ids: pl.Series, labels: pl.Series, convert_labels: Callable[[Sequence[Any]], pl.Series]
) -> pl.DataFrame:
    """`labels` has an entry for each output. `convert_labels` builds the series of unseen symbols."""

    def to_series(column: Column) -> pl.Series:
        match column:
            case SymbolColumn(symbol_ids, unseen) if unseen:
                unseen_labels = convert_labels(unseen)
                is_unseen = symbol_ids == len(labels)
                label_parts = (
                    [labels, unseen_labels]
                    if unseen_labels.dtype == labels.dtype
                    else [x.cast(pl.String) for x in (labels, unseen_labels)]
                )
                return pl.concat(label_parts).gather(
                    np.where(is_unseen, len(labels) + is_unseen.cumsum() - 1, symbol_ids)
                )
            case SymbolColumn(symbol_ids):
                return labels.gather(
                    pl.Series(symbol_ids).replace(-1, None) if (symbol_ids < 0).any() else symbol_ids
                )
            case CategoricalColumn(codes, words):
                return build_string_series(words).gather(codes)
            case DatetimeColumn(values, is_utc):
                return pl.Series(values.astype("datetime64[ms]")).dt.replace_time_zone(
                    "UTC" if is_utc else None
                )
            case ObjectColumn():
                return build_string_series(column.to_texts())
            case Corpus():
                # Each row ends with a padding cell, so that an empty row also forms a group.
                rows = np.arange(len(column)).repeat(column.lengths + 1)
                cells = pl.DataFrame(
                    {"row": rows, "cell": labels.gather(build_targets(column, len(labels) - 1))}
                )
                return cells.group_by("row", maintain_order=True).agg(pl.col("cell").head(pl.len() - 1))[
                    "cell"
                ]
        return pl.Series(column, nan_to_null=True)

    return pl.DataFrame({"id": ids, **{name: to_series(column) for name, column in table.flatten_columns()}})
