"""XES event logs."""

import html
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np

from spicefast.data.columns import warn_missing_column
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.ambiguity import format_alternatives
from spicefast.formats.context import ReadContext
from spicefast.formats.source import NOT_UTF8_MESSAGE, Source, quote_excerpt
from spicefast.formats.tables import names as roles
from spicefast.formats.tables.table_source import SAMPLE_ROWS, Chunk, TableSource
from spicefast.formats.tables.xes_writer import NAME_KEY, NOT_XML
from spicefast.formats.tables.xes_writer import write as write
from spicefast.parallel.forks import require_polars
from spicefast_kernels import Array
from spicefast_kernels.text import xes

if TYPE_CHECKING:
    import polars as pl

_log = logging.getLogger(__name__)
_XML_START = re.compile(rb"\s*<(\?xml|!--|!DOCTYPE|(\w+:)?log\b)")
_ENTITY = re.compile(r"&(#\d{1,7}|#x[0-9a-fA-F]{1,6}|amp|lt|gt|quot|apos);")
_BLOCK_BYTES = 1 << 21
_MAX_TRACE_BYTES = 1 << 30


class _Block(NamedTuple):
    """Whole traces, with the kernel's rows for them."""

    text: bytes
    rows: Array
    line: int

    def get_values(self, rows: Array, start: int = 4) -> list[str]:
        """Return those rows' values, or with a `start` of 2 their keys."""
        if not len(rows):
            return []
        joined = xes.join_values(
            np.frombuffer(self.text, np.uint8), rows[:, start].copy(), rows[:, start + 1].copy()
        )
        texts = (text := joined.tobytes().decode()).split("\n")
        return [_ENTITY.sub(_decode_entity, x) for x in texts] if "&" in text else texts

    def find_values(self, owner: int, key: int) -> tuple[Array, list[str]]:
        """Return the indices of the traces or events that have a key with hash `key`, and its values."""
        row_types = self.rows[:, 0]
        row_indices = np.flatnonzero((row_types == owner) & (self.rows[:, 1] == key))
        starts = np.flatnonzero(row_types == (xes.NEW_TRACE if owner == xes.TRACE else xes.NEW_EVENT))
        return np.searchsorted(starts, row_indices) - 1, self.get_values(self.rows[row_indices])


def can_read(source: Source, context: ReadContext) -> bool:
    return bool(_XML_START.match(source.head))


def read(source: Source, context: ReadContext) -> Iterator[Dataset]:
    require_polars()
    try:
        yield _read_log(source, context)
    except UnicodeError:
        raise DataError(f"{source.name}: {NOT_UTF8_MESSAGE}") from None


