"""Detection of content that would be misread in the default layout."""

import pytest

import spicefast
from spicefast import DataError
from tests.paths import CASES_DIRECTORY


@pytest.mark.parametrize(
    "text",
    [
        "5 22\n" * 20,
        "x y z\n" + "a b c\n" * 20,
        "a b c\n" * 9 + "d e f\n" * 9 + "g h i\n" * 9,
        "".join(f"{n} {n + 1} {n + 2}\n" for n in range(30)),
        "<s> a b </s>\n<s> b </s>\n",
        "std::map std::set\nstd::set\n",
        "/home /s?q=a,b /pay\n" * 5,
        "09:00 09:30\n10:00 09:00\n09:30 10:00\n",
        "INFO WARN INFO\nINFO INFO\nWARN ERROR\n",
        "10.0.0.1 10.0.0.2\n10.0.0.2 10.0.0.1 10.0.0.9\n",
    ],
)
def test_layout_checks_accept_plain_tokens(read_content, text):
    assert list(read_content(text).values()) == [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('1.2.3.4 - - [10/Oct/2024:13:55:36 +0200] "GET /a HTTP/1.0" 200 5\n' * 3, "raw log lines"),
        (
            "081109 203615 148 INFO dfs.DataNode: got block 1\n081109 203807 222 WARN dfs.Node: lost it\n",
            "raw log",
        ),
        (
            "2024-03-01 09:00:01,5 ERROR disk is full, stopping\n2024-03-01 09:00:02,7 INFO back up\n",
            "raw log",
        ),
        ("a - b - c\nb - a\n", "'-' stands between"),
        ("a-b-c\nb-a\nc-c-a\n", "--separator -"),
        ("<?xml version='1.0'?>\n<WorkflowLog><Process/></WorkflowLog>", "MXML"),
        ("<?xml version='1.0'?>\n<log><object-types/><events/></log>", "OCEL"),
        ('{"objectTypes": [], "eventTypes": []}', "OCEL"),
        (b"BZh91AY&SY", "Unpack it"),
    ],
)
def test_read_error_identifies_unsupported_file_type(read_content, content, message):
    with pytest.raises(DataError, match=message):
        read_content(content)


def test_explicit_format_skips_layout_checks():
    for name in "raw.log", "pairs.dat", "unspaced.dat", "id-first.txt":
        lines = (CASES_DIRECTORY / "reading" / name).read_text().splitlines()
        assert list(spicefast.read(CASES_DIRECTORY / "reading" / name, format="lines")) == [
            x.split() for x in lines
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"who": "A", "asin": "x", "helpful": [0, 0], "unixTime": 1400000000}\n', "no column is the case"),
        ("case,activity,time_ms\n1,c,300\n1,a,100\n", "Give --time time_ms"),
        ("case,activity,created\n1,a,2 mars 2024 10:00\n", "is not a time"),
        (
            "case,activity,date\n" + "".join(f"{n},{x},2024-03-0{4 - n}\n" for n in (1, 2, 3) for x in "ab"),
            "either way",
        ),
        ("case,activity\n1,Заявка\n".encode("cp1251"), "Name its encoding"),
        ("x = 1 ; y = 2 ;\nreturn y ;\n", "by spaces or by ';'"),
        ("% Pages of one day\n1 2\n3\n", "looks like a comment"),
        ("2\n7,8\n0,1\n3\n7,7,9\n1,1,0\n4\n8,8,9,7\n0,0,1,1\n", "only the length of the next"),
        ("@r1\nACGT\n+\nIIII\n", "FASTQ"),
    ],
)
def test_read_rejects_ambiguous_content(read_content, content, message):
    with pytest.raises(DataError, match=message):
        read_content(content)
