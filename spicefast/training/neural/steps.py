"""The step loop of all PyTorch networks: batches, the learning rate schedule, and the time budget."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from spicefast.training.budget import Budget


class Step[Batch](NamedTuple):
    number: int
    """Counted from 1."""
    batch: Batch
    rate_factor: float
    """The learning rate as a fraction of its peak."""
    is_timed_out: bool
    is_last: bool


def iter_steps[Batch](
    batches: Iterable[Batch], step_count: int, warm_up_fraction: float, budget: Budget, skip_count: int = 0
) -> Iterator[Step[Batch]]:
    """Yield the steps after the first `skip_count`, up to `step_count` or the first one that is timed out.

    The learning rate rises linearly during `warm_up_fraction` of the run, and then decays linearly to zero
    at the last step or at the end of `budget`, whichever is first.
    """
    for index, batch in enumerate(islice(batches, skip_count, step_count), skip_count):
        progress = max((index + 0.5) / step_count, budget.spent_fraction)
        rate_factor = min(progress / warm_up_fraction, (1 - progress) / (1 - warm_up_fraction))
        is_timed_out = budget.is_expired()
        yield Step(index + 1, batch, rate_factor, is_timed_out, is_timed_out or index + 1 == step_count)
        if is_timed_out:
            return
