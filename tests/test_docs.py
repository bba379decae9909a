import csv
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.paths import PROJECT_DIRECTORY
from tests.samples import build_classifier


def normalise_lines(text):
    """Return the set of lines, with each number replaced by 0, because numbers vary between processors."""
    return {" ".join(re.sub(r"\d[\d.]*", "0", line).split()) for line in text.splitlines()}


@pytest.fixture
def run_page(run, tmp_path, monkeypatch, capsys):
    """Run a page's shell and Python blocks in order, and check that they produce each documented line."""
    monkeypatch.chdir(tmp_path)

    def run_page(name):
        namespace = {}
        printed = []
        expected_blocks = []
        for language, block in re.findall(
            r"```(\w+)\n(.*?)```", (PROJECT_DIRECTORY / "docs" / name).read_text(), re.DOTALL
        ):
            if language == "sh":
                for line in block.splitlines():
                    result = run(*shlex.split(line)[1:])
                    assert result.status == 0, result.err
                    printed += result.out, result.err
            elif language == "python":
                exec(block, namespace)
                printed.append(capsys.readouterr().out)
            elif language != "js":
                expected_blocks.append(block)
        file_contents = [x.read_text() for x in tmp_path.iterdir() if x.suffix in (".txt", ".csv", ".jsonl")]
        assert normalise_lines("".join(expected_blocks)) <= normalise_lines("".join(printed + file_contents))
        return SimpleNamespace(printed="".join(printed), **namespace)

    return run_page


def read_csv_rows(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_readme_first_example_prints_documented_output(run, tmp_path):
    data, session = re.findall(
        r"```(?:text|console)\n(.*?)```", (PROJECT_DIRECTORY / "README.md").read_text(), re.DOTALL
    )
    (tmp_path / "past.txt").write_text(data)
    (tmp_path / "now.txt").write_text("open edit\n")
    run("train", tmp_path / "past.txt", "-o", tmp_path / "model.zip")
    output = run("infer", tmp_path / "now.txt", "--model", tmp_path / "model.zip", "--top", 2).out
    assert output.splitlines() == session.splitlines()[2:]


def test_python_page_prints_documented_output(run_page):
    assert f"# {run_page('python.md').printed}" in (PROJECT_DIRECTORY / "docs/python.md").read_text()


def test_outcomes_page_runs_and_gives_its_reasons(run_page):
    run_page("outcomes.md")
    order = next(
        x for x in map(json.loads, Path("risks.jsonl").read_text().splitlines()) if x["id"] == "A551"
    )
    assert order["chance"] == pytest.approx(0.52, abs=0.15)
    assert order["reasons"][0] == {"event": "remind", "effect": pytest.approx(0.21, abs=0.1)}


def test_process_logs_page_runs_and_beats_baseline(run_page):
    printed = run_page("process-logs.md").printed
    model_accuracy, _, baseline_accuracy = map(float, re.search(r"Accuracy (.*)", printed)[1].split())
    assert model_accuracy > baseline_accuracy + 0.03
    last_activities = {row["case"]: row["activity"] for row in read_csv_rows("orders.csv")}
    open_cases = [case for case, activity in last_activities.items() if activity not in ("deliver", "cancel")]
    assert [row["id"] for row in read_csv_rows("next.csv")] == open_cases
    order = next(row for row in read_csv_rows("rests.csv") if row["id"] == "A593")
    assert json.loads(order["rest"]) == ["pay", "ship", "deliver"]
    assert float(order["chance"]) == pytest.approx(0.06, abs=0.06)
    assert "2026-06-04" < order["next_at"] < "2026-06-06" < order["ends_at"] < "2026-06-11"
    assert "The process" in Path("report.html").read_text()


def test_anomalies_page_flags_documented_sequences(run_page):
    run_page("anomalies.md")
    rows = read_csv_rows("surprises.csv")
    assert [row["anomalous"] for row in rows[:8]] == ["false", "true"] * 4
    assert [row["seen"] for row in rows[1:8:2]] == ["unlock", "disk-error", "(case ends)", "scan"]
    page = (PROJECT_DIRECTORY / "docs/anomalies.md").read_text()
    assert all(f"`{column}`" in page for column in rows[0])


def test_clickstreams_page_runs_and_beats_popularity_baseline(run_page):
    model_recall, baseline_recall = map(
        float, re.search(r"Recall@10 (.*)", run_page("clickstreams.md").printed)[1].split()
    )
    assert model_recall > 0.8 > 0.2 > baseline_recall
    assert {row["next_1"] for row in read_csv_rows("next.csv")} <= set(Path("stock.txt").read_text().split())


def test_paper_page_runs_and_beats_3gram(run_page):
    scores = re.findall(r"^0\.\d{6}$", run_page("paper.md").printed, re.MULTILINE)
    # The 3-gram scores 0.41, because the third symbol from last is outside its context.
    assert len(scores) == 2
    assert min(map(float, scores)) > 0.5


def test_sample_command_does_not_overwrite_other_files(run, tmp_path):
    assert [run("sample", "clicks", "-o", tmp_path / "new").status for _ in range(2)] == [0, 0]
    (tmp_path / "stock.txt").write_text("mine")
    assert run("sample", "clicks", "-o", tmp_path).status == 2
    assert {x.name: x.read_text() for x in tmp_path.glob("*.*")} == {"stock.txt": "mine"}


def test_own_models_page_ranks_with_user_classifier(run_page):
    Path("finished.txt").write_text("open edit save\nopen save\n")
    Path("running.txt").write_text("open edit\n")
    Path("own.onnx").write_bytes(build_classifier(3))
    assert run_page("own-models.md").best == [["edit"]]


def test_onnx_page_runs_exported_graph(run_page):
    assert "as an ONNX graph" in run_page("onnx.md").printed
    assert all(row["next_1"] for row in read_csv_rows("next.csv")[-20:])


def test_markdown_links_resolve_to_files_and_headings():
    for page in [PROJECT_DIRECTORY / "README.md", *PROJECT_DIRECTORY.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
