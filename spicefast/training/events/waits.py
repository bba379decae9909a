"""Build the histogram of waiting times between symbols, with those of open cases right-censored."""

import numpy as np

from spicefast.data.cases import get_last_symbols
from spicefast.data.corpus import Corpus
from spicefast.data.silence import compute_silences, compute_waits
from spicefast.data.vocabulary import Vocabulary
from spicefast.predictors.waits import MAX_CLASSES, WaitTable, assign_classes
from spicefast.training.events import limits
from spicefast.training.events.encoding import compute_time_bins
from spicefast_kernels import Array


def count_waits(
    corpus: Corpus, vocabulary: Vocabulary, is_open: Array, export_time: float, has_dates: bool
) -> WaitTable:
    events, waits = compute_waits(corpus)
    edges = np.unique(np.append(0, compute_time_bins(waits)[:, -1]))

    # With a large vocabulary, all symbols share one class, which keeps rankings sparse.
    symbol_count = MAX_CLASSES if vocabulary.output_size <= limits.MAX_EVENT_OUTPUTS else 0
    symbols = np.argsort(-np.bincount(corpus.symbols), kind="stable")[:symbol_count]
    classes = assign_classes(symbols, vocabulary)
    class_count = len(symbols) + 1
    cells = (
        classes[corpus.symbols[events]],
        classes[corpus.symbols[events + 1]],
        edges.searchsorted(waits),
    )

    last_classes = classes[get_last_symbols(corpus)]
    silences = compute_silences(corpus, export_time)
    is_censored = is_open & (silences > 0) & (silences < edges[-1])
    censored_cells = last_classes[is_censored], edges.searchsorted(silences[is_censored], "right")
    return WaitTable(
        symbols,
        edges,
        counts=_count_cells(cells, (class_count, class_count, len(edges))),
        censored_counts=_count_cells(censored_cells, (class_count, len(edges))),
        can_end=np.bincount(last_classes[~is_open & (corpus.lengths > 0)], minlength=class_count) > 0,
        has_dates=has_dates,
        has_shared_clock=not np.isnan(export_time),
    )


def _count_cells(indices: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    return np.bincount(np.ravel_multi_index(indices, shape), minlength=int(np.prod(shape))).reshape(shape)
