"""Text and table rows that an evaluation's terminal output and its HTML report share."""

from collections.abc import Mapping
from typing import Any

from spicefast.formatting import format_count

TIME_COLUMNS = ["mean error", "within the bounds", "error of the last activity's median"]
TRAINING_DATA_WARNING = (
    "The model was trained on these sequences, so its scores are too high. "
    "Evaluate on other data, or leave out --model for a back-test."
)
AFTER_FIRST_LABEL = "prefixes of length 1 and up"
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "min": 60, "s": 1}


def format_duration(seconds: float, result: Mapping[str, Any]) -> str:
    """If the log's times are plain numbers, their unit is unknown and none is shown."""
    if result.get("clock") == "numbers":
        return f"{seconds:,.4g}"
    unit, unit_seconds = next(
        ((unit, unit_seconds) for unit, unit_seconds in _SECONDS_PER_UNIT.items() if seconds >= unit_seconds),
        ("s", 1),
    )
    value = seconds / unit_seconds
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def get_top_k_metric_names(result: Mapping[str, Any]) -> dict[str, str]:
    top = result.get("top")
    return {"recall": f"Recall@{top}", "mrr": f"MRR@{top}", "ndcg": f"NDCG@{top}"} if top else {}


def describe_back_test(result: Mapping[str, Any]) -> str:
    start = result["back_test"]["from"]
    training_count = result["back_test"]["trained_on"]
    if start is None:
        return f"Trained on the first {training_count:,} of the sequences, and scored on the others."
    return (
        f"Trained on {format_count(training_count, 'case')} as known at {start}, "
        "and scored on the later ones."
    )


def build_time_rows(result: Mapping[str, Any]) -> list[list[str]]:
    rows = []
    baseline = result.get("successor_baseline")
    for key, name in ("wait", "Wait for the next event"), ("remaining", "Remaining time"):
        if (error := result.get(f"{key}_error")) is not None:
            rows.append([name, format_duration(error, result), f"{result[f'{key}_coverage']:.1%}"])
            if baseline:
                rows[-1].append(
                    format_duration(baseline[f"{key}_error"], result) if f"{key}_error" in baseline else ""
                )
    return rows


def describe_open_cases(result: Mapping[str, Any]) -> tuple[str, list[list[str]]]:
    """Return a sentence and rows of times for the cases that were running at a back-test's date."""
    scores = result["open_cases"]
    sentence = (
        f"For the {format_count(scores['cases'], 'case')} running at that moment, "
        f"the next activity's accuracy is {scores['accuracy']:.4f}."
    )
    return sentence, build_time_rows({**scores, "clock": result["clock"]})


def describe_suffix_similarity(result: Mapping[str, Any]) -> str:
    return (
        f"The typical rest has a similarity of {result['rest_similarity']:.3f} to the true one, "
        f"where 1 is equal. Prefixes sampled: {result['rests_scored']:,}."
    )


def describe_anomaly_metrics(result: dict[str, Any]) -> tuple[str, list[list[str]]]:
    """Return a title and table rows for the anomaly detection metrics."""
    rates = [["Recall", f"{result['recall']:.2%}"], ["False alarms", f"{result['false_alarms']:.2%}"]]
    title = f"Against {format_count(result['anomalous_sequences'], 'anomalous sequence')}"
    return title, [["AUC", f"{result['auc']:.4f}"], *rates]


OUTCOME_COLUMNS = ["prefixes", "rate", "AUC", "Brier", "baseline Brier", "calibration error"]
OUTCOME_NOTE = (
    "The baseline always answers with the rate, and has an AUC of 0.5. A lower Brier score is better."
)


def describe_outcome(scores: Mapping[str, Any]) -> str:
    templates = {"target": "Label {}", "outcome": "{} is still to come", "deadline": "Late"}
    return templates[scores["kind"]].format(scores["name"])


def format_outcome_scores(scores: Mapping[str, Any]) -> list[str]:
    """Return the cells of `OUTCOME_COLUMNS`. The scores for one range of lengths lack the last."""
    numbers = [scores[x] for x in ("auc", "brier", "baseline_brier", "calibration_error") if x in scores]
    return [
        f"{scores['prefixes']:,}",
        f"{scores['rate']:.1%}",
        *("" if x is None else f"{x:.4f}" for x in numbers),
    ]
