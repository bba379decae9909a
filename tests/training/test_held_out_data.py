"""The validation split must not degrade the final model, for any data shape or time budget."""

import numpy as np
import pytest

import spicefast
from spicefast import Corpus
from spicefast.predictors.ngram import NGramModel
from spicefast.training.hmm import em
from spicefast.training.neural import loop
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import SMALL


def generate_rows_with_late_drift():
    rng = np.random.default_rng(0)
    rows = [["start", *map(str, rng.integers(20, size=8)), "end"] for _ in range(5000)]
    return rows + [["start", "new1", "new2", "new3", "end"]] * 300


@pytest.mark.parametrize("options", [{"method": "rnn"}, {"method": "compact", "epochs": 2}, {"budget": 0.01}])
def test_training_learns_late_drift_in_one_long_sequence(options):
    model = spicefast.train([[x for row in generate_rows_with_late_drift()[3000:] for x in row]], **options)
    history = [x for row in generate_rows_with_late_drift()[-6:] for x in row]
    assert model.rank([[*history, "start", "new1"]], 1) == [["new2"]]


@pytest.mark.parametrize("common", [[["ping"] * 30] * 100, [[]] * 500])
def test_uninformative_validation_data_does_not_lower_ngram_order(common):
    for seed in range(6):
        assert spicefast.train([*common, *[list("xyz")] * 5], "kn", seed=seed).rank([list("xy")], 1) == [
            ["z"]
        ]


# dan ignores symbol order, so it would pass only by chance.
@pytest.mark.parametrize("name", [x for x in SMALL if x != "dan"])
def test_training_learns_short_sequences_beside_one_long_sequence(name):
    rows = [*[list("xyz")] * 15, list("abcde") * 2000, *[list("xyz")] * 15]
    options = {key: value for key, value in SMALL[name].items() if key not in ("epochs", "states")}
    for seed in range(3 if name in ("kn", "hmm") else 1):
        model = spicefast.train(rows, seed=seed, threads=1, **options)
        assert model.rank([list("xy")], 1) == [["z"]]


@pytest.mark.parametrize("method", ["auto", "compact"])
@pytest.mark.parametrize("stop_reason", ["budget", "Ctrl-C in the hmm", "Ctrl-C in the rnn"])
def test_interrupted_training_includes_newest_data(ctrl_c, method, stop_reason):
    if stop_reason != "budget":
        ctrl_c(*((em, "run_e_step") if stop_reason.endswith("hmm") else (loop._Run, "run_step")), 10)
    model = spicefast.train(
        generate_rows_with_late_drift(), method, epochs=3, budget=0.01 if stop_reason == "budget" else None
    )
    assert model.info()["cut_short_by"] == stop_reason.split()[0]
    assert model.rank([["start", "new1"]], 1) == [["new2"]]


@pytest.mark.parametrize("name", ["hmm-tied", "mlp", "rnn"])
def test_final_model_is_refit_on_held_out_sequences(name):
    rows = [[0, 1, 2] for _ in range(3000)]
    for index in HoldoutSplit(Corpus.from_sequences([[n] * 3 for n in range(3000)]), 0).valid.symbols:
        rows[index] = [3, 4, 5]
    model = spicefast.train(rows, threads=1, **SMALL[name])
    assert model.evaluate([[3, 4, 5]])["perplexity"] < model.info().get("validation_perplexity", 2) * 0.9
    assert model.rank([[0, 1]], 1) == [[2]]


def test_budget_skips_candidates_too_slow_to_validate(monkeypatch):
    rows = np.random.default_rng(0).integers(60_000, size=(20_000, 1)) + np.arange(10)
    monkeypatch.setattr(NGramModel, "predict_proba", lambda *_: pytest.fail("The whole alphabet was scored."))
    model = spicefast.train(rows, budget=10)
    assert {row["name"].partition(",")[0] for row in model.info()["candidates"]} <= {"kn", "neighbours"}
    assert model.rank(rows[:1, :3], 1) == [[rows[0, 3]]]
