"""Sequences with the user's labels, and an id for each sequence."""

import json
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, chain, compress, islice, pairwise
from typing import Any, cast

import numpy as np

from spicefast.data.columns import Schema, require_same_clock
from spicefast.data.corpus import Corpus, as_readonly
from spicefast.errors import DataError
from spicefast.formatting import format_count
from spicefast_kernels import Array
from spicefast_kernels.text.parse import MAX_SYMBOL
from spicefast_kernels.text.tokens import LINE_END, SEPARATOR, intern_tokens

type Label = Hashable
type Labels = Label | Collection[Label]
type Sequences = Dataset | Corpus | Array | Mapping[Any, Sequence[Label]] | Iterable[Sequence[Label]]

MAX_LABELS = 1 << 22
MAX_SEQUENCE_LENGTH = 1 << 27


@dataclass(frozen=True, repr=False)
class Dataset:
    """Sequences with their own labels and ids, as `spicefast.read` returns them.

    Any function that takes data takes a Dataset, so a file that is used often need be read only once.
    Iterating gives each sequence as a list of labels. `Dataset.from_sequences` makes one from lists or a
    dictionary.

    Args:
        corpus: The sequences, as indices into `labels`.
        labels: What each index stands for, or None if the integers are the labels themselves.
        ids: Each sequence's name, or None if the sequences are only numbered.
        reading: How the file was read. A model that is trained on it reads later files in the same way.
        schema: What `corpus.columns` holds: the kind of times, and the attributes' names.

    Attributes:
        corpus: The sequences as arrays of integers.
        labels: The label of each of those integers, or None.
        ids: The sequences' names, such as an event log's case ids, or None.
        reading: The format, separator and columns that the file was read with.
        schema: The kind of times, and the attributes' names.

    Example:
        >>> data = spicefast.Dataset.from_sequences({"A7": ["open", "pay"], "B2": ["open"]})
        >>> list(data), data.ids
        ([['open', 'pay'], ['open']], ['A7', 'B2'])
        >>> list(spicefast.Dataset(spicefast.Corpus.from_sequences([[1, 0]]), labels=["pay", "open"]))
        [['open', 'pay']]
    """

    corpus: Corpus
    labels: Sequence[Label] | None = None
    ids: Sequence[Any] | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)

    def __post_init__(self) -> None:
        for name in "labels", "ids":
            object.__setattr__(self, name, _to_python_values(getattr(self, name)))
        if len(self.corpus.symbols) > MAX_SEQUENCE_LENGTH and self.corpus.lengths.max() > MAX_SEQUENCE_LENGTH:
            raise DataError(f"A sequence has over {MAX_SEQUENCE_LENGTH:,} symbols. Split it.")
        if self.labels is not None and self.corpus.bound > len(self.labels):
            raise DataError("A Dataset needs a label for each of its corpus's symbols.")
        if self.ids is not None and len(self.ids) != len(self.corpus):
            raise DataError("A Dataset needs an id for each of its sequences.")

    @classmethod
    def from_sequences(cls, sequences: Sequences) -> "Dataset":
        if isinstance(sequences, Dataset):
            return sequences
        if isinstance(sequences, Corpus):
            return cls(sequences)
        if isinstance(sequences, Mapping):
            return replace(cls.from_sequences(sequences.values()), ids=list(sequences))
        if isinstance(sequences, np.ndarray) and sequences.ndim == 2:
            if sequences.dtype.kind in "iu" and _has_valid_symbols(sequences):
                return cls(Corpus(sequences.ravel(), np.arange(len(sequences) + 1) * sequences.shape[1]))
            sequences = sequences.tolist()
        label_indices = _LabelIndexer()
        corpus = encode_rows(to_sequence_list(sequences), label_indices, 0)
        labels = [label.item() if isinstance(label, np.generic) else label for label in label_indices]
        return cls(Corpus.unchecked(corpus.symbols, corpus.offsets, len(labels)), labels)

    @classmethod
    def concatenate(cls, parts: Iterable["Dataset"]) -> "Dataset":
        """Concatenate `parts`. If there are several, their labels become text."""
        parts = iter(parts)
        if len(first_parts := list(islice(parts, 2))) == 1:
            return first_parts[0]
        parts, labels = _unify_labels(chain(first_parts, parts))
        ids = None
        if any(part.ids is not None for part in parts):
            starts = np.cumsum([0, *map(len, parts)]).tolist()
            ids = [name for part, start in zip(parts, starts, strict=False) for name in part.get_names(start)]
        require_same_clock(part.schema.clock for part in parts)
        schema = reduce(Schema.merge, (part.schema for part in parts))
        corpus = Corpus.concatenate(part.with_attributes(list(schema.attributes)).corpus for part in parts)
        return cls(corpus, labels, ids, parts[0].reading, schema)

    def __len__(self) -> int:
        return len(self.corpus)

    def __iter__(self) -> Iterator[list[Any]]:
        labels = None if self.labels is None else np.fromiter(self.labels, object, len(self.labels))
        for part in self.corpus.split_by_size(1 << 16):
            flat = (part.symbols if labels is None else labels[part.symbols]).tolist()
            yield from (flat[start:stop] for start, stop in pairwise(part.offsets.tolist()))

    def __repr__(self) -> str:
        symbols = format_count(len(self.corpus.symbols), "symbol")
        return f"<Dataset of {format_count(len(self), 'sequence')} and {symbols}>"

    def get_names(self, start: int = 0) -> Sequence[Any]:
        return fill_missing_ids(self.ids, start, len(self))

    def slice(self, start: int, stop: int) -> "Dataset":
        return replace(self, corpus=self.corpus.slice(start, stop), ids=self.ids and self.ids[start:stop])

    def select(self, keep: Array) -> "Dataset":
        """Return the sequences for which the boolean `keep` is set."""
        return replace(self, corpus=self.corpus.select(keep), ids=self.ids and list(compress(self.ids, keep)))

    def with_attributes(self, names: Sequence[str]) -> "Dataset":
        """Return a dataset with the attributes `names`, in that order. An absent attribute is all NaN."""
        current_names = list(self.schema.attributes)
        if current_names == list(names) or self.corpus.columns is None:
            return self
        column_indices = [
            current_names.index(name) + 1 if name in current_names else len(current_names) + 1
            for name in names
        ]
        columns = self.corpus.resize_columns(len(current_names) + 2)[:, [0, *column_indices]]
        schema = replace(self.schema, attributes={x: self.schema.attributes.get(x, {}) for x in names})
        return replace(self, corpus=self.corpus.with_columns(columns), schema=schema)

    def as_text(self) -> "Dataset":
        """Return the same sequences with every label a string."""
        if self.labels is not None:
            return replace(self, labels=list(map(str, self.labels)))
        numbers, indices = np.unique(self.corpus.symbols, return_inverse=True)
        corpus = self.corpus.with_symbols(indices.astype(np.int32), len(numbers))
        return replace(self, corpus=corpus, labels=list(map(str, numbers.tolist())))

    def normalize_labels(self) -> "Dataset":
        """Merge the labels that have the same `normalize_label_text`."""
        texts = cast(Sequence[str], self.labels or ())
        if "".join(texts).isascii():
            return self
        return self.relabel(list(map(normalize_label_text, texts)))

    def relabel(self, labels: Sequence[Label | None]) -> "Dataset":
        """Replace label `i` with `labels[i]`. Equal labels are merged, and None removes a symbol."""
        label_indices = _LabelIndexer()
        table = np.array([-1 if label is None else label_indices[label] for label in labels], np.int32)
        corpus = self.corpus.with_symbols(table[self.corpus.symbols], len(label_indices))
        if None in labels:
            kept_indices = np.flatnonzero(corpus.symbols >= 0)
            corpus = corpus.select_events(kept_indices, np.searchsorted(kept_indices, corpus.offsets))
        return replace(self, corpus=corpus, labels=list(label_indices))

    def without_unused_labels(self) -> "Dataset":
        labels = self.labels or ()
        counts = np.bincount(self.corpus.symbols, minlength=len(labels)).tolist()
        return self.relabel([x if count else None for x, count in zip(labels, counts, strict=True)])


