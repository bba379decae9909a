"""Run the checks concurrently, and then the timings sequentially.

Each part has its own process, so one that hangs or fails does not stop the others.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from benchmarks.gpu import machine

TOTAL_SECONDS = 460
TIMEOUT_FACTORS = {"cuda": 1, "cpu": 10}


class Part(NamedTuple):
    target: str | list[str]
    """A function of the device and a working directory, or pytest's arguments."""
    timeout: int
    """In seconds, unless less is left of `TOTAL_SECONDS`."""
    libraries: tuple[str, ...]
    """It is run if any of these has the device."""
    is_timed: bool = True


TORCH = ("PyTorch",)
ORT = ("onnxruntime",)
PARTS = {
    "ranking-tests": Part(
        ["-m", "gpu", "tests/predictors/test_contract.py", "tests/engine"], 240, ORT, is_timed=False
    ),
    "training-tests": Part(["tests/training/neural/test_gpu.py"], 240, TORCH, is_timed=False),
    "auto-models": Part("benchmarks.gpu.auto:train_models", 240, ORT, is_timed=False),
    "mlp-on-the-device": Part("benchmarks.gpu.mlp:time_on_device", 60, ORT + TORCH),
    "mlp-alternatives": Part("benchmarks.gpu.alternatives:time_alternatives", 60, ORT),
    "mlp-file-to-file": Part("benchmarks.gpu.mlp:time_file_to_file", 60, ORT + TORCH),
    "auto-file-to-file": Part("benchmarks.gpu.auto:time_file_to_file", 200, ORT),
    "training-mlp": Part("benchmarks.gpu.training:time_mlp_training", 90, TORCH),
    "training-mixtures": Part("benchmarks.gpu.training:time_mixture_training", 150, TORCH),
}


def run_part(part, device, directory, timeout):
    """Return a description of the outcome. Output is buffered, so that parts do not interleave."""
    if isinstance(part.target, str):
        arguments = [
            "-m",
            "benchmarks.gpu",
            "--device",
            device,
            "--directory",
            directory,
            "--call",
            part.target,
        ]
    else:
        arguments = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *part.target]
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        try:
            command = [sys.executable, "-u", *arguments]
            status = subprocess.run(command, stdout=log, stderr=log, timeout=timeout).returncode
            outcome = f"{'FAILED' if status else 'ran'} in {time.monotonic() - start_time:.0f} s"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED to end in {timeout:.0f} s"
        log.seek(0)
        print(f"\n== {part.target}\n{log.read()}", end="", flush=True)
    return outcome


def run_parts(names, device, directory):
    """Return whether no part failed. One that this machine cannot run has not failed."""
    deadline = time.monotonic() + TOTAL_SECONDS * TIMEOUT_FACTORS[device]
    errors = {
        "PyTorch": machine.get_torch_error(device),
        "onnxruntime": machine.get_onnxruntime_error(device),
    }
    header = [f"Card: {machine.describe_gpu()}", machine.describe_software()]
    if device == "cpu":
        header.append("This is a rehearsal on the CPU. No figure is a GPU's.")
    print(*header, sep="\n", flush=True)

    def attempt_part(name):
        part = PARTS[name]
        causes = [errors[library] for library in part.libraries if errors[library]]
        reason = f"because {' and '.join(causes)}"
        seconds_left = deadline - time.monotonic()
        if len(causes) == len(part.libraries):
            return f"NOT RUN, {reason}"
        if device == "cpu" and not isinstance(part.target, str):
            return "NOT RUN in a rehearsal"
        if seconds_left < 10:
            return "FAILED to start before the time was up"
        outcome = run_part(part, device, directory, min(part.timeout * TIMEOUT_FACTORS[device], seconds_left))
        return f"{outcome}, but ONLY IN PART, {reason}" if causes else outcome

    checks = [name for name in names if not PARTS[name].is_timed]
    with ThreadPoolExecutor() as pool:
        outcomes = dict(zip(checks, pool.map(attempt_part, checks), strict=True))
    outcomes |= {name: attempt_part(name) for name in names if PARTS[name].is_timed}
    print("\n== summary", *header, *(f"{name:<24}{text}" for name, text in outcomes.items()), sep="\n")
    return not any(text.startswith("FAILED") for text in outcomes.values())


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description="Check and time a GPU.")
    parser.add_argument("parts", nargs="*", help=f"by default all of {', '.join(PARTS)}")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses")
    parser.add_argument("--directory", type=Path, help="where to keep the models, for the next run to reuse")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(PARTS)}")
    if arguments.call:
        resolve_name(arguments.call)(arguments.device, arguments.directory)
        return
    with tempfile.TemporaryDirectory(prefix="spicefast-") as temporary:
        directory = arguments.directory or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        sys.exit(not run_parts(arguments.parts or PARTS, arguments.device, directory))


if __name__ == "__main__":
    main()
