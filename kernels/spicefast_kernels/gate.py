"""Mix the distributions of several models, with weights that depend on their predictions.

`member_probs` is (rows, candidates, members): each member's probability for each candidate symbol of a row.
A `Gate` has these float32 arrays:

centre, scale: (features,), which standardise the features.
hidden_weights: (features, units), to a tanh layer.
output_weights: (units + features, 2 * members), from that layer and the features. The outputs are each
    member's weight in the mean, and an exponent by which it shifts probability among the candidates.

One row has too few values to vectorise, so rows are processed in blocks, with one row per SIMD lane.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.simd import exp, load, log, maximum, minimum, store
from spicefast_kernels.topk import fill_top_k

MAX_CANDIDATES = 10
_LANES = 16
# Rows x outputs that are mixed at a time, so that they stay in the cache.
_BLOCK_ELEMENTS = 1 << 13
LOG_EPSILON = 1e-4
EXPONENT_SCALE = 0.3
# Features are clipped, so that a prefix unlike any in the validation data cannot push the gate to an extreme.
FEATURE_CLIP = 5.0


class _Block(NamedTuple):
    """Each array has a column for each row of the block."""

    probs: Array
    """`member_probs`, flattened, and then the prefix's length."""
    inputs: Array
    """The hidden units, and then `features`, which is a view of it."""
    features: Array
    outputs: Array
    """The members' weights, and then their exponents."""
    means: Array
    fractions: Array
    """Each candidate's fraction of the sum of `means`, after the exponents are applied."""
    logs: Array


class Gate(NamedTuple):
    """The module's docstring describes the arrays."""

    centre: Array
    scale: Array
    hidden_weights: Array
    output_weights: Array


class GateExamples(NamedTuple):
    """`add_gradient` describes the arrays."""

    member_probs: Array
    lengths: Array
    target_columns: Array
    target_probs: Array


def count_gate_features(member_count: int) -> int:
    return 3 * member_count + member_count * (member_count + 1) // 2 + 2


def get_uncertainty_feature(member: int) -> int:
    """Return the index of the feature that holds ln(1 - `member`'s top probability)."""
    return 3 * member + member * (member + 1) // 2 + 1


@inline
def _load_row(array: Array, i: int) -> Any:
    return load(array, i * _LANES, _LANES)


@inline
def _store_row(array: Array, i: int, vector: Any) -> None:
    store(array, i * _LANES, vector)


@kernel
def _allocate_lanes(size: int) -> Array:
    return np.zeros((size, _LANES), np.float32)


@kernel
def _allocate_block(member_probs: Array, feature_count: int, unit_count: int) -> _Block:
    _, candidate_count, member_count = member_probs.shape
    probs = _allocate_lanes(candidate_count * member_count + 1)
    inputs = _allocate_lanes(unit_count + feature_count)
    outputs = _allocate_lanes(2 * member_count)
    means = _allocate_lanes(candidate_count)
    return _Block(probs, inputs, inputs[unit_count:], outputs, means, means.copy(), probs.copy())


@kernel
def _compute_features(member_probs: Array, lengths: Array, rows: Array, block: _Block) -> None:
    """Load `rows` into `block`, and compute their features.

    These are each member's confidence, the agreement of each pair, the prefix's length, and a constant.
    """
    (_, candidate_count, member_count) = member_probs.shape
    probs = block.probs
    out = block.features
    for lane, r in enumerate(rows):
        for c in range(candidate_count):
            for m in range(member_count):
                probs[c * member_count + m, lane] = member_probs[r, c, m]
        probs[-1, lane] = lengths[r]
    feature = 0
    length = _load_row(probs, candidate_count * member_count)
    zero = length * 0
    for m in range(member_count):
        top_prob = total = zero
        for c in range(candidate_count):
            top_prob = maximum(top_prob, _load_row(probs, c * member_count + m))
            total = total + _load_row(probs, c * member_count + m)
        _store_row(out, feature, log(top_prob + LOG_EPSILON))
        _store_row(out, feature + 1, log(maximum(zero + 1 - top_prob + 0.001, LOG_EPSILON)))
        _store_row(out, feature + 2, log(maximum(zero + 1 - total + 0.001, LOG_EPSILON)))
        feature += 3
        for other in range(m + 1):
            overlap = zero + LOG_EPSILON
            for c in range(candidate_count):
                overlap = overlap + _load_row(probs, c * member_count + m) * _load_row(
                    probs, c * member_count + other
                )
            _store_row(out, feature, log(overlap))
            feature += 1
    _store_row(out, feature, log(length + 1))
    _store_row(out, feature + 1, zero + 1)


@kernel
def _apply_softmax(values: Array) -> None:
    max_value = _load_row(values, 0)
    for j in range(len(values)):
        max_value = maximum(max_value, _load_row(values, j))
    total = max_value * 0
    for j in range(len(values)):
        _store_row(values, j, exp(_load_row(values, j) - max_value))
        total = total + _load_row(values, j)
    for j in range(len(values)):
        _store_row(values, j, _load_row(values, j) / total)


