"""Impute the suffixes of open cases, so that no method learns their last event as the end of a case.

Each suffix is sampled from an n-gram model of the whole log, conditioned on the time since the case's last
event. All observed events are thus trained on, and the imputed ends follow those of the closed cases.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast.predictors.base import Predictor
from spicefast.predictors.rollout import sample_suffixes
from spicefast.predictors.silence import condition_on_silence
from spicefast.predictors.states import States
from spicefast.predictors.waits import WaitTable
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast.training.events.waits import count_waits
from spicefast.training.ngram.fit import fit_kneser_ney
from spicefast_kernels import Array, paths

_log = logging.getLogger(__name__)
_NGRAM_ORDER = 6
_MAX_SUFFIX_LENGTH = 1000
# A suffix may be as long as the longest closed case, or this multiple of the mean length of the open cases.
_SUFFIX_LENGTH_FACTOR = 10


class OpenCases(NamedTuple):
    is_open: Array
    export_time: float
    """NaN if the cases' times cannot be compared."""
    waits: WaitTable | None
    """None if the log has no times."""


def find_open_cases(
    corpus: Corpus,
    vocabulary: Vocabulary,
    final_symbols: Sequence[int],
    export_time: float | None,
    has_dates: bool,
) -> OpenCases:
    """At least one case is left closed. By default, `export_time` is taken from the log."""
    export_time = cases.get_export_time(corpus) if export_time is None else export_time
    is_open = cases.detect_open_cases(corpus, final_symbols, export_time)
    open_count = int(is_open.sum())
    if open_count == len(corpus):
        if final_symbols:
            raise DataError("No case ends as --ends-with says, so no end can be learned. Add finished cases.")
        _log.warning(
            "By their times, all cases may still be running. Each is taken to end at its last event. "
            "If that is wrong, name the activities that finish a case with --ends-with."
        )
        is_open = np.zeros(len(corpus), bool)
    elif open_count:
        _log.warning(
            "By their %s, %s of %s cases may still be running, so no end is learned from %s.",
            "last activities" if final_symbols else "times",
            f"{open_count:,}",
            f"{len(corpus):,}",
            "them" if open_count > 1 else "it",
        )
    waits = (
        count_waits(corpus, vocabulary, is_open, export_time, has_dates) if cases.has_times(corpus) else None
    )
    return OpenCases(is_open, export_time, waits)


class _CensorMaskedPredictor(PredictorWrapper):
    """Wraps a model whose last symbol marks where an open case is censored, and gives it probability 0."""

    def predict_proba(self, states: States) -> Array:
        probs = super().predict_proba(states)
        probs[:, self.vocabulary.eos_id - 1] = 0
        return np.asarray(probs / probs.sum(axis=1, keepdims=True))


def impute_censored_suffixes(
    corpus: Corpus, open_cases: OpenCases, symbol_count: int, seed: int, threads: int
) -> Corpus:
    """Return `corpus` with a sampled suffix after each open case. `symbol_count` is the alphabet size.

    At least one case must be closed. If `corpus` has columns, one is appended, which is 1 at an open case's
    last observed event and throughout its suffix.
    """
    is_open = open_cases.is_open
    if corpus.columns is not None:
        censored_flags = np.zeros(len(corpus.symbols))
        censored_flags[corpus.offsets[1:][is_open & (corpus.lengths > 0)] - 1] = 1
        corpus = corpus.with_columns(np.column_stack([corpus.columns, censored_flags]))
    if not is_open.any():
        return corpus
    symbols_only = corpus.with_columns(None)
    open_count = int(is_open.sum())
    censor_markers = Corpus.unchecked(
        np.full(open_count, symbol_count, np.int32), np.arange(open_count + 1), symbol_count + 1
    )
    model: Predictor = _CensorMaskedPredictor(
        fit_kneser_ney(
            _append_suffixes(symbols_only, is_open, censor_markers),
            vocabulary=Vocabulary(range(symbol_count + 1)),
            order=_NGRAM_ORDER,
            smoothing_parameters=None,
            threads=threads,
        )
    )
    model = condition_on_silence(model, open_cases.waits, open_cases.export_time, may_end=False)
    prefixes = corpus.select(is_open)
    closed = symbols_only.select(~is_open)
    max_length = min(
        max(int(closed.lengths.max()), _SUFFIX_LENGTH_FACTOR * prefixes.positions // open_count),
        _MAX_SUFFIX_LENGTH,
    )
    suffixes = sample_suffixes(
        model,
        model.compute_states(prefixes, prefixes.lengths),
        np.arange(open_count),
        np.arange(open_count),
        paths.generate_uniforms,
        seed,
        max_length,
    )
    # A suffix that exceeds `max_length` ends with the most frequent final symbol of the closed cases, so that
    # no other symbol is learned as final.
    suffix_symbols = suffixes.symbols.copy()
    suffix_symbols[suffixes.offsets[1:][suffixes.lengths > max_length] - 1] = np.bincount(
        cases.get_last_symbols(closed).clip(0)
    ).argmax()
    suffixes = suffixes.with_symbols(suffix_symbols, symbol_count)
    if corpus.columns is not None:
        missing_columns = [np.nan] * (corpus.columns.shape[1] - 1)
        suffixes = suffixes.with_columns(np.tile([*missing_columns, 1], (len(suffixes.symbols), 1)))
    imputed = _append_suffixes(corpus, is_open, suffixes)
    return imputed.with_symbols(imputed.symbols, symbol_count)


def _append_suffixes(corpus: Corpus, is_selected: Array, suffixes: Corpus) -> Corpus:
    """Append the entries of `suffixes`, in order, to the sequences where `is_selected` is true."""
    starts, lengths = np.zeros((2, len(corpus), 2), np.int64)
    starts[:, 0] = corpus.offsets[:-1]
    lengths[:, 0] = corpus.lengths
    starts[is_selected, 1] = len(corpus.symbols) + suffixes.offsets[:-1]
    lengths[is_selected, 1] = suffixes.lengths
    segments = Corpus.concatenate([corpus, suffixes]).gather_ranges(starts.ravel(), lengths.ravel())
    return segments.select_events(slice(None), segments.offsets[::2])
