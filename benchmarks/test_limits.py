"""Training under a budget, and under CPU contention."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import spicefast
from benchmarks.workloads import measure_seconds
from spicefast.benchmark.demo import SequenceGenerator
from spicefast.training.registry import METHODS

pytestmark = pytest.mark.two_cores


@contextmanager
def occupy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("method", METHODS)
def test_cpu_contention(method, threads, report):
    """Multi-threaded training time with and without a busy core, relative to one thread's time."""
    if threads < 2 or len(os.sched_getaffinity(0)) != threads:
        pytest.skip("this needs --threads 2 or more")
    corpus = SequenceGenerator(0).generate_sequences(12_000)
    options = {"device": "cpu", "epochs": None if method in ("3gram", "wngm", "kn", "spectral") else 2}
    models = []

    def time_training(threads):
        return measure_seconds(
            lambda: models.append(spicefast.train(corpus, method, threads=threads, **options))
        )

    ratios = []
    time_training(threads)
    for _ in range(3):
        single_thread_seconds = time_training(1)
        idle = time_training(threads)
        with occupy_core():
            ratios.append((time_training(threads) / single_thread_seconds, idle / single_thread_seconds))
    busy, idle = map(statistics.median, zip(*ratios, strict=True))
    report(f"busy {busy:.2f}x (goal at most 2x), idle {idle:.2f}x")
    np.testing.assert_array_equal(*(model.rank(corpus).probs for model in models[-2:]))


@pytest.mark.parametrize("method", ["auto", "compact", "rnn", "mlp", "hmm", "spectral"])
def test_budget_with_large_alphabet(method, threads, report):
    """40,000 runs of ten consecutive symbols out of 100,000, in 60 seconds."""
    rows = np.random.default_rng(0).integers(100_000, size=(40_000, 1)) + np.arange(10)
    start_time = time.perf_counter()
    model = spicefast.train(rows, method, threads=threads, budget=60)
    elapsed = time.perf_counter() - start_time
    report(f"{elapsed:.1f} s (limit 66)")
    assert len(model.vocabulary) == len(np.unique(rows))
    assert elapsed <= 66