@kernel
def _apply_weights(inputs: Array, weights: Array, out: Array) -> None:
    for j in range(len(out)):
        total = _load_row(inputs, 0) * weights[0, j]
        for i in range(1, len(inputs)):
            total = total + _load_row(inputs, i) * weights[i, j]
        _store_row(out, j, total)


@kernel
def _apply_gate(gate: Gate, block: _Block) -> None:
    """Run `gate` on the features of `block`, and fill its other arrays."""
    centre = gate.centre
    scale = gate.scale
    hidden_weights = gate.hidden_weights
    output_weights = gate.output_weights
    probs = block.probs
    inputs = block.inputs
    features = block.features
    outputs = block.outputs
    means = block.means
    fractions = block.fractions
    logs = block.logs
    unit_count = hidden_weights.shape[1]
    member_count = len(outputs) // 2
    for i in range(len(features)):
        _store_row(
            features,
            i,
            minimum(maximum((_load_row(features, i) - centre[i]) * scale[i], -FEATURE_CLIP), FEATURE_CLIP),
        )
    _apply_weights(features, hidden_weights, inputs[:unit_count])
    for j in range(unit_count):
        exp_2x = exp(_load_row(inputs, j) * 2)
        _store_row(inputs, j, (exp_2x - 1) / (exp_2x + 1))
    _apply_weights(inputs, output_weights, outputs)
    _apply_softmax(outputs[:member_count])
    for c in range(len(means)):
        shift = _load_row(probs, 0) * 0
        mean = shift + 1e-30
        for m in range(member_count):
            index = c * member_count + m
            _store_row(logs, index, log(_load_row(probs, index) + LOG_EPSILON) * EXPONENT_SCALE)
            mean = mean + _load_row(outputs, m) * _load_row(probs, index)
            shift = shift + _load_row(outputs, member_count + m) * _load_row(logs, index)
        _store_row(means, c, mean)
        _store_row(fractions, c, log(mean) + shift)
    _apply_softmax(fractions)


@kernel
def gather_candidate_probs(rows: Any, start: int, ids: Array, member_probs: Array) -> None:
    """Write each member's probabilities for the candidates, for the rows from `start`.

    rows: one (all rows, outputs) array per member, as a tuple or a 3-D array.
    ids: (n, candidates), the candidates' symbol ids.
    member_probs: (at least n, candidates, members), receives the probabilities.
    """
    for m in range(member_probs.shape[2]):
        member_rows = rows[m]
        for r in range(len(ids)):
            for c in range(ids.shape[1]):
                member_probs[r, c, m] = member_rows[start + r, np.uint32(ids[r, c])]


@kernel
def fill_features(member_probs: Array, lengths: Array, out: Array) -> None:
    """Write the gate's features, before standardisation.

    member_probs: (rows, candidates, members).
    lengths: (rows,), the length of each prefix.
    out: (rows, features), receives the features.
    """
    block = _allocate_block(member_probs, out.shape[1], 0)
    rows = np.arange(len(out))
    for start in range(0, len(rows), _LANES):
        _compute_features(member_probs, lengths, rows[start : start + _LANES], block)
        for r in rows[start : start + _LANES]:
            for i in range(out.shape[1]):
                out[r, i] = block.features[i, r - start]


@kernel
def fill_mixture(member_probs: Array, lengths: Array, gate: Gate, weights: Array, final_probs: Array) -> None:
    """Write the members' weights and the candidates' final probabilities.

    member_probs: (at least rows, candidates, members).
    lengths: (at least rows,), the length of each prefix.
    gate: see the module's docstring.
    weights: (at least rows, members), receives the weights.
    final_probs: (rows, candidates), receives the probabilities.
    """
    block = _allocate_block(member_probs, *gate.hidden_weights.shape)
    rows = np.arange(len(final_probs))
    outputs = block.outputs
    means = block.means
    fractions = block.fractions
    for start in range(0, len(rows), _LANES):
        _compute_features(member_probs, lengths, rows[start : start + _LANES], block)
        _apply_gate(gate, block)
        for lane in range(min(len(rows) - start, _LANES)):
            mass = np.float32(0)
            for m in range(weights.shape[1]):
                weights[start + lane, m] = outputs[m, lane]
            for c in range(len(fractions)):
                mass += means[c, lane]
            for c in range(len(fractions)):
                final_probs[start + lane, c] = fractions[c, lane] * mass


@kernel
def _fill_weighted_sum(rows: tuple[Array, ...], start: int, weights: Array, out: Array) -> None:
    """Write the weighted sum of the members' rows from `start` on."""
    output_count = out.shape[1]
    flat = out.reshape(-1)
    for m in range(weights.shape[1]):
        member_rows = rows[m][start : start + len(out)].reshape(-1)
        for r in range(len(out)):
            weight = weights[r, m]
            row_start = np.uint64(r * output_count)
            for j in range(row_start, row_start + np.uint64(output_count)):
                flat[j] = weight * member_rows[j] + (flat[j] if m else np.float32(0))


