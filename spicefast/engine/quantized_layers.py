"""int8 layers that run on kernels. Their sums are integers, so they equal onnxruntime's exactly."""

from functools import cache

import numpy as np
from llvmlite.binding import get_host_cpu_features

from spicefast.engine import graphs, runtime
from spicefast.engine.network import Layer
from spicefast_kernels import Array
from spicefast_kernels.networks import int8

MAX_KERNEL_ROWS = 4
"""Up to this many rows, a kernel multiplies faster than onnxruntime."""
_PADDING_LOGIT = -1e30
_MIN_SPARSE_WEIGHTS = 100_000


class QuantizedMatMul:
    """Multiplies an LSTM's hidden vectors. Outputs are padded to `int8.BLOCK_COLUMNS`, not scaled by
    `factors`.
    """

    def __init__(self, weight: Array) -> None:
        quantized_weights, self.factors = graphs.quantize_hidden_weights(
            np.pad(weight, [(0, -len(weight) % int8.BLOCK_COLUMNS), (0, 0)])
        )
        self.packed = int8.pack_weights(quantized_weights)
        self._session = runtime.create_session(graphs.build_hidden_matmul_graph(quantized_weights))

    def __call__(self, hidden: Array) -> Array:
        if len(hidden) > MAX_KERNEL_ROWS:
            return np.asarray(self._session.run(["product"], {"hidden": hidden})[0])
        int8.multiply_quantized(
            hidden, self.packed, out := np.empty((len(hidden), len(self.factors)), np.int32)
        )
        return out


class QuantizedOutputLayer(QuantizedMatMul):
    """The layer that turns hidden vectors into probabilities."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.weight)
        self._biases = np.pad(
            layer.bias, (0, len(self.factors) - len(layer.bias)), constant_values=_PADDING_LOGIT
        )

    def fill(self, hidden: Array, out: Array) -> None:
        int8.apply_scaled_softmax(self(hidden), self.factors, self._biases, out)


class SparseLayer:
    """A ReLU layer that skips zero inputs. It follows another ReLU, so most of its inputs are zero."""

    def __init__(self, layer: Layer, input_max: float, output_max: float) -> None:
        self._output_size = len(layer.bias)
        padding = -len(layer.bias) % int8.BLOCK_COLUMNS
        padded_layer = Layer(np.pad(layer.weight, [(0, padding), (0, 0)]), np.pad(layer.bias, (0, padding)))
        quantized_weights, scale, self._biases = graphs.quantize_layer(padded_layer, input_max / 255)
        self._weights = int8.pack_weights_by_input(quantized_weights)
        self._scales = np.float32(input_max / 255) * scale / np.float32(output_max / 255)

    def __call__(self, values: Array) -> Array:
        out = np.empty((len(values), len(self._biases)), np.uint8)
        int8.apply_sparse_layer(values, self._weights, self._biases, self._scales, out)
        return np.ascontiguousarray(out[:, : self._output_size])

    @staticmethod
    def is_faster(layer: Layer) -> bool:
        return layer.weight.size >= _MIN_SPARSE_WEIGHTS and _lacks_vnni()


@cache
def _lacks_vnni() -> bool:
    """With VNNI, onnxruntime's dense product is faster than skipping the zeros."""
    features = get_host_cpu_features()
    return bool(features.get("avx2")) and not (features.get("avx512vnni") or features.get("avxvnni"))
