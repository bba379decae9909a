"""Models whose state is a vector of weights: `spectral`, `hmm` and `auto`'s automata."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.prefixes import argsort_by_length, count_rows, zero_prefix_lengths
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.states import States
from spicefast.validation import check_elements, check_finite, check_range, check_setting, check_shape
from spicefast_kernels import Array
from spicefast_kernels.automaton import batched_forward
from spicefast_kernels.automaton.forward import (
    START_MARKER,
    Arcs,
    PaddedAutomaton,
    pad_emissions,
    pad_rows,
    run_forward_pass,
)

_DEFAULT_SKIP_THRESHOLD = 1e-12
# A symbol leaks only into this many of its most probable states. Otherwise an unusual sequence would keep
# every state active.
_MAX_LEAK_STATES = 24
# One arc of a sparse row costs as much as this many entries of a dense row in SIMD.
_ENTRIES_PER_ARC = 12


class _StateModel(ArrayModel):
    """Each step skips the states whose fraction of the total weight is below the setting `skips_below`."""

    @abstractmethod
    def _build_automaton(self) -> PaddedAutomaton: ...

    @abstractmethod
    def _build_spans(self) -> Array:
        """Return the `spans` that `run_forward_pass` takes."""

    def _build_arcs(self) -> Arcs:
        """By default, there are none."""
        return Arcs(
            indptr=np.empty((0, 0), np.int32),
            columns=np.empty(0, np.uint32),
            values=np.empty(0, np.float32),
            leaks=pad_rows(np.empty((0, 0))),
        )

    @cached_property
    def _automaton(self) -> PaddedAutomaton:
        return PaddedAutomaton(*map(as_readonly, self._build_automaton()))

    @cached_property
    def _spans(self) -> Array:
        return as_readonly(self._build_spans())

    @cached_property
    def _arcs(self) -> Arcs:
        return self._build_arcs()

    @property
    def is_sparse(self) -> bool:
        return bool(len(self._arcs.indptr))

    @cached_property
    def skip_threshold(self) -> float:
        return float(self.settings.get("skips_below", _DEFAULT_SKIP_THRESHOLD))

    @property
    def state_count(self) -> int:
        return int(self.arrays["transitions"].shape[-1])

    @property
    def readout(self) -> Array:
        """(states, outputs): `state_vector @ readout` gives the scores of the next symbols."""
        return self._automaton.readout[:, : self.vocabulary.output_size]

    @cached_property
    def needs_positive_mass(self) -> bool:
        """Whether a state that gives its prefix a weight of at most 0 is discarded."""
        return bool(self.settings.get("recover"))

    @cached_property
    def has_negative_weights(self) -> bool:
        return any(array.min(initial=0) < 0 for array in self.arrays.values())

    def compute_state_vectors(self, batch: Corpus) -> Array:
        """Return (sequences, states): the weight of every state after each sequence."""
        automaton = self._automaton
        states = self.compute_states(batch, batch.lengths)
        vectors = np.zeros((len(batch), self.state_count), np.float32)
        for vector, symbol, span_weights in zip(
            vectors, states["last_symbols"], states["weights"], strict=True
        ):
            if symbol < 0:
                vector[:] = (automaton.start if symbol == START_MARKER else automaton.restart)[
                    : self.state_count
                ]
            else:
                low, high = self._spans[symbol]
                vector[low:high] = span_weights[: high - low]
        return vectors

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        return self._run_forward(batch, first, None, keep=False)[0]

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        return self._run_forward(batch, first, origin, keep=True)[1]

    def predict_proba(self, states: States) -> Array:
        empty_batch = Corpus.unchecked(np.empty(0, np.int32), np.zeros(len(states) + 1, np.int64), 0)
        return self._run_forward(empty_batch, zero_prefix_lengths(empty_batch), states, keep=False)[0]

    @cached_property
    def _max_span_width(self) -> int:
        return int(np.diff(self._spans).max(initial=0))

    @cached_property
    def _empty_states(self) -> States:
        return self._allocate_states(0)

    def _allocate_states(self, row_count: int) -> States:
        return States(
            last_symbols=np.empty(row_count, np.int32),
            weights=np.zeros((row_count, self._max_span_width), np.float32),
        )

    def _run_forward(
        self, batch: Corpus, first: Array, origin: States | None, keep: bool
    ) -> tuple[Array, States]:
        """Return (probabilities, states). With `keep` the first is empty, and otherwise the second."""
        row_count = count_rows(batch, first, self.vocabulary)
        out = np.empty((0 if keep else row_count, self.vocabulary.output_size), np.float32)
        output_states = self._allocate_states(row_count) if keep else self._empty_states
        initial_states = self._empty_states if origin is None else origin
        run_forward_pass(
            batch.symbols,
            batch.offsets,
            first,
            self._automaton[:],
            self._arcs[:],
            self._spans,
            not self.needs_positive_mass,
            self.skip_threshold,
            initial_states["last_symbols"],
            initial_states["weights"],
            output_states["last_symbols"],
            output_states["weights"],
            out,
        )
        return out, output_states


class Automaton(_StateModel):
    """The weight of a complete sequence is `start @ transitions[a] @ ... @ transitions[z] @ stop`.

    With the setting `leak`, each symbol is also read from `restart` with that weight. That smooths a sparse
    automaton, so that it can process a sequence for which it has no arcs.
    """

    KIND = "automaton"
    ARRAYS: ClassVar = dict.fromkeys(("start", "transitions", "readout", "mass", "restart"), "<f4")

    @property
    def start(self) -> Array:
        return self.arrays["start"]

    @property
    def transitions(self) -> Array:
        """(alphabet, rank, rank), in the order of `vocabulary.labels`."""
        return self.arrays["transitions"]

    @property
    def stop(self) -> Array:
        return self.arrays["readout"][:, -1]

    @property
    def prefix_stop(self) -> Array:
        """Used instead of `stop`, gives the total weight of all sequences that begin with a prefix."""
        return self.arrays["mass"]

    def _build_automaton(self) -> PaddedAutomaton:
        padded = {name: pad_rows(array) for name, array in self.arrays.items()}
        return PaddedAutomaton(emissions=pad_rows(np.ones((1, len(self.start)))), **padded)

    def _build_spans(self) -> Array:
        return np.tile(np.array([0, len(self.start)], np.int64), (len(self.transitions), 1))

    @cached_property
    def leaks(self) -> Array:
        """(alphabet, rank): what each symbol adds to the state. It has no rows without the setting `leak`."""
        if not (leak := self.settings.get("leak")):
            return np.empty((0, 0), np.float32)
        leaks = np.einsum("i,aij->aj", self.arrays["restart"] * leak, self.transitions)
        return np.asarray(leaks * (leaks >= np.sort(leaks, axis=1)[:, -_MAX_LEAK_STATES:][:, :1]))

    def _build_arcs(self) -> Arcs:
        transitions = self.transitions
        empty_arcs = super()._build_arcs()
        if not self.settings.get("leak"):
            return empty_arcs
        leaks = pad_rows(self.leaks)
        if np.count_nonzero(transitions) * _ENTRIES_PER_ARC > transitions.size:
            return empty_arcs._replace(leaks=leaks)
        counts = np.pad(np.count_nonzero(transitions, axis=2), [(0, 0), (1, 0)])
        indptr = counts.cumsum(dtype=np.int32).reshape(counts.shape)
        columns = np.nonzero(transitions)[2]
        return Arcs(
            indptr,
            np.pad(columns.astype(np.uint32), (0, 8)),
            pad_rows(transitions[transitions != 0]),
            leaks,
        )

    def validate(self) -> Self:
        rank = len(self.start)
        alphabet_size = len(self.vocabulary)
        shapes = {
            "start": (rank,),
            "transitions": (alphabet_size, rank, rank),
            "readout": (rank, alphabet_size + 1),
            "mass": (rank,),
            "restart": (rank,),
        }
        for name, shape in shapes.items():
            check_shape(name, self.arrays[name], shape)
            check_finite(name, self.arrays[name])
        recover = self.settings["recover"]
        check_setting("recover", recover, isinstance(recover, bool), "be a boolean")
        check_setting("skips_below", self.skip_threshold, 0 <= self.skip_threshold < 1, "be in [0, 1)")
        leak = self.settings.get("leak", 0)
        check_setting("leak", leak, 0 <= leak < 1, "be in [0, 1)")
        return self


class HiddenMarkov(_StateModel):
    """Output `a`, END included, is emitted only by the states from `spans[a, 0]` to `spans[a, 1]`.

    The `j`th of those emits it with probability `emissions[a, j]`. The last state emits nothing and
    is the initial state. `occupancy` is the fraction of time spent in each state.
    """

    KIND = "hmm"
    ARRAYS: ClassVar = {"transitions": "<f4", "emissions": "<f4", "spans": "<i8", "occupancy": "<f4"}

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        if self._should_use_batched_forward(batch, first):
            return self.predict_proba(self.compute_states(batch, first))
        return super().probabilities(batch, first)

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        if origin is not None or not self._should_use_batched_forward(batch, first):
            return super().compute_states(batch, first, origin)
        states = self._allocate_states(len(batch))
        model = self._arcs_by_target
        assert model is not None
        batched_forward.compute_final_states(
            batch.symbols,
            batch.offsets,
            argsort_by_length(batch),
            model,
            self.skip_threshold,
            states["last_symbols"],
            states["weights"],
        )
        fallback_rows = np.flatnonzero(states["last_symbols"] < 0)
        states.put(fallback_rows, super().compute_states(batch.take(fallback_rows), first[fallback_rows]))
        return states

    def _should_use_batched_forward(self, batch: Corpus, first: Array) -> bool:
        if len(batch) < batched_forward.LANES or not self._arcs_by_target:
            return False
        # A few long sequences would leave most SIMD lanes idle.
        has_balanced_lengths = int(batch.lengths.max()) * batched_forward.LANES <= 4 * len(batch.symbols)
        return has_balanced_lengths and count_rows(batch, first, self.vocabulary) == len(batch)

    @cached_property
    def _arcs_by_target(self) -> batched_forward.ArcsByTarget | None:
        """None if each state is tied to one symbol."""
        (transitions,) = self._automaton.transitions
        state_count = len(transitions) - 1
        if not len(self._spans) or (self._spans != (0, state_count)).any():
            return None
        targets, sources = np.nonzero(transitions[:, :state_count].T)
        return batched_forward.ArcsByTarget(
            indptr=np.searchsorted(targets, np.arange(state_count + 1)),
            sources=sources.astype(np.int32),
            probs=transitions[sources, targets],
            emissions=np.pad(self._automaton.emissions[:-1], [(0, 1), (0, 0)]),
        )

    def _build_spans(self) -> Array:
        return self.arrays["spans"][:-1]

    def _build_automaton(self) -> PaddedAutomaton:
        transitions = self.arrays["transitions"]
        emissions = self.arrays["emissions"]
        spans = self.arrays["spans"]
        readout = np.empty((len(transitions), len(spans)), np.float32)
        for low, high in np.unique(spans, axis=0):
            outputs = (spans == (low, high)).all(axis=1)
            readout[:, outputs] = np.einsum(
                "ij,aj->ia", transitions[:, low:high], emissions[outputs, : high - low]
            )
        start = np.zeros(len(transitions))
        start[-1] = 1
        return PaddedAutomaton(
            start=pad_rows(start),
            transitions=pad_rows(transitions[None]),
            emissions=pad_emissions(emissions, spans),
            readout=pad_rows(readout),
            mass=pad_rows(np.ones(len(transitions))),
            restart=pad_rows(self.arrays["occupancy"]),
        )

    def validate(self) -> Self:
        arrays = self.arrays
        output_size = self.vocabulary.output_size
        check_shape("occupancy", arrays["occupancy"], (None,))
        state_count = len(arrays["occupancy"])
        check_shape("transitions", arrays["transitions"], (state_count, state_count))
        check_shape("spans", arrays["spans"], (output_size, 2))
        check_range("spans", arrays["spans"], 0, state_count - 1)
        span_widths = np.diff(arrays["spans"]).ravel()
        check_elements("spans", span_widths, span_widths > 0, "have positive widths")
        check_shape("emissions", arrays["emissions"], (output_size, span_widths.max()))
        for name in "transitions", "emissions", "occupancy":
            check_range(name, arrays[name], 0, 1.001)
        check_setting("skips_below", self.skip_threshold, 0 <= self.skip_threshold < 1, "be in [0, 1)")
        return self
