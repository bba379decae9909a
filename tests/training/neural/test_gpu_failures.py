"""Training on a GPU that fails, with the CPU simulating the device."""

import contextlib

import pytest
import torch

import spicefast
from spicefast import UnavailableError
from spicefast.training.neural import devices as torch_devices
from spicefast.training.neural import loop
from tests.samples import SMALL, get_ring_sequences, serialize_model

OUT_OF_MEMORY = "the GPU has too little free memory"


@pytest.fixture
def torch_gpu(monkeypatch):
    """Make PyTorch report a GPU. The returned device compares equal to no real device."""
    device = torch.device("cpu", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch_devices, "_cuda", lambda: device)
    # PyTorch's optimisers also query the device when `torch.cuda.is_available()` is true.
    monkeypatch.setattr(
        torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None, False
    )
    monkeypatch.setattr(torch.optim.Optimizer, "_cuda_graph_capture_health_check", lambda _: None, False)
    return device


def test_train_falls_back_to_cpu_only_by_default_on_unsupported_gpu(torch_gpu, trained, monkeypatch, caplog):
    def raise_no_kernel_image():
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    expected = serialize_model(trained("mlp"))
    monkeypatch.setattr(torch_devices, "_cuda", raise_no_kernel_image)
    assert serialize_model(spicefast.train(get_ring_sequences(), threads=1, **SMALL["mlp"])) == expected
    assert "Training on the CPU, because the card is too old" in caplog.text
    with pytest.raises(UnavailableError, match="the card is too old"):
        spicefast.train(get_ring_sequences(), device="cuda")


@pytest.mark.parametrize(("device", "has_rnn"), [("auto", True), ("cuda", False)])
def test_train_keeps_other_candidates_when_gpu_memory_runs_out(
    torch_gpu, monkeypatch, caplog, device, has_rnn
):
    use_deterministic_torch = torch_devices.use_deterministic_torch

    def raise_out_of_memory_on_gpu(seed, threads, target):
        if target is torch_gpu:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return use_deterministic_torch(seed, threads, target)

    monkeypatch.setattr(torch_devices, "use_deterministic_torch", raise_out_of_memory_on_gpu)
    model = spicefast.train(get_ring_sequences(), device=device, epochs=1)
    assert {row["name"][:2] for row in model.info()["candidates"]} & {"kn", "hm", "rn"} == {
        "kn",
        "hm",
        *["rn"] * has_rnn,
    }
    assert OUT_OF_MEMORY in caplog.text


def test_autocast_never_enables_fp16_on_cuda(monkeypatch):
    # An overflow in fp16 would reach both optimisers through the clipping of their gradients.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with loop._autocast(torch.device("cuda"), bfloat16=True):
        assert not torch.is_autocast_enabled("cuda")


def test_use_deterministic_torch_enables_and_restores_setting_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", lambda _: contextlib.nullcontext())
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with torch_devices.use_deterministic_torch(0, 1, torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
