"""The `Predictor` interface: compute states from prefixes, and next-symbol distributions from states."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows, iter_prefix_batches
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
    allocate_result,
    fill_from_blocks,
)
from spicefast.predictors.states import States
from spicefast_kernels import Array, filters, paths

if TYPE_CHECKING:
    from spicefast.predictors.events import TimePredictor
    from spicefast.predictors.outcomes import OutcomePredictor

# Maximum rows x outputs in one block: 4 MB of float32 probabilities.
_MAX_BLOCK_ELEMENTS = 1 << 20
_MIN_ROWS = 32
_MAX_ROWS = 1 << 15
# Above this multiple of k + 1, masking full probability rows is faster than filtering a longer ranking.
_MAX_OVERFETCH_FACTOR = 4


class Predictor(ABC):
    """A model of the next symbol, which works on ids. `Model` wraps one and works on labels.

    Every model has one as `model.predictor`. To write your own, subclass this, set `vocabulary` and
    implement `probabilities`. Every other method follows from that one, and is overridden only by a faster
    way to the same answer. Several threads may call a predictor at once.

    With n labels, the symbols have the ids 0 to n - 1, END is n, and a symbol unseen in training is n + 1.
    The outputs are the symbols and END. A state is what the model remembers of a prefix: by default, all
    of it. `States` holds a batch of them, and `states.take(rows)` copies, reorders or drops some.

    Attributes:
        vocabulary: The labels and their ids.

    Example:
        >>> model = spicefast.train([["open", "edit", "save"]] * 5, "kn")
        >>> predictor, vocabulary = model.predictor, model.vocabulary
        >>> batch = vocabulary.encode([["open"], ["open", "edit"]])
        >>> result = predictor.query_prefixes(batch, batch.lengths, k=1)
        >>> [vocabulary.labels[i] for i in result.ids[:, 0]]
        ['edit', 'save']
    """

    vocabulary: Vocabulary
    members: tuple["Predictor", ...] = ()
    """The predictors that this one is made of, and is saved with."""
    max_state_rows: int = 1 << 14
    """The preferred maximum number of states for one `compute_states` call."""
    has_fast_top_k: bool = False
    """Whether `query` ranks much faster than `predict_proba` computes whole rows."""
    has_fast_likelihood: bool = False
    """Whether that holds for the probabilities of targets too."""

    @abstractmethod
    def probabilities(self, batch: Corpus, first: Array) -> Array:
        """Give the distribution of the next symbol after prefixes of each sequence.

        Args:
            batch: The sequences as ids, from `vocabulary.encode`.
            first: An int64 array with the shortest prefix length wanted of each sequence. Zeros ask for
                every prefix, and `batch.lengths` for only the whole sequences.

        Returns:
            A float32 array with a column for each output, END last, whose rows sum to 1. Each sequence in
            turn has a row for each length from `first[i]` to its full length.

        Example:
            >>> model = spicefast.train([["a", "b"]] * 5, "kn")
            >>> batch = model.vocabulary.encode([["a", "b"]])
            >>> rows = model.predictor.probabilities(batch, np.zeros(1, np.int64))
            >>> rows.shape
            (3, 3)
            >>> [model.vocabulary.outcomes[i] for i in rows.argmax(axis=1)]
            ['a', 'b', None]
        """

    def describe(self) -> dict[str, Any]:
        """Give the facts that `Model.info` shows.

        Returns:
            The name of the `method`, and any of its settings.
        """
        return {"method": type(self).__name__}

    @property
    def runs_on(self) -> str:
        """The device in words, such as "the CPU" or "CUDA in fp16"."""
        return "the CPU"

    def unwrap(self) -> "Predictor":
        """Remove the wrappers that do not change the probabilities, such as a mixture of one model.

        Returns:
            The predictor inside them, or else this one. Its states may differ from this one's.
        """
        return self

    @property
    def time_model(self) -> "TimePredictor | None":
        """What predicts the times of future events, if this predictor does."""
        return None

    @property
    def outcome_model(self) -> "OutcomePredictor | None":
        """What predicts a target and trained outcomes, if this predictor does."""
        return None

    @property
    def symbol_predictor(self) -> "Predictor":
        """This predictor without its `time_model` and its `outcome_model`."""
        return self

    def with_symbol_predictor(self, replacement: "Predictor") -> "Predictor":
        """Replace the `symbol_predictor`.

        Args:
            replacement: A predictor with the same vocabulary.

        Returns:
            `replacement`, with this predictor's `time_model` and `outcome_model`.
        """
        return replacement

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        """Turn prefixes into states.

        Args:
            batch: The sequences as ids.
            first: An int64 array with the shortest prefix length wanted of each sequence.
            origin: A state for each sequence to continue from. By default, each starts from nothing.

        Returns:
            A state for each prefix, in the order of the rows of `probabilities`.
        """
        prefixes = np.empty(count_rows(batch, first, self.vocabulary), object)
        row = 0
        for i, symbols in enumerate(batch):
            sequence = np.concatenate([symbols[:0] if origin is None else origin["prefixes"][i], symbols])
            for dropped_count in range(len(symbols) - first[i], -1, -1):
                prefixes[row] = sequence[: len(sequence) - dropped_count]
                row += 1
        return States(prefixes=prefixes)

    def predict_proba(self, states: States) -> Array:
        """Give the distribution of the next symbol in each state.

        Args:
            states: States that this predictor made.

        Returns:
            A float32 array with a row for each state and a column for each output.
        """
        prefixes = states["prefixes"]
        symbols = np.concatenate([np.empty(0, np.int32), *prefixes])
        batch = Corpus.unchecked(symbols, np.cumsum([0, *map(len, prefixes)]), self.vocabulary.input_size)
        return predict_validated_rows(self, batch, batch.lengths)

    def initial_states(self, count: int) -> States:
        """Make the states of sequences that have not begun.

        Args:
            count: How many to make.

        Returns:
            That many states of the empty prefix.
        """
        return self.compute_states(Corpus.from_sequences([[]] * count), np.zeros(count, np.int64))

    def advance(self, states: States, symbols: Array) -> States:
        """Add one symbol to each state.

        Args:
            states: States that this predictor made. They are left unchanged.
            symbols: An int32 array with a valid id for each state. It is not checked.

        Returns:
            The new states.
        """
        batch = Corpus.unchecked(symbols, np.arange(len(symbols) + 1), self.vocabulary.input_size)
        return self.compute_states(batch, batch.lengths, states)

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        """Rank the most probable outputs in each state, give the probability of one target in each, or both.

        Args:
            states: States that this predictor made.
            k: How many outputs to rank. If there are fewer, all are ranked. The lower id wins a tie.
            mask: The outputs that each state's ranking may have. The probabilities are not rescaled, and
                those of `targets` are not affected.
            targets: An int32 array with a valid id for each state, which may be END. The ids are not checked.

        Returns:
            The rankings and the targets' likelihoods. A likelihood is 0 only for a symbol unseen in training.
        """
        result = allocate_result(self.vocabulary, len(states), k, targets)
        return fill_from_blocks(result, iter_state_blocks(self, states), mask, targets)

    def query_prefixes(
        self,
        batch: Corpus,
        first: Array,
        k: int = 0,
        mask: OutputMask | None = None,
        targets: Array | None = None,
    ) -> QueryResult:
        """Query the states of prefixes, a few megabytes at a time.

        Args:
            batch, first: The prefixes, as for `probabilities`.
            k, mask, targets: As for `query`.

        Returns:
            What `query` returns, with a row for each prefix.
        """
        if (inner := self.unwrap()) is not self:
            return inner.query_prefixes(batch, first, k, mask, targets)
        if not (self.has_fast_top_k if targets is None else self.has_fast_likelihood):
            row_count = count_rows(batch, first, self.vocabulary)
            blocks: Iterable[tuple[slice, Array]] = (
                iter_probability_blocks(self, batch, first)
                if row_count > _MIN_ROWS
                else [(slice(0, row_count), predict_validated_rows(self, batch, first))]
            )
            return fill_from_blocks(
                allocate_result(self.vocabulary, row_count, k, targets), blocks, mask, targets
            )
        if batch.positions <= self.max_state_rows:
            return self.query(self.compute_states(batch, first), k, mask, targets)
        parts = [
            self.query(
                self.compute_states(part, part_first),
                k,
                None if mask is None else mask.take(rows),
                None if targets is None else targets[rows],
            )
            for rows, part, part_first in iter_prefix_batches(batch, first, self.max_state_rows)
        ]
        return parts[0] if len(parts) == 1 else QueryResult(*map(np.concatenate, zip(*parts, strict=True)))

    def count_new_ngrams(self, states: States, offsets: Array) -> Array:
        """Count each sequence's prefixes that end in an n-gram unseen in training.

        Args:
            states: The state after every prefix of each sequence.
            offsets: The sequences' `Corpus.offsets`.

        Returns:
            An int64 array. It is 0 for a model that keeps no n-grams.
        """
        return np.zeros(len(offsets) - 1, np.int64)

    def sample_symbols(self, states: States, uniforms: Array, owners: Array) -> Array:
        """Sample next symbols, with random numbers that the caller supplies.

        Args:
            states: States that this predictor made.
            uniforms: A float64 array with a number in [0, 1) for each sample.
            owners: An int64 array with the row of `states` that each sample is drawn from, in ascending
                order. It is not checked.

        Returns:
            The int32 id of each sample, which may be END.
        """
        out = np.empty(len(uniforms), np.int32)
        for rows, block in iter_state_blocks(self, states):
            span = slice(*np.searchsorted(owners, [rows.start, rows.stop]))
            paths.sample_columns(block, owners[span] - rows.start, uniforms[span], out[span])
        return out


class StatefulPredictor(Predictor):
    """A Predictor with a fixed-size state, so that the cost per symbol does not grow with the prefix."""

    @abstractmethod
    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States: ...

    @abstractmethod
    def predict_proba(self, states: States) -> Array: ...

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        return self.predict_proba(self.compute_states(batch, first))


class _PredictorAdapter(Predictor):
    def __init__(self, delegate: Any) -> None:
        self._delegate = delegate
        self.vocabulary = delegate.vocabulary

    def probabilities(self, batch: Corpus, first: Array) -> Array:
        count_rows(batch, first, self.vocabulary)  # Validates the arguments for the user's code.
        return np.asarray(self._delegate.probabilities(batch, first), np.float32)

    def describe(self) -> dict[str, Any]:
        return {"method": type(self._delegate).__name__}


def as_predictor(predictor: Any) -> Predictor:
    """Return `predictor` as a Predictor. It may be any object with `vocabulary` and `probabilities`."""
    if not isinstance(getattr(predictor, "vocabulary", None), Vocabulary) or not hasattr(
        predictor, "probabilities"
    ):
        raise TypeError(
            "A predictor needs a `vocabulary`, which is a spicefast.Vocabulary, and `probabilities`."
        )
    return predictor if isinstance(predictor, Predictor) else _PredictorAdapter(predictor)


def predict_validated_rows(predictor: Predictor, batch: Corpus, first: Array) -> Array:
    """Return `probabilities` as C-contiguous float32. A user-defined predictor's are copied and validated."""
    if isinstance(predictor, StatefulPredictor):
        return predictor.probabilities(batch, first)
    rows = np.array(predictor.probabilities(batch, first), np.float32, order="C")
    shape = count_rows(batch, first), predictor.vocabulary.output_size
    if rows.shape != shape:
        raise DataError(f"`probabilities` gave an array of shape {rows.shape}. It must give {shape}.")
    if len(rows) and not (rows.min() >= 0 and np.abs(rows.sum(axis=1) - 1).max() < 0.01):
        raise DataError("`probabilities` gave a row that is not a distribution. Make each row sum to 1.")
    # The top-k kernel compares bit patterns, so -0.0 would rank below its padding.
    return np.abs(rows, out=rows)


