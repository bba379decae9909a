"""Parse the event times and attributes that a tracker receives as Python objects."""

from functools import lru_cache
from typing import Any

import numpy as np

from spicefast.data.columns import Clock
from spicefast.errors import DataError
from spicefast.formats.context import Layout
from spicefast.formats.parsing.attributes import parse_attribute
from spicefast.formats.parsing.event_times import TimeReader
from spicefast.formats.tables.names import find_attribute_columns
from spicefast.formatting import format_count
from spicefast_kernels import Array


def build_event_columns(
    event_count: int,
    times: Any,
    attributes: Any,
    names: tuple[str, ...],
    layout: Layout,
    time_reader: TimeReader,
) -> tuple[Array, Clock | None]:
    """Attributes that are not in `names` are ignored, so that the caller may pass a whole record."""
    keys = _match_attribute_keys(tuple(getattr(attributes, "columns", attributes)), names)
    input_columns = [None if times is None else as_list(times)]
    input_columns += [None if key is None else as_list(attributes[key]) for key in keys]
    columns = np.full((event_count, len(input_columns)), np.nan)
    clock = None
    for i, values in enumerate(input_columns):
        if values is None:
            continue
        if len(values) != event_count:
            actual = format_count(len(values), "value" if i else "time")
            raise DataError(
                f"{actual} cannot go with {format_count(event_count, 'event')}. Give one for each event."
            )
        if i:
            columns[:, i] = parse_attribute(values, layout.get("dates"), layout.get("decimal"))
            continue
        columns[:, 0], clock, errors = time_reader.read(values)
        if errors:
            index = min(errors)
            raise DataError(errors[index] if event_count == 1 else f"times[{index}]: {errors[index]}")
    return columns, clock


@lru_cache(1024)
def _match_attribute_keys(keys: tuple[Any, ...], names: tuple[str, ...]) -> list[Any]:
    """Return the key for each attribute, as a file's columns would be matched, or None."""
    matches = (find_attribute_columns(list(map(str, keys)), name, by_number=False) for name in names)
    return [keys[indices[0]] if indices else None for indices in matches]


def as_list(values: Any) -> list[Any]:
    """Prefer `tolist` or `to_list`, which are much faster than iterating over an array or a Series."""
    if isinstance(values, str | bytes):
        raise TypeError("Expected a list with an entry for each event. For one event, use `add`.")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        # `tolist` converts datetime64[ns] to integers instead of datetimes.
        values = values.astype("datetime64[us]")
    convert = getattr(values, "tolist", None) or getattr(values, "to_list", None)
    return list(values) if convert is None else convert()
