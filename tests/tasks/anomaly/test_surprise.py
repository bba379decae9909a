import json

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import UsageError
from tests import naive
from tests.samples import SMALL, format_spice, get_ring_sequences


@pytest.mark.parametrize("name", SMALL)
def test_surprise_flags_unseen_symbols_and_early_endings(name):
    result = spicefast.train([[1, 5000, 1, 5000]], threads=1, **SMALL[name]).surprise([[1, 99]])[0]
    assert (result["anomalous"], result["position"], result["seen"], result["unseen"]) == (True, 2, 99, True)
    options = {**SMALL[name], "epochs": None}
    normal, truncated = spicefast.train([[5, 22]] * 20, threads=1, **options).surprise([[5, 22], [5]])
    assert not normal["anomalous"]
    assert (truncated["anomalous"], truncated["position"], truncated["seen"], truncated["expected"][0]) == (
        True,
        2,
        None,
        22,
    )


def test_surprise_matches_values_derived_from_rankings(run, files, trained):
    model = trained("kn")
    rows = get_ring_sequences()[:30]
    model.save(files.model)
    files.prefixes.write_text(format_spice([*rows, [0, 99]]))
    for name in "out.jsonl", "out.parquet":
        run("surprise", files.prefixes, "--model", files.model, "-o", files.directory / name)
    lines = [json.loads(line) for line in (files.directory / "out.jsonl").read_text().splitlines()]
    for index, (row, line) in enumerate(zip(rows, lines, strict=False)):
        rankings = model.rank(naive.list_prefixes([row], [0]), 8)
        targets = [*row, None]
        target_probs = [
            float(probs[ranking.index(target)])
            for probs, ranking, target in zip(rankings.probs, rankings, targets, strict=True)
        ]
        total, _, _, worst_index = naive.summarise_surprisal(target_probs)
        assert line["log_prob"] == pytest.approx(-total, abs=1e-5)
        assert [line[key] for key in ("id", "position", "seen", "expected")] == [
            index,
            worst_index + 1,
            targets[worst_index],
            rankings[worst_index][:3],
        ]
    in_memory = model.surprise(files.prefixes)[-1]
    assert lines[-1] == {key: round(x, 6) if isinstance(x, float) else x for key, x in in_memory.items()}
    assert pl.read_parquet(files.directory / "out.parquet")["seen"][-1] == "99"


@pytest.mark.parametrize("method", ["kn", "3gram", "hmm"])
def test_surprise_stays_within_false_alarm_rate(method):
    rng = np.random.default_rng(0)
    rows = np.minimum(rng.geometric(0.5, (40_000, 8)), 12)
    model = spicefast.train(rows[:20_000], method, **{"states": 2, "epochs": 2} if method == "hmm" else {})
    for rate in 0.01, 0.1:
        assert rate / 5 < model.surprise(rows[20_000:], rate).anomalous.mean() <= rate


def test_surprise_flags_unseen_counts_only_where_they_are_rare():
    rng = np.random.default_rng(0)
    rows = [rng.permutation([0] * 9 + [1] * 9).tolist() for _ in range(3000)]
    results = spicefast.train(rows, "3gram").surprise([[0, 1] * 9, [0, 1] * 8 + [0, 0]])
    assert results.new_counts.tolist() == results.anomalous.tolist() == [False, True]
    assert [row["reason"] for row in results] == [None, "unusual counts"]
    assert (
        spicefast.train(get_ring_sequences()[:400], "3gram")
        .surprise(get_ring_sequences()[400:])
        .new_counts.mean()
        < 0.03
    )


def generate_runs(count, rng):
    return [["start", *(f"{step}{rng.integers(2)}" for step in "abcde"), "end"] for _ in range(count)]


def assert_anomalies_are_flagged(model):
    normal = ["start", "a0", "b1", "c0", "d1", "e0", "end"]
    results = model.surprise([normal, normal[::-1], ["start", "end"], [*normal[:3], "FATAL", *normal[3:]]])
    assert results.anomalous.tolist() == [False, True, True, True]
    assert (results[0]["reason"], results[3]["reason"]) == (None, "unseen symbol")


@pytest.mark.parametrize("method", ["auto", "compact", "kn", "hmm"])
def test_surprise_detects_anomalies_despite_symbol_only_at_end_of_training_data(method):
    rng = np.random.default_rng(0)
    rows = generate_runs(4000, rng) + [[*row[:-1], "audit", "end"] for row in generate_runs(20, rng)]
    assert_anomalies_are_flagged(spicefast.train(rows, method, epochs=3))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("method", ["kn", "hmm"])
def test_surprise_detects_anomalies_despite_singleton_symbols(seed, method):
    rows = generate_runs(1000, rng := np.random.default_rng(seed))
    for index in rng.choice(1000, 5, replace=False):
        rows[index].insert(3, f"once{index}")
    assert_anomalies_are_flagged(spicefast.train(rows, method, seed=seed))


