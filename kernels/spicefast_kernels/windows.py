"""Split sequences into left-padded windows."""

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.simd import load, store

_LANES = 16


@kernel
def count_prefixes(offsets: Array, min_prefix_lengths: Array) -> int:
    """Return the number of prefixes, or -1 if a minimum length is negative or exceeds its sequence's length.

    offsets: (sequences + 1,), the start of each sequence.
    min_prefix_lengths: (sequences,). Each prefix of at least this length is counted.
    """
    total = 0
    is_valid = True
    for i in range(len(min_prefix_lengths)):
        length = offsets[i + 1] - offsets[i]
        total = total + length - min_prefix_lengths[i] + 1
        is_valid = is_valid & (min_prefix_lengths[i] >= 0) & (min_prefix_lengths[i] <= length)
    return total if is_valid else -1


@inline
def _copy_lanes(target: Array, target_start: int, source: Array, source_start: int) -> None:
    store(target, target_start, load(source, source_start, _LANES))


@inline
def _copy_elements(target: Array, target_start: int, source: Array, source_start: int, count: int) -> None:
    """Copy `count` elements. Up to 16 more may be overwritten, so fill `target` from left to right."""
    if target_start + count + _LANES > len(target) or source_start + count + _LANES > len(source):
        for j in range(count):
            target[target_start + j] = source[source_start + j]
    else:
        for j in range(0, count, _LANES):
            _copy_lanes(target, target_start + j, source, source_start + j)


@kernel
def fill_windows(
    symbols: Array, offsets: Array, min_prefix_lengths: Array, padding_id: int, out: Array
) -> None:
    """Write the last symbols of each prefix, padded on the left with `padding_id`.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    out: (rows, window_size), receives the windows.
    """
    window_size = out.shape[1]
    flat = out.reshape(-1)
    padding = np.full(window_size + _LANES, padding_id, np.int32)
    offset = 0
    for i in range(len(min_prefix_lengths)):
        base = offsets[i]
        stop = offsets[i + 1] - offsets[i] + 1
        if (
            window_size <= _LANES
            and base + stop + _LANES <= len(symbols)
            and offset + (stop - min_prefix_lengths[i]) * window_size + _LANES <= len(flat)
        ):
            # Fast path: a window fits one vector, and neither array can be overrun.
            for length in range(min_prefix_lengths[i], min(window_size, stop)):
                _copy_lanes(flat, offset, padding, 0)
                _copy_lanes(flat, offset + window_size - length, symbols, base)
                offset += window_size
            for length in range(max(min_prefix_lengths[i], window_size), stop):
                _copy_lanes(flat, offset, symbols, base + length - window_size)
                offset += window_size
            continue
        for length in range(min_prefix_lengths[i], stop):
            symbol_count = min(length, window_size)
            _copy_elements(flat, offset, padding, 0, window_size - symbol_count)
            _copy_elements(
                flat, offset + window_size - symbol_count, symbols, base + length - symbol_count, symbol_count
            )
            offset += window_size


@kernel
def fill_labels(symbols: Array, offsets: Array, eos_id: int, out: Array) -> None:
    """Write each sequence followed by `eos_id`.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    out: (total_length + sequences,), receives the labels.
    """
    for i in range(len(offsets) - 1):
        _copy_elements(out, offsets[i] + i, symbols, offsets[i], offsets[i + 1] - offsets[i])
        out[offsets[i + 1] + i] = eos_id


@kernel
def copy_ranges(symbols: Array, starts: Array, offsets: Array, out: Array) -> None:
    """Concatenate ranges of `symbols`.

    symbols: 1-D, symbol ids.
    starts: (ranges,), the start of each range in `symbols`.
    offsets: (ranges + 1,), the start of each range in `out`.
    out: (offsets[-1],), receives the symbols.
    """
    for i in range(len(starts)):
        for j in range(offsets[i + 1] - offsets[i]):
            out[np.uint64(offsets[i] + j)] = symbols[np.uint64(starts[i] + j)]
