"""Matrix products that are too small to amortise a call to BLAS."""

from spicefast_kernels import Array, kernel
from spicefast_kernels.simd import load, maximum, multiply_lanes, store

BLOCK_ROWS = 4
LANES = 16
NO_LOWER_BOUND = -1e38


@kernel
def multiply_matrices(left: Array, right: Array, bias: Array, lower_bound: float, out: Array) -> None:
    """Write `maximum(bias + left @ right, lower_bound)`.

    If `right` is int32, so are the other arrays, and each entry of `left` and `right` is a pair of int16,
    which takes half the time.

    left: (rows, inner), where `rows` is a multiple of `BLOCK_ROWS`.
    right: (inner, columns), where `columns` is a multiple of `LANES`.
    bias: (1, at least columns), or `out` itself to accumulate.
    out: (at least rows, columns).
    """
    width = right.shape[1]
    bias_stride = width * (len(bias) > 1)
    for j in range(0, width, LANES):
        for block in range(len(left) // BLOCK_ROWS):
            r = block * BLOCK_ROWS
            a = load(bias, r * bias_stride + j, LANES)
            b = load(bias, (r + 1) * bias_stride + j, LANES)
            c = load(bias, (r + 2) * bias_stride + j, LANES)
            d = load(bias, (r + 3) * bias_stride + j, LANES)
            for i in range(left.shape[1]):
                right_vector = load(right, i * width + j, LANES)
                a = a + multiply_lanes(right_vector, left[r, i])
                b = b + multiply_lanes(right_vector, left[r + 1, i])
                c = c + multiply_lanes(right_vector, left[r + 2, i])
                d = d + multiply_lanes(right_vector, left[r + 3, i])
            store(out, r * width + j, maximum(a, lower_bound))
            store(out, (r + 1) * width + j, maximum(b, lower_bound))
            store(out, (r + 2) * width + j, maximum(c, lower_bound))
            store(out, (r + 3) * width + j, maximum(d, lower_bound))
