"""Ragged sequences of non-negative integers."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from spicefast.errors import DataError
from spicefast.formatting import format_count
from spicefast_kernels import Array
from spicefast_kernels.text.parse import MAX_SYMBOL
from spicefast_kernels.windows import copy_ranges


def as_readonly(array: Array) -> Array:
    """Return a read-only view. Kernels get only such views, or Numba would compile each kernel twice."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


class Corpus:
    """Sequences of non-negative integers, held in two flat arrays.

    It is the fastest way to give spicefast data that is already in NumPy. Sequence `i` is
    `symbols[offsets[i]:offsets[i + 1]]`, and iterating gives each one as an array. Both arrays are checked
    and copied, and are then read-only. `Corpus.from_sequences` makes one from lists.

    Args:
        symbols: The symbols of all the sequences, end to end. Each is from 0 to 2**31 - 1.
        offsets: Where each sequence starts in `symbols`, and then the number of symbols.

    Attributes:
        symbols: The symbols, as int32.
        offsets: The offsets, as int64.
        lengths: The length of each sequence.
        bound: A number that every symbol is below.
        columns: For an event log, a float64 row for each symbol with its time and attributes. Or None.

    Example:
        >>> corpus = spicefast.Corpus(np.array([3, 1, 2, 3]), np.array([0, 3, 4]))
        >>> [row.tolist() for row in corpus]
        [[3, 1, 2], [3]]
        >>> corpus.lengths.tolist()
        [3, 1]
    """

    __slots__ = ("bound", "columns", "offsets", "symbols")

    symbols: Array
    offsets: Array
    bound: int
    columns: Array | None

    def __init__(self, symbols: ArrayLike, offsets: ArrayLike) -> None:
        symbol_array = np.asarray(symbols)
        offset_array = np.asarray(offsets)
        if any(a.ndim != 1 or (a.size and a.dtype.kind not in "iu") for a in (symbol_array, offset_array)):
            raise DataError("A Corpus takes two flat arrays of integers: the symbols and the offsets.")
        if symbol_array.size and not 0 <= symbol_array.min() <= symbol_array.max() <= MAX_SYMBOL:
            raise DataError(f"Integer symbols run from 0 to {MAX_SYMBOL}. Give others as strings.")
        if (
            not offset_array.size
            or offset_array[0] != 0
            or offset_array[-1] != symbol_array.size
            or (offset_array[1:] < offset_array[:-1]).any()
        ):
            raise DataError("Offsets must start at 0, never fall, and end at the number of symbols.")
        self.symbols = as_readonly(symbol_array.astype(np.int32))
        self.offsets = as_readonly(offset_array.astype(np.int64))
        self.bound = int(self.symbols.max(initial=-1)) + 1
        self.columns = None

    @classmethod
    def unchecked(cls, symbols: Array, offsets: Array, bound: int, columns: Array | None = None) -> Self:
        """Wrap int32 symbols and int64 offsets that spicefast's own code made, with no copy."""
        corpus = cls.__new__(cls)
        corpus.symbols = as_readonly(symbols)
        corpus.offsets = as_readonly(offsets)
        corpus.bound = bound
        corpus.columns = None if columns is None else as_readonly(columns)
        return corpus

    def with_columns(self, columns: Array | None) -> "Corpus":
        if columns is not None and (columns.ndim != 2 or len(columns) != len(self.symbols)):
            raise DataError("The columns must have a row for each symbol.")
        table = None if columns is None else columns.astype(np.float64, copy=False)
        return Corpus.unchecked(self.symbols, self.offsets, self.bound, table)

    def with_symbols(self, symbols: Array, bound: int) -> "Corpus":
        """Return a corpus with the same offsets and columns, and new `symbols`."""
        return Corpus.unchecked(symbols, self.offsets, bound, self.columns)

    def select_events(self, chosen: "Array | builtins.slice", offsets: Array) -> "Corpus":
        """Return the symbols and columns at the indices `chosen`, split into sequences at `offsets`."""
        columns = None if self.columns is None else self.columns[chosen]
        return Corpus.unchecked(self.symbols[chosen], offsets, self.bound, columns)

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]]) -> Self:
        return cls(list(chain.from_iterable(sequences)), np.cumsum([0, *map(len, sequences)]))

    @classmethod
    def concatenate(cls, parts: Iterable["Corpus"]) -> "Corpus":
        parts = list(parts)
        if len(parts) <= 1:
            return parts[0] if parts else cls.from_sequences([])
        symbols = np.concatenate([part.symbols for part in parts])
        offsets = np.zeros(sum(map(len, parts)) + 1, np.int64)
        row = 0
        for part in parts:
            np.add(part.offsets[1:], offsets[row], out=offsets[row + 1 : row + 1 + len(part)])
            row += len(part)
        columns = None
        if width := max(0 if part.columns is None else part.columns.shape[1] for part in parts):
            columns = np.concatenate([part.resize_columns(width) for part in parts])
        return cls.unchecked(symbols, offsets, max(part.bound for part in parts), columns)

    def resize_columns(self, width: int) -> Array:
        """Return the first `width` columns. Missing columns are filled with NaN."""
        if self.columns is not None and self.columns.shape[1] == width:
            return self.columns
        table = np.full((len(self.symbols), width), np.nan)
        if self.columns is not None:
            table[:, : self.columns.shape[1]] = self.columns[:, :width]
        return as_readonly(table)

    def __reduce__(self) -> tuple[Any, ...]:
        return Corpus.unchecked, (self.symbols, self.offsets, self.bound, self.columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Array]:
        return (self.symbols[self.offsets[i] : self.offsets[i + 1]] for i in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"<Corpus of {format_count(len(self), 'sequence')} and "
            f"{format_count(len(self.symbols), 'symbol')}>"
        )

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def times(self) -> Array:
        """Each event's time in seconds, or NaN."""
        return np.full(len(self.symbols), np.nan) if self.columns is None else self.columns[:, 0]

    @property
    def positions(self) -> int:
        """The number of prediction targets: every symbol, and each sequence's END."""
        return len(self.symbols) + len(self)

    def slice(self, start: int, stop: int) -> "Corpus":
        """Return the sequences from `start` to `stop`, without copying their symbols."""
        index_range = range(len(self))[start:stop]
        offsets = self.offsets[index_range.start : index_range.start + len(index_range) + 1]
        return self.select_events(slice(offsets[0], offsets[-1]), offsets - offsets[0])

    def split_by_size(self, positions: int) -> list["Corpus"]:
        """Split into slices of whole sequences, each with about `positions` prediction targets."""
        position_offsets = self.offsets + np.arange(len(self) + 1)
        split_points = np.unique(
            [*np.searchsorted(position_offsets, range(0, self.positions, positions)), len(self)]
        )
        return [self.slice(start, stop) for start, stop in pairwise(split_points)]

    def select(self, keep: Array) -> "Corpus":
        """Return the sequences for which the boolean `keep` is set."""
        if keep.dtype != bool or keep.shape != (len(self),):
            raise DataError("`keep` must be a boolean array with one entry for each sequence.")
        lengths = self.lengths
        offsets = np.concatenate([[0], np.cumsum(lengths[keep])])
        return self.select_events(np.repeat(keep, lengths), offsets)

    def take(self, rows: Array) -> "Corpus":
        """Return the sequences at the indices `rows`, in that order."""
        return self.gather_ranges(self.offsets[rows], self.lengths[rows])

    def sample_mask(self, positions: int, seed: int) -> Array:
        """Return a mask of one or more random sequences with about `positions` prediction targets in all."""
        order = np.random.default_rng(seed).permutation(len(self))
        count = np.searchsorted(np.cumsum(self.lengths[order] + 1), positions, side="right")
        mask = np.zeros(len(self), bool)
        mask[order[: max(count, 1)]] = True
        return mask

    def gather_ranges(self, starts: Array, lengths: Array) -> "Corpus":
        """Return a corpus whose sequence `i` is the `lengths[i]` symbols from index `starts[i]`."""
        if len(starts) and (
            min(starts.min(), lengths.min()) < 0 or (starts + lengths).max() > len(self.symbols)
        ):
            raise DataError("Each run must lie inside the corpus's symbols.")
        offsets = np.append(0, np.cumsum(lengths))
        if self.columns is not None:
            return self.select_events(
                np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths), offsets
            )
        copy_ranges(self.symbols, starts, offsets, out := np.empty(offsets[-1], np.int32))
        return Corpus.unchecked(out, offsets, self.bound)
