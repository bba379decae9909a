"""The paper's windows and labels, for users who train their own classifiers."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from spicefast.data import windows
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Label
from spicefast.data.prefixes import build_targets, iter_prefix_batches, zero_prefix_lengths
from spicefast.data.vocabulary import DUMMY, END, Vocabulary
from spicefast.errors import UsageError
from spicefast.formats import reading as reader
from spicefast.formats.context import ReadContext, validate_read_options
from spicefast.formats.paths import list_input_files
from spicefast.formats.reading import Data
from spicefast.formats.results import npy, numbering
from spicefast.formatting import format_count
from spicefast.options import ReadOptions, validate_option
from spicefast.parallel.threads import Pool, resolve_thread_count
from spicefast.store.files import PathLike, atomic_write, check_output, check_writable
from spicefast.tasks.pipeline import warn_of_unknown_symbols
from spicefast_kernels import Array

_log = logging.getLogger(__name__)


def build_windows(
    data: Data,
    k: int = 15,
    *,
    prefixes: bool = False,
    vocabulary: PathLike | Vocabulary | Iterable[Label] | None = None,
    threads: int | None = None,
    **reading: Unpack[ReadOptions],
) -> tuple[Array, Array | None]:
    """Turn sequences into examples for your own classifier: the last `k` symbols, and what came next.

    Args:
        data: The sequences, in any form that `read` takes.
        k: The length of a window.
        prefixes: Give only each sequence's last window, and no labels.
        vocabulary: The numbering of text labels: a `vocabulary.json` that `save_windows` wrote, or a list
            such as the `labels` of `info(training_data)`.
        threads: How many threads to use. All cores by default.
        **reading: How to read the data, as in `read`.

    Returns:
        The windows and their labels, with a row for each symbol and each end. Padding is -2 and the end is
        -1. With `prefixes`, the labels are None.

    Example:
        >>> windows, labels = spicefast.build_windows([[3, 5]], k=2)
        >>> windows.tolist(), labels.tolist()
        ([[-2, -2], [-2, 3], [3, 5]], [3, 5, -1])
    """
    corpus, min_prefix_lengths, _ = _read_window_corpus(data, k, prefixes, vocabulary, threads, reading)
    dtype = windows.get_narrowest_dtype(corpus.bound)
    rows = windows.extract_windows(corpus, min_prefix_lengths, k, DUMMY, dtype, resolve_thread_count(threads))
    return rows, None if prefixes else build_targets(corpus, END, dtype)


def save_windows(
    data: Data,
    folder: PathLike,
    k: int = 15,
    *,
    prefixes: bool = False,
    vocabulary: PathLike | Vocabulary | Iterable[Label] | None = None,
    threads: int | None = None,
    **reading: Unpack[ReadOptions],
) -> int:
    """Stream what `build_windows` returns to the files `windows.npy` and `labels.npy`.

    Args:
        data: The sequences, in any form that `read` takes.
        folder: Where to write. Text labels are listed there too, in `vocabulary.json`.
        k: The length of a window.
        prefixes: Give only each sequence's last window, and no labels.
        vocabulary: The numbering of text labels: a `vocabulary.json` that `save_windows` wrote, or a list
            such as the `labels` of `info(training_data)`. With `prefixes`, by default the one in `folder`.
        threads: How many threads to use. All cores by default.
        **reading: How to read the data, as in `read`.

    Returns:
        The number of windows.

    Example:
        >>> spicefast.save_windows([[3, 5]], "windows", k=2)
        3
        >>> np.load("windows/labels.npy").tolist()
        [3, 5, -1]
    """
    windows_path, labels_path, vocabulary_path = (
        Path(folder, x) for x in ("windows.npy", "labels.npy", numbering.VOCABULARY_FILE_NAME)
    )
    existing_ancestor = next(path for path in windows_path.absolute().parents if path.exists())
    if not existing_ancestor.is_dir():
        raise UsageError(f"{existing_ancestor} is a file. Name a folder for the output.")
    check_writable(existing_ancestor, folder)
    if vocabulary is None and prefixes and vocabulary_path.exists():
        vocabulary = vocabulary_path
    corpus, min_prefix_lengths, resolved_vocabulary = _read_window_corpus(
        data, k, prefixes, vocabulary, threads, reading
    )
    dtype = windows.get_narrowest_dtype(corpus.bound)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path in windows_path, labels_path, vocabulary_path:
        check_output(path, list_input_files(data))
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(threads))
        blocks = iter_prefix_batches(corpus, min_prefix_lengths, (1 << 22) // k)
        window_blocks: Iterator[Array] = pool.map(
            lambda block: windows.extract_windows(block[1], block[2], k, DUMMY, dtype), blocks
        )
        npy.write_array_batches(stack.enter_context(atomic_write(windows_path)), window_blocks)
        if not prefixes:
            labels = build_targets(corpus, END, dtype)
            npy.write_array_batches(stack.enter_context(atomic_write(labels_path)), [labels])
        # Overwrite a stale vocabulary file, which would give wrong ids to a later run with `prefixes`.
        if not resolved_vocabulary.is_numeric or (vocabulary_path.exists() and not prefixes):
            numbering.save_vocabulary(resolved_vocabulary, vocabulary_path)
    if prefixes and labels_path.exists():
        _log.warning("%s is from an earlier run, and does not belong to these windows.", labels_path)
    if not prefixes:
        max_symbol = (
            int(corpus.symbols.max(initial=-1))
            if resolved_vocabulary.is_numeric
            else len(resolved_vocabulary) - 1
        )
        _log.info(
            "A classifier of these windows needs %s: 0 to %d, and then END.",
            format_count(max_symbol + 2, "output"),
            max_symbol,
        )
    return len(corpus) if prefixes else corpus.positions


def _read_window_corpus(
    data: Data, k: int, prefixes: bool, vocabulary_source: Any, threads: int | None, reading: ReadOptions
) -> tuple[Corpus, Array, Vocabulary]:
    """Return the corpus in the windows' numbering, each sequence's min prefix length, and the vocabulary."""
    validate_option("window", k)
    vocabulary = None if vocabulary_source is None else numbering.load_vocabulary(vocabulary_source)
    sequences = reader.read_dataset(
        data,
        ReadContext(validate_read_options(reading), "answer" if prefixes else "learn", {}, vocabulary),
        threads,
    )
    if sequences.labels is None and vocabulary is None:
        corpus = sequences.corpus
    elif vocabulary is not None and not vocabulary.is_numeric:
        corpus = vocabulary.encode(sequences)
        warn_of_unknown_symbols(vocabulary.count_unknown(corpus))
    else:
        has_numeric_vocabulary = vocabulary is not None
        (vocabulary, corpus) = Vocabulary.learn(sequences)
        if vocabulary.is_numeric:
            numeric_labels = vocabulary.numbers
            corpus = Corpus.unchecked(
                numeric_labels[corpus.symbols], corpus.offsets, int(numeric_labels.max()) + 1
            )
        elif prefixes or has_numeric_vocabulary:
            raise UsageError(
                "These labels are text, and need the numbers that the training data's got. "
                f"Give its {numbering.VOCABULARY_FILE_NAME} with --vocabulary."
            )
    return corpus, corpus.lengths if prefixes else zero_prefix_lengths(corpus), vocabulary or Vocabulary([])
