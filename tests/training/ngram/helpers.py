"""Kneser-Ney models with given smoothing parameters."""

import numpy as np

from spicefast import Corpus, Vocabulary
from spicefast.training.ngram import counts
from spicefast.training.ngram import fit as ngram

VOCABULARY = Vocabulary(range(4))


def generate_smoothing_parameters(seed, order):
    return np.column_stack(
        [np.random.default_rng(seed).uniform(0.05, [1, 2, 3, 4], (order, 4)), np.ones(order)]
    )


def build_kneser_ney(rows, parameters):
    trie = counts.count_ngrams(Corpus.from_sequences(rows), 4, len(parameters))
    adjusted = ngram._compute_adjusted_counts(trie)
    return ngram._estimate(trie, adjusted, parameters, parameters, "kn", VOCABULARY, {}).validate(), adjusted
