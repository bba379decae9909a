"""Training prefixes for the scorer, held out from the data that the item tables are built from.

They cover both types of query: new sequences, and continuations of known sequences.
"""

from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, compute_prefix_lengths
from spicefast.data.windows import extract_windows
from spicefast.training.splitting.suffixes import split_suffixes
from spicefast_kernels.neighbours.candidates import WINDOW
from spicefast_kernels.neighbours.scorer import Examples


class ScorerFold(NamedTuple):
    train: Corpus
    """Training data for the tables. The sequences that directly precede the held-out ones are last."""
    examples: Examples
    """Windows, their next symbols, and whether END is a possible target for each."""


def build_fold(corpus: Corpus, fold_index: int, eos_id: int) -> ScorerFold:
    corpus = corpus.with_columns(None)
    train, held_out, min_prefix_lengths, whole_count = split_suffixes(corpus, fold_index)
    prefix_counts = held_out.lengths - min_prefix_lengths + 1
    targets = build_targets(held_out, eos_id)[
        (held_out.offsets[:-1] + np.arange(len(held_out))).repeat(prefix_counts)
        + compute_prefix_lengths(held_out, min_prefix_lengths)
    ]
    # Suffixes over-represent END, so END targets come only from whole sequences, if there are any.
    may_end = ((np.arange(len(held_out)) >= len(held_out) - whole_count) | (not whole_count)).repeat(
        prefix_counts
    )
    is_kept = may_end | (targets != eos_id)
    return ScorerFold(
        train,
        Examples(
            extract_windows(held_out, min_prefix_lengths, WINDOW, eos_id, np.int32)[is_kept],
            targets[is_kept],
            may_end[is_kept],
        ),
    )
