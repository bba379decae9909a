import gzip
import json
from types import SimpleNamespace

import pytest
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

import spicefast_kernels
from spicefast import api
from spicefast.benchmark import run as benchmark
from spicefast.training import extra
from spicefast.training.hmm import em
from tests.samples import format_spice, get_ring_sequences


@pytest.fixture
def spice_directory(tmp_path, monkeypatch):
    """Problems 1, 2 and 14, with identical data, with problem 2 gzipped. Only problem 1 has a private set."""
    monkeypatch.chdir(tmp_path)
    texts = {
        "train": format_spice(get_ring_sequences()),
        "prefix.public": "1 7\n1 0\n",
        "target.public": "1.0 1 1.0\n",
    }
    (tmp_path / "spice/inner").mkdir(parents=True)
    for role, text in texts.items():
        (tmp_path / f"spice/1.spice.{role}").write_text(text)
        (tmp_path / f"spice/14.spice.{role}").write_text(text)
        (tmp_path / f"spice/inner/2.spice.{role}.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "spice/1.spice.prefix.private").write_text("2 7\n1 0\n1 0\n")
    (tmp_path / "spice/1.spice.target.private").write_text("1.0 1 1.0\n1.0 99 1.0\n")
    return tmp_path / "spice"


def test_benchmark_json_reports_sums_selection_and_skipped_problems(run, spice_directory):
    result = run("benchmark", spice_directory, "--methods", "3gram,spectral-baseline,kn", "--json")
    report = json.loads(result.out)
    assert "Skipping problem 12: there is no 12.spice.train" in result.err
    assert report["skipped"] == [*range(3, 14), 15]
    assert report["sums"]["3gram"] == {"problems": [1, 2], "score": 2, "published": 0.842825 + 0.817825}
    assert report["sums"]["kn"]["published"] is None
    assert report["selection"] == [{"problem": 1, "method": "3gram", "score": 0.5, "published": 0.905435}]


def test_select_best_methods_uses_only_public_score():
    runs = [
        {"problem": 1, "method": "a", "public": 0.5, "private": 0.9},
        {"problem": 1, "method": "b", "public": 0.6, "private": 0.2},
    ]
    assert [(row["method"], row["score"]) for row in benchmark._select_best_methods(runs)] == [("b", 0.2)]


def test_benchmark_prints_public_and_private_tables(run, spice_directory):
    public_output = run("benchmark", spice_directory, "--methods", "3gram").out
    assert "Sum      2.0000 (1.6606)\n14       1.0000 (0.3386)" in public_output
    assert "1        3gram   0.5000 (0.9054)" in public_output
    assert (
        "\n1        0.5000\n"
        in run("benchmark", spice_directory, "--methods", "3gram", "--split", "private").out
    )


def test_benchmark_resumes_and_reruns_only_changed_problems(run, spice_directory, monkeypatch):
    trained_files = []
    train = api.train

    def train_or_interrupt(data, *args, **options):
        trained_files.append(data.name)
        if len(trained_files) == 2:
            raise KeyboardInterrupt
        return train(data, *args, **options)

    monkeypatch.setattr(api, "train", train_or_interrupt)
    (spice_directory / "14.spice.train").write_text(format_spice(get_ring_sequences()[1:]))
    assert run("benchmark", spice_directory, "--methods", "3gram").status != 0
    assert run("benchmark", spice_directory, "--methods", "3gram").status == 0
    (spice_directory / "1.spice.target.public").write_text("1.0 2 1.0\n")
    assert run("benchmark", spice_directory, "--methods", "3gram").status == 0
    assert [name.partition(".")[0] for name in trained_files] == ["1", "2", "2", "14", "1"]


def test_benchmark_reports_invalid_problem_and_runs_the_others(run, spice_directory):
    (spice_directory / "1.spice.train").write_text("2 7\n3 0 1\n")
    result = run("benchmark", spice_directory, "--methods", "3gram,kn", "--json")
    report = json.loads(result.out)
    assert (result.status, result.err.splitlines()[-1]) == (1, "Error: 2 runs failed. The causes are above.")
    assert [(x["problem"], "1.spice.train" in x["error"]) for x in report["failed"]] == [(1, True)] * 2
    assert [x["problem"] for x in report["results"]] == [2, 2, 14, 14]
    output = run("benchmark", spice_directory, "--methods", "3gram", "--problems", "1,2").out
    assert "1        failed\nProblem 1 is not in the sum, because a run failed." in output


def test_benchmark_sums_exclude_problem_with_failed_method(run, spice_directory, monkeypatch):
    def train(data, method, train=api.train, **options):
        if (data.name, method) == ("1.spice.train", "kn"):
            raise MemoryError
        return train(data, method, **options)

    monkeypatch.setattr(api, "train", train)
    output = run("benchmark", spice_directory, "--methods", "3gram,kn", "--problems", "1,2").out
    assert "Sum      1.0000 (0.8178)  1.0000\n1        1.0000 (0.8428)  failed\n" in output


def test_benchmark_invalidates_stored_results_when_code_changes(run, spice_directory, monkeypatch):
    def is_reused():
        return "done earlier" in run("benchmark", spice_directory, "--methods", "3gram", "--problems", 1).err

    assert [is_reused(), is_reused()] == [False, True]
    monkeypatch.setattr(spicefast_kernels, "__path__", [str(spice_directory)])
    (spice_directory / "new_kernel.py").write_text("pass")
    assert not is_reused()


def test_time_call_excludes_compilation_time(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(event, "timer", lambda: clock.now)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def compile_and_run():
        with global_compiler_lock:
            clock.now += 5
        clock.now += 2

    assert benchmark._time_call(compile_and_run) == (None, 2)


def test_benchmark_refuses_to_overwrite_unrelated_results_file(run, spice_directory):
    original_content = (spice_directory / "1.spice.train").read_bytes()
    assert (
        run(
            "benchmark", spice_directory, "--methods", "3gram", "--results", spice_directory / "1.spice.train"
        ).status
        == 1
    )
    assert (spice_directory / "1.spice.train").read_bytes() == original_content


def test_benchmark_skips_neural_methods_without_train_extra(run, spice_directory, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    result = run("benchmark", spice_directory, "--problems", 1, "--json")
    assert "Leaving out mlp, cnn, lstm" in result.err
    assert len(json.loads(result.out)["results"]) == 5


def test_benchmark_does_not_store_interrupted_run(run, spice_directory, ctrl_c):
    ctrl_c(em, "run_e_step", 1)
    assert run("benchmark", spice_directory, "--methods", "auto", "--problems", 1).status != 0
    assert not (spice_directory.parent / "spicefast-benchmark.json").exists()
