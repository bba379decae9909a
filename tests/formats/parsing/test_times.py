"""Parsing of time columns."""

import datetime as dt
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import DataError
from tests.formats.helpers import FIRST_NOON, SECOND_NOON, read_cases_by_id
from tests.paths import CASES_DIRECTORY
from tests.samples import HEADER, format_table


@pytest.mark.parametrize(
    "pattern", ["%Y-%m-%d %H:%M:%S,%f", "%S%f", "%b %d %H", "%y%j %I%p", "%d.%m.%Y %H:%M%z"]
)
def test_dates_pattern_matches_strptime(read_content, pattern):
    rng = np.random.default_rng(0)
    times = [dt.datetime.fromtimestamp(1.72e9 + x, dt.UTC) for x in rng.random(50) * 1e7]
    texts = [
        re.sub(r"(?<=\d{3})\d{3}$", "", f"{x:{pattern}}") if n % 2 and "%f" in pattern else f"{x:{pattern}}"
        for n, x in enumerate(times)
    ]
    order = sorted(
        range(50),
        key=lambda n: (
            dt.datetime.strptime(f"2024 {texts[n]}", f"%Y {pattern}")
            if "%b" in pattern
            else dt.datetime.strptime(texts[n], pattern)
        ),
    )
    assert read_content(format_table([HEADER, *([1, n, x] for n, x in enumerate(texts))]), dates=pattern)[
        "1"
    ] == list(map(str, order))


def test_ambiguous_dates_require_dates_option():
    with pytest.raises(DataError, match=r"two ways.*--dates day-first, or --dates month-first"):
        read_cases_by_id(CASES_DIRECTORY / "day-or-month.csv")
    assert read_cases_by_id(CASES_DIRECTORY / "day-or-month.csv", dates="day-first") == {
        "1": ["order", "pay"]
    }
    assert read_cases_by_id(CASES_DIRECTORY / "day-or-month.csv", dates="%m/%d/%Y %H:%M") == {
        "1": ["pay", "order"]
    }


DATETIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y-%m-%d %H:%M:%S,%f",
    "%Y/%m/%d %H:%M:%S UTC",
    "%d.%m.%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%d/%m/%y %H:%M:%S",
    "%d-%b-%Y %H:%M:%S",
    "%B %d, %Y %H:%M:%S",
    "%a %b %d %H:%M:%S %Y",
    "%d/%b/%Y:%H:%M:%S +0100",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
]


@given(
    st.sampled_from(DATETIME_FORMATS),
    st.lists(
        st.tuples(st.sampled_from("ab"), st.datetimes(dt.datetime(2001, 1, 1), dt.datetime(2030, 1, 1))),
        max_size=8,
        unique_by=lambda event: event[1].replace(microsecond=0),
    ),
)
def test_read_sorts_chronologically_in_any_datetime_format(pattern, events):
    events = [
        (case, timestamp.replace(microsecond=0))
        for case, timestamp in [("a", dt.datetime(2024, 3, 25)), *events]
    ]
    frame = pl.DataFrame(
        [(c, n, f"{t:{pattern}}") for n, (c, t) in enumerate(events)], ["case", "event", "time"], orient="row"
    )
    order = sorted(range(len(events)), key=lambda n: events[n][1])
    # A two-digit year is ambiguous with the day, so the order must be given.
    actual = read_cases_by_id(frame, dates="day-first" if "%y" in pattern else None)
    assert actual == {case: [n for n in order if events[n][0] == case] for case, _ in events}


def test_read_accepts_mixed_time_formats(read_log):
    log = "case;event;time\n1;c;2024-03-02\n1;b;1 Mar 2024 9:00 pm\n1;a;25.02.2024 23:00:01\n"
    assert read_log(log) == {"1": ["a", "b", "c"]}
    assert read_log("case;event;time\n1;b;10,5\n1;a;9\n") == {"1": ["a", "b"]}


