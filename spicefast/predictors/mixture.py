"""A mixture of experts, with weights that depend on the prefix."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths
from spicefast.predictors.approximate_match import ApproximateMatchNGram
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import Predictor, predict_validated_rows
from spicefast.predictors.ngram import NGramModel
from spicefast.predictors.states import States
from spicefast.validation import check_invariant, check_magnitude, check_setting, check_shape
from spicefast_kernels import Array, gate, topk

# The kernel is compiled for multiples of this many members.
_EXPERT_COUNT_MULTIPLE = 6


class Mixture(ArrayModel):
    """`spicefast_kernels.gate` describes the gate.

    Each entry of `settings["voices"]` defines an expert as (member index, decay). If decay is not None, the
    member is wrapped in a `ApproximateMatchNGram` with that decay.
    """

    KIND = "mixture"
    ARRAYS: ClassVar = dict.fromkeys(("centre", "scale", "first", "second"), "<f8")

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.experts = [_build_expert(self.members[i], decay) for i, decay in self.settings["voices"]]

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in super().describe().items() if name != "voices"}

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        rows = [predict_validated_rows(expert, batch, first) for expert in self.experts]
        return self._mix_rows(
            rows, first if len(rows[0]) == len(first) else compute_prefix_lengths(batch, first)
        )

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        """A state has the prefix's length, and each expert's state as a child."""
        origins = [None] * len(self.experts) if origin is None else origin.children
        children = [
            expert.compute_states(batch, first, x) for expert, x in zip(self.experts, origins, strict=True)
        ]
        lengths = compute_prefix_lengths(batch, first, None if origin is None else origin["lengths"])
        return States(*children, lengths=lengths)

    def advance(self, states: States, symbols: Array) -> States:
        children = [
            expert.advance(x, symbols) for expert, x in zip(self.experts, states.children, strict=True)
        ]
        return States(*children, lengths=states["lengths"] + 1)

    def predict_proba(self, states: States) -> Array:
        rows = [expert.predict_proba(x) for expert, x in zip(self.experts, states.children, strict=True)]
        return self._mix_rows(rows, states["lengths"])

    @cached_property
    def fixed_weights(self) -> Array:
        """The experts' weights if the gate is a constant weighted mean, or else an empty array."""
        output_weights = self.arrays["second"]
        expert_count = len(self.experts)
        if output_weights[:-1].any() or output_weights[-1, expert_count:].any():
            return np.empty(0, np.float32)
        return apply_gate(self._gate, np.ones((1, 1, expert_count), np.float32), np.zeros(1, np.int64))[
            0
        ].ravel()

    @cached_property
    def _gate(self) -> gate.Gate:
        return to_kernel_gate(self.arrays)

    def _mix_rows(self, rows: list[Array], lengths: Array) -> Array:
        if len(rows) == 1:
            return rows[0]
        out = np.empty_like(rows[0])
        gate.mix_distributions(
            (*rows, *rows[:1] * (-len(rows) % _EXPERT_COUNT_MULTIPLE)),
            lengths,
            self._gate[:],
            self.fixed_weights,
            out,
        )
        return out

    def unwrap(self) -> Predictor:
        return self.experts[0].unwrap() if len(self.experts) == 1 else self

    def validate(self) -> Self:
        expert_count = len(self.experts)
        check_setting("voices", self.settings["voices"], expert_count, "list at least one expert")
        for index, member in enumerate(self.members):
            check_invariant(
                member.vocabulary == self.vocabulary,
                "`member{}` must have the mixture's vocabulary of {} symbols, got a different one of {}",
                index,
                len(self.vocabulary),
                len(member.vocabulary),
            )
        arrays = self.arrays
        feature_count = gate.count_gate_features(expert_count)
        check_shape("centre", arrays["centre"], (feature_count,))
        check_shape("scale", arrays["scale"], (feature_count,))
        check_shape("first", arrays["first"], (feature_count, None))
        check_shape("second", arrays["second"], (arrays["first"].shape[1] + feature_count, 2 * expert_count))
        for name, array in arrays.items():
            check_magnitude(name, array, 1e6)
        return self


def _build_expert(member: Predictor, decay: float | None) -> Predictor:
    if decay is None:
        return member
    if not (isinstance(member, NGramModel) and member.order > 1):
        actual = f"order {member.order}" if isinstance(member, NGramModel) else type(member).__name__
        raise ValueError(f"a decay in `voices` must be for an n-gram model of order 2 or more, got {actual}")
    check_setting("voices", decay, 0 < decay < 1, "have decays in (0, 1)")
    return ApproximateMatchNGram(member, decay)


def build_fixed_gate(weights: ArrayLike) -> dict[str, Array]:
    """Return the arrays of a gate that gives the same `weights` for every prefix."""
    member_count = np.size(weights)
    feature_count = gate.count_gate_features(member_count)
    shapes = {
        "centre": (feature_count,),
        "scale": (feature_count,),
        "first": (feature_count, 1),
        "second": (1 + feature_count, 2 * member_count),
    }
    arrays = {name: np.zeros(shape) for name, shape in shapes.items()}
    # The last feature is the constant.
    arrays["scale"][-1], arrays["second"][-1, :member_count] = 1, np.log(np.maximum(weights, 1e-9))
    return arrays


def select_gate_candidates(rows: Array) -> tuple[Array, Array]:
    """Return the ids with the highest summed probability, and each member's probabilities for them."""
    ids = topk.select_top_k(rows.sum(axis=0), gate.MAX_CANDIDATES)[0]
    member_probs = np.empty((*ids.shape, len(rows)), np.float32)
    gate.gather_candidate_probs(rows, 0, ids, member_probs)
    return ids, member_probs


def compute_gate_features(member_probs: Array, lengths: Array) -> Array:
    features = np.empty((len(member_probs), gate.count_gate_features(member_probs.shape[2])))
    gate.fill_features(member_probs, lengths, features)
    return features


def to_kernel_gate(arrays: Mapping[str, Array]) -> gate.Gate:
    return gate.Gate(
        centre=arrays["centre"].astype(np.float32),
        scale=arrays["scale"].astype(np.float32),
        hidden_weights=arrays["first"].astype(np.float32),
        output_weights=arrays["second"].astype(np.float32),
    )


def apply_gate(kernel_gate: gate.Gate, member_probs: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the members' weights and the candidates' mixed probabilities."""
    row_count, candidate_count, member_count = member_probs.shape
    weights = np.empty((row_count, member_count), np.float32)
    mixed_probs = np.empty((row_count, candidate_count), np.float32)
    gate.fill_mixture(member_probs, lengths, kernel_gate, weights, mixed_probs)
    return weights, mixed_probs
