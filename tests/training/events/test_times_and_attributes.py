"""Models trained on an event log's times and attributes."""

import csv
import io
import json
import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import DataError, UsageError
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.training import extra
from tests.samples import DAY, format_claims_csv, format_json_lines, generate_claims, train_claims_model

DURATION_COLUMNS = [f"{name}{end}" for name in ("wait", "remaining") for end in ("", "_low", "_high")]
START = datetime(2025, 3, 3, 9)


def build_running_events(*cases):
    """Return the events of `cases`, each a tuple of team, amount and days from "open" to "check"."""
    return [
        {
            "case": str(n),
            "activity": activity,
            "time": START + timedelta(days),
            "team": team,
            "amount": amount,
        }
        for n, (team, amount, delay) in enumerate(cases)
        for activity, days in (("open", 0), ("check", delay))
    ]


RUNNING_EVENTS = build_running_events(
    ("fast", 100, 0.25), ("fast", 900, 0.25), ("slow", 100, 0.25), ("fast", 100, 2.5)
)


@pytest.fixture(scope="module")
def model():
    return train_claims_model()


@pytest.fixture
def cli_args(model, tmp_path):
    model.save(tmp_path / "model.zip")
    (tmp_path / "running.csv").write_text(format_claims_csv(RUNNING_EVENTS))
    return tmp_path / "running.csv", "--model", tmp_path / "model.zip"


def test_rank_depends_on_times_and_attributes(model):
    rankings = model.rank(pl.DataFrame(RUNNING_EVENTS), 1)
    assert rankings == [["pay"], ["refuse"], ["pay"], ["escalate"]]
    assert rankings.probs.min() > 0.8


def test_model_predicts_from_symbols_alone_for_list_input(model):
    rankings = model.rank([["open", "check"]], 3)
    assert rankings == [["escalate", "pay", "refuse"]]
    np.testing.assert_allclose(rankings.probs[0], [0.5, 0.35, 0.15], atol=0.12)
    (row,) = model.complete([["open", "check", "pay"]])
    assert (row["rest"], row["next_at"]) == (["close"], None)
    assert 600 <= row["wait_low"] < row["wait"] < row["wait_high"] <= 7200


def test_complete_suffix_and_outcome_depend_on_attributes(model):
    results = model.complete(
        pl.DataFrame(build_running_events(("fast", 100, 2.5), ("fast", 900, 2.5))), outcome="refuse"
    )
    assert results.rest == [["escalate", "pay", "close"], ["escalate", "refuse", "close"]]
    assert results.chance[0] < 0.2 < 0.8 < results.chance[1]


def test_complete_predicts_wait_and_remaining_time(model):
    results = model.complete(pl.DataFrame(RUNNING_EVENTS), as_of="last-event")
    assert results.wait[[0, 3]].tolist() == [3600, 60]
    assert 2 * DAY <= results.wait_low[2] < results.wait[2] < results.wait_high[2] <= 4 * DAY
    assert results.remaining[0] < DAY / 4 < 2 * DAY < results.remaining[2]
    assert results.next_at[0] == START + timedelta(hours=7)
    assert results.ends_at[2] == START + timedelta(0.25, results.remaining[2])
    assert results.to_polars()["ends_at"].to_list() == list(results.to_pandas()["ends_at"]) == results.ends_at


def test_time_intervals_cover_most_held_out_times(model):
    scores = model.evaluate(pl.DataFrame(generate_claims(500)[len(generate_claims()) :]))
    assert 0.7 < scores["remaining_coverage"] < 0.93
    assert scores["wait_error"] < DAY / 2
    assert scores["rest_similarity"] > 0.85