def _unify_labels(parts: Iterable[Dataset]) -> tuple[list[Dataset], list[str] | None]:
    """Renumber the parts' symbols into one list of labels, which is None if no part has any.

    The blocks of a large file may have tens of millions of labels in total. They are therefore kept in one
    buffer, with a JSON string on each line, which a kernel numbers several times faster than a dict.
    """
    text = bytearray()
    label_count = 0

    def buffer_labels(part: Dataset) -> Dataset:
        """Append the labels of `part` to `text`, and replace them with their line numbers."""
        nonlocal label_count
        labels = (part := part.as_text()).labels or ()
        serialized = json.dumps(labels, ensure_ascii=False, separators=("\n", ":"))[1:-1]
        text.extend(f"{serialized}\n".encode(errors="surrogatepass"))
        label_count += len(labels)
        return replace(part, labels=range(label_count - len(labels), label_count))

    buffered_parts = [part if part.labels is None else buffer_labels(part) for part in parts]
    if not text:
        return buffered_parts, None
    buffered_parts = [buffer_labels(part) if part.labels is None else part for part in buffered_parts]
    # JSON escapes NUL, so NUL can terminate the buffer.
    text.append(0)
    byte_classes = np.zeros(256, np.uint8)
    label_indices = np.empty(label_count, np.int32)
    byte_classes[ord("\n")], byte_classes[0] = SEPARATOR, LINE_END
    result = intern_tokens(
        as_readonly(np.frombuffer(text, np.uint8)),
        byte_classes,
        label_indices,
        np.empty(2, np.int64),
        MAX_LABELS,
    )
    if result is None:
        raise build_too_many_labels_error()
    labels = json.loads(b"[%s]" % result[2][:-1].replace(b"\n", b","))
    for i, part in enumerate(buffered_parts):
        symbols = label_indices[cast(range, part.labels).start :][part.corpus.symbols]
        buffered_parts[i] = replace(
            part, corpus=part.corpus.with_symbols(symbols, len(labels)), labels=labels
        )
    return buffered_parts, labels


