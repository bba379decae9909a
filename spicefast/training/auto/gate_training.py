"""Fit a mixture's gate on held-out sequences."""

from collections.abc import Sequence

import numpy as np

from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast.parallel.threads import Pool
from spicefast.predictors import mixture
from spicefast.predictors.base import Predictor, iter_probability_blocks
from spicefast.training.adam import minimize_with_adam
from spicefast.training.splitting.folds import split_positions_in_two
from spicefast_kernels import Array, gate
from spicefast_kernels.gate import GateExamples

_HIDDEN_UNITS = 16
_BATCH_SIZE = 512
_MAX_STEPS = 600
_LEARNING_RATE = 0.02
# A shorter schedule, which is sufficient for comparing mixtures.
_QUICK_BATCH_SIZE = 192
_QUICK_STEPS = 150
# The L2 penalties that are tried, relative to the log-likelihood summed over all positions.
_L2_PENALTIES = (15.0, 150.0)
_EM_STEPS = 12
_CONFIDENCE_EXPONENT = 1.5
_DOMINANT_WEIGHT = 0.7


def find_target_columns(targets: Array, ids: Array) -> Array:
    """Return the column in which each row of `ids` holds its target, or -1."""
    match = ids == targets[:, None]
    return np.where(match.any(axis=1), match.argmax(axis=1), -1)


def build_gate_data(rows: Array, target_columns: Array, target_probs: Array, lengths: Array) -> GateExamples:
    """`rows[m]` holds member `m`'s probability rows, and `target_columns` the target's column in each row."""
    ids, member_probs = mixture.select_gate_candidates(rows)
    return GateExamples(member_probs, lengths, find_target_columns(target_columns, ids), target_probs)


def collect_gate_data(members: Sequence[Predictor], valid: Corpus, threads: int) -> GateExamples:
    def process_part(part: Corpus) -> list[GateExamples]:
        min_prefix_lengths = zero_prefix_lengths(part)
        targets = build_targets(part, members[0].vocabulary.eos_id)
        results = []
        lengths = compute_prefix_lengths(part, min_prefix_lengths)
        for blocks in zip(
            *(iter_probability_blocks(member, part, min_prefix_lengths) for member in members), strict=True
        ):
            span = blocks[0][0]
            rows = np.array([block for _, block in blocks])
            target_probs = np.column_stack([block[np.arange(len(block)), targets[span]] for block in rows])
            results.append(build_gate_data(rows, targets[span], target_probs, lengths[span]))
        return results

    with Pool(threads) as pool:
        batches = [
            batch for results in pool.run(process_part, valid.split_by_size(8192)) for batch in results
        ]
    return GateExamples(*map(np.concatenate, zip(*batches, strict=True)))


def estimate_mixture_loss(data: GateExamples) -> float:
    """Estimate the loss on unseen data in nats per position, with the better of a gate and fixed weights."""
    return min(_fit_fixed_weights(data)[1], _GateFitter(data).cross_validate(_L2_PENALTIES[0]))


