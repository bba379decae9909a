"""Turn an attribute's cells into the numbers that a model reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spicefast.data.columns import TEXT, encode_attribute_value, hash_text
from spicefast.formats.parsing.amounts import parse_amount
from spicefast.formats.parsing.event_times import EventTimes, TimeReader
from spicefast.formats.parsing.time_formats import looks_like_time
from spicefast_kernels import Array


def parse_dates(cells: Sequence[Any], dates: str | None) -> EventTimes | None:
    """Return None unless all the cells are dates. `dates` is how the log spells its own."""
    first = next((cell for cell in cells if isinstance(cell, str) and cell), "")
    if not looks_like_time(first):
        return None
    parsed = TimeReader({"dates": dates}).read(cells)
    return None if parsed.errors or parsed.clock == "numbers" else parsed


def parse_attribute(cells: Sequence[Any], dates: str | None, decimal_mark: str | None) -> Array:
    """Return a value for each cell. Dates become seconds.

    `decimal_mark` is None for a model that was saved without one, which learned $5 as a text.
    """
    if parsed := parse_dates(cells, dates):
        return np.array(parsed.seconds)
    return np.array([_parse_cell(cell, decimal_mark) for cell in cells], np.float64)


def _parse_cell(cell: Any, decimal_mark: str | None) -> float:
    amount = parse_amount(cell.strip(), decimal_mark) if decimal_mark and isinstance(cell, str) else None
    return encode_attribute_value(cell) if amount is None else amount


def parse_labels(cells: Sequence[str]) -> Array:
    """Like `parse_attribute`, but for a target, whose dates and amounts keep their spelling."""
    values = np.array(list(map(encode_attribute_value, cells)))
    return np.where(values > TEXT, parse_verbatim([cell.strip() for cell in cells]), values)


def parse_verbatim(cells: Sequence[str]) -> Array:
    """Like `parse_attribute`, but a cell is a number only if it would be written again as it stands."""
    values = [
        value if not cell or cell in (repr(value), repr(value).removesuffix(".0")) else hash_text(cell)
        for cell, value in zip(cells, map(encode_attribute_value, cells), strict=True)
    ]
    return np.array(values)
