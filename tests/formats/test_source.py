"""Byte streams: standard input, pipes, encodings and gzip."""

import gzip
import io
import json
import os
import subprocess
import sys

import pytest

import spicefast
from spicefast import DataError
from spicefast.formats import source
from tests.formats.helpers import WRITABLE_FORMATS
from tests.paths import CASES_DIRECTORY


@pytest.mark.parametrize("format_name", WRITABLE_FORMATS)
def test_convert_reads_every_format_from_stdin(run, tmp_path, monkeypatch, format_name):
    rows = ["ACG", "C", "GG"] if format_name == "fasta" else ["120", "2", "00"]
    spicefast.convert([list(x) for x in rows], tmp_path / "data.gz", format_name)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO((tmp_path / "data.gz").read_bytes())))
    )
    result = run("convert", "-", *["--format", "chars"] * (format_name == "chars"))
    assert [json.loads(line)["symbols"] for line in result.out.splitlines()] == list(map(list, rows))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le"])
def test_read_detects_encoding_from_late_non_ascii_text(read_content, encoding):
    assert read_content(("a b\n" * 200_000 + "£5 é\n").encode(encoding))["200000"] == ["£5", "é"]


def test_info_prints_unicode_labels_to_cp1252_pipe():
    command = [sys.executable, "-m", "spicefast", "info", CASES_DIRECTORY / "reading/unicode-text.txt"]
    result = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert (result.returncode, b"caf\xe9" in result.stdout) == (0, True)


def test_read_rejects_excessive_gzip_expansion(read_content, monkeypatch):
    monkeypatch.setattr(source, "MAX_UNCHECKED_BYTES", 1 << 20)
    with pytest.raises(DataError, match="expands to over 500 times"):
        read_content(gzip.compress(b"a b\n" * (1 << 22)) * 700)
