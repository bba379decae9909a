"""Training examples for the event networks: prefixes with their columns, and copies with columns masked."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths, zero_prefix_lengths
from spicefast.predictors.events import HistoryEncoder
from spicefast.training.events.decisive import DecisiveSteps
from spicefast.training.events.targets import Targets
from spicefast_kernels import Array
from spicefast_kernels.events import history, tabular

_CHUNK_POSITIONS = 1 << 15
# This fraction of the sequences is duplicated, with the columns masked from a random event on. That matches a
# prefix given as a plain list, and one that `complete` has extended.
_DUPLICATED_FRACTION = 0.4
_FULLY_MASKED_FRACTION = 0.4


class Batch(NamedTuple):
    row_indices: Array
    weights: Array
    offsets: Array
    targets: Array


class Examples(NamedTuple):
    histories: HistoryEncoder
    encoding: tabular.Encoding
    targets: Targets
    dropout: float
    """The probability that an input is set to missing. The last symbol and the counts are never dropped."""
    decisive_steps: DecisiveSteps | None = None

    def iter_batches(self, corpus: Corpus, size: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield batches indefinitely, with the inputs of one chunk of `corpus` in memory at a time."""
        dropout_rates = np.float32(self.dropout) * (self.encoding.input_types != tabular.COUNT)
        dropout_rates[0] = 0
        while True:
            order = rng.permutation(len(corpus))
            cumulative_positions = np.cumsum(corpus.lengths[order] + 1)
            for chunk in np.split(
                order, np.flatnonzero(np.diff(cumulative_positions // _CHUNK_POSITIONS)) + 1
            ):
                inputs, targets = self._build_examples(_truncate_sequences(corpus.take(chunk)), rng)
                for rows in np.array_split(rng.permutation(len(inputs)), max(round(len(inputs) / size), 1)):
                    batch_inputs = inputs[rows]
                    batch_inputs[rng.random(batch_inputs.shape, np.float32) < dropout_rates] = np.nan
                    yield Batch(*tabular.encode_inputs(batch_inputs, self.encoding), targets[rows])

    def build_full_batch(self, corpus: Corpus) -> Batch:
        """Return every prefix of `corpus` as one batch, without masking or dropout."""
        inputs = history.compute_network_inputs(
            self.histories.compute_histories(corpus, zero_prefix_lengths(corpus)),
            self.histories.attribute_count,
            np.inf,
        )
        return Batch(*tabular.encode_inputs(inputs, self.encoding), self.targets.compute(corpus))

    def _build_examples(self, chunk: Corpus, rng: np.random.Generator) -> tuple[Array, Array]:
        targets = self.targets.compute(chunk)
        lengths = compute_prefix_lengths(chunk, zero_prefix_lengths(chunk))
        # The start of the mask must be independent of the sequence's length, or it would leak that length.
        mask_starts = rng.choice(lengths, len(chunk)) * (rng.random(len(chunk)) > _FULLY_MASKED_FRACTION)
        is_duplicated = (rng.random(len(chunk)) < _DUPLICATED_FRACTION) & (mask_starts < chunk.lengths)
        duplicates = chunk.select(is_duplicated)
        mask_starts = mask_starts[is_duplicated]
        is_duplicated_prefix = is_duplicated.repeat(chunk.lengths + 1)
        assert duplicates.columns is not None
        is_masked = np.arange(len(duplicates.symbols)) >= (duplicates.offsets[:-1] + mask_starts).repeat(
            duplicates.lengths
        )
        duplicates = duplicates.with_columns(np.where(is_masked[:, None], np.nan, duplicates.columns))
        rows = np.vstack(
            [
                self.histories.compute_histories(chunk, zero_prefix_lengths(chunk)),
                self.histories.compute_histories(duplicates, mask_starts + 1),
            ]
        )
        targets = np.vstack(
            [
                targets,
                targets[is_duplicated_prefix][
                    lengths[is_duplicated_prefix] > mask_starts.repeat(duplicates.lengths + 1)
                ],
            ]
        )
        if self.decisive_steps:
            augmented, next_symbols = self.decisive_steps.augment_prefixes(chunk, rng)
            rows = np.vstack([rows, self.histories.compute_histories(augmented, augmented.lengths)])
            targets = np.vstack([targets, next_symbols[:, None]])
        return history.compute_network_inputs(rows, self.histories.attribute_count, np.inf), targets


def _truncate_sequences(chunk: Corpus) -> Corpus:
    """Keep only the last `8 * _CHUNK_POSITIONS` events of each sequence, to bound memory use."""
    lengths = np.minimum(chunk.lengths, 8 * _CHUNK_POSITIONS)
    return chunk.gather_ranges(chunk.offsets[1:] - lengths, lengths)
