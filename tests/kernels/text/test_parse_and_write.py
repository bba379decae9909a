"""The kernels that parse, tokenize and write lines of text."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast.formats.lines import tokens
from spicefast.formats.results.text import LineBuilder, pack_strings
from spicefast_kernels.text import parse
from tests import naive
from tests.kernels.strategies import seeds
from tests.samples import draw_corpora, format_spice

pytestmark = pytest.mark.kernels


def parse_sequences(text):
    capacity = len(text) // 2 + 2
    symbols = np.empty(capacity, np.int32)
    offsets = np.empty(capacity, np.int64)
    count, line_feeds, error_offset = parse.parse_lines(np.frombuffer(text, np.uint8), symbols, offsets)
    if error_offset >= 0:
        return None
    assert line_feeds == text.count(b"\n")
    return [symbols[offsets[i] : offsets[i + 1]].tolist() for i in range(count)]


@given(
    draw_corpora(2**31 - 1),
    st.sampled_from([" ", "\t", " , "]),
    st.sampled_from(["\n", " \r\n", "\r", "\n\n"]),
)
def test_parse_lines_reads_valid_lines(rows, separator, line_ending):
    body = format_spice(rows).partition("\n")[2]
    assert parse_sequences(body.replace(" ", separator).replace("\n", line_ending).encode() + b"\n") == rows


@given(
    st.lists(st.sampled_from([*"001122  \n\r-x,", "1 7\n", "2147483648", "18446744073709551617"]), max_size=9)
)
def test_parse_lines_rejects_same_input_as_reference(fragments):
    text = "".join(fragments).encode() + b"\n"
    assert parse_sequences(text) == naive.parse_spice(text)


@pytest.mark.parametrize(
    "text", [b"1 2147483648\n", b"1 18446744073709551617\n", b"18446744073709551617 1\n"]
)
def test_parse_lines_rejects_integer_overflow(text):
    assert parse_sequences(text) is None


@given(
    seeds,
    st.lists(st.text(max_size=20), min_size=1, max_size=5),
    st.tuples(*[st.text(max_size=4)] * 2),
    st.sampled_from([0, 8, 99, 10**12 - 2]),
    st.lists(st.text(max_size=30), min_size=4, max_size=4),
)
def test_line_builder_matches_python_formatting(seed, labels, separators, first_row_number, names):
    rng = np.random.default_rng(seed)
    literal, separator = separators
    ids = rng.integers(len(labels), size=(4, 3))
    flags = rng.random(4) < 0.5
    floats = rng.normal(size=(4, 2)) * [1, 1000]
    integers = rng.integers(-(10**9), 10**9, 4)
    lists = Corpus.from_sequences([rng.integers(len(labels), size=n).tolist() for n in (2, 0, 1, 9)])
    builder = LineBuilder(4, pack_strings(labels))
    builder.row_numbers(first_row_number)
    builder.add_texts(names)
    builder.add_literal(literal)
    builder.add_labels(ids, separator)
    builder.add_numbers(floats, separator)
    builder.add_words(flags, ["no", "yes"])
    builder.add_lists(lists.symbols, lists.offsets, separator, 0)
    builder.add_numbers(integers)
    builder.add_literal(literal)
    assert bytes(builder.build_text()).decode() == "".join(
        f"{first_row_number + r}{names[r]}{literal}{separator.join(labels[i] for i in ids[r])}"
        f"{separator.join(f'{x:.6f}' for x in floats[r])}{'yes' if flags[r] else 'no'}"
        f"{separator.join(labels[i] for i in row)}{integers[r]}{literal}\n"
        for r, row in enumerate(lists)
    )


@given(
    st.lists(st.sampled_from([b"a", b"\0", b"abcdefgh", b"\xff", b" ", b"\n", b"\r\n", b"\r"]), max_size=60)
)
def test_tokenize_block_matches_reference(fragments):
    text = b"".join(fragments) + b"\n"
    block = tokens.tokenize_block(text, b" ")
    assert (list(block.data), block.line_feeds) == (naive.split_tokens(text), text.count(b"\n"))
    assert len(set(block.data.labels)) == len(block.data.labels)


def test_tokenize_block_grows_its_hash_table():
    text = b" ".join(b"token-%d" % (n % 9000) for n in range(20_000)) + b"\n"
    assert list(tokens.tokenize_block(text, b" ").data) == naive.split_tokens(text)
