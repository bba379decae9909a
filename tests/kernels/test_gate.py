import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from spicefast.predictors import mixture
from spicefast_kernels import gate
from tests import naive

pytestmark = pytest.mark.kernels


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from([1, 5, 19]))
def test_gate_and_gradient_match_reference(seed, member_count, example_count):
    rng = np.random.default_rng(seed)
    rows = rng.dirichlet(np.ones(6), (example_count, member_count)).astype(np.float32).transpose(0, 2, 1)
    member_probs = rows[:, :4].copy()
    lengths = np.arange(example_count)
    targets = rng.integers(6, size=example_count)
    features = np.array(list(map(naive.compute_gate_features, member_probs.astype(float), lengths)))
    np.testing.assert_allclose(mixture.compute_gate_features(member_probs, lengths), features, atol=1e-4)
    feature_count = features.shape[1]
    point = rng.normal(0, 0.1, 2 * feature_count + (2 + feature_count) * 2 * member_count)
    centre = rng.normal(0, 1, feature_count)
    scale = rng.uniform(0.5, 2, feature_count)
    features = ((features - centre) * scale).clip(-5, 5)

    def unpack_weights(flat):
        return flat[: 2 * feature_count].reshape(feature_count, 2), flat[2 * feature_count :].reshape(
            2 + feature_count, -1
        )

    def apply_reference_gate(flat):
        return [
            naive.apply_gate(member_probs[r].astype(float), features[r], *unpack_weights(flat))
            for r in range(example_count)
        ]

    def compute_loss(flat):
        return -sum(
            np.log(mixed_probs[target] if target < 4 else rows[r, target] @ weights)
            for r, (target, (weights, mixed_probs)) in enumerate(
                zip(targets, apply_reference_gate(flat), strict=True)
            )
        )

    arrays = gate.Gate(*(x.astype("f4") for x in (centre, scale, *unpack_weights(point))))
    gradient = np.zeros_like(point)
    actual = np.hstack(mixture.apply_gate(arrays, member_probs, lengths))
    np.testing.assert_allclose(actual, list(map(np.concatenate, apply_reference_gate(point))), atol=1e-5)
    examples = gate.GateExamples(
        member_probs,
        lengths,
        np.where(targets < 4, targets, -1),
        rows[np.arange(example_count), targets].copy(),
    )
    total = gate.add_gradient(np.arange(example_count), examples, arrays, *unpack_weights(gradient))
    assert total == pytest.approx(compute_loss(point), rel=1e-5)
    np.testing.assert_allclose(gradient, approx_fprime(point, compute_loss), atol=1e-3)


@given(st.integers(0, 999), st.integers(2, 3), st.sampled_from([1, 2, 11, 40, 600]))
def test_gate_candidates_and_mixture_match_numpy(seed, member_count, output_size):
    rng = np.random.default_rng(seed)
    rows = rng.random((member_count, 37, output_size), np.float32)
    fixed_weights = rng.random(member_count, np.float32)
    ids, member_probs = mixture.select_gate_candidates(rows)
    assert ids.tolist() == np.argsort(-rows.sum(axis=0), axis=1, kind="stable")[:, :10].tolist()
    assert member_probs.tolist() == [rows[:, r, ids[r]].T.tolist() for r in range(37)]
    arrays = {
        name: rng.normal(0, 0.2, x.shape) for name, x in mixture.build_fixed_gate([1] * member_count).items()
    }
    arrays = mixture.to_kernel_gate(arrays)
    lengths = np.arange(rows.shape[1])
    out = np.empty_like(rows[0])
    slots = (*rows, *[rows[0]] * (6 - member_count))
    gate.mix_distributions(slots, lengths, arrays, fixed_weights, out)
    np.testing.assert_allclose(out, np.einsum("mrj,m->rj", rows, fixed_weights), rtol=1e-6)
    weights, mixed_probs = mixture.apply_gate(arrays, member_probs, lengths)
    expected = np.einsum("mrj,rm->rj", rows, weights)
    np.put_along_axis(expected, ids, mixed_probs, axis=1)
    gate.mix_distributions(slots, lengths, arrays, fixed_weights[:0], out)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
