"""Escape user-provided text for CSV, JSON and terminal output."""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

# A spreadsheet evaluates a cell that starts like a formula, unless it is a number or follows an apostrophe.
_FORMULA = re.compile(r"(?![-+]?[0-9]+(\.[0-9]+)?\Z)'*\s*[-+=@\t\r]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
_PLAIN = re.compile(r"\w[\w .:/+-]*")
_PLAIN_BYTES = string.ascii_letters.encode() + string.digits.encode() + b"_ .:/+-"
_POSSIBLE_FORMULA = re.compile(rb"\n[ +-]")


def encode_csv_cells(texts: Sequence[str], is_terminal: bool) -> list[str]:
    # Fast path: checking the joined texts is much faster than checking each one.
    joined = "\n".join(["", *texts]).encode(errors="replace")
    if len(joined.translate(None, _PLAIN_BYTES)) == len(texts) and not _POSSIBLE_FORMULA.search(joined):
        return list(texts)
    return [text if _PLAIN.fullmatch(text) else _encode_csv_cell(text, is_terminal) for text in texts]


def _encode_csv_cell(text: str, is_terminal: bool) -> str:
    if is_terminal:
        text = escape_control_characters(text)
    if _FORMULA.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def remove_formula_guards(texts: Sequence[Any]) -> list[Any]:
    """Remove the apostrophe that the CSV writer prepends to a cell that looks like a formula."""
    return [text[1:] if text[:1] == "'" and _FORMULA.match(text, 1) else text for text in texts]


def escape_control_characters(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def encode_json_item_in_csv(value: Any) -> str:
    """Encode an item of a JSON array inside a quoted CSV cell. Printable non-ASCII text is not escaped."""
    text = str(value)
    return (text if type(value) is int else json.dumps(text, ensure_ascii=not text.isprintable())).replace(
        '"', '""'
    )


def encode_json_values(values: Sequence[Any]) -> list[str]:
    """Encode integers as JSON numbers, None as null, and every other value as a string."""
    encode_string = json.encoder.encode_basestring_ascii
    return ["null" if x is None else str(x) if type(x) is int else encode_string(str(x)) for x in values]
