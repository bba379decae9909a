"""The ways in which hidden states relate to symbols, and so how a model's counts are laid out."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.automaton import Automaton, HiddenMarkov
from spicefast.training.registry import MAX_STATES
from spicefast_kernels import Array

# To speed up inference, a transition is pruned if its expected count in all the data is below the first
# limit, or is below the second as a fraction of both its source's and its target's total.
_MIN_TRANSITION_COUNT = 0.02
_MIN_TRANSITION_FRACTION = 3e-4
# `leak` restores states that were wrongly skipped, so `skips_below` can be higher.
_AUTOMATON_SETTINGS = {"recover": False, "leak": 0.01, "skips_below": 4e-4}
_MAX_COPIES = 8


class Counts(NamedTuple):
    """Expected counts, or probabilities. The last row of `transitions` is where a sequence starts."""

    transitions: Array
    emissions: Array


class Topology(ABC):
    name: ClassVar[str]
    """A format string that takes the number of states."""
    spans: Array
    """Each output's range of states, in the layout that `spicefast_kernels.automaton.forward.expect` takes.
    """

    def __init__(self, output_counts: Array, states: int) -> None:
        """`output_counts` holds the number of occurrences of each output."""
        self.output_counts = output_counts
        self.states = states
        self._frequencies = output_counts / output_counts.sum()

    @property
    def width(self) -> int:
        """The maximum number of states that can be active at once."""
        return int((self.spans[:, 1] - self.spans[:, 0]).max())

    @abstractmethod
    def _build_prior_row(self) -> tuple[int, Array]:
        """Return the number of transition rows, and a row that gives each symbol its unigram frequency."""

    @abstractmethod
    def build_predictor(
        self, counts: Counts, probs: Counts, vocabulary: Vocabulary, metadata: dict[str, Any]
    ) -> ArrayModel:
        """Build the predictor. `probs` is the result of `run_m_step` for `counts`."""

    def build_prior(self, strength: float) -> Counts:
        row_count, prior_row = self._build_prior_row()
        unigram_counts = (
            np.broadcast_to(prior_row, (row_count, len(prior_row))),
            np.tile(self._frequencies[:, None], self.width),
        )
        return Counts(*((strength * x).astype(np.float32) for x in unigram_counts))

    def run_m_step(self, counts: Counts, prior: Counts | None) -> Counts:
        """Return the probabilities that maximise the posterior of `counts` under `prior`."""
        transitions, emissions = counts if prior is None else map(np.add, counts, prior)
        return Counts(
            transitions / transitions.sum(axis=1, keepdims=True), self._normalise_emissions(emissions)
        )

    def _normalise_emissions(self, counts: Array) -> Array:
        return np.ones_like(counts)


class SplittableTopology(Topology):
    """A topology whose states can be split, which trains a large model faster than random initialisation."""

    @abstractmethod
    def _divide_columns(self, counts: Counts, parents: Array, copies: Array) -> Counts:
        """Divide each column's counts among the copies of its state."""

    def split_states(
        self, counts: Counts, states: int, noise: float, rng: np.random.Generator
    ) -> tuple[Self, Counts]:
        """Frequent states get more copies, and noise breaks their symmetry. The start state is not split."""
        visits = counts.transitions.sum(axis=1, dtype=np.float64)[:-1]
        priorities = np.sqrt(visits)[:, None] / np.arange(2, _MAX_COPIES + 1)
        split_indices = (
            np.argsort(-priorities.ravel(), kind="stable")[: states - self.states] // priorities.shape[1]
        )
        copy_counts = 1 + np.bincount(split_indices, minlength=len(visits) + 1)
        parents = np.repeat(np.arange(len(copy_counts)), copy_counts)
        copies = copy_counts[parents].astype(np.float32)
        transitions, emissions = self._divide_columns(counts, parents, copies)
        counts_and_noise = (transitions[parents] / copies[:, None], noise), (emissions, noise / 2)
        noisy = (
            x * np.exp(np.float32(scale) * rng.standard_normal(x.shape, np.float32))
            for x, scale in counts_and_noise
        )
        return type(self)(self.output_counts, states), Counts(*noisy)


