"""The mixture and its gate, as in `spicefast_kernels.gate`."""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul

import numpy as np

from spicefast.engine.lowering.prefixes import Prefixes, stack_rows
from spicefast.engine.tensor import Tensor, concatenate
from spicefast.engine.top_k import select_top_k
from spicefast.predictors.mixture import Mixture
from spicefast_kernels.gate import EXPONENT_SCALE, FEATURE_CLIP, LOG_EPSILON, MAX_CANDIDATES


def lower_mixture(model: Mixture, prefixes: Prefixes, expert_rows: Sequence[Tensor]) -> Tensor:
    """`expert_rows` has each expert's probabilities, (batch, outputs)."""
    expert_count = len(expert_rows)
    if expert_count == 1:
        return expert_rows[0]
    if len(model.fixed_weights):
        weighted_rows: list[Tensor] = list(map(mul, expert_rows, model.fixed_weights))
        return reduce(add, weighted_rows)

    candidate_count = min(MAX_CANDIDATES, model.vocabulary.output_size)
    prefixes.require_row_width(expert_count**2 * candidate_count)
    _, candidates = select_top_k(reduce(add, expert_rows), model.vocabulary.output_size, candidate_count)
    candidate_probs = stack_rows([rows.take_along_rows(candidates) for rows in expert_rows])

    features = _compute_features(prefixes, candidate_probs, expert_count, candidate_count)
    features = ((features - model.arrays["centre"]) * model.arrays["scale"]).clip(-FEATURE_CLIP, FEATURE_CLIP)
    hidden = (features @ model.arrays["first"]).apply("Tanh")
    gate_outputs = concatenate([hidden, features]) @ model.arrays["second"]
    weights = gate_outputs.slice(0, expert_count).apply("Softmax")
    exponents = gate_outputs.slice(expert_count, 2 * expert_count) * EXPONENT_SCALE

    blended = reduce(add, (rows * weights.slice(i, i + 1) for i, rows in enumerate(expert_rows)))
    means = blended.take_along_rows(candidates) + 1e-30
    shifts = ((candidate_probs + LOG_EPSILON).log() * exponents.unsqueeze()).sum(axis=1, keepdims=False)
    return blended.put_along_rows(
        candidates, (means.log() + shifts).apply("Softmax") * means.sum_rows(candidate_count)
    )


def _compute_features(
    prefixes: Prefixes, candidate_probs: Tensor, expert_count: int, candidate_count: int
) -> Tensor:
    """From (batch, experts, candidates) to the gate's raw features, (batch, features)."""
    max_prob = candidate_probs.max(keepdims=False)
    total_prob = candidate_probs.sum_rows(candidate_count).reshape(-1, expert_count)
    experts, paired_experts = np.tril_indices(expert_count)
    products = candidate_probs.take(experts, axis=1) * candidate_probs.take(paired_experts, axis=1)
    log_arguments = [
        max_prob + LOG_EPSILON,
        (1 - max_prob + 0.001).clip(low=LOG_EPSILON),
        (1 - total_prob + 0.001).clip(low=LOG_EPSILON),
        products.sum_rows(candidate_count).reshape(-1, len(experts)) + LOG_EPSILON,
        prefixes.lengths.astype("float32") + 1,
    ]
    features = concatenate([concatenate(log_arguments).log(), prefixes.fill_rows(1, 1)])
    # The kernel lists all the features of one expert before those of the next.
    feature_experts = np.concatenate([np.tile(np.arange(expert_count), 3), experts, [expert_count] * 2])
    return features.take(np.argsort(feature_experts, kind="stable"), axis=1)