def fit_gate(data: GateExamples) -> dict[str, Array]:
    """Return the arrays of a `Mixture`. They are fixed weights, if a gate would only fit noise."""
    fitter = _GateFitter(data)
    (weights, fixed_loss) = _fit_fixed_weights(data)
    loss, l2_penalty = min((fitter.cross_validate(l2_penalty), l2_penalty) for l2_penalty in _L2_PENALTIES)
    if fixed_loss < loss:
        return mixture.build_fixed_gate(weights)
    rows = np.arange(len(data.target_columns))
    gate_weights = fitter.fit(
        rows, l2_penalty, min(max(len(rows) // 32, _QUICK_STEPS), _MAX_STEPS), _BATCH_SIZE
    )
    return {name: as_readonly(array) for name, array in fitter.build_arrays(gate_weights).items()}


def _fit_fixed_weights(data: GateExamples) -> tuple[Array, float]:
    """Return the weights after a few EM steps from equal weights, and their loss with Akaike's penalty."""
    probs = data.target_probs.T.astype(np.float64, order="C") + 1e-30
    weights = np.full((len(probs), 1), 1 / len(probs))
    for _ in range(_EM_STEPS):
        weights *= (probs / (probs * weights).sum(axis=0)).mean(axis=1, keepdims=True)
    return weights[:, 0], float(len(probs) - 1 - np.log((probs * weights).sum(axis=0)).sum()) / probs.shape[1]


def shrink_gate_toward_member(arrays: dict[str, Array], member: int, fraction: float) -> dict[str, Array]:
    """Return a gate that is about `fraction` of the way from the gate `arrays` to `member` alone."""
    output_weights = arrays["second"] * (1 - fraction)
    # The last feature is the constant.
    output_weights[-1, member] += np.log1p(fraction / (1 - fraction) * output_weights.shape[1] / 2)
    return {**arrays, "second": as_readonly(output_weights)}


def favour_when_confident(arrays: dict[str, Array], member: int, data: GateExamples) -> dict[str, Array]:
    """Return a gate that multiplies `member`'s weight by a power of 1 / (1 - its top probability).

    A gate that already gives it most of the weight is returned as it is.
    """
    weights, _ = mixture.apply_gate(mixture.to_kernel_gate(arrays), data.member_probs, data.lengths)
    if weights[:, member].mean() >= _DOMINANT_WEIGHT:
        return arrays
    feature = gate.get_uncertainty_feature(member)
    row = arrays["first"].shape[1] + feature
    output_weights = arrays["second"].copy()
    # A gate of fixed weights scales every feature to 0.
    scale = arrays["scale"].copy()
    scale[feature] = scale[feature] or 1
    output_weights[row, member] -= _CONFIDENCE_EXPONENT / scale[feature]
    # The last feature is the constant. The weight stays as it was at a top probability of one half.
    output_weights[-1, member] -= _CONFIDENCE_EXPONENT * (arrays["centre"][feature] - np.log(0.5))
    return {**arrays, "scale": as_readonly(scale), "second": as_readonly(output_weights)}


class _GateFitter:
    def __init__(self, data: GateExamples) -> None:
        features = mixture.compute_gate_features(data.member_probs, data.lengths)
        centre = features.mean(axis=0)
        scale = 1 / (features.std(axis=0) + 0.05)
        centre[-1] = 0
        scale[-1] = 1
        self._scaling = {"centre": centre, "scale": scale}
        self._data = data
        self._feature_count = features.shape[1]
        self._member_count = data.target_probs.shape[1]

    def _unpack_weights(self, parameters: Array) -> tuple[Array, Array]:
        hidden_weights, output_weights = np.split(parameters, [self._feature_count * _HIDDEN_UNITS])
        return hidden_weights.reshape(self._feature_count, _HIDDEN_UNITS), output_weights.reshape(
            -1, 2 * self._member_count
        )

    def cross_validate(self, l2_penalty: float) -> float:
        fold_rows = split_positions_in_two(self._data.lengths)
        fits = (self.fit(rows, l2_penalty, _QUICK_STEPS, _QUICK_BATCH_SIZE) for rows in fold_rows[::-1])
        return sum(map(self.compute_loss, fold_rows, fits)) / len(self._data.lengths)

    def fit(self, rows: Array, l2_penalty: float, steps: int, batch: int) -> tuple[Array, Array]:
        """Start from equal weights."""
        rng = np.random.default_rng(0)
        batch_size = min(len(rows), batch)
        parameters = np.zeros(
            self._feature_count * _HIDDEN_UNITS
            + (_HIDDEN_UNITS + self._feature_count) * 2 * self._member_count
        )
        weights = self._unpack_weights(parameters)
        weight_decay = np.full_like(parameters, l2_penalty / max(len(rows), 1))
        weights[0][:] = rng.normal(0, self._feature_count**-0.5 / 2, weights[0].shape)
        # The members' biases (the weights of the constant feature) are only weakly regularised.
        self._unpack_weights(weight_decay)[1][-1, : self._member_count] *= 0.01

        def compute_gradient() -> Array:
            total = np.zeros_like(parameters)
            self._add_gradient(
                rows[rng.integers(len(rows), size=batch_size)], weights, self._unpack_weights(total)
            )
            return np.asarray(total / batch_size + parameters * weight_decay)

        minimize_with_adam(parameters, compute_gradient, steps if batch_size else 0, _LEARNING_RATE)
        return weights

    def compute_loss(self, rows: Array, weights: tuple[Array, Array]) -> float:
        return self._add_gradient(rows, weights, (np.zeros_like(weights[0]), np.zeros_like(weights[1])))

    def build_arrays(self, weights: tuple[Array, Array]) -> dict[str, Array]:
        return {**self._scaling, "first": weights[0], "second": weights[1]}

    def _add_gradient(
        self, rows: Array, weights: tuple[Array, Array], gradient: tuple[Array, Array]
    ) -> float:
        return gate.add_gradient(
            rows, self._data, mixture.to_kernel_gate(self.build_arrays(weights)), *gradient
        )
