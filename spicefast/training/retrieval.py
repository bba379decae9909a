"""Index the training text, and learn the weights of the neighbours' votes."""

from collections.abc import Sequence

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets
from spicefast.data.vocabulary import Vocabulary
from spicefast.predictors.retrieval import (
    BYTE_BITS,
    MAX_AGREEMENT,
    MAX_NULL,
    Retrieval,
    get_key_bits_per_symbol,
    to_kernel_weights,
)
from spicefast.training.adam import minimize_with_adam
from spicefast_kernels import Array, retrieval
from spicefast_kernels.retrieval import STRIDE, WINDOW

# The newest positions that are kept, at 7 to 10 bytes each on disk.
MAX_POSITIONS = 1 << 24
# With more outputs, there are too many pairs of symbols to learn substitution probabilities.
_MAX_SUBSTITUTION_SIZE = 64
_SAMPLE_SIZE = 16_000
_BATCH_SIZE = 256
_STEPS = 200
_LEARNING_RATE = 0.08


def build_index(corpus: Corpus, vocabulary: Vocabulary) -> dict[str, Array]:
    end = vocabulary.eos_id
    text = np.pad(build_targets(corpus, end)[-MAX_POSITIONS:], WINDOW, constant_values=end)
    retrieval.fill_keys(text, get_key_bits_per_symbol(vocabulary), end, keys := np.empty(len(text), np.int64))
    order = np.argsort(keys[WINDOW:-WINDOW], kind="stable").astype(np.int32) + np.int32(WINDOW)
    return {"text": text, "order": order, "keys": keys[order[::STRIDE]]}


def rebuild_index(model: Retrieval, corpus: Corpus) -> Retrieval:
    """Return a model with the weights of `model` and an index of `corpus`."""
    arrays = model.arrays | build_index(corpus, model.vocabulary)
    return Retrieval(model.method, model.vocabulary, arrays, model.settings)


def fit_retrieval(
    index: dict[str, Array], vocabulary: Vocabulary, lags: Sequence[int], width: int, seed: int
) -> Retrieval:
    """Fit the weights to the training text itself, with each position left out of its own neighbours."""
    rng = np.random.default_rng(seed)
    text = index["text"]
    output_size = vocabulary.output_size
    substitution_size = output_size * (output_size <= _MAX_SUBSTITUTION_SIZE)
    parameters = np.concatenate(
        [np.full(WINDOW, 0.4), np.full(WINDOW + 1, 2.0), 6 * np.eye(substitution_size).ravel()]
    )

    def unpack_weights() -> dict[str, Array]:
        agreement, null, logits = np.split(parameters, [WINDOW, 2 * WINDOW + 1])
        odds = np.exp(logits).reshape(substitution_size, substitution_size)
        return {
            "agreement": agreement.clip(-MAX_AGREEMENT, MAX_AGREEMENT),
            "null": null.clip(-MAX_NULL, MAX_NULL),
            "substitutions": odds / odds.sum(axis=1, keepdims=True),
        }

    def build_model() -> Retrieval:
        return Retrieval(
            "retrieval", vocabulary, {**index, "lags": np.array(lags), **unpack_weights()}, {"width": width}
        )

    positions = rng.choice(index["order"], _SAMPLE_SIZE).astype(np.int64)
    windows = text[positions[:, None] + np.arange(-WINDOW, 0)]
    targets = text[positions]
    # Mask the symbols before a sequence's start, which belong to another sequence.
    is_before_start = np.logical_or.accumulate(windows[:, ::-1] == vocabulary.eos_id, axis=1)[:, ::-1]
    windows[is_before_start] = vocabulary.eos_id
    matches = build_model().find_neighbours(windows, positions)

    def compute_gradient() -> Array:
        rows = rng.integers(_SAMPLE_SIZE, size=_BATCH_SIZE)
        weights = unpack_weights()
        gradients = retrieval.Weights(
            np.zeros((4, 256)), np.zeros(WINDOW + 1), np.zeros((substitution_size, substitution_size))
        )
        retrieval.add_gradient(rows, matches, targets, output_size, to_kernel_weights(**weights), gradients)
        factors, null, substitutions = gradients
        agreement = (factors[:, :, None] * BYTE_BITS).sum(axis=1)
        logits = substitutions - weights["substitutions"] * substitutions.sum(axis=1, keepdims=True)
        return np.asarray(np.concatenate([agreement.ravel(), null, logits.ravel()]) / _BATCH_SIZE)

    minimize_with_adam(parameters, compute_gradient, _STEPS, _LEARNING_RATE)
    return build_model()
