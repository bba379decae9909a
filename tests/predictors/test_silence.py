"""Predictions for open cases, conditioned on silence: the time since a case's last event."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import UsageError, Vocabulary
from spicefast.data.silence import find_export_time
from spicefast.predictors.query import OutputMask
from spicefast.predictors.silence import SilenceConditionedPredictor, condition_on_silence
from spicefast.predictors.waits import WaitTable
from spicefast.training.events import limits
from spicefast.training.events.open_cases import find_open_cases
from tests.queries import rank_prefixes
from tests.samples import DAY

START = datetime(2024, 1, 1)
EXPORT_DAY = 150
EXPORT_TIME = START + timedelta(EXPORT_DAY)
FINAL_ACTIVITIES = ["pay", "cancel"]


def build_log(events, last_day=np.inf):
    """Return a log of the (case, activity, day) `events` up to `last_day`."""
    rows = [(str(case), name, START + timedelta(day)) for case, name, day in events if day <= last_day]
    return pl.DataFrame(rows, ["case", "activity", "time"], orient="row")


def build_invoices(last_day=EXPORT_DAY):
    """Return a log in which each invoice is paid within 4 days, or cancelled after 30."""
    rng = np.random.default_rng(0)
    events = []
    for case in range(4 * EXPORT_DAY + 1):
        is_paid = rng.random() < 0.8
        events.append((case, "invoice", case / 4))
        events.append(
            (case, FINAL_ACTIVITIES[not is_paid], case / 4 + (rng.uniform(0.1, 4) if is_paid else 30))
        )
    return build_log(events, last_day)


def draw_review_days(start_days, mean_wait):
    """Return the day of each case's four events, which have exponential waits between them."""
    waits = np.random.default_rng(0).exponential(mean_wait, (len(start_days), 3))
    return np.cumsum(np.column_stack([start_days, waits]), axis=1)


def build_reviews(days, last_day):
    names = "open", "review", "approve", "close"
    events = ((case, *event) for case, row in enumerate(days) for event in zip(names, row, strict=True))
    return build_log(events, last_day)


def train_time_model(log, **options):
    return spicefast.train(log, "compact", device="cpu", threads=1, epochs=10, **options)


@pytest.fixture(scope="module")
def invoice_model():
    return train_time_model(build_invoices(), ends_with=FINAL_ACTIVITIES)


RUNNING_LOG = build_log([("old", "invoice", EXPORT_DAY - 29), ("new", "invoice", EXPORT_DAY)])


def test_silence_conditions_next_activity_outcome_suffix_and_times(invoice_model):
    assert invoice_model.rank(RUNNING_LOG, 1) == [["cancel"], ["pay"]]
    old, new = invoice_model.complete(RUNNING_LOG, outcome="cancel")
    assert (old["rest"], new["rest"]) == (["cancel"], ["pay"])
    assert old["chance"] > 0.97
    assert new["chance"] == pytest.approx(0.2, abs=0.05)
    assert old["next_at"] == old["ends_at"] == EXPORT_TIME + timedelta(1)


def test_as_of_sets_prediction_time(invoice_model, run, tmp_path):
    assert invoice_model.rank(RUNNING_LOG, 1, as_of="last-event") == [["pay"], ["pay"]]
    assert invoice_model.rank(RUNNING_LOG, 1, as_of=EXPORT_TIME + timedelta(10)) == [["cancel"], ["cancel"]]
    invoice_model.save(tmp_path / "model.zip")
    RUNNING_LOG.write_csv(tmp_path / "running.csv")
    for command in "infer", "complete":
        arguments = command, tmp_path / "running.csv", "--model", tmp_path / "model.zip", "--as-of"
        for as_of, expected in ("last-event", "pay"), ("2024-06-10", "cancel"):
            rows = run(*arguments, as_of).out.splitlines()[1:]
            assert [expected in row.split(",")[1] for row in rows] == [True, True]


def test_silence_longer_than_every_wait_predicts_future_dates(invoice_model):
    as_of = EXPORT_TIME + timedelta(400)
    for row in invoice_model.complete(RUNNING_LOG, as_of=as_of):
        assert row["rest"] == ["cancel"]
        assert row["ends_at"] >= row["next_at"] > as_of


def test_exported_model_is_conditioned_like_its_original(invoice_model, tmp_path):
    invoice_model.export(tmp_path / "model.onnx")
    probs = spicefast.load(tmp_path / "model.onnx").rank(RUNNING_LOG).probs
    assert probs == pytest.approx(invoice_model.rank(RUNNING_LOG).probs, abs=1e-4)


@pytest.mark.parametrize(
    ("data", "as_of", "message"),
    [
        (RUNNING_LOG, "soon", "Give a date such as"),
        (RUNNING_LOG, EXPORT_TIME.replace(tzinfo=UTC), "Write it as the log does"),
        ([["invoice"]], EXPORT_TIME, "needs an event log with times"),
    ],
)
def test_rank_rejects_invalid_as_of(invoice_model, data, as_of, message):
    with pytest.raises(UsageError, match=message):
        invoice_model.rank(data, as_of=as_of)


