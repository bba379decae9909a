import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast_kernels.events import tabular
from tests import naive
from tests.kernels.strategies import seeds

pytestmark = pytest.mark.kernels


def generate_encoded_examples(rng):
    input_types = rng.integers(3, size=9)
    sizes = np.where(input_types == tabular.COUNT, 2, rng.integers(2, 9, 9)) * (rng.random(9) > 0.2)
    keys = np.concatenate([np.sort(rng.choice(12, size, replace=False)) for size in sizes]).astype(float)
    inputs = rng.integers(13, size=(5, 9)) + (input_types == tabular.NUMBER) * rng.choice([0, -0.75], (5, 9))
    inputs[rng.random(inputs.shape) < 0.2] = np.nan
    encoding = tabular.Encoding(keys, np.cumsum([0, *sizes]), input_types)
    return inputs, encoding, np.array([naive.encode_tabular_row(row, *encoding) for row in inputs])


@given(seeds)
def test_run_tabular_network_matches_reference(seed):
    rng = np.random.default_rng(seed)
    inputs, encoding, weights = generate_encoded_examples(rng)
    shapes = (weights.shape[1], 128), (129, 64), (65, 128)
    layers = tabular.Layers(*(rng.normal(0, 0.2, (2, *shape)).astype(np.float32) for shape in shapes))
    heads = np.array([0, *np.sort(rng.choice(np.arange(1, 129), 2, replace=False))])
    out = np.empty((5, heads[-1]), np.float32)
    tabular.run_tabular_network(inputs, encoding, layers, heads, out)
    np.testing.assert_allclose(
        out, [naive.run_tabular_network(row, layers, heads) for row in weights], atol=2e-5
    )


@given(seeds)
def test_fill_table_gradient_matches_dense_product(seed):
    rng = np.random.default_rng(seed)
    inputs, encoding, weights = generate_encoded_examples(rng)
    example_gradients = rng.normal(size=(5, 128)).astype(np.float32)
    out = np.ones((weights.shape[1], 128), np.float32)
    tabular.fill_table_gradient(*tabular.encode_inputs(inputs, encoding), example_gradients, out)
    np.testing.assert_allclose(out, weights.T @ example_gradients, atol=1e-5)


@given(seeds, st.integers(1, 6))
def test_compute_quantiles_matches_reference(seed, bin_count):
    rng = np.random.default_rng(seed)
    levels = np.array([0.1, 0.5, 0.9])
    bins = np.sort(rng.random(bin_count * 5)).reshape(bin_count, 5)
    probs = rng.dirichlet(np.ones(bin_count), 3)
    actual = tabular.compute_quantiles(
        np.hstack([np.ones((3, 2)), probs]).astype(np.float32), 2, bins, levels
    )
    assert actual.tolist() == [
        [naive.compute_binned_quantile(row, bins, level) for level in levels] for row in probs
    ]
