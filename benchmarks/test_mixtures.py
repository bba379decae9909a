"""`auto` and `compact` against the paper's MLP in stock onnxruntime, and request and start-up latency."""

import functools
import os
import statistics
import subprocess
import sys
import time
from itertools import product

import numpy as np
import pytest

import spicefast
from benchmarks import stock
from benchmarks.workloads import SPICE_PROBLEMS, get_or_train_model, sample_prefixes, sample_spliced_prefixes
from spicefast.formats.lines.spice import dumps

PREFIX_COUNTS = {"auto": 130_000, "compact": 500_000}
SPEEDUP_GOALS = {"auto": 3, "compact": 30}


@pytest.fixture(scope="module")
def ratios():
    """For each method, its ratios to the plain MLP and to the fastest stock engine on each problem so far."""
    return {method: [] for method in PREFIX_COUNTS}


@pytest.fixture(scope="module")
def prepare_peers(get_training_file, threads, tmp_path_factory):
    @functools.lru_cache(1)
    def prepare(problem):
        """Return a problem's prefixes, and the stock engines on the first 10,240 of them."""
        corpus = spicefast.read(get_training_file(problem)).corpus
        prefixes = sample_spliced_prefixes(corpus, max(PREFIX_COUNTS.values()))
        vocabulary = spicefast.Vocabulary.learn(corpus)[0]
        path = tmp_path_factory.mktemp("mlp") / "mlp.onnx"
        spicefast.train([vocabulary.labels], "mlp", epochs=1, threshold=False, output=path)
        return prefixes, stock.prepare_engines(
            path, vocabulary.encode(prefixes.slice(0, 10_240)), threads, path.parent
        )

    return prepare


@pytest.mark.parametrize("method", PREFIX_COUNTS)
@pytest.mark.parametrize("problem", SPICE_PROBLEMS)
def test_ranking(
    compare_speed,
    benchmark,
    report,
    ratios,
    prepare_peers,
    get_training_file,
    method,
    problem,
    threads,
    tmp_path,
):
    """Prefixes per second, file to file, with the model loaded. Only short prefixes repeat.

    The peers are the paper's MLP in stock onnxruntime, on precomputed windows. Weights do not affect speed.
    """
    loaded = spicefast.load(get_or_train_model(get_training_file(problem), method, problem), device="cpu")
    count = PREFIX_COUNTS[method]
    prefixes, engines = prepare_peers(problem)
    (tmp_path / "prefixes").write_bytes(dumps(prefixes.slice(0, count)))
    ours = functools.partial(loaded.infer, tmp_path / "prefixes", tmp_path / "out", threads=threads)
    assert (
        compare_speed(ours, engines[stock.PLAIN_EXPORT], stock.PLAIN_EXPORT, None, count, 10_240, 3, engines)
        == count
    )
    written = np.loadtxt(tmp_path / "out", max_rows=100)
    np.testing.assert_array_equal(written, loaded.rank(prefixes.slice(0, 100)).symbols)
    ratios[method].append((benchmark.extra_info[stock.PLAIN_EXPORT], min(benchmark.extra_info.values())))
    if len(ratios[method]) == len(SPICE_PROBLEMS):
        plain, fastest = map(statistics.geometric_mean, zip(*ratios[method], strict=True))
        report(
            f"Mean {plain:.1f}x the plain MLP (goal {SPEEDUP_GOALS[method]}x), "
            f"and {fastest:.1f}x its fastest engine"
        )


@pytest.mark.parametrize(
    ("method", "problem"), [("kn", 8), ("kn", 11), *product(PREFIX_COUNTS, SPICE_PROBLEMS)]
)
def test_one_prefix(report, get_training_file, method, problem):
    model = spicefast.load(get_or_train_model(get_training_file(problem), method, problem), device="cpu")
    durations = []
    prefixes = list(
        spicefast.Dataset(sample_prefixes(spicefast.read(get_training_file(problem)).corpus, 5000))
    )
    for prefix in prefixes:
        start_time = time.perf_counter()
        ranking = model.rank([prefix])[0]
        durations.append(time.perf_counter() - start_time)
    report(f"{statistics.median(durations) * 1e6:.0f} microseconds (goal {50 if method == 'kn' else 100})")
    assert ranking == model.rank(prefixes)[-1]


@pytest.mark.parametrize("method", [None, "kn", "mlp", "compact", "auto"])
def test_process_startup(report, get_training_file, method, tmp_path):
    """`--help`, or `infer` on 5,000 prefixes: with an empty cache of kernels, and then warm."""
    command = [sys.executable, "-m", "spicefast", "--help"]
    if method:
        (tmp_path / "data").write_bytes(
            dumps(sample_prefixes(spicefast.read(get_training_file(8)).corpus, 5000))
        )
        command[-1:] = (
            "infer",
            tmp_path / "data",
            "--model",
            get_or_train_model(get_training_file(8), method, 8),
            "-o",
            tmp_path / "out",
        )
    durations = []
    compiled_flags = []
    for _ in range(6):
        start_time = time.perf_counter()
        process = subprocess.run(
            command, env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}, capture_output=True, check=True
        )
        durations.append(time.perf_counter() - start_time)
        compiled_flags.append(b"Compiling" in process.stderr)
    report(f"{durations[0]:.2f} s at first, then {statistics.median(durations[1:]):.2f} s")
    assert compiled_flags == [bool(method), *[False] * 5]
