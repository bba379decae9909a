"""The int8 kernels, compared with NumPy and with the dense layer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from spicefast import Corpus
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.engine.cpu import CpuEngine
from spicefast.engine.quantized_layers import SparseLayer
from spicefast_kernels.networks import int8
from tests.samples import get_ring_sequences


def generate_extreme_values(rng, low, high, shape):
    """Return integers of which half are `low` or `high`, where 16-bit sums would saturate."""
    return np.where(rng.random(shape) < 0.5, rng.choice([low, high], shape), rng.integers(low, high, shape))


@pytest.mark.kernels
@given(st.integers(0, 99), st.sampled_from([4, 16, 80]), st.sampled_from([1, 17, 64, 130]))
def test_quantized_product_and_softmax_match_reference(seed, input_size, output_size):
    rng = np.random.default_rng(seed)
    rows = generate_extreme_values(rng, 0, 255, (3, input_size))
    weights = generate_extreme_values(rng, -64, 64, (output_size, input_size))
    packed = int8.pack_weights(weights.astype(np.int8))
    expected = (rows - int8.ZERO_POINT) @ weights.T
    products = np.empty((3, len(packed[1])), np.int32)
    int8.multiply_quantized(rows.astype(np.uint8), packed, products)
    assert products[:, :output_size].tolist() == expected.tolist()
    factors, biases = rng.random((2, products.shape[1]), np.float32) * np.float32([[1e-4], [200]])
    biases[output_size:] = -1e30
    out = np.empty((3, output_size), np.float32)
    int8.apply_scaled_softmax(products, factors, biases, out)
    np.testing.assert_allclose(
        out, softmax(expected * factors[:output_size] + biases[:output_size], axis=1), atol=1e-4
    )


@pytest.mark.kernels
@given(st.integers(0, 99), st.sampled_from([64, 192]), st.sampled_from([0, 0.02, 0.3, 1]))
def test_apply_sparse_layer_matches_dense_product(seed, input_size, density):
    rng = np.random.default_rng(seed)
    rows = generate_extreme_values(rng, 1, 255, (5, input_size)) * (rng.random((5, input_size)) < density)
    weights = generate_extreme_values(rng, -64, 64, (128, input_size))
    biases = rng.integers(-9999, 9999, 128, np.int32)
    scales = rng.choice(np.float32([2**-6, 2**-9]), 128)
    out = np.empty((5, 128), np.uint8)
    int8.apply_sparse_layer(
        rows.astype(np.uint8), int8.pack_weights_by_input(weights.astype(np.int8)), biases, scales, out
    )
    assert out.tolist() == np.rint((rows @ weights.T + biases) * scales).clip(0, 255).tolist()


@pytest.mark.parametrize("name", ["mlp", "dan"])
def test_sparse_layer_does_not_change_network_probabilities(trained, monkeypatch, name):
    batch = Corpus.from_sequences(get_ring_sequences())
    probs = []
    for is_faster in False, True:
        monkeypatch.setattr(SparseLayer, "is_faster", lambda _, is_faster=is_faster: is_faster)
        probs.append(
            CpuEngine(trained(name).predictor.network, True).probabilities(batch, zero_prefix_lengths(batch))
        )
    np.testing.assert_array_equal(*probs)
