"""Networks on the CPU: tables and kernels for the first layer, onnxruntime for the rest."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths, count_rows
from spicefast.engine import cpu_lstm, folded_layer, graphs, runtime
from spicefast.engine.base import Engine, WindowEngine, concatenate_blocks
from spicefast.engine.network import Network
from spicefast.engine.quantized_layers import QuantizedOutputLayer, SparseLayer
from spicefast.errors import UsageError
from spicefast.options import Precision
from spicefast.predictors.states import States
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
# Rows x widest layer, so that a block's activations stay in the L2 cache.
_MAX_BLOCK_ELEMENTS = 1 << 17
_MIN_ROWS = 240
_LSTM_BLOCK_ROWS = 1 << 13


class _LayerPipeline:
    """The first layer, if kernels run it, and an onnxruntime session for the remaining layers."""

    def __init__(self, network: Network, int8: bool) -> None:
        self.runs_on = f"the CPU in {'int8' if int8 else 'fp32'}"
        activation_maxima = None
        if int8:
            assert network.int8 is not None
            activation_maxima = [layer.activation_max for layer in network.int8.layers]
            network = network.prune()
        self.first_layer: cpu_lstm.CpuLstm | folded_layer.FoldedFirstLayer | None = None
        if network.encoder.is_recurrent:
            self.first_layer = cpu_lstm.CpuLstm(network := cpu_lstm.pad_lstm_to_simd_width(network), int8)
        elif folded_layer.can_fold(network):
            self.first_layer = folded_layer.FoldedFirstLayer(
                network := folded_layer.pad_to_simd_width(network),
                activation_maxima[0] if activation_maxima else None,
            )
        self._sparse_layer = None
        remaining_network = network
        if (
            activation_maxima
            and activation_maxima[1:]
            and isinstance(self.first_layer, folded_layer.FoldedFirstLayer)
            and SparseLayer.is_faster(network.dense_layers[0])
        ):
            self._sparse_layer = SparseLayer(network.dense_layers[0], *activation_maxima[:2])
            remaining_network = replace(network, dense_layers=network.dense_layers[1:])
            activation_maxima = activation_maxima[1:]
        self._session = runtime.create_session(
            graphs.build_cpu_graph(remaining_network, activation_maxima, folded=self.first_layer is not None)
        )
        self._input_name = "features" if self.first_layer else "windows"
        output_size = network.vocabulary.output_size
        self.block_rows = min(
            max(_MAX_BLOCK_ELEMENTS // max(*network.widths, output_size), _MIN_ROWS),
            max((1 << 22) // output_size, 8),
        )

    def run_remaining_layers(self, values: Array, offset: int = 0) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(values), self.block_rows):
            block = values[start : start + self.block_rows]
            (block,) = self._session.run(
                ["probs"], {self._input_name: self._sparse_layer(block) if self._sparse_layer else block}
            )
            yield slice(offset + start, offset + start + len(block)), block


class CpuEngine(WindowEngine):
    def __init__(self, network: Network, int8: bool) -> None:
        self._pipeline = _LayerPipeline(network, int8)
        super().__init__(network, self._pipeline.runs_on)
        self._rows = _LSTM_BLOCK_ROWS if network.encoder.is_recurrent else self._pipeline.block_rows

    def iter_blocks(self, windows: Array) -> Iterator[tuple[slice, Array]]:
        first_layer = self._pipeline.first_layer
        for start in range(0, len(windows), self._rows):
            block = windows[start : start + self._rows]
            yield from self._pipeline.run_remaining_layers(
                first_layer(block) if first_layer else block, start
            )


class CpuRecurrentEngine(Engine):
    """The whole-prefix network. A state is the prefix's length, the hidden vector and the cell."""

    def __init__(self, network: Network, int8: bool) -> None:
        self._pipeline = _LayerPipeline(network, int8)
        super().__init__(network, self._pipeline.runs_on)
        assert isinstance(self._pipeline.first_layer, cpu_lstm.CpuLstm)
        self._lstm = self._pipeline.first_layer
        uses_output_kernel = int8 and len(network.dense_layers) == 1
        self._output_layer = (
            QuantizedOutputLayer(cpu_lstm.pad_lstm_to_simd_width(network).dense_layers[0])
            if uses_output_kernel
            else None
        )

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        count_rows(batch, first, self.vocabulary)
        return self._compute_rows(self._lstm.run(batch, first)[0])

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        count_rows(batch, first, self.vocabulary)
        lengths = compute_prefix_lengths(batch, first, None if origin is None else origin["lengths"])
        hidden, cells = self._lstm.run(batch, first, origin, with_cells=True)
        return States(lengths=lengths, hidden=hidden, cells=cells)

    def advance(self, states: States, symbols: Array) -> States:
        return self._lstm.advance(states, symbols)

    def predict_proba(self, states: States) -> Array:
        return self._compute_rows(states["hidden"])

    def _compute_rows(self, hidden: Array) -> Array:
        if self._output_layer is None:
            return concatenate_blocks(
                self._pipeline.run_remaining_layers(hidden), len(hidden), self.vocabulary.output_size
            )
        out = np.empty((len(hidden), self.vocabulary.output_size), np.float32)
        block_rows = self._pipeline.block_rows
        for start in range(0, len(hidden), block_rows):
            self._output_layer.fill(hidden[start : start + block_rows], out[start : start + block_rows])
        return out


def open_engine(network: Network, precision: Precision = "auto") -> Engine:
    """With `precision` "auto", int8 is used if its validation loss is within `INT8_ALLOWANCE`."""
    is_int8_safe = network.int8 is not None and network.int8.is_safe
    if precision == "int8" and not is_int8_safe:
        if network.int8 is None:
            raise UsageError("This model was saved with no plan for int8. Use precision fp32.")
        _log.warning("int8 did not prove harmless for this model on validation data; see `spicefast info`.")
    return build_cpu_engine(network, int8=precision == "int8" or (precision == "auto" and is_int8_safe))


def build_cpu_engine(network: Network, int8: bool) -> Engine:
    return CpuRecurrentEngine(network, int8) if network.encoder.reads_prefix else CpuEngine(network, int8)
