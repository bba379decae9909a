"""Scores on the SPiCe problems, on known sources and on clickstreams. Other benchmarks time these models."""

import math
from itertools import product

import pytest

import spicefast
from benchmarks import sources
from benchmarks.workloads import (
    SPICE_PROBLEMS,
    find_public_set,
    get_model_path,
    get_or_train_model,
    train_model,
)
from spicefast.benchmark import published

pytestmark = pytest.mark.untimed


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        *product(["compact", "auto"], SPICE_PROBLEMS),
        *product(["mlp"], [1, 5, 8]),
        ("cnn", 8),
        ("lstm", 8),
        ("rnn", 6),
    ],
)
def test_spice(report, data_directory, get_training_file, method, problem):
    """The resource usage is that of the whole `train` command on one thread."""
    usage = train_model(get_training_file(problem), method, problem)
    model = spicefast.load(get_model_path(method, problem))
    prefixes, targets = find_public_set(data_directory, problem)
    score = spicefast.score(model.rank(prefixes), targets)
    metadata = model.info()
    members = metadata.get("chosen") or "; ".join(
        x["name"] for x in metadata.get("candidates", ()) if x["weight"]
    )
    published_score = published.get_public_score("auto", problem)
    verdict = "passed" if score >= published_score else "MISSED"
    report(
        f"NDCG@5 {score:.4f} (record {published_score}, {verdict})"
        f" after {usage.cpu_seconds:.0f} CPU s and {usage.gigabytes:.1f} GB. {members}"
    )
    # The paper's networks here only serve the timings, and may lack its CBOW vectors.
    assert score >= published.get_public_score(method if method in ("auto", "compact") else "3gram", problem)


@pytest.mark.parametrize(("method", "problem"), [("auto", 14), ("auto", 15), ("3gram", 15)])
def test_targets_at_horizon_2(report, data_directory, get_training_file, method, problem):
    model = spicefast.load(get_or_train_model(get_training_file(problem), method, problem))
    prefixes, targets = find_public_set(data_directory, problem)
    next_score, horizon_2_score = (spicefast.score(model.rank(prefixes, horizon=n), targets) for n in (1, 2))
    report(f"NDCG@5 {next_score:.3f}, and {horizon_2_score:.3f} at horizon 2")
    assert horizon_2_score > next_score


@pytest.mark.parametrize("name", ["kosarak25k.txt", "FIFA.dat.gz"])
def test_clickstream(report, data_directory, threads, name):
    """Every position of the last tenth of the file, after training on the rest."""
    data = spicefast.read(data_directory / "logs" / name)
    scores = {}
    split_index = len(data) * 9 // 10
    for method in "kn", "neighbours", "auto":
        model = spicefast.train(
            data.slice(0, split_index), method, threads=threads, device="cpu", threshold=False
        )
        scores[method] = model.evaluate(data.slice(split_index, len(data)), threads=threads)["ndcg5"]
    members = "; ".join(x["name"] for x in model.info()["candidates"] if x["weight"])
    report(", ".join(f"{method} {score:.3f}" for method, score in scores.items()) + f" with {members}")
    assert scores["auto"] > scores["kn"]


@pytest.mark.parametrize(
    ("seed", "size"), [(0, 20_000), (1, 20_000), (2, 20_000), (3, 4000), (4, 4000), (5, 4000)]
)
def test_known_source(report, seed, size, threads):
    """The cross-entropy of `auto` minus that of the generating source, in nats per position."""
    source = sources.generate_source(seed)
    test_corpus = source.sample_corpus(20_000, 1)
    excess_losses = []
    for method in "auto", "kn":
        model = spicefast.train(
            source.sample_corpus(size, 0), method, threads=threads, device="cpu", threshold=False
        )
        excess_losses.append(
            math.log(model.evaluate(test_corpus)["perplexity"]) - source.compute_cross_entropy(test_corpus)
        )
    kind = sources.KINDS[seed % len(sources.KINDS)]
    report(
        f"{kind} of {len(source.start)} states: {excess_losses[0]:.4f} nats, "
        f"and {excess_losses[1]:.4f} with kn"
    )
    assert excess_losses[0] < excess_losses[1]
