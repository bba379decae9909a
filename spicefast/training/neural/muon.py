"""Muon (Jordan et al., 2024): momentum whose matrix is orthogonalised before each step.

`torch.optim.Muon` orthogonalises in bfloat16, which is many times slower on CPUs without that type.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
# Coefficients of the Newton-Schulz polynomial, which moves every singular value towards 1.
_A = 3.4445
_B = -4.7750
_C = 2.0315


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Any = None) -> Any:
        with torch.no_grad():
            for group in self.param_groups:
                for matrix in group["params"]:
                    momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                    momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                    update = _orthogonalise_matrix(matrix.grad.lerp(momentum, _MOMENTUM))
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    # Scaled to the size of an AdamW step, so that the two share a learning rate.
                    step_size = -group["lr"] * 0.2 * max(matrix.shape) ** 0.5
                    if isinstance(step_size, Tensor):
                        matrix.addcmul_(update, step_size)
                    else:
                        matrix.add_(update, alpha=step_size)


def _orthogonalise_matrix(matrix: Tensor) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if is_tall else matrix) / (torch.linalg.norm(matrix) + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.T if is_tall else x
