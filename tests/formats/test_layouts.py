"""Each file layout is read correctly, or rejected with suggested options that read it."""

import datetime as dt
import io
import json
import re
import sys

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spicefast
from spicefast import DataError, UsageError
from tests.formats.helpers import (
    read_case_list,
)
from tests.paths import CASES_DIRECTORY
from tests.reading import parse_args, parse_suggestions
from tests.samples import HEADER, format_json_lines, format_table

EXPECTATIONS = json.loads((CASES_DIRECTORY / "reading/answers.json").read_text())
# The pattern that each rejected file's error message must match.
ERROR_PATTERNS = {
    "day-only-ties.csv": "one day.*'timeframe'.*--time",
    "no-header.dat": "no header row: column 2 holds times",
    "objects.jsonocel": "OCEL.*Flatten it on one object type",
    "raw.log": "raw log lines",
    "unspaced.dat": "one token.*--format chars",
}


def read_as_suggested(path):
    """Read with no options or, on `DataError`, with the first options that its message suggests."""
    try:
        return read_case_list(path)
    except DataError as error:
        options = parse_suggestions(str(error))[0]
    return read_case_list(path, **options)


@pytest.mark.parametrize("name", EXPECTATIONS)
def test_convert_reads_or_rejects_each_sample_file(run, name):
    expected = EXPECTATIONS[name]
    path = CASES_DIRECTORY / "reading" / name
    result = run("convert", path, *expected["args"])
    if "refuse" in expected:
        assert (result.status, result.out) == (1, "")
        assert re.search(ERROR_PATTERNS[name], result.err)
        return
    rows = map(json.loads, result.out.splitlines())
    assert [(str(row["id"]), row["symbols"]) for row in rows] == list(expected["sequences"].items())
    if name != "fraction-pattern.csv":
        assert read_as_suggested(path) == list(expected["sequences"].items())


def test_suggested_options_read_rejected_sample_files():
    assert read_as_suggested(CASES_DIRECTORY / "reading/day-only-ties.csv")[0] == (
        "40",
        ["305", "988", "712"],
    )
    assert read_as_suggested(CASES_DIRECTORY / "reading/no-header.dat")[0][1][:2] == ["880105", "880106"]
    assert read_as_suggested(CASES_DIRECTORY / "reading/unspaced.dat")[0][1][:3] == ["I", "E", "D"]


def list_events(log):
    """Return (case, activity, Unix time) rows sorted by time, so that cases are interleaved."""
    rows = [
        (case, x, step * 5000 + n) for n, (case, row) in enumerate(log.items()) for step, x in enumerate(row)
    ]
    return [(case, x, 1_700_000_000 + time) for case, x, time in sorted(rows, key=lambda row: row[2])]


def to_datetime(seconds):
    return dt.datetime.fromtimestamp(seconds, dt.UTC).replace(tzinfo=None)


def build_workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        list(map(book.create_sheet().append, rows))
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def build_wide_rows(log):
    width = max(map(len, log.values()))
    rows = ([case, *row, *[""] * (width - len(row))] for case, row in log.items())
    return [["id", *(f"t{n}" for n in range(width))], *rows]


def format_lines(rows, separator=" "):
    return "".join(separator.join(row) + "\n" for row in rows)


def list_datetime_events(log):
    return [(case, x, to_datetime(time)) for case, x, time in list_events(log)]


COLUMN_NUMBER_ARGS = "--case 1 --activity 2 --time 3"
TYPED_HEADER = ["user_id:token", "item_id:token", "timestamp:float"]
LAYOUTS = {
    "tokens": (lambda log: format_lines(log.values()), "--format lines"),
    "arrows": (lambda log: format_lines(log.values(), " -> "), "--separator ->"),
    "id first": (lambda log: format_lines([x, *row] for x, row in log.items()), "--format lines --case 1"),
    "id and cell": (
        lambda log: format_table([x, " ".join(row)] for x, row in log.items()),
        "--case 1 --sequence 2",
    ),
    "printed list": (
        lambda log: format_table([["id", "steps"], *map(list, log.items())]),
        "--sequence steps",
    ),
    "pairs": (
        lambda log: format_lines([x, s] for x, row in log.items() for s in row),
        "--case 1 --activity 2",
    ),
    "no header": (lambda log: format_table(list_events(log), "\t"), COLUMN_NUMBER_ARGS),
    "colons": (
        lambda log: format_table(list_events(log)).replace(",", "::"),
        f"--separator :: {COLUMN_NUMBER_ARGS}",
    ),
    "typed": (lambda log: format_table([TYPED_HEADER, *list_events(log)], "\t"), ""),
    "odd names": (
        lambda log: format_table([["wer", "was", "wann"], *list_datetime_events(log)], ";"),
        "--case wer --activity was",
    ),
    "wide": (lambda log: format_table(build_wide_rows(log)), "--format wide"),
    "utf-16": (lambda log: format_table([HEADER, *list_events(log)], "\t").encode("utf-16"), ""),
    "workbook": (lambda log: build_workbook([["Report"], [], HEADER, *list_datetime_events(log)]), ""),
    "wide workbook": (lambda log: build_workbook(build_wide_rows(log)), "--format wide"),
    "json lists": (lambda log: json.dumps(list(log.values()), indent=1), ""),
    "json by id": (json.dumps, ""),
    "json events": (
        lambda log: json.dumps({"data": [dict(zip(HEADER, x, strict=True)) for x in list_events(log)]}),
        "",
    ),
    "nested": (
        lambda log: format_json_lines(
            {"event": x, "p": {"who": c, "time": t}} for c, x, t in list_events(log)
        ),
        "--case p.who",
    ),
    "cases of events": (
        lambda log: format_json_lines(
            {"session": x, "events": [{"page": s} for s in row]} for x, row in log.items()
        ),
        "",
    ),
}
LAYOUTS_WITHOUT_IDS = ("tokens", "arrows", "json lists")


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(["{}", "E{}", "pé{}"]), st.sampled_from(["{}", "u{}"]))
def test_read_round_trips_each_layout(tmp_path_factory, layout, seed, symbol_template, id_template):
    rng = np.random.default_rng(seed)
    alphabet_size = rng.choice([6, 40])
    format_log, args = LAYOUTS[layout]
    log = {
        id_template.format(n + 1): [
            symbol_template.format(x) for x in rng.integers(alphabet_size, size=rng.integers(2, 9))
        ]
        for n in range(rng.integers(12, 60))
    }
    path = tmp_path_factory.getbasetemp() / "layout"
    content = format_log(log)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    expected = list(
        zip(map(str, range(len(log))) if layout in LAYOUTS_WITHOUT_IDS else log, log.values(), strict=True)
    )
    assert read_case_list(path, **parse_args(args.split())) == expected
    assert read_as_suggested(path) == expected


