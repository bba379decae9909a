"""Users' labels, and the dense ids that models work with."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np

from spicefast.data.columns import is_missing
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import (
    MAX_LABELS,
    Dataset,
    Label,
    Sequences,
    build_too_many_labels_error,
    encode_rows,
    normalize_label_text,
    to_sequence_list,
)
from spicefast.errors import DataError, UsageError
from spicefast_kernels import Array
from spicefast_kernels.ngram.counting import accumulate_counts
from spicefast_kernels.text.parse import MAX_SYMBOL

END = -1
DUMMY = -2

# Integer labels below this are looked up in a table, and others by binary search.
_MAX_DENSE_TABLE_SIZE = 1 << 22
_MAX_SUGGESTION_CANDIDATES = 10_000
_INTEGER_PATTERN = re.compile(r"0|[1-9][0-9]{0,9}")


class Vocabulary:
    """The `n` labels that a model saw in training, numbered with the ids 0 to n - 1.

    Id `n` is the boundary: END as an output, and padding as an input. Id `n + 1` is the input for
    an unknown symbol. A symbol that equals no label is matched by its text, so 7 matches "7".
    A model's own is `model.vocabulary`.

    Args:
        labels: Distinct hashable values, in the order of their ids. None and NaN are not allowed.

    Attributes:
        labels: The labels as a tuple, so that `labels[i]` has the id `i`.
        ids: A dictionary from each label to its id. Indexing it with any other symbol gives `unk_id`.
        eos_id: The id of END and of padding, which is `n`.
        unk_id: The id of a symbol that training never saw, which is `n + 1`.
        output_size: The number of ids that a model can predict: the labels and END.
        input_size: The number of ids that a model can read: the labels, padding and the unknown symbol.

    Example:
        >>> vocabulary = spicefast.Vocabulary(["open", "pay"])
        >>> vocabulary.ids["pay"], vocabulary.eos_id, vocabulary.unk_id
        (1, 2, 3)
    """

    def __init__(self, labels: Iterable[Label]) -> None:
        self.labels = tuple(labels)
        if len(self.labels) > MAX_LABELS:
            raise build_too_many_labels_error()
        if set(map(type, self.labels)) - {int, str} and any(map(is_missing, self.labels)):
            raise DataError("None and NaN cannot be symbols: None stands for the end. Drop or rename them.")
        if len(set(self.labels)) != len(self.labels):
            raise DataError("A vocabulary's labels must be distinct.")
        self.eos_id = len(self.labels)
        self.unk_id = self.output_size = self.eos_id + 1
        self.input_size = self.eos_id + 2
        self._lookup_cache: tuple[Sequence[Label] | None, Array] = None, np.empty(0, np.int32)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.labels == other.labels

    def __hash__(self) -> int:
        return hash(self.labels)

    @classmethod
    def learn(cls, sequences: Sequences) -> tuple["Vocabulary", Corpus]:
        """Return the sorted vocabulary of `sequences`, and the sequences as its ids."""
        data = Dataset.from_sequences(sequences)
        if data.corpus.bound <= _MAX_DENSE_TABLE_SIZE:
            accumulate_counts(data.corpus.symbols, counts := np.zeros(data.corpus.bound, np.int64))
            used_symbols = np.flatnonzero(counts).tolist()
        else:
            used_symbols = np.unique(data.corpus.symbols).tolist()
        labels = data.labels
        vocabulary = cls(
            used_symbols if labels is None else sorted({labels[i] for i in used_symbols}, key=_get_sort_key)
        )
        ids = vocabulary.encode(data)
        return vocabulary, ids.with_symbols(ids.symbols, len(vocabulary))

    def encode(self, sequences: Sequences) -> Corpus:
        """Turn labels into ids.

        Args:
            sequences: Lists of labels, a dictionary of them, a 2-D array, a `Dataset` or a `Corpus`.

        Returns:
            The same sequences as a `Corpus` of ids. A symbol that matches no label becomes `unknown`.

        Example:
            >>> vocabulary = spicefast.Vocabulary(["open", "pay"])
            >>> [row.tolist() for row in vocabulary.encode([["open", "pay"], ["refund"]])]
            [[0, 1], [3]]
        """
        if isinstance(sequences, list):
            return encode_rows(to_sequence_list(sequences), self.ids, self.input_size)
        data = Dataset.from_sequences(sequences)
        corpus = data.corpus
        (numbers, ids) = self._integer_labels_and_ids
        if data.labels is not None:
            encoded = self._look_up_ids(data.labels).take(corpus.symbols)
        elif self._dense_id_table is None:
            indices = np.searchsorted(numbers[:-1], corpus.symbols)
            encoded = np.where(numbers[indices] == corpus.symbols, ids[indices], np.int32(self.unk_id))
        elif corpus.bound <= self._identity_bound:
            return corpus
        else:
            encoded = self._dense_id_table.take(corpus.symbols, mode="clip")
        return corpus.with_symbols(encoded, self.input_size)

    def _look_up_ids(self, labels: Sequence[Label]) -> Array:
        """Return the labels' ids. The last result is cached, because a Dataset's slices share one list."""
        cached_labels, table = self._lookup_cache
        if cached_labels is not labels:
            table = np.fromiter(map(self.ids.__getitem__, labels), np.int32, len(labels))
            self._lookup_cache = labels, table
        return table

    def resolve_labels(self, labels: Iterable[Label], option: str) -> list[int]:
        """Return the ids of the labels that a user gave for an option. Each must be known."""
        labels = list(labels)
        ids = [self.ids[label] for label in labels]
        if self.unk_id in ids:
            text = str(labels[ids.index(self.unk_id)])
            raise UsageError(
                f"{option} is {text!r}, which is not a symbol that occurs. {self._suggest_label(text)}"
            )
        return ids

    def _suggest_label(self, text: str) -> str:
        texts = {str(x).casefold(): str(x) for x in self.labels[:_MAX_SUGGESTION_CANDIDATES]}
        close_matches = get_close_matches(text.casefold(), texts, 1)
        return (
            f"Did you mean {texts[close_matches[0]]!r}?"
            if close_matches
            else "`spicefast info` lists the labels."
        )

    def count_unknown(self, ids: Corpus) -> int:
        return int(np.count_nonzero(ids.symbols == self.unk_id)) if ids.bound > self.unk_id else 0

    @cached_property
    def ids(self) -> dict[Label, int]:
        """The id of any symbol."""
        return _LabelToId(self.labels)

    @cached_property
    def outcomes(self) -> tuple[Label | None, ...]:
        """The label of each output, with None for END."""
        return *self.labels, None

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every label is an integer that a SPiCe file can hold, or the decimal string of one."""
        return len(self._integer_labels_and_ids[0]) > len(self)

    @cached_property
    def numbers(self) -> Array:
        """Each output as an integer: its label if all are `numeric`, or else its id; -1 for END."""
        return np.array(
            [*(map(parse_integer_label, self.labels) if self.is_numeric else range(len(self))), END], "i4"
        )

    def as_numbers(self, ids: Array) -> Array:
        """Return the `numbers` of a ranking. Entries that a filter left empty become `DUMMY` (-2)."""
        numbers = self.numbers.take(ids)
        if ids.size and ids[..., -1].min() < 0:
            numbers[ids < 0] = DUMMY
        return numbers

    @cached_property
    def _integer_labels_and_ids(self) -> tuple[Array, Array]:
        """The sorted integers that match a label, and their ids. The last entries are END and unknown."""
        labels: Any = self.labels
        if set(map(type, labels)) == {int} and 0 <= min(labels) <= max(labels) <= MAX_SYMBOL:
            ids = np.argsort(labels := np.array(labels))
            return np.append(labels[ids], END).astype("i4"), np.append(ids, self.unk_id).astype("i4")
        numbers = sorted({number for number in map(parse_integer_label, self.labels) if number is not None})
        return np.array([*numbers, END], "i4"), np.array(
            [*map(self.ids.__getitem__, numbers), self.unk_id], "i4"
        )

    @cached_property
    def _dense_id_table(self) -> Array | None:
        numbers, ids = self._integer_labels_and_ids
        if numbers.max() >= _MAX_DENSE_TABLE_SIZE:
            return None
        table = np.full(numbers.max() + 2, self.unk_id, np.int32)
        table[numbers] = ids
        return table

    @cached_property
    def _identity_bound(self) -> int:
        """Integer labels below this bound equal their ids."""
        numbers, ids = self._integer_labels_and_ids
        return int(np.argmax((numbers != ids) | (numbers != np.arange(len(numbers)))))


class _LabelToId(dict[Label, int]):
    def __init__(self, labels: tuple[Label, ...]) -> None:
        super().__init__(zip(labels, range(len(labels)), strict=True))
        self._texts = {str(label): i for i, label in enumerate(labels) if not isinstance(label, str)}
        # Labels from Python, or from an older model, must match those that are read from a file.
        self._texts |= {
            normalize_label_text(x): i for i, x in enumerate(labels) if isinstance(x, str) and not x.isascii()
        }

    def __missing__(self, label: Label) -> int:
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        return self.get(text := str(label), self._texts.get(text, len(self) + 1))


def parse_integer_label(label: Label) -> int | None:
    """Return `label` as a SPiCe symbol if it is one or its decimal string, else None. "007" gives None."""
    if isinstance(label, str) and _INTEGER_PATTERN.fullmatch(label):
        label = int(label)
    return label if type(label) is int and 0 <= label <= MAX_SYMBOL else None


def _get_sort_key(label: Label) -> tuple[int, int, str]:
    """Numbers sort by value even as text, so that a file's format does not change a model."""
    number = label if type(label) is int else parse_integer_label(label)
    return (1, 0, str(label) + "\0" + type(label).__name__) if number is None else (0, number, repr(label))