def test_symbol_only_model_conditions_on_silence_only_with_as_of(trained):
    model = spicefast.train(build_invoices(), "kn")
    assert model.rank(RUNNING_LOG, 1) == [["pay"], ["pay"]]
    assert model.rank(RUNNING_LOG, 1, as_of=EXPORT_TIME) == [["cancel"], ["pay"]]
    with pytest.raises(UsageError, match="has not learned how long cases wait"):
        trained("kn").rank(RUNNING_LOG, as_of=EXPORT_TIME)


def test_open_cases_do_not_bias_probability_of_slow_outcomes():
    is_recent = pl.col("case").cast(int) > 4 * (EXPORT_DAY - 45)
    export, full_log = (build_invoices(last_day).filter(is_recent) for last_day in (EXPORT_DAY, np.inf))
    observed_fraction, true_fraction = (
        (log.filter(pl.col("activity") != "invoice")["activity"] == "cancel").mean()
        for log in (export, full_log)
    )
    rankings = spicefast.train(export, "kn", ends_with=FINAL_ACTIVITIES).rank([["invoice"]], 2)
    assert rankings == [["pay", "cancel"]]
    assert observed_fraction < true_fraction / 2
    assert rankings.probs[0, 1] == pytest.approx(true_fraction, abs=0.04)


REVIEW_DAYS = draw_review_days(np.linspace(0, 180, 1500), 20)
IS_OPEN = REVIEW_DAYS[:, -1] > 180


@pytest.fixture(scope="module")
def review_model():
    return train_time_model(build_reviews(REVIEW_DAYS, 180))


def test_open_cases_are_right_censored(review_model):
    """A third of the cases are open. A case's duration is gamma-distributed, with these quantiles."""
    (row,) = review_model.complete(build_log([("new", "open", 90.0)]))
    assert row["remaining"] / DAY == pytest.approx(53.5, rel=0.1)
    assert row["remaining_high"] / DAY == pytest.approx(106.4, rel=0.1)


def test_remaining_time_intervals_cover_open_cases(review_model):
    log = build_reviews(REVIEW_DAYS, 180)
    results = review_model.complete(log, ends_with="close")
    assert len(results) == IS_OPEN.sum()
    assert min(results.next_at) >= log["time"].max().replace(microsecond=0)
    days = REVIEW_DAYS[IS_OPEN]
    remaining = (days[:, -1] - np.where(days <= 180, days, 0).max(axis=1)) * DAY
    assert 0.75 < np.mean((results.remaining_low <= remaining) & (remaining <= results.remaining_high)) < 0.85


def test_surprise_flags_an_early_end_but_no_running_case(review_model):
    abandoned = build_log([("abandoned", "open", -500.0)])
    unknown = build_log(
        [("unknown", "open", 178.0), ("unknown", "crash", 179.0), ("unknown", "review", 179.5)]
    )
    results = review_model.surprise(pl.concat([build_reviews(REVIEW_DAYS, 180), abandoned, unknown]))
    rows = {row["id"]: row for row in results}
    assert [rows[str(case)]["open"] for case in range(len(IS_OPEN))] == IS_OPEN.tolist()
    assert sorted(name for name, row in rows.items() if row["anomalous"]) == ["abandoned", "unknown"]


@pytest.mark.parametrize("as_of", [None, "last-event"])
def test_predicted_times_are_consistent_with_suffix(as_of):
    """Each step ends its case with a probability of one half."""
    lengths = np.random.default_rng(0).geometric(0.5, 300)
    log = build_log((case, "step", case / 2 + step) for case, n in enumerate(lengths) for step in range(n))
    results = train_time_model(log).complete(log, samples=2, as_of=as_of)
    has_suffix = np.array([bool(suffix) for suffix in results.rest])
    assert 0 < has_suffix.sum() < len(results)
    assert (results.remaining > 0).tolist() == (results.wait > 0).tolist() == has_suffix.tolist()
    assert (results.remaining_low <= results.remaining).all()
    assert (results.remaining <= results.remaining_high).all()


def test_back_test_scores_the_running_cases(run, tmp_path):
    build_invoices().write_csv(tmp_path / "log.csv")
    arguments = "evaluate", tmp_path / "log.csv", "--method", "compact", "--from", "2024-04-10"
    result = json.loads(run(*arguments, "--json", "--report", tmp_path / "report.html").out)
    scores = result["open_cases"]
    assert scores["cases"] > 15
    assert scores["accuracy"] > 0.8
    assert scores["remaining_coverage"] > 0.75
    assert f"{scores['cases']} cases running at that moment" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("outlier_days", [30, 400, 40_000])
def test_outlier_date_does_not_shift_export_time(outlier_days):
    days = draw_review_days(np.linspace(0, 60, 300), 4)
    log = build_reviews(days, 60)
    outlier = build_log([("stray", "close", 60.0 + outlier_days)])
    expected = np.count_nonzero(days[:, -1] > 60)
    assert spicefast.info(log)["open_cases"] == expected
    assert spicefast.info(pl.concat([log, outlier]))["open_cases"] == expected


