"""Fit the window and whole-prefix networks, with weight averaging, early stopping and checkpoints."""

import copy
import functools
import io
import itertools
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor, nn
from tqdm import tqdm

from spicefast.errors import UsageError
from spicefast.training.context import TrainingContext
from spicefast.training.neural.cuda_graphs import CudaGraphStep, StepOutputs
from spicefast.training.neural.examples import Examples
from spicefast.training.neural.muon import Muon
from spicefast.training.neural.steps import iter_steps
from spicefast.training.registry import Optimizer

_MAX_STALLED_VALIDATIONS = 3
_EMA_INTERVAL = 4


@dataclass(frozen=True)
class Schedule:
    """Its `repr` is part of a checkpoint's key, so renaming a field invalidates existing checkpoints."""

    optimizer: Optimizer
    learning_rate: float
    batch_size: int
    epochs: int
    weight_decay: float = 0.1
    largest_gradient: float | None = None
    averaged_share: float = 0.05
    """The saved weights are an exponential moving average over about this fraction of the steps so far."""
    warm_up: float = 0.02
    """The fraction of the run during which the learning rate increases."""
    bfloat16: bool = False
    """Whether to autocast to bfloat16 on a CPU that supports it."""


class LossRecord(NamedTuple):
    loss: float
    epochs: float
    batch_loss: float
    """The loss of the last training batch before this evaluation."""


