"""Events' times and attributes as numbers, in a table with a row for each symbol of a corpus.

The first column is the time in seconds. Each later one is an attribute: numbers are stored unchanged and
texts are hashed, so the encoding is independent of the model. A missing value is NaN.
"""

import hashlib
import logging
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from spicefast.errors import DataError
from spicefast_kernels import Array
from spicefast_kernels.events import history

_log = logging.getLogger(__name__)

type Clock = Literal["utc", "local", "numbers"]
"""Whether times are dates with a time zone, dates without one, or numbers in an unspecified unit."""

SECONDS_PER_DAY = 86_400
TEXT = history.MAX_TEXT_CODE

# A value with a leading zero (007), or with too many digits for a float64, is treated as text.
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})([.,]\d+)?(e[-+]?\d\d?)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{3})+(\.\d+)?|(\.\d{3})+,\d+)")
# In seconds, which is in 1973.
_MIN_UNIX_TIME = 1e8


@dataclass(frozen=True)
class Schema:
    """What a Dataset's columns hold."""

    clock: Clock | None = None
    """None if it has no times."""
    attributes: Mapping[str, Mapping[float, str]] = field(default_factory=dict)
    """Each attribute's name, and the text of each of its values that is not a plain number."""
    unused: Sequence[str] = ()
    """The file's other columns."""

    @property
    def has_dates(self) -> bool:
        return self.clock in ("utc", "local")

    def format_time(self, seconds: float) -> str | float:
        """Format `seconds` as ISO 8601, or return it as a float if the times are not dates."""
        return (
            f"{to_datetime64(np.floor(seconds))}{'Z' * (self.clock == 'utc')}"
            if self.has_dates
            else float(seconds)
        )

    def merge(self, other: "Schema") -> "Schema":
        names = {**self.attributes, **other.attributes}
        texts = {x: {**self.attributes.get(x, {}), **other.attributes.get(x, {})} for x in names}
        return Schema(self.clock or other.clock, texts, self.unused or other.unused)


class LiveEvents(NamedTuple):
    """Events of many cases, in arrival order."""

    cases: Sequence[Any]
    symbols: Sequence[Any]
    columns: Array | None = None
    clock: Clock | None = None


CLOCK_NAMES: Mapping[Clock, str] = {
    "utc": "dates with a time zone (or Unix times)",
    "local": "dates with no time zone",
    "numbers": "plain numbers",
}


def encode_attribute_value(cell: Any) -> float:
    """Return the float that encodes an attribute's value. 7 equals "7", and True equals "true"."""
    if isinstance(cell, date | np.datetime64):
        return to_unix_seconds(cell)
    if isinstance(cell, Real) and not isinstance(cell, bool) and not 1e15 <= abs(float(cell)) < math.inf:
        return float(cell) if math.isfinite(cell) else math.nan
    if is_missing(cell) or not (text := str(cell).strip()):
        return math.nan
    if _THOUSANDS.fullmatch(text):
        thousands_separator = "." if "." in text[: text.rfind(",")] else ","
        return float(text.replace(thousands_separator, "").replace(",", "."))
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    with suppress(ValueError):
        if text[4:5] == "-" == text[7:8]:
            return to_unix_seconds(datetime.fromisoformat(text))
    return hash_text(unicodedata.normalize("NFKC", text).casefold())


def hash_text(text: str) -> float:
    return TEXT - int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=6).digest())


def warn_missing_column(source_name: str, attribute: str) -> None:
    _log.warning("%s has no column %r, so the model goes without it.", source_name, attribute)


def to_unix_seconds(value: Any) -> float:
    """Return the seconds since 1970 of a date, a datetime, ISO 8601 text or a Unix time."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if is_missing(value):
        return math.nan
    try:
        if isinstance(value, str):
            value = datetime.fromisoformat(value)
        if not isinstance(value, date):
            return float(value) / infer_ticks_per_second(float(value))
    except (ValueError, TypeError):
        raise DataError(f"{value!r} is not a time. Give a datetime, ISO 8601 text or a number.") from None
    timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)).timestamp()


def require_same_clock(clocks: Iterable[Clock | None]) -> None:
    """Raise DataError if inputs that are to be joined have different kinds of time."""
    names = [CLOCK_NAMES[clock] for clock in dict.fromkeys(clocks) if clock]
    if len(names) > 1:
        raise DataError(
            f"One input has {names[0]}, and another has {names[1]}. "
            "Give them all the same kind of time, or leave the times out with --time none."
        )


def is_unix_time(number: float) -> bool:
    return _MIN_UNIX_TIME <= number < _MIN_UNIX_TIME * 1e12


def infer_ticks_per_second(number: float) -> float:
    """Infer a Unix time's resolution (s, ms, us or ns) from its magnitude. Any other `number` gives 1."""
    return 1000.0 ** int(math.log10(number / _MIN_UNIX_TIME) // 3) if is_unix_time(number) else 1


def to_datetime64(seconds: Array, unit: Literal["s", "us"] = "s") -> Array:
    """Convert Unix `seconds` to datetime64. NaN, and anything outside the years 1 to 9999, becomes NaT."""
    valid_seconds = np.where((seconds >= -62_135_596_800) & (seconds < 253_402_300_799), seconds, np.nan)
    return np.round(valid_seconds * (1e6 if unit == "us" else 1)).astype(f"datetime64[{unit}]")


def is_missing(value: Any) -> bool:
    return type(value).__name__ in ("NoneType", "NAType", "NaTType") or (
        isinstance(value, float) and value != value
    )
