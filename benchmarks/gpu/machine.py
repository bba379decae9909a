"""Describe the hardware and libraries, and the reason why a library cannot use the device."""

import os
import platform
import subprocess

from spicefast.engine import runtime


def describe_gpu():
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return "none that nvidia-smi can find"
    return "; ".join(output.splitlines())


def describe_software():
    try:
        import torch
    except ImportError:
        torch_version = "no PyTorch"
    else:
        torch_version = f"PyTorch {torch.__version__}"
    ort_version = f"{runtime.ort.package_name} {runtime.ort.__version__}"
    return f"Python {platform.python_version()}, {torch_version}, {ort_version}, {os.cpu_count()} cores"


def get_torch_error(device):
    try:
        import torch
    except ImportError:
        return "PyTorch cannot be imported"
    return None if device == "cpu" or torch.cuda.is_available() else "PyTorch finds no GPU"


def get_onnxruntime_error(device):
    return None if device == "cpu" else runtime.get_cuda_error()
