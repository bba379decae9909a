"""HMMs and weighted automata, as in `spicefast_kernels.automaton.forward`."""

from collections.abc import Callable

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.tensor import Tensor, where
from spicefast.predictors.automaton import Automaton, HiddenMarkov
from spicefast_kernels import Array
from spicefast_kernels.automaton.forward import PROB_FLOOR

type Transition = Callable[[Tensor, Tensor], Tensor]
"""From states (batch, states) and symbols (batch,) to unnormalised states, which are 0 after a non-label."""

_STEPS_PER_ITERATION = 4
# Tensor cores need sizes that are multiples of this.
_ALIGNMENT = 8
# A state whose L1 norm is outside this range has vanished or overflowed.
_MIN_NORM = 1e-30
_MAX_NORM = 1e30


def lower_hmm(model: HiddenMarkov, prefixes: Prefixes) -> Tensor:
    padding = -model.state_count % _ALIGNMENT
    transitions = prefixes.graph.add_constant(np.pad(model.arrays["transitions"], (0, padding)))
    emission_table = np.zeros((model.vocabulary.input_size, model.state_count + padding), np.float32)
    for symbol, (low, high) in enumerate(model.arrays["spans"][:-1]):
        emission_table[symbol, low:high] = model.arrays["emissions"][symbol, : high - low]
    emissions = prefixes.graph.add_constant(emission_table)

    def transition(state: Tensor, symbol: Tensor) -> Tensor:
        return (state @ transitions) * emissions.take(symbol)

    return _run_forward(model, prefixes, transition, padding)


def lower_automaton(model: Automaton, prefixes: Prefixes) -> Tensor:
    if model.has_negative_weights:
        prefixes.requirements.allows_tf32 = False
    transitions = np.pad(model.transitions, [(0, 2), (0, 0), (0, 0)])
    multiply = (_build_sparse_product if model.is_sparse else _build_dense_product)(transitions, prefixes)
    if not len(model.leaks):
        return _run_forward(model, prefixes, multiply)
    leaks = prefixes.graph.add_constant(np.pad(model.leaks, [(0, 2), (0, 0)]))
    return _run_forward(model, prefixes, lambda state, symbol: multiply(state, symbol) + leaks.take(symbol))


def _build_dense_product(transitions: Array, prefixes: Prefixes) -> Transition:
    state_count = transitions.shape[1]
    prefixes.require_row_width(state_count**2)
    matrices = prefixes.graph.add_constant(transitions)
    return lambda state, symbol: (state.unsqueeze(1) @ matrices.take(symbol)).reshape(-1, state_count)


def _build_sparse_product(transitions: Array, prefixes: Prefixes) -> Transition:
    """Each symbol has a list of arcs, padded with arcs of weight 0."""
    symbol_count, state_count, _ = transitions.shape
    flat = transitions.reshape(symbol_count, -1)
    arc_count = max(int(np.count_nonzero(flat, axis=1).max()), 1)
    arcs = np.argsort(flat == 0, axis=1, kind="stable")[:, :arc_count]
    prefixes.require_row_width(2 * arc_count)
    sources = prefixes.graph.add_constant(arcs // state_count, "int32")
    targets = prefixes.graph.add_constant(arcs % state_count, "int32")
    weights = prefixes.graph.add_constant(np.take_along_axis(flat, arcs, axis=1))
    # GPU summation order is nondeterministic. Accumulating in float64 keeps the float32 result stable.
    zeros = prefixes.fill_rows(state_count, 0, "float64")

    def multiply(state: Tensor, symbol: Tensor) -> Tensor:
        contributions = state.take_along_rows(sources.take(symbol)) * weights.take(symbol)
        return zeros.put_along_rows(targets.take(symbol), contributions.astype("float64"), "add").astype(
            "float32"
        )

    return multiply


def _run_forward(
    model: HiddenMarkov | Automaton, prefixes: Prefixes, transition: Transition, padding: int = 0
) -> Tensor:
    """Return the next-symbol distribution. State vectors have `padding` extra entries, which stay 0."""
    graph = prefixes.graph
    vocabulary = model.vocabulary
    # Where the state vanishes, the symbol is read from the restart state, as after an unknown symbol.
    # Padding makes every state vanish, and so its entry is the start state.
    recovery_prefixes = Corpus.from_sequences(
        [*([vocabulary.unk_id, symbol_id] for symbol_id in range(len(vocabulary))), [], [vocabulary.unk_id]]
    )
    recovered_table = np.pad(model.compute_state_vectors(recovery_prefixes), [(0, 0), (0, padding)])
    recovered = graph.add_constant(recovered_table)
    mass = graph.add_constant(model.arrays["mass"][:, None]) if model.needs_positive_mass else None

    def advance(offsets: Tensor, state: Tensor) -> list[Tensor]:
        symbols = prefixes.read_symbols(offsets)
        for step in range(_STEPS_PER_ITERATION):
            symbol = symbols.take(step, axis=1)
            state = transition(state, symbol)
            magnitudes = state.apply("Abs") if model.has_negative_weights else state
            norm = magnitudes.sum_rows(model.state_count + padding)
            is_valid = (norm > _MIN_NORM) & (norm < _MAX_NORM)
            if mass is not None:
                is_valid &= state @ mass > 0
            state = _prune_state(model, where(is_valid, state / norm, recovered.take(symbol)))
        return [state]

    initial = prefixes.tile_row(recovered_table[vocabulary.eos_id])
    (state,) = prefixes.scan(advance, [initial], _STEPS_PER_ITERATION)
    prefixes.require_row_width(vocabulary.output_size)
    scores = (state @ np.pad(model.readout, [(0, padding), (0, 0)])).apply("Relu")
    total = scores.sum_rows(vocabulary.output_size)
    rows = scores * ((1 - PROB_FLOOR) / total) + PROB_FLOOR / vocabulary.output_size
    return where((total > _MIN_NORM / 2) & (total < _MAX_NORM / 2), rows, 1 / vocabulary.output_size)


def _prune_state(model: HiddenMarkov | Automaton, state: Tensor) -> Tensor:
    if model.has_negative_weights:
        return where(state.apply("Abs") > model.skip_threshold, state, 0)
    return state.apply("ThresholdedRelu", alpha=model.skip_threshold)
