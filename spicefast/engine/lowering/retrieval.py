"""Retrieval, as in `spicefast_kernels.retrieval`."""

import numpy as np

from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.tensor import Tensor, look_up, search_sorted, where
from spicefast.predictors.retrieval import Retrieval, get_key_bits_per_symbol
from spicefast_kernels.retrieval import STRIDE, WINDOW


def lower_retrieval(model: Retrieval, prefixes: Prefixes) -> Tensor:
    arrays = model.arrays
    lags = arrays["lags"]
    outputs = model.vocabulary.output_size
    width = min(model.settings["width"], len(arrays["order"]))
    neighbour_count = len(lags) * width
    prefixes.require_row_width(neighbour_count * WINDOW)

    # One boundary marks the start. Positions before it get an id that matches nothing.
    offsets = prefixes.get_window_offsets(WINDOW)
    window = where(offsets >= -1, prefixes.read_symbols(offsets), model.vocabulary.input_size)
    window_length = prefixes.lengths.clip(high=WINDOW)

    keys = prefixes.graph.add_constant(arrays["keys"])
    last_key = len(arrays["keys"]) - 1
    zeros = prefixes.fill_rows(len(lags), 0, "int32")
    nearest = search_sorted(keys, _compute_keys(model, window) - 1, zeros, last_key, last_key)
    start = (nearest * STRIDE + ((STRIDE - width) // 2 + 1)).clip(0, len(arrays["order"]) - width)
    positions = look_up(arrays["order"], start.unsqueeze() + np.arange(width)) + lags[:, None]
    positions = positions.reshape(-1, neighbour_count)

    text = prefixes.graph.add_constant(arrays["text"])
    is_match = text.take(positions.unsqueeze() + np.arange(-WINDOW, 0)).equals(window.unsqueeze(1))
    log_weights = is_match.astype("float32").reshape(-1, WINDOW) @ arrays["agreement"][:, None]
    # A nonzero lag is used only if the window has at least lag + 2 symbols.
    is_used = window_length > np.where(lags, lags + 1, -1).repeat(width)
    weights = where(is_used, log_weights.reshape(-1, neighbour_count).exp(), 0)

    # GPU summation order is nondeterministic. Accumulating in float64 keeps the float32 result stable.
    votes = prefixes.fill_rows(outputs, 0, "float64")
    votes = votes.put_along_rows(text.take(positions), weights.astype("float64"), "add").astype("float32")
    if len(arrays["substitutions"]):
        votes @= arrays["substitutions"]
    uniform_weight = look_up(np.exp(arrays["null"]), window_length)
    return (votes + uniform_weight / outputs) / (weights.sum_rows(neighbour_count) + uniform_weight)


def _compute_keys(model: Retrieval, window: Tensor) -> Tensor:
    """Return int64 (batch, lags). Each symbol of a key has its own bits, so the key is a sum of terms."""
    bits = get_key_bits_per_symbol(model.vocabulary)
    symbol_count = min(-(-63 // bits), WINDOW)
    codes = (np.arange(model.vocabulary.input_size) + 1) % (1 << bits) << (63 - bits)
    terms = codes >> bits * np.arange(symbol_count)[:, None]
    # The last row is for positions outside the window, and the last column for those before the start.
    terms = np.pad(terms, [(0, 1), (0, 1)])
    window_indices = WINDOW - 1 - model.arrays["lags"][:, None] - np.arange(symbol_count)
    term_rows = np.where(window_indices >= 0, np.arange(symbol_count), symbol_count)
    term_indices = window.take(window_indices.clip(0), axis=1) + term_rows * terms.shape[1]
    # Unlike ReduceSum, CumSum is exact for int64 on CUDA.
    return look_up(terms.ravel(), term_indices).cumsum().take(symbol_count - 1, axis=2)
