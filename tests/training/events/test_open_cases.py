"""Training on logs with open cases, and detection of target leakage in attributes."""

import json
from datetime import datetime

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError, Vocabulary
from spicefast.data import cases
from spicefast.training.context import TrainingContext
from spicefast.training.events import leakage
from spicefast.training.events.open_cases import find_open_cases
from spicefast.training.events.prepare import prepare_event_log
from spicefast.training.neighbours import fit
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import format_claims_csv, generate_claims

EXPORT_TIME = datetime(2024, 1, 25)
EXPORTED_EVENTS = [row for row in generate_claims() if row["time"] < EXPORT_TIME]
OPEN_CASE_IDS = sorted(
    {row["case"] for row in EXPORTED_EVENTS}
    - {row["case"] for row in EXPORTED_EVENTS if row["activity"] == "close"}
)


def compute_mean_end_probability(model):
    rankings = model.rank(pl.DataFrame([row for row in EXPORTED_EVENTS if row["case"] in OPEN_CASE_IDS]), 99)
    return np.mean(
        [probs[ranking.index(None)] for ranking, probs in zip(rankings, rankings.probs, strict=True)]
    )


def test_detect_open_cases_finds_running_cases():
    data = spicefast.read(pl.DataFrame(EXPORTED_EVENTS))
    assert sorted(np.array(data.ids)[cases.detect_open_cases(data.corpus)]) == OPEN_CASE_IDS
    assert len(OPEN_CASE_IDS) > 5


def test_detect_open_cases_treats_long_silent_case_as_ended():
    events_with_abandoned_cases = [
        row
        for row in generate_claims()
        if int(row["case"][1:]) % 7 or row["activity"] == "open" or int(row["case"][1:]) > 350
    ]
    assert not cases.detect_open_cases(spicefast.read(pl.DataFrame(events_with_abandoned_cases)).corpus).any()


@pytest.mark.parametrize(
    "options",
    [
        {"method": "kn"},
        {"method": "hmm", "tied": True},
        {"method": "3gram", "time": "none", "ends_with": "close"},
    ],
)
def test_training_does_not_learn_end_from_open_cases(options, caplog):
    uncensored_model = spicefast.train(
        pl.DataFrame(EXPORTED_EVENTS), **{**options, "time": "none", "ends_with": ()}
    )
    assert (
        compute_mean_end_probability(spicefast.train(pl.DataFrame(EXPORTED_EVENTS), **options))
        < 0.01
        < 0.03
        < compute_mean_end_probability(uncensored_model)
    )
    assert f"{len(OPEN_CASE_IDS)} of 96 cases may still be running" in caplog.text


def test_training_learns_events_of_open_cases():
    model = spicefast.train([["a", "b", "end"]] * 20 + [["a", "new", "b"]] * 30, "kn", ends_with="end")
    assert model.rank([["a"], ["a", "new"], ["a", "new", "b"]], 1) == [["new"], ["b"], ["end"]]


@pytest.mark.parametrize("method", ["kn", "3gram"])
def test_training_does_not_learn_end_from_looping_open_case(method):
    looping_case = ["a", *["x"] * 8]
    rankings = spicefast.train([["a", "end"]] * 5 + [looping_case] * 30, method, ends_with="end").rank(
        [looping_case]
    )
    probs = dict(zip(rankings[0], rankings.probs[0], strict=True))
    assert probs[None] < 0.005
    assert probs["x"] > 0.95


def test_training_treats_log_of_only_open_cases_as_finished(caplog):
    events = [(case, "wait", 1_700_000_000 + case + step) for case in range(30) for step in (-1000, -500, 0)]
    log = pl.DataFrame(events, ["case", "activity", "time"], orient="row")
    model = spicefast.train(log, "compact", epochs=10, device="cpu", threads=1)
    assert "all cases may still be running" in caplog.text
    assert model.complete(log[:1]).remaining == [1000]


