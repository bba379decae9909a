"""Anomaly detection on full test sets, at the default threshold and at a 1% false positive rate."""

import numpy as np
import pytest

import spicefast
from spicefast.tasks.anomaly.scores import compute_detection_metrics
from tests import naive

PATHS = {
    "bgl": [f"anomalies/bgl.{x}.txt.gz" for x in ("train", "normal", "abnormal")],
    "hdfs": ["logs/hdfs_train", "anomalies/hdfs.normal.txt.gz", "logs/hdfs_test_abnormal"],
    "adfa": [f"anomalies/adfa.{x}.txt.gz" for x in ("train", "normal", "attacks")],
}
MIN_F1_SCORES = {"bgl": (0.98, 0.99), "hdfs": (0.94, 0.988)}


@pytest.mark.untimed
@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize(("method", "seed_count"), [("kn", 4), ("auto", 1)])
def test_detection(data_directory, threads, report, name, method, seed_count):
    train, normal, anomalous = (spicefast.read(data_directory / path) for path in PATHS[name])
    rows = []
    for seed in range(seed_count):
        model = spicefast.train(train, method, seed=seed, threads=threads)
        default, strict = (
            [model.surprise(data, rate, threads=threads) for data in (normal, anomalous)]
            for rate in (None, 0.01)
        )
        flagged_fractions = [results.anomalous.mean() for results in (*default, *strict)]
        auc = compute_detection_metrics([default[0]], [default[1]])["auc"]
        rows.append(
            [
                *naive.compute_f1_scores(*default),
                auc,
                model.info()["expected_false_alarms"],
                *flagged_fractions,
            ]
        )
    (
        f1,
        best_f1,
        auc,
        expected_rate,
        false_positive_rate,
        recall,
        strict_false_positive_rate,
        strict_recall,
    ) = np.mean(rows, axis=0)
    report(
        f"F1 {f1:.4f} (least {np.min(rows, axis=0)[0]:.4f}), best {best_f1:.4f}, "
        f"AUC {auc:.4f}, recall {recall:.1%}, "
        f"false alarms {false_positive_rate:.2%} ({expected_rate:.2%} expected); "
        f"within 1%: recall {strict_recall:.1%}, "
        f"false alarms {strict_false_positive_rate:.2%}"
    )
    assert strict_false_positive_rate <= 0.01
    if name == "adfa":
        assert auc >= 0.87
        assert recall >= 0.1
        assert false_positive_rate <= 0.01
    else:
        assert f1 >= MIN_F1_SCORES[name][0]
        assert best_f1 >= MIN_F1_SCORES[name][1]
