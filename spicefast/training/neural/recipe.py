"""Train a network on the training split, then fine-tune it with the held-out data."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets
from spicefast.engine.cpu import open_engine
from spicefast.engine.network import Network
from spicefast.errors import UsageError
from spicefast.formatting import format_count
from spicefast.predictors.base import Predictor
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.training.budget import Budget
from spicefast.training.context import HoldoutFit, TrainingContext
from spicefast.training.neural import loop, networks
from spicefast.training.neural.devices import resolve_training_device, run_on_training_device
from spicefast.training.neural.examples import Examples
from spicefast.training.neural.export import export_network
from spicefast.training.neural.quantisation import calibrate_int8
from spicefast.training.overhead import limit_validation_data, reserve_overhead

_log = logging.getLogger(__name__)
# The fine-tuning learning rate as a fraction of the peak rate, low enough to preserve the main run's result.
_FINE_TUNE_RATE_FACTOR = 0.03


@dataclass(frozen=True)
class NetworkTrainingConfig:
    method: str
    window: int
    build: Callable[[], networks.Module]
    examples: Callable[[Corpus, torch.device], Examples]
    schedule: loop.Schedule
    weight_count: int
    soft_targets: Callable[[torch.device], Examples] | None = None
    """If set, returns the examples to train on instead of those of the training data."""


def prepare_torch_context(context: TrainingContext) -> TrainingContext:
    """Resolve the device, and extend a short budget that importing PyTorch has used up."""
    return replace(
        context, device=resolve_training_device(context.device), budget=context.budget.extend_to_fraction(0.5)
    )


def train_network(context: TrainingContext, config: NetworkTrainingConfig) -> HoldoutFit:
    """`context.device` must be the result of `resolve_training_device`."""
    context = limit_validation_data(context, config.weight_count)

    def export_model(model: networks.Module, metadata: dict[str, Any]) -> Network:
        return export_network(model, config.method, context.vocabulary, config.window, metadata)

    def fit_on_split(device: torch.device) -> tuple[networks.Module, Network]:
        size = format_count(context.train.positions, "position")
        _log.info("Training %s on %s: %s.", config.method, device.type.upper(), size)
        model = config.build()
        _initialize_output_bias(model, context)
        examples = (
            config.soft_targets(device) if config.soft_targets else config.examples(context.train, device)
        )
        data = examples, config.examples(context.valid, device)
        outcome, curve = loop.fit_module(
            model.to(device), *data, config.schedule, reserve_overhead(context, config.weight_count)
        )
        return model, export_model(
            model,
            {**_build_metadata(context, config.schedule, outcome), "curve": _serialize_curve(curve, context)},
        )

    model, network = run_on_training_device(context, fit_on_split)
    holdout_model = open_engine(network)
    if context.has_holdout:
        network.training["validation_ndcg5"] = round(
            compute_validation_ndcg(holdout_model, context.valid, context.threads), 6
        )

    def fine_tune(device: torch.device) -> Network:
        rate = config.schedule.learning_rate * _FINE_TUNE_RATE_FACTOR
        final = copy.deepcopy(model).to(device).train()
        schedule = replace(config.schedule, learning_rate=rate, epochs=1, averaged_share=0.25, warm_up=0.2)
        unbudgeted_context = replace(context, budget=Budget(), checkpoints=None)
        # An equal amount of training data is mixed in to prevent catastrophic forgetting.
        held_out = context.split.refit_data
        data = Corpus.concatenate([held_out, context.split.sample_train(held_out.positions)])
        loop.fit_module(final, config.examples(data, device), None, schedule, unbudgeted_context)
        return export_model(final, network.training)

    def refit() -> Predictor:
        final = run_on_training_device(context, fine_tune) if context.has_holdout else network
        return open_engine(calibrate_int8(final, context))

    return HoldoutFit(holdout_model, refit, context)


def _build_metadata(
    context: TrainingContext, schedule: loop.Schedule, outcome: loop.LossRecord
) -> dict[str, Any]:
    metadata = {"seed": context.seed, "optimizer": schedule.optimizer, "epochs": round(outcome.epochs, 2)}
    # A high validation loss alone may only be overfitting.
    loss = min(outcome.loss, outcome.batch_loss)
    uniform_loss = math.log(context.vocabulary.output_size)
    if loss > uniform_loss + 0.5:
        raise UsageError(
            f"Training diverged: the loss is {loss:.3g}, against {uniform_loss:.3g} for a uniform "
            f"distribution. Lower the learning rate from {schedule.learning_rate:.3g}."
        )
    if context.has_holdout:
        metadata["validation_perplexity"] = round(math.exp(min(outcome.loss, 700)), 4)
    return metadata


def _serialize_curve(curve: list[loop.LossRecord], context: TrainingContext) -> list[dict[str, float]]:
    loss_key = "training_loss" if not context.has_holdout else "validation_loss"
    return [
        {"epoch": round(x.epochs, 3), loss_key: round(x.loss, 6), "batch_loss": round(x.batch_loss, 6)}
        for x in curve
        if math.isfinite(x.loss + x.batch_loss)
    ]


def _initialize_output_bias(model: networks.Module, context: TrainingContext) -> None:
    """Set the output bias to the log frequencies, which a short run would spend many steps learning."""
    targets = build_targets(context.train, context.vocabulary.eos_id)
    log_counts = np.log(np.bincount(targets, minlength=context.vocabulary.output_size) + 0.5)
    model.dense[-1].get_parameter("bias").data.copy_(torch.from_numpy(log_counts - log_counts.mean()))
