"""Features that use incremental states: trackers, `watch` and `complete`."""

import statistics
import subprocess
import sys
import time
import timeit

import numpy as np
import pytest

import spicefast
from benchmarks.workloads import get_or_train_model
from tests.naive import compute_edit_distance


def sample_cases(corpus, case_count, length):
    """Return (case_count, length): random substrings of `corpus`, one per case."""
    starts = np.random.default_rng(0).integers(len(corpus.symbols) - length, size=(case_count, 1))
    return corpus.symbols[starts + np.arange(length)]


@pytest.mark.parametrize("problem", [6, 11])
def test_tracker_with_kn(report, get_training_file, problem):
    """A million events of 10,000 cases with text ids, in random order, as lists of 10,000."""
    model = spicefast.load(get_or_train_model(get_training_file(problem), "kn", problem))
    corpus = spicefast.read(get_training_file(problem)).corpus
    order = np.random.default_rng(0).permutation(np.arange(10_000).repeat(100))
    events = np.empty_like(order)
    events[np.argsort(order, kind="stable")] = sample_cases(corpus, 10_000, 100).ravel()
    cases = [f"case-{n}" for n in order.tolist()]
    symbols = events.tolist()

    def add_batches():
        tracker = model.tracker()
        return [
            tracker.add_many(cases[n : n + 10_000], symbols[n : n + 10_000]) for n in range(0, 10**6, 10_000)
        ]

    last = add_batches()[-1][-1]
    tracker = model.tracker()
    rate = len(cases) / statistics.median(timeit.repeat(add_batches, number=1, repeat=5))
    add_latencies = []
    for case, symbol in zip(cases[:200_000], symbols, strict=False):
        start_time = time.perf_counter()
        tracker.add(case, symbol)
        add_latencies.append(time.perf_counter() - start_time)
    report(
        f"{rate:,.0f} a second (goal 2,000,000); "
        f"one in {statistics.median(add_latencies) * 1e6:.1f} µs (goal 20)"
    )
    assert last["next"] == model.rank([events[order == order[-1]].tolist()])[0]


@pytest.mark.parametrize("problem", [1, 6, 8, 13])
def test_tracker_with_auto(compare_speed, get_training_file, problem, threads):
    """1,000 cases of 200 events. After each round of events, the peer ranks each prefix from scratch."""
    model = spicefast.load(get_or_train_model(get_training_file(problem), "auto", problem), device="cpu")
    rows = sample_cases(spicefast.read(get_training_file(problem)).corpus, 1000, 200)

    def track_events():
        tracker = model.tracker()
        return [tracker.add_many(range(len(rows)), column) for column in rows.T][-1]

    def rank_from_scratch():
        """One round in twenty, of the same mean length."""
        return [model.rank(rows[:, :length], threads=threads) for length in range(10, 200, 20)]

    last = compare_speed(
        track_events, rank_from_scratch, "ranking afresh", 50, rows.size, rows.size // 20, rounds=3
    )
    assert last.next == list(model.rank(rows))


def test_tracker_memory(report, get_training_file):
    """Ten million events, in cases of 10 that are never marked as finished."""
    code = """if True:
        import sys, numpy as np, spicefast
        tracker, symbols = spicefast.load(sys.argv[1]).tracker(), np.arange(10_000) % 50
        for n in range(1000):
            tracker.add_many(np.arange(10_000) % 1000 + 1000 * n, symbols)
            if n in (199, 999):
                print(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0])
    """
    output = subprocess.check_output(
        [sys.executable, "-c", code, get_or_train_model(get_training_file(6), "kn", 6)]
    )
    early_megabytes, late_megabytes = (int(size) / 1024 for size in output.split())
    report(f"{early_megabytes:.0f} MB after 2 million events, and {late_megabytes:.0f} MB after 10 million")
    assert late_megabytes < 1.1 * early_megabytes


@pytest.mark.parametrize("method", ["kn", "auto"])
def test_watch_latency(report, get_training_file, method):
    command = [
        sys.executable,
        "-m",
        "spicefast",
        "watch",
        "--model",
        get_or_train_model(get_training_file(8), method, 8),
    ]
    durations = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        for n in range(200):
            start_time = time.perf_counter()
            process.stdin.write(b'{"case": %d, "activity": %d}\n' % (n % 7, n % 5))
            assert process.stdout.readline().startswith(b'{"id": "%d"' % (n % 7))
            durations.append(1000 * (time.perf_counter() - start_time))
    report(
        f"median {statistics.median(durations):.1f} ms, "
        f"slowest after the first {max(durations[1:]):.1f} (goal 50)"
    )


@pytest.mark.parametrize("log", ["bpic2012", "Helpdesk"])
def test_suffix_prediction(report, data_directory, threads, log):
    """Five folds by case with `kn`, on prefixes of 1 to n - 1 events, without END.

    The score is 1 minus the Damerau-Levenshtein distance over the longer length, on one prefix in ten.
    """
    activity_columns = ["concept:name", "lifecycle:transition"] if log == "bpic2012" else None
    cases = list(spicefast.read(data_directory / f"logs/{log}.xes.gz", activity=activity_columns))
    fold_indices = np.random.default_rng(0).permutation(len(cases)) % 5
    scores = []
    rates = []
    for fold in range(5):
        model = spicefast.train(
            [x for x, case_fold in zip(cases, fold_indices, strict=True) if case_fold != fold],
            "kn",
            threads=threads,
        )
        split_points = [
            (x, n)
            for x, case_fold in zip(cases, fold_indices, strict=True)
            if case_fold == fold
            for n in range(1, len(x))
        ]
        split_points = [
            split_points[i] for i in np.random.default_rng(fold).permutation(len(split_points))[::10]
        ]
        model.complete([[]])
        start_time = time.perf_counter()
        suffixes = model.complete([x[:n] for x, n in split_points], threads=threads).rest
        rates.append(len(split_points) / (time.perf_counter() - start_time))
        scores += [
            1 - compute_edit_distance(suffix, x[n:]) / max(len(suffix), len(x) - n)
            for suffix, (x, n) in zip(suffixes, split_points, strict=True)
        ]
    report(
        f"score {np.mean(scores):.4f} on {len(scores):,} prefixes, {statistics.median(rates):,.0f} a second"
    )
    assert log != "bpic2012" or np.mean(scores) >= 0.44
