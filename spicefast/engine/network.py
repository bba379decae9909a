"""A trained network, as plain arrays."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.encoders import Encoder
from spicefast_kernels import Array

MAX_INT8_NDCG_LOSS = 0.001


class Layer(NamedTuple):
    weight: Array
    """(outputs, inputs)."""
    bias: Array


class LayerQuantization(NamedTuple):
    """The int8 quantisation and pruning parameters of one hidden layer."""

    activation_max: float
    """The largest activation, which maps to the top of the 8-bit range."""
    pruned_units: list[int]
    """The indices of the pruned units."""
    means: list[float]
    """The mean activation of each pruned unit, which is folded into the next layer's bias."""


class QuantizationConfig(NamedTuple):
    layers: list[LayerQuantization]
    loss: float | None
    """The NDCG@5 lost on validation data, or None if there was no validation data."""

    @property
    def is_safe(self) -> bool:
        return self.loss is not None and self.loss <= MAX_INT8_NDCG_LOSS


@dataclass(frozen=True)
class Network:
    """Embedding, then `first`, then `dense` layers with ReLU between them."""

    method: str
    vocabulary: Vocabulary
    window: int
    encoder: Encoder
    embedding: Array
    first_layers: tuple[Layer, ...]
    dense_layers: tuple[Layer, ...]
    positions: Array | None = None
    int8: QuantizationConfig | None = None
    training: dict[str, Any] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return int(self.embedding.shape[1])

    @property
    def widths(self) -> list[int]:
        """The size of each hidden layer."""
        return [layer.weight.shape[1] for layer in self.dense_layers]

    @property
    def parameter_count(self) -> int:
        return self.embedding.size + sum(
            a.size for layer in self.first_layers + self.dense_layers for a in layer
        )

    def prune(self) -> "Network":
        """Return the network without the pruned units that `int8` lists."""
        assert self.int8 is not None
        first_layers = self.first_layers
        dense = list(self.dense_layers)
        for i, layer_config in enumerate(self.int8.layers):
            if not layer_config.pruned_units:
                continue
            weight, bias = dense[i]
            keep = np.ones(weight.shape[1], bool)
            keep[layer_config.pruned_units] = False
            dense[i] = Layer(
                weight[:, keep],
                bias + weight[:, layer_config.pruned_units] @ np.array(layer_config.means, np.float32),
            )
            if i:
                dense[i - 1] = _select_units(dense[i - 1], keep)
            else:
                parts = np.split(keep, np.cumsum([len(layer.bias) for layer in first_layers])[:-1])
                first_layers = tuple(
                    _select_units(layer, part)
                    for layer, part in zip(first_layers, parts, strict=True)
                    if part.any()
                )
        return replace(self, first_layers=first_layers, dense_layers=tuple(dense), int8=None)


def _select_units(layer: Layer, keep: Array) -> Layer:
    return Layer(layer.weight[keep], layer.bias[keep])