def fit_module(
    model: nn.Module, train: Examples, valid: Examples | None, schedule: Schedule, context: TrainingContext
) -> tuple[LossRecord, list[LossRecord]]:
    """Train `model`, and load the weights with the lowest validation loss, or the last if `valid` is None.

    Returns the record of those weights, and the records of all evaluations.

    Validation uses a moving average of the weights, so that a run that stops early, at a high learning rate,
    is free of the last steps' noise. With a time budget, the learning rate also decays with elapsed time.
    """
    run = _Run(model, train, schedule)
    steps_per_epoch = train.count_batches(schedule.batch_size)
    checkpoint = context.open_checkpoint(schedule, repr(model), len(train.labels), run.device.type)
    if valid is not None and (saved := checkpoint.load()):
        run.restore(saved, valid)
    validation_interval = step_count = steps_per_epoch * schedule.epochs
    if valid is not None:
        # Validate each epoch, or more often where that still costs only a few percent of the time.
        validations_per_epoch = max(len(train.labels) // (16 * len(valid.labels)), 1)
        validation_interval = max(math.ceil(steps_per_epoch / validations_per_epoch), 4 * _EMA_INTERVAL)
    # A dedicated generator makes it possible to replay the batch order up to a checkpoint.
    shuffle = torch.Generator().manual_seed(context.seed)
    budget = context.budget.allot_fraction(1)
    batches: Iterator[Any] = (
        batch for _ in itertools.count() for batch in train.iter_batches(schedule.batch_size, shuffle)
    )
    steps = iter_steps(batches, step_count, schedule.warm_up, budget, run.step)
    with tqdm(
        total=step_count,
        initial=run.step,
        desc="Training",
        unit="step",
        leave=False,
        disable=None if context.progress else True,
    ) as bar:
        while not run.has_stalled() and (step := next(steps, None)):
            loss = run.run_step(step.batch, step.rate_factor, step.is_last)
            bar.update()
            if step.number % validation_interval == 0 or step.is_last:
                valid_loss = (
                    loss.item() if valid is None else compute_mean_loss(run.average, valid, schedule.bfloat16)
                )
                bar.set_postfix(validation_loss=f"{valid_loss:.4f}")
                run.add_record(LossRecord(valid_loss, step.number / steps_per_epoch, loss.item()))
            if not step.is_timed_out:
                checkpoint.save(run.serialize, is_finished=step.is_last or run.has_stalled())
    if run.best_state is None:
        raise UsageError(
            f"Training diverged: the loss is not a number. "
            f"Lower the learning rate from {schedule.learning_rate:.3g}."
        )
    model.load_state_dict(run.best_state)
    return run.best, run.curve


class _Run:
    """The mutable state of a training run."""

    def __init__(self, model: nn.Module, train: Examples, schedule: Schedule) -> None:
        self._model = model
        self._train = train
        self._schedule = schedule
        self.device = train.labels.device
        self._optimizers = _create_optimizers(model, schedule)
        self._update: Callable[..., StepOutputs] = self._update_weights
        self._rate: Tensor | None = None
        # The other optimisers read their learning rate on the CPU, so they cannot run in a CUDA graph.
        if train.supports_cuda_graphs and schedule.optimizer in ("adamw", "muon"):
            self._update = CudaGraphStep(self._update_weights)
            self._rate = torch.zeros((), device=self.device)
        # `.to` flattens a copied LSTM's weights into the contiguous block that cuDNN requires.
        self.average = copy.deepcopy(model).to(self.device).eval()
        self._weights: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._ema_weights: list[Tensor] = [p for p in self.average.parameters() if p.requires_grad]
        self.step = 0
        self.stall_count = 0
        self.best = LossRecord(math.inf, 0, math.inf)
        self.curve: list[LossRecord] = []
        self.best_state: dict[str, Any] | None = None

    def run_step(self, batch: Any, rate_factor: float, is_last: bool) -> Tensor:
        schedule = self._schedule
        rate = self._schedule.learning_rate * rate_factor
        group_rate = rate if self._rate is None else self._rate.fill_(rate)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group_rate
        loss, *self._train.carried_state = self._update(*self._train.prepare_batch(batch))
        self.step += 1
        if self.step % _EMA_INTERVAL == 0 or is_last:
            with torch.no_grad():
                ema_weight = min(_EMA_INTERVAL / schedule.averaged_share / self.step, 1)
                torch._foreach_lerp_(self._ema_weights, self._weights, ema_weight)
        return loss

    def _update_weights(self, count: int, *tensors: Tensor) -> StepOutputs:
        with _autocast(self.device, self._schedule.bfloat16):
            loss, *carried = self._train.compute_loss(self._model, count, *tensors)
        self._model.zero_grad()
        torch.autograd.backward(loss)
        if self._schedule.largest_gradient:
            nn.utils.clip_grad_norm_(self._weights, self._schedule.largest_gradient)
        for optimizer in self._optimizers:
            if self._rate is not None:
                # PyTorch requires `capturable` during graph capture, and warns if it is set otherwise.
                for group in optimizer.param_groups:
                    group["capturable"] = torch.cuda.is_current_stream_capturing()
            optimizer.step()
        return loss.detach(), *carried

    def has_stalled(self) -> bool:
        return self.stall_count >= _MAX_STALLED_VALIDATIONS

    def add_record(self, record: LossRecord) -> None:
        self.curve.append(record)
        self.stall_count += 1
        if record.loss < self.best.loss:
            self.best = record
            self.stall_count = 0
            self.best_state = copy.deepcopy(self.average.state_dict())

    def _get_stateful_objects(self) -> list[Any]:
        return [self._model, self.average, *self._optimizers]

    def serialize(self) -> bytes:
        rng_state = (
            torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
        )
        parts = [part.state_dict() for part in self._get_stateful_objects()]
        records = list(map(tuple, [self.best, *self.curve]))
        state = (
            parts,
            rng_state,
            self._train.carried_state,
            self.step,
            self.stall_count,
            records,
            self.best_state,
        )
        torch.save(state, stream := io.BytesIO())
        return stream.getvalue()

    def restore(self, saved: bytes, valid: Examples) -> None:
        state = torch.load(io.BytesIO(saved), self.device, weights_only=True)
        parts, rng_state, carried_state, self.step, self.stall_count, records, self.best_state = state
        self._train.carried_state = carried_state
        for part, values in zip(self._get_stateful_objects(), parts, strict=True):
            part.load_state_dict(values)
        (torch.cuda.set_rng_state if self.device.type == "cuda" else torch.set_rng_state)(rng_state.cpu())
        self.best, *self.curve = (LossRecord(*x) for x in records)
        if self.best_state is not None:
            # With a different time budget, the saved loss came from a different validation subset.
            best_model = copy.deepcopy(self.average)
            best_model.load_state_dict(self.best_state)
            self.best = self.best._replace(loss=compute_mean_loss(best_model, valid, self._schedule.bfloat16))


def _create_optimizers(model: nn.Module, schedule: Schedule) -> list[torch.optim.Optimizer]:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if schedule.optimizer == "sgd":
        return [torch.optim.SGD(parameters.values(), schedule.learning_rate, momentum=0.9)]
    if schedule.optimizer == "rmsprop":
        return [torch.optim.RMSprop(parameters.values(), schedule.learning_rate, alpha=0.9)]
    optimizers: list[torch.optim.Optimizer] = []
    if schedule.optimizer == "muon":
        # Muon updates the hidden weight matrices. AdamW updates embeddings, biases and the output layer.
        output_prefix = [name for name in parameters if name.startswith("dense.")][-1].rpartition(".")[0]
        hidden_matrix_names = [
            n
            for n, p in parameters.items()
            if p.ndim > 1 and "embedding" not in n and not n.startswith(output_prefix)
        ]
        optimizers.append(
            Muon(
                [parameters.pop(name) for name in hidden_matrix_names],
                schedule.learning_rate,
                schedule.weight_decay,
            )
        )
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return [*optimizers, torch.optim.AdamW(groups, schedule.learning_rate, betas=(0.9, 0.99), fused=True)]


def _autocast(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    """GPUs use fp32: networks this small gain nothing from lower precision, and fp16 gradients overflow."""
    enabled = bfloat16 and device.type == "cpu" and _has_bfloat16()
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


@functools.cache
def _has_bfloat16() -> bool:
    """PyTorch would emulate the type on other processors, many times slower than fp32."""
    return platform.machine() in ("x86_64", "AMD64") and bool(get_host_cpu_features().get("avx512bf16"))


def compute_mean_loss(model: nn.Module, examples: Examples, bfloat16: bool = False) -> float:
    total = torch.zeros((), dtype=torch.float64, device=examples.labels.device)
    with torch.no_grad(), _autocast(total.device, bfloat16):
        for batch in examples.iter_batches(1024, shuffle=None):
            count, *tensors = examples.prepare_batch(batch)
            loss, *examples.carried_state = examples.compute_loss(model, count, *tensors)
            total += loss * count
    return total.item() / len(examples.labels)
