"""Train the network that `spicefast_kernels.events.tabular` runs. It is so small that it stays on the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spicefast.training.budget import Budget
from spicefast.training.events.encoding import InputEncoding
from spicefast.training.events.examples import Batch
from spicefast.training.events.targets import UNKNOWN
from spicefast.training.neural.steps import iter_steps
from spicefast_kernels import Array
from spicefast_kernels.events.tabular import LANES, NUMBER, fill_table_gradient

_WARM_UP_FRACTION = 0.05
_EMBEDDING_INIT_STD = 0.05
_INCREMENT_SCALE = 0.7
_VALIDATION_COUNT = 8


class OptimizerConfig(NamedTuple):
    step_count: int
    learning_rate: float
    weight_decay: float
    dropout: float


class EnsembleMember:
    """One ensemble member. It has its own random generator, so that several can train concurrently.

    A kernel computes the embedding table's gradient, for which autograd would take longer than for all other
    layers together.
    """

    def __init__(
        self,
        encoded: InputEncoding,
        hidden: Sequence[int],
        class_priors: Sequence[Array],
        likelihoods: Sequence[Array],
        seed: int,
    ) -> None:
        """`class_priors` holds each head's class frequencies. `likelihoods` is as in `Targets`."""
        self._log_likelihoods = [np.log(np.maximum(x, 1e-30), dtype=np.float32) for x in likelihoods]
        self.rng = np.random.default_rng(seed)
        self._class_counts = list(map(len, class_priors))
        self._scales = np.append(encoded.scales, 1).astype(np.float32)

        def sample_normal(std: float, *shape: int) -> Tensor:
            return torch.tensor(self.rng.normal(0, std, shape), dtype=torch.float32)

        self._table = sample_normal(_EMBEDDING_INIT_STD, len(self._scales), hidden[0])
        self._table.grad = torch.zeros_like(self._table)
        # A numeric input's rows are cumulative sums of increments, so that nearby values start out similar.
        sizes = np.diff(encoded.starts)
        is_number = encoded.kinds == NUMBER
        self._numeric_rows = torch.tensor(np.flatnonzero(is_number.repeat(sizes)))
        self._cumsum_matrix = torch.block_diag(*map(_build_cumsum_matrix, sizes[is_number].tolist()))  # type: ignore[no-untyped-call]
        self._increments = sample_normal(_EMBEDDING_INIT_STD, len(self._numeric_rows), hidden[0])
        self._weights = [
            sample_normal(hidden[0] ** -0.5, *hidden),
            sample_normal(0.01, hidden[1], sum(self._class_counts)),
        ]
        self._biases = [
            torch.zeros(hidden[1]),
            torch.tensor(np.log(np.concatenate(class_priors)), dtype=torch.float32),
        ]
        for tensor in *self._weights, *self._biases:
            tensor.requires_grad_()

    def _compute_first_layer(self, batch: Batch) -> tuple[Tensor, Array]:
        """Return the first layer's preactivations, and the weight of each selected embedding row."""
        self._table[self._numeric_rows] = self._cumsum_matrix @ self._increments
        weights = batch.weights * self._scales[batch.row_indices]
        row_indices, offsets, row_weights = map(torch.from_numpy, (batch.row_indices, batch.offsets, weights))
        return functional.embedding_bag(
            row_indices,
            self._table,
            offsets,
            mode="sum",
            per_sample_weights=row_weights,
            include_last_offset=True,
        ), weights

    def _compute_loss(self, preactivations: Tensor, targets: Array, dropout: float) -> Tensor:
        dropout_mask = (self.rng.random(preactivations.shape, np.float32) >= dropout) / np.float32(
            1 - dropout
        )
        hidden = torch.addmm(
            self._biases[0], preactivations.relu() * torch.from_numpy(dropout_mask), self._weights[0]
        ).relu()
        head_logits = torch.addmm(self._biases[1], hidden, self._weights[1]).split(self._class_counts, 1)  # type: ignore[no-untyped-call]
        losses = list(map(_sum_losses, head_logits, targets.T, self._log_likelihoods))
        return torch.stack(losses).sum() / len(targets)

    def _set_gradients(self, batch: Batch, dropout: float) -> None:
        (preactivations, weights) = self._compute_first_layer(batch)
        parameters = [*self._weights, *self._biases]
        loss = self._compute_loss(preactivations.requires_grad_(), batch.targets, dropout)
        preactivation_gradient, *gradients = torch.autograd.grad(loss, [preactivations, *parameters])
        for tensor, gradient in zip(parameters, gradients, strict=True):
            tensor.grad = gradient
        assert self._table.grad is not None
        fill_table_gradient(
            batch.row_indices,
            weights,
            batch.offsets,
            preactivation_gradient.contiguous().numpy(),
            self._table.grad.numpy(),
        )
        self._increments.grad = self._cumsum_matrix.T @ self._table.grad[self._numeric_rows]

    def train(
        self, batches: Iterable[Batch], config: OptimizerConfig, budget: Budget, valid: Batch | None
    ) -> list[tuple[float, float]]:
        """Train with linear warm-up and decay to zero. Return (progress, loss on `valid`) pairs."""
        (step_count, learning_rate, weight_decay, dropout) = config
        curve = list[tuple[float, float]]()
        groups: list[dict[str, Any]] = [
            {"params": [self._table, self._increments, *self._weights]},
            {"params": self._biases, "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            groups, learning_rate, (0.9, 0.99), weight_decay=weight_decay, fused=True
        )
        for step in iter_steps(batches, step_count, _WARM_UP_FRACTION, budget):
            if step.is_timed_out:
                break
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * step.rate_factor
            self._set_gradients(step.batch, dropout)
            optimizer.step()
            if valid is not None and step.number * _VALIDATION_COUNT >= step_count * (len(curve) + 1):
                with torch.no_grad():
                    preactivations, _ = self._compute_first_layer(valid)
                    valid_loss = self._compute_loss(preactivations, valid.targets, 0).item()
                curve.append((step.number / step_count, valid_loss))
        return curve

    def export_layers(self) -> list[Array]:
        """Return the kernel's three tables."""
        self._table[self._numeric_rows] = self._cumsum_matrix @ self._increments
        dense_layers = (
            torch.cat([w, b[None]]).detach().numpy() for w, b in zip(self._weights, self._biases, strict=True)
        )
        return [
            np.pad(x, [(0, 0), (0, -x.shape[1] % LANES)])
            for x in (self._table.numpy() * self._scales[:, None], *dense_layers)
        ]


def _sum_losses(logits: Tensor, targets: Array, log_likelihoods: Array) -> Tensor:
    """Return one head's negative log-likelihood of its exact and its censored `targets`."""
    class_count = logits.shape[1]
    log_probs = logits.log_softmax(1)
    is_censored = targets >= class_count
    exact = torch.from_numpy(np.where(is_censored, UNKNOWN, targets))
    loss = functional.nll_loss(log_probs, exact, ignore_index=UNKNOWN, reduction="sum")
    if not is_censored.any():
        return loss
    weights = torch.from_numpy(log_likelihoods[targets[is_censored] - class_count])
    censored = log_probs.index_select(0, torch.from_numpy(np.flatnonzero(is_censored)))
    return loss - (censored + weights).logsumexp(1).sum()


def _build_cumsum_matrix(size: int) -> Tensor:
    """Centre each increment's column, so that the first increment alone encodes that the value is present."""
    sums = torch.ones(size, size).tril()
    sums[:, 1:] -= sums[:, 1:].mean(0)
    return sums * _INCREMENT_SCALE
