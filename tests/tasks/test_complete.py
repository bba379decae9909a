"""`complete` and `--horizon`, against a source whose probabilities are known."""

import json
from collections import Counter

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import Predictor, UsageError, Vocabulary
from spicefast.formats.results.table import Table
from spicefast.tasks import complete
from tests.samples import get_ring_sequences

# Transition probabilities. Rows: a, b, c and the start. Columns: a, b, c and the end.
TRANSITIONS = np.array(
    [[0.1, 0.5, 0.2, 0.2], [0.4, 0.0, 0.1, 0.5], [0.3, 0.3, 0.1, 0.3], [0.6, 0.2, 0.1, 0.1]]
)


class Chain(Predictor):
    vocabulary = Vocabulary("abc")

    def probabilities(self, batch, first):
        return TRANSITIONS[[x for row, start in zip(batch, first, strict=True) for x in [3, *row][start:]]]


def compute_suffix_probability(suffix, last_id=3):
    ids = [last_id, *map("abc".index, suffix), 3]
    return TRANSITIONS[ids[:-1], ids[1:]].prod()


@pytest.fixture(scope="module")
def chain():
    return spicefast.Model(Chain())


@pytest.mark.parametrize(("prefixes", "samples", "last_id"), [([[]], 10_000, 3), ([["c", "b"]] * 5000, 2, 1)])
def test_complete_samples_suffixes_with_source_probabilities(chain, prefixes, samples, last_id):
    counts = Counter(map("".join, chain.complete(prefixes, samples=samples).rest))
    for suffix in "", "a", "b", "c", "ab", "ac", "bb", "aba", "abab":
        expected = compute_suffix_probability(suffix, last_id) * 10_000
        assert abs(counts[suffix] - expected) <= 4 * expected**0.5


@pytest.mark.parametrize("method", ["kn", "hmm"])
def test_model_trained_on_samples_reproduces_source_distribution(chain, method):
    model = spicefast.train(chain.complete([[]], samples=20_000).rest, method, threads=1, threshold=False)
    counts = Counter(map("".join, model.complete([[]], samples=20_000, seed=1).rest))
    assert all(
        abs(counts[x] / 20_000 - compute_suffix_probability(x)) < 0.015
        for x in ("", "a", "b", "ab", "ac", "abab")
    )


def test_complete_outcome_probability_matches_exact_solution(chain):
    expected = np.linalg.solve(np.eye(2) - TRANSITIONS[:2, :2], TRANSITIONS[:2, 2])
    actual = chain.complete([["a"], ["c", "b"]], outcome="c").chance
    np.testing.assert_allclose(actual, expected, atol=0.005)
    assert chain.complete([["a"]], outcome="c", longest=1).chance == pytest.approx([0.2])
    with pytest.raises(UsageError, match="Did you mean 'c'"):
        chain.complete([["a"]], outcome="cc")


@pytest.mark.parametrize(("horizon", "tolerance"), [(2, 1e-6), (5, 1e-6), (9, 0.02)])
def test_rank_with_horizon_matches_matrix_power(chain, horizon, tolerance):
    exact = np.linalg.matrix_power(TRANSITIONS[:3, :3], horizon - 1)[1] @ TRANSITIONS[:3]
    rankings = chain.rank([["b"]], 4, horizon=horizon)
    assert rankings.probs[0] == pytest.approx(exact[rankings.symbols[0]] / exact.sum(), abs=tolerance)


def test_complete_terminates_where_greedy_decoding_would_loop():
    rng = np.random.default_rng(0)
    rows = [["open", *["retry"] * rng.geometric(0.3), "close"] for _ in range(2000)]
    model = spicefast.train(rows, "kn", order=2)
    assert model.rank([["open", "retry"]], 1) == [["retry"]]
    (row,) = model.complete({"x": ["open", "retry"]})
    assert (row["id"], row["ended"]) == ("x", True)
    assert row["rest"] in (["retry", "close"], ["retry", "retry", "close"])


@pytest.mark.parametrize("name", ["kn", "mlp", "auto"])
@pytest.mark.parametrize("options", [{"outcome": 3}, {"samples": 3}])
def test_complete_depends_on_seed_but_not_on_threads_or_batches(trained, name, options, monkeypatch):
    model = trained(name)
    prefixes = [row[:3] for row in get_ring_sequences()[:7]]
    options = {"longest": 30, **options}
    expected = list(model.complete(prefixes, threads=1, **options))
    assert expected != list(model.complete(prefixes, seed=1, **options))
    monkeypatch.setattr(complete, "_MAX_ROWS", 4)
    monkeypatch.setattr(complete, "_PREFIXES_PER_BATCH", 2)
    assert expected == list(model.complete(prefixes, threads=3, **options))


