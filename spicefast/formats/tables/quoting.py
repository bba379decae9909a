"""Rewrite the quotes of delimited text into the strict form that Polars parses."""

import re
from functools import cache

import numpy as np

_QUOTE = ord('"')
_LINE_FEED = ord("\n")


class UnclosedQuote(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


def count_byte(text: bytes, byte: bytes) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(byte))) if byte in text else 0


def normalize_quotes(text: bytes, separator: bytes) -> bytes:
    """Drop the spaces around quoted cells, and quote the cells whose quotes are part of their text.

    `text` ends with a line end. Many programs write TSV with no quoting, so there a quote that would take in
    the rows below it, or that is not closed, is text too. Elsewhere, it raises UnclosedQuote.
    """
    if b'"' not in text or _is_strict(text, separator):
        return text

    def rewrite_cell(cell: re.Match[bytes]) -> bytes:
        if cell["quoted"] is not None:
            return b'"%s"' % cell["quoted"]
        if cell["escaped"] is not None:
            return b'"%s"' % cell["escaped"].replace(b'\\"', b'""')
        if cell["bare"].startswith(b'"') and separator != b"\t":
            raise UnclosedQuote(cell.start())
        return b'"%s"' % cell["bare"].replace(b'"', b'""')

    return _compile_cell_pattern(separator).sub(rewrite_cell, text)


def _is_strict(text: bytes, separator: bytes) -> bool:
    characters = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(characters == _QUOTE)
    if len(quotes) % 2:
        return False
    neighbours = characters[quotes[::2] - 1].tobytes() + characters[quotes[1::2] + 1].tobytes()
    if neighbours.translate(None, separator + b'"\r\n'):
        return False
    # A line feed after an odd number of quotes is inside a cell.
    return separator != b"\t" or not (quotes.searchsorted(np.flatnonzero(characters == _LINE_FEED)) % 2).any()


@cache
def _compile_cell_pattern(separator: bytes) -> re.Pattern[bytes]:
    ends = re.escape(separator) + rb"\r\n"
    content = rb'(?:[^"\n]|"")*+|(?:[^"\t]|"")*+' if separator == b"\t" else rb'(?:[^"]|"")*+'
    quoted = rb'"(?:(?P<quoted>%s)|(?P<escaped>(?:\\"|[^"\n])*+))" *(?=[%s])' % (content, ends)
    bare = rb'(?P<bare>[^%s"]*+"[^%s]*)' % (ends, ends)
    return re.compile(rb"(?<![^%s]) *+(?:%s|%s)" % (ends, quoted, bare))
