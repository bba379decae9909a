"""Replay training steps as CUDA graphs: a small network's kernels take far less time than their launches."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type StepOutputs = tuple[Tensor, ...]


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: StepOutputs


class CudaGraphStep:
    """Captures `step` as a CUDA graph on the second call with the same `count` and input shapes.

    `step` must not synchronise with the CPU, and its results are valid only until the next call.
    """

    def __init__(self, step: Callable[..., StepOutputs]) -> None:
        self._step = step
        self._graphs: dict[object, _CapturedGraph | None] = {}
        # Only one graph runs at a time, so all share one memory pool.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def __call__(self, count: int, *inputs: Tensor) -> StepOutputs:
        key = count, *(x.shape for x in inputs)
        if key not in self._graphs:
            # Libraries and optimisers initialise lazily on the first call, which must not be captured.
            self._graphs[key] = None
            return _run_on_side_stream(lambda: self._step(count, *inputs))
        if (captured := self._graphs[key]) is None:
            static_inputs = [x.clone() for x in inputs]
            captured = self._graphs[key] = _run_on_side_stream(
                lambda: self._capture_graph(count, static_inputs)
            )
        for static_input, value in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(value)
        captured.graph.replay()
        return captured.results

    def _capture_graph(self, count: int, inputs: list[Tensor]) -> _CapturedGraph:
        # `torch.cuda.graph` would also empty PyTorch's allocator cache, which takes as long as many steps.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            return _CapturedGraph(graph, inputs, self._step(count, *inputs))
        finally:
            graph.capture_end()


def _run_on_side_stream[T](function: Callable[[], T]) -> T:
    """Call `function` on a side stream, because the default stream cannot be captured."""
    main_stream = torch.cuda.current_stream()
    (side_stream := _get_side_stream(main_stream.device)).wait_stream(main_stream)
    with torch.cuda.stream(side_stream):
        result = function()
    main_stream.wait_stream(side_stream)
    return result


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Cached per device, because cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def round_up_to_bucket(size: int) -> int:
    """Round `size` up to three significant bits, to limit the number of distinct batch shapes."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit
