"""SPiCe sequence files: a `count alphabet_size` header, then `length s1 ... sn` lines."""

import logging
from functools import partial

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.vocabulary import Vocabulary
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import InvalidLineError, LineFormat, ParsedBlock
from spicefast.formats.lines.counted import detect_counted_format, read_header, split_fields
from spicefast.formats.source import Source, quote_excerpt
from spicefast.formatting import format_count
from spicefast_kernels.text.parse import MAX_SYMBOL, parse_lines

_log = logging.getLogger(__name__)


def can_read(source: Source, context: ReadContext) -> bool:
    return detect_counted_format(source, context) == "spice"


def read(source: Source, context: ReadContext) -> LineFormat:
    header = read_header(source)
    # In a prefix, a symbol outside the header's alphabet is merely unknown.
    alphabet_size = header.alphabet if context.purpose == "learn" else MAX_SYMBOL + 1
    return LineFormat({"format": "spice"}, partial(_parse_block, alphabet_size), header)


def _parse_block(alphabet_size: int, block: bytes) -> ParsedBlock:
    capacity = len(block) // 2 + 2
    symbols = np.empty(capacity, np.int32)
    offsets = np.empty(capacity, np.int64)
    sequence_count, line_feeds, error_position = parse_lines(np.frombuffer(block, np.uint8), symbols, offsets)
    symbols = symbols[: offsets[sequence_count]]
    corpus = Corpus.unchecked(symbols, offsets[: sequence_count + 1].copy(), int(symbols.max(initial=-1)) + 1)
    if error_position >= 0:
        raise InvalidLineError(_describe_invalid_line(split_fields(block[error_position:].splitlines()[0])))
    if corpus.bound > alphabet_size:
        raise InvalidLineError(
            f"symbol {corpus.bound - 1} is outside the header's alphabet of {alphabet_size}. "
            "Correct one of the two."
        )
    return ParsedBlock(Dataset(corpus), line_feeds)


def _describe_invalid_line(fields: list[bytes]) -> str:
    for field in fields:
        if not field.isdigit():
            return (
                f"{quote_excerpt(field)} is not a whole number from 0 up. Write lines as `length s1 ... sn`."
            )
    digits = [field.lstrip(b"0") or b"0" for field in fields]
    for field in digits:
        if len(field) > 10 or int(field) > MAX_SYMBOL:
            return f"{quote_excerpt(field)} is above the largest number, {MAX_SYMBOL}. Renumber the symbols."
    declared_length = format_count(int(digits[0]), "symbol")
    return f"the line promises {declared_length} and has {len(fields) - 1:,}. Correct or restore the line."


def write(data: Dataset, is_terminal: bool) -> list[bytes]:
    vocabulary, ids = Vocabulary.learn(data)
    if not vocabulary.is_numeric:
        _log.warning(
            "The symbols are numbered from 0, in the order of the labels in `spicefast info --json`."
        )
    return [dumps(Corpus(vocabulary.numbers[ids.symbols], ids.offsets))]


def dumps(corpus: Corpus) -> bytes:
    """Return `corpus` as the text of a SPiCe file."""
    fields = np.insert(corpus.symbols, corpus.offsets[:-1], corpus.lengths)
    max_value = int(fields.max(initial=0))
    # Formatting every number up to `max_value` is faster than sorting, unless the numbers are sparse.
    numbers, indices = (
        (np.arange(max_value + 1), fields)
        if max_value < len(fields) // 8
        else np.unique(fields, return_inverse=True)
    )
    encoded_numbers = np.array(
        [b"%s%d" % (separator, n) for n in numbers.tolist() for separator in (b" ", b"\n")]
    )
    indices *= 2
    indices[corpus.offsets[:-1] + np.arange(len(corpus))] += 1
    return b"%d %d%s\n" % (len(corpus), corpus.bound, encoded_numbers[indices].tobytes().replace(b"\0", b""))
