"""The paper's MLP as the CUDA engine builds it, compared with graphs that each differ in one choice."""

from typing import NamedTuple

import numpy as np

import spicefast
from benchmarks.gpu.mlp import DTYPES, TOP_K, sample_windows, train_paper_mlp
from benchmarks.gpu.timing import time_interleaved
from benchmarks.workloads import windows_to_prefixes
from spicefast.engine import runtime, top_k
from spicefast.engine.builder import Builder
from spicefast.engine.lowering.networks import align_width
from spicefast.engine.tensor import concatenate, look_up

WINDOW_COUNTS = {"cuda": 1 << 21, "cpu": 1 << 12}
BATCH_SIZES = {"cuda": 1 << 15, "cpu": 1 << 8}


class Choices(NamedTuple):
    is_aligned: bool = True
    has_bias_unit: bool = True
    last_dtype: str | None = None
    selection: str = "MaxPool"
    batch_factor: float = 1
    is_captured: bool = False


ALTERNATIVES = {
    "the engine's choices": Choices(),
    "Gemm with a bias": Choices(has_bias_unit=False),
    "Gemm with a bias, and unaligned widths": Choices(has_bias_unit=False, is_aligned=False),
    "the last layer in fp32": Choices(last_dtype="float32"),
    "TopK": Choices(selection="TopK"),
    "rounds of ArgMax": Choices(selection="ArgMax"),
    "a quarter of the batch": Choices(batch_factor=0.25),
    "four times the batch": Choices(batch_factor=4),
    "a CUDA graph": Choices(is_captured=True),
}


def time_alternatives(device, directory):
    model = spicefast.load(train_paper_mlp(directory), device="cpu", precision="fp32")
    network = model.predictor.network
    candidates = {}
    for name, choices in ALTERNATIVES.items():
        if choices.is_captured and device != "cuda":
            continue
        windows = sample_windows(network, int(BATCH_SIZES[device] * choices.batch_factor))
        run_batches, ids = _bind_session(
            _build_graph(network, choices, DTYPES[device]), windows, choices, device
        )
        run_batches()
        batch = windows_to_prefixes(windows[:2000])
        expected = model.predictor.query_prefixes(batch, batch.lengths, 1).ids[:, 0]
        if np.mean(ids.numpy()[:2000, 0] == expected) < 0.97:
            raise SystemExit(f"With {name}, the graph ranks wrongly.")
        candidates[name] = run_batches
    time_interleaved(candidates, WINDOW_COUNTS[device])


def _bind_session(model, windows, choices, device):
    """Return a function that ranks the batch repeatedly on one stream, and the value that gets the ids."""
    settings = (
        {"use_tf32": "0", "enable_cuda_graph": str(int(choices.is_captured))} if device == "cuda" else {}
    )
    session = runtime.ort.InferenceSession(model, providers=[(runtime.PROVIDERS[device], settings)])
    ids = runtime.to_ort_value(np.zeros((len(windows), TOP_K), np.int64), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("windows", runtime.to_ort_value(windows, device))
    binding.bind_ortvalue_output("ids", ids)

    def run_batches():
        for _ in range(WINDOW_COUNTS[device] // len(windows)):
            session.run_with_iobinding(binding)

    return run_batches, ids


def _build_graph(network, choices, dtype):
    """Padding is last in each layer's output, and its last unit is 1."""

    def pad_to(array, *shape):
        return np.pad(array, [(0, size - old) for size, old in zip(shape, array.shape, strict=True)])

    choose_width = align_width if choices.is_aligned else int
    dim = choose_width(network.dim)
    embedding = pad_to(network.embedding, network.vocabulary.input_size, dim)
    embedding[:, network.dim :] = 1
    (filters,) = network.encoder.list_filters(network)
    first_weight = pad_to(filters, len(filters), network.window, dim).reshape(len(filters), -1)

    graph = Builder()
    windows = graph.add_input("windows", "int32", "batch", network.window)
    width = network.window * dim
    value = look_up(embedding.astype(dtype), windows).reshape(-1, width)
    for weight, bias in [(first_weight, network.first_layers[0].bias), *network.dense_layers[:-1]]:
        weight = pad_to(weight, choose_width(len(bias)), width)
        bias = np.append(bias, np.ones(len(weight) - len(bias)))
        if choices.has_bias_unit:
            weight[:, -1] = bias
        value = value @ weight.T if choices.has_bias_unit else value.apply("Gemm", weight.T, bias)
        value = value.apply("Relu")
        width = len(bias)

    weight, bias = network.dense_layers[-1]
    logits = value.astype(choices.last_dtype or dtype) @ pad_to(weight, choose_width(len(bias)), width).T
    rows = (logits.slice(0, len(bias)).astype("float32") + bias).apply("Softmax")
    graph.add_output(_select_ids(rows, len(bias), choices.selection), "ids", "batch", TOP_K)
    return graph.serialize()


def _select_ids(rows, width, selection):
    if selection == "MaxPool":
        return top_k.select_by_pooling(rows, width, TOP_K)[1]
    if selection == "TopK":
        return rows.select_top_k(TOP_K)[1]
    columns = []
    for _ in range(TOP_K):
        if columns:
            rows = rows.put_along_rows(columns[-1], columns[-1].astype("float32").clip(high=-1))
        columns.append(rows.apply("ArgMax", dtype="int64", axis=1))
    return concatenate(columns)
