"""The interpolated n-gram model behind `3gram`, `wngm` and `kn`."""

import threading
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows
from spicefast.options import MAX_CONTEXT_LENGTH
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import query_by_overfetching
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
    allocate_result,
)
from spicefast.predictors.states import States
from spicefast.validation import check_elements, check_range, check_setting, check_shape, check_sorted
from spicefast_kernels import Array, surprise
from spicefast_kernels.ngram import backoff

# Maximum contexts x k for precomputing the ranking of every context, at 8 bytes per entry.
_MAX_PRECOMPUTED = 1 << 24


class NGramModel(ArrayModel):
    """`spicefast_kernels.ngram.backoff` describes the arrays. `link` and `backoff` cover only contexts."""

    KIND = "ngram"
    ARRAYS: ClassVar = {
        "levels": "<i8",
        "children": "<i4",
        "symbol": "<i4",
        "link": "<i4",
        "prob": "<f4",
        "backoff": "<f4",
    }
    OFFSET_ARRAYS = ("children",)
    max_state_rows = 1 << 22
    has_fast_top_k = True
    has_fast_likelihood = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        levels = self.arrays["levels"]
        self.order = len(levels) - 2
        self.trie = backoff.Trie(
            children=self.arrays["children"],
            symbol=self.arrays["symbol"],
            link=self.arrays["link"],
            order=self.order,
            first_full_context=int(levels[-3]),
            # The start-of-sequence marker is the last n-gram of order 1.
            initial_context=int(levels[2]) - 1,
            eos_id=self.vocabulary.eos_id,
        )
        self._packed_trie = self.trie[:]
        self._tables = self._packed_trie, self.arrays["prob"], self.arrays["backoff"]
        self._all_context_rankings: backoff.Rankings | None = None
        self._high_fanout_rankings: backoff.Rankings | None = None
        self._rows_ranked = 0
        self._lock = threading.Lock()

    def describe(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "order": self.order,
            "ngrams": len(self.arrays["prob"]) - 1,
            **self.settings,
        }

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        """A state is the longest context that the table has."""
        out = np.empty(count_rows(batch, first, self.vocabulary), np.int32)
        if origin is None:
            backoff.find_contexts(batch.symbols, batch.offsets, first, self._packed_trie, out)
        else:
            backoff.continue_contexts(
                batch.symbols, batch.offsets, first, self._packed_trie, origin["contexts"], out
            )
        return States(contexts=out)

    def advance(self, states: States, symbols: Array) -> States:
        return States(contexts=backoff.advance_contexts(states["contexts"], symbols, self._packed_trie))

    def predict_proba(self, states: States) -> Array:
        out = np.empty((len(states), self.vocabulary.output_size), np.float32)
        backoff.fill_distributions(states["contexts"], *self._tables, out)
        return out

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        if mask is not None:
            return query_by_overfetching(self, states, k, mask, targets)
        contexts = states["contexts"]
        result = allocate_result(self.vocabulary, len(contexts), k, targets)
        if k:
            precomputed = self._get_precomputed_rankings(*result.ids.shape)
            backoff.fill_top_k(contexts, *self._tables, precomputed[:], result.ids, result.probs)
        if targets is not None:
            backoff.fill_likelihoods(contexts, targets, *self._tables, result.likelihoods)
        return result

    def count_new_ngrams(self, states: States, offsets: Array) -> Array:
        return surprise.count_new_ngrams(states["contexts"], offsets, self.arrays["levels"])

    def sample_symbols(self, states: States, uniforms: Array, owners: Array) -> Array:
        contexts = states["contexts"].take(owners)
        return backoff.sample_from_contexts(
            contexts, uniforms, self.trie, self.arrays["backoff"], self._cumulative_probs
        )

    @cached_property
    def _cumulative_probs(self) -> Array:
        return backoff.compute_cumulative_masses(self.trie, self.arrays["prob"], self.arrays["backoff"])

    def _get_precomputed_rankings(self, row_count: int, k: int) -> backoff.Rankings:
        """Return precomputed top-k rankings, from which any context's ranking takes a few short merges.

        Initially only contexts with many children have one. All contexts do once the total of `row_count`
        amortises the cost. A cached ranking also serves any smaller `k`, so callers may vary `k` freely.
        """
        with self._lock:
            self._rows_ranked += row_count
            if len(self.arrays["link"]) <= min(4 * self._rows_ranked, _MAX_PRECOMPUTED // k):
                if self._all_context_rankings is None or self._all_context_rankings.ids.shape[1] < k:
                    self._all_context_rankings = self._rank_contexts(k, 0)
                return self._all_context_rankings
            if self._high_fanout_rankings is None or self._high_fanout_rankings.ids.shape[1] < k:
                self._high_fanout_rankings = self._rank_contexts(k, max(k // 2, 2))
            return self._high_fanout_rankings

    def _rank_contexts(self, k: int, child_count_threshold: int) -> backoff.Rankings:
        contexts = np.flatnonzero(np.diff(self.arrays["children"]) > child_count_threshold).astype(np.int32)
        slots = np.full(len(self.arrays["link"]), -1, np.int32)
        ids = np.empty((len(contexts), k), np.int32)
        values = np.empty((len(contexts), k), np.float32)
        rankings = backoff.Rankings(slots, ids, values)
        for low, high in pairwise(np.searchsorted(contexts, self.arrays["levels"])):
            backoff.fill_top_k(
                contexts[low:high], *self._tables, rankings[:], ids[low:high], values[low:high]
            )
            slots[contexts[low:high]] = np.arange(low, high)
        return rankings

    def validate(self) -> Self:
        arrays = self.arrays
        levels = arrays["levels"]
        check_shape("levels", levels, (None,))
        first_levels = levels[:3].tolist()
        is_valid_start = first_levels[:2] == [0, 1] and levels[2] > 1
        check_setting("levels", first_levels, is_valid_start, "start with 0, 1 and a value above 1")
        check_sorted("levels", levels)
        check_setting(
            "order", self.order, self.order <= MAX_CONTEXT_LENGTH, "be at most {}", MAX_CONTEXT_LENGTH
        )

        node_count = int(levels[-1])
        context_count = int(levels[-2])
        lengths = {
            "symbol": node_count,
            "prob": node_count,
            "link": context_count,
            "backoff": context_count,
            "children": context_count + 1,
        }
        for name, length in lengths.items():
            check_shape(name, arrays[name], (length,))

        first_children = arrays["children"][levels[:-1]]
        check_elements(
            "children[levels[:-1]]", first_children, first_children == levels[1:], "equal `levels[1:]`"
        )
        check_sorted("children", arrays["children"])
        check_range("symbol", arrays["symbol"], 0, self.vocabulary.eos_id + 1)
        link = arrays["link"]
        check_setting("link[0]", link[0], link[0] == 0, "be 0")
        for n in range(1, self.order):
            start, stop = levels[n : n + 2]
            check_range(f"link[{start}:{stop}]", link[start:stop], levels[n - 1], start - 1, allow_empty=True)
        for name in "prob", "backoff":
            check_range(name, arrays[name], 0, 1.001)
        return self
