"""A value in an ONNX graph, with NumPy's operators. Each operation appends a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from spicefast_kernels import Array

if TYPE_CHECKING:
    from spicefast.engine.builder import Builder

type Operand = Tensor | Array | float

_ROW_ALIGNMENT = 8


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array or a number that is combined with a Tensor takes the Tensor's dtype."""

    graph: "Builder"
    name: str
    dtype: np.dtype[Any]

    # Makes `array + tensor` call `Tensor.__radd__`.
    __array_ufunc__ = None

    def apply(
        self, op: str, *operands: Operand, dtype: DTypeLike | None = None, **attributes: Any
    ) -> "Tensor":
        """Apply an operator whose inputs all have this tensor's dtype."""
        return self.graph.add_node(op, self, *map(self.coerce, operands), dtype=dtype, **attributes)

    def coerce(self, operand: Operand) -> "Tensor":
        return operand if isinstance(operand, Tensor) else self.graph.add_constant(operand, self.dtype)

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply("Sub", other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return self.coerce(other) - self

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        """Integers are truncated towards zero."""
        return self.apply("Div", other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return self.coerce(other) / self

    def __mod__(self, other: Operand) -> "Tensor":
        return self.apply("Mod", other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self.apply("MatMul", other)

    def __lt__(self, other: Operand) -> "Tensor":  # type: ignore[misc]
        return self.apply("Less", other, dtype=bool)

    def __le__(self, other: Operand) -> "Tensor":  # type: ignore[misc]
        return self.apply("LessOrEqual", other, dtype=bool)

    def __gt__(self, other: Operand) -> "Tensor":  # type: ignore[misc]
        return self.apply("Greater", other, dtype=bool)

    def __ge__(self, other: Operand) -> "Tensor":  # type: ignore[misc]
        return self.apply("GreaterOrEqual", other, dtype=bool)

    def __and__(self, other: Operand) -> "Tensor":
        return self.apply("And", other)

    def __or__(self, other: Operand) -> "Tensor":
        return self.apply("Or", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Operand) -> "Tensor":
        return self.apply("Equal", other, dtype=bool)

    def is_nan(self) -> "Tensor":
        return self.apply("IsNaN", dtype=bool)

    def log(self) -> "Tensor":
        return self.apply("Log")

    def exp(self) -> "Tensor":
        return self.apply("Exp")

    def clip(self, low: Operand | None = None, high: Operand | None = None) -> "Tensor":
        value = self if low is None else self.apply("Max", low)
        return value if high is None else value.apply("Min", high)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *shape: int) -> "Tensor":
        return self.graph.add_node("Reshape", self, as_int64(*shape))

    def unsqueeze(self, axis: int = -1) -> "Tensor":
        return self.graph.add_node("Unsqueeze", self, as_int64(axis))

    def slice(self, start: int, stop: int, axis: int = -1) -> "Tensor":
        return self.graph.add_node("Slice", self, as_int64(start), as_int64(stop), as_int64(axis))

    def reduce(self, op: str, axis: int = -1, keepdims: bool = True) -> "Tensor":
        """CUDA may reduce integers as floats, so they must stay below 2**24."""
        return self.graph.add_node(op, self, as_int64(axis), keepdims=int(keepdims))

    def sum(self, axis: int = -1, keepdims: bool = True) -> "Tensor":
        return self.reduce("ReduceSum", axis, keepdims)

    def sum_rows(self, width: int) -> "Tensor":
        """Sum the last axis. On the CPU, a row's rounding depends on its address unless rows are aligned."""
        if not (padding := -width % _ROW_ALIGNMENT):
            return self.sum()
        return self.graph.add_node("Pad", self, as_int64(0, padding), None, as_int64(-1)).sum()

    def max(self, axis: int = -1, keepdims: bool = True) -> "Tensor":
        return self.reduce("ReduceMax", axis, keepdims)

    def cumsum(self, axis: int = -1, **attributes: Any) -> "Tensor":
        return self.graph.add_node("CumSum", self, np.array(axis), **attributes)

    def take(self, indices: Operand, axis: int = 0) -> "Tensor":
        return self.graph.add_node("Gather", self, indices, axis=axis)

    def take_along_rows(self, indices: "Tensor") -> "Tensor":
        """Return `self[row, indices[row, j]]`."""
        return self.graph.add_node("GatherElements", self, indices, axis=1)

    def put_along_rows(self, indices: "Tensor", values: "Tensor", reduction: str = "none") -> "Tensor":
        """Return a copy in which `self[row, indices[row, j]]` is combined with `values[row, j]`."""
        return self.graph.add_node("ScatterElements", self, indices, values, axis=1, reduction=reduction)

    def select_top_k(self, k: "int | Tensor") -> tuple["Tensor", "Tensor"]:
        """Return the `k` largest values of each row in descending order, and their int64 indices."""
        inputs = [self, k if isinstance(k, Tensor) else as_int64(k)]
        values, indices = self.graph.add_multi_output_node("TopK", inputs, [self.dtype, "int64"], {})
        return values, indices


def as_int64(*values: int) -> Array:
    return np.array(values, np.int64)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    """At least one of `if_true` and `if_false` is a Tensor."""
    typed = next(x for x in (if_true, if_false) if isinstance(x, Tensor))
    branches = map(typed.coerce, (if_true, if_false))
    return typed.graph.add_node("Where", condition, *branches, dtype=typed.dtype)


def concatenate(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    return tensors[0] if len(tensors) == 1 else tensors[0].apply("Concat", *tensors[1:], axis=axis)


def look_up(table: Array, indices: Tensor) -> Tensor:
    """Return `table[indices]`."""
    return indices.graph.add_constant(table).take(indices)


def search_sorted(keys: Tensor, queries: Tensor, low: Tensor, high: Operand, max_span: int) -> Tensor:
    """Return the last index in [low, high] whose key is at most the query, or `low` if there is none.

    `keys` is sorted within that range. The result is at most `max_span` past `low`.
    """
    index = low
    high = low.coerce(high)
    for bit in reversed(range(max_span.bit_length())):
        probe = (index + (1 << bit)).clip(high=high)
        index = where(keys.take(probe) <= queries, probe, index)
    return index
