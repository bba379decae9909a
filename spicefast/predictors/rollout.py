"""Rollouts from a state: sampled suffixes, multi-step prediction, and the probability of an outcome."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.predictors.base import Predictor, get_block_row_count
from spicefast.predictors.states import States
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast_kernels import Array, paths

# Maximum number of paths expanded from one state. A sum over at most this many paths is exact.
MAX_PATHS = 256
_MAX_STATE_BYTES = 1 << 26


class _Paths(NamedTuple):
    states: States
    weights: Array
    owners: Array
    """The index of each path's initial state, in ascending order."""

    @classmethod
    def from_states(cls, states: States) -> "_Paths":
        return cls(states, np.ones(len(states)), np.arange(len(states)))

    def expand(self, predictor: Predictor, probs: Array, min_weight: float, seed: int, step: int) -> "_Paths":
        """Extend the paths by one symbol. `probs` has each path's next-symbol probabilities."""
        (uniform,) = paths.generate_uniforms(seed, np.zeros(1, np.int64), step)
        parents, symbols, weights = paths.expand_weighted_paths(
            probs, self.weights, self.owners, MAX_PATHS, min_weight, uniform
        )
        return _Paths(predictor.advance(self.states.take(parents), symbols), weights, self.owners[parents])


def split_state_groups(
    predictor: Predictor, states: States, branch_count: int, max_rows: int | None = None
) -> Iterator[States]:
    """Split `states` into groups that fit in memory when each state branches into `branch_count` paths."""
    max_rows = min(
        max_rows or get_block_row_count(predictor.vocabulary), _MAX_STATE_BYTES // states.row_bytes
    )
    group_size = max(max_rows // branch_count, 1)
    return (
        states.take(slice(start, start + group_size)) for start in range(0, max(len(states), 1), group_size)
    )


class MultiStepPredictor(PredictorWrapper):
    """Predicts the symbol `steps` ahead, conditioned on END not occurring earlier."""

    def __init__(self, inner: Predictor, steps: int) -> None:
        super().__init__(inner)
        self._steps = steps

    def predict_proba(self, states: States) -> Array:
        distinct, inverse_indices = states.inner.deduplicate()
        branch_count = min(self.vocabulary.output_size ** (self._steps - 1), MAX_PATHS)
        return np.concatenate(
            [self._marginalize_paths(x) for x in split_state_groups(self.inner, distinct, branch_count)]
        )[inverse_indices]

    def _marginalize_paths(self, states: States) -> Array:
        inner = self.inner
        end_id = self.vocabulary.eos_id
        frontier = _Paths.from_states(states)
        for step in range(self._steps - 1):
            probs = inner.predict_proba(frontier.states)
            probs[:, end_id] = 0
            frontier = frontier.expand(inner, probs, 0, 0, step)
        out = np.zeros((len(states), self.vocabulary.output_size))
        owners, starts = np.unique(frontier.owners, return_index=True)
        out[owners] = np.add.reduceat(
            inner.predict_proba(frontier.states) * frontier.weights[:, None], starts
        )
        # If every path ends earlier, predict END.
        out[~out.any(axis=1), end_id] = 1
        return np.asarray(out / out.sum(axis=1, keepdims=True), np.float32)


def estimate_outcome_probability(
    predictor: Predictor, states: States, symbol: int, max_steps: int, seed: int
) -> Array:
    """Return the probability that `symbol` occurs within `max_steps` steps, before END."""
    parts = []
    for group in split_state_groups(predictor, states, MAX_PATHS):
        frontier = _Paths.from_states(group)
        total = np.zeros(len(group))
        for step in range(max_steps):
            if not len(frontier.owners):
                break
            probs = predictor.predict_proba(frontier.states)
            total += np.bincount(frontier.owners, frontier.weights * probs[:, symbol], len(group))
            probs[:, [symbol, predictor.vocabulary.eos_id]] = 0
            frontier = frontier.expand(predictor, probs, 1 / MAX_PATHS, seed, step)
        parts.append(total)
    return np.concatenate(parts).clip(0, 1)


def sample_suffixes(
    predictor: Predictor,
    states: States,
    owners: Array,
    streams: Array,
    uniforms: Callable[[int, Array, int], Array],
    seed: int,
    max_length: int,
) -> Corpus:
    """Sample a suffix from each state index in `owners`. One without END has `max_length + 1` symbols.

    Samples with identical symbols so far share a state.
    """
    active_samples = np.arange(len(owners))
    lengths = np.zeros(len(owners), np.int64)
    steps = []
    for step in range(max_length + 1):
        symbols = predictor.sample_symbols(states, uniforms(seed, streams[active_samples], step), owners)
        continuing, owners, parents, added_symbols = paths.regroup_samples(
            owners, symbols, predictor.vocabulary.eos_id
        )
        if not len(continuing):
            break
        steps.append((active_samples := active_samples[continuing], symbols[continuing]))
        lengths[active_samples] = step + 1
        states = predictor.advance(states.take(parents), added_symbols)
    offsets = np.append(0, np.cumsum(lengths))
    out = np.empty(lengths.sum(), np.int32)
    for step, (active_samples, symbols) in enumerate(steps):
        out[offsets[active_samples] + step] = symbols
    return Corpus.unchecked(out, offsets, len(predictor.vocabulary))