class StandardHmmTopology(SplittableTopology):
    """Any state may emit any symbol."""

    name = "hmm, {} free states"

    def __init__(self, output_counts: Array, states: int) -> None:
        super().__init__(output_counts, states)
        self.spans = np.tile([0, states, 0], (len(output_counts), 1))

    def _build_prior_row(self) -> tuple[int, Array]:
        return self.states + 1, np.append(np.full(self.states, 1 / self.states), 0)

    def _normalise_emissions(self, counts: Array) -> Array:
        return np.asarray(counts / counts.sum(axis=0))

    def _divide_columns(self, counts: Counts, parents: Array, copies: Array) -> Counts:
        return Counts(
            counts.transitions[:, parents] / copies, counts.emissions[:, parents[:-1]] / copies[:-1]
        )

    def build_predictor(
        self, counts: Counts, probs: Counts, vocabulary: Vocabulary, metadata: dict[str, Any]
    ) -> ArrayModel:
        pruned = probs._replace(transitions=probs.transitions * _build_keep_mask(counts.transitions))
        return _build_hidden_markov(counts, pruned, self.spans, vocabulary, metadata | {"tied": False})


class ClonedHmmTopology(Topology):
    """Each state emits one symbol. END has one state, and a symbol's states scale with sqrt(count)."""

    name = "hmm, {} tied states"

    def __init__(self, output_counts: Array, states: int) -> None:
        if not len(output_counts) <= states <= MAX_STATES:
            raise UsageError(
                f"Tying needs a state for each output, so `states` must be from {len(output_counts):,} to "
                f"{MAX_STATES:,}, got {states:,}. Change `states`, or leave out `tied`."
            )
        states = states if len(output_counts) > 1 else 1
        super().__init__(output_counts, states)
        roots = np.sqrt(output_counts[:-1])
        extra_states = np.rint(np.cumsum(roots) / roots.sum() * (states - len(output_counts))).astype(
            np.int64
        )
        starts = np.concatenate([[0], extra_states + np.arange(1, len(output_counts))])
        self.spans = np.column_stack([starts, np.append(starts[1:], starts[-1] + 1), starts])

    def _build_prior_row(self) -> tuple[int, Array]:
        widths = self.spans[:, 1] - self.spans[:, 0]
        return self.states + 1, np.append(np.repeat(self._frequencies / widths, widths), 0)

    def build_predictor(
        self, counts: Counts, probs: Counts, vocabulary: Vocabulary, metadata: dict[str, Any]
    ) -> ArrayModel:
        return _build_hidden_markov(counts, probs, self.spans, vocabulary, metadata | {"tied": True})


class PfaTopology(SplittableTopology):
    """A probabilistic automaton: symbols are emitted on the transitions. The start is one of its states."""

    name = "automaton, {} states"

    def __init__(self, output_counts: Array, states: int) -> None:
        super().__init__(output_counts, states)
        starts = np.arange(len(output_counts)) * states
        self.spans = np.column_stack([starts, np.minimum(starts + states, starts[-1] + 1), 0 * starts])

    def _build_prior_row(self) -> tuple[int, Array]:
        state_probs = np.append(np.full(self.states - 1, 1 / (self.states - 1)), 0)
        return self.states, np.append(np.outer(self._frequencies[:-1], state_probs), self._frequencies[-1])

    def _divide_columns(self, counts: Counts, parents: Array, copies: Array) -> Counts:
        columns = np.append(self.spans[:-1, :1] + parents, -1)
        divisors = np.append(np.tile(copies, len(self.output_counts) - 1), np.float32(1))
        return Counts(counts.transitions[:, columns] / divisors, counts.emissions[:, parents])

    def build_predictor(
        self, counts: Counts, probs: Counts, vocabulary: Vocabulary, metadata: dict[str, Any]
    ) -> ArrayModel:
        shape = (self.states, len(vocabulary), self.states)
        visits = counts.transitions.sum(axis=1)
        transitions = probs.transitions[:, :-1].reshape(shape)
        arrays = {
            "start": np.eye(self.states)[-1],
            "transitions": (
                transitions * _build_keep_mask(counts.transitions)[:, :-1].reshape(shape)
            ).transpose(1, 0, 2),
            "readout": np.column_stack([transitions.sum(axis=2), probs.transitions[:, -1]]),
            "mass": np.ones(self.states),
            "restart": visits / visits.sum(),
        }
        return Automaton("automaton", vocabulary, arrays, metadata | _AUTOMATON_SETTINGS)


def _build_keep_mask(counts: Array) -> Array:
    totals = np.minimum(counts.sum(axis=1, keepdims=True), counts.sum(axis=0))
    return np.asarray(counts >= np.maximum(totals * _MIN_TRANSITION_FRACTION, _MIN_TRANSITION_COUNT))


def _build_hidden_markov(
    counts: Counts, probs: Counts, spans: Array, vocabulary: Vocabulary, metadata: dict[str, Any]
) -> HiddenMarkov:
    visits = counts.transitions.sum(axis=0)
    arrays = {**probs._asdict(), "spans": spans[:, :2], "occupancy": visits / visits.sum()}
    return HiddenMarkov("hmm", vocabulary, arrays, metadata)
