"""Base classes of the networks' CPU engines and of users' ONNX classifiers."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from spicefast.engine.network import Network
from spicefast.engine.top_k_cache import TopKCache
from spicefast.predictors.base import StatefulPredictor, query_by_overfetching
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
    allocate_result,
)
from spicefast.predictors.states import States
from spicefast.predictors.windowed import WindowPredictor
from spicefast_kernels import Array, topk

_MAX_BATCH_SYMBOLS = 1 << 21


class Engine(StatefulPredictor):
    """Runs one of spicefast's own networks."""

    def __init__(self, network: Network, runs_on: str) -> None:
        self.network = network
        self.vocabulary = network.vocabulary
        self._runs_on = runs_on

    @property
    def runs_on(self) -> str:
        return self._runs_on

    def describe(self) -> dict[str, Any]:
        network = self.network
        quantization = self.network.int8
        metadata = {
            "method": network.method,
            "window": network.window,
            "dim": network.dim,
            "hidden": network.widths,
            "parameters": network.parameter_count,
            **network.training,
        }
        if quantization is not None:
            pruned_widths = [
                width - len(layer.pruned_units)
                for width, layer in zip(network.widths, quantization.layers, strict=True)
            ]
            metadata |= {
                "int8_hidden": pruned_widths,
                "int8_loss": quantization.loss,
                "int8_by_default": quantization.is_safe,
            }
        return metadata


class CachedWindowPredictor(WindowPredictor):
    """A network over windows, which caches the top k of each distinct window."""

    has_fast_top_k = True

    def __init__(self, window: int) -> None:
        self.window = window
        self.max_state_rows = _MAX_BATCH_SYMBOLS // window
        self._top_k_cache = TopKCache()

    @abstractmethod
    def iter_blocks(self, windows: Array) -> Iterator[tuple[slice, Array]]:
        """Yield (row slice, probabilities) blocks for int32 `windows` of valid ids."""

    def fill_top_k(self, windows: Array, ids: Array, probs: Array) -> None:
        """Write the top k of each window to `ids` and `probs`, bypassing the cache."""
        for rows, block in self.iter_blocks(windows):
            topk.fill_top_k(block, ids[rows], probs[rows])

    def predict_proba(self, states: States) -> Array:
        return concatenate_blocks(
            self.iter_blocks(states["windows"]), len(states), self.vocabulary.output_size
        )

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        if targets is not None:
            return super().query(states, k, mask, targets)
        if mask is not None:
            return query_by_overfetching(self, states, k, mask, targets)
        result = allocate_result(self.vocabulary, len(states), k, targets)
        if k:
            self._top_k_cache.fill(states["windows"], result.ids, result.probs, self.fill_top_k)
        return result


class WindowEngine(Engine, CachedWindowPredictor):
    def __init__(self, network: Network, runs_on: str) -> None:
        Engine.__init__(self, network, runs_on)
        CachedWindowPredictor.__init__(self, network.window)


def concatenate_blocks(blocks: Iterator[tuple[slice, Array]], row_count: int, output_size: int) -> Array:
    out = np.empty((row_count, output_size), np.float32)
    for span, block in blocks:
        out[span] = block
    return out
