"""Extract the ids and the symbols from JSON Lines without nesting."""

import string

import numpy as np

from spicefast_kernels import Array, inline, kernel

SYMBOL_DELIMITER = 1
_QUOTE, _BACKSLASH, _COMMA, _COLON, _LINE_FEED = b'"\\,:\n'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"
_SPACE = 1
_UNQUOTED = 2
_QUOTE_OR_ESCAPE = 3
_BYTE_CLASSES = np.zeros(256, np.uint8)
_BYTE_CLASSES[list(b" \t\r")] = _SPACE
_BYTE_CLASSES[[_QUOTE, _BACKSLASH]] = _QUOTE_OR_ESCAPE
_BYTE_CLASSES[list(f"{string.ascii_letters}{string.digits}+-.".encode())] = _UNQUOTED


@inline
def _skip_spaces(text: Array, position: int) -> int:
    while _BYTE_CLASSES[text[np.uint64(position)]] == _SPACE:
        position += 1
    return position


@inline
def _skip_scalar(text: Array, position: int) -> int:
    """Return the end of the string, number or literal at `position`, or `position` if none starts there."""
    end = position
    if text[position] != _QUOTE:
        while _BYTE_CLASSES[text[np.uint64(end)]] == _UNQUOTED:
            end += 1
        return end
    end += 1
    while True:
        while _BYTE_CLASSES[text[np.uint64(end)]] != _QUOTE_OR_ESCAPE and text[np.uint64(end)] >= 32:
            end += 1
        if text[end] == _QUOTE:
            break
        if text[end] < 32 or text[end + 1] < 32:
            return position
        end += 2
    return end + 1


@inline
def _matches_key(text: Array, start: int, stop: int, key: Array) -> bool:
    is_equal = stop - start == len(key)
    for j in range(len(key) if is_equal else 0):
        is_equal &= text[np.uint64(start + j)] == key[j]
    return is_equal


@kernel
def extract_json_lists(
    text: Array, has_ids: bool, id_key: Array, list_key: Array, symbols: Array, ids: Array, offsets: Array
) -> tuple[int, int, int]:
    """Parse lines that are each a list of scalars, or an object of scalars with one such list at `list_key`.

    Return the number of lines, or -1 if any line has another form, and the bytes used in `symbols` and `ids`.

    text: (bytes,) uint8, ending with a line feed.
    id_key, list_key: 1-D uint8, the keys as JSON strings, with their quotes.
    symbols: (bytes,), receives each scalar verbatim, followed by `SYMBOL_DELIMITER`.
    ids: (bytes,), receives each id without its quotes, followed by a line feed.
    offsets: (at least lines + 1,), receives the index of each line's first symbol, and then the total.
    """
    position = line_count = symbol_bytes = id_bytes = symbol_count = 0
    offsets[0] = 0
    while position < len(text):
        position = _skip_spaces(text, position)
        if text[position] == _LINE_FEED:
            position += 1
            continue
        is_object = text[position] == _OPEN_OBJECT
        list_count = 0
        id_count = 0
        while True:
            is_id = False
            is_list = not is_object
            if is_object:
                start = _skip_spaces(text, position + 1)
                stop = _skip_scalar(text, start)
                position = _skip_spaces(text, stop)
                if text[start] != _QUOTE or text[position] != _COLON:
                    return -1, 0, 0
                is_id = has_ids and _matches_key(text, start, stop, id_key)
                is_list = _matches_key(text, start, stop, list_key)
                position = _skip_spaces(text, position + 1)
            if is_list:
                if text[position] != _OPEN_LIST:
                    return -1, 0, 0
                list_count += 1
                position = _skip_spaces(text, position + 1)
                has_more = text[position] != _CLOSE_LIST
                while has_more:
                    stop = _skip_scalar(text, position)
                    if stop == position:
                        return -1, 0, 0
                    for j in range(stop - position):
                        symbols[np.uint64(symbol_bytes + j)] = text[np.uint64(position + j)]
                    symbols[symbol_bytes + stop - position] = SYMBOL_DELIMITER
                    symbol_bytes = symbol_bytes + stop - position + 1
                    symbol_count = symbol_count + 1
                    position = _skip_spaces(text, stop)
                    has_more = text[position] == _COMMA
                    if has_more:
                        position = _skip_spaces(text, position + 1)
                if text[position] != _CLOSE_LIST:
                    return -1, 0, 0
                stop = position + 1
            else:
                stop = _skip_scalar(text, position)
                # Without `has_ids`, another key could be this line's id, so the line is rejected.
                if stop == position or not has_ids:
                    return -1, 0, 0
                if is_id:
                    is_string = text[position] == _QUOTE
                    for j in range(position + is_string, stop - is_string):
                        if text[j] == _BACKSLASH or not (is_string or 48 <= text[j] <= 57):
                            return -1, 0, 0
                        ids[id_bytes] = text[j]
                        id_bytes += 1
                    ids[id_bytes] = _LINE_FEED
                    id_bytes = id_bytes + 1
                    id_count = id_count + 1
            position = _skip_spaces(text, stop)
            if not is_object or text[position] != _COMMA:
                break
        if is_object:
            if text[position] != _CLOSE_OBJECT:
                return -1, 0, 0
            position = _skip_spaces(text, position + 1)
        if text[position] != _LINE_FEED or list_count != 1 or id_count != has_ids:
            return -1, 0, 0
        position = position + 1
        line_count = line_count + 1
        offsets[line_count] = symbol_count
    return line_count, symbol_bytes, id_bytes
