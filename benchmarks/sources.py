"""Random probabilistic automata and hidden Markov models, in the manner of the PAutomaC competition."""

from typing import NamedTuple

import numpy as np

from spicefast import Corpus

KINDS = ("hmm", "pfa", "dpfa")


class Source(NamedTuple):
    start: np.ndarray
    transitions: np.ndarray
    """(state, symbol, next state): the probability of emitting the symbol and entering the next state."""
    stop: np.ndarray

    def sample_corpus(self, count, seed):
        rng = np.random.default_rng(seed)
        state_count, symbol_count, _ = self.transitions.shape
        cumulative_probs = np.column_stack([self.transitions.reshape(state_count, -1), self.stop]).cumsum(
            axis=1
        )
        cumulative_probs = (
            cumulative_probs / cumulative_probs[:, -1:] + np.arange(state_count)[:, None]
        ).ravel()
        active_rows = np.arange(count)
        current_states = rng.choice(state_count, count, p=self.start)
        rows = []
        emitted_symbols = []
        while len(active_rows):
            outcomes = np.searchsorted(
                cumulative_probs, current_states + rng.random(len(current_states)), side="right"
            ) % (state_count * symbol_count + 1)
            is_active = outcomes < state_count * symbol_count
            active_rows = active_rows[is_active]
            symbol, current_states = np.divmod(outcomes[is_active], state_count)
            rows.append(active_rows)
            emitted_symbols.append(symbol)
        rows = np.concatenate(rows)
        offsets = np.append(0, np.bincount(rows, minlength=count).cumsum())
        return Corpus(np.concatenate(emitted_symbols)[np.argsort(rows, kind="stable")], offsets)

    def compute_cross_entropy(self, corpus):
        """Return the source's cross-entropy on `corpus`, in nats per position."""
        total = 0.0
        for row in corpus:
            state = self.start
            for symbol in row:
                state = state @ self.transitions[:, symbol]
                total = total - np.log(state.sum())
                state = state / state.sum()
            total -= np.log(state @ self.stop)
        return total / corpus.positions


def generate_source(seed):
    """`seed` also selects the kind. Sources with very short or very long sequences are rejected."""
    rng = np.random.default_rng(seed)
    kind = KINDS[seed % len(KINDS)]

    def sample_sparse_distributions(density, *shape):
        uniforms = rng.random(shape)
        weights = rng.exponential(size=shape) * (
            uniforms <= np.maximum(uniforms.min(axis=-1, keepdims=True), density)
        )
        return weights / weights.sum(axis=-1, keepdims=True)

    while True:
        state_count = rng.integers(8, 70)
        symbol_count = rng.integers(4, 24)
        emission_density = rng.uniform(0.2, 0.8)
        transition_density = 0 if kind == "dpfa" else rng.uniform(0.02, 0.2)
        outputs = sample_sparse_distributions(emission_density, state_count, symbol_count + 1)
        transitions = outputs[:, :-1, None] * sample_sparse_distributions(
            transition_density, state_count, 1 if kind == "hmm" else symbol_count, state_count
        )
        source = Source(
            sample_sparse_distributions(transition_density, state_count), transitions, outputs[:, -1]
        )
        state_transitions = transitions.sum(axis=1)
        if np.abs(np.linalg.eigvals(state_transitions)).max() < 0.97:
            expected_length = source.start @ np.linalg.solve(
                np.eye(state_count) - state_transitions, np.ones(state_count)
            )
            if expected_length > 6:
                return source