def _read_log(source: Source, context: ReadContext) -> Dataset:
    import polars as pl

    from spicefast.formats.tables.events import EventLogBuilder

    blocks = _scan_blocks(source)
    defaults: dict[int, dict[str, str]] = {xes.EVENT: {}, xes.TRACE: {}}
    for first_block in blocks:
        for owner, row_type in (xes.EVENT, xes.DEFAULTS), (xes.TRACE, xes.TRACE_DEFAULTS):
            rows = first_block.rows[first_block.rows[:, 0] == row_type]
            pairs = zip(first_block.get_values(rows, 2), first_block.get_values(rows), strict=True)
            # A default time would move its event to the start.
            defaults[owner] |= {key: value for key, value in pairs if not roles.is_time_related(key)}
        if (first_block.rows[:, 0] == xes.NEW_TRACE).any():
            break
    else:
        raise DataError(f"{source.name}: the log has no traces. Export it again as XES.")

    case_key = _choose_case_key(list(_collect_key_hashes(first_block, xes.TRACE)), context, source.name)
    keys = _list_keys(first_block, defaults, case_key)
    case_hash = _collect_key_hashes(first_block, xes.TRACE).get(case_key, _hash_key(case_key))
    # An attribute may first appear anywhere in the log.
    expected = [*context.attribute_names, *context.saved_layout.get("use", ())]
    late_names = [x for x in dict.fromkeys(expected) if not roles.find_attribute_columns([*keys], x)]
    late_names = [x for x in late_names if x in context.attribute_names or "use" not in context.options]
    names = [f"case:{case_key}", *keys, *late_names]
    ids: list[str | None] = []

    def read_column(block: _Block, name: str) -> pl.Series:
        if name not in keys:
            block_keys = _list_keys(block, defaults, case_key)
            for index in roles.find_attribute_columns([*block_keys], name)[:1]:
                keys[name] = list(block_keys.values())[index]
        return _read_values(block, keys.get(name, _Key(xes.EVENT, 0, None)))

    def read_chunks(indices: list[int]) -> Iterator[Chunk]:
        for block in chain([first_block], blocks):
            traces = np.flatnonzero(block.rows[:, 0] == xes.NEW_TRACE)
            trace_indices = np.searchsorted(traces, np.flatnonzero(block.rows[:, 0] == xes.NEW_EVENT)) - 1
            columns = [
                read_column(block, names[i]) if i else pl.Series(trace_indices + len(ids)) for i in indices
            ]
            owners, values = block.find_values(xes.TRACE, case_hash)
            ids_by_trace = dict(zip(owners.tolist(), values, strict=True))
            ids.extend(map(ids_by_trace.get, range(len(traces))))
            yield Chunk(columns, _TraceLineNumbers(block, block.rows[traces, 2][trace_indices]))  # type: ignore[arg-type]

    head = first_block._replace(rows=first_block.rows[: 50 * SAMPLE_ROWS])
    sample = [[0, *row] for row in zip(*(read_column(head, x)[:SAMPLE_ROWS] for x in names[1:]), strict=True)]
    case_columns = [
        i for i, name in enumerate(names) if i and (name not in keys or keys[name].owner == xes.TRACE)
    ]
    table = TableSource(
        source.name, {"format": "xes"}, names, sample, read_chunks, case_attribute_indices=case_columns
    )
    events = EventLogBuilder(table, replace(context, options={**context.options, "case": names[0]}))
    events.add(table)
    for name in late_names:
        if name not in keys and "use" in context.options:
            raise DataError(
                f"{source.name}: {roles.describe_lookup_error([*keys], [], 'attribute', name)}. "
                "Correct --use."
            )
        if name not in keys:
            warn_missing_column(source.name, name)
    if "activity" not in context.options and "activity" not in context.saved_layout:
        _report_classifiers(source, keys)
    return events.finish(_fill_missing_ids(ids))


class _Key(NamedTuple):
    owner: int
    hash: int
    default: str | None


def _hash_key(key: str) -> int:
    return xes.hash_name(quoteattr(key)[1:-1].encode())


def _choose_case_key(trace_keys: list[str], context: ReadContext, source_name: str) -> str:
    if "case" in context.options:
        return trace_keys[
            roles.require_column(
                trace_keys, context.options["case"].removeprefix("case:"), "case", source_name
            )
        ]
    trained_key = context.saved_layout.get("case", "").removeprefix("case:")
    return trained_key if trained_key in trace_keys else NAME_KEY


def _list_keys(block: _Block, defaults: dict[int, dict[str, str]], case_key: str) -> dict[str, _Key]:
    """Return the keys in `block` or `defaults`, by column name. Event keys precede trace keys."""
    keys: dict[str, _Key] = {}
    for owner, prefix in (xes.EVENT, ""), (xes.TRACE, "case:"):
        hashes = _collect_key_hashes(block, owner)
        hashes |= {key: _hash_key(key) for key in defaults[owner] if key not in hashes}
        keys |= {prefix + key: _Key(owner, value, defaults[owner].get(key)) for key, value in hashes.items()}
        keys = keys or {NAME_KEY: _Key(xes.EVENT, _hash_key(NAME_KEY), None)}
    keys.pop(f"case:{case_key}", None)
    return keys


def _read_values(block: _Block, key: _Key) -> "pl.Series":
    """Return the value for each event of `block`."""
    import polars as pl

    row_types = block.rows[:, 0]
    count = int(np.count_nonzero(row_types == (xes.NEW_EVENT if key.owner == xes.EVENT else xes.NEW_TRACE)))
    owners, texts = block.find_values(key.owner, key.hash)
    values = pl.Series(texts, dtype=pl.String)
    if len(owners) != count or (np.diff(owners) != 1).any():
        values = pl.repeat(key.default, count, dtype=pl.String, eager=True).scatter(owners, values)
    if key.owner == xes.EVENT:
        return values
    return values.gather(np.cumsum(row_types == xes.NEW_TRACE)[row_types == xes.NEW_EVENT] - 1)


