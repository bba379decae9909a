"""How `nox -s gpu` reports parts that fail or cannot run."""

import pytest

from benchmarks.gpu import __main__ as report
from benchmarks.gpu import machine

NO_CUDA = "this onnxruntime was built without CUDA"


@pytest.mark.parametrize("outcome", ["ran in 1 s", "FAILED in 1 s"])
def test_run_parts_reports_unavailable_parts_without_failing(outcome, monkeypatch, capsys):
    monkeypatch.setattr(machine, "describe_gpu", lambda: "NVIDIA H100")
    monkeypatch.setattr(machine, "get_torch_error", lambda _: None)
    monkeypatch.setattr(machine, "get_onnxruntime_error", lambda _: NO_CUDA)
    monkeypatch.setattr(report, "run_part", lambda *_: outcome)
    assert report.run_parts(report.PARTS, "cuda", "unused") == outcome.startswith("ran")
    device_line, _, *lines = capsys.readouterr().out.split("== summary\n")[1].splitlines()
    outcomes = dict(line.split(maxsplit=1) for line in lines)
    assert device_line == "Card: NVIDIA H100"
    assert outcomes["training-tests"] == outcome
    assert outcomes["ranking-tests"] == f"NOT RUN, because {NO_CUDA}"
    assert outcomes["mlp-file-to-file"] == f"{outcome}, but ONLY IN PART, because {NO_CUDA}"


def test_run_part_stops_at_timeout(tmp_path):
    part = report.PARTS["training-mlp"]
    assert report.run_part(part, "cpu", tmp_path, 0.05).startswith("FAILED to end")
