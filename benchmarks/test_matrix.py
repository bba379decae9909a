"""Every method, job, interface, size and format, on generated data, each against a hardware lower bound.

The bound is the longer of two times: copying the input file, and the model's multiply-adds at the peak rate.
"""

import functools
import itertools
import shutil
import timeit

import numpy as np
import pytest

import spicefast
from benchmarks.workloads import measure_seconds, run_cli
from spicefast import Corpus
from spicefast.engine import graphs, runtime
from spicefast.formats.lines.spice import dumps
from spicefast.formats.registry import FORMATS
from spicefast.training.registry import METHODS

SHAPES = {
    "small-short": (30, 8),
    "small-long": (30, 200),
    "large-short": (3000, 8),
    "large-long": (3000, 200),
}
TRAINING_POSITIONS = 40_000
ITERATIVE_METHODS = ("mlp", "cnn", "lstm", "dan", "rnn", "hmm", "auto", "compact")


def generate_corpus(shape, positions, seed):
    """Walks in which a symbol depends on the two before it. Few symbols are common, and most are rare."""
    alphabet_size, length = SHAPES[shape]
    rng = np.random.default_rng(seed)
    steps = rng.zipf(1.6, (length, max(positions // length, 1))) % alphabet_size
    for t in range(2, length):
        steps[t] = (steps[t] + (steps[t - 1] * 7 + steps[t - 2]) % (alphabet_size // 3)) % alphabet_size
    return Corpus(steps.T.ravel(), np.arange(steps.shape[1] + 1) * length)


@functools.cache
def measure_peak_rate(int8):
    """Multiply-adds per second on one core, in a matrix product that fits the cache."""
    session = runtime.create_session(
        graphs.build_hidden_matmul_graph(np.ones((512, 512), "i1" if int8 else "f4"))
    )
    feed = {"hidden": np.ones((240, 512), "u1" if int8 else "f4")}
    return 240 * 512 * 512 / min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=200))


def estimate_compute_seconds(predictor, steps, rows):
    """Return the matrix products' time for `steps` symbols read and `rows` distributions, none shared."""
    if network := getattr(predictor, "network", None):
        int8 = "int8" in predictor.runs_on
        network = network.prune() if int8 else network
        step_cost = 4 * network.widths[0] ** 2 * network.encoder.is_recurrent
        recurrent_cost = step_cost * (steps if network.encoder.reads_prefix else rows * network.window)
        return (
            recurrent_cost + rows * sum(layer.weight.size for layer in network.dense_layers)
        ) / measure_peak_rate(int8)
    if "transitions" in predictor.arrays:
        state_count = predictor.arrays.get("emissions", predictor.arrays["transitions"]).shape[-1]
        return (
            state_count
            * (steps * state_count + rows * predictor.vocabulary.output_size)
            / measure_peak_rate(False)
        )
    return sum(estimate_compute_seconds(member, steps, rows) for member in predictor.members)


@pytest.fixture(scope="module")
def train_cached(tmp_path_factory, threads):
    @functools.cache
    def train(method, shape):
        """Return a model's path, and its training time in seconds."""
        path = tmp_path_factory.mktemp("models") / "model"
        corpus = generate_corpus(shape, TRAINING_POSITIONS, 0)
        options = {
            "output": path,
            "device": "cpu",
            "threads": threads,
            "epochs": 1 if method in ITERATIVE_METHODS else None,
        }
        return path, measure_seconds(lambda: spicefast.train(corpus, method, **options))

    # Warm up, to exclude imports and compilation from the timings.
    spicefast.train(generate_corpus("small-short", 2000, 0), "compact", epochs=1)
    return train


def time_file_copy(path):
    return measure_seconds(lambda: shutil.copyfile(path, path.with_name("copy")))


@pytest.mark.parametrize("shape", ["small-short", "large-short"])
@pytest.mark.parametrize("method", METHODS)
def test_train(train_cached, method, shape, report, threads):
    """Symbols per second, in one pass over a small corpus. A pass costs three times a prediction in fp32."""
    path, elapsed = train_cached(method, shape)
    predictor = spicefast.load(path, device="cpu", precision="fp32").predictor
    lower_bound = max(
        3 * estimate_compute_seconds(predictor, TRAINING_POSITIONS, TRAINING_POSITIONS) / threads,
        time_file_copy(path),
    )
    report(f"{TRAINING_POSITIONS / elapsed:>14,.0f} /s {lower_bound / elapsed:8.3f}x the limit")
    assert (
        predictor.vocabulary == spicefast.Vocabulary.learn(generate_corpus(shape, TRAINING_POSITIONS, 0))[0]
    )


@pytest.mark.parametrize("job", ["infer", "evaluate", "surprise"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", METHODS)
def test_job(compare_speed, train_cached, method, shape, job, threads, tmp_path):
    """Prefixes per second for `infer`, and positions for the others, from a file that takes 50 ms or more.

    Each call gets a new file, because a model caches the windows that it has ranked.
    """
    loaded = spicefast.load(train_cached(method, shape.replace("long", "short"))[0], device="cpu")
    seeds = itertools.count(1)
    run_job = {
        "infer": lambda data: loaded.infer(data, tmp_path / "out", threads=threads),
        "evaluate": lambda data: loaded.evaluate(data, threads=threads)["sequences"],
        "surprise": lambda data: loaded.save_surprise(data, tmp_path / "out", threads=threads).sequences,
    }[job]

    def write_new_file(size):
        seed = next(seeds)
        data = tmp_path / str(seed)
        data.write_bytes(dumps(generate_corpus(shape, size, seed)))
        return data

    size = 2000
    run_job(write_new_file(size))
    while (
        size < 2_000_000
        and (elapsed := measure_seconds(functools.partial(run_job, write_new_file(size)))) < 0.05
    ):
        size = min(int(size * max(0.05 / elapsed, 2)), 2_000_000)
    files = [write_new_file(size) for _ in range(3)]
    corpus = generate_corpus(shape, size, 0)
    rows = len(corpus) if job == "infer" else corpus.positions
    pending_files = iter(files)

    def lower_bound():
        return max(
            estimate_compute_seconds(loaded.predictor, corpus.positions, rows) / threads,
            time_file_copy(files[0]),
        )

    assert compare_speed(
        lambda: run_job(next(pending_files)), lower_bound, "the limit", None, rows, rounds=2
    ) == len(corpus)


@pytest.fixture
def kn_model(train_cached):
    return spicefast.load(train_cached("kn", "small-short")[0])


@pytest.mark.parametrize(
    "kind", [*(kind for kind in FORMATS if kind not in ("xlsx", "wide", "fasta")), "spice.gz"]
)
def test_input(compare_speed, kn_model, kind, threads, tmp_path):
    """Prefixes per second."""
    corpus = generate_corpus("small-short", 400_000 if kind == "xes" else 2_000_000, 4)
    path = tmp_path / f"data.{kind}"
    kind = kind.partition(".")[0]
    labels = [chr(65 + n) for n in range(corpus.bound)] if kind == "chars" else None
    spicefast.convert(spicefast.Dataset(corpus, labels), path, kind)
    run_job = functools.partial(kn_model.infer, path, tmp_path / "out.npy", threads=threads, format=kind)
    assert compare_speed(
        run_job, lambda: time_file_copy(path), "the limit", None, len(corpus), rounds=3
    ) == len(corpus)


@pytest.mark.parametrize("suffix", ["ranking", "npy", "csv", "jsonl", "parquet", "csv.gz"])
def test_output(compare_speed, kn_model, suffix, threads, tmp_path):
    """Prefixes per second. The lower bound is the time to copy the output."""
    (tmp_path / "data").write_bytes(dumps(generate_corpus("small-short", 8_000_000, 5)))
    path = tmp_path / f"out.{suffix}"
    run_job = functools.partial(kn_model.infer, tmp_path / "data", path, threads=threads)
    assert (
        compare_speed(run_job, lambda: time_file_copy(path), "the limit", None, 1_000_000, rounds=3)
        == 1_000_000
    )


@pytest.mark.parametrize("count", [1, 5000, 10_000_000])
@pytest.mark.parametrize("interface", ["python", "command"])
@pytest.mark.parametrize("method", ["kn", "compact"])
def test_size(compare_speed, train_cached, method, interface, count, threads, tmp_path):
    """Prefixes per second, as a list or a Corpus in Python, and file to file as a whole process."""
    # A million far exceed the capacity of the top-k cache, so they can be repeated.
    corpus = Corpus.concatenate(
        [generate_corpus("small-short", 8 * min(count, 10**6), 6)] * max(count // 10**6, 1)
    )
    path = train_cached(method, "small-short")[0]
    data = tmp_path / "data"
    data.write_bytes(dumps(corpus))
    if interface == "python":
        # A few prefixes must be new in each round, to avoid cache hits.
        small_batches = (
            list(spicefast.Dataset(generate_corpus("small-short", 8 * count, seed))) for seed in range(6, 10)
        )
        loaded = spicefast.load(path, device="cpu")
        batches = list(small_batches) if count <= 5000 else [corpus] * 4
        rankings = compare_speed(
            lambda: loaded.rank(batches.pop()),
            lambda: time_file_copy(data),
            "the limit",
            None,
            count,
            rounds=3,
        )
        assert len(rankings) == count
    else:
        arguments = "infer", data, "--model", path, "-o", tmp_path / "out", "--threads", threads
        compare_speed(
            lambda: run_cli(*arguments), lambda: time_file_copy(data), "the limit", None, count, rounds=2
        )
        assert (tmp_path / "out").read_bytes().count(b"\n") == count