def test_neighbours_trends_count_open_sessions_as_recent():
    events = [
        (case, item, 100 * case + step)
        for case in range(60)
        for step, item in enumerate(["home", "old", "exit"] if case < 50 else ["home", "new"])
    ]
    data = spicefast.read(pl.DataFrame(events, ["case", "activity", "time"], orient="row"))
    vocabulary, corpus = Vocabulary.learn(data)
    open_cases = find_open_cases(corpus, vocabulary, [vocabulary.ids["exit"]], None, False)
    corpus, _ = prepare_event_log(corpus, data.schema, vocabulary, True, open_cases, 0, 1)
    trends = (
        fit.fit_neighbours_with_holdout(TrainingContext(HoldoutSplit(corpus, 0), vocabulary), 1)
        .refit()
        .arrays["traits"][:, 1]
    )
    assert trends[vocabulary.ids["new"]] > 0 > trends[vocabulary.ids["old"]]


@pytest.mark.parametrize("command", ["infer", "complete"])
@pytest.mark.parametrize("is_saved_in_model", [True, False])
def test_commands_predict_only_for_open_cases(run, tmp_path, command, is_saved_in_model):
    (log := tmp_path / "log.csv").write_text(format_claims_csv(EXPORTED_EVENTS))
    option = ["--ends-with", "close"]
    model_path = tmp_path / "model.zip"
    run("train", log, "--method", "kn", "-o", model_path, *option * is_saved_in_model)
    result = run(command, log, "--model", model_path, *option * (not is_saved_in_model))
    assert sorted(line.partition(",")[0] for line in result.out.splitlines()[1:]) == OPEN_CASE_IDS
    assert f"Left out {96 - len(OPEN_CASE_IDS)} finished cases" in result.err
    assert len(spicefast.load(model_path).rank([["open", "close"]])) == 1
    log.write_text(format_claims_csv([row for row in EXPORTED_EVENTS if row["case"] not in OPEN_CASE_IDS]))
    result = run(command, log, "--model", model_path, *option)
    assert len(result.out.splitlines()) == 1
    assert "Every case has finished" in result.err


def test_training_rejects_ends_with_that_matches_no_case():
    with pytest.raises(UsageError, match="Did you mean 'close'"):
        spicefast.train(pl.DataFrame(EXPORTED_EVENTS), "kn", ends_with="Closed")
    with pytest.raises(DataError, match="No case ends as --ends-with says"):
        spicefast.train([["a", "b"]], "kn", ends_with="a")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pl.col("activity").str.join(">").over("case"), "all of a case's activities"),
        ((pl.col("activity") == "refuse").any().over("case"), "whether a later activity will come"),
        (pl.col("activity").shift(-1).over("case"), "the next activity"),
        (pl.col("time").max().over("case"), "the time that a case has left"),
        (
            (pl.col("time").max() - pl.col("time").min()).dt.total_seconds().over("case"),
            "how long a case will take",
        ),
        (pl.col("team"), None),
        (pl.col("amount"), None),
        (pl.col("time").min().over("case"), None),
        (pl.col("case").str.slice(1), None),
    ],
)
def test_detect_target_leakage_describes_leaked_target(column, expected):
    vocabulary, corpus = Vocabulary.learn(
        spicefast.read(pl.DataFrame(generate_claims()).with_columns(x=column), use="x")
    )
    assert leakage.detect_target_leakage(corpus, 0, vocabulary.eos_id) == expected


def test_training_warns_of_target_leakage(caplog):
    frame = pl.DataFrame(generate_claims()[:400]).with_columns(enddate=pl.col("time").max().over("case"))
    spicefast.train(frame, use=["team", "enddate"], budget=0.001)
    assert ["'enddate'" in x for x in caplog.messages if "give the future away" in x] == [True]


def test_info_counts_open_cases_and_lists_attributes(run, tmp_path):
    (tmp_path / "log.csv").write_text(format_claims_csv(EXPORTED_EVENTS))
    summary = json.loads(run("info", tmp_path / "log.csv", "--json").out)
    assert (summary["open_cases"], summary["attributes"]) == (len(OPEN_CASE_IDS), ["team", "amount"])