@pytest.mark.parametrize("name", ["kn", "mlp", "auto"])
def test_surprise_scores_every_flagged_sequence_above_the_others(trained, name):
    rows = np.random.default_rng(0).choice([1, 2, 3], (600, 12), p=[0.7, 0.2, 0.1]).cumsum(axis=1) % 7
    for rate in 0.01, 0.2:
        results = trained(name).surprise([*rows.tolist(), *get_ring_sequences()[:50], [0, 99]], rate)
        assert results.score[results.anomalous].min() > results.score[~results.anomalous].max()
        assert [row["reason"] is not None for row in results] == results.anomalous.tolist()


def test_surprise_score_is_negative_log_p_value():
    datasets = np.minimum(np.random.default_rng(0).geometric(0.3, (3, 8000, 20)), 15)
    scores = np.concatenate(
        [spicefast.train(rows[:4000], "kn").surprise(rows[4000:]).score for rows in datasets]
    )
    for p_value in 0.5, 0.1, 0.02:
        assert np.mean(scores > -np.log(p_value)) == pytest.approx(p_value, rel=0.3)


@pytest.mark.parametrize(
    ("method", "size", "achievable_rate"), [("hmm", 1200, "1.91%"), ("kn", 120, "1.91%"), ("kn", 230, None)]
)
def test_surprise_logs_achievable_rate_for_small_training_set(caplog, method, size, achievable_rate):
    spicefast.train(generate_runs(size, np.random.default_rng(0)), method).surprise([["start"]], 0.01)
    assert (f"can promise only {achievable_rate} false alarms. 1% needs 230." in caplog.text) == bool(
        achievable_rate
    )
    assert ("promise" in caplog.text) == bool(achievable_rate)


def test_evaluate_reports_anomaly_detection_metrics(run, files, trained):
    (model := trained("kn")).save(files.model)
    reversed_rows = [row[::-1] for row in get_ring_sequences()[:60]]
    files.prefixes.write_text(format_spice(reversed_rows))
    command = "evaluate", files.train, "--anomalous", files.prefixes, "--model", files.model
    result = json.loads(run(*command, "--false-alarms", "5%", "--json").out)
    normal, anomalous = (model.surprise(rows, 0.05) for rows in (get_ring_sequences(), reversed_rows))
    expected_auc = np.sign(anomalous.score[:, None] - normal.score).mean() / 2 + 0.5
    assert (result["auc"], result["recall"], result["false_alarms"]) == pytest.approx(
        (expected_auc, anomalous.anomalous.mean(), normal.anomalous.mean())
    )
    assert f"AUC           {expected_auc:.4f}" in run(*command).out


def test_surprise_reaches_minimum_auc_and_recall_on_adfa(real_data):
    train, normal, attacks = (
        real_data / f"anomalies/adfa.{x}.txt.gz" for x in ("train", "normal", "attacks")
    )
    result = spicefast.train(train, "kn").evaluate(normal, anomalous=attacks)
    assert result["auc"] >= 0.87
    assert result["recall"] >= 0.1
    assert result["false_alarms"] <= 0.01


def test_surprise_refuses_model_without_threshold():
    with pytest.raises(UsageError, match="no threshold"):
        spicefast.train(get_ring_sequences(), "3gram", threshold=False).surprise([[0]])


@pytest.mark.parametrize(
    ("paths", "min_default_f1", "min_best_f1"),
    [
        ([f"anomalies/bgl.{x}.txt.gz" for x in ("train", "normal", "abnormal")], 0.98, 0.99),
        (["logs/hdfs_train", "anomalies/hdfs.normal.txt.gz", "logs/hdfs_test_abnormal"], 0.94, 0.988),
    ],
    ids=["bgl", "hdfs"],
)
def test_surprise_reaches_minimum_f1_on_full_log_datasets(real_data, paths, min_default_f1, min_best_f1):
    model = spicefast.train(real_data / paths[0], "kn")
    default_f1, best_f1 = naive.compute_f1_scores(*(model.surprise(real_data / path) for path in paths[1:]))
    assert default_f1 >= min_default_f1
    assert best_f1 >= min_best_f1


def build_runs_with_rare_symbols(count, fraction, seed):
    rows = generate_runs(count, np.random.default_rng(seed))
    for index in range(int(count * fraction)):
        rows[index].insert(3, f"rare-{seed}-{index}")
    return rows


def test_surprise_flags_unseen_symbols_by_default_but_keeps_explicit_rate(caplog):
    caplog.set_level("INFO", "spicefast")
    model = spicefast.train(build_runs_with_rare_symbols(2000, 0.02, seed=0), "kn")
    test_rows = build_runs_with_rare_symbols(2000, 0.02, seed=1)
    flags = model.surprise(test_rows).anomalous
    assert flags[:40].all()
    assert flags.mean() == pytest.approx(model.info()["expected_false_alarms"], abs=0.01)
    assert "is expected to flag 2" in caplog.text
    assert model.surprise(test_rows, 0.01).anomalous.mean() <= 0.01


def test_surprise_ignores_unseen_symbols_by_default_where_they_are_common():
    model = spicefast.train(build_runs_with_rare_symbols(2000, 0.3, seed=0), "kn")
    assert model.surprise(build_runs_with_rare_symbols(2000, 0.3, seed=1)).anomalous.mean() < 0.02