def test_predictions_ignore_events_after_prefix(model):
    rows = generate_claims()[:200]
    rng = np.random.default_rng(0)
    positions = pl.DataFrame(rows).select(pl.int_range(pl.len()).over("case")).to_series()
    changed_rows = [
        row
        if position < 2
        else {
            **row,
            "activity": str(rng.choice(["open", "pay", "new"])),
            "time": row["time"] + timedelta(position * 9),
            "team": "other",
            "amount": int(rng.integers(1000)),
        }
        for row, position in zip(rows, positions, strict=True)
    ]
    results = []
    for log in (
        rows,
        changed_rows,
        [row for row, position in zip(rows, positions, strict=True) if position < 2],
    ):
        corpus = model.vocabulary.encode(spicefast.read(pl.DataFrame(log), use=["team", "amount"]))
        row_indices = corpus.offsets[:-1] + np.arange(len(corpus)) + 2
        states = model.predictor.compute_states(corpus, zero_prefix_lengths(corpus))
        quantiles = model.predictor.predict_quantiles(states["histories"])
        results.append(
            (
                np.hstack([model.predictor.predict_proba(states), quantiles.wait, quantiles.remaining]),
                row_indices,
            )
        )
    for predictions, row_indices in results[1:]:
        np.testing.assert_array_equal(predictions[row_indices], results[0][0][results[0][1]])
    assert (results[0][0][results[0][1][:-1] + 1] != results[1][0][results[1][1][:-1] + 1]).any(axis=1).all()


def test_rank_ignores_missing_and_unseen_attribute_values(model, caplog):
    rows = pl.DataFrame(
        build_running_events((None, 900, 0.25), ("new team", 900, 0.25), ("fast", 10**6, 0.25))
    )
    assert model.rank(rows, 1) == [["refuse"]] * 3
    assert model.rank(pl.DataFrame(RUNNING_EVENTS).drop("team", "amount"), 1)[3] == ["escalate"]
    assert "has no column 'team'" in caplog.text


def test_rank_matches_attributes_by_name(model):
    frame = pl.DataFrame(RUNNING_EVENTS)
    expected = model.rank(frame).probs
    for data, options in [
        (spicefast.read(frame, use=["amount", "team"]), {}),
        (frame.rename({"team": "case:Team", "amount": "AMOUNT"}), {}),
        (frame.rename({"amount": "euros"}), {"use": "euros"}),
        (frame.with_columns(pl.col("amount").cast(pl.Float64), pl.col("team").str.to_uppercase()), {}),
        (frame.to_pandas(), {}),
    ]:
        np.testing.assert_array_equal(model.rank(data, **options).probs, expected)
    with pytest.raises(UsageError, match="does not use 'other'"):
        model.rank(frame.with_columns(other=1), use="other")
    with pytest.raises(UsageError, match="could stand for 'team' or 'amount'"):
        model.rank(frame.rename({"amount": "euros", "team": "group"}), use=["euros", "group"])


def test_model_trained_on_dates_rejects_plain_numbers(model):
    with pytest.raises(DataError, match="plain numbers, and the model learned from dates"):
        model.rank(pl.DataFrame(RUNNING_EVENTS).with_columns(time=pl.int_range(pl.len())))
    with pytest.raises(DataError, match="plain numbers"):
        model.tracker().add("1", "open", 5)


def test_watch_accepts_later_event_without_named_keys(run, cli_args):
    first_event = {"case": "1", "activity": "open", "at": "2025-03-03", "team": "fast", "euros": 900}
    (events_path := cli_args[0].with_suffix(".jsonl")).write_text(
        format_json_lines([first_event, {"case": "1", "activity": "escalate"}])
    )
    result = run("watch", events_path, *cli_args[1:], "--time", "at", "--use", "euros")
    assert (result.status, [json.loads(line)["position"] for line in result.out.splitlines()]) == (0, [1, 2])


def test_saved_model_gives_same_completions_in_every_format(model, run, cli_args, tmp_path):
    expected = list(pickle.loads(pickle.dumps(model)).complete(cli_args[0]))
    for suffix in "jsonl", "parquet":
        assert run("complete", *cli_args, "-o", tmp_path / f"out.{suffix}").status == 0
    records = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    rows = list(csv.DictReader(io.StringIO(run("complete", *cli_args).out)))
    assert (
        list(records[0]) == list(rows[0]) == ["id", "rest", "ended", *DURATION_COLUMNS, "next_at", "ends_at"]
    )
    for actual in records, rows, pl.read_parquet(tmp_path / "out.parquet").to_dicts():
        assert [[float(row[x]) for x in DURATION_COLUMNS] for row in actual] == [
            [row[x] for x in DURATION_COLUMNS] for row in expected
        ]
        assert [datetime.fromisoformat(str(row["ends_at"])) for row in actual] == [
            row["ends_at"] for row in expected
        ]


