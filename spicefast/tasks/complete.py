"""Suffix prediction: each prefix's medoid suffix or sampled suffixes, and outcome probabilities."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.silence import compute_silences
from spicefast.data.vocabulary import Vocabulary
from spicefast.formats.results.table import Column, Table
from spicefast.formatting import format_count
from spicefast.predictors.base import Predictor
from spicefast.predictors.rollout import sample_suffixes, split_state_groups
from spicefast.predictors.states import States
from spicefast.tasks.as_of import NO_SILENCE, Silence
from spicefast.tasks.outcomes import OutcomeEstimator, OutcomeQuestions
from spicefast.tasks.pipeline import InputBatch, Task, slice_dataset
from spicefast.tasks.time_prediction import build_time_columns, predict_times
from spicefast_kernels import Array, paths
from spicefast_kernels.medoid import find_medoids

_log = logging.getLogger(__name__)
# Number of sampled suffixes from which the medoid is selected. Selection is quadratic in it.
MEDOID_SAMPLE_COUNT = 150
# Upper bound on the suffix count times the maximum suffix length in one rollout.
_MAX_ROLLOUT_SYMBOLS = 1 << 24
_MAX_ROWS = 1 << 15
_PREFIXES_PER_BATCH = 1 << 11
_MAX_SYMBOLS_PER_BATCH = 1 << 21


def _sample_stratified_uniforms(seed: int, sample_indices: Array, step: int) -> Array:
    """Latin hypercube sampling: at each step the samples cover [0, 1) evenly, which reduces variance."""
    uniforms = paths.generate_uniforms(seed, np.arange(MEDOID_SAMPLE_COUNT + 1), step)
    return np.asarray((np.argsort(uniforms[1:]) + uniforms[0])[sample_indices] / MEDOID_SAMPLE_COUNT)


def _compute_max_rollout_rows(max_length: int) -> int:
    return min(_MAX_ROLLOUT_SYMBOLS // max_length, _MAX_ROWS)


def predict_medoid_suffixes(predictor: Predictor, states: States, seed: int, max_length: int) -> Corpus:
    """Return each state's medoid suffix. All use the same random numbers, so equal prefixes agree."""
    parts = []
    for group in split_state_groups(
        predictor, states, MEDOID_SAMPLE_COUNT, _compute_max_rollout_rows(max_length)
    ):
        sample_indices = np.arange(len(group) * MEDOID_SAMPLE_COUNT)
        suffixes = sample_suffixes(
            predictor,
            group,
            sample_indices // MEDOID_SAMPLE_COUNT,
            sample_indices % MEDOID_SAMPLE_COUNT,
            _sample_stratified_uniforms,
            seed,
            max_length,
        )
        # Remap to dense ids, so that the kernel's table does not grow with the vocabulary size.
        is_used = np.bincount(suffixes.symbols, minlength=1) > 0
        dense_ids = (np.cumsum(is_used, dtype=np.int32) - 1)[suffixes.symbols]
        parts.append(
            suffixes.take(find_medoids(dense_ids, suffixes.offsets, MEDOID_SAMPLE_COUNT, int(is_used.sum())))
        )
    return Corpus.concatenate(parts)


@dataclass(frozen=True)
class SuffixTask(Task):
    sample_count: int | None
    questions: OutcomeQuestions
    max_length: int
    seed: int
    ends_with: Sequence[int] = ()
    silence: Silence = NO_SILENCE

    counts_rows = True

    @property
    def _rows_per_batch(self) -> int:
        return min(_MAX_SYMBOLS_PER_BATCH // self.max_length, _MAX_ROWS)

    @property
    def part_count(self) -> int:
        return math.ceil((self.sample_count or 1) / self._rows_per_batch)

    def split_into_batches(self, data: Dataset, vocabulary: Vocabulary) -> Iterable[Dataset]:
        batch_size = self._rows_per_batch // self.sample_count if self.sample_count else _PREFIXES_PER_BATCH
        return slice_dataset(data, max(batch_size, 1))

    def compute_table(self, predictor: Predictor, corpus: Corpus, batch: InputBatch) -> Table:
        conditioned = self.condition_predictor(predictor, batch)
        states = conditioned.compute_states(corpus, corpus.lengths)
        # The medoid suffix depends only on the state.
        distinct_states, state_indices = states.deduplicate()
        if self.sample_count is None:
            suffix_count = 1
            suffixes = predict_medoid_suffixes(conditioned, distinct_states, self.seed, self.max_length).take(
                state_indices
            )
            ids = batch.data.ids
        else:
            first_sample = batch.part_index * self._rows_per_batch
            suffix_count = min(self.sample_count - first_sample, self._rows_per_batch)
            suffixes = self._sample_suffixes(
                conditioned, states, suffix_count, batch.first_index * self.sample_count + first_sample
            )
            ids = [name for name in batch.data.get_names(batch.first_index) for _ in range(suffix_count)]
        # Sampling runs one step past `longest`, to detect a suffix that ends at exactly that length.
        has_ended = suffixes.lengths <= self.max_length
        columns: dict[str, Column] = {
            "rest": suffixes.gather_ranges(suffixes.offsets[:-1], suffixes.lengths - ~has_ended)
        }
        estimator = OutcomeEstimator(
            predictor, conditioned, self.silence.waits, batch.as_of, self.max_length, self.seed
        )
        case_indices = np.arange(len(corpus)).repeat(suffix_count)
        columns |= self.questions.compute_chance_columns(estimator, corpus, case_indices)
        columns["ended"] = has_ended
        if time_model := predictor.time_model:
            if self.silence.waits is None:
                histories = time_model.history_encoder.compute_histories(corpus, corpus.lengths)
                time_quantiles = time_model.predict_quantiles(histories.repeat(suffix_count, axis=0))
            else:
                end_ids = np.full(len(distinct_states), predictor.vocabulary.eos_id, np.int32)
                end_probs = conditioned.query(distinct_states, targets=end_ids).likelihoods[state_indices]
                continues = suffixes.lengths.reshape(len(corpus), suffix_count) > 0
                silences = compute_silences(corpus, batch.as_of)
                time_quantiles = predict_times(
                    time_model, self.silence.waits, corpus, silences, end_probs, continues
                )
            columns |= build_time_columns(time_model, time_quantiles, batch.data.schema.clock)
        columns |= self.questions.compute_other_columns(estimator, corpus, batch.data, case_indices)
        return Table(len(suffixes), ids, columns)

    def report_totals(self, totals: Counter[str]) -> None:
        if truncated_count := totals["rows"] - totals["ended"]:
            _log.warning(
                "%s had not ended after %s. Raise --longest for more.",
                format_count(truncated_count, "rest"),
                format_count(self.max_length, "symbol"),
            )

    def _sample_suffixes(
        self, predictor: Predictor, states: States, sample_count: int, first_row: int
    ) -> Corpus:
        """Each suffix has an independent random stream, keyed by its output row index."""
        sample_indices = np.arange(len(states) * sample_count)
        batch_size = max(min(_compute_max_rollout_rows(self.max_length), (1 << 26) // states.row_bytes), 1)
        return Corpus.concatenate(
            sample_suffixes(
                predictor,
                states.take(slice(batch[0] // sample_count, batch[-1] // sample_count + 1)),
                batch // sample_count - batch[0] // sample_count,
                first_row + batch,
                paths.generate_uniforms,
                self.seed,
                self.max_length,
            )
            for batch in np.split(sample_indices, range(batch_size, len(sample_indices), batch_size))
            if len(batch)
        )
