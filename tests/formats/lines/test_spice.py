"""The reader and writer of the SPiCe format."""

import gzip

import pytest
from hypothesis import given

import spicefast
from spicefast import Corpus, DataError
from spicefast.formats import source
from spicefast.formats.lines import spice
from tests.samples import draw_corpora, format_spice

VALID_CONTENT = b"3 12\n2 0 11\n0\n1 3\n"


@pytest.fixture(params=[4, 1 << 19], ids=["tiny-blocks", "one-block"])
def read_spice(request, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", request.param)

    def read_spice(content):
        (tmp_path / "data").write_bytes(content)
        return list(spicefast.read(tmp_path / "data", threads=2, format="spice"))

    return read_spice


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONTENT,
        VALID_CONTENT.rstrip(),
        VALID_CONTENT.decode().encode("utf-16"),
        gzip.compress(VALID_CONTENT, mtime=0),
        b"\xef\xbb\xbf" + VALID_CONTENT,
        b"Problem 8, training set\n\n" + VALID_CONTENT,
        b"\n" + VALID_CONTENT.replace(b"\n", b"\n \n"),
        VALID_CONTENT.replace(b"\n", b" \r\n"),
        VALID_CONTENT.replace(b"\n", b"\r"),
        VALID_CONTENT.replace(b" ", b"\t"),
        b"3;12;\n2;0;11\n;;\n0;;\n1;3;\n",
    ],
)
def test_read_accepts_encoding_and_whitespace_variants(read_spice, content):
    assert read_spice(content) == [[0, 11], [], [3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (b"0 4\n", "no sequences"),
        (b"2 0 1\n1 3\n", "line 1: '2 0 1' is not a header"),
        (b"a b c\nd e\n", "line 1: 'a b c' is not a header"),
        (b"3 4\n2 0 1\n3 1 2\n1 3\n", "line 3: the line promises 3 symbols and has 2"),
        (b"3 4\r\n2 0 1\r\n\r\n3 1 2\r\n1 3\r\n", "line 4: the line promises 3"),
        (b"3 4\r2 0 1\r\r3 1 2\r1 3\r", "line 4: the line promises 3"),
        (b"5 4\n2 0 1\n2 1 2\n", "promises 5 sequences and the file has 2"),
        (b"1 4\n2 0 1\n2 1 2\n", "promises 1 sequence and the file has 2"),
        (b"999999999999999 999999999999999\n1 0\n", "promises 999999999999999 sequences"),
        (b"1 4\n2000000000 1\n", "line 2: the line promises 2,000,000,000"),
        (b"1 4\n1 -1\n", "line 2: '-1' is not a whole number"),
        (b"1 4\n1 \x1b[2J\n", r"line 2: '\\x1b\[2J' is not"),
        (b"1 4\n1 4\n", "line 2: symbol 4 is outside the header's alphabet"),
        (b"1 4\n1 " + b"9" * 5000, "line 2: .* is above the largest number"),
        (gzip.compress(VALID_CONTENT, mtime=0)[:-6], "gzip data is damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_error_names_file_and_cause(read_spice, content, message):
    with pytest.raises(DataError, match=f"data.*{message}"):
        read_spice(content)


def test_read_rejects_line_over_max_length(read_spice, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(DataError, match="a line is over"):
        read_spice(b"1 4\n" + b"1 " * 1_000_000)


@given(draw_corpora(1000, min_size=1))
def test_dumps_matches_reference_formatter(rows):
    assert (
        spice.dumps(Corpus.from_sequences(rows)).partition(b"\n")[2].decode()
        == format_spice(rows).partition("\n")[2]
    )
