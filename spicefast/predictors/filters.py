"""Ranking filters: exclude END, exclude the symbols in the prefix, or allow only listed symbols."""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.dataset import Label
from spicefast.data.prefixes import count_rows
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.predictors.base import Predictor
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
)
from spicefast.predictors.states import States
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast_kernels import Array, filters

_log = logging.getLogger(__name__)
_NO_SYMBOLS = np.empty(0, np.int32)


class RankingFilter(NamedTuple):
    outputs: Array
    """A flag for each output that may be ranked."""
    no_repeats: bool

    @classmethod
    def from_options(
        cls, vocabulary: Vocabulary, no_end: bool, no_repeats: bool, only: Collection[Label | None] | None
    ) -> "RankingFilter":
        """`only` allows END if it has None."""
        flags = np.full(vocabulary.input_size, only is None)
        if only is not None:
            ids = np.array([vocabulary.eos_id if x is None else vocabulary.ids[x] for x in only], np.int64)
            flags[ids], unknown_count = True, np.count_nonzero(ids == vocabulary.unk_id)
            if unknown_count:
                example = min(
                    repr(x) for x in only if x is not None and vocabulary.ids[x] == vocabulary.unk_id
                )
                _log.warning(
                    "Of the symbols in --only, %s cannot be ranked: not seen in training. One is %.40s.",
                    f"{unknown_count:,}",
                    example,
                )
        if no_end and flags[vocabulary.eos_id] and not flags[: vocabulary.eos_id].any():
            raise UsageError("With --no-end, nothing is left to rank. Leave it out.")
        flags[vocabulary.eos_id] &= not no_end
        return cls(as_readonly(flags[:-1]), no_repeats)


class FilteredPredictor(PredictorWrapper):
    """Ranks only what a RankingFilter allows. The probabilities are not renormalised.

    With `no_repeats`, a state has the distinct symbols of its sequence in order of first occurrence, and how
    many of them its prefix has. The prefixes of a sequence share one immutable list.
    """

    def __init__(self, inner: Predictor, filter: RankingFilter) -> None:
        super().__init__(inner)
        self._filter = filter
        self._max_k = max(int(np.count_nonzero(filter.outputs)), 1)

    def compute_own_arrays(self, batch: Corpus, first: Array, origin: States | None) -> dict[str, Array]:
        if not self._filter.no_repeats:
            return {}
        row_counts = batch.lengths - first + 1
        if origin is not None:
            batch, first = _prepend_seen(batch, first, origin)
        mask = self._build_mask(batch, first)
        last_rows = row_counts.cumsum() - 1
        spans = zip(mask.starts[last_rows].tolist(), mask.stops[last_rows].tolist(), strict=True)
        # A view would keep the whole batch's symbols in memory.
        lists = np.fromiter((mask.seen[start:stop].copy() for start, stop in spans), object, len(batch))
        return {"seen": lists.repeat(row_counts), "seen_counts": mask.stops - mask.starts}

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        assert mask is None, "Filters are combined before they wrap a predictor."
        if k:
            mask = OutputMask(
                self._filter.outputs, *(_concatenate_seen(states) if self._filter.no_repeats else ())
            )
        return self.inner.query(states.inner, min(k, self._max_k), mask, targets)

    def query_prefixes(
        self,
        batch: Corpus,
        first: Array,
        k: int = 0,
        mask: OutputMask | None = None,
        targets: Array | None = None,
    ) -> QueryResult:
        """The mask comes straight from `batch`, which is much faster than through states."""
        assert mask is None, "Filters are combined before they wrap a predictor."
        return self.inner.query_prefixes(
            batch, first, min(k, self._max_k), self._build_mask(batch, first), targets
        )

    def _build_mask(self, batch: Corpus, first: Array) -> OutputMask:
        if not self._filter.no_repeats:
            return OutputMask(self._filter.outputs)
        row_count = count_rows(batch, first, self.vocabulary)
        seen_flags = np.zeros(self.vocabulary.input_size, bool)
        return OutputMask(
            self._filter.outputs,
            *filters.collect_distinct_symbols(batch.symbols, batch.offsets, first, seen_flags, row_count),
        )


def apply_ranking_filter(predictor: Predictor, filter: RankingFilter | None) -> Predictor:
    return predictor if filter is None else FilteredPredictor(predictor, filter)


def _concatenate_seen(states: States) -> tuple[Array, Array, Array]:
    """Return `seen`, `starts` and `stops`. A list that adjacent states share is copied once."""
    lists = states["seen"]
    counts = states["seen_counts"]
    if len(lists) == 1:
        return lists[0], np.zeros(1, np.int64), counts
    is_new = np.diff(np.fromiter(map(id, lists), np.int64, len(lists)), prepend=0) != 0
    distinct_lists = lists[is_new]
    offsets = np.cumsum([0, *map(len, distinct_lists)])
    starts = offsets[is_new.cumsum() - 1]
    return np.concatenate([_NO_SYMBOLS, *distinct_lists]), starts, starts + counts


def _prepend_seen(batch: Corpus, first: Array, origin: States) -> tuple[Corpus, Array]:
    """Return `batch` and `first` with the distinct symbols of `origin[i]` before sequence `i`."""
    symbols, offsets = filters.prepend_spans(batch.symbols, batch.offsets, *_concatenate_seen(origin))
    return Corpus.unchecked(symbols, offsets, batch.bound), first + origin["seen_counts"]
