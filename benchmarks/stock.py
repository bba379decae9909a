"""A saved network in stock onnxruntime: the peer of `infer`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx

import spicefast
from spicefast.engine import runtime

BATCH_SIZE = 512
PLAIN_EXPORT = "plain export"


def _prepare_parallel_map(function, batches, threads):
    def run():
        # One batch per thread is faster than onnxruntime's intra-op threads.
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, batches))

    return run


def _build_feeds(path, ids):
    width = runtime.create_session(path.read_bytes()).get_inputs()[0].shape[1]
    windows = spicefast.build_windows(ids, width, prefixes=True)[0].astype(np.int64)
    return [{"windows": batch} for batch in np.split(windows, range(BATCH_SIZE, len(windows), BATCH_SIZE))]


def prepare_window_inference(path, ids, threads):
    """Return a callable that computes logits from the precomputed windows of `ids`."""
    session = runtime.create_session(path.read_bytes())
    return _prepare_parallel_map(lambda feed: session.run(None, feed)[0], _build_feeds(path, ids), threads)


def prepare_engines(path, ids, threads, directory):
    """Return `prepare_window_inference` for the original file, and its dynamic and static quantisations."""
    from onnxruntime import quantization

    dynamic_path = directory / "dynamic.onnx"
    static_path = directory / "static.onnx"
    quantization.quantize_dynamic(onnx.load(path, "protobuf"), dynamic_path)
    calibration = SimpleNamespace(get_next=partial(next, iter(_build_feeds(path, ids.slice(0, 2048))), None))
    quantization.quantize_static(
        onnx.load(path, "protobuf"), static_path, calibration, activation_type=quantization.QuantType.QUInt8
    )
    files = {PLAIN_EXPORT: path, "quantize_dynamic": dynamic_path, "quantize_static": static_path}
    return {name: prepare_window_inference(file, ids, threads) for name, file in files.items()}


def _build_last_step_graph(path):
    """The saved `rnn` gives logits at every step. To rank whole prefixes, only the last state needs them."""
    model = onnx.load(path, "protobuf")
    (squeeze,) = (node for node in model.graph.node if node.op_type == "Squeeze")
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    squeeze.op_type = "Identity"
    squeeze.input[:] = [lstm.output[1]]
    lstm.output[0] = ""
    return model.SerializeToString()


def prepare_prefix_inference(path, ids, threads):
    """Return a callable that runs an `rnn` on batches of 64 prefixes, sorted by length to reduce padding."""
    session = runtime.create_session(_build_last_step_graph(path))
    metadata = spicefast.info(path)
    rows = sorted(ids, key=len)
    feeds = []
    for batch in (rows[start : start + 64] for start in range(0, len(rows), 64)):
        symbols = np.full((len(batch[-1]) + 1, len(batch)), metadata["alphabet"])
        for column, row in enumerate(batch):
            symbols[1 : len(row) + 1, column] = row
        indices = np.minimum(np.indices(symbols.shape)[0], metadata["window"] - 1)
        lengths = np.array([len(row) + 1 for row in batch], "i4")
        zeros = np.zeros((1, len(batch), metadata["hidden"][0]), "f4")
        feeds.append(
            {"symbols": symbols, "places": indices, "lengths": lengths, "hidden": zeros, "cell": zeros}
        )
    return _prepare_parallel_map(lambda feed: session.run(["logits"], feed)[0], feeds, threads)


def compute_agreement(path, logits, top_symbols):
    """Return the fraction of prefixes for which the peer's top symbol equals ours."""
    return np.mean(
        spicefast.load(path).vocabulary.numbers[np.concatenate(logits).argmax(axis=1)] == top_symbols
    )
