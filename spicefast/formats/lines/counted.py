"""Parse the `count alphabet_size` header of SPiCe and Abbadingo files, and detect those formats."""

from collections.abc import Callable
from itertools import islice

from spicefast.errors import DataError
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import Header
from spicefast.formats.source import Source, quote_excerpt
from spicefast_kernels.text.parse import SEPARATORS

_TO_SPACES = bytes.maketrans(SEPARATORS, b" " * len(SEPARATORS))
_MAX_TITLE_LINES = 5
_SAMPLE_LINES = 24
_MIN_CONCLUSIVE_LINES = 8
_HEADER_HINT = "The file must start with two numbers: the count of sequences and the alphabet's size."
# Rejected, accepted, and unlabelled.
_ABBADINGO_LABELS = (b"0", b"1", b"-1")
_SYMBOL_EXTRACTORS: dict[str, Callable[[list[bytes]], list[bytes] | None]] = {
    "spice": lambda row: row[1:] if row[0] == b"%d" % (len(row) - 1) else None,
    "abbadingo": lambda row: (
        row[2:] if row[0] in _ABBADINGO_LABELS and row[1:2] == [b"%d" % (len(row) - 2)] else None
    ),
}


def split_fields(line: bytes) -> list[bytes]:
    return list(filter(None, line.rstrip(b"\r\n").translate(_TO_SPACES).split(b" ")))


def find_header(source: Source) -> Header | None:
    """Blank lines and a short title may come first."""
    size = title_line_count = 0
    for line_number, line in enumerate(source.lines, 1):
        size += len(line)
        if fields := split_fields(line):
            if len(fields) == 2 and all(field.isdigit() and len(field) < 20 for field in fields):
                return Header(int(fields[0]), int(fields[1]), line_number, size)
            title_line_count += 1
            if fields[0].lstrip(b"-").isdigit() or title_line_count > _MAX_TITLE_LINES:
                break
    return None


def read_header(source: Source) -> Header:
    if header := find_header(source):
        return header
    line_number, line = next(((n, x) for n, x in enumerate(source.lines, 1) if x.strip()), (1, b""))
    raise DataError(
        f"{source.name}, line {line_number}: {quote_excerpt(line.strip())} is not a header. {_HEADER_HINT} "
        "For plain tokens, give --format lines."
    )


def detect_counted_format(source: Source, context: ReadContext) -> str | None:
    """Two numbers may be two tokens, so they are a header only if most later lines state their length."""
    if (header := find_header(source)) is None or {"case", "activity", "sequence"} & context.options.keys():
        return None
    body_lines = source.lines[header.line :]
    rows = list(islice(filter(None, map(split_fields, body_lines)), _SAMPLE_LINES))
    if not rows:
        is_prefix = source.is_paused() and context.saved_layout.get("format") not in _SYMBOL_EXTRACTORS
        return None if source.is_small or is_prefix else "spice"
    sequences_by_format = {
        format_name: [x for x in map(extract_symbols, rows) if x is not None]
        for format_name, extract_symbols in _SYMBOL_EXTRACTORS.items()
    }
    format_name = max(sequences_by_format, key=lambda format_name: len(sequences_by_format[format_name]))
    if len(sequences := sequences_by_format[format_name]) * 2 < len(rows):
        return None
    is_varied = len(set(map(len, sequences))) > 1
    trained_format = context.saved_layout.get("format")
    count_matches = source.is_small and sum(map(bool, map(bytes.strip, body_lines))) == header.sequences
    if trained_format not in (None, *_SYMBOL_EXTRACTORS):
        # A few short prefixes can match by chance, so they are read in the training data's format.
        are_lengths = count_matches and not context.compute_known_fraction(
            row[0].decode(errors="replace") for row in rows
        )
        is_certain = len(sequences) == len(rows) >= _MIN_CONCLUSIVE_LINES and (
            is_varied or count_matches or not source.is_small
        )
        return format_name if are_lengths or is_certain else None
    symbols = set().union(*sequences)
    symbol_bound = header.alphabet + (format_name == "abbadingo")
    fits_alphabet = len(symbols) <= header.alphabet and all(
        not s.isdigit() or (len(s) < 20 and int(s) < symbol_bound) for s in symbols
    )
    return (
        format_name
        if fits_alphabet
        or is_varied
        or (count_matches and (len(sequences) >= 3 or trained_format is not None))
        else None
    )
