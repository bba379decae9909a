"""Naive and zoned times are never mixed, and trackers and `watch` parse times as file readers do."""

import json
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import DataError
from spicefast.formats import reading
from spicefast.formats.context import ReadContext
from spicefast.formats.parsing import times
from spicefast.formats.parsing.event_times import TimeReader, read_option_time
from spicefast.predictors.events import TimePredictor
from tests.samples import format_claims_csv, format_json_lines, train_claims_model

NAIVE = "2024-05-01T10:00:00"
ZONED = "2024-05-01T19:00:00+09:00"
UNIX = 1_714_557_600
CLOCK_MISMATCHES = [("utc", ZONED, NAIVE), ("local", NAIVE, ZONED), ("local", NAIVE, UNIX)]


def make_model(clock, **layout):
    """Return the claims model as if its training data had the given `clock` and `layout`."""
    model = train_claims_model()
    original = model.predictor
    settings = {**original.settings, "clock": clock}
    predictor = TimePredictor(
        original.method, original.vocabulary, original.arrays, settings, original.members
    )
    return spicefast.Model(predictor, replace(model.manifest, reading={**model.manifest.reading, **layout}))


def make_events(values):
    return [{"case": f"c{index}", "activity": "open", "time": value} for index, value in enumerate(values)]


def write_log(path, values):
    path.write_text(
        (format_json_lines if path.suffix == ".jsonl" else format_claims_csv)(make_events(values))
    )
    return path


def read_times(data, **options):
    """Return the times in seconds and the clock, as read for prediction."""
    dataset = reading.read_dataset(data, ReadContext(options, "answer", keeps_times=True), 1)
    return dataset.corpus.columns[:, 0].tolist(), dataset.schema.clock


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("clock", "valid_time", "invalid_time"), [*CLOCK_MISMATCHES, ("utc", ZONED, "2024-05-01 19:00 JST")]
)
def test_tasks_reject_mismatched_clock(tmp_path, clock, valid_time, invalid_time):
    model = make_model(clock)
    valid_log = write_log(tmp_path / "good.csv", [valid_time])
    invalid_log = write_log(tmp_path / "bad.csv", [invalid_time])
    for task in (
        model.rank,
        model.complete,
        model.evaluate,
        lambda log: model.infer(log, tmp_path / "out.csv"),
    ):
        task(valid_log)
        with pytest.raises(DataError, match="dates with no time zone"):
            task(invalid_log)


@pytest.mark.parametrize(("clock", "valid_time", "invalid_time"), CLOCK_MISMATCHES)
def test_tracker_rejects_mismatched_clock_and_stays_unchanged(clock, valid_time, invalid_time):
    tracker = make_model(clock).tracker()
    with pytest.raises(DataError, match="dates with no time zone"):
        tracker.add("a", "open", invalid_time)
    with pytest.raises(DataError, match=r"times\[2\].*dates with no time zone"):
        tracker.add_many(["a", "b", "c"], ["open"] * 3, [valid_time, None, invalid_time])
    assert len(tracker) == 0


def test_predictions_for_zoned_times_are_in_utc(tmp_path):
    model = make_model("utc")
    (expected,) = model.complete(write_log(tmp_path / "log.csv", [ZONED])).next_at
    assert expected.tzinfo == UTC
    tracker = model.tracker()
    values = [ZONED, datetime.fromisoformat(ZONED), UNIX, UNIX * 1000, str(UNIX), "01 May 2024 12:00 CEST"]
    assert {tracker.add(index, "open", value)["next_at"] for index, value in enumerate(values)} == {expected}


@pytest.mark.parametrize("suffixes", ["csv csv", "csv parquet", "parquet csv", "parquet parquet", "xes csv"])
@pytest.mark.parametrize("values", [(NAIVE, ZONED), (ZONED, NAIVE)])
def test_files_with_different_clocks_are_rejected(tmp_path, suffixes, values):
    paths = [tmp_path / f"{index}.{suffix}" for index, suffix in enumerate(suffixes.split())]
    for path, value in zip(paths, values, strict=True):
        spicefast.convert(write_log(tmp_path / "source.csv", [value]), path, case="case")
    with pytest.raises(DataError, match="time zone"):
        read_times(paths)
    with pytest.raises(DataError, match="time zone"):
        make_model("local" if values[0] == NAIVE else "utc").evaluate(paths)


@pytest.mark.parametrize("first_times", [[UNIX], [UNIX + 0.5], [ZONED]])
@pytest.mark.parametrize("second_times", [[datetime(2024, 5, 1)], [NAIVE]])
def test_tables_with_different_time_types_are_rejected(tmp_path, first_times, second_times):
    paths = [tmp_path / "first.parquet", tmp_path / "second.parquet"]
    for path, values in zip(paths, (first_times, second_times), strict=True):
        pl.DataFrame(make_events(values)).write_parquet(path)
    for ordered_paths in paths, paths[::-1]:
        with pytest.raises(DataError, match=r"is not a (time|number)|time zone"):
            read_times(ordered_paths)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xes"])
@pytest.mark.parametrize(
    ("value", "dates", "clock"),
    [
        (NAIVE, None, "local"),
        (ZONED, None, "utc"),
        (UNIX, None, "utc"),
        (202405011000, None, "local"),
        (75, None, "numbers"),
        ("2024-05-01 10:00 JST", None, "local"),
        ("2024-05-01T10:00Z", "%Y-%m-%dT%H:%MZ", "utc"),
        (ZONED, "%Y-%m-%dT%H:%M:%S%z", "utc"),
        (ZONED, "%Y-%m-%dT%H:%M:%S%:z", "utc"),
    ],
)
def test_converted_file_has_clock_of_original(tmp_path, suffix, value, dates, clock):
    options = {"dates": dates} if dates else {}
    original = write_log(tmp_path / "log.csv", [value])
    spicefast.convert(original, tmp_path / f"converted.{suffix}", case="case", **options)
    assert read_times(original, **options)[1] == clock
    assert read_times(tmp_path / f"converted.{suffix}") == read_times(original, **options)
    model = make_model(clock, **options)
    assert model.rank(original) == model.rank(tmp_path / f"converted.{suffix}")
    model.tracker().add("a", "open", value)


