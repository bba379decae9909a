import sys

import pytest

from spicefast.engine import runtime
from spicefast.engine.device_errors import describe_device_error

OUT_OF_MEMORY = "the GPU has too little free memory"


@pytest.mark.skipif(not runtime.ort.cuda_version, reason="this onnxruntime has no CUDA libraries to load")
def test_preload_cuda_libraries_neither_prints_nor_captures_stdout(monkeypatch, capsys):
    def fail_to_load_library(*_, **__):
        print("a result")
        raise OSError("no such library")

    monkeypatch.setattr("ctypes.CDLL", fail_to_load_library)
    monkeypatch.delitem(sys.modules, "torch")
    runtime._preload_cuda_libraries()
    assert set(capsys.readouterr().out.splitlines()) == {"a result"}


@pytest.mark.parametrize(
    ("last_line", "expected_cause"),
    [
        ("CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version", "580 or later"),
        ("no kernel image is available for execution on the device", "compute capability 7.5"),
        ("Failed to allocate memory for requested buffer of size 99", OUT_OF_MEMORY),
        ("libcudnn.so.9: cannot open shared object file", "cuDNN 9 is missing"),
        ("something new", "something new"),
    ],
)
def test_describe_device_error_finds_cause_at_end_of_long_message(last_line, expected_cause):
    assert expected_cause in describe_device_error(
        RuntimeError(f"{'/onnxruntime_src/core' * 30}\n{last_line}")
    )
