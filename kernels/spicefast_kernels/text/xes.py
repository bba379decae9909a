"""Find the attributes of an XES log's traces and events, without building its tree."""

import numpy as np

from spicefast_kernels import Array, inline, kernel

# The types of elements and of output rows.
OTHER, LOG, TRACE, EVENT, DEFAULTS, TRACE_DEFAULTS, NEW_TRACE, NEW_EVENT, ORPHAN_EVENT = range(9)
MAX_DEPTH = 256
_LESS, _GREATER, _SLASH, _EQUALS, _COLON, _BANG, _QUESTION, _DASH, _OPEN_BRACKET, _CLOSE_BRACKET = (
    b"<>/=:!?-[]"
)


def hash_name(text: bytes) -> int:
    """Return the hash that `scan_tags` computes for the name `text`."""
    return int.from_bytes(text, "big") if len(text) < 8 else int(_hash_bytes(np.frombuffer(text, np.uint8)))


_TRACE, _EVENT, _GLOBAL, _KEY, _VALUE, _SCOPE = map(hash_name, b"trace event global key value scope".split())


@inline
def _hash_span(text: Array, start: int, stop: int) -> int:
    """Hash `text[start:stop]`. The hash of up to seven bytes is their big-endian value."""
    total = np.uint64(0)
    for position in range(start, stop):
        total = (total << np.uint64(8) | np.uint64(text[position])) ^ (total >> np.uint64(56)) * np.uint64(
            0x9E3779B97F4A7C15
        )
    return np.int64(total)  # type: ignore[return-value]


@kernel
def _hash_bytes(text: Array) -> int:
    return _hash_span(text, 0, len(text))


@kernel
def _skip_markup(text: Array, position: int) -> int:
    """Skip a comment, CDATA, an instruction or a declaration. Return 0 if it does not end within `text`."""
    delimiter = text[position + 2]
    delimiter_count = 0
    end = 0
    if text[position + 1] == _QUESTION:
        delimiter = _QUESTION
        delimiter_count = 1
    elif delimiter in (_DASH, _OPEN_BRACKET):
        delimiter = _DASH if delimiter == _DASH else _CLOSE_BRACKET
        delimiter_count = 2
    for j in range(position + 3, len(text)):
        # A DOCTYPE's internal declarations follow a bracket, and are skipped one by one.
        if not delimiter_count and (text[j] == _GREATER or text[j] == _OPEN_BRACKET):
            end = j + 1
            break
        if text[j] == _GREATER and text[j - 1] == delimiter and text[j - delimiter_count] == delimiter:
            end = j + 1
            break
    return end


@kernel
def scan_tags(text: Array, open_tags: Array, depth: int, rows: Array) -> tuple[int, int, int]:
    """Scan the complete tags of `text`.

    Return the number of bytes consumed, the number of rows written, and the depth there, which is -1 if the
    XML is malformed.

    text: (bytes,) uint8.
    open_tags: (MAX_DEPTH + 1, 2), the name's hash and the type of each open element, in rows 1 to `depth`.
        Updated in place.
    rows: (capacity, 6), receives a row type, a key's hash, and the start and stop of the key and of the
        value. Each row takes a tag of at least 7 bytes, so `bytes // 7 + 1` rows are enough.
    """
    position = 0
    row_count = 0
    size = len(text)
    while True:
        while position < size and text[position] != _LESS:
            position += 1
        if position + 3 > size:
            return position, row_count, depth
        if text[position + 1] == _BANG or text[position + 1] == _QUESTION:
            end = _skip_markup(text, position)
            if end == 0:
                return position, row_count, depth
            position = end
            continue
        is_closing = text[position + 1] == _SLASH
        start = end = position + 1 + is_closing
        while end < size and text[end] > 32 and text[end] != _GREATER and text[end] != _SLASH:
            start = end + 1 if text[end] == _COLON else start
            end += 1
        name_hash = _hash_span(text, start, end)
        key_start = key_end = value_start = value_end = 0
        is_for_events = True
        while end < size and text[end] != _GREATER:
            if text[end] <= 32 or text[end] == _SLASH:
                end += 1
                continue
            start = end
            while end < size and text[end] > 32 and text[end] != _EQUALS:
                end += 1
            attribute_hash = _hash_span(text, start, end)
            while end < size and (text[end] <= 32 or text[end] == _EQUALS):
                end += 1
            if end == size:
                break
            quote = text[end]
            start = end + 1
            if quote != 34 and quote != 39:
                return position, row_count, -1
            end += 1
            while end < size and text[end] != quote:
                end += 1
            if attribute_hash == _KEY:
                key_start = start
                key_end = end
            elif attribute_hash == _VALUE:
                value_start = start
                value_end = end
            elif attribute_hash == _SCOPE:
                is_for_events = _hash_span(text, start, end) == _EVENT
            end += 1
        if end >= size:
            return position, row_count, depth
        if is_closing:
            if depth == 0 or open_tags[depth, 0] != name_hash:
                return position, row_count, -1
            position = end + 1
            depth = depth - 1
            continue
        parent_type = open_tags[depth, 1]
        element_type = OTHER
        row_type = OTHER
        if depth == 0:
            element_type = LOG
        elif parent_type == LOG and name_hash == _TRACE:
            element_type = TRACE
            row_type = NEW_TRACE
        elif parent_type == LOG and name_hash == _GLOBAL:
            element_type = DEFAULTS if is_for_events else TRACE_DEFAULTS
        elif parent_type == LOG and name_hash == _EVENT:
            row_type = ORPHAN_EVENT
        elif parent_type == TRACE and name_hash == _EVENT:
            element_type = EVENT
            row_type = NEW_EVENT
        elif parent_type > LOG and key_start and value_start:
            row_type = parent_type
        if row_type != OTHER:
            rows[row_count, 0], rows[row_count, 1] = row_type, _hash_span(text, key_start, key_end)
            rows[row_count, 2], rows[row_count, 3] = (
                (key_start, key_end) if key_start else (position, position)
            )
            rows[row_count, 4] = value_start
            rows[row_count, 5] = value_end
            row_count += 1
        if text[end - 1] != _SLASH:
            if depth == MAX_DEPTH:
                return position, row_count, -1
            depth += 1
            open_tags[depth, 0] = name_hash
            open_tags[depth, 1] = element_type
        position = end + 1


@kernel
def join_values(text: Array, starts: Array, stops: Array) -> Array:
    """Return 1-D uint8: the spans, separated by line feeds. As in XML, a line end or tab becomes a space.

    text: (bytes,) uint8.
    starts, stops: (spans,), the bounds of each span in `text`.
    """
    out = np.empty((stops - starts + 1).sum(), np.uint8)
    out_position = 0
    for i in range(len(starts)):
        for position in range(starts[i], stops[i]):
            out[out_position] = max(text[position], 32)
            out_position += 1
        out[out_position] = 10
        out_position += 1
    return out[:-1]