NUMBERS = [
    20240501,
    202405011000,
    20240501100000,
    31012024,
    1132024,
    202405011000.0,
    20241301,
    240501,
    0,
    -3,
    7.5,
]
UNIX_TIMES = [UNIX, UNIX + 0.25, UNIX * 10**3, UNIX * 10**6, UNIX * 10**9]
TEXTS = [
    NAIVE,
    ZONED,
    "2024-05-01",
    "13/05/2024 10:00",
    "May 1, 2024 10:00 PM",
    "01/May/2024:10:00:00 +0200",
    "13.05.2024 10:00:00,250",
    "2024-05-01 10:00 CEST",
    "20240501T100000Z",
    "10:30:00",
]


@pytest.mark.parametrize("value", [*NUMBERS, *UNIX_TIMES, *TEXTS])
def test_time_reader_matches_file_reader(tmp_path, value):
    expected_seconds, expected_clock = read_times(write_log(tmp_path / "log.csv", [value]))
    assert read_times(pl.DataFrame(make_events([value]))) == (expected_seconds, expected_clock)
    representations = (
        [value] if isinstance(value, str) else [value, str(value), np.array(value)[()], Decimal(value)]
    )
    for representation in representations:
        assert TimeReader({}).read([representation]) == (expected_seconds, expected_clock, {})


def test_tracker_reads_every_local_time_format():
    tracker = make_model("local").tracker()
    values = [NAIVE, 202405011000, "202405011000", 20240501100000, np.datetime64(NAIVE), "1 May 2024 10:00"]
    next_times = [tracker.add(index, "open", value)["next_at"] for index, value in enumerate(values)]
    assert (len(set(next_times)), next_times[0].year) == (1, 2024)
    assert tracker.add_many(range(10, 16), ["open"] * 6, values).next_at == next_times
    for value in "soon", float("inf"), object():
        with pytest.raises(DataError, match="not a time"):
            tracker.add("late", "open", value)


def test_tracker_uses_training_date_order():
    with pytest.raises(DataError, match="two ways"):
        make_model("local").tracker().add("a", "open", "01052024")
    tracker = make_model("local", dates="day-first", time=["date"]).tracker()
    values = [date(2024, 5, 1), "01052024", 1052024, "010524", "01/05/2024"]
    assert len(set(tracker.add_many(range(5), ["open"] * 5, values).next_at)) == 1


@pytest.mark.parametrize(("clock", "value"), [("numbers", 20240501), ("utc", 1_132_012_101_010)])
def test_number_that_resembles_date_keeps_model_clock(clock, value):
    assert make_model(clock).tracker().add("a", "open", value)["position"] == 1


def test_read_option_time_parses_compact_date():
    assert read_option_time(202405011000, None, "--from").seconds == UNIX


@pytest.mark.parametrize(
    "invalid_time",
    [ZONED, UNIX, 0, "soon", "2024-13-45T10:00:00", "45/13/2024 10:00", "01 May 2024 10:00 CET"],
)
@pytest.mark.parametrize("valid_time", [NAIVE, "01 May 2024 10:00"])
def test_watch_parses_invalid_times_in_few_passes(tmp_path, monkeypatch, caplog, valid_time, invalid_time):
    calls = []
    parse = times.parse_times
    monkeypatch.setattr(times, "parse_times", lambda *args: calls.append(args) or parse(*args))
    model = make_model("local")
    calls.clear()
    with pytest.raises(DataError, match="200 of 400 lines"):
        model.watch(
            write_log(tmp_path / "events.jsonl", [valid_time, invalid_time] * 200), tmp_path / "out.jsonl"
        )
    assert [row["id"] for row in read_json_lines(tmp_path / "out.jsonl")] == [
        f"c{i}" for i in range(0, 400, 2)
    ]
    assert "line 2 is left out" in caplog.text
    assert len(calls) < 10


def test_watch_reports_plain_number_among_unix_times(tmp_path):
    log = write_log(tmp_path / "events.jsonl", [UNIX, 0, UNIX * 1000, UNIX])
    with pytest.raises(DataError, match="1 of 4 lines"):
        make_model("utc").watch(log, tmp_path / "out.jsonl")
    assert len({row["next_at"] for row in read_json_lines(tmp_path / "out.jsonl")}) == 1


@pytest.mark.parametrize(
    ("header", "rows", "options"),
    [
        ("date,time", ["2024-05-13,10:00", "2024-05-14 00:00:00,11:30"], {}),
        ("year,month,day,hour", ["2024,5,13,10", "2024,12,1,0"], {}),
        ("time", ["13/05/2024 10:00", "01/06/2024 10:00"], {}),
        ("time", ["2024|13|05"] * 100, {"dates": "%Y|%d|%m"}),
    ],
)
def test_watch_reads_time_columns_as_complete_does(tmp_path, header, rows, options):
    log = tmp_path / "log.csv"
    log.write_text(f"case,activity,{header}\n" + "".join(f"c{i},open,{row}\n" for i, row in enumerate(rows)))
    model = make_model("local", time=["absent"])
    model.watch(log, tmp_path / "out.jsonl", **options)
    actual = [datetime.fromisoformat(row["next_at"]) for row in read_json_lines(tmp_path / "out.jsonl")]
    assert actual == model.complete(log, as_of="last-event", **options).next_at
