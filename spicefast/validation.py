"""Checks on the contents of a model file, which guard kernels that have no bounds checks.

Each raises a plain ValueError, whose message the loader quotes as the cause of the corruption. `name` is
the key of the array or setting in the file. Messages are formatted only on failure.
"""

import reprlib
from typing import Any

import numpy as np

from spicefast_kernels import Array

_MAX_VALUE_LENGTH = 80
_MAX_NAME_LENGTH = 40


def check_invariant(condition: object, template: str, *arguments: object) -> None:
    """Raise ValueError unless `condition` is true. `arguments` are truncated to fill in `template`."""
    if not condition:
        raise ValueError(template.format(*map(_format_value, arguments)))


def check_setting(name: str, value: object, is_valid: object, requirement: str, *arguments: object) -> None:
    """Check one value. `requirement` is a template that follows "must", such as "be at most {}"."""
    if not is_valid:
        raise _build_error(name, requirement.format(*map(_format_value, arguments)), _format_value(value))


def check_integer(name: str, value: object, low: int, high: int) -> None:
    """Check that `value` is an int, and not a bool, from `low` to `high` inclusive."""
    is_valid = type(value) is int and low <= value <= high
    check_setting(name, value, is_valid, "be an integer in [{}, {}]", low, high)


def check_shape(name: str, array: Array, shape: tuple[int | None, ...]) -> None:
    """A None in `shape` matches any size."""
    if array.ndim != len(shape) or any(
        expected is not None and size != expected for size, expected in zip(array.shape, shape, strict=True)
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise _build_error(name, f"have shape ({sizes}{',' * (len(shape) == 1)})", _format_value(array.shape))


def check_not_empty(name: str, array: Array) -> None:
    if not array.size:
        raise _build_error(name, "not be empty", f"shape {_format_value(array.shape)}")


def check_range(name: str, array: Array, low: float, high: float, *, allow_empty: bool = False) -> None:
    """Check that every element is from `low` to `high` inclusive, with no temporary array. NaN fails."""
    if not allow_empty:
        check_not_empty(name, array)
    if array.size and not low <= array.min() <= array.max() <= high:
        check_elements(name, array, (array >= low) & (array <= high), "have values in [{}, {}]", low, high)


def check_magnitude(name: str, array: Array, limit: float) -> None:
    """Check that every absolute value is below `limit`. NaN fails."""
    check_elements(name, array, np.abs(array) < limit, "have absolute values below {}", limit)


def check_finite(name: str, array: Array) -> None:
    check_elements(name, array, np.isfinite(array), "have finite values")


def check_elements(name: str, array: Array, is_valid: Array, requirement: str, *arguments: object) -> None:
    """Report the first element of `array` at which the mask `is_valid` is false."""
    if not is_valid.all():
        index = [int(x) for x in np.unravel_index(is_valid.argmin(), is_valid.shape)]
        actual = f"{_format_value(array[*index])} at index {index[0] if len(index) == 1 else tuple(index)}"
        raise _build_error(name, requirement.format(*map(_format_value, arguments)), actual)


def check_sorted(name: str, array: Array, *, strict: bool = False) -> None:
    """Check that the 1-D `array` is ascending, and with `strict` has no duplicates. A pair with NaN fails."""
    is_ordered = array[1:] > array[:-1] if strict else array[1:] >= array[:-1]
    if not is_ordered.all():
        index = int(is_ordered.argmin()) + 1
        actual = f"{_format_value(array[index])} after {_format_value(array[index - 1])} at index {index}"
        raise _build_error(name, "be strictly increasing" if strict else "be non-decreasing", actual)


def _build_error(name: str, requirement: str, actual: str) -> ValueError:
    # An ONNX file supplies the names of its tensors, so they are escaped and truncated too.
    return ValueError(f"`{_truncate(repr(name)[1:-1], _MAX_NAME_LENGTH)}` must {requirement}, got {actual}")


def _format_value(value: Any) -> str:
    text = str(value) if isinstance(value, np.number) else reprlib.repr(value)
    return _truncate(text, _MAX_VALUE_LENGTH)


def _truncate(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."
