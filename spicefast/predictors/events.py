"""Networks over events' times and attributes: one predicts the next symbol, and one predicts times."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.prefixes import count_rows
from spicefast.data.vocabulary import Vocabulary
from spicefast.options import MAX_ATTRIBUTES
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import Predictor
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
)
from spicefast.predictors.states import States
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast.validation import (
    check_elements,
    check_integer,
    check_invariant,
    check_magnitude,
    check_not_empty,
    check_range,
    check_setting,
    check_shape,
    check_sorted,
)
from spicefast_kernels import Array, Packed, simd
from spicefast_kernels.events import history, tabular

QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])
_NO_COLUMNS = as_readonly(np.empty((0, 0)))
_LAYERS = ("first", "second", "third")
_BLOCK_ROWS = 1024


class HistoryEncoder:
    """Encodes prefixes as the rows that `spicefast_kernels.events.history` describes."""

    def __init__(self, vocabulary: Vocabulary, attribute_count: int, counted: Array) -> None:
        """`counted` holds the ids of the symbols whose occurrences are counted."""
        self.vocabulary = vocabulary
        self.attribute_count = attribute_count
        self.counted_symbols = counted
        self._count_indices = np.full(vocabulary.input_size, -1, np.int32)
        self._count_indices[counted] = np.arange(len(counted))
        self._empty_history = history.create_empty_history(attribute_count, len(counted), vocabulary.eos_id)

    def compute_histories(self, batch: Corpus, first: Array, origin: States | None = None) -> Array:
        """Continue from the array "histories" of `origin`, if that is given."""
        out = np.empty((count_rows(batch, first, self.vocabulary), self._empty_history.shape[1]))
        columns = _NO_COLUMNS if batch.columns is None else batch.columns
        initial = self._empty_history if origin is None else origin["histories"]
        history.compute_histories(
            batch.symbols,
            batch.offsets,
            first,
            columns,
            self.attribute_count,
            self._count_indices,
            initial,
            out,
        )
        return out


class EventModel(ArrayModel):
    """`spicefast_kernels.events.tabular` describes the network. A layer has a matrix per ensemble member."""

    ARRAYS: ClassVar[Mapping[str, str]] = {
        "keys": "<f8",
        "starts": "<i8",
        "kinds": "<i8",
        # It ends with -1, so that it is never empty.
        "counted": "<i4",
        **dict.fromkeys(_LAYERS, "<f4"),
    }
    head_offsets: Array
    """The offset of each softmax head in the outputs, followed by the output count."""

    @cached_property
    def history_encoder(self) -> HistoryEncoder:
        return HistoryEncoder(self.vocabulary, self.settings["attributes"], self.arrays["counted"][:-1])

    @cached_property
    def _network(self) -> tuple[Packed, Packed]:
        encoding = tabular.Encoding(
            self.arrays["keys"], self.arrays["starts"], input_types=self.arrays["kinds"]
        )
        return encoding[:], tabular.Layers(*(simd.copy_aligned(self.arrays[name]) for name in _LAYERS))[:]

    @property
    def reads_times(self) -> bool:
        """Whether the network was trained with times. If so, some inputs from `history.ELAPSED_TIME` on
        have keys.
        """
        return bool(
            self.arrays["starts"][history.SHARED_INPUT_COUNT] > self.arrays["starts"][history.ELAPSED_TIME]
        )

    def get_texts(self, attribute: int) -> list[str]:
        """Return the texts that the network has keys for. Models saved without them give an empty list."""
        return list(self.settings["texts"][attribute]) if "texts" in self.settings else []

    def has_text_keys(self, attribute: int) -> bool:
        first_input = history.SHARED_INPUT_COUNT + attribute * history.INPUTS_PER_ATTRIBUTE
        start, stop = self.arrays["starts"][[first_input, first_input + history.REVERSION_FLAGS]]
        return bool((self.arrays["keys"][start:stop] <= history.MAX_TEXT_CODE).any())

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in super().describe().items() if name != "texts"}

    def _compute_outputs(self, histories: Array) -> Array:
        out = np.empty((len(histories), self.head_offsets[-1]), np.float32)
        for start in range(0, len(histories), _BLOCK_ROWS):
            span = slice(start, start + _BLOCK_ROWS)
            inputs = history.compute_network_inputs(
                histories[span], self.settings["attributes"], self.settings["latest"]
            )
            tabular.run_tabular_network(inputs, *self._network, self.head_offsets, out[span])
        return out

    def validate(self) -> Self:
        attribute_count = self.settings["attributes"]
        check_integer("attributes", attribute_count, 0, MAX_ATTRIBUTES)
        for attribute in range(attribute_count):
            for text in self.get_texts(attribute):
                check_setting("texts", text, type(text) is str, "contain only strings")
        latest_time = self.settings["latest"]
        check_setting("latest", latest_time, type(latest_time) is float, "be a float")

        counted = self.arrays["counted"]
        check_shape("counted", counted, (None,))
        check_not_empty("counted", counted)
        check_setting("counted[-1]", counted[-1], counted[-1] == -1, "be -1")
        check_range("counted[:-1]", counted[:-1], 0, len(self.vocabulary) - 1, allow_empty=True)

        attribute_input_count = attribute_count * history.INPUTS_PER_ATTRIBUTE
        self._validate_encoding(history.SHARED_INPUT_COUNT + attribute_input_count + 2 * len(counted[:-1]))
        self._validate_layers()
        return self

    def _validate_encoding(self, input_count: int) -> None:
        keys = self.arrays["keys"]
        starts = self.arrays["starts"]
        check_shape("kinds", self.arrays["kinds"], (input_count,))
        check_range("kinds", self.arrays["kinds"], 0, 2)
        check_shape("keys", keys, (None,))
        check_shape("starts", starts, (input_count + 1,))
        check_setting("starts[0]", starts[0], starts[0] == 0, "be 0")
        check_setting("starts[-1]", starts[-1], starts[-1] == len(keys), "equal the key count {}", len(keys))
        key_counts = np.diff(starts)
        check_elements(
            "starts", key_counts, (key_counts == 0) | (key_counts > 1), "have steps of 0 or at least 2"
        )
        check_magnitude("keys", keys, 1e300)
        is_increasing = np.diff(keys) > 0
        is_increasing[starts[(starts > 0) & (starts < len(keys))] - 1] = True
        check_elements("keys[1:]", keys[1:], is_increasing, "be strictly increasing within each input")

    def _validate_layers(self) -> None:
        width = len(self.arrays["keys"])
        ensemble_size = None
        for name in _LAYERS:
            layer = self.arrays[name]
            check_shape(name, layer, (ensemble_size, width + 1, None))
            check_not_empty(name, layer)
            ensemble_size, _, width = layer.shape
            check_setting(
                name, width, width % tabular.LANES == 0, "have a multiple of {} columns", tabular.LANES
            )
            check_magnitude(name, layer, 1e6)
        output_count = self.head_offsets[-1]
        check_setting(_LAYERS[-1], width, width >= output_count, "have at least {} columns", output_count)


class EventNetwork(EventModel):
    """Predicts the next symbol. It is trained to tolerate any missing column."""

    KIND = "events"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.head_offsets = np.array([0, self.vocabulary.output_size])

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        return States(histories=self.history_encoder.compute_histories(batch, first, origin))

    def predict_proba(self, states: States) -> Array:
        return self._compute_outputs(states["histories"])


class TimeQuantiles(NamedTuple):
    """`wait` and `remaining` have a column for each of `QUANTILE_LEVELS`, in seconds after the `last`
    event's time.
    """

    last: Array
    wait: Array
    remaining: Array


class EventModelWrapper(PredictorWrapper, EventModel):
    """Predicts something else about a case, and delegates the next symbol to its single member, `inner`."""

    def __init__(self, *parts: Any) -> None:
        EventModel.__init__(self, *parts)
        (self.inner,) = self.members

    @property
    def time_model(self) -> "TimePredictor | None":
        return self.inner.time_model

    @property
    def symbol_predictor(self) -> Predictor:
        return self.inner.symbol_predictor

    def with_symbol_predictor(self, replacement: Predictor) -> Self:
        inner = self.inner.with_symbol_predictor(replacement)
        return type(self)(self.method, self.vocabulary, self.arrays, self.settings, [inner])

    def unwrap(self) -> Predictor:
        return self.inner.unwrap()

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        return self.inner.query(states.inner, k, mask, targets)

    def validate(self) -> Self:
        check_invariant(
            self.inner.vocabulary == self.vocabulary,
            "`member0` must have its wrapper's vocabulary of {} symbols, got a different one of {}",
            len(self.vocabulary),
            len(self.inner.vocabulary),
        )
        return super().validate()


class TimePredictor(EventModelWrapper):
    """Predicts a distribution over bins for the time to the next event, and one for the remaining time."""

    KIND = "timed"
    ARRAYS: ClassVar = {**EventModel.ARRAYS, "wait_bins": "<f8", "remaining_bins": "<f8"}

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._bins = self.arrays["wait_bins"], self.arrays["remaining_bins"]
        self.head_offsets = np.cumsum([0, *(len(bins) for bins in self._bins)])
        self.schema = Schema(self.settings["clock"])

    @property
    def time_model(self) -> "TimePredictor":
        return self

    def predict_quantiles(self, histories: Array) -> TimeQuantiles:
        """Return the time quantiles for `histories`, which is an array of this model's states."""
        probs = self._compute_outputs(histories)
        wait, remaining = (
            tabular.compute_quantiles(probs, start, bins, QUANTILE_LEVELS)
            for start, bins in zip(self.head_offsets, self._bins, strict=False)
        )
        return TimeQuantiles(histories[:, history.TIMES], wait, np.maximum(wait, remaining))

    def predict_bins(self, histories: Array) -> list[Array]:
        """Return the probabilities of `wait_bins` and of `remaining_bins`, for each history."""
        return np.split(self._compute_outputs(histories), self.head_offsets[1:-1], axis=1)

    def compute_own_arrays(self, batch: Corpus, first: Array, origin: States | None) -> dict[str, Array]:
        return {"histories": self.history_encoder.compute_histories(batch, first, origin)}

    def describe(self) -> dict[str, Any]:
        return {**self.inner.describe(), "says_when": True}

    def validate(self) -> Self:
        clocks = ("utc", "local", "numbers")
        check_setting("clock", self.schema.clock, self.schema.clock in clocks, "be one of {}", clocks)
        for name in "wait_bins", "remaining_bins":
            bins = self.arrays[name]
            check_shape(name, bins, (None, None))
            check_not_empty(name, bins)
            check_setting(name, bins[0, 0], bins[0, 0] >= 0, "start with a non-negative value")
            check_setting(name, bins[-1, -1], np.isfinite(bins[-1, -1]), "end with a finite value")
            check_sorted(name, bins.ravel())
        return super().validate()


def list_event_models(predictor: Predictor) -> list[EventModel]:
    """Return `predictor` and its members, at any depth, if they read events' times and attributes."""
    member_models = [model for member in predictor.members for model in list_event_models(member)]
    return [predictor, *member_models] if isinstance(predictor, EventModel) else member_models
