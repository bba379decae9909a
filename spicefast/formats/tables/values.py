"""Convert between a table's cells and symbols or ids."""

import re
from typing import Any

import numpy as np
import polars as pl

from spicefast.formats import cells
from spicefast_kernels import Array
from spicefast_kernels.text.interning import StringInterner

_SPREADSHEET_FORMATS = ("csv", "tsv", "wide")
_TICKS_PER_DAY = {"day": 1, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_DAY_RANGE = -719_162, 2_932_896
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0+)?")


def clean_column(column: pl.Series, format: str) -> pl.Series:
    """Strip whitespace, and convert blank cells and NaN to null. XES text is kept verbatim."""
    if column.dtype in (pl.String, pl.Categorical, pl.Enum) and format != "xes":
        column = column.cast(pl.String).str.strip_chars()
        # Databases write \N for a missing value.
        may_be_missing = (column.str.len_bytes() <= 2).any()
        return column.set(column.is_in(["", "\\N"]), None) if may_be_missing else column
    return column.fill_nan(None) if column.dtype.is_float() else column


def join_columns(parts: list[pl.Series], separator: str) -> pl.Series:
    if len(parts) == 1:
        return parts[0]
    texts = (pl.lit(part.cast(pl.String)) for part in parts)
    return pl.select(
        pl.concat_str(texts, separator=separator, ignore_nulls=True).replace("", None)
    ).to_series()


def cast_to_string(column: pl.Series) -> pl.Series:
    """Cast `column` to String. A duration is converted to seconds."""
    if column.dtype == pl.Duration:
        column = column.dt.total_seconds(fractional=True)
    if column.dtype != pl.Binary:
        return column.cast(pl.String)
    if (column.bin.size() == 16).all():
        return column.bin.encode("hex").str.replace(r"(.{8})(.{4})(.{4})(.{4})", "${1}-${2}-${3}-${4}-")
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        return column.bin.encode("hex")


def mask_distant_dates(column: pl.Series) -> pl.Series:
    """Replace dates outside the years 1 to 9999 with null. Databases use them to represent infinity."""
    if column.dtype not in (pl.Date, pl.Datetime):
        return column
    ticks_per_day = _TICKS_PER_DAY[getattr(column.dtype, "time_unit", "day")]
    is_out_of_range = ~(column.to_physical().cast(pl.Int64) // ticks_per_day).is_between(*_DAY_RANGE)
    return pl.select(pl.when(~is_out_of_range).then(column)).to_series() if is_out_of_range.any() else column


def format_iso_datetimes(column: pl.Series) -> pl.Series:
    """Format a Datetime column as ISO 8601. Return any other column unchanged."""
    if not isinstance(column.dtype, pl.Datetime):
        return column
    return mask_distant_dates(column).dt.to_string(
        "%Y-%m-%dT%H:%M:%S%.f" + "Z" * bool(column.dtype.time_zone)
    )


class CategoryEncoder:
    """Encodes values as integers in order of first occurrence. Only a data frame's keep their type."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._interner = StringInterner()
        # A bytearray grows in place, whereas concatenating a list of chunks would need twice the memory.
        self._codes = bytearray()
        self._values: list[Any] = []

    def __len__(self) -> int:
        return len(self._codes) // 4

    def add(self, column: pl.Series) -> None:
        """`column` has no nulls."""
        texts = cast_to_string(column)
        text = np.frombuffer(texts.str.join("").cast(pl.Binary).item(), np.uint8)
        codes, new_rows = self._interner.add(text, texts.str.len_bytes().to_numpy(), texts.hash().to_numpy())
        self._codes += codes.data
        self._values += (column if self._format == "frame" else texts).gather(new_rows).to_list()

    def finish(self, merges_whole_floats: bool = False) -> tuple[Array, list[Any]]:
        """Return each row's code, and the distinct values. Call it only once.

        With `merges_whole_floats`, "2.0" and "2" are one value in an integer column that has both forms.
        """
        codes = np.frombuffer(self._codes, np.int32)
        values = self._values
        self._codes = bytearray()
        self._interner = StringInterner()
        if self._format in _SPREADSHEET_FORMATS and "\n'" in "\n".join(["", *values]):
            return _merge_equal_values(codes, cells.remove_formula_guards(values))
        if merges_whole_floats and _has_mixed_whole_numbers(values):
            return _merge_equal_values(codes, [text.partition(".")[0] for text in values])
        return codes, values


def _has_mixed_whole_numbers(texts: list[str]) -> bool:
    return len({"." in text for text in texts}) == 2 and all(map(_WHOLE_NUMBER.fullmatch, texts))


def _merge_equal_values(numbers: Array, texts: list[str]) -> tuple[Array, list[str]]:
    merged = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return np.array([merged[text] for text in texts], np.int32)[numbers], list(merged)
