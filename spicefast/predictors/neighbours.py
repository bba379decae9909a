"""A model for large catalogues: item-to-item tables find candidates, and a small network ranks them."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from spicefast.data.corpus import as_readonly
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
    allocate_result,
    clamp_likelihoods,
)
from spicefast.predictors.states import States
from spicefast.predictors.windowed import WindowPredictor
from spicefast.validation import (
    check_elements,
    check_magnitude,
    check_range,
    check_setting,
    check_shape,
    check_sorted,
)
from spicefast_kernels import Array, Packed, simd
from spicefast_kernels.neighbours import candidates, cooccurrence, queries, scorer

LAYER_SHAPES = {
    "first": (candidates.FEATURE_COUNT, scorer.UNITS),
    "context": (candidates.CONTEXT_SIZE, scorer.UNITS),
    "second": (scorer.UNITS, scorer.LAST_UNITS),
    "bias": (1, scorer.LAST_UNITS),
    "third": (scorer.LAST_UNITS,),
}
_NO_SYMBOLS = as_readonly(np.empty(0, np.int32))
_MAX_WEIGHT = 6000
_MAX_ITEM_FEATURE = 60
_CACHED_FILTERS = 8


class Neighbours(WindowPredictor, ArrayModel):
    """In `spicefast_kernels.neighbours`, `candidates` describes the tables and `scorer` the layers."""

    KIND = "neighbours"
    ARRAYS: ClassVar = {
        "starts": "<i8",
        "neighbours": "<i4",
        "strengths": "u1",
        "sources": "i1",
        "targets": "u1",
        "traits": "<f4",
        "shares": "<f4",
        **dict.fromkeys(LAYER_SHAPES, "<f4"),
    }
    OFFSET_ARRAYS = ("starts",)
    window = candidates.WINDOW
    max_state_rows = 1 << 16
    has_fast_top_k = True
    has_fast_likelihood = True

    def predict_proba(self, states: States) -> Array:
        out = np.empty((len(states), self.vocabulary.output_size), np.float32)
        queries.fill_distributions(as_readonly(states["windows"]), *self._get_thread_model(), out)
        return out

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        mask = self._all_outputs_mask if mask is None else mask
        result = allocate_result(self.vocabulary, len(states), k, targets)
        queries.fill_top_k(
            as_readonly(states["windows"]),
            *self._get_thread_model(),
            mask[:],
            self._get_allowed_by_frequency(mask.outputs),
            _NO_SYMBOLS if targets is None else as_readonly(targets.astype(np.int32)),
            result.ids,
            result.probs,
            result.likelihoods,
        )
        if targets is not None:
            result.likelihoods[:] = clamp_likelihoods(
                result.likelihoods, targets < self.vocabulary.output_size
            )
        return result

    def sample_symbols(self, states: States, uniforms: Array, owners: Array) -> Array:
        return queries.sample_from_windows(
            as_readonly(states["windows"]),
            *self._get_thread_model(),
            self._cumulative_frequencies,
            uniforms,
            owners,
        )

    def _get_allowed_by_frequency(self, is_allowed: Array) -> Array:
        """Return the allowed items, the most frequent first.

        This takes a pass over the catalogue, as would hashing `is_allowed`, so the cache key is
        `id(is_allowed)`. Each entry holds a reference to its array, so that the id cannot be reused.
        """
        if (cache_entry := self._popularity_cache.get(id(is_allowed))) is None:
            if len(self._popularity_cache) >= _CACHED_FILTERS:
                self._popularity_cache.clear()
            cache_entry = self._popularity_cache[id(is_allowed)] = (
                is_allowed,
                self._items_by_frequency[is_allowed[self._items_by_frequency]],
            )
        return cache_entry[1]

    def _get_thread_model(self) -> tuple[Packed, Packed, Array]:
        """Return the arguments that all kernels of `queries` share."""
        if (model := getattr(self._thread_local, "model", None)) is None:
            model = self.catalogue[:], self.fixed_point_scorer[:], self.allocate_slots()
            self._thread_local.model = model
        return model

    def allocate_slots(self) -> Array:
        return np.zeros(self.vocabulary.input_size, np.uint16)

    @cached_property
    def catalogue(self) -> candidates.Catalogue:
        arrays = self.arrays
        return candidates.Catalogue(
            starts=arrays["starts"],
            neighbours=arrays["neighbours"],
            strengths=arrays["strengths"],
            input_embeddings=simd.copy_aligned(arrays["sources"]),
            output_embeddings=simd.copy_aligned(arrays["targets"].view(np.int32)),
            item_features=simd.copy_aligned(arrays["traits"]),
            popularity=arrays["shares"],
            allows_repeats=self.settings["repeats"],
        )

    @cached_property
    def fixed_point_scorer(self) -> scorer.Network:
        network = build_scorer_network(self.arrays)
        return scorer.Network(*map(simd.copy_aligned, scorer.convert_to_fixed_point(network)))

    @cached_property
    def _thread_local(self) -> threading.local:
        return threading.local()

    @cached_property
    def _popularity_cache(self) -> dict[int, tuple[Array, Array]]:
        return {}

    @cached_property
    def _all_outputs_mask(self) -> OutputMask:
        return OutputMask(as_readonly(np.ones(self.vocabulary.output_size, bool)))

    @cached_property
    def _items_by_frequency(self) -> Array:
        return np.argsort(-self.arrays["shares"][:-2], kind="stable").astype(np.int32)

    @cached_property
    def _cumulative_frequencies(self) -> Array:
        return np.cumsum(self.arrays["shares"][:-2], dtype=np.float64)

    def validate(self) -> Self:
        arrays = self.arrays
        input_size = self.vocabulary.input_size
        starts = arrays["starts"]
        check_shape("starts", starts, (input_size + 1,))
        check_setting("starts[0]", starts[0], starts[0] == 0, "be 0")
        check_sorted("starts", starts)
        shapes = {
            "neighbours": (starts[-1],),
            "strengths": (starts[-1], cooccurrence.CHANNELS),
            "sources": (input_size, 2 * candidates.HALF_DIMENSIONS),
            "targets": (input_size, 2 * candidates.HALF_DIMENSIONS),
            "traits": (input_size, candidates.ITEM_FEATURE_COUNT),
            "shares": (input_size,),
            **LAYER_SHAPES,
        }
        for name, shape in shapes.items():
            check_shape(name, arrays[name], shape)
        check_range("neighbours", arrays["neighbours"], 0, len(self.vocabulary) - 1, allow_empty=True)
        allows_repeats = self.settings["repeats"]
        check_setting("repeats", allows_repeats, type(allows_repeats) is bool, "be a boolean")

        frequencies = arrays["shares"]
        check_elements("shares", frequencies[:-2], frequencies[:-2] > 0, "be positive for every item")
        check_setting("shares[-2:]", frequencies[-2:].tolist(), not frequencies[-2:].any(), "be zeros")
        total = frequencies.sum(dtype=np.float64)
        expected_total = int(input_size > 2)
        check_setting("shares", total, abs(total - expected_total) < 1e-3, "sum to {}", expected_total)

        check_magnitude("traits", arrays["traits"], _MAX_ITEM_FEATURE)
        for name in LAYER_SHAPES:
            check_magnitude(name, arrays[name], _MAX_WEIGHT)
        return self


def build_scorer_network(arrays: Mapping[str, Array]) -> scorer.Network:
    """`arrays` has the keys of `LAYER_SHAPES`."""
    return scorer.Network(
        input_weights=arrays["first"],
        context_weights=arrays["context"],
        hidden_weights=arrays["second"],
        bias=arrays["bias"],
        output_weights=arrays["third"],
    )
