"""The result type of every task: named columns, with one row per result."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Label, fill_missing_ids
from spicefast_kernels import Array


class SymbolColumn(NamedTuple):
    """A model's output ids: one in each row, or several. A ranking that is short ends with -1."""

    ids: Array
    unseen: Sequence[Label] = ()
    """If `ids` is 1-D, the original label of each occurrence of the unknown id, in order."""

    def to_labels(self, outcomes: Array) -> Array:
        """`outcomes` is an object array with an entry for each output."""
        labels = outcomes.take(self.ids, mode="clip")
        labels[self.ids < 0] = None
        if self.unseen:
            labels[self.ids == len(outcomes)] = to_object_array(self.unseen)
        return labels


class CategoricalColumn(NamedTuple):
    """A categorical column: `codes` index into `words`, which may include None."""

    codes: Array
    words: Sequence[str | None]


class DatetimeColumn(NamedTuple):
    """A timestamp with a resolution of one second in each row, or NaT."""

    values: Array
    is_utc: bool

    def to_texts(self) -> list[str | None]:
        iso_texts = np.datetime_as_string(self.values, timezone="UTC" if self.is_utc else "naive")
        return [None if text == "NaT" else text for text in iso_texts.tolist()]

    def to_datetimes(self) -> list[datetime | None]:
        timestamps: list[Any] = self.values.tolist()
        return [x and x.replace(tzinfo=UTC) for x in timestamps] if self.is_utc else timestamps


class LabelledNumbers(NamedTuple):
    """A number for each of some labels, in each row. In JSON it is an object."""

    labels: Sequence[Label]
    values: Array
    """A column for each label."""


class ObjectColumn(NamedTuple):
    """A list or a dictionary in each row. In a table's cell, it is JSON text."""

    values: list[Any]

    def to_texts(self) -> list[str]:
        return [json.dumps(value, ensure_ascii=False, default=str) for value in self.values]


type Column = (
    Array | SymbolColumn | CategoricalColumn | DatetimeColumn | LabelledNumbers | ObjectColumn | Corpus
)
"""An array holds numbers or booleans. A Corpus holds a sequence of ids in each row."""


class Table(NamedTuple):
    """A batch of results. It is picklable."""

    row_count: int
    ids: Sequence[Any] | None
    """None if the rows are identified only by their index."""
    columns: Mapping[str, Column]

    @classmethod
    def concatenate(cls, parts: Sequence["Table"]) -> "Table":
        if len(parts) == 1:
            return parts[0]
        ids: list[Any] | None = None
        if any(part.ids is not None for part in parts):
            ids = []
            for part in parts:
                ids += fill_missing_ids(part.ids, len(ids), part.row_count)
        columns = {
            name: _concatenate_columns([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        return cls(sum(part.row_count for part in parts), ids, columns)

    def get_names(self, first_row: int = 0) -> Sequence[Any]:
        return fill_missing_ids(self.ids, first_row, self.row_count)

    def flatten_columns(self) -> Iterator[tuple[str, Column]]:
        """Yield columns of one cell each: `probs` becomes `prob_1`, `prob_2` and so on."""
        for name, column in self.columns.items():
            if isinstance(column, LabelledNumbers):
                names = (f"{name.removesuffix('s')}_{label}" for label in column.labels)
                yield from zip(names, column.values.T, strict=True)
                continue
            values = column.ids if isinstance(column, SymbolColumn) else column
            if not isinstance(values, np.ndarray) or values.ndim == 1:
                yield name, column
                continue
            wrap_column: Callable[[Array], Column] = (
                SymbolColumn if isinstance(column, SymbolColumn) else np.asarray
            )
            yield from ((f"{name.removesuffix('s')}_{n}", wrap_column(x)) for n, x in enumerate(values.T, 1))


def to_object_array(values: Sequence[Any]) -> Array:
    """Return a flat array, even of tuples."""
    return np.fromiter(values, object, len(values))


def _concatenate_columns(parts: list[Any]) -> Column:
    match parts[0]:
        case SymbolColumn():
            return SymbolColumn(
                np.concatenate([x.ids for x in parts]), [label for x in parts for label in x.unseen]
            )
        case CategoricalColumn(words=words):
            return CategoricalColumn(np.concatenate([x.codes for x in parts]), words)
        case DatetimeColumn(is_utc=is_utc):
            return DatetimeColumn(np.concatenate([x.values for x in parts]), is_utc)
        case LabelledNumbers(labels=labels):
            return LabelledNumbers(labels, np.concatenate([x.values for x in parts]))
        case ObjectColumn():
            return ObjectColumn([value for x in parts for value in x.values])
        case Corpus():
            return Corpus.concatenate(parts)
    return np.concatenate(parts)
