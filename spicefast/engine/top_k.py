"""Select the largest entries of each row in a graph. On every provider, the lower index wins a tie."""

import numpy as np

from spicefast.engine.tensor import Tensor, as_int64, concatenate

# CUDA's TopK gives each row a block of this many threads. On wider rows it breaks ties in no fixed order.
_TOP_K_BLOCK_SIZE = 256
_MAX_POOLING_ROUNDS = 8
_CHUNK_SIZE = 32
# Below every value of a row.
_REMOVED = -2.0


def select_top_k(rows: Tensor, width: int, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values of float32 `rows` (batch, width), and their int64 indices.

    Every value must be at least -1.
    """
    if width <= _TOP_K_BLOCK_SIZE:
        return select_by_pooling(rows, width, k) if k <= _MAX_POOLING_ROUNDS else rows.select_top_k(k)
    if width < 2 * k * _CHUNK_SIZE:
        _, indices = _break_ties(rows, rows.graph.add_constant(np.arange(width))).select_top_k(k)
        return rows.take_along_rows(indices), indices

    # The k largest values lie in the k chunks with the largest maxima.
    chunk_count = -(-width // _CHUNK_SIZE)
    padding = as_int64(0, 0, 0, chunk_count * _CHUNK_SIZE - width)
    rows = rows.graph.add_node("Pad", rows, padding, np.array(_REMOVED, np.float32))
    maxima, _ = _pool_maxima(rows.reshape(1, 1, -1), _CHUNK_SIZE)
    _, chunks = select_top_k(maxima.reshape(-1, chunk_count), chunk_count, k)
    candidates = (chunks.unsqueeze() * _CHUNK_SIZE + np.arange(_CHUNK_SIZE)).reshape(-1, k * _CHUNK_SIZE)
    values = rows.take_along_rows(candidates)
    _, ranks = _break_ties(values, candidates).select_top_k(k)
    return values.take_along_rows(ranks), candidates.take_along_rows(ranks)


def select_by_pooling(rows: Tensor, width: int, k: int) -> tuple[Tensor, Tensor]:
    """Take each row's maximum `k` times."""
    flat = rows.reshape(1, 1, -1)
    rounds = [_pool_maxima(flat, width)]
    while len(rounds) < k:
        values, indices = rounds[-1]
        flat = flat.graph.add_node("ScatterElements", flat, indices, values.clip(high=_REMOVED), axis=2)
        rounds.append(_pool_maxima(flat, width))
    values, indices = (concatenate([x.reshape(-1, 1) for x in part]) for part in zip(*rounds, strict=True))
    return values, indices % width


def _pool_maxima(flat: Tensor, size: int) -> list[Tensor]:
    """Return the first maximum of each `size` values, and its index. CUDA uses one thread per group."""
    attributes = {"kernel_shape": [size], "strides": [size]}
    return flat.graph.add_multi_output_node("MaxPool", [flat], [None, "int64"], attributes)


def _break_ties(values: Tensor, indices: Tensor) -> Tensor:
    """Return float64 keys that differ from `values` only in bits that a float32 does not have."""
    # The offset separates zeros. onnxruntime would drop an offset that is 0 as a float32.
    return (values.astype("float64") + 1e-37) * (1 - indices.astype("float64") * 2.0**-48)