def test_complete_truncates_suffixes_at_longest(caplog):
    model = spicefast.train([[*"abcdefgh"]] * 50, "3gram")
    results = model.complete([["a"], [*"abcde"]], longest=3)
    assert (results.rest, results.ended.tolist()) == ([[*"bcd"], [*"fgh"]], [False, True])
    assert "1 rest had not ended after 3 symbols" in caplog.text


def test_complete_writes_same_suffixes_in_every_format(run, tmp_path):
    labels = ['say "hi", then', "=1+1", "é\x1b"]
    model = spicefast.train([labels] * 50, "3gram", output=tmp_path / "model")
    spicefast.convert({"x": labels[:1], "y": labels}, source := tmp_path / "running.jsonl")
    for suffix in "jsonl", "csv", "tsv", "parquet":
        options = "--model", tmp_path / "model", "--outcome", "=1+1", "-o", tmp_path / f"out.{suffix}"
        assert run("complete", source, *options).status == 0
    expected = [
        {"id": "x", "rest": labels[1:], "chance": pytest.approx(1), "ended": True},
        {"id": "y", "rest": [], "chance": pytest.approx(0, abs=1e-6), "ended": True},
    ]
    results = model.complete(source, outcome="=1+1")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected
    assert pl.read_parquet(tmp_path / "out.parquet").to_dicts() == expected
    assert (
        list(results) == results.to_polars().to_dicts() == results.to_pandas().to_dict("records") == expected
    )
    for suffix, separator in ("csv", ","), ("tsv", "\t"):
        rows = pl.read_csv(tmp_path / f"out.{suffix}", separator=separator).to_dicts()
        assert [{**row, "rest": json.loads(row["rest"])} for row in rows] == expected
    assert run("complete", source, "--model", tmp_path / "model", "-o", tmp_path / "out.npy").status == 2


def test_rankings_and_surprises_convert_to_data_frames(trained):
    model = trained("kn")
    rows = {"x": [0, 1], ("y", 2): [0, "new"]}
    rankings = model.rank(rows, 8)
    surprises = model.surprise(rows)
    for frame in rankings.to_polars().to_dicts(), rankings.to_pandas().to_dict("records"):
        assert [str(row["id"]) for row in frame] == ["x", "('y', 2)"]
        assert [[row[f"next_{n}"] for n in range(1, 9)] for row in frame] == list(rankings)
        assert [row["prob_2"] for row in frame] == rankings.probs[:, 1].tolist()
    for frame in surprises.to_polars().to_dicts(), surprises.to_pandas().to_dict("records"):
        assert (frame[1]["seen"], frame[1]["reason"], frame[1]["score"]) == (
            "new",
            "unseen symbol",
            surprises.score[1],
        )
    assert model.rank([]).to_polars().shape == model.rank([]).to_pandas().shape == (0, 11)


def test_complete_gives_probability_of_each_outcome(run, tmp_path):
    rows = [["start", "yes, {now}"]] * 30 + [["start", "no"]] * 10
    model = spicefast.train(rows, "kn", output=tmp_path / "model.zip")
    outcomes = ["yes, {now}", "no"]
    expected = {x: model.complete([["start"]], outcome=x).chance[0] for x in outcomes}
    assert model.complete([["start"]], outcome=outcomes)[0]["chances"] == expected
    (tmp_path / "running.jsonl").write_text('["start"]\n')
    arguments = "complete", tmp_path / "running.jsonl", "--model", tmp_path / "model.zip"
    for suffix in "jsonl", "csv", "parquet":
        run(*arguments, "--outcome", outcomes[0], "--outcome", outcomes[1], "-o", tmp_path / f"out.{suffix}")
    assert json.loads((tmp_path / "out.jsonl").read_text())["chances"] == pytest.approx(expected, abs=1e-6)
    for frame in pl.read_csv(tmp_path / "out.csv"), pl.read_parquet(tmp_path / "out.parquet"):
        assert {x: frame[f"chance_{x}"][0] for x in outcomes} == pytest.approx(expected, abs=1e-6)


def test_complete_splits_many_samples_into_batches(trained, monkeypatch):
    model = trained("kn")
    expected = list(model.complete([[0], [99]], samples=25))
    monkeypatch.setattr(complete, "_MAX_SYMBOLS_PER_BATCH", 10_000)
    row_counts = []
    monkeypatch.setattr(complete, "Table", lambda *args: row_counts.append(args[0]) or Table(*args))
    assert list(model.complete([[0], [99]], samples=25, threads=1)) == expected
    assert row_counts == [10, 10, 5] * 2