def test_wide_format_takes_steps_from_numbered_columns(read_content, caplog):
    assert read_content("t10,sex,id,t2,t1\nc,f,p,b,a\n", format="wide") == {"p": ["a", "b", "c"]}
    assert "not taken as steps: 'sex'" in caplog.text


def test_read_normalizes_whitespace(read_content):
    assert list(read_content("AC \n  \nG\n", format="chars").values()) == [["A", "C"], ["G"]]
    assert read_content("case,activity\n1,log\xa0in\n1,log in\n") == {"1": ["log in", "log in"]}


def test_case_none_reads_column_as_one_sequence(read_content):
    assert list(read_content("a\nb\na\n", case="none", activity=1).values()) == [["a", "b", "a"]]


def test_chars_format_splits_sequence_column(read_content):
    proteins = "id,protein\np,MKV\nq,MA\nr,K\n"
    with pytest.raises(DataError, match="--format chars"):
        read_content(proteins, sequence="protein")
    assert read_content(proteins, sequence="protein", format="chars")["p"] == ["M", "K", "V"]


def test_read_rejects_same_column_as_case_and_activity(read_content):
    with pytest.raises(UsageError, match="both the case and the activity"):
        read_content("case,activity\n1,a\n", activity="case")


def test_read_joins_workbook_sheets_and_date_time_cells(read_content):
    notes = [["About this file"]]
    rows = [[7, "b", dt.datetime(2024, 3, 2)], [7, "a", dt.datetime(2024, 3, 1)]]
    assert read_content(build_workbook(notes, [HEADER, rows[0]], [HEADER, rows[1]]), "log.xlsx") == {
        "7": ["a", "b"]
    }
    rows = [[7, "b", dt.date(2024, 3, 1), dt.time(10)], [7, "a", dt.date(2024, 3, 1), dt.time(9)]]
    assert read_content(build_workbook([["case", "activity", "Date", "Time"], *rows])) == {"7": ["a", "b"]}


@pytest.mark.parametrize("command", ["infer", "surprise"])
def test_prediction_commands_keep_negative_strings(run, tmp_path, command):
    spicefast.train(CASES_DIRECTORY / "labelled.abbadingo", "kn", output=tmp_path / "model")
    rows = run(
        command, CASES_DIRECTORY / "labelled.abbadingo", "--model", tmp_path / "model"
    ).out.splitlines()
    assert [row.split(",")[0] for row in rows] == ["id", "0", "1", "2", "3"]


@pytest.mark.parametrize("format_list", [repr, json.dumps, lambda row: str(np.array(row))])
def test_read_keeps_symbols_of_printed_list_intact(read_content, format_list):
    log = {"1": ["log in"], "2": ["pay, late", "café 🙂", "it's", 'a "b"', "c\\d"], "3": ["log in"], "4": []}
    assert (
        read_content(
            format_table([["id", "steps"], *([x, format_list(row)] for x, row in log.items())]),
            sequence="steps",
        )
        == log
    )


@pytest.mark.parametrize("cell", ["[1, 2]", "['1', '2']"])
def test_rank_reads_null_among_printed_lists_as_empty_prefix(cell):
    frame = pl.DataFrame({"id": ["p", "q"], "steps": [cell, None]})
    model = spicefast.train([["1", "2", "3"]] * 3, "3gram")
    assert model.rank(frame, 1, sequence="steps") == [["3"], ["1"]]


@pytest.mark.parametrize(("preamble", "status"), [("# Orders\n\n// of today\n", 0), ("Connected.\n", 1)])
def test_watch_reads_json_lines_after_comment_or_banner(run, tmp_path, monkeypatch, preamble, status):
    spicefast.train([["a", "b"]] * 3, "3gram", output=tmp_path / "model")
    content = preamble + format_json_lines({"case": 7, "activity": x} for x in "ab")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content.encode()))))
    result = run("watch", "--model", tmp_path / "model")
    assert (result.status, len(result.out.splitlines())) == (status, 2)
    assert ("1 of 3 lines was left out" in result.err) == bool(status)


def test_suggested_options_read_one_printed_list_per_line(tmp_path):
    (tmp_path / "data").write_text("['a', 'b']\n['b', 'c', 'a']\n")
    assert read_as_suggested(tmp_path / "data") == [("0", ["a", "b"]), ("1", ["b", "c", "a"])]
