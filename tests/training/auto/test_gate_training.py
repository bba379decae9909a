import numpy as np
import pytest

from spicefast import Corpus
from spicefast.predictors import mixture
from spicefast.training.auto import gate_training
from spicefast_kernels import gate
from spicefast_kernels.gate import GateExamples
from tests.training.auto.helpers import CyclePredictor


def test_fit_gate_gives_fixed_weights_when_features_are_uninformative():
    rng = np.random.default_rng(0)
    target_probs = np.where(rng.random((3000, 1)) < 0.8, [0.9, 0.1], [0.1, 0.9]).astype(np.float32)
    examples = gate.GateExamples(
        np.full((3000, 1, 2), 0.1, np.float32), rng.integers(9, size=3000), np.full(3000, -1), target_probs
    )
    arrays = gate_training.fit_gate(examples)
    assert not arrays["first"].any()
    assert np.exp(arrays["second"][-1, :2]) == pytest.approx([0.875, 0.125], abs=0.03)


def test_fit_gate_weights_members_by_prefix_length():
    members = [CyclePredictor(lambda n: n < 5), CyclePredictor(lambda n: n >= 5)]
    examples = gate_training.collect_gate_data(members, Corpus.from_sequences([np.arange(15) % 3] * 300), 1)
    arrays = mixture.to_kernel_gate(gate_training.fit_gate(examples))
    mixed_probs = mixture.apply_gate(arrays, examples.member_probs, examples.lengths)[1]
    assert np.mean(mixed_probs.argmax(axis=1) == examples.target_columns) > 0.93


@pytest.mark.parametrize("member", [0, 2])
def test_favour_when_confident_weights_confident_member(member):
    member_probs = np.full((2, 2, 3), 0.5, np.float32)
    member_probs[1, :, member] = 0.99, 0.01
    examples = GateExamples(member_probs, np.ones(2, np.int64), None, None)
    gate = gate_training.favour_when_confident(mixture.build_fixed_gate([1, 1, 1]), member, examples)
    weights, _ = mixture.apply_gate(mixture.to_kernel_gate(gate), member_probs, examples.lengths)
    assert weights[:, member] == pytest.approx([1 / 3, 1], abs=0.01)