def test_complete_rejects_ambiguous_dates(run, cli_args):
    cli_args[0].write_text("case,activity,time\n1,open,01/02/2025\n1,check,01/03/2025\n")
    assert "Give --dates day-first, or --dates month-first" in run("complete", *cli_args).err
    assert run("complete", *cli_args, "--dates", "day-first").status == 0


def test_tracker_matches_rank_and_complete_on_prefixes(model):
    rows = sorted(generate_claims()[:90], key=lambda row: row["time"])
    log = pl.DataFrame(rows[:60]).to_pandas()
    tracker = model.tracker(2)
    actual = list(tracker.add_many(log["case"], log["activity"], log["time"], log))
    actual += [tracker.add(row["case"], row["activity"], row["time"].isoformat(), row) for row in rows[60:]]
    prefixes = pl.DataFrame(
        [{**x, "case": n} for n, row in enumerate(rows) for x in rows[: n + 1] if x["case"] == row["case"]]
    )
    assert [row["probs"] for row in actual] == model.rank(prefixes, 2, as_of="last-event").probs.tolist()
    names = [*DURATION_COLUMNS, "next_at", "ends_at"]
    assert [[row[x] for x in names] for row in actual] == [
        [row[x] for x in names] for row in model.complete(prefixes, as_of="last-event")
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_watch_predicts_times(model, run, cli_args, suffix):
    rows = [{**row, "time": row["time"].strftime("%d %b %Y %H:%M")} for row in RUNNING_EVENTS]
    rows.insert(3, {**rows[0], "case": "bad", "time": "soon"})
    (events_path := cli_args[0].with_suffix(f".{suffix}")).write_text(
        (format_json_lines if suffix == "jsonl" else format_claims_csv)(rows)
    )
    result = run("watch", events_path, *cli_args[1:])
    expected = model.complete(pl.DataFrame(RUNNING_EVENTS), as_of="last-event")
    lines = list(map(json.loads, result.out.splitlines()))[1::2]
    assert (result.status, "'soon' is not a time" in result.err) == (1, True)
    assert [line["next"][0] for line in lines] == ["pay", "refuse", "pay", "escalate"]
    assert [line["remaining"] for line in lines] == expected.remaining.tolist()
    assert [datetime.fromisoformat(line["next_at"]) for line in lines] == expected.next_at


def test_surprise_scores_are_equal_with_and_without_columns(model):
    frame = pl.DataFrame(generate_claims()[:300])
    assert model.surprise(frame).score.tolist() == model.surprise(list(spicefast.read(frame))).score.tolist()


def test_training_excludes_uninformative_columns_from_inputs():
    rng = np.random.default_rng(0)
    rows = [
        {"case": n, "activity": str(x), "time": n * 1000 + i * 100 + int(rng.integers(90))}
        for n in range(150)
        for i, x in enumerate(["a", rng.choice(["b", "c"]), "d"])
    ]
    model = spicefast.train(pl.DataFrame(rows), "compact", epochs=5, device="cpu")
    frame = pl.DataFrame(rows[:30]).filter(pl.col("activity") == "a")
    np.testing.assert_array_equal(model.rank(frame, as_of="last-event").probs, model.rank([["a"]] * 10).probs)
    # Numeric times produce no `next_at` and `ends_at` columns.
    assert list(model.complete(frame)[0])[-1] == "remaining_high"


def test_ngram_training_rejects_use_option():
    with pytest.raises(UsageError, match="Leave out --use"):
        spicefast.train(pl.DataFrame(generate_claims()), "kn", use="team")


def test_training_omits_times_without_train_extra(monkeypatch, caplog):
    monkeypatch.setattr(extra, "find_missing_packages", lambda: ["torch"])
    model = spicefast.train(pl.DataFrame(generate_claims()[:90]), "compact")
    assert "cannot say when" in caplog.text
    assert list(model.complete([["open"]])[0]) == ["id", "rest", "ended"]
