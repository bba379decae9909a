"""An LSTM on the CPU: lookup tables for inputs, onnxruntime for the recurrent product, a kernel for gates."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import argsort_by_length
from spicefast.engine import graphs, runtime
from spicefast.engine.network import Layer, Network
from spicefast.engine.quantized_layers import MAX_KERNEL_ROWS, QuantizedMatMul
from spicefast.predictors.states import States
from spicefast_kernels import Array
from spicefast_kernels.networks.lstm import (
    LANES,
    LstmStates,
    QuantizedLstm,
    apply_lstm_gates,
    expand_prefix_nodes,
    run_quantized_lstm,
)
from spicefast_kernels.simd import copy_aligned
from spicefast_kernels.windows import count_prefixes

# Maximum sequences x units in one group. Only sequences in one group share the steps of a common prefix.
_MAX_STATE_ELEMENTS = 1 << 22
# Rows x units of one product, which should stay in the L2 cache.
_MAX_PRODUCT_ELEMENTS = 1 << 15
_MIN_ROWS = 96


def pad_lstm_to_simd_width(network: Network) -> Network:
    """Pad the units to a multiple of `LANES`. The added units always output zero."""
    padding = -network.widths[0] % LANES

    def pad_gates(array: Array, column_padding: int = 0) -> Array:
        planes = array.reshape(4, network.widths[0], -1)
        return np.pad(planes, [(0, 0), (0, padding), (0, column_padding)]).reshape(
            -1, planes.shape[2] + column_padding
        )

    first_layers = (
        Layer(pad_gates(w, n), pad_gates(b)[:, 0])
        for (w, b), n in zip(network.first_layers, (0, padding), strict=True)
    )
    next_layer = network.dense_layers[0]._replace(
        weight=np.pad(network.dense_layers[0].weight, [(0, 0), (0, padding)])
    )
    return replace(
        network, first_layers=tuple(first_layers), dense_layers=(next_layer, *network.dense_layers[1:])
    )


class CpuLstm:
    """Maps prefixes to a `pad_lstm_to_simd_width` LSTM's hidden vectors: float32, or uint8 as
    `apply_lstm_gates` describes.
    """

    def __init__(self, network: Network, int8: bool) -> None:
        (input_weights, input_bias), (recurrent_weights, bias) = network.first_layers
        self._units = network.widths[0]
        self._dtype = np.uint8 if int8 else np.float32
        gate_scales = np.repeat(np.array([0.5, 0.5, 0.5, 1], np.float32), self._units)
        self._table = copy_aligned(
            runtime.multiply_transposed(network.embedding, input_weights * gate_scales[:, None])
        )
        positions = np.zeros((1, network.dim), np.float32) if network.positions is None else network.positions
        self._positions = (
            runtime.multiply_transposed(positions, input_weights * gate_scales[:, None])
            + (input_bias + bias) * gate_scales
        )
        weights = recurrent_weights * gate_scales[:, None]
        self._kernel_model: QuantizedLstm | None = None
        self._multiply_hidden: Callable[[Array], Array]
        if int8:
            self._multiply_hidden = product = QuantizedMatMul(weights)
            self._scale = product.factors
            self._kernel_model = QuantizedLstm(product.packed, product.factors, self._table, self._positions)
        else:
            session = runtime.create_session(graphs.build_hidden_matmul_graph(weights))
            self._scale = np.ones(len(weights), np.float32)
            self._multiply_hidden = lambda hidden: session.run(["product"], {"hidden": hidden})[0]
        self._block_rows = max(_MAX_PRODUCT_ELEMENTS // self._units, _MIN_ROWS)
        shape = 1, self._units
        hidden = np.full(shape, 128 * int8, self._dtype)
        cell = np.zeros(shape, np.float32)
        self._initial_state = States(lengths=np.zeros(1, np.int64), hidden=hidden, cells=cell)
        if network.encoder.reads_prefix:
            # The whole-prefix LSTM's first input is the boundary id, at position 0.
            boundary = np.array([network.vocabulary.eos_id], np.int32)
            self._initial_state = self.advance(
                States(lengths=np.array([-1]), hidden=hidden, cells=cell), boundary
            )

    def __call__(self, windows: Array) -> Array:
        rows, k = windows.shape
        batch = Corpus.unchecked(windows.reshape(-1), np.arange(rows + 1) * k, len(self._table))
        return self.run(batch, batch.lengths)[0]

    def run(
        self, batch: Corpus, first: Array, origin: States | None = None, with_cells: bool = False
    ) -> tuple[Array, Array]:
        """Return the hidden vector of each prefix from length `first[i]` up, and optionally its cell."""
        row_count = count_prefixes(batch.offsets, first)
        units = self._units
        out = np.empty((row_count, units), self._dtype), np.empty((row_count * with_cells, units), np.float32)
        if self._kernel_model and len(first) <= MAX_KERNEL_ROWS:
            start = self._initial_state if origin is None else origin
            run_quantized_lstm(
                batch.symbols,
                batch.offsets,
                first,
                self._kernel_model[:],
                LstmStates(**start.arrays)[:],
                *out,
            )
            return out
        lengths = batch.lengths
        ends = np.cumsum(lengths - first + 1)
        nodes = np.zeros_like(ends) if origin is None else np.arange(len(ends))
        cursors = np.column_stack([batch.offsets[:-1], lengths, first, ends - lengths - 1, nodes])
        order = argsort_by_length(batch)[::-1]
        group_size = max(_MAX_STATE_ELEMENTS // units, 1)
        for low in range(0, len(order), group_size):
            active_cursors = cursors[order[low : low + group_size]]
            parent_states = self._initial_state if origin is None else origin
            scratch = np.empty((3, 4 * len(active_cursors)), np.int32)
            gathered = np.empty((len(active_cursors), units), self._dtype)
            for step in itertools.count():
                child_count, active_count = expand_prefix_nodes(
                    batch.symbols,
                    active_cursors,
                    step,
                    LstmStates(**parent_states.arrays),
                    *out,
                    scratch,
                    gathered,
                )
                if not active_count:
                    break
                active_cursors = active_cursors[:active_count]
                parent_states = self._run_step(parent_states, gathered[:child_count], scratch)
        return out

    def advance(self, states: States, symbols: Array) -> States:
        return self._run_step(
            states, states["hidden"], np.array([np.arange(len(symbols)), symbols], np.int32)
        )

    def _run_step(self, parent_states: States, gathered: Array, scratch: Array) -> States:
        """Rows 0 and 1 of `scratch` are each child's parent in `parent_states`, and its symbol."""
        parents = LstmStates(**parent_states.arrays)[:]
        children = LstmStates(
            np.empty(len(gathered), np.int64),
            np.empty_like(gathered),
            np.empty(gathered.shape, np.float32),
        )
        for start in range(0, len(gathered), self._block_rows):
            products = self._multiply_hidden(gathered[start : start + self._block_rows])
            apply_lstm_gates(
                products, self._scale, start, scratch, self._table, self._positions, parents, children[:]
            )
        return States(lengths=children.lengths, hidden=children.hidden, cells=children.cells)
