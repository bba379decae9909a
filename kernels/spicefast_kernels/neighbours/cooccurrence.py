"""Count item co-occurrences, and keep each item's strongest neighbours.

`text` is the sequences with EOS before and after each. A table is a CSR matrix of these arrays:

starts: (inputs + 1,). Item `i` has the entries from `starts[i]` to `starts[i + 1]`, the strongest first.
    The row of EOS is for the start of a sequence.
neighbours: (entries,), item ids.
strengths: (entries, CHANNELS) uint8. Each byte is a float with three bits of mantissa.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.simd import bitcast, load, maximum, minimum, prefetch, reduce_sum, store, zero_extend

# The channels: the neighbour is the next item, within `SHORT_RANGE` after, within `SHORT_RANGE` before, or
# within `LONG_RANGE` on either side. Then two-hop paths over `AFTER` plus `BEFORE`, over `NEAR`, and over
# `AFTER`. The last channel is a weighted sum of the others.
NEXT, AFTER, BEFORE, NEAR, TWO_HOP_SHORT, TWO_HOP_NEAR, TWO_HOP_AFTER, OVERALL, CHANNELS = range(9)
SHORT_RANGE = 10
LONG_RANGE = 32
# Counts are divided by powers of both items' total counts. The pseudocount damps rare items.
ITEM_COUNT_POWER = 0.6
NEIGHBOUR_COUNT_POWER = 0.5
PSEUDOCOUNT = 8
# A co-occurrence is weaker evidence in a long sequence.
LENGTH_POWER = 0.75
CHANNEL_WEIGHTS = np.array([0, 1, 0.5, 1, 3, 3, 0, 0], np.float32)

_DROPPED_BITS = 20
_CODE_OFFSET = 816
STRENGTH_VALUES = ((np.arange(256, dtype=np.int32) + _CODE_OFFSET) << _DROPPED_BITS).view(np.float32)
"""The value that each byte encodes, from 3e-8 to 120."""
_PREFETCH_DISTANCE = 8


class _RowBuffers(NamedTuple):
    """The scratch space for one item's row."""

    slots: Array
    ids: Array
    sums: Array


class TableRows(NamedTuple):
    """A block of rows of fixed width, of which the first `sizes` entries are used."""

    sizes: Array
    neighbours: Array
    strengths: Array


class CooccurrenceTable(NamedTuple):
    """The rows of all items, in CSR form."""

    starts: Array
    neighbours: Array
    strengths: Array


@inline
def decode_strengths(strengths: Array, entry: int) -> Any:
    codes = zero_extend(load(strengths, entry * CHANNELS, CHANNELS))
    return bitcast((codes + _CODE_OFFSET) * (1 << _DROPPED_BITS))


@kernel
def index_occurrences(text: Array, starts: Array) -> Array:
    """Return (positions - 1,): every position of `text` except the last, grouped by item.

    text: (positions,), item ids.
    starts: (inputs + 1,), the start of each item's group in the result.
    """
    order = np.empty(len(text) - 1, np.int64)
    next_indices = starts.copy()
    for position in range(len(order)):
        order[next_indices[text[position]]] = position
        next_indices[text[position]] += 1
    return order


@kernel
def _allocate_row(item_count: int) -> _RowBuffers:
    """Return each item's slot, and each slot's item and channel sums. Slot 0 means no item."""
    return _RowBuffers(
        np.zeros(item_count, np.int32),
        np.empty(item_count + 1, np.int32),
        np.empty((item_count + 1, CHANNELS), np.float32),
    )


@kernel
def _write_strongest_entries(
    row: _RowBuffers, slot_count: int, item_weights: Array, neighbours: Array, strengths: Array
) -> int:
    """Write the row's strongest entries, clear its slots, and return how many there are."""
    slots = row.slots
    ids = row.ids
    sums = row.sums
    keys = np.empty(slot_count - 1, np.int64)
    bits = sums.view(np.int32)
    for slot in range(1, slot_count):
        weighted = reduce_sum(load(sums, slot * CHANNELS, CHANNELS) * load(CHANNEL_WEIGHTS, 0, CHANNELS))
        sums[slot, OVERALL] = weighted * item_weights[ids[slot]]
        slots[ids[slot]] = 0
        keys[slot - 1] = slot - (np.int64(bits[slot, OVERALL]) << 32)
    size = min(len(keys), len(neighbours))
    sorted_keys = np.sort(np.partition(keys, size)[:size] if size < len(keys) else keys)
    for n in range(size):
        slot = sorted_keys[n] & 0xFFFFFFFF
        rounded = bitcast(load(sums, slot * CHANNELS, CHANNELS)) + (1 << _DROPPED_BITS - 1)
        neighbours[n] = ids[slot]
        store(strengths, n * CHANNELS, minimum(maximum((rounded >> _DROPPED_BITS) - _CODE_OFFSET, 0), 255))
    return size


