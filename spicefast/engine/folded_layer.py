"""A network's first layer folded into a table for each position and symbol."""

from dataclasses import replace

import numpy as np

from spicefast.engine import runtime
from spicefast.engine.network import Layer, Network
from spicefast_kernels import Array
from spicefast_kernels.networks.fold import LANES, apply_folded_layer
from spicefast_kernels.simd import copy_aligned

# Above this, building and reading the tables is slower than the matrix products that they replace.
_MAX_ENTRIES = 1 << 24


def can_fold(network: Network) -> bool:
    column_count = sum(
        filters.shape[0] * filters.shape[1] for filters in network.encoder.list_filters(network)
    )
    return 0 < column_count * network.vocabulary.input_size <= _MAX_ENTRIES


def pad_to_simd_width(network: Network) -> Network:
    """Pad each group of filters to a multiple of `LANES` with zero-weight units."""
    paddings = [-len(layer.bias) % LANES for layer in network.first_layers]
    ends = np.cumsum([len(layer.bias) for layer in network.first_layers])
    first_layers = (
        Layer(np.pad(w, [(0, n), (0, 0)]), np.pad(b, (0, n)))
        for (w, b), n in zip(network.first_layers, paddings, strict=True)
    )
    next_layer = network.dense_layers[0]._replace(
        weight=np.insert(network.dense_layers[0].weight, np.repeat(ends, paddings), 0, axis=1)
    )
    return replace(
        network, first_layers=tuple(first_layers), dense_layers=(next_layer, *network.dense_layers[1:])
    )


class FoldedFirstLayer:
    """Computes a `pad_to_simd_width` first layer: as uint8 with scale `activation_max` / 255, or float32
    if None.
    """

    def __init__(self, network: Network, activation_max: float | None) -> None:
        groups = []
        for filters, layer in zip(network.encoder.list_filters(network), network.first_layers, strict=True):
            maps, height, dim = filters.shape
            table = runtime.multiply_transposed(network.embedding, filters.reshape(-1, dim))
            table = table.reshape(-1, maps // LANES, LANES, height).transpose(1, 3, 0, 2).copy()
            # Adding half a quantisation step turns the kernel's truncation into rounding.
            table[:, 0] += (layer.bias + np.float32((activation_max or 0) / 510)).reshape(-1, 1, LANES)
            groups.append(table)
        self._heights = np.array([table.shape[1] for table in groups for _ in table])
        self._tables = np.concatenate([table.ravel() for table in groups])
        self._dtype = "float32"
        self._scale = 1.0
        self._max_output = np.inf
        if activation_max is not None:
            # Quantise to int16, with a scale at which no sum can overflow.
            max_sum = max(float(np.abs(table).max(axis=2).sum(axis=1).max()) for table in groups)
            table_scale = max(max_sum, 1e-20) / (32767 - network.window)
            self._tables = np.rint(self._tables / np.float32(table_scale)).astype(np.int16)
            self._dtype = "uint8"
            self._scale = table_scale * 255 / activation_max
            self._max_output = 255.0
        self._tables = copy_aligned(self._tables)

    def __call__(self, windows: Array) -> Array:
        out = np.empty((len(windows), len(self._heights) * LANES), self._dtype)
        apply_folded_layer(windows, self._tables, self._heights, self._scale, self._max_output, out)
        return out
