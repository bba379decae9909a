"""A target: a column that holds one label for each whole case."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast_kernels import Array


class CaseTarget(NamedTuple):
    name: str
    labels: list[str]
    """The distinct labels, sorted."""
    classes: Array
    """Each case's index into `labels`, or -1 if its cells are all empty."""


def spread_target(data: Dataset, name: str) -> Dataset:
    """If no case has its label in several rows, copy it to all rows, so that each session gets it."""
    corpus = data.corpus
    column, case_indices, values = _find_filled_cells(data, name)
    if not np.diff(case_indices).all():
        return data
    case_values = np.full(len(corpus), np.nan)
    case_values[case_indices] = values
    columns = corpus.resize_columns(1 + len(data.schema.attributes)).copy()
    columns[:, column] = case_values.repeat(corpus.lengths)
    return replace(data, corpus=corpus.with_columns(columns))


def split_target(data: Dataset, name: str) -> tuple[Dataset, CaseTarget]:
    """Return `data` without its attribute `name`, and that attribute as a target."""
    _, case_indices, values = _find_filled_cells(data, name)
    distinct_values, codes = np.unique(values, return_inverse=True)
    texts = [data.schema.attributes[name].get(x, f"{x:.15g}") for x in distinct_values.tolist()]
    labels, label_indices = np.unique(np.array(texts, object), return_inverse=True)
    event_classes = label_indices[codes]
    classes = np.full(len(data), -1)
    classes[case_indices] = event_classes
    (conflicts,) = np.nonzero(classes[case_indices] != event_classes)
    if len(conflicts):
        case = case_indices[conflicts[0]]
        raise DataError(
            f"The target {name!r} must have one label for each case, but case {data.get_names()[case]!r} has "
            f"{labels[event_classes[conflicts[0]]]!r} and {labels[classes[case]]!r}. Keep only the final one."
        )
    inputs = data.with_attributes([x for x in data.schema.attributes if x != name])
    reading = {**data.reading, "use": list(inputs.schema.attributes)}
    return replace(inputs, reading=reading), CaseTarget(name, labels.tolist(), classes)


def _find_filled_cells(data: Dataset, name: str) -> tuple[int, Array, Array]:
    """Return the column index of the attribute `name`, and the case and value of each non-empty cell."""
    corpus = data.corpus
    column = 1 + list(data.schema.attributes).index(name)
    values = corpus.resize_columns(1 + len(data.schema.attributes))[:, column]
    is_filled = ~np.isnan(values)
    return column, np.arange(len(corpus)).repeat(corpus.lengths)[is_filled], values[is_filled]
