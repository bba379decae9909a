"""Large catalogues: the published protocols, speed against RecTools' SASRec, and a million items."""

import functools
import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import spicefast
from benchmarks.workloads import require_peer_program, run_cli
from spicefast import Corpus

# The options of `evaluate`, and the best published scores.
PROTOCOLS = {
    "diginetica": ({"top": 20}, {"recall": 0.5467, "mrr": 0.1919}),
    "beauty": ({"top": 10, "no_repeats": True}, {"recall": 0.1008, "ndcg": 0.0611}),
    "lastfm": ({"top": 10, "no_repeats": True}, {"recall": 0.0807, "ndcg": 0.0435}),
}


pytestmark = pytest.mark.two_cores


def train_model(data, output, threads):
    """Return the command's wall time in seconds and peak memory in gigabytes."""
    usage = run_cli("train", data, "-o", output, "--threads", threads)
    return usage.seconds, usage.gigabytes


@pytest.fixture(scope="module")
def train_cached(data_directory, threads, tmp_path_factory):
    @functools.cache
    def train_cached(name):
        path = tmp_path_factory.mktemp(name) / "model.zip"
        usage = train_model(data_directory / f"items/{name}.train.txt.gz", path, threads)
        return spicefast.load(path), spicefast.read(data_directory / f"items/{name}.test.txt.gz"), usage

    return train_cached


def measure_median_seconds(call, count):
    """Return the median duration of `call(n)` for n in `range(count)`."""

    def time_call(n):
        start_time = time.perf_counter()
        call(n)
        return time.perf_counter() - start_time

    return statistics.median(map(time_call, range(count)))


def evaluate_last_items(model, test_data, name):
    return model.evaluate(test_data, last=True, no_end=True, **PROTOCOLS[name][0])


@pytest.mark.parametrize("name", PROTOCOLS)
def test_scores(train_cached, report, name):
    model, test_data, (seconds, gigabytes) = train_cached(name)
    scores = evaluate_last_items(model, test_data, name)
    published_scores = PROTOCOLS[name][1]
    report(
        ", ".join(f"{x} {scores[x]:.4f}" for x in published_scores)
        + f"; trained in {seconds:.0f} s, {gigabytes:.2f} GB"
    )
    assert all(scores[x] > published_score for x, published_score in published_scores.items())


@pytest.mark.parametrize("name", PROTOCOLS)
def test_top_20_with_filters(train_cached, report, tmp_path, name):
    """On one thread."""
    model, test_data, _ = train_cached(name)
    prefixes = [row[:-1] for row in test_data]
    dataset = spicefast.read(prefixes * (100_000 // len(prefixes) + 1))
    spicefast.convert(dataset, tmp_path / "prefixes.txt")
    filters = {"no_end": True, "no_repeats": True}
    allowed_items = frozenset(model.vocabulary.labels[::2])

    calls = {
        "in memory": lambda _: model.rank(dataset, 20, threads=1, **filters),
        "with half in stock": lambda _: model.rank(dataset, 20, threads=1, only=allowed_items, **filters),
        "file to file": lambda _: model.infer(
            tmp_path / "prefixes.txt", tmp_path / "next.csv", 20, threads=1, **filters
        ),
    }
    rates = ", ".join(
        f"{len(dataset) / measure_median_seconds(call, 5):,.0f} /s {label}" for label, call in calls.items()
    )
    request_seconds = measure_median_seconds(lambda n: model.rank([prefixes[n]], 20, **filters)[0], 1000)
    report(f"{rates}; one request {request_seconds * 1e6:.0f} us")
    assert all(
        len(set(row) - set(prefix)) == 20
        for prefix, row in zip(prefixes, model.rank(prefixes, 20, **filters), strict=True)
    )


@pytest.mark.parametrize("name", ["lastfm"])
def test_against_sasrec(train_cached, data_directory, report, threads, name):
    model, test_data, (training_seconds, _) = train_cached(name)
    script = Path(__file__).with_name("rectools_peer.py")
    command_line = [
        require_peer_program("rectools/bin/python"),
        script,
        data_directory / f"items/{name}.test.txt.gz",
        str(threads),
    ]
    peer = json.loads(
        subprocess.run(command_line, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )
    prefixes = spicefast.read([row[:-1] for row in test_data])
    scores = evaluate_last_items(model, test_data, name)
    ranking_seconds = measure_median_seconds(
        lambda _: model.rank(prefixes, 10, no_end=True, no_repeats=True, threads=threads), 5
    )
    report(
        f"recall {scores['recall']:.4f} against {peer['recall']:.4f}, NDCG {scores['ndcg']:.4f} against "
        f"{peer['ndcg']:.4f}; training {peer['training'] / training_seconds:.1f}x "
        f"({peer['epochs']} epochs in {peer['training']:.0f} s), "
        f"ranking {peer['ranking'] / ranking_seconds:.1f}x"
    )
    assert scores["recall"] > peer["recall"]
    assert scores["ndcg"] > peer["ndcg"]


def generate_sessions(item_count, event_count):
    """A session starts at an item sampled by popularity, and mostly moves to items with nearby indices."""
    rng = np.random.default_rng(0)
    item_ids = rng.permutation(item_count)
    is_first = rng.random(event_count) < 1 / 8
    is_first[0] = True
    jumps = np.flatnonzero(is_first | (rng.random(event_count) < 0.15))
    walk = np.cumsum(rng.geometric(0.1, event_count) * rng.choice([-1, 1, 1], event_count))
    starts = (item_count * rng.random(len(jumps)) ** 3).astype(np.int64)
    walk += np.repeat(starts - walk[jumps], np.diff(jumps, append=event_count))
    return Corpus(item_ids[walk % item_count], np.append(np.flatnonzero(is_first), event_count))


def test_million_items(report, threads, tmp_path):
    usages = []
    for event_count in 5_000_000, 50_000_000:
        spicefast.convert(generate_sessions(event_count // 50, event_count), tmp_path / "visits.txt")
        usages.append(train_model(tmp_path / "visits.txt", tmp_path / "model.zip", threads))
        model = spicefast.load(tmp_path / "model.zip")
        prefixes = generate_sessions(event_count // 50, 1_000_000)
        start_time = time.perf_counter()
        model.rank(prefixes, 20, no_end=True, no_repeats=True, threads=1)
        rate = len(prefixes) / (time.perf_counter() - start_time)
        report(
            f"{len(model.vocabulary):,} items, {event_count:,} events: {usages[-1][0]:.0f} s, "
            f"{usages[-1][1]:.1f} GB; ranks {rate:,.0f} /s on one thread"
        )
    assert max(np.divide(usages[1], usages[0])) < 15
