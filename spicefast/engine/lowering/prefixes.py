"""A batch of prefixes inside a graph, and the two ways to read it: a window, or a scan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.builder import Builder
from spicefast.engine.tensor import Tensor, as_int64, concatenate, where


@dataclass
class Requirements:
    """What a graph needs from its caller. The lowering of each predictor adds to it."""

    context: int = 0
    """The maximum window size."""
    reads_whole_prefix: bool = False
    column_count: int = 0
    """The number of Corpus columns that are read: the time, and then the attributes."""
    row_width: int = 1
    """The number of elements per prefix in the largest intermediate tensor."""
    allows_tf32: bool = True
    """False if the 10 bits of TF32's mantissa are too few for its products."""


@dataclass(frozen=True)
class Prefixes:
    """Prefix `i` is `symbols[ends[i] - lengths[i] : ends[i]]`, so no prefix is padded to another's length.

    Symbols outside the longest window are never read, and may be absent, unless the graph has a scan.
    """

    vocabulary: Vocabulary
    symbols: Tensor
    """(events,), of any integer dtype, with at least one element."""
    ends: Tensor
    """int32 (batch, 1)."""
    lengths: Tensor
    """int32 (batch, 1)."""
    max_length: Tensor
    """An int64 scalar that no length exceeds."""
    columns: Tensor
    """float64 (events, columns), as in a Corpus. It exists only if `requirements.column_count` is not 0."""
    requirements: Requirements = field(default_factory=Requirements)

    @property
    def graph(self) -> Builder:
        return self.symbols.graph

    def require_row_width(self, width: int) -> None:
        self.requirements.row_width = max(self.requirements.row_width, int(width))

    def tile_row(self, row: ArrayLike, dtype: DTypeLike = "float32") -> Tensor:
        """Return (batch, len(row)), with a copy of `row` for each prefix."""
        self.require_row_width(np.size(row))
        return self.graph.add_node("Expand", self.graph.add_constant(row, dtype), self._batch_shape)

    def fill_rows(self, width: int, value: float, dtype: DTypeLike = "float32") -> Tensor:
        """Return (batch, width), with `value` everywhere."""
        self.require_row_width(width)
        shape = self._batch_shape * as_int64(1, width)
        return self.graph.add_node("Expand", self.graph.add_constant(value, dtype), shape)

    @cached_property
    def _batch_shape(self) -> Tensor:
        return self.lengths.apply("Shape", dtype="int64")

    def read_symbols(self, offsets: Tensor) -> Tensor:
        """Return the int32 symbols at `offsets` (batch, n) from each prefix's start, or else the boundary."""
        symbols = self.symbols.take(self._to_indices(offsets)).astype("int32")
        return where(offsets >= 0, symbols, self.vocabulary.eos_id)

    def read_columns(self, offsets: Tensor, column_count: int) -> Tensor:
        """Return (batch, n, column_count): the columns of the events at `offsets`, or else NaN."""
        self.requirements.column_count = max(self.requirements.column_count, column_count)
        values = self.columns.take(self._to_indices(offsets)).slice(0, column_count)
        return where((offsets >= 0).unsqueeze(), values, np.nan)

    def _to_indices(self, offsets: Tensor) -> Tensor:
        return (self.ends - self.lengths + offsets).clip(low=0)

    def get_window_offsets(self, size: int, newest_first: bool = False) -> Tensor:
        """Return (batch, size): the offsets of the last symbols, which are negative before the start."""
        self.requirements.context = max(self.requirements.context, size)
        self.require_row_width(size)
        distances = np.arange(-size, 0)
        return self.lengths + (distances[::-1] if newest_first else distances)

    def read_window(self, size: int, newest_first: bool = False) -> Tensor:
        """Return int32 (batch, size): the last symbols, padded with the boundary."""
        return self.read_symbols(self.get_window_offsets(size, newest_first))

    def scan(
        self, step: Callable[..., Sequence[Tensor]], initial: Sequence[Tensor], stride: int
    ) -> list[Tensor]:
        """Repeat `state = step(offsets, *state)` over whole prefixes, and return the last state.

        `offsets` is (batch, stride). All prefixes end at the last step, so each begins with at least one
        negative offset, and `step` must give the same state after any number of those. onnxruntime
        synchronizes with the GPU after each iteration, so a larger `stride` synchronizes less often.
        """
        self.requirements.reads_whole_prefix = True
        trip_count = self.max_length / stride + 1
        first_offsets = self.lengths - (trip_count * stride).astype("int32") + np.arange(stride)

        def run_iteration(offsets: Tensor, *state: Tensor) -> list[Tensor]:
            return [offsets + stride, *step(offsets, *state)]

        return self.graph.add_loop(trip_count, [first_offsets, *initial], run_iteration)[1:]


def stack_rows(tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
    return concatenate([tensor.unsqueeze(axis) for tensor in tensors], axis)
