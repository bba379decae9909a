"""SIMD arithmetic: matrix products, exponentials and logarithms."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast_kernels import dense, simd
from tests.kernels.strategies import seeds

pytestmark = pytest.mark.kernels


@given(seeds, st.sampled_from([4, 12]), st.integers(1, 9), st.sampled_from([16, 32]), st.booleans())
def test_multiply_matrices_matches_numpy_for_float32(seed, row_count, depth, width, in_place):
    left, right, out = (
        np.random.default_rng(seed).standard_normal(shape, np.float32)
        for shape in ((row_count, depth), (depth, width), (row_count, width))
    )
    bias = out if in_place else out[:1].copy()
    expected = np.maximum(bias + left @ right, 0)
    dense.multiply_matrices(left, right, bias, 0.0, out)
    np.testing.assert_allclose(out, expected, atol=1e-5)


@given(seeds, st.integers(1, 9))
def test_multiply_matrices_matches_numpy_for_int16_pairs(seed, depth):
    rng = np.random.default_rng(seed)
    out = np.empty((8, 32), np.int32)
    left, right = (rng.integers(-5000, 5000, shape, np.int16) for shape in ((8, depth, 2), (depth, 32, 2)))
    dense.multiply_matrices(
        left.view("i4")[..., 0].copy(), right.view("i4")[..., 0].copy(), out[:1] * 0 + 7, 0, out
    )
    np.testing.assert_array_equal(out, np.maximum(np.einsum("rip,ijp->rj", left, right, dtype=int) + 7, 0))


def test_simd_exp_and_log_match_numpy():
    @numba.njit
    def compute_exp_and_log(x, positive, out):
        for offset in range(0, len(x), 16):
            simd.store(out[0], offset, simd.exp(simd.load(x, offset, 16)))
            simd.store(out[1], offset, simd.log(simd.load(positive, offset, 16)))

    x = np.linspace(-90, 90, 16_000, dtype="f4")
    positive = np.geomspace(1e-37, 1e37, 16_000, dtype="f4")
    out = np.empty((2, len(x)), "f4")
    compute_exp_and_log(x, positive, out)
    np.testing.assert_allclose(
        out, [np.exp(x.astype(float).clip(-80, 80)), np.log(positive.astype(float))], 5e-7
    )