def _report_classifiers(source: Source, keys: Collection[str]) -> None:
    """Log each classifier whose keys differ from the default activity key, `NAME_KEY`."""
    for tag in re.findall(r"<(?:\w+:)?classifier\s[^>]*", source.head.decode(errors="replace")):
        attributes = {x: html.unescape(value) for x, _, value in re.findall(r"(\w+)=([\"'])(.*?)\2", tag)}
        key_list = attributes.get("keys", "")
        parts = (
            [key_list] if key_list in keys else [x.strip("'") for x in re.findall(r"'[^']*'|\S+", key_list)]
        )
        if parts and parts != [NAME_KEY] and all(part in keys for part in parts):
            options = format_alternatives([{"activity": parts}])
            _log.info(
                "The log has the classifier %s. To use it, give %s.",
                quote_excerpt(attributes.get("name", "")),
                options,
            )


class _TraceLineNumbers(NamedTuple):
    """The line number of each event's trace, computed lazily for error messages."""

    block: _Block
    starts: Array

    def __getitem__(self, event: int) -> int:  # type: ignore[override]
        return self.block.line + self.block.text.count(b"\n", 0, self.starts[event])


def _collect_key_hashes(block: _Block, owner: int) -> dict[str, int]:
    """Return the hash of each key's raw bytes in this file, because writers escape different characters."""
    rows = block.rows[block.rows[:, 0] == owner]
    rows = rows[np.sort(np.unique(rows[:, 1], return_index=True)[1])]
    return dict(zip(block.get_values(rows, 2), rows[:, 1].tolist(), strict=True))


def _fill_missing_ids(ids: list[str | None]) -> list[str]:
    """Use its index as the id of an unnamed trace, prefixed with `#` until it matches no existing id."""
    existing_ids = set(ids)
    filled_ids = []
    for index, trace_id in enumerate(ids):
        if trace_id is None:
            trace_id = str(index)
            while trace_id in existing_ids:
                trace_id = f"#{trace_id}"
        filled_ids.append(trace_id)
    return filled_ids


def _scan_blocks(source: Source) -> Iterator[_Block]:
    """Scan `_BLOCK_BYTES` or more at a time. A block's incomplete last trace is rescanned with the next."""
    open_tags = np.zeros((xes.MAX_DEPTH + 1, 2), np.int64)
    depth = 0
    pending = []
    size = 0
    min_size = _BLOCK_BYTES
    line_number = 1
    for chunk in chain(filter(None, source.iter_chunks()), [b""]):
        pending.append(chunk)
        if (size := size + len(chunk)) < min_size and chunk:
            continue
        text = b"".join(pending)
        rows = np.empty((len(text) // 7 + 1, 6), np.int64)
        consumed_bytes, row_count, depth = xes.scan_tags(
            np.frombuffer(text, np.uint8), open_tags, depth, rows
        )
        if depth < 0 or (not chunk and (depth or text[consumed_bytes:].strip())):
            line_number += text.count(b"\n", 0, consumed_bytes)
            raise DataError(
                f"{source.name}, line {line_number}: the XML is damaged or cut short. Copy the log again."
            )
        if depth > 1 and open_tags[2, 1] == xes.TRACE:
            row_count = int(np.flatnonzero(rows[:row_count, 0] == xes.NEW_TRACE)[-1])
            consumed_bytes = int(rows[row_count, 2])
            depth = 1
        if len(orphan_events := rows[:row_count][rows[:row_count, 0] == xes.ORPHAN_EVENT]):
            line_number += text.count(b"\n", 0, orphan_events[0, 2])
            raise DataError(
                f"{source.name}, line {line_number}: an event belongs to no trace. "
                "Put each event in its trace."
            )
        yield _Block(text, rows[:row_count], line_number)
        pending = [text[consumed_bytes:]]
        line_number = line_number + text.count(b"\n", 0, consumed_bytes)
        if (size := len(pending[0])) > _MAX_TRACE_BYTES:
            raise DataError(
                f"{source.name}, line {line_number}: a trace is over {_MAX_TRACE_BYTES >> 30} GB long. "
                "Split it."
            )
        min_size = max(_BLOCK_BYTES, 2 * size)


def _decode_entity(entity: re.Match[str]) -> str:
    if not entity[1].startswith("#"):
        return html.unescape(entity[0])
    code_point = int(entity[1][2:], 16) if entity[1][1] == "x" else int(entity[1][1:])
    return chr(code_point) if code_point <= 0x10FFFF and not NOT_XML.match(chr(code_point)) else "\ufffd"
