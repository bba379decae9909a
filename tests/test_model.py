"""`Model` with user-defined predictors, in threads and processes, and its stored training curve."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import spicefast
from spicefast import DataError, UsageError
from tests.samples import CountingPredictor, get_ring_sequences


def test_model_runs_user_defined_predictor(tmp_path):
    model = pickle.loads(pickle.dumps(spicefast.Model(CountingPredictor())))
    assert model.rank([[4, 4, 2]], 2) == [[4, 2]]
    assert model.infer([[4]] * 100, tmp_path / "out.csv") == 100
    assert model.evaluate([[3, 3, 3]])["accuracy"] == 0.5
    assert (model.info()["method"], len(model.complete([[1]], samples=3))) == ("CountingPredictor", 3)
    with pytest.raises(UsageError, match="can be saved"):
        model.save(tmp_path / "model")


def test_model_validates_user_probabilities_without_modifying_them():
    predictor = CountingPredictor()
    table = np.full((64, 8), 1 / 8, np.float32)
    predictor.probabilities = lambda batch, first: table[: len(batch)]
    spicefast.Model(predictor).rank([[0]], horizon=2)
    assert (table == 1 / 8).all()
    table[1] = np.nan
    with pytest.raises(DataError, match="not a distribution"):
        spicefast.Model(predictor).rank([[0], [1]])


@pytest.mark.parametrize("name", ["mlp", "rnn", "hmm", "auto"])
def test_saved_model_keeps_training_curve(run, trained, name, tmp_path):
    trained(name).save(tmp_path / "model")
    curve = json.loads(run("info", tmp_path / "model", "--json").out)["curve"]
    losses = [point["validation_loss"] for point in curve if "epoch" in point]
    assert 0.5 < min(losses) < losses[0]
    assert "curve" not in run("info", tmp_path / "model").out


@pytest.mark.parametrize("name", ["auto", "mlp", "kn"])
def test_rank_gives_same_results_in_threads_and_spawned_processes(trained, name):
    model = trained(name)
    batches = [get_ring_sequences()[offset::4] for offset in range(4)]
    expected = list(map(model.rank, batches))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.rank, batches * 5)) == expected * 5
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(model.rank, batches)) == expected
