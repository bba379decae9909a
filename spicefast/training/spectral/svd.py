"""The leading singular vectors of a sparse matrix."""

import math
from typing import Any

import numpy as np
from scipy.linalg import lu, qr, svd
from scipy.sparse.linalg import svds

from spicefast.training.spectral.hankel import SparseMatrix
from spicefast_kernels import Array

_DENSE_CELLS = 500_000
# ARPACK finds one vector at a time, which is slow for more than a few.
_MAX_FOR_ARPACK = 16
_OVERSAMPLING = 32
_ITERATIONS = 3


def truncated_svd(matrix: SparseMatrix, rank: int, seed: int) -> tuple[Array, Array, Array]:
    """Return U, D and V, largest first, with fewer than `rank` columns if the matrix has a lower rank."""
    if not matrix.nnz:
        return np.zeros((matrix.shape[0], 1)), np.ones(1), np.zeros((matrix.shape[1], 1))
    rng = np.random.default_rng(seed)
    left: Array
    values: Array
    right: Array
    if math.prod(matrix.shape) <= _DENSE_CELLS or min(matrix.shape) <= 2 * rank:
        left, values, right = svd(matrix.toarray(), full_matrices=False)
    elif rank <= _MAX_FOR_ARPACK:
        left, values, right = svds(matrix, rank, v0=rng.random(min(matrix.shape)))
    else:
        basis = _approximate_column_space(matrix, rank + _OVERSAMPLING, rng)
        left, values, right = svd((matrix.T @ basis).T, full_matrices=False)
        left = basis @ left
    indices = np.argsort(-values, kind="stable")[:rank]
    indices = indices[values[indices] > 1e-7 * values.max()]
    return left[:, indices], values[indices], right[indices].T


def _approximate_column_space(matrix: SparseMatrix, size: int, rng: np.random.Generator) -> Array:
    """Halko, Martinsson and Tropp's subspace iteration. Inexact only where singular values are close."""
    matrix32 = matrix.astype(np.float32)
    vectors: Any = matrix32 @ rng.standard_normal((matrix.shape[1], size), np.float32)
    for factor in [matrix32.T, matrix32] * _ITERATIONS:
        vectors = factor @ lu(vectors, permute_l=True)[0]
    return np.asarray(qr(vectors.astype(np.float64), mode="economic")[0])
