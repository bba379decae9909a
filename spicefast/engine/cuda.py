"""Open a model on a GPU, and check its results against the CPU's."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.engine import runtime
from spicefast.engine.classifier import Classifier
from spicefast.engine.device_errors import DeviceError
from spicefast.engine.graph_engine import GraphEngine
from spicefast.engine.lowering.core import build_core
from spicefast.options import Precision
from spicefast.predictors.base import Predictor

_CHECK_LENGTHS = (0, 1, 2, 3, 5, 8, 13, 21)
# Maximum mean L1 error of a result row, relative to the CPU. It allows for reduced precision.
_TOLERANCE = 0.02


def open_on_cuda(predictor: Predictor, precision: Precision) -> GraphEngine | Classifier:
    """Return a GPU engine for `predictor`, after checking that its results match the CPU's."""
    if cause := runtime.get_cuda_error():
        raise DeviceError(cause)
    engine = (
        predictor.reopen("cuda")
        if isinstance(predictor, Classifier)
        else open_graph(predictor, "cuda", precision)
    )
    _check_engine(engine, predictor)
    return engine


def open_graph(predictor: Predictor, device: str, precision: Precision) -> GraphEngine:
    """Unless `precision` is fp32, window networks multiply in fp16, and most other models in TF32."""
    is_reduced = precision != "fp32"
    if isinstance(predictor, GraphEngine):
        graph = predictor.graph
    else:
        graph = build_core(predictor, "float16" if is_reduced else "float32")
    return GraphEngine(graph, predictor.vocabulary, predictor.describe(), device, is_reduced)


def _check_engine(engine: Predictor, reference: Predictor) -> None:
    rng = np.random.default_rng(0)
    vocabulary = reference.vocabulary
    input_ids = np.append(np.arange(len(vocabulary)), vocabulary.unk_id)
    batch = Corpus.from_sequences([rng.choice(input_ids, length).tolist() for length in _CHECK_LENGTHS])
    expected = reference.probabilities(batch, batch.lengths)
    ids, probs, _ = engine.query_prefixes(batch, batch.lengths, 5)
    first = zero_prefix_lengths(batch)
    targets = build_targets(batch, vocabulary.eos_id)
    likelihoods, expected_likelihoods = (
        x.query_prefixes(batch, first, 1, targets=targets).likelihoods for x in (engine, reference)
    )
    errors = (
        engine.probabilities(batch, batch.lengths) - expected,
        probs - np.take_along_axis(expected, ids.clip(0, vocabulary.eos_id), axis=1),
        probs + np.sort(-expected, axis=1)[:, : ids.shape[1]],
        (likelihoods - expected_likelihoods)[:, None],
    )
    if not all(np.abs(error).sum(axis=1).mean() <= _TOLERANCE for error in errors):
        raise DeviceError("the GPU's results for this model differ from the CPU's")
