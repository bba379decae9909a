"""Anomaly detection metrics: AUC, recall and false positive rate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from spicefast.errors import DataError, UsageError
from spicefast.tasks.evaluate.metrics import compute_auc
from spicefast.tasks.results import Results


def check_recall_options(top: int | None, anomalous: object) -> None:
    if top is not None and anomalous is not None:
        raise UsageError("--top and --anomalous each give a recall of their own. Use one at a time.")


def compute_detection_metrics(normal: Sequence[Results], anomalous: Sequence[Results]) -> dict[str, Any]:
    """Each argument has one `Results` per model or fold. Every model scored the same anomalous sequences."""
    (normal_scores, normal_flags), (anomalous_scores, anomalous_flags) = (
        (np.concatenate([x.score for x in side]), np.concatenate([x.anomalous for x in side]))
        for side in (normal, anomalous)
    )
    if not (len(normal_scores) and len(anomalous_scores)):
        raise DataError("There are no sequences to tell apart. Give normal and anomalous ones.")
    return {
        "anomalous_sequences": len(anomalous[0]),
        "auc": compute_auc(normal_scores, anomalous_scores),
        "recall": float(anomalous_flags.mean()),
        "false_alarms": float(normal_flags.mean()),
    }
