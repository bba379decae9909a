"""Format detection, and errors for malformed files with one sequence per line."""

import gzip

import pytest

import spicefast
from spicefast import DataError, UsageError
from tests.paths import CASES_DIRECTORY


@pytest.mark.parametrize(
    ("content", "format_name", "expected"),
    [
        ("\ufeffa b\r\n\r\n  007 é \rNA", "lines", [["a", "b"], ["007", "é"], ["NA"]]),
        (
            'log in, "pay"\n,,\nlog in,leave,\nstay\n',
            "lines",
            [["log in", "pay"], ["log in", "leave"], ["stay"]],
        ),
        ("\ufeffa b\n\ufeffa c\n", "lines", [["a", "b"], ["a", "c"]]),
        ("a b\tc\nd\te, f\n", "lines", [["a b", "c"], ["d", "e, f"]]),
        ("well, no\nit is\nso it\n", "lines", [["well,", "no"], ["it", "is"], ["so", "it"]]),
        ("5 22\n5\n", "lines", [["5", "22"], ["5"]]),
        ("1 99\n", "lines", [["1", "99"]]),
        ("1 2\n1 3\n", "lines", [["1", "2"], ["1", "3"]]),
        ("[INFO] up\n<b> x\n", "lines", [["[INFO]", "up"], ["<b>", "x"]]),
        ("2 4\n2 0 1\n0\n", "spice", [[0, 1], []]),
        ('["a", 7, 1.50]\n\n[]\n', "jsonl", [["a", "7", "1.50"], []]),
        ('{"ID": 1, "tags": [], "Symbols": ["a"]}\n{"pages": ["b"]}', "jsonl", [["a"], ["b"]]),
        ('{"case": 1, "event": "b", "ts": 10}\n{"case": 1, "event": "a", "ts": 9}', "jsonl", [["a", "b"]]),
        (
            "@ITEM=4=log in\n@ITEM=5=pay\n# note\n<0> 4 -1 5 6 -1 -2\n-2\n",
            "spmf",
            [["log in", "pay", "6"], []],
        ),
        ((CASES_DIRECTORY / "clicks.spmf.txt").read_bytes(), "spmf", [["4", "5"], ["7"]]),
        ((CASES_DIRECTORY / "labelled.abbadingo").read_bytes(), "abbadingo", [["0", "1"], [], ["1"]]),
        (gzip.compress(b"a b\n"), "lines", [["a", "b"]]),
    ],
)
def test_read_detects_format_from_content(read_in_blocks, content, format_name, expected):
    data = read_in_blocks(content)
    assert (data.reading["format"], list(data)) == (format_name, expected)


def test_read_options_override_detection(read_in_blocks):
    assert list(read_in_blocks("2 4\n2 0 1\n0\n", format="lines")) == [["2", "4"], ["2", "0", "1"], ["0"]]
    assert list(read_in_blocks("a é\r\n\r\nb", format="chars")) == [["a", " ", "é"], ["b"]]
    assert list(read_in_blocks("a,1 b,2\n", separator="space")) == [["a,1", "b,2"]]
    with pytest.raises(UsageError, match="no columns"):
        read_in_blocks("a b\n", format="chars", case="x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            (CASES_DIRECTORY / "wrong-length.spice.train").read_bytes(),
            "line 3: the line promises 3.*--format",
        ),
        ((CASES_DIRECTORY / "cut-short.spice.train").read_bytes(), "promises 5 sequences and the file has 2"),
        ("a b, c\nd, e f\ng h\n", "by spaces or by ','. Give --separator"),
        (b"a b\n\nc \xfc\x81\n", "line 3: this is not UTF-8"),
        ('a,"b,c"\n', "line 1: .* opens a quote"),
        ('["a"]\n["b"\n["c"]\n', "line 2: the line is not one whole JSON value"),
        ('["a"]\n["b", null]\n', "line 2: symbols and ids must be"),
        ('[["a"], [null]]\n', "symbols and ids must be"),
        ('[["a"],\n["b"\n', "line 3: the JSON is damaged"),
        ('["a"]\n["\\ud800"]\n', "line 2: this is not UTF-8"),
        ('{"id": 1, "a": [], "b": []}\n', "line 1: the object has 2 lists"),
        ("1 -1 -2\n2 -1 -2\n3 -1\n", "line 3: an SPMF line must end"),
        ("3 2\n1 2 0 1\n0 0\n1 3 0\n", "line 4: the line promises 3 symbols and has 1"),
        ("5 2\n1 2 0 1\n0 3 0 0 0\n", "promises 5 sequences and the file has 2"),
        (b"PK\x03\x04\0", "a model or a zip"),
        (b"PAR1\0\0", "Parquet file is damaged"),
    ],
)
def test_read_error_names_cause_of_malformed_input(read_in_blocks, content, message):
    with pytest.raises(DataError, match=message):
        read_in_blocks(content)


def test_convert_reports_count_of_skipped_negative_strings(run):
    assert "left out 1 negative string." in run("convert", CASES_DIRECTORY / "labelled.abbadingo").err


def test_read_rejects_line_with_empty_id(read_in_blocks):
    assert read_in_blocks("u1,a,b\n,,\n", format="lines", case=1).ids == ["u1"]
    with pytest.raises(DataError, match="line 2: the id is empty"):
        read_in_blocks("u1,a,b\n,a,b\n", format="lines", case=1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("helpdesk.csv", {"sequences": 3804, "alphabet": 9}),
        ("Helpdesk.xes.gz", {"sequences": 4580, "symbols": 21_348, "alphabet": 14}),
        ("bpic2012.xes.gz", {"sequences": 13_087, "symbols": 262_200, "alphabet": 24}),
        ("hdfs_train", {"sequences": 4855, "alphabet": 14}),
        ("hdfs_test_abnormal", {"sequences": 16_838}),
        ("kosarak25k.txt", {"sequences": 25_000, "alphabet": 14_804}),
        ("FIFA.dat.gz", {"sequences": 31_602, "alphabet": 3380}),
    ],
)
def test_info_reads_real_logs_without_options(real_data, name, expected):
    assert expected.items() <= spicefast.info(real_data / "logs" / name).items()


def test_fasta_rejects_options_that_name_columns(tmp_path):
    (tmp_path / "genes.fa").write_text(">first\nACGT\n")
    with pytest.raises(spicefast.UsageError, match=r"has no columns\. Leave out --time"):
        spicefast.read(tmp_path / "genes.fa", time="date")
