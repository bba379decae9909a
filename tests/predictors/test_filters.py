"""The ranking filters: `only`, `no_end`, `no_repeats` and `ends_with`."""

import csv
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import UsageError
from tests.samples import get_ring_sequences

WORDS = ["zero", "one", "two", "three, or so", "four five", "fünf", "6"]


@pytest.fixture(scope="module")
def word_model():
    return spicefast.train([[WORDS[x] for x in row] for row in get_ring_sequences()], "kn")


def test_filters_do_not_change_probabilities(word_model):
    unfiltered = word_model.rank([["one", "two"]], 8)
    expected = [
        (x, p)
        for x, p in zip(unfiltered[0], unfiltered.probs[0], strict=True)
        if x not in (None, "one", "two")
    ]
    for threads in None, 1:
        actual = word_model.rank([["one", "two"]], 3, no_end=True, no_repeats=True, threads=threads)
        assert list(zip(actual[0], actual.probs[0], strict=True)) == expected[:3]
    assert set(word_model.rank([[]], only=["one", 6, "new"])[0]) == {"one", "6"}
    assert set(word_model.rank([[]], only=["one", None])[0]) == {"one", None}
    assert word_model.rank([["zero"]], 1, horizon=2, only={"two", "6"}) == [["two"]]


def test_short_rankings_are_written_in_each_output_format(trained, tmp_path):
    model = trained("kn")
    rows = [[0, 1], [0], [2, 1, 0]]
    options = {"only": [0, 1, 2], "no_repeats": True}
    expected = [[2], [1, 2], []]
    actual = model.rank(rows, **options)
    assert (actual, actual.symbols.tolist()) == (expected, [[2, -2, -2], [1, 2, -2], [-2] * 3])
    assert actual.to_polars()["prob_2"].is_null().to_list() == [True, False, True]
    assert actual.to_pandas()["next_2"].tolist() == [None, 2, None]
    for name in "a.jsonl", "a.csv", "a.parquet", "a.npy":
        model.infer(rows, tmp_path / name, **options)
    lines = list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))
    assert [(x["next"], len(x["probs"])) for x in lines] == [(row, len(row)) for row in expected]
    cells = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[1]
    assert cells == ["0", "2", "", "", f"{actual.probs[0, 0]:.6f}", "", ""]
    assert pl.read_parquet(tmp_path / "a.parquet")["next_1"].to_list() == ["2", "1", None]
    assert np.load(tmp_path / "a.npy").tolist() == actual.symbols.tolist()


@pytest.mark.parametrize("name", ["kn", "neighbours", "rnn"])
def test_tracker_filters_match_rank_filters(trained, name):
    model = trained(name)
    options = {"no_end": True, "no_repeats": True}
    rows = get_ring_sequences()[:6]
    events = sorted((index, case) for case, row in enumerate(rows) for index in range(len(row)))
    cases = [x for _, x in events]
    symbols = [rows[x][index] for index, x in events]
    tracker = model.tracker(3, **options)
    actual = [*tracker.add_many(cases[:9], symbols[:9]), *map(tracker.add, cases[9:20], symbols[9:20])]
    actual += tracker.add_many(cases[20:], symbols[20:])
    assert [x["next"] for x in actual] == model.rank(
        [rows[x][: index + 1] for index, x in events], 3, **options
    )
    assert all(len(x["next"]) == len(x["probs"]) for x in actual)


@pytest.mark.parametrize(
    "content",
    [
        "three, or so\nfour five\nfünf\n".encode(),
        'item;\r\n"three, or so";\r\n\r\n four five ;\r\nfu\u0308nf\r\n;\r\n'.encode("utf-8-sig"),
        "three, or so\nfour five\nfünf".encode("utf-16"),
        "fünf\t\nfour five\t\nthree, or so\t\n".encode("cp1252"),
    ],
)
def test_only_file_accepts_common_encodings_and_layouts(word_model, run, tmp_path, content):
    (tmp_path / "stock").write_bytes(content)
    (tmp_path / "events").write_text('{"case": 1, "activity": "two"}\n')
    word_model.save(tmp_path / "model")
    result = run("watch", tmp_path / "events", "--model", tmp_path / "model", "--only", tmp_path / "stock")
    assert sorted(json.loads(result.out)["next"]) == sorted(WORDS[3:6])


@pytest.mark.parametrize(
    ("text", "message"),
    [("\n", "no symbols"), ("one,6\ntwo,6\n", "no other column"), ("new one", "one a line")],
)
def test_only_file_without_usable_symbols_is_rejected(word_model, tmp_path, text, message):
    (tmp_path / "stock").write_text(text)
    with pytest.raises(UsageError, match=message):
        word_model.rank([[]], only=tmp_path / "stock")


def test_only_file_accepts_integers_written_as_floats(trained, tmp_path):
    (tmp_path / "stock").write_text("2.0\n5.0\n")
    assert set(trained("kn").rank([[]], only=tmp_path / "stock")[0]) == {2, 5}


def test_infer_does_not_overwrite_only_file(word_model, tmp_path):
    allow_list = tmp_path / "stock.csv"
    allow_list.write_text("one\n")
    with pytest.raises(UsageError):
        word_model.infer([[]], allow_list, only=allow_list)
    assert allow_list.read_text() == "one\n"


@pytest.mark.parametrize("name", ["kn", "neighbours"])
def test_first_filtered_request_imports_and_compiles_nothing(trained, name, tmp_path):
    trained(name).save(tmp_path / "model")
    script = f"""
import sys, numba, spicefast
model, loaded = spicefast.load({str(tmp_path / "model")!r}), []
modules, numba.core.dispatcher.Dispatcher.compile = set(sys.modules), lambda *kernel: loaded.append(kernel)
for filters in {{}}, {{"no_end": True, "no_repeats": True}}, {{"only": [1, 2]}}:
    assert model.rank([[0, 1], []], 10, **filters)[0]
assert not loaded and modules == set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("prefix_count", [1, 65])
@pytest.mark.parametrize("name", ["kn", "hmm", "neighbours"])
@pytest.mark.parametrize("only", [["unknown item"], []])
def test_only_without_known_symbols_gives_empty_rankings(trained, name, only, prefix_count):
    assert list(trained(name).rank([[0, 1]] * prefix_count, only=only, no_end=True)) == [[]] * prefix_count


@pytest.mark.parametrize("prefix_count", [64, 65])
def test_unknown_ends_with_is_rejected_for_any_prefix_count(trained, prefix_count):
    with pytest.raises(spicefast.UsageError, match="--ends-with is 'typo'"):
        trained("kn").rank([[0]] * prefix_count, ends_with="typo")
