import json
import re
import xml.etree.ElementTree as ElementTree
from datetime import datetime, timedelta

import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.training.run import TrainingRun
from tests.samples import DAY, format_claims_csv, generate_claims, train_claims_model

SPLIT_DATE = datetime(2024, 3, 21)


def test_back_test_trains_only_on_events_before_split_date(monkeypatch):
    training_inputs = []
    train = TrainingRun.train
    monkeypatch.setattr(
        TrainingRun,
        "train",
        lambda run, data, **options: training_inputs.append(data) or train(run, data, **options),
    )
    result = spicefast.back_test(pl.DataFrame(generate_claims()), "kn")
    expected = spicefast.read(pl.DataFrame([row for row in generate_claims() if row["time"] < SPLIT_DATE]))
    assert (list(training_inputs[0]), training_inputs[0].corpus.columns.tolist()) == (
        list(expected),
        expected.corpus.columns.tolist(),
    )
    assert (result["back_test"], result["sequences"]) == (
        {"from": SPLIT_DATE.isoformat(), "trained_on": 320},
        80,
    )


@pytest.mark.parametrize("start", ["2024-03-21", "21.03.2024", "21 March 2024 00:00"])
def test_back_test_treats_activity_added_after_split_date_as_unknown(run, tmp_path, start):
    rows = [
        {**row, "activity": "new"} if row["time"] >= SPLIT_DATE and row["activity"] == "check" else row
        for row in generate_claims()
    ]
    (tmp_path / "log.csv").write_text(format_claims_csv(rows))
    result = json.loads(
        run("evaluate", tmp_path / "log.csv", "--method", "kn", "--from", start, "--json").out
    )
    assert result["unknown"] == result["sequences"] == 80


def test_back_test_does_not_score_end_of_open_cases():
    log = pl.DataFrame([row for row in generate_claims() if row["time"] < datetime(2024, 4, 1)])
    result = spicefast.back_test(log, "kn", SPLIT_DATE)
    target_counts = {row["activity"]: row["count"] for row in result["by_activity"]}
    assert target_counts[None] == target_counts["close"] < target_counts["open"] == result["sequences"]


def test_back_test_without_times_scores_last_fifth():
    result = spicefast.back_test([["a", "b", "c"]] * 40 + [["a", "c", "b"]] * 10, "kn")
    assert (result["back_test"], result["accuracy_after_first"]) == ({"from": None, "trained_on": 40}, 0)
    assert result["successor_baseline"] == {"accuracy": 0.25, "accuracy_after_first": 0}
    # After `a`, the predicted suffix is one swap from the true one. After `a c`, it is wrongly empty.
    assert result["rest_similarity"] == 0.25


def test_back_test_trains_on_all_cases_with_tied_start_times():
    rows = [
        {"case": n, "activity": activity, "time": datetime(2024, 1, 1, hour) + timedelta(max(n - 16, 0))}
        for n in range(19, -1, -1)
        for hour, activity in enumerate("ab")
    ]
    assert spicefast.back_test(pl.DataFrame(rows), "kn")["back_test"] == {
        "from": "2024-01-02T00:00:00",
        "trained_on": 17,
    }


def test_back_test_rejects_unusable_split_date():
    with pytest.raises(
        DataError, match=r"No case starts after 2030-01-01T00:00:00\. They start from 2024-01-01"
    ):
        spicefast.back_test(pl.DataFrame(generate_claims()), "kn", "2030-01-01")
    with pytest.raises(UsageError, match="Give a date such as"):
        spicefast.back_test(pl.DataFrame(generate_claims()), "kn", "spring")
    with pytest.raises(UsageError, match="needs an event log"):
        spicefast.back_test([["a"], ["b"]], "kn", "2030-01-01")


def test_back_test_weights_recent_cases_under_drift():
    rows = [
        {"case": n, "activity": activity, "time": datetime(2024, 1, 1) + timedelta(n, hours=hour)}
        for n in range(300)
        for hour, activity in enumerate(["ask", "write" if n < 170 else "call", "done"])
    ]
    result = spicefast.back_test(pl.DataFrame(rows), "compact", device="cpu")
    assert (result["accuracy"], result["successor_baseline"]["accuracy"]) == (1, 0.75)


def test_report_has_process_map_times_and_training_curve(tmp_path):
    frame = pl.DataFrame(generate_claims()[:600]).with_columns(pl.col("activity").replace("close", "<b>&"))
    result = train_claims_model().evaluate(pl.DataFrame(generate_claims()), report=tmp_path / "page.html")
    paths = {(path["from"], path["to"]): path for path in result["map"]["paths"]}
    assert (paths["check", "escalate"]["wait"], paths[None, "open"]["probability"]) == (60, 1)
    assert 0.4 < paths["check", "escalate"]["probability"] < 0.6
    assert result["wait_error"] < result["successor_baseline"]["wait_error"] < DAY
    assert sum(period["positions"] for period in result["over_time"]) == len(generate_claims())
    page = (tmp_path / "page.html").read_text()
    assert {"When", "Accuracy over time", "Training curve", "Each activity"} <= set(
        re.findall("<h2>(.*?)</h2>", page)
    )
    spicefast.back_test(frame, "kn", report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page
    assert "<b>&" in ElementTree.fromstring(re.findall('<svg class="map".*?</svg>', page)[0]).itertext()


@pytest.mark.parametrize(
    ("evaluate_method", "false_alarm_rate"),
    [(spicefast.back_test, 1 / 200), (spicefast.cross_validate, 1 / 1000)],
)
def test_false_alarms_are_measured_on_held_out_sequences(evaluate_method, false_alarm_rate):
    normal = [["open", "edit", "save"]] * 999 + [["open", "crash"]]
    result = evaluate_method(normal, "kn", anomalous=[["save", "open"], ["open", "edit", "save"]])
    assert (result["false_alarms"], result["recall"], result["anomalous_sequences"]) == (
        false_alarm_rate,
        0.5,
        2,
    )


@pytest.mark.parametrize("arguments", ["", "--folds 3", "--model model.zip"])
def test_open_cases_are_not_false_alarms(run, tmp_path, monkeypatch, arguments):
    """One order in twenty of the sample is an open case."""
    monkeypatch.chdir(tmp_path)
    spicefast.sample("process")
    spicefast.train("orders.csv", "kn", output="model.zip")
    (tmp_path / "bad.csv").write_text(
        "case,activity,time\nB1,ship,2026-05-05 08:00\nB1,pay,2026-05-05 09:00\n"
    )
    options = arguments.split() + ["--method", "kn"] * ("model" not in arguments)
    stdout = run("evaluate", "orders.csv", "--anomalous", "bad.csv", "--report", "page.html", *options).out
    assert re.search(r"Recall +100.00%\nFalse alarms +0\.\d\d%", stdout)
    assert "False alarms" in (tmp_path / "page.html").read_text()
