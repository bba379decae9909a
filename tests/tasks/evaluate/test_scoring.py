import math

import numpy as np
import pytest

import spicefast
from spicefast import DataError
from spicefast.tasks.evaluate import metrics


@pytest.fixture
def score_texts(tmp_path):
    def score_texts(rankings, targets):
        (tmp_path / "rankings").write_text(rankings)
        (tmp_path / "targets").write_text(targets)
        return spicefast.score(tmp_path / "rankings", tmp_path / "targets")

    return score_texts


@pytest.mark.parametrize(
    ("ranking", "expected"),
    [
        ("2 -1 0 1 3", (0.6 + 0.4 / math.log2(3)) / 0.8),
        ("2 2 -1", (0.6 + 0.4 / 2) / 0.8),
        ("5 6 7 8 9 2", 0),
        ("7 2 # 0.5 0.2", 0.6 / math.log2(3) / 0.8),
    ],
)
def test_score_matches_ndcg_formula(score_texts, ranking, expected):
    assert score_texts(ranking, "0.8 2 0.6 -1 0.4") == pytest.approx(expected)


def test_score_counts_one_extra_target_as_zero_with_notice(score_texts, caplog):
    assert score_texts("1\n1\n1\n", "1.0 1 1.0\n" * 4) == 0.75
    assert "one line more" in caplog.text


@pytest.mark.parametrize(
    ("rankings", "targets", "message"),
    [
        ("1\n", "1.0 1 1.0\n" * 3, "1 ranking and .* 3 targets"),
        ("1\n1\n", "1.0 1 1.0\n", "2 rankings and .* 1 target\\."),
        ("", "1.0 1 1.0\n", "rankings is empty"),
        ("1\nx\n", "1.0 1 1.0\n" * 2, "rankings, line 2"),
        ("1\n", "1.0 1\n", "targets, line 1"),
        ("1\n", "0 1 1.0\n", "targets, line 1"),
        ("1\n", "1.0 1 nan\n", "targets, line 1"),
    ],
)
def test_score_reports_invalid_files(score_texts, rankings, targets, message):
    with pytest.raises(DataError, match=message):
        score_texts(rankings, targets)


def test_array_ndcg_matches_scalar_ndcg():
    rng = np.random.default_rng(0)
    true_probs = rng.dirichlet(np.ones(8), 20)
    targets = rng.integers(8, size=20)
    ids = np.argsort(rng.random((20, 8)))
    observed = [metrics.compute_ndcg(row, 1, {symbol: 1}) for row, symbol in zip(ids, targets, strict=True)]
    expected = [
        metrics.compute_ndcg(row, 1, dict(enumerate(probs)))
        for row, probs in zip(ids, true_probs, strict=True)
    ]
    assert metrics.compute_observed_ndcg(ids, targets) == pytest.approx(np.mean(observed))
    assert metrics.compute_expected_ndcg(ids, true_probs) == pytest.approx(np.mean(expected))


def test_score_refuses_end_symbol_under_another_id(tmp_path):
    (tmp_path / "targets").write_text("1.0 -1 1.0\n1.0 2 1.0\n")
    assert spicefast.score(np.array([[-1, 0], [2, -1]]), tmp_path / "targets") == 1
    with pytest.raises(DataError, match="never ranks -1, but ranks 3 where"):
        spicefast.score(np.array([[3, 0], [2, 3]]), tmp_path / "targets")


def test_score_refuses_renumbered_end_symbol_when_targets_have_higher_id(score_texts):
    with pytest.raises(DataError, match="ranks 3 where a sequence ends"):
        score_texts("3 0\n" * 20 + "0 1\n", "1.0 -1 1.0\n" * 20 + "1.0 9 1.0\n")


def test_score_accepts_one_extra_target_for_constant_rankings(score_texts):
    assert score_texts("1\n" * 20, "1.0 0 1.0\n" + "1.0 1 1.0\n" * 20) == pytest.approx(19 / 21)


@pytest.mark.parametrize("line", [1, 150])
def test_score_refuses_rankings_with_missing_line(score_texts, line):
    symbols = np.random.default_rng(0).permutation(300)
    rankings = "".join(f"{symbol} -1\n" for symbol in np.delete(symbols, line - 1))
    with pytest.raises(DataError, match=f"lacks a ranking near line {line}:"):
        score_texts(rankings, "".join(f"1.0 {symbol} 1.0\n" for symbol in symbols))