def to_label_list(labels: Labels) -> list[Label]:
    """Return one label or several as a list. A label that is itself a tuple must be passed in a list."""
    if isinstance(labels, list | tuple | Set):
        return list(labels)
    return [] if labels is None else [cast(Label, labels)]


def normalize_label_text(text: str) -> str:
    """Apply NFC, as macOS may decompose accents, and replace the no-break spaces that web pages have."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def _to_python_values(values: Any) -> Any:
    """Turn an array, a Series or a list of NumPy's scalars into a list of Python's values."""
    if values is None or (isinstance(values, Sequence) and not isinstance(next(iter(values), 0), np.generic)):
        return values
    return [x.item() if isinstance(x, np.generic) else x for x in values]


def fill_missing_ids(ids: Sequence[Any] | None, start: int, count: int) -> Sequence[Any]:
    """Return each sequence's id, or `start` plus its index if it has none."""
    numbers = range(start, start + count)
    if ids is None or None not in ids:
        return numbers if ids is None else ids
    return [number if name is None else name for number, name in zip(numbers, ids, strict=True)]


def to_sequence_list(sequences: Iterable[Any]) -> list[Any]:
    """Return `sequences` as a list. Raise TypeError if an item is a string or not a sequence."""
    rows = list(sequences)
    for row_type in set(map(type, rows)) - {list, tuple}:
        if issubclass(row_type, str | bytes | Set | Mapping) or not hasattr(row_type, "__len__"):
            raise TypeError(
                "Expected a list of sequences, such as [[1, 2], [3]]. Put one sequence in a list."
            )
    return rows


def encode_rows(rows: list[Any], label_indices: Mapping[Label, int], bound: int) -> Corpus:
    offsets = np.fromiter(accumulate(map(len, rows), initial=0), np.int64, len(rows) + 1)
    symbols = np.fromiter(map(label_indices.__getitem__, chain.from_iterable(rows)), np.int32, offsets[-1])
    return Corpus.unchecked(symbols, offsets, bound)


def build_too_many_labels_error() -> DataError:
    return DataError(f"There are over {MAX_LABELS:,} distinct symbols. Merge the rare ones into one.")


def _has_valid_symbols(array: Array) -> bool:
    return bool(array.min(initial=0) >= 0 and int(array.max(initial=0)) <= MAX_SYMBOL)


class _LabelIndexer(dict[Label, int]):
    def __missing__(self, label: Label) -> int:
        if len(self) == MAX_LABELS:
            raise build_too_many_labels_error()
        self[label] = number = len(self)
        return number
