"""End-to-end training and ranking on synthetic data whose true next-symbol distribution is known."""

import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from spicefast import api
from spicefast.data.corpus import Corpus
from spicefast.formats.lines import spice
from spicefast.options import validate_option
from spicefast.tasks.evaluate.metrics import compute_observed_ndcg
from spicefast.training.extra import require_train_extra
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
_ALPHABET_SIZE = 12
_END_PROBABILITY = 0.06
_TRAINING_SEQUENCE_COUNT = 12_000
_MAX_PREFIX_LENGTH = 24


class DemoResult(NamedTuple):
    prefixes: int
    training_seconds: float
    ranking_seconds: float
    runs_on: str
    ndcg5: float
    best_ndcg5: float


class SequenceGenerator:
    """A random process whose next symbol depends on the last symbol and on the third from last."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        # The last row of either axis stands for "before the start", and the last column for END.
        symbols = self._rng.dirichlet(np.full(_ALPHABET_SIZE, 0.2), (_ALPHABET_SIZE + 1, _ALPHABET_SIZE + 1))
        self.table = np.concatenate(
            [symbols * (1 - _END_PROBABILITY), np.full((*symbols.shape[:2], 1), _END_PROBABILITY)], axis=2
        )
        self._cumulative = np.cumsum(symbols, axis=2)[:, :, :-1].astype(np.float32)

    def generate_sequences(self, count: int) -> Corpus:
        return self._generate_sequences(self._rng.geometric(_END_PROBABILITY, count) - 1)[0]

    def generate_prefixes(self, count: int) -> tuple[Corpus, Array, Array]:
        """Return `count` prefixes, their target symbols and the optimal top-5 rankings, with -1 for END."""
        corpus, history = self._generate_sequences(self._rng.integers(_MAX_PREFIX_LENGTH + 1, size=count))
        targets = np.where(self._rng.random(count) < _END_PROBABILITY, -1, self._sample_symbols(history))
        best_rankings = np.argsort(-self.table, axis=2)[:, :, :5]
        return (
            corpus,
            targets,
            np.where(best_rankings == _ALPHABET_SIZE, -1, best_rankings)[history[:, 0], history[:, 2]],
        )

    def _generate_sequences(self, lengths: Array) -> tuple[Corpus, Array]:
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        symbols = np.empty(offsets[-1], np.int32)
        history = np.full((len(lengths), 3), _ALPHABET_SIZE, np.int8)
        for step in range(lengths.max()):
            active_rows = np.flatnonzero(lengths > step)
            active_history = history[active_rows]
            symbols[offsets[active_rows] + step] = next_symbols = self._sample_symbols(active_history)
            history[active_rows] = np.column_stack([active_history[:, 1:], next_symbols])
        return Corpus(symbols, offsets), history

    def _sample_symbols(self, history: Array) -> Array:
        uniform_samples = self._rng.random((len(history), 1), np.float32)
        return np.asarray((self._cumulative[history[:, 0], history[:, 2]] < uniform_samples).sum(axis=1))


def run_demo(prefixes: int = 1_000_000, seed: int = 0) -> DemoResult:
    """Train a small MLP on generated sequences, and rank from file to file, all in a temporary folder.

    Args:
        prefixes: How many prefixes to rank.
        seed: Picks the random source of the sequences.

    Returns:
        The seconds that each step took, the NDCG@5, and the best NDCG@5 that any model could have.

    Example:
        >>> spicefast.run_demo(prefixes=1000).prefixes
        1000
    """
    seed = validate_option("seed", seed)
    prefixes = validate_option("prefixes", prefixes)
    require_train_extra("The demo")
    source = SequenceGenerator(seed)
    with tempfile.TemporaryDirectory(prefix="spicefast-") as directory:
        model_path, prefix_path, ranking_path = (
            Path(directory, name) for name in ("mlp.onnx", "prefixes", "ranks.npy")
        )
        start_time = time.perf_counter()
        api.train(
            source.generate_sequences(_TRAINING_SEQUENCE_COUNT),
            "mlp",
            output=model_path,
            seed=seed,
            hidden=(128, 64),
            epochs=6,
            vectors="learned",
        )
        training_seconds = time.perf_counter() - start_time
        _log.info("Generating and ranking %s prefixes.", f"{prefixes:,}")
        corpus, targets, best_rankings = source.generate_prefixes(prefixes)
        model = api.load(model_path)
        # The first iteration compiles the kernels, so only the second is timed.
        for batch in corpus.slice(0, 1), corpus:
            prefix_path.write_bytes(spice.dumps(batch))
            start_time = time.perf_counter()
            model.infer(prefix_path, ranking_path)
        ranking_seconds = time.perf_counter() - start_time
        ndcg5 = compute_observed_ndcg(np.load(ranking_path), targets)
    return DemoResult(
        prefixes,
        training_seconds,
        ranking_seconds,
        model.runs_on,
        ndcg5,
        compute_observed_ndcg(best_rankings, targets),
    )
