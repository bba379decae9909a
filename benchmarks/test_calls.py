"""Every command and Python call with `kn`, on a small, a large and a ten times larger generated file."""

import timeit
from functools import partial
from types import SimpleNamespace

import pytest

import spicefast
from benchmarks.test_matrix import generate_corpus
from benchmarks.workloads import run_cli
from spicefast.formats.lines.spice import dumps

SYMBOL_COUNTS = 1000, 500_000, 5_000_000
COMMANDS = {
    "train": "train {data} --method kn -o {out}",
    "infer": "infer {data} --model {model} -o {out}",
    "complete": "complete {data} --model {model} --samples 1 -o {out}",
    "surprise": "surprise {data} --model {model} -o {out}",
    "watch": "watch {events} --model {model}",
    "evaluate": "evaluate {data} --model {model}",
    "report": "evaluate {data} --model {model} --report {out}.html",
    "back-test": "evaluate {data} --method kn",
    "folds": "evaluate {data} --method kn --folds 5",
    "export": "export {model} -o {out}.arpa",
    "convert": "convert {data} -o {out}.jsonl",
    "info": "info {data}",
    "build-windows": "build-windows {data} -o {out}-windows",
    "score": "score {rankings} {targets}",
}
CALLS = {
    "read": lambda workload: spicefast.read(workload.data),
    "read lists": lambda workload: spicefast.read(workload.lists),
    "train": lambda workload: spicefast.train(workload.lists, "kn"),
    "load": lambda workload: spicefast.load(workload.model),
    "rank": lambda workload: list(workload.loaded.rank(workload.lists)),
    "rank with filters": lambda workload: list(
        workload.loaded.rank(workload.lists, no_end=True, no_repeats=True)
    ),
    "rank further ahead": lambda workload: workload.loaded.rank(workload.lists, horizon=2),
    "to_pandas": lambda workload: workload.loaded.rank(workload.lists).to_pandas(),
    "to_polars": lambda workload: workload.loaded.rank(workload.lists).to_polars(),
    "complete": lambda workload: workload.loaded.complete(workload.lists, samples=1).rest,
    "surprise": lambda workload: list(workload.loaded.surprise(workload.lists)),
    "evaluate": lambda workload: workload.loaded.evaluate(workload.lists),
    "add_many": lambda workload: workload.loaded.tracker().add_many(workload.cases, workload.symbols),
    "build_windows": lambda workload: spicefast.build_windows(workload.lists),
    "hankel": lambda workload: spicefast.hankel(workload.lists).matrix,
    "convert": lambda workload: spicefast.convert(workload.lists, f"{workload.out}.csv"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """All three sizes share one model, trained on separate data of the medium size."""
    model = tmp_path_factory.mktemp("calls") / "model"
    loaded = spicefast.train(generate_corpus("small-short", SYMBOL_COUNTS[1], 0), "kn", output=model)

    def prepare_workload(size):
        directory = tmp_path_factory.mktemp("calls")
        corpus = generate_corpus("small-short", size, 7)
        names = "data", "out", "rankings", "targets", "events"
        workload = SimpleNamespace(
            **{name: directory / name for name in names}, lists=list(spicefast.Dataset(corpus))
        )
        workload.cases = [n for n, row in enumerate(workload.lists) for _ in row]
        workload.symbols = corpus.symbols.tolist()
        workload.data.write_bytes(dumps(corpus))
        workload.model = model
        workload.loaded = loaded
        workload.targets.write_text(
            "1 3 0.5 4 0.5\n" * workload.loaded.infer(workload.data, workload.rankings)
        )
        workload.events.write_text(
            "".join(map('{{"case": {}, "activity": {}}}\n'.format, workload.cases, workload.symbols))
        )
        return workload

    return list(map(prepare_workload, SYMBOL_COUNTS))


def check_growth(report, small_seconds, medium_seconds, large_seconds):
    verdict = "met" if large_seconds <= 11 * medium_seconds else "MISSED"
    growth = f"{large_seconds / medium_seconds:.1f}x (goal 11x, {verdict})"
    report(f"{small_seconds:7.4f} s, {medium_seconds:6.3f} s and {large_seconds:6.2f} s: {growth}")
    # Ten times the data exceeds the CPU caches, so it may cost somewhat more than ten times.
    assert large_seconds < 20 * medium_seconds


@pytest.mark.parametrize("name", COMMANDS)
def test_command(inputs, report, name):
    """Time a subprocess. The first run may compile kernels, and is discarded."""
    command_lines = [
        [word.format_map(vars(workload)) for word in COMMANDS[name].split()]
        for workload in (inputs[1], *inputs)
    ]
    check_growth(report, *[run_cli(*arguments).seconds for arguments in command_lines][1:])


@pytest.mark.parametrize("name", CALLS)
def test_python_call(inputs, report, name):
    """The minimum of two timings, with the garbage collector enabled."""
    runs = (
        timeit.repeat(partial(CALLS[name], workload), "gc.enable()", number=1, repeat=2)
        for workload in inputs
    )
    check_growth(report, *map(min, runs))
