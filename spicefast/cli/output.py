"""Format log messages and metadata for the terminal."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from spicefast.formats.cells import escape_control_characters

_MAX_LABELS = 12


class NoticeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


def print_metadata(metadata: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metadata, default=str))
        return
    rows = list(_format_rows(metadata))
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        print(escape_control_characters(f"{name:<{width}}  {text}".rstrip()))


def _format_rows(metadata: Mapping[str, Any], indent: str = "") -> Iterator[tuple[str, str]]:
    for name, value in metadata.items():
        title = indent + name.replace("_", " ")
        if name == "last_activities":
            yield title, ", ".join(f"{label!r} in {count:,}" for label, count in value.items())
        elif not isinstance(value, Mapping):
            yield title, _format_value(name, value)
        elif value:
            yield title, ""
            yield from _format_rows(value, f"{indent}  ")


def _format_value(name: str, value: Any) -> str:
    if name == "labels" and len(value) > _MAX_LABELS:
        return f"{value[:_MAX_LABELS]} and {len(value) - _MAX_LABELS:,} more"
    if name == "attributes":
        return f"{value}, which --use can name"
    if name == "separator":
        return repr(value)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
