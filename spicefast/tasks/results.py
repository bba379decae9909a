"""The Python API's view of a task's result table."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, overload

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UnavailableError
from spicefast.formats.results.table import (
    CategoricalColumn,
    Column,
    DatetimeColumn,
    LabelledNumbers,
    ObjectColumn,
    SymbolColumn,
    Table,
    to_object_array,
)
from spicefast.formatting import format_count
from spicefast.parallel.forks import require_polars
from spicefast_kernels import Array


class Results(Sequence[dict[str, Any]]):
    """A table of answers, as `Model.complete` and `Tracker.add_many` return it.

    It is a sequence with one dictionary for each row, whose keys are those of the command's JSON Lines. None
    stands for the end of a sequence. Each key but `id` is an attribute too, which holds the whole column: an
    array of numbers or flags, or else a list.

    Attributes:
        ids: Each row's case id, or else its number.

    Example:
        >>> model = spicefast.train([["open", "edit", "save"]] * 20, "kn")
        >>> results = model.complete([["open"]])
        >>> results[0]
        {'id': 0, 'rest': ['edit', 'save'], 'ended': True}
        >>> results.rest
        [['edit', 'save']]
    """

    def __init__(self, table: Table, vocabulary: Vocabulary) -> None:
        self._table = table
        self._vocabulary = vocabulary

    @cached_property
    def ids(self) -> Sequence[Any]:
        """Each row's case id, or else its number."""
        return self._table.get_names()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._table.columns:
            raise AttributeError(f"These results have no column {name!r}.")
        value = self.__dict__[name] = self._decode_column(self._table.columns[name])
        return value

    def __len__(self) -> int:
        return self._table.row_count

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        cells = {name: getattr(self, name)[index] for name in self._table.columns}
        plain = {
            name: _to_unpadded_list(x[None])[0] if isinstance(x, np.generic | np.ndarray) else x
            for name, x in cells.items()
        }
        return {"id": self.ids[index], **plain}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        keys = ["id", *self._table.columns]
        columns = (getattr(self, name) for name in self._table.columns)
        rows = zip(
            self.ids,
            *(_to_unpadded_list(x) if isinstance(x, np.ndarray) else x for x in columns),
            strict=True,
        )
        return (dict(zip(keys, row, strict=True)) for row in rows)

    def __repr__(self) -> str:
        rows = format_count(len(self), "row")
        return f"<{type(self).__name__} with {rows} of id, {', '.join(self._table.columns)}>"

    def to_pandas(self) -> Any:
        """Convert the results to a pandas DataFrame.

        Returns:
            A frame with the columns of the command's CSV. The end of a sequence is None.

        Example:
            >>> model = spicefast.train([["open", "edit"], ["open", "edit"], ["open"]], "kn")
            >>> list(model.complete([["open"]]).to_pandas().columns)
            ['id', 'rest', 'ended']
        """
        try:
            import pandas as pd
        except ImportError:
            raise UnavailableError("pandas is not installed. Install it, or use to_polars().") from None

        def to_series(column: Column) -> Any:
            if isinstance(column, DatetimeColumn):
                return pd.to_datetime(column.values, utc=column.is_utc)
            # Without dtype=object, pandas converts a column of integers and None to floats.
            values = self._decode_column(column)
            return (
                values if isinstance(values, np.ndarray) else pd.Series(to_object_array(values), dtype=object)
            )

        columns = {name: to_series(column) for name, column in self._table.flatten_columns()}
        return pd.DataFrame({"id": pd.Series(self.ids), **columns})

    def to_polars(self) -> Any:
        """Convert the results to a Polars DataFrame.

        Returns:
            The columns of `to_pandas`. Labels are text unless all are whole numbers, and the end is null.

        Example:
            >>> model = spicefast.train([["open", "edit"], ["open", "edit"], ["open"]], "kn")
            >>> model.complete([["open"]]).to_polars().columns
            ['id', 'rest', 'ended']
        """
        require_polars()
        from spicefast.formats.results import frames

        labels = frames.build_typed_series(self._vocabulary.outcomes)
        return frames.build_frame(
            self._table, frames.build_typed_series(self.ids), labels, frames.build_typed_series
        )

    @cached_property
    def _outcomes(self) -> Any:
        return to_object_array(self._vocabulary.outcomes)

    def _decode_column(self, column: Column) -> Any:
        match column:
            case SymbolColumn(ids):
                return _to_unpadded_list(column.to_labels(self._outcomes), ids < 0)
            case CategoricalColumn(codes, words):
                return to_object_array(words)[codes].tolist()
            case DatetimeColumn():
                return column.to_datetimes()
            case LabelledNumbers(labels, values):
                return [dict(zip(labels, row, strict=True)) for row in values.tolist()]
            case ObjectColumn(objects):
                return objects
            case Corpus():
                flat_labels = self._outcomes[column.symbols].tolist()
                return [flat_labels[start:stop] for start, stop in pairwise(column.offsets.tolist())]
        return column


def _to_unpadded_list(values: Array, is_padding: Array | None = None) -> list[Any]:
    """Convert `values` to a list, dropping each row's trailing padding (`is_padding`, by default NaN)."""
    rows: list[Any] = values.tolist()
    if values.ndim == 2:
        is_padding = np.isnan(values) if is_padding is None else is_padding
        for row in np.flatnonzero(is_padding[:, -1]).tolist():
            del rows[row][is_padding[row].argmax() :]
    return rows
