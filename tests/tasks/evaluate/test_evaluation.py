import json

import numpy as np
import pytest

import spicefast
from tests import naive
from tests.samples import format_spice, get_ring_sequences


def test_evaluate_matches_ranking_each_prefix(run, files, trained):
    rows = [*get_ring_sequences()[:40], [0, 99, 2]]
    model = trained("kn")
    model.save(files.model)
    files.prefixes.write_text(format_spice(rows))
    report = json.loads(run("evaluate", files.prefixes, "--model", files.model, "--json").out)
    rankings = model.rank(naive.list_prefixes(rows, [0] * 41), 8)
    targets = naive.list_targets(rows, [0] * 41, None)
    ranks = np.array(
        [
            ranking.index(target) if target in ranking else 99
            for ranking, target in zip(rankings, targets, strict=True)
        ]
    )
    assert (report["positions"], report["sequences"], report["unknown"]) == (len(targets), 41, 1)
    assert (report["accuracy"], report["top5"]) == pytest.approx((np.mean(ranks == 0), np.mean(ranks < 5)))
    assert report["ndcg5"] == pytest.approx(np.mean((ranks < 5) / np.log2(ranks + 2)))
    assert report["perplexity"] == pytest.approx(
        np.exp(-np.log(rankings.probs[ranks < 99, ranks[ranks < 99]]).mean())
    )
    assert report["baseline"]["accuracy"] == pytest.approx(max(map(targets.count, range(7))) / len(targets))
    assert 7 < report["baseline"]["perplexity"] < 8
    assert f"{report['ndcg5']:.4f}" in run("evaluate", files.prefixes, "--model", files.model).out


def test_rank_with_horizon_2_marginalises_intermediate_symbol(run, tmp_path):
    model = spicefast.train(
        [[0, 1, 5]] * 4 + [[0, 2, 6]] * 3 + [[0, 3, 6]] * 2 + [[0]], "3gram", output=tmp_path / "model"
    )
    rankings = model.rank([[0], []], 2, horizon=2)
    assert rankings == [[6, 5], [1, 2]]
    np.testing.assert_allclose(rankings.probs, [[5 / 9, 4 / 9], [0.4, 0.3]], atol=1e-5)
    (tmp_path / "prefixes").write_text(format_spice([[0]]))
    assert (
        run("infer", tmp_path / "prefixes", "--model", tmp_path / "model", "--horizon", 2, "--top", 2).out
        == "6 5\n"
    )


def test_evaluate_with_folds_holds_out_each_case_once(run, tmp_path):
    # Only a leak from a case's own fold could predict its second symbol.
    spicefast.convert([["go", f"own-{n}", "stop"] for n in range(20)], tmp_path / "log.csv")
    options = "--folds", 4, "--method", "kn", "--json", "--report", tmp_path / "page.html"
    report = json.loads(run("evaluate", tmp_path / "log.csv", *options).out)
    assert (report["positions"], report["unknown"]) == (80, 20)
    assert [fold["sequences"] for fold in report["folds"]] == [5] * 4
    assert [row["accuracy"] for row in report["by_length"]] == [1, 0, 1, 1]
    assert (report["accuracy"], report["accuracy_after_first"]) == pytest.approx((3 / 4, 2 / 3))
    assert sum(row["positions"] * row["accuracy"] for row in report["calibration"]) == pytest.approx(60)
    assert {row["seen"] for row in report["confusions"]} == {"(unseen symbol)"}
    page = (tmp_path / "page.html").read_text()
    assert "66.67%" in page
    assert "http" not in page.replace("http-equiv", "")


def test_evaluate_applies_no_repeats_to_baseline():
    model = spicefast.train([list("aaab")] * 3, "kn")
    assert model.evaluate([list("aaab")], no_end=True)["baseline"]["top5"] == 1
    assert model.evaluate([list("aaab")], no_end=True, no_repeats=True)["baseline"]["top5"] == 0.5


@pytest.mark.parametrize("filters", [{}, {"no_repeats": True}])
def test_evaluate_last_predicts_once_per_sequence(trained, monkeypatch, filters):
    model = trained("hmm-tied")
    rows = [row for row in get_ring_sequences() if row][:70]
    batch_sizes = []
    rankings = model.rank([row[:-1] for row in rows], 1, **filters)
    predict_proba = model.predictor.predict_proba
    monkeypatch.setattr(
        model.predictor, "predict_proba", lambda x: batch_sizes.append(len(x)) or predict_proba(x)
    )
    monkeypatch.setattr("spicefast.predictors.base._MAX_ROWS", 32)
    accuracy = model.evaluate(rows, last=True, threads=1, **filters)["accuracy"]
    assert accuracy == np.mean([ranking == row[-1:] for ranking, row in zip(rankings, rows, strict=True)])
    assert sum(batch_sizes) == len(rows)


def test_report_renders_network_without_validation_data(tmp_path):
    model = spicefast.train([list("abc")] * 3, "rnn", epochs=2, device="cpu", threads=1)
    model.evaluate([list("abc")], report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Training loss" in page
    assert "4 predictions in 1 sequence," in page


def test_evaluate_detects_training_data(caplog):
    noise = np.random.default_rng(0).integers(5, size=(3000, 12))
    model = spicefast.train(noise[:2000], "kn", order=6)
    assert "is_training_data" not in model.evaluate(noise[2000:])
    assert "trained on these sequences" not in caplog.text
    for rows in noise[:2000], noise[:500], noise[:2100]:
        assert model.evaluate(rows)["is_training_data"]
    assert "trained on these sequences" in caplog.text


def test_evaluate_does_not_take_known_variants_for_training_data():
    model = spicefast.train([["a", "b"], ["a", "c"]] * 200, "kn")
    assert "is_training_data" not in model.evaluate([["a", "b"], ["a", "c"]] * 50)


def test_evaluate_also_reports_top_k_metrics_without_empty_prefixes(run, tmp_path):
    """The first item of a session is unpredictable, and determines the second."""
    spicefast.train([[n, 10 + n] for n in range(10)] * 20, "kn", output=tmp_path / "model.zip")
    (tmp_path / "sessions.jsonl").write_text("".join(f"[{n}, {10 + n}]\n" for n in range(10)))
    arguments = (
        "evaluate",
        tmp_path / "sessions.jsonl",
        "--model",
        tmp_path / "model.zip",
        "--top",
        1,
        "--no-end",
    )
    result = json.loads(run(*arguments, "--json").out)
    assert (result["recall"], result["recall_after_first"], result["mrr_after_first"]) == (0.55, 1, 1)
    assert run(*arguments).out.count("prefixes of length 1 and up") == 4
