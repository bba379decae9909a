"""Parse the `length s1 ... sn` lines of a SPiCe file."""

import numpy as np

from spicefast_kernels import Array, kernel

SEPARATORS = b" \t,;"
MAX_SYMBOL = 2**31 - 1

# A digit's class is its value.
_SEPARATOR = 16
_LINE_END = 32
_OTHER = 64
_BYTE_CLASSES = np.full(256, _OTHER, np.uint8)
_BYTE_CLASSES[list(b"0123456789")] = range(10)
_BYTE_CLASSES[list(SEPARATORS)] = _SEPARATOR
_BYTE_CLASSES[list(b"\r\n")] = _LINE_END


@kernel
def parse_lines(text: Array, symbols: Array, offsets: Array) -> tuple[int, int, int]:
    """Parse one sequence per line, skipping blank lines.

    Return the number of sequences, the number of line feeds, and the position of the first malformed line
    or -1.

    text: (bytes,) uint8, ending with a line end.
    symbols: (at least bytes // 2 + 2,), receives the symbols of all sequences, concatenated.
    offsets: (at least bytes // 2 + 2,), receives the start of each sequence, and then the total.
    """
    # Unsigned indices avoid Numba's check for negative indices.
    zero = np.uint64(0)
    one = np.uint64(1)
    ten = np.uint64(10)
    position = zero
    symbol_count = zero
    size = np.uint64(len(text))
    sequence_count = line_feeds = 0
    offsets[0] = 0
    while position < size:
        byte_class = np.uint64(_BYTE_CLASSES[text[position]])
        if byte_class in (_SEPARATOR, _LINE_END):
            line_feeds += text[position] == 10
            position += one
            continue
        line_start = position
        declared_length = zero
        bits = zero
        while byte_class < ten:
            declared_length = declared_length * ten + byte_class
            bits |= declared_length
            position += one
            byte_class = np.uint64(_BYTE_CLASSES[text[position]])
        # Numbers vary in width, so a branch on each number's end would be mispredicted.
        value = zero
        in_number = zero
        start = symbol_count
        while byte_class < _LINE_END:
            digit = np.uint64(byte_class < ten)
            symbols[symbol_count] = value
            symbol_count += in_number & (digit ^ one)
            value = (value * ten + byte_class) & (zero - digit)
            bits |= value
            in_number = digit
            position += one
            byte_class = np.uint64(_BYTE_CLASSES[text[position]])
        symbols[symbol_count] = value
        symbol_count += in_number
        if byte_class == _OTHER or bits > MAX_SYMBOL or symbol_count - start != declared_length:
            return sequence_count, line_feeds, np.int64(line_start)  # type: ignore[return-value]
        sequence_count += 1
        offsets[sequence_count] = symbol_count
    return sequence_count, line_feeds, -1
