"""Encoders, which map symbol embeddings to a network's first hidden layer."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from spicefast.engine.builder import Builder
from spicefast.engine.tensor import Tensor, as_int64
from spicefast_kernels import Array

if TYPE_CHECKING:
    from spicefast.engine.network import Network


class Encoder(ABC):
    """Defines the layout of a network's `first` layers, and their ONNX nodes."""

    name: ClassVar[str]
    is_recurrent: ClassVar[bool] = False
    """Whether the output is an LSTM's hidden state, which lies in (-1, 1) and has no prunable units."""
    reads_prefix: ClassVar[bool] = False
    """Whether the input is the whole prefix rather than a window."""

    @abstractmethod
    def matches_shapes(self, network: "Network") -> bool:
        """Whether the arrays of a loaded `network` have the shapes that this encoder expects."""

    @abstractmethod
    def encode(self, graph: Builder, network: "Network", vectors: Tensor) -> Tensor:
        """Add the nodes that map a window's embeddings, `vectors`, to features."""

    def add_features(self, graph: Builder, network: "Network", id_type: str) -> Tensor:
        """Add the graph's inputs, and every node before the dense layers."""
        windows = graph.add_input("windows", id_type, "batch", network.window)
        embeddings = graph.add_node(
            "Gather", graph.add_constant(network.embedding, name="embedding"), windows
        )
        return self.encode(graph, network, embeddings)

    def list_filters(self, network: "Network") -> list[Array]:
        """Return the first layer as filter groups (maps, height, dim) to fold into tables, or []."""
        return []


class ConvolutionEncoder(Encoder):
    """Groups of convolution filters over the embeddings, each with ReLU and max pooling over positions.

    An MLP's first layer is one group whose height is the window length.
    """

    name = "filters"

    def matches_shapes(self, network: "Network") -> bool:
        maps, spans = zip(*(layer.weight.shape for layer in network.first_layers), strict=True)
        has_valid_heights = all(
            span % network.dim == 0 and span // network.dim <= network.window for span in spans
        )
        return has_valid_heights and sum(maps) == network.widths[0]

    def encode(self, graph: Builder, network: "Network", vectors: Tensor) -> Tensor:
        groups = [
            self._add_filter_group(graph, network, vectors, i) for i in range(len(network.first_layers))
        ]
        return graph.add_node("Concat", *groups, axis=1) if len(groups) > 1 else groups[0]

    def _add_filter_group(
        self, graph: Builder, network: "Network", embeddings: Tensor, group_index: int
    ) -> Tensor:
        layer = network.first_layers[group_index]
        maps, input_size = layer.weight.shape
        height = input_size // network.dim
        position_count = network.window - height + 1
        if position_count > 1:
            # One large product over all positions: onnxruntime's Conv would make a tiny one for each window.
            spans = np.arange(position_count, dtype=np.int64)[:, None] + np.arange(height)
            embeddings = graph.add_node("Gather", embeddings, spans, axis=1)
        value = graph.add_gemm(
            graph.add_node("Reshape", embeddings, as_int64(-1, input_size)), layer, f"first.{group_index}"
        )
        if position_count > 1:
            value = graph.add_node("Reshape", value, as_int64(-1, position_count, maps))
            value = graph.add_node("ReduceMax", value, as_int64(1), keepdims=0)
        return graph.add_node("Relu", value)

    def list_filters(self, network: "Network") -> list[Array]:
        return [layer.weight.reshape(len(layer.bias), -1, network.dim) for layer in network.first_layers]


