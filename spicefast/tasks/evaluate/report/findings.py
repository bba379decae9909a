"""An evaluation's main results as plain sentences."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from spicefast.tasks.evaluate import wording

_MAX_ATTRIBUTES = 5
_QUESTION_TEMPLATES = {
    "target": "whether a case gets the label {}",
    "outcome": "whether {} is still to come",
    "deadline": "whether a case will be late",
}


class Finding(NamedTuple):
    text: str
    loses_to_baseline: bool = False


def list_findings(result: Mapping[str, Any]) -> list[Finding]:
    """Return the findings, with those that lose to their baseline first."""
    findings = [
        *map(_describe_outcome, result.get("outcomes", ())),
        _describe_accuracy(result),
        *_describe_times(result),
    ]
    if effects := result.get("attribute_effects"):
        texts = [f"{name} ({effect:.3f})" for name, effect in list(effects.items())[:_MAX_ATTRIBUTES]]
        findings.append(Finding(f"The attributes that move the probabilities most: {', '.join(texts)}."))
    return sorted(findings, key=lambda finding: not finding.loses_to_baseline)


def describe_question(scores: Mapping[str, Any]) -> str:
    return _QUESTION_TEMPLATES[scores["kind"]].format(scores["name"])


def _compare_errors(error: float, baseline_error: float) -> str:
    if error == baseline_error:
        return "the same as"
    return "better than" if error < baseline_error else "worse than"


def _describe_outcome(scores: Mapping[str, Any]) -> Finding:
    question = describe_question(scores)
    if scores["auc"] is None:
        return Finding(f"The answer to {question} was the same for all scored cases, so it is untested.")
    errors = scores["brier"], scores["baseline_brier"]
    return Finding(
        f"On {question}, the model ranks {scores['auc']:.0%} of pairs correctly, where guessing gets 50%. "
        f"Its probabilities are {_compare_errors(*errors)} always answering {scores['rate']:.0%}.",
        errors[0] > errors[1] or scores["auc"] < 0.5,
    )


def _describe_accuracy(result: Mapping[str, Any]) -> Finding:
    accuracy = result["accuracy"]
    baseline = result["successor_baseline"]["accuracy"]
    return Finding(
        f"The next activity is right {accuracy:.1%} of the time, {_compare_errors(-accuracy, -baseline)} "
        f"the last activity's commonest successor ({baseline:.1%}).",
        accuracy < baseline,
    )


def _describe_times(result: Mapping[str, Any]) -> Iterator[Finding]:
    for key, name in ("wait_error", "wait for the next event"), ("remaining_error", "remaining time"):
        error = result.get(key)
        baseline = result["successor_baseline"].get(key)
        if error is not None and baseline is not None:
            yield Finding(
                f"The {name} is off by {wording.format_duration(error, result)} on average, "
                f"{_compare_errors(error, baseline)} the last activity's median "
                f"({wording.format_duration(baseline, result)}).",
                error > baseline,
            )
