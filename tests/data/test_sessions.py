"""Splitting cases into sessions with `session_gap`."""

import json
from datetime import timedelta

import polars as pl
import pytest

import spicefast
from spicefast import UsageError
from tests.reading import read_cases


def build_clicks(user_count=20):
    """Return a log in which each user makes two visits, 31 minutes apart."""
    steps = zip(["home", "cart", "pay"] * 2, [0, 30, 31, 62, 63, 64], strict=True)
    rows = [(f"u{n}", page, 1_700_000_000 + 60 * minute) for page, minute in steps for n in range(user_count)]
    return pl.DataFrame(rows, ["user", "page", "time"], orient="row")


@pytest.mark.parametrize("gap", ["30m", "1800s", "0.5 hours", timedelta(minutes=30)])
def test_session_gap_splits_cases(gap):
    visit = ["home", "cart", "pay"]
    assert read_cases(build_clicks(2), session_gap=gap) == dict.fromkeys(
        ["u0#1", "u0#2", "u1#1", "u1#2"], visit
    )


def test_session_gap_requires_duration_and_times():
    for gap in "30", "0m", "5ms", "soon":
        with pytest.raises(UsageError, match="such as 90s"):
            spicefast.read(build_clicks(), session_gap=gap)
    with pytest.raises(UsageError, match="needs an event log with times"):
        spicefast.read(build_clicks().drop("time"), session_gap="30m")


def test_model_reuses_training_session_gap(tmp_path):
    spicefast.train(build_clicks(), "kn", session_gap="30m", output=tmp_path / "model")
    model = spicefast.load(tmp_path / "model")
    clicks = build_clicks(1).head(4)
    assert model.rank(clicks, 1) == model.rank(spicefast.read(clicks), 1) == [[None], ["cart"]]
    assert len(model.rank(clicks, 1, session_gap="none")) == 1
    assert model.rank([["home"]], 1) == [["cart"]]


def test_tracker_and_watch_start_new_session_after_gap(tmp_path):
    model = spicefast.train(build_clicks(), "kn", session_gap="30m")
    clicks = build_clicks(2)
    expected = [1, 1, 2, 2, 3, 3] * 2
    single_tracker = model.tracker()
    batch_tracker = model.tracker()
    assert [single_tracker.add(*row)["position"] for row in clicks.rows()] == expected
    assert batch_tracker.add_many(*clicks.get_columns()).position.tolist() == expected
    batch_tracker.close("u0")
    assert (len(single_tracker), len(batch_tracker)) == (2, 1)
    assert model.tracker(session_gap="none").add_many(*clicks.get_columns()).position.max() == 6

    clicks.write_csv(tmp_path / "clicks.csv")
    model.watch(tmp_path / "clicks.csv", tmp_path / "out.jsonl")
    records = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [(x["id"], x["position"]) for x in records] == list(zip(clicks["user"], expected, strict=True))
