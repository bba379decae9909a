"""Compute edit distances, and select the sequence of a group that is closest to the others."""

import numpy as np

from spicefast_kernels import Array, inline, kernel

_ONE = np.uint64(1)
_TOP_BIT = np.uint64(63)
MAX_COMPARED_LENGTH = 1024
"""Past this many symbols `find_medoids` compares only lengths, because edit distance takes quadratic time."""


@inline
def _compute_edit_distance(
    masks: Array, length: int, symbols: Array, start: int, stop: int, scratch: Array
) -> int:
    """Hyyrö's bit-parallel edit distance, in which transposing adjacent symbols is one edit.

    `masks[symbol]` has a bit for each position of the symbol in a pattern of `length`, 64 to a word.
    """
    word_count = (length + 63) >> 6
    last_bit = np.uint64((length - 1) & 63)
    distance = length
    for word in range(word_count):
        scratch[word, 0] = ~np.uint64(0)
        scratch[word, 1] = 0
        scratch[word, 2] = 0
        scratch[word, 3] = 0
    for position in range(start, stop):
        symbol = np.uint64(symbols[np.uint64(position)])
        carried_up = _ONE
        carried_down = np.uint64(0)
        carried_swap = np.uint64(0)
        for word in range(np.uint64(word_count)):
            vertical_up = scratch[word, 0]
            vertical_down = scratch[word, 1]
            diagonal_zero = scratch[word, 2]
            previous_matches = scratch[word, 3]
            matches = masks[symbol, word]
            swaps = ~diagonal_zero & matches
            equal = matches | carried_down
            diagonal_zero = (
                (((equal & vertical_up) + vertical_up) ^ vertical_up)
                | equal
                | vertical_down
                | (swaps << _ONE | carried_swap) & previous_matches
            )
            up = vertical_down | ~(diagonal_zero | vertical_up)
            down = diagonal_zero & vertical_up
            shifted_up = up << _ONE | carried_up
            shifted_down = down << _ONE | carried_down
            carried_up = up >> _TOP_BIT
            carried_down = down >> _TOP_BIT
            carried_swap = swaps >> _TOP_BIT
            scratch[word, 0] = shifted_down | ~(diagonal_zero | shifted_up)
            scratch[word, 1] = shifted_up & diagonal_zero
            scratch[word, 2] = diagonal_zero
            scratch[word, 3] = matches
        distance += np.int64(up >> last_bit & _ONE) - np.int64(down >> last_bit & _ONE)  # type: ignore[assignment]
    return distance


@inline
def _toggle_pattern_bits(masks: Array, symbols: Array, start: int, length: int) -> None:
    """Set a pattern's bits, or clear them again."""
    for j in range(length):
        masks[symbols[start + j], j >> 6] ^= _ONE << np.uint64(j & 63)


@kernel
def compute_edit_distances(symbols: Array, offsets: Array, alphabet_size: int) -> Array:
    """Return (pairs,): the edit distance of sequences `i` and `pairs + i`, divided by the longer length.

    The sequences of the first half must not be empty.

    symbols: (total_length,), the symbol ids of all sequences, concatenated. Each is below `alphabet_size`.
    offsets: (2 * pairs + 1,), the start of each sequence in `symbols`.
    """
    lengths = offsets[1:] - offsets[:-1]
    pair_count = (len(offsets) - 1) // 2
    word_count = (lengths.max() + 63) >> 6
    masks = np.zeros((alphabet_size, word_count), np.uint64)
    scratch = np.empty((word_count, 4), np.uint64)
    out = np.empty(pair_count)
    for i in range(pair_count):
        _toggle_pattern_bits(masks, symbols, offsets[i], lengths[i])
        edits = _compute_edit_distance(
            masks, lengths[i], symbols, offsets[pair_count + i], offsets[pair_count + i + 1], scratch
        )
        out[i] = edits / max(lengths[i], lengths[pair_count + i])
        _toggle_pattern_bits(masks, symbols, offsets[i], lengths[i])
    return out


@kernel
def find_medoids(symbols: Array, offsets: Array, group_size: int, alphabet_size: int) -> Array:
    """Return (groups,): the index of the medoid of each `group_size` consecutive sequences.

    The medoid has the minimum sum of edit distances to the others, each divided by the longer length of the
    pair. Among ties, the lowest index is selected.

    symbols: (total_length,), the symbol ids of all sequences, concatenated. Each is below `alphabet_size`.
    offsets: (groups * group_size + 1,), the start of each sequence in `symbols`.
    """
    lengths = offsets[1:] - offsets[:-1]
    word_count = (min(lengths.max(), MAX_COMPARED_LENGTH) + 63) >> 6 if len(lengths) else 0
    masks = np.zeros((alphabet_size, word_count), np.uint64)
    scratch = np.empty((word_count, 4), np.uint64)
    out = np.empty(len(lengths) // group_size, np.int64)
    totals = np.empty(group_size)
    multiplicities = np.empty(group_size)
    for group in range(len(out)):
        # Longest first, because a comparison takes a step for each symbol of the later sequence.
        order = group * group_size + np.argsort(
            -lengths[group * group_size : (group + 1) * group_size], kind="mergesort"
        )
        distinct_count = 0
        for i in order.copy():
            duplicate = distinct_count - 1
            while duplicate >= 0 and lengths[order[duplicate]] == lengths[i]:
                j = 0
                while j < lengths[i] and symbols[offsets[i] + j] == symbols[offsets[order[duplicate]] + j]:
                    j += 1
                if j == lengths[i]:
                    break
                duplicate -= 1
            if duplicate >= 0 and lengths[order[duplicate]] == lengths[i]:
                multiplicities[duplicate] += 1
            else:
                order[distinct_count] = i
                multiplicities[distinct_count] = 1
                totals[distinct_count] = 0
                distinct_count = distinct_count + 1
        for a in range(distinct_count - 1):
            start = offsets[order[a]]
            length = lengths[order[a]]
            compared_length = min(length, MAX_COMPARED_LENGTH)
            _toggle_pattern_bits(masks, symbols, start, compared_length)
            for b in range(a + 1, distinct_count):
                other_start = offsets[order[b]]
                other_compared = min(lengths[order[b]], MAX_COMPARED_LENGTH)
                edits = _compute_edit_distance(
                    masks, compared_length, symbols, other_start, other_start + other_compared, scratch
                )
                edits += (length - compared_length) - (lengths[order[b]] - other_compared)
                distance = edits / length
                totals[a] += distance * multiplicities[b]
                totals[b] += distance * multiplicities[a]
            _toggle_pattern_bits(masks, symbols, start, compared_length)
        out[group] = order[:distinct_count][
            totals[:distinct_count] <= totals[:distinct_count].min() + 1e-9
        ].min()
    return out