class SumEncoder(Encoder):
    """One ReLU layer on the pooled embeddings."""

    name = "sum"
    pooling = "ReduceSum"

    def matches_shapes(self, network: "Network") -> bool:
        return [layer.weight.shape for layer in network.first_layers] == [(network.widths[0], network.dim)]

    def encode(self, graph: Builder, network: "Network", vectors: Tensor) -> Tensor:
        pooled = graph.add_node(self.pooling, vectors, as_int64(1), keepdims=0)
        return graph.add_node("Relu", graph.add_gemm(pooled, network.first_layers[0], "first.0"))

    def list_filters(self, network: "Network") -> list[Array]:
        """Pooling is a filter with the same weights at every position."""
        weight = network.first_layers[0].weight
        return [np.broadcast_to(weight[:, None], (len(weight), network.window, network.dim))]


class MeanEncoder(SumEncoder):
    name = "mean"
    pooling = "ReduceMean"

    def list_filters(self, network: "Network") -> list[Array]:
        return [group / np.float32(network.window) for group in super().list_filters(network)]


class WindowLstm(Encoder):
    """An LSTM over the window. `first` has the input and recurrent weights, with gates in ONNX's order."""

    name = "lstm"
    is_recurrent = True

    def matches_shapes(self, network: "Network") -> bool:
        units = network.widths[0]
        return [layer.weight.shape for layer in network.first_layers] == [
            (4 * units, network.dim),
            (4 * units, units),
        ]

    def encode(self, graph: Builder, network: "Network", vectors: Tensor) -> Tensor:
        hidden = _add_lstm(graph, network, graph.add_node("Transpose", vectors, perm=[1, 0, 2]))[1]
        return graph.add_node("Squeeze", hidden, as_int64(0))


class PrefixLstm(WindowLstm):
    """An LSTM over the whole prefix. `positions[min(step, window - 1)]` is added to each embedding."""

    name = "rnn"
    reads_prefix = True

    def matches_shapes(self, network: "Network") -> bool:
        shape = None if network.positions is None else network.positions.shape
        return shape == (network.window, network.dim) and super().matches_shapes(network)

    def add_features(self, graph: Builder, network: "Network", id_type: str) -> Tensor:
        return graph.add_node(
            "Reshape", _add_prefix_lstm(graph, network, id_type), as_int64(-1, network.widths[0])
        )


ENCODERS = {
    x.name: x for x in (ConvolutionEncoder(), SumEncoder(), MeanEncoder(), WindowLstm(), PrefixLstm())
}


def _add_prefix_lstm(graph: Builder, network: "Network", id_type: str) -> Tensor:
    """Add the whole-prefix LSTM, with its state as inputs and outputs. Return every step's hidden vector."""
    assert network.positions is not None
    embeddings = [
        graph.add_node(
            "Gather",
            graph.add_constant(table, name=table_name),
            graph.add_input(name, id_type, "steps", "batch"),
        )
        for name, table_name, table in [
            ("symbols", "embedding", network.embedding),
            ("places", "place_embedding", network.positions),
        ]
    ]
    shape = 1, "batch", network.widths[0]
    state = [
        graph.add_input("lengths", "int32", "batch"),
        *(graph.add_input(x, "float32", *shape) for x in ("hidden", "cell")),
    ]
    all_hidden, hidden, cell = _add_lstm(graph, network, graph.add_node("Add", *embeddings), *state)
    graph.add_output(hidden, "next_hidden", *shape)
    graph.add_output(cell, "next_cell", *shape)
    return graph.add_node("Squeeze", all_hidden, as_int64(1))


def _add_lstm(graph: Builder, network: "Network", steps: Tensor, *state: Tensor) -> list[Tensor]:
    """Return every step's hidden vector, the last one, and the last cell."""
    (w, w_bias), (r, r_bias) = (
        graph.add_weights(x, f"first.{i}") for i, x in enumerate(network.first_layers)
    )
    bias = graph.add_node("Concat", w_bias, r_bias, axis=0)
    weights = [graph.add_node("Unsqueeze", value, as_int64(0)) for value in (w, r, bias)]
    return graph.add_multi_output_node(
        "LSTM", [steps, *weights, *state], [None] * 3, {"hidden_size": network.widths[0]}
    )
