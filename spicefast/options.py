"""The types and valid ranges of shared options. `--help` imports this module, so it must import quickly."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from spicefast.errors import UsageError

# Not `type` statements, because the choices are read at run time.
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "int8", "fp16"]
Split = Literal["public", "private"]
SampleName = Literal["process", "clicks", "anomalies", "paper"]

DATE_ORDERS = ("day-first", "month-first", "year-first")
MAX_CONTEXT_LENGTH = 1024
"""The maximum number of symbols in a window or an n-gram."""
MAX_ATTRIBUTES = 32


class ReadOptions(TypedDict, total=False):
    """The user's options for reading a file or a data frame. Omitted options are inferred from the data."""

    format: str
    separator: str
    case: str
    activity: str | Sequence[str]
    time: str | Sequence[str]
    dates: str
    use: str | Sequence[str]
    sequence: str
    encoding: str
    decimal: str
    duplicates: str
    session_gap: str | timedelta


class OptionSpec(NamedTuple):
    """The type and the valid range of an option."""

    kind: Any
    """int, float, bool or a Literal."""
    low: float = 0
    high: float = 0
    is_list: bool = False

    def validate(self, name: str, value: Any) -> Any:
        """Return `value` converted to a built-in type. Raise UsageError, naming `name`, if it is invalid."""
        value_type, low, high, is_list = self
        if type(value) is value_type is int and low <= value <= high and not is_list:
            return value
        if value_type is bool:
            if isinstance(value, Iterable) or value not in (True, False):
                raise UsageError(f"{name} is {value!r}. Give True or False.")
            return bool(value)
        if choices := get_args(value_type):
            if value not in choices:
                raise UsageError(f"{name} is {value!r}. Choose one of: {', '.join(choices)}.")
            return value
        items = list(value) if is_list and isinstance(value, Iterable) else [value]
        number_type, type_description = (
            (Real, "numbers") if value_type is float else (Integral, "whole numbers")
        )
        if not items or not all(
            isinstance(x, number_type) and not isinstance(x, bool) and low <= float(x) <= high for x in items
        ):
            raise UsageError(f"{name} is {value}. It takes {type_description} from {low:,} to {high:,}.")
        return tuple(map(value_type, items)) if is_list else value_type(value)


_OPTION_SPECS = {
    "device": OptionSpec(Device),
    "precision": OptionSpec(Precision),
    "split": OptionSpec(Split),
    "job": OptionSpec(SampleName),
    "seed": OptionSpec(int, 0, 2**32 - 1),
    "threads": OptionSpec(int, 1, 1024),
    "top": OptionSpec(int, 1, 2**31 - 1),
    "horizon": OptionSpec(int, 1, 32),
    "samples": OptionSpec(int, 1, 1_000_000),
    "longest": OptionSpec(int, 1, 100_000),
    "idle": OptionSpec(int, 1, 2**62),
    "window": OptionSpec(int, 1, MAX_CONTEXT_LENGTH),
    "prefixes": OptionSpec(int, 1, 20_000_000),
    "folds": OptionSpec(int, 2, 100),
    "false_alarms": OptionSpec(float, 0.0001, 0.9),
    **dict.fromkeys(
        ("threshold", "resume", "progress", "probs", "no_end", "no_repeats", "last", "warm_up", "explain"),
        OptionSpec(bool),
    ),
}


def validate_option(name: str, value: Any) -> Any:
    return _OPTION_SPECS[name].validate(name, value)
