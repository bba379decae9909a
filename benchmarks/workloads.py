"""Inputs and models made from the real problems."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from spicefast import Corpus
from spicefast.benchmark.run import compute_code_digest
from spicefast.training.registry import METHODS

SPICE_PROBLEMS = [*range(1, 12), 13]
PEERS_DIRECTORY = Path(os.environ.get("SPICEFAST_PEERS", Path(__file__).parent.parent / ".peers"))


def require_peer_program(path):
    if not (PEERS_DIRECTORY / path).exists():
        pytest.skip(f"{path} is not in {PEERS_DIRECTORY}; `nox -s benchmarks` installs it")
    return PEERS_DIRECTORY / path


def sample_distinct_windows(corpus, count):
    """Return windows of 15 symbols, all distinct, each spliced from two substrings of `corpus`."""
    rng = np.random.default_rng(0)
    windows = np.empty((0, 15), np.int32)
    while len(windows) < count:
        starts = rng.integers(len(corpus.symbols) - 15, size=(count, 2))
        new_windows = corpus.symbols[np.repeat(starts, [7, 8], axis=1) + np.arange(15)]
        windows = np.unique(np.concatenate([windows, new_windows]).view("V60")).view(np.int32).reshape(-1, 15)
    return rng.permutation(windows)[:count]


def windows_to_prefixes(windows):
    return Corpus(windows.ravel(), np.arange(len(windows) + 1) * windows.shape[1])


def sample_prefixes(corpus, count):
    """Truncate random sequences at random positions, as in the competition's test sets."""
    rng = np.random.default_rng(0)
    sequence_indices = rng.integers(len(corpus), size=count)
    lengths = rng.integers(corpus.lengths[sequence_indices] + 1)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    indices = np.repeat(corpus.offsets[sequence_indices] - offsets[:-1], lengths) + np.arange(offsets[-1])
    return Corpus(corpus.symbols[indices], offsets)


def sample_spliced_prefixes(corpus, count):
    """Return prefixes with the lengths of `sample_prefixes`, each ending in a suffix of a distinct window."""
    prefixes = sample_prefixes(corpus, count)
    tails = sample_distinct_windows(corpus, count)
    symbols = prefixes.symbols.copy()
    tail_offsets = np.arange(-15, 0)
    is_in_prefix = -tail_offsets <= prefixes.lengths[:, None]
    symbols[(prefixes.offsets[1:, None] + tail_offsets)[is_in_prefix]] = tails[is_in_prefix]
    return Corpus(symbols, prefixes.offsets)


def sample_unshared_prefixes(corpus, count):
    """Return random substrings with the lengths of `sample_prefixes`. Few have a long common prefix."""
    offsets = sample_prefixes(corpus, count).offsets
    starts = np.random.default_rng(1).integers(len(corpus.symbols), size=count)
    indices = np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])
    return Corpus(corpus.symbols.take(indices, mode="wrap"), offsets)


class ResourceUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float


def run_cli(*arguments):
    """Run the CLI in a subprocess, and return its wall time, CPU time and peak memory."""
    # Read VmHWM, because a child's `ru_maxrss` starts from that of its parent.
    code = """if True:
        import sys, time, spicefast.cli
        try:
            spicefast.cli.main()
        finally:
            peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
            print(time.process_time(), int(peak) / 1e6, file=sys.stderr)
    """
    start_time = time.perf_counter()
    command_line = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command_line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 0, process.stderr
    return ResourceUsage(
        time.perf_counter() - start_time, *map(float, process.stderr.splitlines()[-1].split())
    )


def get_model_path(method, problem):
    """Models are cached between runs, keyed by a digest of the source code."""
    directory = PEERS_DIRECTORY / "models" / compute_code_digest()[:16]
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"{method}-{problem}.{'onnx' if METHODS[method].is_network() else 'model'}"


def train_model(path, method, problem):
    options = "--method", method, "--threads", 1, "--device", "cpu"
    return run_cli("train", path, *options, "-o", get_model_path(method, problem))


def get_or_train_model(path, method, problem):
    """Return the path of a problem's cached model. On a cache miss, train it on one thread."""
    if not (model := get_model_path(method, problem)).exists():
        train_model(path, method, problem)
    return model


def find_training_file(directory, problem):
    return next(directory.rglob(f"{problem}.spice.train*"))


def find_public_set(directory, problem):
    """Return a problem's files of prefixes and of targets."""
    return [next(directory.rglob(f"{problem}.spice.{part}.public*")) for part in ("prefix", "target")]


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
