"""Run any model's ONNX graph, on CUDA or on onnxruntime's CPU provider."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import argsort_lengths, count_rows
from spicefast.data.vocabulary import Vocabulary
from spicefast.data.windows import get_narrowest_dtype
from spicefast.engine import driver, runtime
from spicefast.engine.head import HeadSpec, build_head
from spicefast.engine.lowering import core
from spicefast.engine.prefix_states import PrefixSpans, locate_prefixes, read_prefixes
from spicefast.engine.staging import StagingBuffer, StagingPool
from spicefast.engine.tensor import as_int64
from spicefast.predictors.base import StatefulPredictor
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
    allocate_result,
    clamp_likelihoods,
)
from spicefast.predictors.states import States
from spicefast_kernels import Array

MAX_BATCH_SIZES = {"cpu": 256, "cuda": 1 << 15}
# Maximum elements in a run's largest tensor: about the cache size on the CPU, a fraction of memory on a GPU.
_MAX_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 28}
_DEVICE_BYTES_PER_ELEMENT = 256
# Each head is a session that keeps its device memory.
_MAX_CACHED_HEADS = 4


class GraphEngine(StatefulPredictor):
    """A Predictor for any model's graph. A state is the prefix, and every query runs the graph.

    Every run has `batch_size` rows. cuBLAS picks its kernels by shape, so a fixed shape keeps a row's result
    independent of its batch.
    """

    max_state_rows = 1 << 18
    has_fast_top_k = True
    has_fast_likelihood = True

    def __init__(
        self,
        graph: core.CoreGraph,
        vocabulary: Vocabulary,
        description: Mapping[str, Any],
        device: str = "cpu",
        is_reduced_precision: bool = False,
    ) -> None:
        self.graph = graph
        self.vocabulary = vocabulary
        self._description = dict(description)
        self._device = device
        self._is_reduced_precision = is_reduced_precision
        requirements = graph.requirements
        self.context = None if requirements.reads_whole_prefix else requirements.context
        """How many of a prefix's last symbols the graph reads, or None for all."""
        self.batch_size = _choose_batch_size(device, max(requirements.row_width, vocabulary.output_size))
        use_tf32 = is_reduced_precision and requirements.allows_tf32
        with runtime.translate_device_errors(device):
            self._session = runtime.create_session(graph.model.SerializeToString(), device, use_tf32=use_tf32)
        self._staging = StagingPool(device)
        self._open_head = lru_cache(_MAX_CACHED_HEADS)(
            lambda spec: runtime.create_session(build_head(vocabulary.output_size, spec), device)
        )

    @property
    def runs_on(self) -> str:
        if self._device == "cpu":
            return "the CPU in fp32, as an ONNX graph"
        return f"CUDA in {'mixed precision' if self._is_reduced_precision else 'fp32'}"

    def describe(self) -> dict[str, Any]:
        return dict(self._description)

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        count_rows(batch, first, self.vocabulary)
        return read_prefixes(batch, first, origin, self.context)

    def predict_proba(self, states: States) -> Array:
        rows = np.empty((len(states), self.vocabulary.output_size), np.float32)
        self._fill_results(states, HeadSpec(), {"rows": rows})
        return rows

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        result = allocate_result(self.vocabulary, len(states), k, targets)
        outputs = {"ids": result.ids, "probs": result.probs} if k else {}
        if targets is not None:
            outputs["likelihoods"] = result.likelihoods[:, None]
        mask = mask if k else None
        if outputs:
            spec = HeadSpec(
                result.ids.shape[1], is_filtered=mask is not None, has_targets=targets is not None
            )
            self._fill_results(states, spec, outputs, mask, targets)
        if mask is not None:
            is_excluded = result.probs < 0
            result.ids[is_excluded] = -1
            result.probs[is_excluded] = np.nan
        if targets is not None:
            result.likelihoods[:] = clamp_likelihoods(
                result.likelihoods, targets < self.vocabulary.output_size
            )
        return result

    def _fill_results(
        self,
        states: States,
        spec: HeadSpec,
        results: Mapping[str, Array],
        mask: OutputMask | None = None,
        targets: Array | None = None,
    ) -> None:
        """Fill `results`, which are named as the head's outputs are and have a row for each state."""
        spans = locate_prefixes(states, self.context)
        # A scan runs to the longest prefix of its batch, so prefixes are sorted by length. The order is
        # descending, so that the last, partial batch has the shortest.
        order = argsort_lengths(spans.lengths)[::-1] if self.context is None else None
        for start in range(0, len(states), self.batch_size):
            rows = (
                slice(start, start + self.batch_size)
                if order is None
                else order[start : start + self.batch_size]
            )
            prefixes = spans.copy_rows(rows)
            with self._staging.acquire() as buffer, runtime.translate_device_errors(self._device):
                head_feed = {
                    "probabilities": self.run_core(self._stage_prefixes(buffer, prefixes, spans, rows)),
                    "row_count": as_int64(len(prefixes)),
                }
                if mask is not None:
                    head_feed["is_allowed"] = mask.outputs.copy()
                    head_feed["excluded"] = _list_excluded(mask.take(rows))
                if targets is not None:
                    known_targets = np.minimum(targets[rows, None], self.vocabulary.eos_id)
                    head_feed["targets"] = buffer.copy_padded(known_targets, len(prefixes), np.int32)
                outputs = [buffer.allocate((len(prefixes), x.shape[1]), x.dtype) for x in results.values()]
                runtime.run_session(self._open_head(spec), head_feed, dict.fromkeys(results, "cpu"), outputs)
                for result, output in zip(results.values(), outputs, strict=True):
                    result[rows] = output

    def run_core(self, feed: Mapping[str, Any]) -> Any:
        """Return the probabilities as a value that stays on the device."""
        return runtime.run_session(self._session, feed, {core.PROBABILITIES: self._device})[0]

    def _stage_prefixes(
        self, buffer: StagingBuffer, prefixes: Corpus, spans: PrefixSpans, rows: Array | slice
    ) -> dict[str, Array]:
        """Return the core's inputs. The batch is padded with empty prefixes."""
        event_count = max(len(prefixes.symbols), 1)
        lengths = spans.lengths[rows]
        feed = {
            core.SYMBOLS: buffer.copy_padded(
                prefixes.symbols, event_count, get_narrowest_dtype(self.vocabulary.input_size)
            ),
            core.ENDS: buffer.copy_padded(prefixes.offsets[1:, None], self.batch_size, np.int32),
            core.LENGTHS: buffer.copy_padded(lengths[:, None], self.batch_size, np.int32),
        }
        if self.context is None:
            feed[core.MAX_LENGTH] = np.array(lengths.max())
        if column_count := self.graph.requirements.column_count:
            feed[core.COLUMNS] = buffer.copy_padded(
                prefixes.resize_columns(column_count), event_count, np.float64
            )
        return feed


def _choose_batch_size(device: str, row_width: int) -> int:
    element_count = _MAX_ELEMENTS[device]
    if device == "cuda":
        element_count = min(element_count, driver.get_total_memory() // _DEVICE_BYTES_PER_ELEMENT)
    row_count = min(max(element_count // row_width, 1), MAX_BATCH_SIZES[device])
    return 1 << row_count.bit_length() - 1


def _list_excluded(mask: OutputMask) -> Array:
    """Return int32 (1, n): the flat indices of the outputs that each row's own prefix excludes."""
    output_count = len(mask.outputs)
    counts = mask.stops - mask.starts
    symbols = Corpus.unchecked(mask.seen, as_int64(0), 0).gather_ranges(mask.starts, counts).symbols
    indices = (np.arange(len(counts), dtype=np.int32) * output_count).repeat(counts) + symbols
    return indices[None, symbols < output_count]
