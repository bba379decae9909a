"""Assign consecutive codes to distinct strings, over many batches."""

from typing import NamedTuple

import numpy as np

from spicefast_kernels import Array, kernel


class InternTable(NamedTuple):
    slots: Array
    """(a power of two,) int32, an open-addressing hash table of code + 1, with 0 for an empty slot."""
    hashes: Array
    """(capacity,) uint64, by code."""
    offsets: Array
    """(capacity + 1,) int64, the start of each code's string in `text`."""
    text: Array
    """(bytes,) uint8."""


class StringInterner:
    def __init__(self) -> None:
        self.count = 0
        self._table = InternTable(
            np.zeros(2, np.int32), np.zeros(1, np.uint64), np.zeros(2, np.int64), np.zeros(0, np.uint8)
        )

    def add(self, text: Array, lengths: Array, hashes: Array) -> tuple[Array, Array]:
        """Return each string's code, in order of first occurrence, and the indices of the new strings.

        text: (bytes,) uint8, the concatenated strings.
        lengths: (strings,) uint32, in bytes.
        hashes: (strings,) uint64. Equal strings must have equal hashes.
        """
        codes = np.empty(len(lengths), np.int32)
        new_rows = np.empty(len(lengths), np.uint32)
        first_code = self.count
        row = 0
        start = 0
        while True:
            row, start, self.count = _intern_strings(
                text, lengths, hashes, self._table, row, start, self.count, codes, new_rows, first_code
            )
            if row == len(lengths):
                return codes, new_rows[: self.count - first_code]
            self._grow(int(lengths[row]))

    def _grow(self, extra_bytes: int) -> None:
        """Make room for one more string of `extra_bytes`."""
        table = self._table
        if table.offsets[self.count] + extra_bytes > len(table.text):
            table = table._replace(text=np.pad(table.text, (0, len(table.text) + extra_bytes)))
        if self.count == len(table.hashes):
            slots = np.zeros(4 * self.count, np.int32)
            _rehash(table.hashes, slots)
            padding = 0, self.count
            table = InternTable(
                slots, np.pad(table.hashes, padding), np.pad(table.offsets, padding), table.text
            )
        self._table = table


@kernel
def _rehash(hashes: Array, slots: Array) -> None:
    mask = len(slots) - 1
    for code in range(len(hashes)):
        slot = np.int64(hashes[code]) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = code + 1


@kernel
def _intern_strings(
    text: Array,
    lengths: Array,
    hashes: Array,
    table: InternTable,
    first_row: int,
    start: int,
    count: int,
    codes: Array,
    new_rows: Array,
    first_code: int,
) -> tuple[int, int, int]:
    """Encode the strings from `first_row`, which is at `start` in `text`, until they end or `table` is full.

    Return the next row, its start, and the new `count` of codes.

    codes: (strings,), receives each string's code.
    new_rows: (strings,), receives the first row of each code from `first_code` on.
    """
    mask = len(table.slots) - 1
    for row in range(first_row, len(lengths)):
        length = np.int64(lengths[row])
        slot = np.int64(hashes[row]) & mask
        while table.slots[slot]:
            code = table.slots[slot] - 1
            offset = table.offsets[code]
            if table.hashes[code] == hashes[row] and table.offsets[code + 1] - offset == length:
                difference = 0
                for index in range(length):
                    difference |= text[np.uint64(start + index)] ^ table.text[np.uint64(offset + index)]
                if not difference:
                    break
            slot = (slot + 1) & mask
        if not table.slots[slot]:
            offset = table.offsets[count]
            if count == len(table.hashes) or offset + length > len(table.text):
                return row, start, count
            for index in range(length):
                table.text[offset + index] = text[start + index]
            table.offsets[count + 1] = offset + length
            table.hashes[count] = hashes[row]
            new_rows[count - first_code] = row
            count += 1
            table.slots[slot] = count
        codes[row] = table.slots[slot] - 1
        start += int(length)
    return len(lengths), start, count