@pytest.mark.parametrize(
    ("header", "first_time", "second_time", "clock"),
    [
        ("time", "2024-03-30 12:00:00", "2024-03-31T12:00", "local"),
        ("time", "2024-03-30T13:00:00+01:00", "2024-03-31T14:00:00+02:00", "utc"),
        ("time", "2024-03-30 12:00:00.000000000", "2024-03-31 12:00:00.000000001", "local"),
        ("time", "30.03.2024 12:00", "31.03.2024 12:00", "local"),
        ("time", "3/30/24 12:00 PM", "3/31/24 12:00 PM", "local"),
        ("time", int(FIRST_NOON), int(SECOND_NOON), "utc"),
        ("time", int(FIRST_NOON) * 1000, int(SECOND_NOON) * 1000, "utc"),
        ("date,time", "2024-03-30,12:00", "2024-03-31,12:00", "local"),
        ("time", int(FIRST_NOON), int(SECOND_NOON) * 1000, "utc"),
        ("time", "2024-03-30-12.00.00", "20240331T1200", "local"),
        ("time", "March 30th 2024 at 12:00 p.m.", "31MAR2024:12:00:00", "local"),
        ("Time [s]", int(FIRST_NOON), int(SECOND_NOON), "utc"),
        ("date,time", "20240330,120000", "20240331,120000", "local"),
        ("date,hour,minute", "2024-03-30,12,0", "2024-03-31,12,0", "local"),
        ("date,time,half", "3/30/2024,12:00,PM", "3/31/2024,12:00,PM", "local"),
        ("year,month,day,hour", "2024,3,30,12", "2024,3,31,12", "local"),
    ],
)
def test_every_time_format_gives_same_seconds(tmp_path, header, first_time, second_time, clock):
    (tmp_path / "log.csv").write_text(f"case,activity,{header}\n1,b,{second_time}\n1,a,{first_time}\n")
    data = spicefast.read(tmp_path / "log.csv")
    assert (data.corpus.columns.tolist(), data.schema.clock) == ([[FIRST_NOON], [SECOND_NOON]], clock)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_typed_times_give_same_seconds(unit, zone):
    times = pd.to_datetime([FIRST_NOON, SECOND_NOON], unit="s", utc=True).tz_convert(zone).as_unit(unit)
    frame = pd.DataFrame({"case": 1, "activity": ["a", "b"], "time": times})
    for data in map(spicefast.read, (frame, pl.from_pandas(frame))):
        assert (data.corpus.columns.tolist(), data.schema.clock) == (
            [[FIRST_NOON], [SECOND_NOON]],
            "utc" if zone else "local",
        )


def test_read_omits_ambiguous_dates_with_warning(tmp_path, caplog):
    (tmp_path / "log.csv").write_text("case,activity,time\n1,a,01/02/2024\n1,b,01/03/2024\n")
    assert spicefast.read(tmp_path / "log.csv").corpus.columns is None
    assert "Give --dates day-first, or --dates month-first" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "is_date"),
    [("date", {}, True), ("time", {"dates": "serial"}, True), ("time", {}, False)],
)
def test_serial_dates_require_column_name_or_option(tmp_path, caplog, name, options, is_date):
    (tmp_path / "log.csv").write_text(f"case,activity,{name}\n1,b,45382.5\n1,a,45381.5\n")
    data = spicefast.read(tmp_path / "log.csv", **options)
    assert data.corpus.times.tolist() == ([FIRST_NOON, SECOND_NOON] if is_date else [45381.5, 45382.5])
    assert ("--dates serial" in caplog.text) != is_date


def test_day_fractions_identify_serial_dates(tmp_path):
    (tmp_path / "log.csv").write_text("case,activity,time\n1,a,45381.5\n1,b,45381.5416666667\n")
    assert spicefast.read(tmp_path / "log.csv").corpus.times.tolist() == [FIRST_NOON, FIRST_NOON + 3600]
