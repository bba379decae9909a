"""Distil a teacher into small window networks. Its probabilities are more informative than hard labels."""

import math
from functools import partial

import numpy as np
import torch

from spicefast.data.windows import get_narrowest_dtype
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.training.context import HoldoutFit, TrainingContext
from spicefast.training.neural import loop, networks, recipe
from spicefast.training.neural.examples import WindowExamples
from spicefast.training.registry import Mlp
from spicefast_kernels import Array, paths

# Limit on positions x outputs of the soft targets, which take two bytes per value.
_MAX_CELLS = 160_000_000
# Limits on the positions sampled from the teacher: absolute, and as a multiple of the training positions.
_MAX_SAMPLED_POSITIONS = 3_000_000
_MAX_SAMPLED_RATIO = 16
_DEFAULT_EPOCHS = 3
_LEARNING_RATE = 0.02
_MAX_EMBEDDING_DIM = 16
_SEQUENCES_PER_TASK = 256
_MAX_STEPS = 512


class SoftTargets:
    """Sequences sampled from the teacher until the budget expires, with its distribution at each position.

    On its own training data, a count-based or retrieval teacher would only reproduce the observed next
    symbols.
    """

    def __init__(self, context: TrainingContext, teacher: Predictor, window: int) -> None:
        max_positions = min(
            _MAX_CELLS // context.vocabulary.output_size,
            _MAX_SAMPLED_POSITIONS,
            _MAX_SAMPLED_RATIO * context.train.positions,
        )
        task_count = math.ceil(max_positions / _SEQUENCES_PER_TASK / _MAX_STEPS)
        samples = []
        run_task = partial(
            _sample_teacher,
            context,
            teacher,
            window,
            math.ceil(max_positions / _SEQUENCES_PER_TASK / task_count),
        )
        with Pool(context.threads) as pool:
            for sample in pool.map(run_task, range(task_count)):
                samples.append(sample)
                if context.budget.is_expired():
                    break
        self._windows, self._targets = map(np.concatenate, zip(*samples, strict=True))

    def distil(self, context: TrainingContext, hidden: tuple[int, ...], epochs: int | None) -> HoldoutFit:
        vocabulary = context.vocabulary
        (example_count, window) = self._windows.shape
        batch_size = min(max(example_count // 600, 32), 2048)
        schedule = loop.Schedule(
            "muon", _LEARNING_RATE, batch_size, epochs or _DEFAULT_EPOCHS, weight_decay=0.02, bfloat16=True
        )
        options = Mlp(window=window, hidden=hidden, dim=min(vocabulary.input_size, _MAX_EMBEDDING_DIM))
        examples = partial(WindowExamples.from_corpus, vocabulary, window, context.threads)

        def load_soft_targets(device: torch.device) -> WindowExamples:
            return WindowExamples(*(torch.from_numpy(x).to(device) for x in (self._windows, self._targets)))

        build = partial(networks.build_window_network, vocabulary, options)
        parameter_count = networks.validate_parameter_count(build)
        return recipe.train_network(
            context,
            recipe.NetworkTrainingConfig(
                "mlp", window, build, examples, schedule, parameter_count, load_soft_targets
            ),
        )


def _sample_teacher(
    context: TrainingContext, teacher: Predictor, window: int, step_count: int, task_index: int
) -> tuple[Array, Array]:
    """Sample sequences in parallel, restarting each at END. Return all windows and their soft targets."""
    eos_id = context.vocabulary.eos_id
    rng = np.random.default_rng([context.seed, task_index])
    states = teacher.initial_states(_SEQUENCES_PER_TASK)
    initial_state = teacher.initial_states(1)
    symbols = np.empty(_SEQUENCES_PER_TASK, np.int32)
    windows = [
        np.full((_SEQUENCES_PER_TASK, window), eos_id, get_narrowest_dtype(context.vocabulary.input_size))
    ]
    soft_targets = list[Array]()
    while len(soft_targets) < step_count and not (soft_targets and context.budget.is_expired()):
        paths.sample_columns(
            probs := teacher.predict_proba(states),
            np.arange(_SEQUENCES_PER_TASK),
            rng.random(_SEQUENCES_PER_TASK),
            symbols,
        )
        soft_targets.append(probs.astype(np.float16))
        windows.append(np.column_stack([windows[-1][:, 1:], symbols.astype(windows[0].dtype)]))
        states = teacher.advance(states, symbols)
        ended = np.flatnonzero(symbols == eos_id)
        states.put(ended, initial_state)
        windows[-1][ended] = eos_id
    return np.concatenate(windows[:-1]), np.concatenate(soft_targets)
