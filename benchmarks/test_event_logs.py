"""Event logs with their times and attributes: the published protocol, a back-test, and speed."""

import functools
import time
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

import spicefast
from spicefast.data import cases
from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast_kernels.events import history

_ACTIVITY_COLUMNS = ["concept:name", "lifecycle"]
READ_OPTIONS = {
    "Helpdesk": {"use": "resource"},
    "bpic2012": {"activity": _ACTIVITY_COLUMNS, "use": ["resource", "amount"]},
    "bpic2013-incidents": {"activity": _ACTIVITY_COLUMNS, "use": "resource"},
}
# The best published accuracy, and errors in days for the next event and the remaining time.
PUBLISHED_SCORES = {
    "Helpdesk": (0.8520, 4.065, 8.19),
    "bpic2012": (0.8708, 0.339, 7.36),
    "bpic2013-incidents": (0.7772, 1.141, 12.37),
}
EXPORT_DATES = {
    "Helpdesk": ["2011-07-01", "2012-07-30", "2013-03-01"],
    "bpic2012": ["2011-11-15", "2011-12-15", "2012-01-15"],
}
EXPORT_TIME = datetime(2012, 7, 30, tzinfo=UTC)


@pytest.fixture(scope="module")
def read_log(data_directory):
    return functools.cache(
        lambda name: spicefast.read(data_directory / f"logs/{name}.xes.gz", **READ_OPTIONS[name])
    )


@pytest.mark.untimed
@pytest.mark.parametrize("name", READ_OPTIONS)
def test_five_folds(read_log, threads, report, name):
    result = spicefast.cross_validate(read_log(name), threads=threads)
    accuracy = result["accuracy_after_first"]
    wait_error = result["wait_error"] / SECONDS_PER_DAY
    remaining_error = result["remaining_error"] / SECONDS_PER_DAY
    report(
        f"accuracy {accuracy:.2%}, wait {wait_error:.3f} days ({result['wait_coverage']:.1%} in bounds), "
        "remaining "
        f"{remaining_error:.2f} ({result['remaining_coverage']:.1%}), rest {result['rest_similarity']:.3f}"
    )
    assert accuracy > PUBLISHED_SCORES[name][0]
    assert wait_error < PUBLISHED_SCORES[name][1]
    assert remaining_error < PUBLISHED_SCORES[name][2]


@pytest.mark.untimed
@pytest.mark.parametrize("features", ["symbols", "times", "resource"])
def test_truncated_helpdesk(data_directory, threads, report, features):
    """With symbols alone, nothing shows that a ticket is open, or that the process has changed."""
    data = spicefast.read(
        data_directory / "logs/Helpdesk.xes.gz", use=["resource"] * (features == "resource")
    )
    corpus = data.corpus
    export_time = EXPORT_TIME.timestamp()
    starts = cases.get_start_times(corpus)
    ends = corpus.columns[corpus.offsets[1:] - 1, 0]
    export = replace(data, corpus=cases.truncate_at_time(corpus, export_time), ids=None)
    later_cases = data.select(starts >= export_time)
    if features == "symbols":
        export = list(export)
        later_cases = list(later_cases)
    model = spicefast.train(export, threads=threads)
    rankings = model.rank(export, 99, as_of="last-event")
    is_open = ends[starts < export_time] >= export_time
    end_probability = rankings.probs[rankings.symbols == -1][is_open].mean()
    accuracy = model.evaluate(later_cases)["accuracy_after_first"]
    report(
        f"{is_open.sum()} open tickets have a {end_probability:.2%} chance of ending; "
        f"later accuracy {accuracy:.2%}"
    )
    assert (end_probability < 0.005) == (features != "symbols")


@pytest.mark.untimed
@pytest.mark.parametrize(
    ("name", "start"), [(name, x) for name, starts in EXPORT_DATES.items() for x in starts]
)
def test_open_cases(read_log, threads, report, name, start):
    """`complete` on the cases of an export that continued after it, with their silence and without."""
    data = read_log(name)
    export_time = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp()
    export = replace(data, corpus=cases.truncate_at_time(data.corpus, export_time), ids=None)
    full_cases = data.corpus.select(cases.get_start_times(data.corpus) < export_time)
    is_open = export.corpus.lengths < full_cases.lengths
    open_cases = export.select(is_open)
    next_events = (full_cases.offsets[:-1] + export.corpus.lengths)[is_open]
    last_times = full_cases.times[next_events - 1]
    actual_times = {
        "wait": full_cases.times[next_events] - last_times,
        "remaining": full_cases.times[full_cases.offsets[1:][is_open] - 1] - last_times,
    }
    model = spicefast.train(export, threads=threads, threshold=False)
    errors = {}
    for as_of in "last-event", start:
        results = model.complete(open_cases, as_of=as_of, threads=threads)
        for key, actual in actual_times.items():
            low, median, high = (getattr(results, key + suffix) for suffix in ("_low", "", "_high"))
            errors[as_of, key] = np.abs(median - actual).mean() / SECONDS_PER_DAY
            coverage = np.mean((low <= actual) & (actual <= high))
            report(
                f"{len(open_cases)} cases as of {as_of}: {key} {errors[as_of, key]:.2f} days, {coverage:.1%}"
            )
    assert errors[start, "wait"] < errors["last-event", "wait"]


