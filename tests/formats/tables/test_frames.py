"""Typed tables: pandas, Polars, Arrow and Parquet."""

import datetime as dt
import uuid

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spicefast
from spicefast import DataError
from tests.formats.helpers import read_case_list, read_cases_by_id
from tests.reading import read_cases


def test_read_accepts_parquet_binary_ids_and_offset_zone(tmp_path):
    case_id = uuid.UUID(int=255)
    times = pa.array([2, 1], pa.timestamp("s", "+05:30"))
    for ids, expected_id in (
        (pa.array([case_id.bytes] * 2, pa.uuid()), str(case_id)),
        ([b"\xff\x01"] * 2, "ff01"),
    ):
        pq.write_table(pa.table({"case": ids, "activity": ["b", "a"], "time": times}), tmp_path / "log")
        assert read_case_list(tmp_path / "log") == [(expected_id, ["a", "b"])]


def test_read_accepts_wide_and_sequence_layouts_in_frames():
    frame = pd.DataFrame({"id": [5, 6], "t1": ["a", "b"], "t2": ["b", None]})
    assert read_case_list(frame, format="wide") == [("5", ["a", "b"]), ("6", ["b"])]
    assert read_case_list(pl.DataFrame({"path": ["a > b", "b"]}), sequence="path") == [
        ("0", ["a", "b"]),
        ("1", ["b"]),
    ]


def test_read_accepts_pandas_objects_and_grouped_series():
    case_id = uuid.UUID(int=1)
    days = pd.period_range("2024-03-01", periods=2)[::-1]
    frame = pd.DataFrame({"case": [case_id] * 2, "activity": [("b", 1), ("a", 1)], "time": days})
    assert read_cases_by_id(frame) == {str(case_id): ["('a', 1)", "('b', 1)"]}
    assert read_cases_by_id(frame.groupby("case")["activity"].agg(list)) == {case_id: [("b", 1), ("a", 1)]}


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_read_preserves_frame_value_types(frame_type):
    times = [dt.datetime(2024, 1, day, tzinfo=dt.UTC) for day in (3, 2, 1)]
    frame = frame_type(
        {"Case ID": [7, 8, 7], "Activity": ["pay", "call", "order"], "at": times, "n": [1, 2, 3]}
    )
    assert read_cases_by_id(frame) == {7: ["order", "pay"], 8: ["call"]}
    assert read_cases_by_id(frame, activity="n") == {7: [3, 1], 8: [2]}
    assert read_cases_by_id(frame_type({"id": ["x", "y"], "pages": [["a", "b"], []]})) == {
        "x": ["a", "b"],
        "y": [],
    }
    with pytest.raises(DataError, match="row 1: 'activity' is empty"):
        read_cases_by_id(frame_type({"case": [1, 1], "activity": ["a", None]}))


def test_read_accepts_pandas_index_and_categoricals():
    frame = pd.DataFrame({"case": ["x", "x"], "activity": pd.Categorical(["b", "a"]), "time": [2.5, 1]})
    assert read_cases_by_id(frame.set_index("case")) == {"x": ["a", "b"]}


def test_read_converts_parquet_ids_and_labels_to_text(tmp_path):
    days = [dt.date(2024, 1, 2), dt.date(2024, 1, 1)]
    pl.DataFrame({"case": [1, 1], "activity": [5, 4], "date": days}).write_parquet(tmp_path / "log")
    assert read_cases_by_id(tmp_path / "log") == {"1": ["4", "5"]}


@pytest.mark.parametrize("zone", [None, "UTC", "+05:30"])
@pytest.mark.parametrize("to_frame", [lambda x: x, lambda x: x.to_pandas(types_mapper=pd.ArrowDtype)])
def test_read_accepts_arrow_types(zone, to_frame):
    times = pa.array([1_700_000_060, 1_700_000_000], pa.timestamp("s", zone))
    table = pa.table(
        {"case": [1, 1], "activity": ["b", "a"], "time": times, "due": [dt.date(2024, 1, 1), None]}
    )
    data = spicefast.read(to_frame(table), use="due")
    assert (list(data), data.schema.clock) == ([["a", "b"]], "utc" if zone else "local")
    assert data.corpus.times.tolist() == [1_700_000_000, 1_700_000_060]


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_read_converts_uuid_ids_to_text(frame_type):
    case = uuid.UUID(int=7)
    assert read_cases(frame_type({"case": [case] * 2, "activity": ["a", "b"]})) == {str(case): ["a", "b"]}
