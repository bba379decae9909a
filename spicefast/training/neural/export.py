"""Convert a trained PyTorch module to a Network, and check that its ONNX graph gives the same logits."""

from typing import Any

import numpy as np
import torch

from spicefast.data.vocabulary import Vocabulary
from spicefast.engine import graphs, runtime
from spicefast.engine.encoders import ENCODERS
from spicefast.engine.network import Network
from spicefast.errors import SpicefastError
from spicefast.training.neural.networks import Module, WholePrefixNetwork, convert_linear_layer, to_array
from spicefast_kernels import Array


def export_network(
    model: Module, method: str, vocabulary: Vocabulary, window: int, training: dict[str, Any]
) -> Network:
    model = model.cpu().eval()
    network = Network(
        method=method,
        vocabulary=vocabulary,
        window=window,
        encoder=ENCODERS[model.first.kind],
        embedding=to_array(
            model.compute_embeddings() if isinstance(model, WholePrefixNetwork) else model.embedding.weight
        ),
        positions=to_array(model.place_embedding.weight) if isinstance(model, WholePrefixNetwork) else None,
        first_layers=model.first.export_layers(),
        dense_layers=tuple(map(convert_linear_layer, model.dense)),
        training=training,
    )
    check_export(model, network)
    return network


def check_export(model: Module, network: Network) -> None:
    session = runtime.create_session(graphs.build_standard_graph(network).serialize())
    rng = np.random.default_rng(0)
    for row_count in (1, 67):
        with torch.no_grad():
            feed, expected = _build_test_case(model, network, row_count, rng)
        error = np.abs(session.run(["logits"], feed)[0] - expected).max()
        tolerance = 1e-3 * max(np.abs(expected).max(), 1)
        if not error <= tolerance:
            raise SpicefastError(
                f"The ONNX graph differs from PyTorch by {error:.3g} (tolerance {tolerance:.3g}), "
                "so no model was made. Update torch and onnxruntime, and report this if it stays."
            )


def _build_test_case(
    model: Module, network: Network, row_count: int, rng: np.random.Generator
) -> tuple[dict[str, Array], Array]:
    """Return random inputs for the graph, and PyTorch's logits for them."""
    if not network.encoder.reads_prefix:
        windows = rng.integers(network.vocabulary.input_size, size=(row_count, network.window))
        return {"windows": windows}, model(torch.from_numpy(windows)).numpy()
    step_count = 3 + row_count % 5
    symbols, positions = (
        rng.integers(n, size=(step_count, row_count)) for n in (network.vocabulary.input_size, network.window)
    )
    hidden, cell = rng.random((2, 1, row_count, network.widths[0]), np.float32)
    inputs = [torch.from_numpy(x) for x in (symbols, positions, hidden, cell)]
    logits = model(*inputs[:2], tuple(inputs[2:]))[0].numpy()
    lengths = np.full(row_count, step_count, np.int32)
    return {
        "symbols": symbols,
        "places": positions,
        "lengths": lengths,
        "hidden": hidden,
        "cell": cell,
    }, logits
