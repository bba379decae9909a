"""A predictor whose accuracy depends on the prefix length."""

import numpy as np

from spicefast import Predictor, Vocabulary
from spicefast.data.prefixes import compute_prefix_lengths


class CyclePredictor(Predictor):
    """Predicts the cycle 0 1 2 0 1 2 ... confidently, and wrongly where `is_correct_at(length)` is false."""

    vocabulary = Vocabulary(range(3))

    def __init__(self, is_correct_at):
        self.is_correct_at = is_correct_at

    def probabilities(self, batch, first):
        lengths = compute_prefix_lengths(batch, first)
        return (0.02 + 0.92 * np.eye(4)[(lengths + ~self.is_correct_at(lengths)) % 3]).astype(np.float32)
