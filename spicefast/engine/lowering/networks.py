"""The networks, shaped for tensor cores.

Each layer's input is padded with zeros to an aligned width, and has one unit that is always 1. That unit's
weights are the bias, so no separate bias addition is needed. Both transformations are exact.
"""

import numpy as np

from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.network import Layer, Network
from spicefast.engine.tensor import Tensor, concatenate, look_up
from spicefast_kernels import Array

_STEPS_PER_ITERATION = 8


def lower_network(network: Network, prefixes: Prefixes, dtype: str) -> Tensor:
    """`dtype` is the data type of a window network's matrix products. Logits and RNNs always use float32."""
    dense = list(network.dense_layers)
    if network.encoder.is_recurrent:
        hidden = (
            _scan_lstm(network, prefixes)
            if network.encoder.reads_prefix
            else _run_lstm(network, prefixes, dtype)
        )
        hidden = hidden.reshape(-1, network.widths[0])
        width = network.widths[0]
        has_bias_unit = False
    else:
        hidden, columns = _apply_filters(network, prefixes, dtype)
        width = len(columns)
        weight = np.pad(dense[0].weight, [(0, 0), (0, 1)])[:, columns]
        dense[0] = Layer(weight, dense[0].bias)
        has_bias_unit = True

    for layer in dense[:-1]:
        weight, bias = _pad_layer(layer, width)
        if has_bias_unit:
            weight[:, -1] = bias
        hidden = hidden @ weight.T
        hidden = (hidden if has_bias_unit else hidden + bias).apply("Relu")
        width = len(bias)
        has_bias_unit = True
        prefixes.require_row_width(width)

    # The last bias is added in float32, where it also separates logits that round to the same float16.
    outputs = network.vocabulary.output_size
    weight, _ = _pad_layer(dense[-1], width)
    prefixes.require_row_width(len(weight))
    logits = (hidden @ weight.T).slice(0, outputs).astype("float32") + dense[-1].bias
    return logits.apply("Softmax")


def align_width(width: int) -> int:
    """Return a width with room for the bias unit. Tensor cores need multiples of 8, and prefer 64."""
    alignment = 64 if width > 256 else 8
    return (width // alignment + 1) * alignment


def _pad_layer(layer: Layer, input_width: int) -> Layer:
    """Pad to `input_width` inputs and an aligned number of outputs, of which the last is always 1."""
    output_count, input_count = layer.weight.shape
    padding = align_width(output_count) - output_count
    weight = np.pad(layer.weight, [(0, padding), (0, input_width - input_count)])
    bias = np.pad(layer.bias, (0, padding))
    bias[-1] = 1
    return Layer(weight, bias)


def _pad_vectors(vectors: Array, bias_unit: float) -> Array:
    """Pad each row to an aligned width, and set its last element to `bias_unit`."""
    padded = np.pad(vectors, [(0, 0), (0, align_width(vectors.shape[1]) - vectors.shape[1])])
    padded[:, -1] = bias_unit
    return padded


def _apply_filters(network: Network, prefixes: Prefixes, dtype: str) -> tuple[Tensor, Array]:
    """Return the first hidden layer, and for each of its columns the network's unit, or -1 for padding."""
    window = prefixes.read_window(network.window)
    embedding_table = _pad_vectors(network.embedding, 1)
    embedding = prefixes.graph.add_constant(embedding_table, dtype)
    dim = embedding_table.shape[1]
    groups = []
    columns = []
    unit_count = 0
    for filters, layer in zip(network.encoder.list_filters(network), network.first_layers, strict=True):
        map_count, height, _ = filters.shape
        flat_filters = np.pad(filters, [(0, 0), (0, 0), (0, dim - network.dim)]).reshape(map_count, -1)
        weight, bias = _pad_layer(Layer(flat_filters, layer.bias), height * dim)
        weight[:, -1] = bias
        start_count = network.window - height + 1
        prefixes.require_row_width(start_count * max(weight.shape))
        if start_count == 1:
            groups.append(embedding.take(window).reshape(-1, height * dim) @ weight.T)
        else:
            spans = window.take(np.arange(start_count)[:, None] + np.arange(height), axis=1)
            responses = embedding.take(spans).reshape(-1, height * dim) @ weight.T
            groups.append(responses.reshape(-1, start_count, len(bias)).max(axis=1, keepdims=False))
        columns += [*range(unit_count, unit_count + map_count), *[-1] * (len(bias) - map_count)]
        unit_count += map_count
    return concatenate(groups).apply("Relu"), np.array(columns)


def _add_lstm(network: Network, vectors: Tensor, *state: Tensor) -> list[Tensor]:
    """From `vectors` (steps, batch, padded dim) to the last hidden vector and cell, (1, batch, units).

    The bias is in the input weights, so an input of zeros leaves a state of zeros unchanged.
    """
    input_layer, recurrent_layer = network.first_layers
    input_weights = _pad_vectors(input_layer.weight, 0)
    input_weights[:, -1] = input_layer.bias + recurrent_layer.bias
    weights = [vectors.coerce(x[None]) for x in (input_weights, recurrent_layer.weight)]
    # With no bias at all, onnxruntime would pack cuDNN's weights for one layout and run another.
    zero_bias = vectors.coerce(np.zeros((1, 8 * network.widths[0])))
    inputs = [vectors, *weights, zero_bias, None, *state]
    attributes = {"hidden_size": network.widths[0]}
    return vectors.graph.add_multi_output_node("LSTM", inputs, [None] * 3, attributes)[1:]


def _run_lstm(network: Network, prefixes: Prefixes, dtype: str) -> Tensor:
    prefixes.require_row_width(4 * network.widths[0] * network.window)
    window = prefixes.read_window(network.window).apply("Transpose")
    return _add_lstm(network, look_up(_pad_vectors(network.embedding, 1).astype(dtype), window))[0]


def _scan_lstm(network: Network, prefixes: Prefixes) -> Tensor:
    """The rnn reads the boundary at offset -1. Earlier offsets get an input of zeros."""
    assert network.positions is not None
    boundary = network.vocabulary.eos_id
    units = network.widths[0]
    prefixes.require_row_width(4 * units * _STEPS_PER_ITERATION)
    embedding = _pad_vectors(network.embedding, 0)
    positions = _pad_vectors(network.positions, 1)
    offset_vectors = np.vstack(
        [0 * positions[0], positions[0] + embedding[boundary], positions[1:], positions[-1]]
    )
    embedding[boundary] = 0

    def advance(offsets: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        symbols = prefixes.read_symbols(offsets).apply("Transpose")
        offset_indices = (offsets + 2).clip(0, len(offset_vectors) - 1).apply("Transpose")
        vectors = look_up(embedding, symbols) + look_up(offset_vectors, offset_indices)
        return _add_lstm(network, vectors, hidden, cell)

    zeros = prefixes.fill_rows(units, 0).unsqueeze(0)
    return prefixes.scan(advance, [zeros, zeros], _STEPS_PER_ITERATION)[0]
