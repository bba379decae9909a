"""Exclude outputs from rankings."""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel


class OutputMask(NamedTuple):
    """The outputs that each row of a ranking may have."""

    outputs: Array
    """(outputs,), whether each output is allowed."""
    seen: Array = np.empty(0, np.int32)
    """1-D, symbol ids."""
    starts: Array = np.empty(0, np.int64)
    """(rows,), or empty. Row `r` also excludes `seen[starts[r]:stops[r]]`."""
    stops: Array = np.empty(0, np.int64)

    def take(self, rows: Array | slice) -> "OutputMask":
        return self._replace(starts=self.starts[rows], stops=self.stops[rows]) if len(self.starts) else self


@kernel
def collect_distinct_symbols(
    symbols: Array, offsets: Array, min_prefix_lengths: Array, is_listed: Array, row_count: int
) -> tuple[Array, ...]:
    """Return `history`, (total_length,), and `starts` and `stops`, (row_count,): each prefix's symbols.

    A symbol is listed once per sequence, so that no span is longer than the alphabet.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    min_prefix_lengths: (sequences,). Each prefix of at least this length has one output row.
    is_listed: (inputs,), scratch space that is all False before and after the call.
    """
    history = np.empty(len(symbols), np.int32)
    starts = np.empty(row_count, np.int64)
    stops = np.empty(row_count, np.int64)
    row = listed_count = 0
    for i in range(len(min_prefix_lengths)):
        start = listed_count
        for index in range(offsets[i], offsets[i + 1] + 1):
            if index - offsets[i] >= min_prefix_lengths[i]:
                starts[row] = start
                stops[row] = listed_count
                row = row + 1
            if index < offsets[i + 1]:
                history[listed_count] = symbols[index]
                listed_count += not is_listed[symbols[index]]
                is_listed[symbols[index]] = True
        for index in range(start, listed_count):
            is_listed[history[index]] = False
    return history, starts, stops


@kernel
def prepend_spans(
    symbols: Array, offsets: Array, history: Array, starts: Array, stops: Array
) -> tuple[Array, Array]:
    """Return new `symbols` and `offsets`, with `history[starts[i]:stops[i]]` before sequence `i`.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    history: 1-D, symbol ids.
    starts, stops: (sequences,), each sequence's span in `history`.
    """
    new_offsets = np.zeros(len(offsets), np.int64)
    for i in range(len(starts)):
        new_offsets[i + 1] = new_offsets[i] + stops[i] - starts[i] + offsets[i + 1] - offsets[i]
    new_symbols = np.empty(new_offsets[-1], np.int32)
    for i in range(len(starts)):
        count = stops[i] - starts[i]
        for j in range(count):
            new_symbols[np.uint64(new_offsets[i] + j)] = history[np.uint64(starts[i] + j)]
        for j in range(offsets[i + 1] - offsets[i]):
            new_symbols[new_offsets[i] + count + j] = symbols[offsets[i] + j]
    return new_symbols, new_offsets


@inline
def update_flags(
    flags: Array, is_allowed: Array, history: Array, previous_span: tuple[int, int], span: tuple[int, int]
) -> bool:
    """Update `flags`, a copy of `is_allowed`, to exclude `span` of `history` instead of `previous_span`.

    Return whether `span` extends `previous_span`. That holds for consecutive prefixes of one sequence, so
    each of its symbols is marked only once.
    """
    is_extension = span[0] == previous_span[0] and span[1] >= previous_span[1]
    if not is_extension:
        for index in range(previous_span[0], previous_span[1]):
            if history[index] < len(flags):
                flags[history[index]] = is_allowed[history[index]]
    for index in range(previous_span[1] if is_extension else span[0], span[1]):
        if history[index] < len(flags):
            flags[history[index]] = False
    return is_extension


@kernel
def mask_disallowed(rows: Array, packed_output_mask: Packed, first_row: int) -> Array:
    """Return a copy of `rows` with NaN, which top-k ranks last, for each output that is not allowed.

    rows: (n, outputs) float32, probabilities.
    packed_output_mask: `rows[0]` corresponds to index `first_row` of `starts` and `stops`.
    """
    output_mask = OutputMask(*packed_output_mask)
    is_allowed = output_mask.outputs
    history = output_mask.seen
    starts = output_mask.starts
    stops = output_mask.stops
    bits = rows.view(np.int32)
    out = np.empty(rows.shape, np.int32)
    flags = is_allowed.copy()
    previous_span = (0, 0)
    for r in range(len(rows)):
        if len(starts):
            span = (starts[first_row + r], stops[first_row + r])
            update_flags(flags, is_allowed, history, previous_span, span)
            previous_span = span
        for j in range(rows.shape[1]):
            out[r, j] = bits[r, j] if flags[j] else -1
    return out.view(np.float32)


@kernel
def filter_rankings(
    longer_ids: Array, longer_probs: Array, packed_output_mask: Packed, ids: Array, probs: Array
) -> Array:
    """Write the first k allowed entries of each ranking. Return (rows,): whether the row has fewer than k.

    longer_ids, longer_probs: (rows, ranking length).
    ids, probs: (rows, k), receive the entries.
    """
    output_mask = OutputMask(*packed_output_mask)
    is_allowed = output_mask.outputs
    history = output_mask.seen
    starts = output_mask.starts
    stops = output_mask.stops
    is_short = np.empty(len(ids), np.bool_)
    flags = is_allowed.copy()
    previous_span = (0, 0)
    for r in range(len(ids)):
        if len(starts):
            span = (starts[r], stops[r])
            update_flags(flags, is_allowed, history, previous_span, span)
            previous_span = span
        filled_count = 0
        for j in range(longer_ids.shape[1]):
            if filled_count == ids.shape[1]:
                break
            symbol = longer_ids[r, j]
            ids[r, filled_count] = symbol
            probs[r, filled_count] = longer_probs[r, j]
            filled_count += flags[symbol]
        is_short[r] = filled_count < ids.shape[1]
    return is_short
