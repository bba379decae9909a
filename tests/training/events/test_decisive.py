"""An attribute in `use` that determines one rare step must affect the output of `complete`."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import spicefast
from spicefast import Corpus
from spicefast.training.events.decisive import DecisiveSteps

STEP_COUNT = 12


def build_log(risks, seed=0):
    """A case is rejected at its last step if its risk is "high", or a number above 9,000."""
    rng = np.random.default_rng(seed)
    rows = []
    for case, risk in enumerate(risks):
        is_high = risk == "high" if isinstance(risk, str) else risk > 9000
        work = [f"w{n}" for n in rng.integers(5, size=STEP_COUNT)]
        time = datetime(2024, 1, 1) + timedelta(hours=10 * case)
        for step, activity in enumerate(["open", *work, "review", "reject" if is_high else "accept"]):
            time += timedelta(minutes=int(rng.integers(1, 30)))
            rows.append((case, step, activity, time, risk))
    return pl.DataFrame(rows, ["case", "step", "activity", "time", "risk"], orient="row")


def find_steps(values, outcomes):
    corpus = Corpus.from_sequences([[0, outcome] for outcome in outcomes])
    columns = np.column_stack([np.zeros(len(values)), values, np.zeros(len(values))]).repeat(2, axis=0)
    return DecisiveSteps.from_corpus(corpus.with_columns(columns), 1, end_id=3)


@pytest.mark.parametrize(
    ("risks", "high_risk", "low_risk"),
    [
        (["high" if case % 40 == 7 else "low" for case in range(300)], "high", "low"),
        (
            [9500 + 30 * case if case % 20 == 7 else 100 + case * 7919 % 8000 for case in range(300)],
            15_000,
            4000,
        ),
    ],
    ids=["text", "number"],
)
def test_rare_outcome_follows_its_attribute(risks, high_risk, low_risk):
    model = spicefast.train(build_log(risks).drop("step"), "compact", use="risk", device="cpu", threads=2)
    assert model.info()["reading"]["use"] == ["risk"]
    for length in 1, STEP_COUNT + 2:
        open_cases = build_log([high_risk, low_risk], seed=1).filter(pl.col("step") < length).drop("step")
        high_risk_prob, low_risk_prob = model.complete(open_cases, outcome="reject").chance
        assert high_risk_prob > 0.9
        assert low_risk_prob < 0.05


def test_info_omits_unused_attribute():
    log = build_log(["high", "low"] * 20).drop("step")
    assert "use" not in spicefast.train(log, use="risk", budget=0.001).info()["reading"]


def test_noise_and_single_cases_are_not_decisive():
    rng = np.random.default_rng(0)
    assert not len(find_steps(rng.integers(50, size=500), rng.integers(1, 3, 500)).last_symbols)
    assert not len(find_steps([1] + [0] * 499, [2] + [1] * 499).last_symbols)
    assert 2 in find_steps([1] * 20 + [0] * 480, [2] * 20 + [1] * 480).next_symbols


@pytest.mark.parametrize(("other_rejection_count", "is_decisive"), [(0, True), (60, False)])
def test_changing_attribute_must_explain_most_of_a_step(other_rejection_count, is_decisive):
    values = np.repeat([1, 0], [20, 980])
    corpus = Corpus.from_sequences(
        [[0, 2 if case < 20 + other_rejection_count else 1] for case in range(1000)]
    )
    columns = np.zeros((2000, 3))
    columns[::2, 1] = values
    columns[1::2, 1] = 5
    steps = DecisiveSteps.from_corpus(corpus.with_columns(columns), 1, end_id=3)
    assert (2 in steps.next_symbols, steps.is_stable.any()) == (is_decisive, False)


def test_attribute_is_rejected_when_alphabet_is_too_large():
    log = pl.DataFrame({"case": np.arange(3000) // 3, "activity": np.arange(3000), "risk": "low"})
    with pytest.raises(spicefast.UsageError, match="fewer than 2,048 symbols"):
        spicefast.train(log, use="risk")
