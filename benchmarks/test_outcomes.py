"""Targets, outcomes and deadlines: the published protocol, and back-tests."""

import itertools
import statistics

import numpy as np
import polars as pl
import pytest

import spicefast
from benchmarks.test_event_logs import READ_OPTIONS
from spicefast.data import cases
from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.data.sessions import parse_duration
from spicefast.data.targets import split_target
from spicefast.tasks.evaluate.metrics import compute_auc
from spicefast.tasks.evaluate.outcomes import select_decided_cases
from spicefast.training.splitting.folds import TimeSplitter

# The longest prefix that is scored, and the best published AUC.
LABELLED_LOGS = {"production": (23, 0.759), "bpic15": (40, 0.948)}
BACK_TESTS = {
    "bpic2012.xes.gz": {"outcome": ["A_ACTIVATED+COMPLETE", "A_CANCELLED+COMPLETE", "A_DECLINED+COMPLETE"]},
    "helpdesk.csv": {"deadline": "30d"},
    # Every ticket of this version lasts over 30 days, and half of them over 40.
    "Helpdesk.xes.gz": {"deadline": "40d"},
}


def split_by_start(log):
    """Return the first 80% of the cases, cut off where the others begin, and the others."""
    starts = log.group_by("case", maintain_order=True).agg(pl.min("time")).sort("time", maintain_order=True)
    train_count = int(0.8 * len(starts))
    is_train = pl.col("case").is_in(starts["case"][:train_count].implode())
    return log.filter(is_train, pl.col("time") < starts["time"][train_count]), log.filter(~is_train)


@pytest.mark.untimed
@pytest.mark.parametrize("name", LABELLED_LOGS)
def test_target_auc(data_directory, threads, report, name):
    max_length, published_auc = LABELLED_LOGS[name]
    log = pl.read_csv(data_directory / f"outcomes/{name}.csv.gz", infer_schema=False)
    train_events, test_events = split_by_start(log)
    prefixes = test_events.filter(pl.int_range(pl.len()).over("case") < max_length)
    options = {"target": "label", "use": log.columns[3:-1], "time": "time", "threshold": False}
    aucs = []
    for seed in range(5):
        model = spicefast.train(train_events, seed=seed, threads=threads, **options)
        # The protocol scores every prefix, whereas `evaluate` omits those that end with a final activity.
        data, target = split_target(spicefast.read(prefixes, use=log.columns[3:], time="time"), "label")
        corpus = model.vocabulary.encode(data)
        probs = model.predictor.outcome_model.predict_outcomes(corpus, np.ones(len(corpus), np.int64)).target
        classes = target.classes.repeat(corpus.lengths)
        aucs.append(compute_auc(probs[classes == 0, 1], probs[classes == 1, 1]))
    report(f"AUC {statistics.mean(aucs):.3f} ({published_auc}), from {min(aucs):.3f} to {max(aucs):.3f}")
    assert min(aucs) > 0.5


