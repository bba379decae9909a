"""Per-sequence statistics of a model's probabilities."""

import math
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.predictors.base import Predictor
from spicefast_kernels import Array
from spicefast_kernels.surprise import summarise_surprisal

UNSEEN_SURPRISAL = -math.log(1e-30)
"""The surprisal assigned to an unseen symbol in a sequence's log-probability."""
_EXPECTED_SYMBOL_COUNT = 3


class SequenceStatistics(NamedTuple):
    """Arrays with a row for each sequence. Surprisal is -ln of a probability."""

    positions: Array
    total_surprisal: Array
    """The summed surprisal of the known symbols and END."""
    max_surprisal: Array
    """The maximum surprisal of a known symbol or END."""
    unseen_counts: Array
    """The number of symbols that the model never saw."""
    new_ngrams: Array
    """The number of prefixes that end in an n-gram not seen in training. 0 except for n-gram models."""
    worst_positions: Array
    """The least likely position, as an index into the concatenated positions of all sequences."""
    expected_ids: Array
    """The top-ranked symbol ids at `worst`."""
    is_open: Array
    """Whether the sequence is treated as an open case, whose END has a surprisal of 0."""


def compute_sequence_statistics(
    predictor: Predictor, corpus: Corpus, is_known: Array | None = None, may_be_open: Array | bool = False
) -> SequenceStatistics:
    """`is_known` is a mask of the outputs seen in training, or None if that is the whole vocabulary.

    A sequence with `may_be_open` set is treated as open if the probability of its END is below 0.5.
    """
    first = zero_prefix_lengths(corpus)
    targets = build_targets(corpus, predictor.vocabulary.eos_id)
    if predictor.has_fast_likelihood:
        # Only the least likely position of each sequence is ranked, below.
        states = predictor.compute_states(corpus, first)
        likelihoods = predictor.query(states, targets=targets).likelihoods
    else:
        top_ids, _, likelihoods = predictor.query_prefixes(
            corpus, first, _EXPECTED_SYMBOL_COUNT, targets=targets
        )
    if is_known is not None:
        likelihoods *= is_known[targets]
    end_positions = corpus.offsets[1:] + np.arange(len(corpus))
    is_open = may_be_open & (likelihoods[end_positions] < 0.5)
    likelihoods[end_positions[is_open]] = 1
    total_surprisal, max_surprisal, unseen_counts, worst_positions = summarise_surprisal(
        likelihoods, corpus.offsets
    )
    if predictor.has_fast_likelihood:
        new_ngrams = predictor.count_new_ngrams(states, corpus.offsets)
        expected_ids = predictor.query(states.take(worst_positions), _EXPECTED_SYMBOL_COUNT).ids
    else:
        new_ngrams = np.zeros_like(unseen_counts)
        expected_ids = top_ids[worst_positions]
    return SequenceStatistics(
        corpus.lengths + 1,
        total_surprisal,
        max_surprisal,
        unseen_counts,
        new_ngrams,
        worst_positions,
        expected_ids,
        is_open,
    )