def replicate_cases(data, count):
    """Return `count` copies of the cases. A `count` below 1 selects that fraction of them."""
    return replace(data, corpus=Corpus.concatenate([data.corpus] * max(int(count), 1)), ids=None).slice(
        0, int(len(data) * count)
    )


@pytest.mark.two_cores
def test_training_time_scaling(read_log, threads, report):
    seconds = []
    for count in 0.02, 0.1, 1, 10:
        start_time = time.perf_counter()
        spicefast.train(replicate_cases(read_log("bpic2012"), count), threads=threads, device="cpu")
        seconds.append(time.perf_counter() - start_time)
    # The first run only loads PyTorch and the kernels.
    report("BPI 2012 x 0.1, 1 and 10: {1:.0f}, {2:.0f} and {3:.0f} s".format(*seconds))
    assert max(seconds[2] / seconds[1], seconds[3] / seconds[2]) <= 12


@pytest.fixture(scope="module")
def model_and_splits(read_log, threads):
    data = read_log("bpic2012")
    is_held_out = np.random.default_rng(0).permutation(len(data)) % 5 == 0
    return (
        spicefast.train(data.select(~is_held_out), threads=threads),
        data.select(~is_held_out),
        data.select(is_held_out),
    )


def test_ranking_against_lightgbm(model_and_splits, compare_speed, report, threads):
    """LightGBM gets the same inputs precomputed, and stops early on a tenth of the cases."""
    lightgbm = pytest.importorskip("lightgbm")
    model, train, held_out = model_and_splits
    encoder = model.predictor.history_encoder
    options = {"num_threads": threads}

    def build_examples(data):
        corpus = model.vocabulary.encode(data)
        inputs = history.compute_network_inputs(
            encoder.compute_histories(corpus, zero_prefix_lengths(corpus)),
            encoder.attribute_count,
            np.inf,
        )
        return inputs, build_targets(corpus, model.vocabulary.eos_id)

    is_valid = np.arange(len(train)) % 10 == 0
    table = lightgbm.Dataset(
        *build_examples(train.select(~is_valid)), categorical_feature=list(range(history.WINDOW))
    )
    settings = {"objective": "multiclass", "num_class": model.vocabulary.output_size, "learning_rate": 0.06}
    settings |= {"lambda_l2": 5, "feature_fraction": 0.6, "verbose": -1, **options}
    valid = table.create_valid(*build_examples(train.select(is_valid)))
    early_stopping = lightgbm.early_stopping(20, verbose=False)
    start_time = time.perf_counter()
    booster = lightgbm.train(settings, table, 500, [valid], callbacks=[early_stopping])
    seconds = time.perf_counter() - start_time
    inputs, targets = build_examples(held_out)
    peer_accuracy = np.mean(booster.predict(inputs, **options).argmax(axis=1) == targets)
    our_accuracy = model.evaluate(held_out)["accuracy"]
    report(
        f"accuracy {our_accuracy:.2%}; LightGBM {peer_accuracy:.2%}, "
        f"after {seconds:.0f} s for the next activity alone"
    )
    large_batch = replicate_cases(held_out, 20)
    final_inputs = inputs[targets == model.vocabulary.eos_id]
    compare_speed(
        lambda: model.rank(large_batch, threads=threads),
        lambda: booster.predict(final_inputs, **options),
        "LightGBM",
        2,
        len(large_batch),
        len(final_inputs),
    )


def test_call_throughput(model_and_splits, report, threads, tmp_path):
    """On BPI 2012's held-out cases, each truncated at a random event."""
    model, _, held_out = model_and_splits
    lengths = np.random.default_rng(0).integers(1, held_out.corpus.lengths + 1)
    open_cases = replace(
        held_out, corpus=held_out.corpus.gather_ranges(held_out.corpus.offsets[:-1], lengths)
    )
    large_batch = replicate_cases(open_cases, 40)
    small_batch = open_cases.slice(0, 500)
    for suffix in "csv", "parquet":
        spicefast.convert(large_batch, tmp_path / f"log.{suffix}")
    events = [x for case in large_batch for x in case]
    times = large_batch.corpus.columns[:, 0]
    case_ids = np.arange(len(large_batch)).repeat(large_batch.corpus.lengths)
    tracker = model.tracker()
    calls = {
        "rank": (lambda: model.rank(large_batch, threads=threads), len(large_batch)),
        "rank, ignoring silence": (
            lambda: model.rank(large_batch, as_of="last-event", threads=threads),
            len(large_batch),
        ),
        "infer from CSV": (
            lambda: model.infer(tmp_path / "log.csv", tmp_path / "out.csv", threads=threads),
            len(large_batch),
        ),
        "infer from Parquet": (
            lambda: model.infer(tmp_path / "log.parquet", tmp_path / "out.csv", threads=threads),
            len(large_batch),
        ),
        "complete": (lambda: model.complete(small_batch, threads=threads), len(small_batch)),
        "complete, one sample": (
            lambda: model.complete(open_cases, samples=1, threads=threads),
            len(open_cases),
        ),
        "add_many": (
            lambda: model.tracker().add_many(case_ids[:100_000], events[:100_000], times[:100_000]),
            100_000,
        ),
        "add": (lambda: list(map(tracker.add, case_ids[:2000], events, times)), 2000),
    }
    for name, (call, count) in calls.items():
        seconds = []
        for _ in range(4):
            start_time = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start_time)
            assert (result if isinstance(result, int) else len(result)) == count
        report(f"{name}: {count / np.median(seconds[1:]):,.0f} a second")
