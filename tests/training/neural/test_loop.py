import contextlib

import numpy as np
import pytest
import torch

import spicefast
from spicefast import Corpus, UsageError, Vocabulary
from spicefast.training.budget import Budget
from spicefast.training.context import TrainingContext
from spicefast.training.neural import loop
from spicefast.training.neural.examples import WindowExamples
from spicefast.training.splitting.holdout import HoldoutSplit
from tests.samples import SMALL, build_small_time_predictor, get_ring_sequences, serialize_model
from tests.training.neural.helpers import build_untrained_network, train_mlp


def create_context(seconds=float("inf")):
    return TrainingContext(HoldoutSplit(Corpus.from_sequences([]), 0), Vocabulary([]), budget=Budget(seconds))


@contextlib.contextmanager
def change_torch_settings():
    torch.set_default_dtype(torch.float64)
    torch.backends.fp32_precision = "tf32"
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.backends.fp32_precision = "none"


def test_seed_reproduces_model_and_preserves_torch_rng_state(trained):
    rng_state = torch.get_rng_state()
    assert serialize_model(train_mlp()) == serialize_model(trained("mlp"))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert not np.array_equal(
        train_mlp(seed=1).predictor.network.embedding, trained("mlp").predictor.network.embedding
    )


@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop", "muon"])
def test_alternative_optimizer_approaches_default_score(trained, optimizer):
    default_score = trained("mlp").info()["validation_ndcg5"]
    assert train_mlp(optimizer=optimizer).info()["validation_ndcg5"] > default_score - 0.02


def test_early_stopping_restores_best_weights():
    torch.manual_seed(0)
    model = build_untrained_network("mlp", 5, {"hidden": [64]})
    noise = [WindowExamples(torch.randint(12, (640, 5)), torch.randint(11, (640,))) for _ in range(2)]
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    outcome, _ = loop.fit_module(model, *noise, loop.Schedule("adamw", 0.1, 32, 200), create_context())
    assert len(calls) < 20 * 20
    assert loop.compute_mean_loss(model, noise[1]) == pytest.approx(outcome.loss)


def test_fit_module_stops_when_budget_expires():
    model = build_untrained_network("mlp", 5, {"hidden": [8]})
    noise = WindowExamples(torch.randint(12, (640, 5)), torch.randint(11, (640,)))
    assert (
        loop.fit_module(model, noise, noise, loop.Schedule("adamw", 0.1, 32, 200), create_context(0))[
            0
        ].epochs
        < 1
    )


def test_divergence_raises_usage_error():
    with pytest.raises(UsageError, match="diverged"):
        train_mlp(optimizer="rmsprop", learning_rate=100, epochs=1, batch_size=4000)


@pytest.mark.parametrize("name", ["mlp", "rnn", "events"])
def test_training_ignores_and_restores_callers_torch_settings(trained, name):
    def train_model():
        if name == "events":
            return spicefast.Model(build_small_time_predictor.__wrapped__())
        return spicefast.train(get_ring_sequences(), device="cpu", threads=1, **SMALL[name])

    expected = spicefast.Model(build_small_time_predictor()) if name == "events" else trained(name)
    with change_torch_settings():
        model = train_model()
        assert (torch.get_default_dtype(), torch.backends.fp32_precision) == (torch.float64, "tf32")
        assert torch.is_inference_mode_enabled()
    assert serialize_model(model) == serialize_model(expected)
