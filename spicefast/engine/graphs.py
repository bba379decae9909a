"""The graphs of a network: the standard one that is saved, and those that the CPU engine runs."""

import numpy as np

from spicefast.engine.builder import Builder
from spicefast.engine.network import Layer, Network
from spicefast.engine.tensor import Operand, Tensor
from spicefast_kernels import Array

# Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits. 2 x 255 x 64 just fits, so no
# processor saturates and all give the same integers.
_MAX_QUANTIZED_WEIGHT = 64
# The scale and zero point of an LSTM's quantised hidden state.
_HIDDEN_QUANTIZATION = 1 / 127, 128


def build_standard_graph(network: Network) -> Builder:
    """Build the saved graph: int64 ids to float logits, with standard operators and named weights."""
    graph = Builder()
    features = network.encoder.add_features(graph, network, "int64")
    hidden = _add_float_layers(graph, network, features)
    logits = graph.add_gemm(hidden[-1], network.dense_layers[-1], f"dense.{len(network.dense_layers) - 1}")
    graph.add_output(
        logits,
        "logits",
        "rows" if network.encoder.reads_prefix else "batch",
        network.vocabulary.output_size,
    )
    return graph


def build_activations_graph(network: Network) -> bytes:
    """Build a graph from windows, or an LSTM's hidden vectors, to every hidden layer's output."""
    graph = Builder()
    if network.encoder.is_recurrent:
        features = graph.add_input("features", "float32", "batch", network.widths[0])
    else:
        features = network.encoder.add_features(graph, network, "int32")
    hidden = _add_float_layers(graph, network, features)
    for i, (value, width) in enumerate(zip(hidden, network.widths, strict=True)):
        graph.add_output(value, f"hidden{i}", "batch", width)
    return graph.serialize()


def build_cpu_graph(network: Network, activation_maxima: list[float] | None, folded: bool) -> bytes:
    """Build a graph from windows, or if `folded` from the first layer's output, to probabilities.

    The dense layers run in int8 unless `activation_maxima` is None.
    """
    graph = Builder()
    if folded:
        value = graph.add_input(
            "features", "float32" if activation_maxima is None else "uint8", "batch", network.widths[0]
        )
    else:
        value = network.encoder.add_features(graph, network, "int32")
    if activation_maxima is None:
        value = _add_float_layers(graph, network, value)[-1]
        value = graph.add_gemm(value, network.dense_layers[-1], "out")
    else:
        # An LSTM's hidden state lies in (-1, 1). Every other layer follows a ReLU.
        scale, zero_point = (
            _HIDDEN_QUANTIZATION if network.encoder.is_recurrent else (activation_maxima[0] / 255, 0)
        )
        scales = [scale, *(activation_max / 255 for activation_max in activation_maxima[1:])]
        if not folded:
            value = graph.add_node(
                "QuantizeLinear",
                value,
                np.array(scales[0], np.float32),
                np.array(zero_point, np.uint8),
                dtype="uint8",
            )
        for layer, scale, next_scale in zip(network.dense_layers, scales, [*scales[1:], None], strict=True):
            value = _add_int8_gemm(graph, value, layer, scale, zero_point, next_scale)
            zero_point = 0
    graph.add_output(graph.add_node("Softmax", value), "probs", "batch", network.vocabulary.output_size)
    return graph.serialize()


def quantize_hidden_weights(weight: Array) -> tuple[Array, Array]:
    """Return the int8 form of `weight`, whose inputs are hidden vectors, and each output's scale."""
    quantized_weights, scale, _ = quantize_layer(
        Layer(weight, np.zeros(len(weight), np.float32)), _HIDDEN_QUANTIZATION[0]
    )
    return quantized_weights, scale * np.float32(_HIDDEN_QUANTIZATION[0])


def build_hidden_matmul_graph(weight: Array) -> bytes:
    """Build a graph that multiplies an LSTM's hidden vectors by `weight`, in 8 bits if `weight` is int8."""
    graph = Builder()
    int8 = weight.dtype == np.int8
    hidden = graph.add_input("hidden", "uint8" if int8 else "float32", "batch", weight.shape[1])
    if int8:
        product = graph.add_node(
            "MatMulInteger", hidden, weight.T, np.array(_HIDDEN_QUANTIZATION[1], np.uint8), dtype="int32"
        )
    else:
        product = graph.add_node("MatMul", hidden, weight.T)
    graph.add_output(product, "product", "batch", len(weight))
    return graph.serialize()


def _add_float_layers(graph: Builder, network: Network, features: Tensor) -> list[Tensor]:
    hidden = [features]
    for i, layer in enumerate(network.dense_layers[:-1]):
        hidden.append(graph.add_node("Relu", graph.add_gemm(hidden[-1], layer, f"dense.{i}")))
    return hidden


def quantize_layer(layer: Layer, input_scale: float) -> tuple[Array, Array, Array]:
    """Return int8 weights, each output's scale and int32 biases, for inputs quantised with `input_scale`."""
    # The second term keeps a large bias inside int32.
    scale = np.maximum(
        np.abs(layer.weight).max(axis=1) / _MAX_QUANTIZED_WEIGHT, np.abs(layer.bias) / input_scale / 2**30
    )
    scale = np.maximum(scale, 1e-20).astype(np.float32)
    bias = np.rint(layer.bias / (scale.astype(np.float64) * input_scale)).astype(np.int32)
    return np.rint(layer.weight / scale[:, None]).astype(np.int8), scale, bias


def _add_int8_gemm(
    graph: Builder,
    value: Tensor,
    layer: Layer,
    input_scale: float,
    zero_point: int,
    output_scale: float | None,
) -> Tensor:
    """Add a QGemm. Requantising with `output_scale` acts as the ReLU. With None, it outputs float logits."""
    quantized_weights, scale, bias = quantize_layer(layer, input_scale)
    inputs: list[Operand] = [value, np.array(input_scale, np.float32), np.array(zero_point, np.uint8)]
    inputs += [quantized_weights.T, scale, np.zeros(len(scale), np.int8), bias]
    if output_scale is not None:
        inputs += [np.array(output_scale, np.float32), np.array(0, np.uint8)]
    return graph.add_node("QGemm", *inputs, dtype="float32" if output_scale is None else "uint8")
