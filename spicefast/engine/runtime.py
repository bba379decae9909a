"""The only module that imports onnxruntime."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

from spicefast.engine import driver
from spicefast.engine.builder import Builder
from spicefast.engine.device_errors import DeviceError, describe_device_error
from spicefast_kernels import Array

ort.disable_telemetry_events()

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_FATAL_ONLY = 4


def create_session(model: bytes, device: str = "cpu", arena: bool = True, use_tf32: bool = False) -> Any:
    """Create a single-threaded, thread-safe session on `device`, with no fallback to another device."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.enable_cpu_mem_arena = arena
    # On a GPU, onnxruntime would keep a memory plan for every batch size that it has seen.
    options.enable_mem_pattern = device == "cpu"
    settings = {"use_tf32": str(int(use_tf32))} if device == "cuda" else {}
    inference_session = ort.InferenceSession(
        model, options, [(PROVIDERS[device], settings)], enable_fallback=0
    )
    inference_session.disable_fallback()
    # If CUDA fails to initialise, onnxruntime still returns a CPU session.
    if inference_session.get_providers()[0] != PROVIDERS[device]:
        raise DeviceError("onnxruntime cannot load CUDA 13's libraries; `pip install '.[cuda]'` adds them")
    return inference_session


def multiply_transposed(rows: Array, weight: Array) -> Array:
    """Return `rows @ weight.T`. NumPy would start BLAS threads, whose count can change the rounding."""
    return np.asarray(
        _get_matmul_session().run(None, {"rows": rows, "weight": np.ascontiguousarray(weight)})[0]
    )


@functools.cache
def _get_matmul_session() -> Any:
    graph = Builder()
    inputs = graph.add_input("rows", "float32", "m", "k"), graph.add_input("weight", "float32", "n", "k")
    graph.add_output(graph.add_node("Gemm", *inputs, transB=1), "product", "m", "n")
    return create_session(graph.serialize(), arena=False)


def to_ort_value(array: Array, device: str) -> Any:
    """On the CPU, the value shares the array's memory."""
    return ort.OrtValue.ortvalue_from_numpy(array, device, 0)


def run_session(
    inference_session: Any,
    feed: Mapping[str, Any],
    output_devices: Mapping[str, str],
    output_arrays: Iterable[Array] = (),
) -> Any:
    """Return each output of `output_devices` on its device. CPU outputs may all go to `output_arrays`.

    `feed` has arrays, and values that are on a device. Every copy is made on the run's own stream, without
    the GIL. An IOBinding holds the GIL as it copies its inputs, and it synchronises the whole device.
    """
    input_values = _to_ort_value_vector(feed.values())
    output_values = _to_ort_value_vector(output_arrays)
    devices = [ort.OrtDevice.make(device, 0)._get_c_device() for device in output_devices.values()]
    inference_session.run_with_ortvaluevector(
        ort.RunOptions(), list(feed), input_values, list(output_devices), output_values, devices
    )
    return [ort.OrtValue(value) for value in output_values]


def _to_ort_value_vector(values: Iterable[Any]) -> Any:
    vector = ort.capi._pybind_state.OrtValueVector()
    for value in values:
        vector.push_back(
            (to_ort_value(value, "cpu") if isinstance(value, np.ndarray) else value)._get_c_value()
        )
    return vector


@functools.cache
def get_cuda_error() -> str | None:
    """Return why CUDA cannot start, or None if it can."""
    if PROVIDERS["cuda"] not in ort.get_available_providers():
        return "this onnxruntime was built without CUDA"
    if driver.load_driver_library() is None:
        return "no NVIDIA driver was found"
    graph = Builder()
    graph.add_output(graph.add_node("Relu", graph.add_input("x", "float32", 1, 1)), "y", 1, 1)
    ort.set_default_logger_severity(_FATAL_ONLY)
    try:
        _preload_cuda_libraries()
        create_session(graph.serialize(), "cuda").run(None, {"x": np.ones((1, 1), np.float32)})
    except Exception as error:  # onnxruntime's errors share no narrower base.
        return describe_device_error(error)
    return None


def _preload_cuda_libraries() -> None:
    """`preload_dlls` prints its failures to stdout. Redirecting would catch other threads' results too."""
    vars(ort)["print"] = lambda *_, **__: None
    try:
        ort.preload_dlls()
    finally:
        vars(ort).pop("print", None)


@contextlib.contextmanager
def translate_device_errors(device: str) -> Iterator[None]:
    """Convert an exception on a GPU, such as running out of memory, to a DeviceError that names the cause."""
    try:
        yield
    except Exception as error:
        if device == "cpu":
            raise
        raise DeviceError(describe_device_error(error)) from error
