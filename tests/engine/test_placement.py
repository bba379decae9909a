"""Which device runs each task, with onnxruntime's CPU provider simulating the GPU."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import UnavailableError, UsageError
from spicefast.engine import cuda, runtime
from spicefast.engine.device_errors import DeviceError
from spicefast.engine.graph_engine import GraphEngine
from spicefast.runner import ExecutionOptions
from tests.samples import (
    format_spice,
    generate_claims,
    get_ring_sequences,
    serialize_model,
    train_claims_model,
)

PREFIXES = get_ring_sequences()[:100]
OUT_OF_MEMORY = "the GPU has too little free memory"


@pytest.fixture
def gpu(monkeypatch):
    """A fake GPU that counts its queries, and passes its float results through its `corrupt` function."""
    fake_gpu = SimpleNamespace(query_count=0, corrupt=lambda result: result)
    open_graph = cuda.open_graph
    fill_results = GraphEngine._fill_results

    def record_query(engine, states, spec, results, *filters):
        fake_gpu.query_count += 1
        fill_results(engine, states, spec, results, *filters)
        for result in results.values():
            if result.dtype == np.float32:
                result[:] = fake_gpu.corrupt(result)

    monkeypatch.setattr(runtime, "get_cuda_error", lambda: None)
    monkeypatch.setattr(
        cuda, "open_graph", lambda predictor, _, precision: open_graph(predictor, "cpu", precision)
    )
    monkeypatch.setattr(GraphEngine, "_fill_results", record_query)
    return fake_gpu


def open_model(model, device, precision="fp32"):
    return spicefast.Model.open(serialize_model(model), "model", ExecutionOptions(device, precision))


@pytest.mark.parametrize("name", ["mlp", "kn", "auto"])
def test_device_auto_does_not_open_unmeasured_gpu(gpu, trained, name):
    model = open_model(trained(name), "auto", "auto")
    model.rank(PREFIXES * 100)
    assert (gpu.query_count, model.runs_on[:7]) == (0, "the CPU")


TASKS = {
    "rank-few": lambda model: model.rank(PREFIXES[:2]).probs,
    "rank-filtered": lambda model: model.rank(PREFIXES, no_repeats=True).probs,
    "horizon": lambda model: model.rank(PREFIXES[:2], horizon=2).probs,
    "evaluate": lambda model: model.evaluate(PREFIXES)["perplexity"],
    "surprise": lambda model: model.surprise(PREFIXES).log_prob,
    "complete": lambda model: model.complete(PREFIXES[:2], outcome=3, longest=4).chance,
    "tracker": lambda model: model.tracker().add_many(["a", "a", "b"], [0, 1, 0]).probs,
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["kn", "mlp", "hmm"])
def test_device_cuda_runs_task_unless_stepping_would_be_quadratic(gpu, trained, name, task, caplog):
    model = open_model(trained(name), "cuda")
    gpu.query_count = 0
    np.testing.assert_allclose(TASKS[task](model), TASKS[task](open_model(trained(name), "cpu")), rtol=1e-3)
    uses_gpu = name != "hmm" or task.startswith("rank")
    assert (gpu.query_count > 0, "runs on the CPU" not in caplog.text) == (uses_gpu, uses_gpu)


def test_device_cuda_scores_anomalies_by_member_on_cpu(gpu, trained):
    model = open_model(trained("auto"), "cuda")
    assert model._detector.member is not None
    gpu.query_count = 0
    np.testing.assert_array_equal(
        model.surprise(PREFIXES).score, open_model(trained("auto"), "cpu").surprise(PREFIXES).score
    )
    assert gpu.query_count == 0


def test_device_cuda_reads_columns_and_saves_same_file(gpu):
    model = open_model(train_claims_model(), "cuda")
    log = pl.DataFrame([row for row in generate_claims()[:300] if row["activity"] in ("open", "check")])
    gpu.query_count = 0
    np.testing.assert_allclose(
        model.rank(log).probs, open_model(train_claims_model(), "cpu").rank(log).probs, atol=1e-4
    )
    assert gpu.query_count == 1
    assert serialize_model(model) == serialize_model(train_claims_model())


def test_device_cuda_ranks_file_in_large_batches(gpu, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("spicefast.engine.graph_engine.MAX_BATCH_SIZES", {"cpu": 4096})
    (tmp_path / "prefixes").write_text(format_spice(PREFIXES * 500))
    model = open_model(trained("kn"), "cuda")
    gpu.query_count = 0
    model.infer(tmp_path / "prefixes", tmp_path / "gpu.txt")
    trained("kn").infer(tmp_path / "prefixes", tmp_path / "cpu.txt")
    assert gpu.query_count == 1
    assert (tmp_path / "gpu.txt").read_bytes() == (tmp_path / "cpu.txt").read_bytes()


def raise_out_of_memory(_):
    raise DeviceError(OUT_OF_MEMORY)


@pytest.mark.parametrize("name", ["mlp", "rnn", "kn"])
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (raise_out_of_memory, OUT_OF_MEMORY),
        (lambda rows: rows[:, ::-1].copy(), "differ from the CPU's"),
        (lambda rows: rows * np.nan, "differ from the CPU's"),
    ],
)
def test_faulty_gpu_is_refused_at_load(gpu, trained, name, corrupt, cause):
    gpu.corrupt = corrupt
    with pytest.raises(UnavailableError, match=cause):
        open_model(trained(name), "cuda", "auto")


def test_gpu_failure_during_infer_leaves_no_output(gpu, trained, tmp_path):
    model = open_model(trained("mlp"), "cuda")
    gpu.corrupt = raise_out_of_memory
    with pytest.raises(UnavailableError, match=OUT_OF_MEMORY):
        model.infer(PREFIXES, tmp_path / "next.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(runtime.get_cuda_error() is None, reason="this machine has a working GPU")
@pytest.mark.parametrize("name", ["mlp", "kn"])
@pytest.mark.parametrize(("device", "precision"), [("cuda", "auto"), ("auto", "fp16")])
def test_missing_gpu_is_an_error(trained, name, device, precision):
    with pytest.raises(UnavailableError, match="CUDA is not usable"):
        open_model(trained(name), device, precision)


@pytest.mark.parametrize(("device", "precision"), [("cuda", "int8"), ("cpu", "fp16")])
def test_precision_of_other_device_is_refused(trained, device, precision):
    with pytest.raises(UsageError, match=f"precision='{precision}' does not run on device='{device}'"):
        open_model(trained("mlp"), device, precision)
