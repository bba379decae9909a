"""Select PyTorch's training device, and manage its process-wide state during training."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from spicefast.engine.device_errors import describe_device_error
from spicefast.errors import UnavailableError
from spicefast.options import Device
from spicefast.training.context import TrainingContext

_log = logging.getLogger(__name__)
_CPU = torch.device("cpu")
# PyTorch's random state is process-wide, so runs on different threads are serialised.
_RUN_LOCK = threading.RLock()


def resolve_training_device(device: Device) -> Device:
    """Return `device`, or "cpu" instead of "auto" if a test computation on the GPU does not succeed."""
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return "cpu"
    try:
        error_message = _probe_cuda() if torch.cuda.is_available() else "PyTorch finds no GPU"
    except (RuntimeError, AssertionError) as error:
        error_message = describe_device_error(error)
    if error_message is None:
        return device
    if device == "cuda":
        raise UnavailableError(f"CUDA is not usable: {error_message}. Leave the device on auto.")
    _log.warning("Training on the CPU, because %s.", error_message)
    return "cpu"


def _probe_cuda() -> str | None:
    """Check a matrix product on the GPU: `is_available` is true even if PyTorch has no kernels for it."""
    matrix = torch.arange(64.0).reshape(8, 8) % 5
    gpu_matrix = matrix.to(_cuda())
    return (
        None
        if torch.equal((gpu_matrix @ gpu_matrix).cpu(), matrix @ matrix)
        else "the GPU gives wrong results"
    )


def _cuda() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def run_on_training_device[Out](context: TrainingContext, function: Callable[[torch.device], Out]) -> Out:
    """Call `function` reproducibly on `context.device`. With "auto", use the CPU if the GPU fails."""
    if context.device != "cpu":
        try:
            with use_deterministic_torch(context.seed, context.threads, device := _cuda()):
                return function(device)
        except RuntimeError as error:
            if context.device == "cuda":
                raise UnavailableError(
                    f"Training on the GPU failed: {describe_device_error(error)}. Free it, or use device cpu."
                ) from error
            _log.warning("Training on the CPU, because %s.", describe_device_error(error))
    with use_deterministic_torch(context.seed, context.threads, _CPU):
        return function(_CPU)


def use_single_torch_thread() -> AbstractContextManager[None]:
    """Limit PyTorch to one CPU thread per operation, for small networks that train in parallel threads."""
    return use_deterministic_torch(0, 1, _CPU)


@contextmanager
def _use_default_settings() -> Iterator[None]:
    """Temporarily override the caller's precision, autograd and cuDNN settings."""
    cudnn = torch.backends.cudnn
    # `cudnn.flags` raises an error if the caller has set `fp32_precision`.
    settings = [
        (cudnn, "enabled", True),
        (cudnn, "benchmark", False),
        (cudnn, "deterministic", True),
        (torch.backends, "fp32_precision", "none"),
    ]
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def use_deterministic_torch(seed: int, threads: int, device: torch.device) -> Iterator[None]:
    """Set torch's global state for one run, and restore the caller's state afterwards."""
    on_gpu = device.type == "cuda"
    with (
        _RUN_LOCK,
        torch.random.fork_rng([device] if on_gpu else []),
        _use_default_settings(),
    ):
        previous_threads = torch.get_num_threads()
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        torch.set_num_threads(threads)
        # `torch.manual_seed` would also reset the caller's generators on every GPU.
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        if on_gpu and not was_deterministic:
            # Otherwise an embedding's gradient is summed by atomic adds, in no fixed order.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.set_num_threads(previous_threads)
            if on_gpu and not was_deterministic:
                torch.use_deterministic_algorithms(False)