def test_export_time_is_not_moved_back_by_a_weekend():
    hours = np.array([hour for hour in range(24 * 21 + 1) if hour // 24 % 7 < 5], float)
    assert find_export_time(hours) == 24 * 21
    assert find_export_time(np.array([1.0, 2.0, 1000.0, np.nan])) == 1000


def test_info_counts_open_cases_that_started_together():
    days = draw_review_days(np.zeros(300), 7)
    assert spicefast.info(build_reviews(days, 20))["open_cases"] == np.count_nonzero(days[:, -1] > 20)


def test_wait_table_gives_the_kaplan_meier_estimate():
    counts = np.array([[[0, 2, 1, 1]]])
    censored_counts = np.array([[0, 0, 2, 0]])
    table = WaitTable(np.empty(0, int), np.arange(4.0), counts, censored_counts, np.ones(1, bool), True, True)
    assert table.weights.ravel().tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize("k", [1, 3, 50])
@pytest.mark.parametrize("allows_end", [True, False])
def test_sparse_reranking_matches_dense_conditioning(monkeypatch, k, allows_end):
    monkeypatch.setattr(limits, "MAX_EVENT_OUTPUTS", 2)
    rng = np.random.default_rng(0)
    visits = (enumerate(rng.zipf(1.5, rng.integers(1, 9)) % 20) for _ in range(200))
    data = spicefast.read(
        build_log(
            (case, str(item), case / 100 + step / 10) for case, x in enumerate(visits) for step, item in x
        )
    )
    vocabulary, corpus = Vocabulary.learn(data)
    _, export_time, waits = find_open_cases(corpus, vocabulary, (), None, True)
    model = spicefast.train(replace(data, corpus=data.corpus.with_columns(None)), "kn").predictor
    output_mask = OutputMask(np.append(np.arange(len(vocabulary)) % 3 > 0, allows_end))
    rankings = []
    for conditioner in condition_on_silence, SilenceConditionedPredictor:
        predictor = conditioner(model, waits, export_time, True)
        states = predictor.compute_states(corpus, corpus.lengths)
        rankings.append([*rank_prefixes(predictor, corpus, k), *predictor.query(states, k, output_mask)[:2]])
    assert not np.allclose(rankings[0][1], rank_prefixes(model, corpus, k)[1])
    for actual, expected in zip(*rankings, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_silence_preserves_rankings_if_waits_are_uninformative():
    rng = np.random.default_rng(0)
    events = []
    for case in range(600):
        items = rng.choice([1, 2, 5], rng.integers(1, 9), p=[0.6, 0.3, 0.1]).cumsum() % 30
        days = case + rng.exponential(0.001, len(items)).cumsum()
        events += [(case, f"item{item}", day) for item, day in zip(items, days, strict=True)]
    log = build_log(events)
    model = spicefast.train(log, "kn", order=2)
    conditioned, unconditioned = (
        model.rank(log, 1, no_end=True, as_of=x) for x in (START + timedelta(600), "last-event")
    )
    assert np.mean(conditioned.symbols == unconditioned.symbols) > 0.97
    assert conditioned.probs.mean() == pytest.approx(unconditioned.probs.mean(), abs=0.02)


def test_long_silence_is_anomalous_for_model_with_final_symbols(invoice_model):
    log = build_log([("abandoned", "invoice", -400.0), ("running", "invoice", 140.0)])
    assert invoice_model.surprise(log).anomalous.tolist() == [True, False]
    assert invoice_model.evaluate(build_invoices(np.inf)[:200], anomalous=log)["recall"] == 1


def test_mistyped_year_does_not_shift_export_time_of_small_log(invoice_model):
    log = pl.concat([RUNNING_LOG, build_log([("mistyped", "invoice", 7000.0)])])
    assert invoice_model.rank(log, 1) == [["cancel"], ["pay"], ["pay"]]


def test_open_case_detection_uses_last_two_symbols():
    """A call finishes a case after a refusal, and after an offer it awaits an answer."""
    rng = np.random.default_rng(0)
    events = []
    for case in range(600):
        day = case / 10
        events += [(case, "offer" if case % 3 == 0 else "refuse", day), (case, "call", day + 0.01)]
        events += [(case, "answer", day + rng.uniform(1, 20))] * (case % 3 == 0)
    open_count = sum(name == "answer" and day > 60 for _, name, day in events)
    assert spicefast.info(build_log(events, 60))["open_cases"] == open_count


def test_case_relative_times_disable_silence_conditioning():
    log = build_invoices(np.inf).with_columns(
        (pl.col("time") - pl.col("time").min().over("case")).dt.total_hours() + pl.col("case").cast(int) % 5
    )
    running_log = pl.DataFrame(
        {"case": ["a", "b", "b"], "activity": ["invoice", "invoice", "cancel"], "time": [1, 2, 722]}
    )
    assert train_time_model(log).rank(running_log, 1)[0] == ["pay"]