@kernel
def mix_distributions(
    rows: tuple[Array, ...], lengths: Array, packed_gate: Packed, fixed_weights: Array, out: Array
) -> None:
    """Write the mixture of the distributions of two or more members.

    rows: one (n, outputs) array per member. Extra arrays are ignored, so that the caller can pad the tuple
        and few tuple lengths need compiling.
    lengths: (n,), the length of each prefix.
    packed_gate: see the module's docstring.
    fixed_weights: (members,), for a weighted mean that bypasses the gate, or empty.
    out: (n, outputs), receives the mixture.
    """
    gate = Gate(*packed_gate)
    member_count = gate.output_weights.shape[1] // 2
    candidate_count = min(MAX_CANDIDATES, out.shape[1])
    block_size = min(max(_BLOCK_ELEMENTS // out.shape[1] // _LANES, 1) * _LANES, max(len(out), 1))
    ids = np.empty((block_size, candidate_count), np.int32)
    final_probs = np.empty((block_size, candidate_count), np.float32)
    member_probs = np.empty((block_size, candidate_count, member_count), np.float32)
    weights = np.empty((block_size, member_count), np.float32)
    for start in range(0, len(out), block_size):
        block = out[start : start + block_size]
        n = len(block)
        flat = block.reshape(-1)
        if len(fixed_weights):
            for r in range(n):
                for m in range(member_count):
                    weights[r, m] = fixed_weights[m]
            _fill_weighted_sum(rows, start, weights, block)
            continue
        first_member_rows = rows[0][start : start + n].reshape(-1)
        for m in range(1, member_count):
            member_rows = rows[m][start : start + n].reshape(-1)
            for j in range(len(flat)):
                flat[j] = (flat[j] if m > 1 else first_member_rows[j]) + member_rows[j]
        fill_top_k(block, ids[:n], final_probs[:n])
        gather_candidate_probs(rows, start, ids[:n], member_probs)
        fill_mixture(member_probs, lengths[start:], gate, weights, final_probs[:n])
        _fill_weighted_sum(rows, start, weights, block)
        for r in range(n):
            for c in range(candidate_count):
                block[r, np.uint32(ids[r, c])] = final_probs[r, c]


@kernel
def add_gradient(
    rows: Array,
    examples: GateExamples,
    gate: Gate,
    hidden_weight_grads: Array,
    output_weight_grads: Array,
) -> float:
    """Return the negative log-likelihood of `rows`, and add its gradient to the last two arrays.

    rows: (batch,), indices into `examples`.
    examples: member_probs (n, candidates, members), the prefixes' lengths (n,), the target's index among
        the candidates or -1 (n,), and each member's probability for the target (n, members).
    gate: see the module's docstring.
    hidden_weight_grads, output_weight_grads: shaped like the gate's `hidden_weights` and `output_weights`.
    """
    member_probs = examples.member_probs
    lengths = examples.lengths
    target_columns = examples.target_columns
    target_probs = examples.target_probs
    output_weights = gate.output_weights
    member_count = member_probs.shape[2]
    unit_count = gate.hidden_weights.shape[1]
    block = _allocate_block(member_probs, *gate.hidden_weights.shape)
    inputs = block.inputs
    features = block.features
    outputs = block.outputs
    means = block.means
    fractions = block.fractions
    logs = block.logs
    output_grads = np.empty(2 * member_count)
    hidden_grads = np.empty(unit_count)
    loss = 0.0
    for n, r in enumerate(rows):
        lane = n % _LANES
        if lane == 0:
            _compute_features(member_probs, lengths, rows[n : n + _LANES], block)
            _apply_gate(gate, block)
        output_grads[:] = 0
        if target_columns[r] < 0:
            probability = 1e-30
            for m in range(member_count):
                probability += outputs[m, lane] * target_probs[r, m]
            for m in range(member_count):
                output_grads[m] = -target_probs[r, m] / probability
        else:
            mass = 0.0
            for c in range(len(fractions)):
                mass += means[c, lane]
            probability = fractions[target_columns[r], lane] * mass + 1e-30
            for c in range(len(fractions)):
                error = np.float64(fractions[c, lane]) - (c == target_columns[r])
                for m in range(member_count):
                    output_grads[m] += (error / means[c, lane] - 1 / mass) * member_probs[r, c, m]
                    output_grads[member_count + m] += error * logs[c * member_count + m, lane]
        loss -= np.log(probability)
        mean_grad = 0.0
        for m in range(member_count):
            mean_grad += outputs[m, lane] * output_grads[m]
        for m in range(member_count):
            output_grads[m] = outputs[m, lane] * (output_grads[m] - mean_grad)
        for i in range(len(inputs)):
            for j in range(len(output_grads)):
                output_weight_grads[i, j] += inputs[i, lane] * output_grads[j]
        for i in range(unit_count):
            hidden_grads[i] = 0
            for j in range(len(output_grads)):
                hidden_grads[i] += output_weights[i, j] * output_grads[j] * (1 - inputs[i, lane] ** 2)
        for i in range(len(features)):
            for j in range(unit_count):
                hidden_weight_grads[i, j] += features[i, lane] * hidden_grads[j]
    return loss
