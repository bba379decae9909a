"""Adam, for the few weights that are fitted without PyTorch."""

from collections.abc import Callable

import numpy as np

from spicefast.training.budget import Budget
from spicefast_kernels import Array

# Steps that run even after the budget has expired. With fewer, the weights would stay random.
_MIN_STEPS = 100


def minimize_with_adam(
    weights: Array,
    compute_gradient: Callable[[], Array],
    step_count: int,
    learning_rate: float,
    weight_decay: float = 0,
    budget: Budget | None = None,
) -> None:
    """Update `weights` in place. The learning rate decays to zero by the last step or `budget`'s end."""
    first_moment = np.zeros_like(weights)
    second_moment = np.zeros_like(weights)
    for step in range(1, step_count + 1):
        if budget and step > _MIN_STEPS and budget.is_expired():
            return
        elapsed_fraction = min(budget.spent_fraction, step / _MIN_STEPS) if budget else 0
        gradient = compute_gradient()
        rate_factor = 1 - max(step / step_count, elapsed_fraction)
        weights *= 1 - learning_rate * rate_factor * weight_decay
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient**2 - second_moment)
        step_size = learning_rate * rate_factor / (1 - 0.9**step)
        weights -= step_size * first_moment / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-8)
