"""Split lines into tokens, and assign an id to each distinct token."""

import numpy as np

from spicefast_kernels import Array, kernel

TOKEN_BYTE, SEPARATOR, LINE_END = range(3)
# Tokens of up to this many bytes have distinct hashes, so their bytes need no comparison.
_MAX_EXACT_HASH_BYTES = 7


def intern_tokens(
    text: Array, byte_classes: Array, symbols: Array, offsets: Array, max_distinct: int
) -> tuple[int, int, bytes] | None:
    """Run `split_tokens` with a large enough hash table. Return None above `max_distinct` distinct tokens.

    Otherwise return the numbers of sequences and of line feeds, and the distinct tokens, one on each line.
    """
    # Most texts have few distinct tokens, and a small table stays in the cache.
    for capacity in min(1 << 12, max_distinct), min(len(symbols), max_distinct):
        slots = np.zeros(2 << (capacity - 1).bit_length(), np.int32)
        distinct_tokens = np.empty((capacity, 3), np.uint64)
        sequence_count, line_feeds, distinct_count = split_tokens(
            text, byte_classes, slots, symbols, offsets, distinct_tokens
        )
        if distinct_count >= 0:
            return sequence_count, line_feeds, _join_tokens(text, distinct_tokens[:distinct_count]).tobytes()
    return None


@kernel
def split_tokens(
    text: Array, byte_classes: Array, slots: Array, symbols: Array, offsets: Array, distinct_tokens: Array
) -> tuple[int, int, int]:
    """Tokenise one sequence per line, skipping lines without a token.

    Return the numbers of sequences, of line feeds, and of distinct tokens, or -1 if that exceeds `capacity`.

    text: (bytes,) uint8, ending with a byte of class `LINE_END`.
    byte_classes: (256,), each byte's class: `TOKEN_BYTE`, `SEPARATOR` or `LINE_END`.
    slots: 1-D, a zeroed hash table whose length is a power of two above `capacity`.
    symbols: (at least tokens,), receives the token ids.
    offsets: (at least sequences + 1,), receives the start of each sequence, and then the total.
    distinct_tokens: (capacity, 3), receives each distinct token's hash, start and length.
    """
    zero = np.uint64(0)
    one = np.uint64(1)
    position = zero
    size = np.uint64(len(text))
    mask = np.uint64(len(slots) - 1)
    symbol_count = zero
    sequence_count = 0
    distinct_count = 0
    line_feeds = 0
    offsets[0] = 0
    while position < size:
        start = position
        key = zero
        byte_class = byte_classes[text[position]]
        while byte_class == TOKEN_BYTE:
            key = key * np.uint64(257) + np.uint64(text[position]) + one
            position += one
            byte_class = byte_classes[text[position]]
        if position > start:
            length = position - start
            slot = (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40) & mask
            while slots[slot]:
                token_id = np.uint64(slots[slot] - 1)
                if distinct_tokens[token_id, 0] == key and distinct_tokens[token_id, 2] == length:
                    other_start = distinct_tokens[token_id, 1]
                    difference = 0
                    for j in range(length if length > _MAX_EXACT_HASH_BYTES else zero):
                        difference |= text[start + j] ^ text[other_start + j]
                    if not difference:
                        break
                slot = (slot + one) & mask
            if not slots[slot]:
                if distinct_count == len(distinct_tokens):
                    return sequence_count, line_feeds, -1
                distinct_tokens[distinct_count, 0] = key
                distinct_tokens[distinct_count, 1] = start
                distinct_tokens[distinct_count, 2] = length
                distinct_count += 1
                slots[slot] = distinct_count
            symbols[symbol_count] = slots[slot] - 1
            symbol_count += one
        if byte_class == LINE_END:
            line_feeds += text[position] == 10
            if np.int64(symbol_count) > offsets[sequence_count]:
                sequence_count += 1
                offsets[sequence_count] = symbol_count
        position += one
    return sequence_count, line_feeds, distinct_count


@kernel
def _join_tokens(text: Array, distinct_tokens: Array) -> Array:
    """Return the tokens in the rows of `distinct_tokens`, each followed by a line feed."""
    size = 0
    for row in range(len(distinct_tokens)):
        size += np.int64(distinct_tokens[row, 2]) + 1  # type: ignore[assignment]
    out = np.empty(size, np.uint8)
    out_position = 0
    for row in range(len(distinct_tokens)):
        for position in range(distinct_tokens[row, 1], distinct_tokens[row, 1] + distinct_tokens[row, 2]):
            out[out_position] = text[position]
            out_position += 1
        out[out_position] = 10
        out_position += 1
    return out
