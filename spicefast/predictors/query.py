"""The arguments and the result of `Predictor.query`, and its answer from whole probability rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast_kernels import Array, filters, topk
from spicefast_kernels.filters import OutputMask as OutputMask

_NO_LIKELIHOODS = np.empty(0, np.float32)
_MIN_LIKELIHOOD = 1e-30


class QueryResult(NamedTuple):
    ids: Array
    """(states, k) int32, the most probable outputs first. A row with too few allowed outputs ends with -1."""
    probs: Array
    """(states, k) float32, their probabilities, or NaN beside -1."""
    likelihoods: Array
    """(states,) float32, the probability of each target, or empty if there are no targets."""


def allocate_result(vocabulary: Vocabulary, row_count: int, k: int, targets: Array | None) -> QueryResult:
    if k < 0:
        raise DataError(f"k must be at least 0, got {k}.")
    if targets is not None and len(targets) != row_count:
        raise DataError(f"`targets` must have one id for each of {row_count} states, got {len(targets)}.")
    shape = row_count, min(k, vocabulary.output_size)
    likelihoods = _NO_LIKELIHOODS if targets is None else np.empty(row_count, np.float32)
    return QueryResult(np.empty(shape, np.int32), np.empty(shape, np.float32), likelihoods)


def fill_from_blocks(
    result: QueryResult, blocks: Iterable[tuple[slice, Array]], mask: OutputMask | None, targets: Array | None
) -> QueryResult:
    """Answer a query from `blocks` of probability rows, each with its slice of the rows. Return `result`."""
    ids, probs, likelihoods = result
    for rows, block in blocks:
        if targets is not None:
            topk.fill_target_probs(block, targets[rows], _MIN_LIKELIHOOD, likelihoods[rows])
        if ids.shape[1]:
            allowed_block = block if mask is None else filters.mask_disallowed(block, mask[:], rows.start)
            topk.fill_top_k(allowed_block, ids[rows], probs[rows])
    if mask is not None:
        ids[np.isnan(probs)] = -1
    return result


def gather_likelihoods(rows: Array, targets: Array) -> Array:
    """Return each row's probability of its target."""
    likelihoods = np.empty(len(rows), np.float32)
    topk.fill_target_probs(rows, targets, _MIN_LIKELIHOOD, likelihoods)
    return likelihoods


def clamp_likelihoods(likelihoods: Array, are_known: Array) -> Array:
    """Clamp `likelihoods` to at least 1e-30, except that they are 0 where `are_known` is False."""
    return np.asarray(np.maximum(likelihoods, _MIN_LIKELIHOOD) * are_known)
