"""One sequence of arbitrary tokens per line, optionally preceded by an id."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import MAX_LABELS, Dataset, build_too_many_labels_error
from spicefast.errors import DataError, UsageError
from spicefast.formats import layout_checks, shapes
from spicefast.formats.context import ReadContext
from spicefast.formats.lines import separators
from spicefast.formats.lines.blocks import InvalidLineError, LineFormat, ParsedBlock
from spicefast.formats.source import Source, quote_excerpt
from spicefast_kernels.text.tokens import LINE_END, SEPARATOR, intern_tokens

_log = logging.getLogger(__name__)
_PLACEHOLDER_SEPARATOR = b"\x1f"
# The layout checks inspect this many bytes. They are skipped if at least `_MIN_KNOWN_FRACTION` of the
# sampled symbols are in the model's vocabulary.
_SAMPLE_BYTES = 1 << 16
_MIN_KNOWN_FRACTION = 0.95
_SAMPLE_ROWS = 100


def can_read(source: Source, context: ReadContext) -> bool:
    """This is the fallback for any text. `read` raises if the layout checks detect another layout."""
    return True


def read(source: Source, context: ReadContext) -> LineFormat:
    block = next(source.peek_blocks())
    sample = block[: block.rfind(b"\n", 0, _SAMPLE_BYTES) + 1 or _SAMPLE_BYTES]
    lines = [line.decode(errors="replace") for line in sample.splitlines()]
    separator = separators.choose_separator(lines, source.name, context)
    rows = separators.split_lines(lines[:_SAMPLE_ROWS] if context.vocabulary is not None else [], separator)
    has_ids = _has_ids(rows, source.name, context)
    is_known = (
        min(
            context.compute_known_fraction(x for row in rows for x in row[has_ids:][:n] if x) for n in (1, 20)
        )
        >= _MIN_KNOWN_FRACTION
    )
    if "format" not in context.options and not is_known:
        rows = [row[: len(row) - (row[-1] == "")] for row in separators.split_lines(lines, separator)]
        suggest = partial(_suggest_table_options, source, separator, context)
        if cause := layout_checks.detect_wrong_line_layout(
            rows, separator, has_ids, context.purpose == "answer", suggest
        ):
            raise DataError(f"{source.name}: {cause}")
    if separator != " " and context.vocabulary is None and "separator" not in context.options:
        _log.info("%s: symbols are separated by %r.", source.name, separator)
    layout = {"format": "lines", "separator": separator, **({"case": "1"} if has_ids else {})}
    return LineFormat(layout, partial(_parse_block, separator, has_ids), supported_options={"case"})


def _suggest_table_options(source: Source, separator: str, context: ReadContext) -> str | None:
    from spicefast.formats.tables import delimited, suggestions

    table_request = replace(context, options={**context.options, "separator": separator})
    return suggestions.suggest_options(lambda trial: delimited.open_table(source, trial)[0], table_request)


def _has_ids(rows: list[list[str]], source_name: str, context: ReadContext) -> bool:
    """Whether the first field is an id: by the options, or as in training unless it is clearly a symbol."""
    if "case" in context.options and context.options["case"] != "1":
        raise UsageError(
            f"{source_name} is read as lines, where only the first field can be an id. Give --case 1."
        )
    if "case" in context.options or "format" in context.options:
        return "case" in context.options
    first_fields = [row[0] for row in rows]
    if (context.saved_layout.get("format"), context.saved_layout.get("case")) != ("lines", "1"):
        return False
    if context.compute_known_fraction(first_fields) < 1 or shapes.is_increasing_counter(first_fields):
        return True
    if all(map(str.isdecimal, first_fields)) and len(set(first_fields)) == len(first_fields):
        raise DataError(
            f"{source_name}: each line's first number may be an id, as in training, or a symbol. "
            "Give --case 1 for an id, or else --format lines."
        )
    return False


def tokenize_block(block: bytes, separators: bytes) -> ParsedBlock:
    """Tokenise `block` into one sequence per non-empty line. The labels are bytes."""
    text = np.frombuffer(block, np.uint8)
    byte_classes = np.zeros(256, np.uint8)
    byte_classes[list(separators)], byte_classes[list(b"\r\n")] = SEPARATOR, LINE_END
    capacity = len(block) // 2 + 2
    symbols = np.empty(capacity, np.int32)
    offsets = np.empty(capacity, np.int64)
    if (result := intern_tokens(text, byte_classes, symbols, offsets, MAX_LABELS)) is None:
        raise build_too_many_labels_error()
    sequence_count = result[0]
    line_feeds = result[1]
    labels = result[2].split(b"\n")[:-1]
    corpus = Corpus.unchecked(
        symbols[: offsets[sequence_count]], offsets[: sequence_count + 1].copy(), len(labels)
    )
    return ParsedBlock(Dataset(corpus, labels), line_feeds)


def decode_labels(data: Dataset) -> list[str]:
    """Decode the byte labels of a tokenised block."""
    return b"\n".join(data.labels).decode().split("\n") if data.labels else []  # type: ignore[arg-type]


def _parse_block(separator: str, has_ids: bool, block: bytes) -> ParsedBlock:
    separator_bytes = b" \t\v\f" if separator == " " else separator.encode()
    if separator == " " and b"\xa0" in block:
        block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    elif separator != " " and len(separator_bytes) > 1:
        block = block.replace(separator_bytes, _PLACEHOLDER_SEPARATOR)
        separator_bytes = _PLACEHOLDER_SEPARATOR
    if has_ids and separator != " " and _has_blank_id(block, separator_bytes):
        raise InvalidLineError("the id is empty. Fill it in or delete the line.")
    parsed = tokenize_block(block, separator_bytes)
    data = replace(parsed.data, labels=(labels := decode_labels(parsed.data)))
    if separator != " " and (cleaned := list(map(_unquote_cell, labels))) != labels:
        data = data.relabel(cleaned)
        data = replace(data, corpus=data.corpus.select(data.corpus.lengths > 0))
    return parsed._replace(data=_extract_ids(data) if has_ids else data)


def _has_blank_id(block: bytes, separator: bytes) -> bool:
    """The tokeniser skips empty fields, so a line with a blank id would use its first symbol as the id."""
    lines = re.findall(rb"\n(%s[^\r\n]*)" % re.escape(separator), b"\n" + block)
    return any(line.strip(separator + b" ") for line in lines)


def _extract_ids(data: Dataset) -> Dataset:
    corpus = data.corpus
    labels = data.labels or ()
    ids = [labels[symbol] for symbol in corpus.symbols[corpus.offsets[:-1]].tolist()]
    sequences = corpus.gather_ranges(corpus.offsets[:-1] + 1, corpus.lengths - 1)
    return Dataset(sequences, labels, ids).without_unused_labels()


def _unquote_cell(cell: str) -> str | None:
    cell = cell.strip()
    if not cell.startswith('"'):
        return cell or None
    if len(cell) < 2 or not cell.endswith('"'):
        raise InvalidLineError(
            f"{quote_excerpt(cell)} opens a quote that holds the separator. Separate with tabs instead."
        )
    return cell[1:-1].replace('""', '"') or None


def write(data: Dataset, is_terminal: bool) -> Iterator[bytes]:
    data = data.as_text()
    labels = [str(label) for label in data.labels or ()]
    for label in labels:
        if not label or label != label.strip() or set(label) & set("\t\r\n"):
            raise DataError(
                f"A line of tokens cannot hold the symbol {quote_excerpt(label)}. Write .jsonl instead."
            )
    # A tab after every token, including the last, tells the reader that spaces and commas are not separators.
    needs_tabs = any(
        set(label) & {" ", "\xa0", "\v", "\f", *separators.PUNCTUATION_SEPARATORS}
        or any(x in label for x in separators.ARROW_SEPARATORS)
        for label in labels
    )
    if needs_tabs:
        data = replace(data, labels=['"' + x.replace('"', '""') + '"' if x[0] == '"' else x for x in labels])
    return (("\t".join(row) + "\t\n" if needs_tabs else " ".join(row) + "\n").encode() for row in data)
