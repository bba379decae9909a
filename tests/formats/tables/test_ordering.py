"""Selection of the columns that order a log's events, in one file or several."""

import json

import polars as pl
import pytest

import spicefast
from spicefast import DataError
from tests.random_exports import check_export
from tests.reading import get_gaps, parse_suggestions, read_cases


def test_random_exports_are_read_exactly_or_rejected_with_valid_suggestions():
    outcomes = list(map(check_export, range(100)))
    assert set(outcomes) == {"read", "refused"}
    assert outcomes.count("refused") < 20


@pytest.mark.parametrize("seed", [672, 923, 1356, 1414, 2827, 5417, 8915])
def test_export_with_several_plausible_times_is_not_misread(seed):
    assert check_export(seed) in ("read", "refused")


@pytest.mark.parametrize(
    ("text", "gap"),
    [
        ("start,end / b,2024-03-01 09:00,2024-03-01 11:00 / a,2024-03-01 09:30,2024-03-01 10:00", 3600),
        ("date,start_time,end_time / b,2024-03-01,23:00,01:00 / a,2024-03-01,09:00,10:00", 54_000),
        ("time,seq / b,2024-03-01 10:00,2 / a,2024-03-01 10:00,1", 0),
        ("time,millisecond / b,2024-03-01 10:00:00,250 / a,2024-03-01 10:00:00,50", 0.2),
        ("time,ms / b,2024-03-01 10:00:00.9,12 / a,2024-03-01 10:00:00.1,850", 0.8),
        ("time,ms / b,1700000001,12 / a,1700000000,850", 1),
        ("date,time_of_day / b,2024-03-01,10:00 / a,2024-03-01,09:00", 3600),
        ("date,ampm,hour,minute / b,2024-03-01,p.m.,1,0 / a,2024-03-01,a.m.,9,0", 14_400),
        ("date,time / b,45352,10:00 / a,45352,09:00", 3600),
        ("time,due / b,02/03/2024, / a,01/03/2024,", None),
        ("time,opened / b,02/03/2024,25/02/2024 / a,01/03/2024,25/02/2024", 86_400),
        ("time / b,1700000000000000002 / a,1700000000000000001", 0),
        ('time / b,"1,250" / a,950', 300),
    ],
)
def test_read_combines_columns_to_order_events(write_csv_files, text, gap):
    data = spicefast.read(write_csv_files("case,activity," + text.replace(" / ", " / 1,")))
    assert list(data) == [["a", "b"]]
    assert data.schema.clock is None if gap is None else get_gaps(data) == {"1": [gap]}


def test_activity_without_end_time_uses_start_time(write_csv_files):
    rows = "1,c,2024-03-01 12:00, / 1,a,2024-03-01 09:00,2024-03-01 10:00 / 1,b,,2024-03-01 10:30"
    data = spicefast.read(write_csv_files(f"case,activity,start_time,end_time / {rows}"))
    assert (list(data), get_gaps(data)) == ([["a", "b", "c"]], {"1": [1800, 5400]})


def test_row_id_that_breaks_ties_is_not_ignored(write_csv_files):
    path = write_csv_files("id,case,activity,time / 1,1,a,5 / 7,1,c,6 / 4,1,b,6")
    with pytest.raises(DataError, match="'id' would order") as error:
        spicefast.read(path)
    actual = [read_cases(path, **options)["1"] for options in parse_suggestions(str(error.value))]
    assert actual == [["a", "b", "c"], ["a", "c", "b"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("line_number / 1,b,2 / 1,a,1", "'line_number' would order"),
        ("cart_position / 1,b,30.0 / 1,a,10.0", "'cart_position' would order"),
        ("time,priority / 1,a,5,2 / 1,b,5,1 / 1,c,6,3", "'priority' would order"),
        ("ts_sec,ts_usec / 1,b,1700000000,9 / 1,a,1700000000,3", "'ts_usec' would order"),
        (
            "time,session_end / 1,a,,2024-03-02 09:00 / 1,b,2024-03-01 09:00,2024-03-02 09:00",
            "'time' is empty",
        ),
        ('note / 1,a,"x / 1,b,y / 1,c,z"', "row 2: a quote takes in the rows below"),
    ],
)
def test_read_error_names_column_that_could_change_result(write_csv_files, text, message):
    with pytest.raises(DataError, match=message):
        spicefast.read(write_csv_files(f"case,activity,{text}"))


def test_read_rejects_ambiguity_between_rows_and_nested_events(tmp_path):
    row = {"case": 1, "action": "buy", "time": 1, "steps": [{"event": "a", "ts": 1}, {"event": "b", "ts": 2}]}
    (path := tmp_path / "log.jsonl").write_text(json.dumps(row))
    with pytest.raises(DataError, match="could each hold the events") as error:
        spicefast.read(path)
    actual = [read_cases(path, **options)["1"] for options in parse_suggestions(str(error.value))]
    assert actual == [["a", "b"], ["buy"]]


def test_list_column_is_not_a_time_column():
    frame = pl.DataFrame({"case": 1, "activity": ["a", "b"], "dates": [["2024-01-02"], ["2024-01-01"]]})
    assert read_cases(frame) == {"1": ["a", "b"]}
    with pytest.raises(DataError, match="'dates' holds lists"):
        spicefast.read(frame, time="dates")


@pytest.mark.parametrize(
    "texts",
    [
        ["time / 1,d,3 / 1,c,2", "time / 1,b,2 / 1,a,1"],
        ["date / 1,a,2024-03-01 / 1,b,2024-03-02", "date,updated / 1,d,2024-03-04, / 1,c,2024-03-03,"],
        [
            "start_time,end_time / 1,a,1,2 / 1,b,3,",
            "start_time,end_time / 1,a,1,2 / 1,b,3,4 / 1,c,5,6 / 1,d,7,8",
        ],
    ],
    ids=["newest first", "extra column", "end filled in later"],
)
def test_read_orders_multiple_files_as_one_table(write_csv_files, texts):
    assert read_cases(write_csv_files(*(f"case,activity,{text}" for text in texts))) == {"1": list("abcd")}