def build_examples(log, is_open, labels, options):
    """Return hand-built features of each prefix, and each question's scored prefixes and their answers."""
    events = pl.DataFrame(log.columns, orient="row").rename({"column_0": "time"})
    events = events.with_columns(case=np.arange(len(log)).repeat(log.lengths), symbol=log.symbols)
    events = events.with_columns(
        is_unfinished=~cases.find_final_symbols(log)[log.symbols],
        is_open=is_open.repeat(log.lengths),
        is_closed=cases.select_unbiased_cases(log, ~is_open).repeat(log.lengths),
    )
    time = pl.col("time")
    symbol = pl.col("symbol")
    features = {
        "length": pl.int_range(pl.len()),
        "elapsed": time - time.first(),
        "gap": time.diff(),
        "hour": time % SECONDS_PER_DAY,
        "weekday": time // SECONDS_PER_DAY % 7,
        **{f"symbol {n}": symbol.shift(n) for n in range(3)},
        **{f"count {x}": (symbol == x).cum_sum() for x in range(len(labels))},
        **{f"attribute {n}": pl.nth(n) for n in range(1, log.columns.shape[1])},
    }
    is_unfinished = pl.col("is_unfinished")
    questions = {}
    for label in options.get("outcome", ()):
        is_outcome = symbol == labels.index(label)
        questions[label] = is_unfinished & pl.col("is_closed") & (is_outcome.cum_sum() == 0), is_outcome.any()
    if "deadline" in options:
        deadline = parse_duration(options["deadline"], "deadline")
        due_time = time.first() + deadline
        is_decided = select_decided_cases(log, cases.get_start_times(log) + deadline, is_open)
        events = events.with_columns(is_decided=is_decided.repeat(log.lengths))
        is_late = pl.col("is_open") | (time.last() > due_time)
        questions["late"] = is_unfinished & pl.col("is_decided") & (time <= due_time), is_late
    table = events.select(**{name: x.over("case") for name, x in features.items()}).to_numpy()
    answers = {
        name: events.select(is_scored=is_scored.over("case"), happened=happened.over("case")).to_numpy().T
        for name, (is_scored, happened) in questions.items()
    }
    return table, answers


def fit_tuned_trees(lightgbm, features, happened, threads):
    """Choose the size and the number of trees on the latest fifth of the rows, and then fit on all."""
    split = int(0.8 * len(features))
    train_set = lightgbm.Dataset(features[:split], happened[:split], params={"feature_pre_filter": False})
    valid_set = train_set.create_valid(features[split:], happened[split:])
    trials = []
    for leaf_count, leaf_size in itertools.product((4, 16, 64), (50, 500)):
        settings = {"objective": "binary", "learning_rate": 0.05, "num_threads": threads, "verbose": -1}
        settings |= {"num_leaves": leaf_count, "min_data_in_leaf": leaf_size, "feature_fraction": 0.7}
        stop_early = lightgbm.early_stopping(30, verbose=False)
        trees = lightgbm.train(settings, train_set, 1000, [valid_set], callbacks=[stop_early])
        trials.append((trees.best_score["valid_0"]["binary_logloss"], trees.best_iteration, settings))
    _, tree_count, settings = min(trials, key=lambda trial: trial[0])
    return lightgbm.train(settings, lightgbm.Dataset(features, happened), tree_count)


@pytest.mark.untimed
@pytest.mark.parametrize("name", BACK_TESTS)
def test_back_test_beside_lightgbm(data_directory, threads, report, name):
    lightgbm = pytest.importorskip("lightgbm")
    data = spicefast.read(
        data_directory / "logs" / name, **READ_OPTIONS.get(name.removesuffix(".xes.gz"), {})
    )
    options = BACK_TESTS[name]
    all_scores = spicefast.back_test(data, threads=threads, **options)["outcomes"]

    log = data.corpus.take(np.argsort(cases.get_start_times(data.corpus), kind="stable"))
    splitter = TimeSplitter.from_fraction(log, 0.8)
    past, is_test = next(splitter.split(log))
    labels = list(data.labels)
    was_open = cases.detect_open_cases(past, (), splitter.start_time)
    train_features, train_answers = build_examples(past, was_open, labels, options)
    is_open = cases.detect_open_cases(log)[is_test]
    test_features, test_answers = build_examples(log.select(is_test), is_open, labels, options)
    for scores in all_scores:
        is_scored, happened = train_answers[scores["name"]]
        trees = fit_tuned_trees(lightgbm, train_features[is_scored], happened[is_scored], threads)
        is_scored, happened = test_answers[scores["name"]]
        probs = trees.predict(test_features[is_scored])
        happened = happened[is_scored]
        assert len(probs) == scores["prefixes"]
        peer_auc = compute_auc(probs[~happened], probs[happened])
        report(
            f"{scores['name']}: AUC {scores['auc']:.3f} ({peer_auc:.3f}), "
            f"Brier {scores['brier']:.4f} ({np.mean((probs - happened) ** 2):.4f}), "
            f"baseline {scores['baseline_brier']:.4f}"
        )