@kernel
def count_direct_neighbours(
    text: Array, starts: Array, order: Array, first_item: int, out: TableRows
) -> None:
    """Write the rows of consecutive items from `first_item`, with the first four channels and `OVERALL`.

    text: (positions,), item ids.
    starts: (inputs + 1,), the start of each item's group in `order`.
    order: (positions - 1,), from `index_occurrences`.
    out: sizes (rows,), neighbours (rows, width) and strengths (rows, width, CHANNELS). Row `r` receives
        `sizes[r]` entries.
    """
    sizes = out.sizes
    neighbours = out.neighbours
    strengths = out.strengths
    eos_id = text[0]
    row = _allocate_row(len(starts))
    slots = row.slots
    ids = row.ids
    sums = row.sums
    item_weights = np.ones(len(starts), np.float32)
    # The position at which each neighbour was last counted for `AFTER`, `BEFORE` and `NEAR`.
    last_counted = np.empty((len(ids), 3), np.int64)
    for item in range(first_item, first_item + len(sizes)):
        slot_count = 1
        for n in range(starts[item], starts[item + 1]):
            prefetch(text, order[min(n + _PREFETCH_DISTANCE, len(order) - 1)])
            position = order[n]
            first = order[n]
            last = order[n]
            while item != eos_id and position - first < LONG_RANGE and text[first - 1] != eos_id:
                first -= 1
            while last - position < LONG_RANGE and text[last + 1] != eos_id:
                last += 1
            length_weight = np.float32((last - first + 1.0) ** -LENGTH_POWER)
            for side in range(2):
                for distance in range(1, 1 + (position - first if side else last - position)):
                    neighbour = text[position - distance if side else position + distance]
                    if not slots[neighbour]:
                        slots[neighbour] = slot_count
                        ids[slot_count] = neighbour
                        sums[slot_count] = 0
                        last_counted[slot_count] = -1
                        slot_count += 1
                    slot = slots[neighbour]
                    # A repeated neighbour counts once, at its nearest occurrence.
                    if last_counted[slot, 2] < first:
                        last_counted[slot, 2] = position
                        sums[slot, NEAR] += length_weight
                    if last_counted[slot, side] != position and distance <= SHORT_RANGE:
                        last_counted[slot, side] = position
                        sums[slot, AFTER + side] += 1 / distance
                        sums[slot, NEXT] += distance == 1 and not side
        item_scale = (starts[item + 1] - starts[item] + PSEUDOCOUNT) ** -ITEM_COUNT_POWER
        for slot in range(1, slot_count):
            scale = (
                item_scale
                * (starts[ids[slot] + 1] - starts[ids[slot]] + PSEUDOCOUNT) ** -NEIGHBOUR_COUNT_POWER
            )
            store(sums, slot * CHANNELS, load(sums, slot * CHANNELS, CHANNELS) * scale)
        sizes[item - first_item] = _write_strongest_entries(
            row, slot_count, item_weights, neighbours[item - first_item], strengths[item - first_item]
        )


@kernel
def count_two_hop_neighbours(
    table: CooccurrenceTable,
    max_expanded: int,
    item_weights: Array,
    first_item: int,
    out: TableRows,
) -> None:
    """Write the rows of consecutive items from `first_item`, with all channels.

    Each hop follows only the `max_expanded` strongest entries of a row.

    table: the rows of `count_direct_neighbours`, in the form of the module's docstring.
    item_weights: (inputs,). An entry's overall strength is multiplied by its neighbour's weight.
    out: sizes (rows,), neighbours (rows, width) and strengths (rows, width, CHANNELS). Row `r` receives
        `sizes[r]` entries.
    """
    starts = table.starts
    direct_neighbours = table.neighbours
    codes = table.strengths
    sizes = out.sizes
    neighbours = out.neighbours
    strengths = out.strengths
    row = _allocate_row(len(starts))
    slots = row.slots
    ids = row.ids
    sums = row.sums
    for item in range(first_item, first_item + len(sizes)):
        first_entry = starts[item]
        slot_count = starts[item + 1] - starts[item] + 1
        for slot in range(1, slot_count):
            slots[direct_neighbours[first_entry + slot - 1]], ids[slot] = (
                slot,
                direct_neighbours[first_entry + slot - 1],
            )
            store(sums, slot * CHANNELS, decode_strengths(codes, first_entry + slot - 1))
        for entry in range(first_entry, min(first_entry + max_expanded, starts[item + 1])):
            prefetch_entry = starts[direct_neighbours[min(entry + 2, len(direct_neighbours) - 1)]]
            prefetch(direct_neighbours, prefetch_entry)
            prefetch(codes, prefetch_entry * CHANNELS)
            intermediate = direct_neighbours[entry]
            if intermediate == item:
                continue
            after = STRENGTH_VALUES[codes[entry, AFTER]]
            near = STRENGTH_VALUES[codes[entry, NEAR]]
            short_range = after + STRENGTH_VALUES[codes[entry, BEFORE]]
            for second_entry in range(
                starts[intermediate], min(starts[intermediate] + max_expanded, starts[intermediate + 1])
            ):
                neighbour = direct_neighbours[second_entry]
                if neighbour == intermediate:
                    continue
                if not slots[neighbour]:
                    slots[neighbour] = slot_count
                    ids[slot_count] = neighbour
                    sums[slot_count] = 0
                    slot_count += 1
                slot = slots[neighbour]
                second_after = STRENGTH_VALUES[codes[second_entry, AFTER]]
                sums[slot, TWO_HOP_SHORT] += short_range * (
                    second_after + STRENGTH_VALUES[codes[second_entry, BEFORE]]
                )
                sums[slot, TWO_HOP_NEAR] += near * STRENGTH_VALUES[codes[second_entry, NEAR]]
                sums[slot, TWO_HOP_AFTER] += after * second_after
        sizes[item - first_item] = _write_strongest_entries(
            row, slot_count, item_weights, neighbours[item - first_item], strengths[item - first_item]
        )