def get_block_row_count(vocabulary: Vocabulary) -> int:
    return min(max(_MAX_BLOCK_ELEMENTS // vocabulary.output_size, _MIN_ROWS), _MAX_ROWS)


def iter_state_blocks(predictor: Predictor, states: States) -> Iterator[tuple[slice, Array]]:
    """Yield the rows of `predict_proba` a few megabytes at a time."""
    block_size = get_block_row_count(predictor.vocabulary)
    state_count = len(states)
    if 0 < state_count <= block_size:
        yield slice(0, state_count), predictor.predict_proba(states)
        return
    for start in range(0, state_count, block_size):
        rows = slice(start, min(start + block_size, state_count))
        yield rows, predictor.predict_proba(states.take(rows))


def iter_probability_blocks(
    predictor: Predictor, corpus: Corpus, first: Array
) -> Iterator[tuple[slice, Array]]:
    """Yield the rows of `probabilities` a few megabytes at a time, reading each symbol once."""
    block_size = get_block_row_count(predictor.vocabulary)
    if (row_count := count_rows(corpus, first, predictor.vocabulary)) <= block_size:
        yield slice(0, row_count), predict_validated_rows(predictor, corpus, first)
        return
    read_size = predictor.max_state_rows
    if row_count == len(corpus) and block_size < read_size and isinstance(predictor, StatefulPredictor):
        # States are far smaller than rows this wide, and prefixes in one `compute_states` call share
        # computation.
        for low in range(0, row_count, read_size):
            states = predictor.compute_states(
                corpus.slice(low, low + read_size), first[low : low + read_size]
            )
            for rows, block in iter_state_blocks(predictor, states):
                yield slice(low + rows.start, low + rows.stop), block
        return
    row_offsets = np.append(0, np.cumsum(corpus.lengths - first + 1))
    low = 0
    while low < len(corpus):
        high = max(
            int(np.searchsorted(row_offsets, row_offsets[low] + block_size, side="right")) - 1, low + 1
        )
        part = corpus.slice(low, high)
        part_first = first[low:high]
        start = int(row_offsets[low])
        if row_offsets[high] - start > block_size and isinstance(predictor, StatefulPredictor):
            blocks = _predict_long_sequence(predictor, part, int(first[low]), block_size)
        else:
            blocks = (
                predict_validated_rows(predictor, x, x_first)
                for _, x, x_first in iter_prefix_batches(part, part_first, block_size)
            )
        for block in blocks:
            yield slice(start, start := start + len(block)), block
        low = high


def _predict_long_sequence(
    predictor: StatefulPredictor, sequence: Corpus, first: int, block_size: int
) -> Iterator[Array]:
    """Yield probability rows in chunks of `block_size`. Each continues from the previous one's last state."""
    consumed_count = 0
    state = None
    for prefix_length in range(first, sequence.positions, block_size):
        stop = min(prefix_length + block_size - 1, len(sequence.symbols))
        chunk = sequence.select_events(slice(consumed_count, stop), np.array([0, stop - consumed_count]))
        states = predictor.compute_states(chunk, np.array([prefix_length - consumed_count]), state)
        consumed_count = stop
        state = states.take(slice(-1, None))
        yield predictor.predict_proba(states)


def query_by_overfetching(
    predictor: Predictor, states: States, k: int, mask: OutputMask, targets: Array | None
) -> QueryResult:
    """Answer a query with a `mask` from a longer ranking without one. Rows that fall short use
    `predict_proba`.
    """
    allowed_fraction = max(int(np.count_nonzero(mask.outputs)), 1) / len(mask.outputs)
    # A ranking of this length usually includes `k` allowed outputs.
    length = (k + 1 + k * (len(mask.starts) > 0)) / allowed_fraction**1.5
    if not k or length > _MAX_OVERFETCH_FACTOR * (k + 1):
        return Predictor.query(predictor, states, k, mask, targets)
    longer = predictor.query(states, int(length), None, targets)
    ids, probs, _ = allocate_result(predictor.vocabulary, len(states), k, None)
    (short_rows,) = filters.filter_rankings(longer.ids, longer.probs, mask[:], ids, probs).nonzero()
    if len(short_rows):
        exact = Predictor.query(predictor, states.take(short_rows), k, mask.take(short_rows))
        ids[short_rows] = exact.ids
        probs[short_rows] = exact.probs
    return QueryResult(ids, probs, longer.likelihoods)
