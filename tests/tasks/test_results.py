"""Results preserve the input's labels and ids in every output format."""

import csv
import enum
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import spicefast
from tests.paths import CASES_DIRECTORY
from tests.samples import SMALL


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_infer_writes_ids_and_labels_in_every_format(run, working_directory):
    steps = ["order,start", "order,done", '"pay, late",done']
    Path("log.csv").write_text(
        "case,activity,life\n" + "".join(f"{n},{x}\n" for n in range(20) for x in steps)
    )
    Path("open.csv").write_text("case,activity,life\n007,order,start\nNA,order,start\nNA,order,done\n")
    run("train", "log.csv", "--method", "kn", "--activity", "activity", "--activity", "life", "-o", "model")
    header, *rows = csv.reader(run("infer", "open.csv", "--model", "model", "--top", 1).out.splitlines())
    assert header == ["id", "next_1", "prob_1"]
    assert [row[:2] for row in rows] == [["007", "order+done"], ["NA", "pay, late+done"]]
    for name in "out.jsonl", "out.parquet", "out.tsv":
        run("infer", "log.csv", "--model", "model", "-o", name)
    record = json.loads(Path("out.jsonl").read_text().splitlines()[3])
    row = pl.read_parquet("out.parquet")[3]
    assert (record["id"], record["next"][0], row["id"].item(), row["next_1"].item()) == (
        "3",
        None,
        "3",
        "(case ends)",
    )
    assert record["probs"][0] == pytest.approx(row["prob_1"].item(), abs=1e-6)
    assert Path("out.tsv").read_text().splitlines()[4].startswith("3\t(case ends)\t")


def test_outputs_escape_formulas_markup_and_control_characters(run, working_directory):
    Path("log.csv").write_bytes((CASES_DIRECTORY / "stays-text.csv").read_bytes() + b"@3,start\n@3,\x1b[2J\n")
    run("train", "log.csv", "-o", "model")
    for command in (
        ["infer", "log.csv", "--model", "model"],
        ["surprise", "log.csv", "--model", "model"],
        ["convert", "log.csv"],
    ):
        run(*command, "-o", "out.csv")
        cells = {cell for row in csv.reader(Path("out.csv").read_text().splitlines()) for cell in row}
        assert {"'=1+1", "'@3", "<b>[red]x"} <= cells
        assert "\x1b" not in run(*command).out
    assert "<b>[red]x" in run("info", "log.csv").out
    run("evaluate", "log.csv", "--model", "model", "--report", "page.html")
    page = Path("page.html").read_text()
    assert "&lt;b&gt;[red]x" in page
    assert "<b>" not in page


@pytest.mark.parametrize("method", ["auto", "kn", "3gram"])
def test_infer_returns_labels_of_token_files(run, working_directory, method):
    def train_and_infer(training_text, prefix_text):
        Path("train").write_text(training_text)
        Path("prefixes").write_text(prefix_text)
        run("train", "train", "--method", method, "-o", "model", "--threads", 1)
        result = run("infer", "prefixes", "--model", "model", "--top", 1)
        return [line.split(",")[1] for line in result.out.splitlines()[1:]], result.err

    top_labels, stderr = train_and_infer("4 7 8\n", "4 7\n0\n")
    assert (top_labels[0], len(top_labels)) == ("8", 2)
    assert "1 unknown symbol," in stderr
    assert train_and_infer("B A A C\n" * 5, "B A\n")[0] == ["A"]


def test_character_model_reads_prefixes_by_character(run, working_directory):
    Path("words").write_text("abc\n" * 3)
    run("train", "words", "--format", "chars", "-o", "model")
    assert spicefast.load("model").rank("words", 1) == [[None]] * 3


class Step(enum.Enum):
    OPEN = 1


@pytest.mark.parametrize("name", ["kn", "mlp"])
def test_rank_returns_any_hashable_label(working_directory, name):
    row = [("a", 1), -5, 2.5, b"x", Step.OPEN, "7", 2**70, np.int64(3)]
    model = spicefast.train([row] * 12, output="model", **SMALL[name])
    prefixes = [row[:n] for n in range(len(row))]
    assert model.rank(prefixes, 1) == [[label] for label in row]
    assert spicefast.load("model").rank(prefixes, 1) == [[str(x) if x is Step.OPEN else x] for x in row]


def test_rank_accepts_arrays_and_dicts_but_not_flat_lists():
    model = spicefast.train(np.array([[3, 1, 2], [3, 1, 2]]), "kn")
    assert model.rank(np.array([[3, 1]]), 1) == model.rank([np.array([3, 1])], 1) == [[2]]
    assert model.rank({"x": [3]}).ids == ["x"]
    assert spicefast.train(np.array([["a", "b"]]), "kn").rank([["a"]], 1) == [["b"]]
    for flat_list in ["10", "11"], np.array([3, 1]), [3, 1]:
        with pytest.raises(TypeError, match="list of sequences"):
            model.rank(flat_list)
