import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast_kernels import paths
from tests.kernels.strategies import seeds

pytestmark = pytest.mark.kernels


@given(seeds)
def test_sample_columns_matches_inverse_cdf(seed):
    rng = np.random.default_rng(seed)
    rows = (rng.integers(3, size=(9, 5)) + np.eye(9, 5) + 1e-3).astype(np.float32)
    out = np.empty(9, np.int32)
    row_indices = np.sort(rng.integers(9, size=9))
    uniforms = paths.generate_uniforms(seed, np.arange(9), 3)
    paths.sample_columns(rows, row_indices, uniforms, out)
    assert out.tolist() == [
        np.searchsorted(np.cumsum(row) / row.sum(), uniform)
        for row, uniform in zip(rows[row_indices], uniforms, strict=True)
    ]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=20))
def test_regroup_samples_groups_by_state_and_symbol(draws):
    draws.sort(key=lambda draw: draw[0])
    state_indices, symbols = np.array(draws, np.int64).reshape(-1, 2).T
    order, new_states, parents, added_symbols = paths.regroup_samples(
        state_indices.copy(), symbols.astype(np.int32), 4
    )
    branches = list(dict.fromkeys(draw for draw in draws if draw[1] != 4))
    assert list(zip(parents, added_symbols, strict=True)) == branches
    expected = sorted((branches.index(draw), i) for i, draw in enumerate(draws) if draw in branches)
    assert list(zip(new_states, order, strict=True)) == expected


def test_generate_uniforms_is_uniform_and_uncorrelated():
    series = [
        paths.generate_uniforms(seed, np.arange(40_000) + shift, step)
        for seed, shift, step in np.eye(4, 3, dtype=int)
    ]
    assert np.abs(np.corrcoef(series) - np.eye(4)).max() < 0.02
    np.testing.assert_allclose(np.histogram(series[0], 10, (0, 1))[0], 4000, rtol=0.06)


@given(seeds, st.sampled_from([(4, 0.0), (100, 0.0), (100, 0.2)]))
def test_expand_weighted_paths_preserves_expected_child_weights(seed, limits):
    rng = np.random.default_rng(seed)
    mean_weights = np.zeros((5, 6))
    rows = rng.dirichlet(np.ones(6), 5).astype(np.float32)
    weights = rng.random(5)
    for uniform in (np.arange(200) + 0.5) / 200:
        parents, symbols, child_weights = paths.expand_weighted_paths(
            rows, weights, np.array([0, 0, 0, 2, 2]), *limits, uniform
        )
        assert np.count_nonzero(parents < 3) <= limits[0] + 1
        mean_weights[parents, symbols] += child_weights / 200
    np.testing.assert_allclose(mean_weights, rows * weights[:, None], atol=0.008)
