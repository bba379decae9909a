import re
import signal

import numpy as np
import pytest

import spicefast
from spicefast.training import extra
from spicefast.training.hmm import em
from tests.samples import SMALL, get_ring_sequences, serialize_model


def get_candidate_families(model):
    return {re.split("[ ,]", row["name"])[0] for row in model.info()["candidates"]}


def test_auto_is_reproducible_and_no_worse_than_best_member(trained):
    model = trained("auto")
    assert get_candidate_families(model) == {"kn", "retrieval", "hmm", "automaton", "rnn"}
    candidates = model.info()["candidates"]
    assert model.info()["validation_ndcg5"] >= max(
        row["validation_ndcg5"] for row in candidates if row["weight"]
    )
    assert sum(row["weight"] for row in candidates) == pytest.approx(1, abs=1e-3)
    assert serialize_model(
        spicefast.train(get_ring_sequences(), device="cpu", threads=1, **SMALL["auto"])
    ) == serialize_model(model)


def test_auto_beats_kneser_ney_on_noisy_copies(tmp_path):
    rng = np.random.default_rng(0)
    originals = rng.integers(4, size=(60, 40))
    copies = originals[rng.integers(60, size=900)]
    copies = np.where(rng.random(copies.shape) < 0.06, rng.integers(4, size=copies.shape), copies).tolist()
    spicefast.train(copies[:600], epochs=1, threads=1, output=tmp_path / "model")
    scores = [
        model.evaluate(copies[600:])
        for model in (spicefast.load(tmp_path / "model"), spicefast.train(copies[:600], "kn"))
    ]
    assert scores[0]["accuracy"] > scores[1]["accuracy"] + 0.01


@pytest.mark.parametrize("options", [{"method": "compact"}, {"method": "hmm", "tied": True, "states": 40}])
def test_training_accepts_only_empty_sequences(options):
    assert spicefast.train([[]] * 200, epochs=1, **options).rank([[], [3]]) == [[None]] * 2


def test_auto_warns_without_train_extra_and_prints_candidates(run, files, monkeypatch):
    monkeypatch.setattr(extra, "find_spec", lambda name: None)
    result = run("train", files.train, "-o", files.out, "--epochs", 2)
    assert "Without the `train` extra" in result.err
    assert get_candidate_families(spicefast.load(files.out)) == {"kn", "retrieval", "hmm", "automaton"}
    assert "weight" in result.out
    assert result.out in run("info", files.out).out


def test_auto_keeps_best_model_when_budget_expires(caplog):
    model = spicefast.train(get_ring_sequences(), budget=0.001)
    assert "The budget cut training short" in caplog.text
    assert (get_candidate_families(model), model.info()["cut_short_by"]) == ({"kn"}, "budget")
    assert "cut_short_by" not in spicefast.train(get_ring_sequences(), "kn", budget=1e6).info()
    assert model.rank([[0, 1]], 1) == [[2]]


def test_auto_keeps_best_model_on_ctrl_c(ctrl_c):
    original_handler = signal.getsignal(signal.SIGINT)
    e_step_calls = ctrl_c(em, "run_e_step", 3)
    model = spicefast.train(get_ring_sequences())
    assert (get_candidate_families(model), model.info()["cut_short_by"]) == (
        {"kn", "retrieval", "hmm"},
        "Ctrl-C",
    )
    assert len(e_step_calls) <= 4 + em._LAST_PASSES
    assert model.rank([[0, 1]], 1) == [[2]]
    assert signal.getsignal(signal.SIGINT) is original_handler


def test_compact_selects_ngram_model_when_sufficient(run, files):
    result = run("train", files.train, "--method", "compact", "--epochs", 3, "-o", files.out, "--threads", 1)
    metadata = spicefast.info(files.out)
    assert (metadata["method"], metadata["chosen"][:2]) == ("compact", "kn")
    assert (
        f"gives up {max(metadata['auto_validation_ndcg5'] - metadata['validation_ndcg5'], 0):.4f}"
        in result.out
    )


def test_compact_distils_network_when_ngrams_are_insufficient():
    # Every fourth symbol repeats the first, and the noise between them defeats every n-gram.
    rng = np.random.default_rng(0)
    rows = rng.integers(30, size=(2500, 13))
    rows[:, 4::4] = rows[:, :1]
    model = spicefast.train(rows, "compact", epochs=4, threads=1)
    assert model.info()["chosen"].startswith("mlp")
    assert model.rank([[7, 1, 2, 3, 7, 9, 8, 5]], 1) == [[7]]
