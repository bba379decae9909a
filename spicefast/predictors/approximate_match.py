"""Approximate matching on an n-gram model: one mismatch does not end a long match. Used by saved mixtures."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows
from spicefast.predictors.base import StatefulPredictor
from spicefast.predictors.ngram import NGramModel
from spicefast.predictors.states import States
from spicefast_kernels import Array
from spicefast_kernels.ngram import backoff


class ApproximateMatchNGram(StatefulPredictor):
    """Predicts from training text that nearly matches the prefix, as in related proteins or near-duplicates.

    A row is interpolated towards uniform as the match confidence falls, which a mixture's gate can detect.
    """

    def __init__(self, model: NGramModel, decay: float) -> None:
        """`decay` multiplies the confidence from earlier matching symbols at each step."""
        self.model = model
        self.decay = decay
        self.vocabulary = model.vocabulary

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        row_count = count_rows(batch, first, self.vocabulary)
        trie = self.model.trie
        if origin is None:
            initial_state = np.array([trie.initial_context, 1, trie.initial_context], np.int32)
            origin = States(
                contexts=np.tile(initial_state, (len(batch), 1)),
                confidences=np.full(len(batch), 1 - self.decay),
            )
        contexts = np.empty((row_count, 3), np.int32)
        confidences = np.empty(row_count)
        prob = self.model.arrays["prob"]
        backoff.track_approximate_matches(
            batch.symbols,
            batch.offsets,
            first,
            trie,
            prob,
            self.decay,
            backoff.MatchStates(**origin.arrays),
            backoff.MatchStates(contexts, confidences),
        )
        return States(contexts=contexts, confidences=confidences)

    def predict_proba(self, states: States) -> Array:
        contexts = states["contexts"][:, 2].copy()
        match_confidence = states["confidences"].astype(np.float32)
        out = self.model.predict_proba(States(contexts=contexts))
        out *= match_confidence[:, None]
        out += ((1 - match_confidence) / self.vocabulary.output_size)[:, None]
        return out
