"""Trained targets and outcomes, deadlines and reasons, on a log whose causes are known."""

import json
from datetime import datetime, timedelta

import numpy as np
import onnxruntime
import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.tasks.evaluate.metrics import compute_auc, compute_wilson_interval
from spicefast.training.events import outcomes
from tests.samples import generate_claims, train_claims_model

CLAIMS = pl.DataFrame(generate_claims()).with_columns(
    verdict=pl.when(pl.col("amount") > 700).then(pl.lit("bad")).otherwise(pl.lit("good"))
)
OPENED = CLAIMS.filter(activity="open")
CHECKED = CLAIMS.filter(pl.col("activity").is_in(["open", "check"]))
QUICK = {"method": "compact", "epochs": 2, "threshold": False, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def model():
    # Naming the target as an attribute too must not make it an input.
    return spicefast.train(
        CLAIMS, use=["verdict", "team", "amount"], target="Verdict", outcome="escalate", **QUICK
    )


def complete(model, frame, **options):
    return model.complete(frame, **{"as_of": "last-event", "samples": 1, **options})


def test_target_follows_its_attribute_and_is_never_an_input(model):
    results = complete(model, OPENED)
    bad_probs = np.array([row["bad"] for row in results.target])
    assert np.mean((bad_probs > 0.5) == (OPENED["amount"] > 700).to_numpy()) > 0.95
    assert complete(model, OPENED.with_columns(verdict=pl.lit("bad"))).target == results.target
    assert complete(model, OPENED.drop("verdict")).target == results.target
    info = model.info()
    assert (info["target"], info["target_labels"], info["outcomes"]) == (
        "verdict",
        ["bad", "good"],
        ["escalate"],
    )
    assert (info["reading"]["use"], next(iter(info["attribute_effects"]))) == (["team", "amount"], "amount")


def test_trained_outcome_follows_the_wait_and_is_the_default(model):
    waits = CHECKED.group_by("case", maintain_order=True).agg(wait=pl.col("time").diff().last())["wait"]
    chances = complete(model, CHECKED).chance
    assert np.abs(chances - (waits > timedelta(days=1)).to_numpy()).mean() < 0.02
    both = complete(model, CHECKED, outcome=["close", "escalate"]).chances
    assert [row["escalate"] for row in both] == pytest.approx(chances, abs=1e-6)


def test_trained_outcome_takes_silence_into_account(model):
    case = OPENED.head(1)
    soon, later = (
        complete(model, case, as_of=case["time"][0] + timedelta(days=days)).chance[0] for days in (0.001, 1.5)
    )
    assert soon == pytest.approx(complete(model, case).chance[0], abs=0.05)
    assert later >= soon - 0.05
    assert complete(model, CLAIMS.filter(case="c0"), as_of=datetime(2025, 1, 1)).chance[0] < 0.01


def test_later_events_change_no_prediction(model):
    later_events = CLAIMS.filter(pl.col("case") == "c399")
    alone = complete(model, CHECKED.head(20), deadline="3d", explain=True)
    together = complete(model, pl.concat([CHECKED.head(20), later_events]), deadline="3d", explain=True)
    assert list(alone) == list(together)[:10]


def test_first_reason_names_the_known_cause(model):
    large_claims = CHECKED.filter(pl.col("amount") > 750)
    first_reasons = [reasons[0] for reasons in complete(model, large_claims, explain=True).reasons]
    assert np.mean([x.get("attribute") == "amount" and x["effect"] > 0.3 for x in first_reasons]) >= 0.95
    assert first_reasons[0]["value"] == large_claims["amount"][0]


def test_reasons_explain_the_next_symbol_of_any_model():
    model = spicefast.train([["a", "x", "b"], ["c", "x", "d"]] * 50, "kn", order=4)
    (reasons,) = model.complete([["a", "x"]], explain=True).reasons
    assert {reason["event"] for reason in reasons} == {"a", "x"}
    assert min(reason["effect"] for reason in reasons) > 0.3
    assert model.complete([[]], explain=True).reasons == [[]]


def test_lateness_agrees_with_the_bounds_and_with_silence():
    model = train_claims_model()
    case = OPENED.head(1)
    for as_of in "last-event", case["time"][0] + timedelta(hours=30):
        row = complete(model, case, as_of=as_of)[0]
        for key, expected in ("remaining_low", 0.9), ("remaining", 0.5), ("remaining_high", 0.1):
            late = complete(model, case, as_of=as_of, deadline=timedelta(seconds=row[key])).late[0]
            assert late == pytest.approx(expected, abs=0.03)
    assert complete(model, case, as_of=as_of, deadline="1d").late[0] > 0.97
    assert complete(model, CLAIMS.filter(case="c0"), deadline="1m").late[0] == 1


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_save_complete_writes_new_columns_last(model, tmp_path, suffix):
    frame = OPENED.head(3).with_columns(team=pl.lit('=a,"b'))
    path = tmp_path / f"out.{suffix}"
    model.save_complete(frame, path, deadline="3d", explain=True, samples=2, as_of="last-event")
    expected = complete(model, frame, deadline="3d", explain=True, samples=2)
    if suffix == "jsonl":
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        assert list(rows[0])[-3:] == ["target", "late", "reasons"]
        assert [row["reasons"] for row in rows] == expected.reasons
    else:
        table = getattr(pl, f"read_{suffix}")(path)
        assert table.columns[-4:] == ["target_bad", "target_good", "late", "reasons"]
        assert list(map(json.loads, table["reasons"])) == expected.reasons


def test_complete_answers_no_case_if_all_have_finished(model):
    assert len(model.complete(CLAIMS, ends_with="close", deadline="3d", explain=True)) == 0


def test_export_has_the_target_and_the_chances(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    frame = CHECKED.head(10)
    inputs = {
        "symbols": np.array([model.vocabulary.ids[x] for x in frame["activity"]]).reshape(5, 2),
        "lengths": np.full(5, 2),
        "times": frame["time"].dt.epoch("s").to_numpy().astype(float).reshape(5, 2),
        "attribute.team": frame["team"].to_numpy().reshape(5, 2),
        "attribute.amount": frame["amount"].to_numpy().astype(float).reshape(5, 2),
    }
    target, chances = session.run(["target", "chances"], inputs)
    expected = complete(model, frame)
    np.testing.assert_allclose(target, [list(row.values()) for row in expected.target], atol=1e-4)
    np.testing.assert_allclose(chances[:, 0], expected.chance, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["target_labels"]) == ["bad", "good"]
    assert complete(spicefast.load(tmp_path / "model.onnx"), frame).target == expected.target


def test_tracker_answers_for_a_model_with_outcomes(model):
    assert model.tracker(1).add("c", "open", datetime(2024, 1, 1), {"amount": 5})["next"] == ["check"]


def test_evaluate_scores_each_probability_beside_a_baseline(run, model, tmp_path):
    CLAIMS.write_csv(tmp_path / "log.csv")
    model.save(tmp_path / "model.zip")
    command = "evaluate", tmp_path / "log.csv", "--model", tmp_path / "model.zip", "--deadline", "3d"
    scores = json.loads(run(*command, "--json").out)["outcomes"]
    assert [x["name"] for x in scores] == ["bad", "good", "escalate", "late"]
    assert all(x["brier"] < x["baseline_brier"] and x["auc"] > 0.7 for x in scores)
    unfinished = CLAIMS.filter(pl.col("activity") != "close")
    assert scores[0]["prefixes"] == sum(x["prefixes"] for x in scores[0]["by_length"]) == len(unfinished)
    assert "escalate is still to come" in run(*command, "--report", tmp_path / "report.html").out
    assert "<h3>Label bad</h3>" in (tmp_path / "report.html").read_text()
    assert [x["name"] for x in model.evaluate(CLAIMS.drop("verdict"))["outcomes"]] == ["escalate"]
    with pytest.raises(DataError, match="No case has a label under 'grade'"):
        model.evaluate(CLAIMS, target="grade")


def test_report_lists_the_open_cases_most_at_risk(model, tmp_path):
    open_cases = CHECKED.tail(60).with_columns(case="<b>" + pl.col("case"))
    frame = pl.concat([CLAIMS, open_cases])
    risks = model.evaluate(frame, report=tmp_path / "report.html", ends_with="close")["at_risk"]
    results = model.complete(frame, ends_with="close", explain=True, samples=1)
    ranking = sorted(results, key=lambda row: -row["target"]["bad"])
    expected = [row for row in ranking[:20] if row["target"]["bad"] >= 0.01]
    assert (risks["name"], risks["open_cases"]) == ("bad", 30)
    assert [(x["id"], x["reasons"]) for x in risks["cases"]] == [(x["id"], x["reasons"]) for x in expected]
    page = (tmp_path / "report.html").read_text()
    assert "<td>&lt;b&gt;c" in page
    assert "move the probabilities most: amount" in page


def test_report_opens_with_a_score_that_loses_to_its_baseline(model, tmp_path):
    swapped = CLAIMS.with_columns(pl.col("verdict").replace({"bad": "good", "good": "bad"}))
    model.evaluate(swapped, report=tmp_path / "report.html")
    first_finding = (tmp_path / "report.html").read_text().split("<li>")[1]
    assert first_finding.startswith("<strong>On whether a case gets the label bad")
    assert "worse than always answering" in first_finding


def test_compute_wilson_interval_is_wide_for_few_trials():
    assert compute_wilson_interval(1.0, 2) == pytest.approx((0.342, 1), abs=0.001)
    assert compute_wilson_interval(0.5, 100) == pytest.approx((0.404, 0.596), abs=0.001)


def test_back_test_hides_labels_of_cases_that_were_running(monkeypatch):
    train_outcome_model = outcomes.train_outcome_model
    unlabelled_counts = []

    def count_and_train(context, corpus, target, *args):
        unlabelled_counts.append(np.count_nonzero(target.classes < 0))
        return train_outcome_model(context, corpus, target, *args)

    monkeypatch.setattr(outcomes, "train_outcome_model", count_and_train)
    start = datetime(2024, 3, 1)
    result = spicefast.back_test(
        CLAIMS, "compact", start, target="verdict", use="amount", epochs=1, device="cpu"
    )
    spans = CLAIMS.group_by("case").agg(first=pl.min("time"), last=pl.max("time"))
    assert unlabelled_counts == [len(spans.filter(pl.col("first") < start, pl.col("last") >= start))]
    assert result["outcomes"][0]["auc"] > 0.98


def test_back_test_hides_labels_of_cases_that_never_ended():
    unfinished = CLAIMS.filter((pl.col("verdict") == "good") | (pl.col("activity") != "close"))
    with pytest.raises(DataError, match="in the training cases, got 1"):
        spicefast.back_test(unfinished, "compact", target="verdict", ends_with="close")


def test_back_test_names_an_outcome_that_only_held_out_cases_have():
    with pytest.raises(DataError, match="'c' occurs only in the held-out cases"):
        spicefast.back_test([["a", "b"]] * 20 + [["a", "c"]], "compact", outcome="c")


def test_evaluate_does_not_score_the_event_that_reveals_the_target():
    endings = np.random.default_rng(0).choice(["ship", "cancel"], 200)
    rows = [(case, x, ending) for case, ending in enumerate(endings.tolist()) for x in ("open", ending)]
    frame = pl.DataFrame(rows, ["case", "activity", "result"], orient="row")
    scores = spicefast.train(frame, target="result", **QUICK).evaluate(frame)["outcomes"]
    assert [x["auc"] for x in scores] == [0.5, 0.5]


def test_evaluate_scores_prefixes_at_which_a_case_may_end():
    sequences = ([["open"]] * 4 + [["open", "refund"]]) * 40
    (scores,) = spicefast.train(sequences, outcome="refund", **QUICK).evaluate(sequences)["outcomes"]
    assert scores["rate"] == 0.2
    assert scores["calibration_error"] < 0.03


def test_evaluate_counts_overdue_open_cases_as_late():
    is_stuck = (pl.col("verdict") == "bad") & (pl.col("activity") != "open")
    frame = CLAIMS.filter(~is_stuck)
    (scores,) = train_claims_model().evaluate(frame, deadline="30d", ends_with="close")["outcomes"]
    assert scores["by_length"][0]["rate"] == pytest.approx((OPENED["verdict"] == "bad").mean(), abs=0.05)


def test_evaluate_scores_a_label_that_the_model_never_saw(model):
    scores = model.evaluate(CLAIMS.with_columns(pl.col("verdict").replace("bad", "worse")))["outcomes"]
    assert (scores[2]["name"], scores[2]["auc"]) == ("worse", 0.5)


def test_target_keeps_the_spelling_of_its_labels():
    labels = ["1.1", "1.10", "10%", "2024-01-01"]
    frame = pl.DataFrame({"case": range(40), "result": labels * 10})
    frame = frame.join(pl.DataFrame({"activity": ["a", "b"]}), how="cross")
    assert spicefast.train(frame, target="result", **QUICK).info()["target_labels"] == labels


def test_every_session_gets_a_label_from_the_last_row_of_its_case(model):
    last_rows_only = CLAIMS.with_columns(pl.when(pl.col("activity") == "close").then("verdict"))
    expected, actual = (model.evaluate(x, session_gap="1d")["outcomes"] for x in (CLAIMS, last_rows_only))
    assert actual == expected


def test_reasons_omit_the_activity_that_starts_every_case(model):
    all_reasons = complete(model, CHECKED, deadline="3d", explain=True).reasons
    assert {x["event"] for reasons in all_reasons for x in reasons if "event" in x} == {"check"}


def test_save_complete_writes_unknown_lateness_as_null(model, tmp_path):
    model.save_complete([[]], tmp_path / "out.jsonl", deadline="3d")
    assert json.loads((tmp_path / "out.jsonl").read_text())["late"] is None


def test_networks_learn_a_target_that_no_linear_model_can(monkeypatch):
    monkeypatch.setattr(outcomes, "_MIN_NETWORK_CASES", 100)
    first, second = np.random.default_rng(0).integers(2, size=(2, 600))
    frame = pl.DataFrame({"case": range(600), "x": first, "y": second, "label": first ^ second})
    frame = frame.join(pl.DataFrame({"activity": ["a", "b"]}), how="cross")
    model = spicefast.train(frame, use=["x", "y"], target="label", **{**QUICK, "epochs": 10})
    probs = np.array([row["1"] for row in model.complete(frame).target])
    assert np.abs(probs - (first ^ second)).mean() < 0.1


def test_outcome_is_learned_from_sequences_with_no_columns():
    model = spicefast.train([["a", "x", "b"], ["c", "x", "d"]] * 30, outcome="b", **QUICK)
    assert model.complete([["a"], ["c", "x"], ["a", "x", "b"]]).chance == pytest.approx([1, 0, 0], abs=0.05)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (CLAIMS, {"target": "verdict", "method": "kn"}, UsageError, "Leave out --target"),
        (CLAIMS, {"target": "grade"}, DataError, "Correct --target"),
        (CLAIMS, {"target": "amount"}, DataError, "from 2 to 32 distinct labels"),
        (CLAIMS.with_columns(step=pl.col("activity")), {"target": "step"}, DataError, "case 'c0' has"),
        ([["a", "b"]], {"target": "verdict"}, DataError, "needs a table"),
        (CLAIMS, {"outcome": "escalated"}, UsageError, "--outcome"),
    ],
)
def test_train_rejects_unusable_outcomes(data, options, error, message):
    with pytest.raises(error, match=message):
        spicefast.train(data, **options)


def test_deadline_needs_times(model, trained):
    with pytest.raises(UsageError, match="learned from times"):
        trained("kn").complete([[0]], deadline="3d")
    with pytest.raises(UsageError, match="this data has none"):
        model.complete([["open"]], deadline="3d")


def test_find_later_occurrences_looks_within_each_case():
    corpus = Corpus.from_sequences([[0, 1, 0], [], [1], [0]])
    assert cases.find_later_occurrences(corpus, 1).tolist() == [1, 1, 0, 0, 0, 1, 0, 0, 0]


def test_compute_auc_counts_ties_as_half():
    assert compute_auc(np.array([1, 0]), np.array([1, 2])) == 3.5 / 4
