"""Training on a real GPU. These tests need PyTorch's CUDA build, but not onnxruntime's."""

import logging
from itertools import chain

import pytest
import torch

import spicefast
from spicefast import UnavailableError
from spicefast.training import checkpoints
from tests.samples import NETWORKS, SMALL, get_ring_sequences, serialize_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")]


def train_model(name, device="cuda", **overrides):
    return spicefast.train(get_ring_sequences(), device=device, threads=1, **{**SMALL[name], **overrides})


def compute_perplexity(model):
    return model.evaluate(get_ring_sequences())["perplexity"]


@pytest.fixture
def limited_gpu_memory():
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + (48 << 20)
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("name", [*NETWORKS, "rnn", "auto", "compact"])
def test_gpu_training_matches_cpu_perplexity_and_is_reproducible(trained, name, caplog):
    rng_state = torch.cuda.get_rng_state()
    with caplog.at_level(logging.INFO, "spicefast"):
        model = train_model(name, "auto")
    assert "on CUDA" in caplog.text
    assert "Training on the CPU" not in caplog.text
    assert compute_perplexity(model) < 1.02 * compute_perplexity(trained(name))
    assert serialize_model(train_model(name)) == serialize_model(model)
    assert torch.equal(rng_state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "muon"])
def test_alternative_optimizer_on_gpu_matches_cpu_perplexity(trained, optimizer):
    assert compute_perplexity(train_model("mlp", optimizer=optimizer)) == pytest.approx(
        compute_perplexity(trained("mlp")), rel=0.05
    )


def test_sampled_softmax_on_gpu_matches_cpu_perplexity(trained, monkeypatch):
    monkeypatch.setattr("spicefast.training.neural.examples._SAMPLED_OUTPUTS", 3)
    assert compute_perplexity(train_model("rnn")) == pytest.approx(
        compute_perplexity(trained("rnn")), rel=0.05
    )


@pytest.mark.parametrize("name", ["mlp", "lstm", "rnn"])
def test_resumed_gpu_training_matches_uninterrupted_training(name, tmp_path, monkeypatch):
    expected = serialize_model(train_model(name))
    save = checkpoints.Checkpoint.save
    calls = []

    def save_then_crash(self, *args, **kwargs):
        monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
        save(self, *args, **kwargs)
        calls.append(1)
        if len(calls) == 41:
            raise ZeroDivisionError

    monkeypatch.setattr(checkpoints.Checkpoint, "save", save_then_crash)
    with pytest.raises(ZeroDivisionError):
        train_model(name, output=tmp_path / "model")
    assert serialize_model(train_model(name, output=tmp_path / "model", resume=True)) == expected


@pytest.mark.parametrize("name", ["mlp", "rnn"])
def test_cuda_graph_steps_match_eager_steps(name, monkeypatch):
    # Long sequences carry a state from one step to the next.
    rows = [*get_ring_sequences(), *(list(chain(*get_ring_sequences()[i::20])) for i in range(20))]
    graph_model = spicefast.train(rows, device="cuda", threads=1, **SMALL[name])
    monkeypatch.setattr("spicefast.training.neural.loop.CudaGraphStep", lambda step: step)
    assert serialize_model(spicefast.train(rows, device="cuda", threads=1, **SMALL[name])) == serialize_model(
        graph_model
    )


def test_gpu_out_of_memory_raises_or_falls_back_to_cpu(limited_gpu_memory, caplog):
    large_options = {"hidden": (4000, 4000), "epochs": 1, "batch_size": 512, "learning_rate": 1e-4}
    with pytest.raises(UnavailableError, match="too little free memory"):
        train_model("mlp", **large_options)
    assert serialize_model(train_model("mlp", "auto", **large_options)) == serialize_model(
        train_model("mlp", "cpu", **large_options)
    )
    assert "Training on the CPU, because the GPU has too little free memory" in caplog.text
