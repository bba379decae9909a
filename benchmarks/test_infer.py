"""`infer` from file to file, loading included. Peers only compute logits from precomputed inputs."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import spicefast
from benchmarks import stock
from benchmarks.workloads import (
    get_or_train_model,
    run_cli,
    sample_distinct_windows,
    sample_prefixes,
    sample_spliced_prefixes,
    sample_unshared_prefixes,
    windows_to_prefixes,
)
from spicefast.formats.lines.spice import dumps

MILLION = 1_000_000
WORKLOADS = {
    "distinct": lambda corpus, count: windows_to_prefixes(sample_distinct_windows(corpus, count)),
    "repeating": sample_prefixes,
    "spliced": sample_spliced_prefixes,
}


@pytest.fixture
def prepare_inference(threads, tmp_path):
    def prepare(model, prefixes):
        """Return the callable to time, and the first 5% of the prefixes as ids, for the peer."""
        (tmp_path / "prefixes").write_bytes(dumps(prefixes))
        ids = spicefast.load(model).vocabulary.encode(prefixes.slice(0, len(prefixes) // 20))
        paths = tmp_path / "prefixes", tmp_path / "out"
        return lambda: spicefast.load(model, device="cpu").infer(*paths, threads=threads), ids

    return prepare


@pytest.mark.parametrize(
    ("method", "problem", "workload", "goal"),
    [
        *(("mlp", problem, "distinct", 6) for problem in (1, 5, 8)),
        ("mlp", 8, "repeating", 6),
        ("cnn", 8, "distinct", 3),
        ("lstm", 8, "distinct", 3),
        ("compact", 8, "spliced", 2),
    ],
)
def test_windows(
    compare_speed, prepare_inference, get_training_file, method, problem, workload, goal, threads, tmp_path
):
    """Prefixes per second, against the same network. "repeating" uses prefixes of the training sequences."""
    model = get_or_train_model(get_training_file(problem), method, problem)
    corpus = spicefast.read(get_training_file(problem)).corpus
    ours, ids = prepare_inference(model, WORKLOADS[workload](corpus, MILLION))
    engines = stock.prepare_engines(model, ids, threads, tmp_path)
    assert (
        compare_speed(
            ours, engines[stock.PLAIN_EXPORT], stock.PLAIN_EXPORT, goal, MILLION, len(ids), 3, engines
        )
        == MILLION
    )
    top_symbols = np.loadtxt(tmp_path / "out", max_rows=len(ids))[:, 0]
    assert stock.compute_agreement(model, engines[stock.PLAIN_EXPORT](), top_symbols) > 0.85


@pytest.mark.parametrize(
    "workload", [sample_unshared_prefixes, sample_prefixes], ids=["distinct", "repeating"]
)
@pytest.mark.parametrize("problem", [6])
def test_rnn(compare_speed, prepare_inference, get_training_file, problem, workload, threads, tmp_path):
    """Prefixes per second. The peer computes logits only after each prefix's last symbol."""
    model = get_or_train_model(get_training_file(problem), "rnn", problem)
    ours, ids = prepare_inference(model, workload(spicefast.read(get_training_file(problem)).corpus, 100_000))
    peer = stock.prepare_prefix_inference(model, ids, threads)
    assert compare_speed(ours, peer, "stock onnxruntime", 3, 100_000, len(ids), rounds=3) == 100_000
    top_symbols = np.loadtxt(tmp_path / "out", max_rows=len(ids))[:, 0]
    assert stock.compute_agreement(model, peer(), top_symbols[np.argsort(ids.lengths, kind="stable")]) > 0.95


@pytest.fixture
def model_and_prefixes(get_training_file, problem, tmp_path):
    """The paper's MLP, and a file of a million distinct windows."""
    windows = sample_distinct_windows(spicefast.read(get_training_file(problem)).corpus, MILLION)
    (tmp_path / "prefixes").write_bytes(dumps(windows_to_prefixes(windows)))
    return get_or_train_model(get_training_file(problem), "mlp", problem), tmp_path / "prefixes"


@pytest.mark.two_cores
@pytest.mark.parametrize("problem", [8])
def test_two_threads(compare_speed, model_and_prefixes, threads, tmp_path):
    """Prefixes per second, against two concurrent one-thread processes. No start-up is timed."""
    if threads != 2:
        pytest.skip("needs --threads 2")
    with start_two_processes(*model_and_prefixes, tmp_path) as peer:
        model = spicefast.load(model_and_prefixes[0], device="cpu")
        compare_speed(
            lambda: model.infer(model_and_prefixes[1], tmp_path / "out", threads=2),
            peer,
            "two processes",
            0.9,
            MILLION,
            2 * MILLION,
        )
    assert (tmp_path / "out").read_bytes() == (tmp_path / "0").read_bytes()


@pytest.mark.two_cores
@pytest.mark.parametrize("problem", [8])
def test_two_workers(compare_speed, model_and_prefixes, threads, tmp_path):
    """The same for two running one-thread workers. Connecting and sending the model are timed."""
    if threads != 2:
        pytest.skip("needs --threads 2")
    from spicefast.cluster.connection import connect_cluster

    header, _, body = model_and_prefixes[1].read_bytes().partition(b"\n")
    model_and_prefixes[1].write_bytes(b"".join([header.replace(b"1", b"4", 1), b"\n", *[body] * 4]))
    with start_two_processes(*model_and_prefixes, tmp_path) as peer, connect_cluster("local", 2) as cluster:
        model = spicefast.load(
            model_and_prefixes[0], device="cpu", scheduler=cluster._client.scheduler.address
        )
        compare_speed(
            lambda: model.infer(model_and_prefixes[1], tmp_path / "out"),
            peer,
            "two processes",
            0.85,
            4 * MILLION,
            8 * MILLION,
            3,
        )
    assert (tmp_path / "out").read_bytes() == (tmp_path / "0").read_bytes()


_load_cached = functools.cache(spicefast.load)


def _infer_on_one_thread(model, prefixes, output):
    return _load_cached(model, device="cpu").infer(prefixes, output, threads=1)


@contextmanager
def start_two_processes(model, prefixes, directory):
    """Yield a function that has each of two warm processes rank the whole file."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def run():
            return list(
                pool.map(
                    _infer_on_one_thread, [model] * 2, [prefixes] * 2, [directory / "0", directory / "1"]
                )
            )

        run()
        yield run


@pytest.mark.parametrize("problem", [8])
def test_peak_memory(model_and_prefixes, threads, report, tmp_path):
    model, prefixes = model_and_prefixes
    header, _, body = prefixes.read_bytes().partition(b"\n")
    with (tmp_path / "more").open("wb") as stream:
        stream.writelines([header.replace(b" ", b"0 "), b"\n", *[body] * 10])

    def measure_peak_megabytes(path):
        options = "--model", model, "-o", tmp_path / "out", "--threads", threads, "--device", "cpu"
        return 1000 * run_cli("infer", path, *options).gigabytes

    # The first run may compile, which takes memory too.
    measure_peak_megabytes(prefixes)
    small_peak = measure_peak_megabytes(prefixes)
    large_peak = measure_peak_megabytes(tmp_path / "more")
    report(
        f"{small_peak:.0f} MB for one million prefixes, {large_peak:.0f} MB for ten: "
        f"{large_peak / small_peak:.2f}x (limit 1.25x)"
    )
    assert large_peak < 1.25 * small_peak
