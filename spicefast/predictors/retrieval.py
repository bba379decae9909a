"""A nearest-neighbour model over the training text, for data with near-duplicates."""

from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from spicefast.data.corpus import as_readonly
from spicefast.data.vocabulary import Vocabulary
from spicefast.data.windows import get_narrowest_dtype
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.states import States
from spicefast.predictors.windowed import WindowPredictor
from spicefast.validation import (
    check_elements,
    check_integer,
    check_range,
    check_setting,
    check_shape,
    check_sorted,
)
from spicefast_kernels import Array, retrieval
from spicefast_kernels.retrieval import LANES, STRIDE, WINDOW

BYTE_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
"""Each byte's bits, the lowest first."""
MAX_AGREEMENT = 2.0
MAX_NULL = 40.0
"""With log weights within these limits, no sum of weights overflows float32."""
_MAX_WIDTH = 256
# Maximum windows x neighbours in one block, so that it fits in the CPU cache.
_MAX_BLOCK_ELEMENTS = 1 << 15


class Retrieval(WindowPredictor, ArrayModel):
    """`spicefast_kernels.retrieval` describes the arrays.

    A neighbour's weight is multiplied by exp(`agreement[t]`) if it agrees with symbol `t` of the window.
    `null` also holds log weights. A row tends to the uniform distribution as the matches weaken, which a
    mixture's gate can detect.
    """

    KIND = "retrieval"
    ARRAYS: ClassVar = {
        "text": "<i4",
        "order": "<i4",
        "keys": "<i8",
        "lags": "<i8",
        "agreement": "<f4",
        "null": "<f4",
        "substitutions": "<f4",
    }
    window = WINDOW

    def predict_proba(self, states: States) -> Array:
        windows = states["windows"]
        block_size = max(_MAX_BLOCK_ELEMENTS // self._neighbour_count, 1)
        out = np.empty((len(windows), self.vocabulary.output_size), np.float32)
        for start in range(0, len(windows), block_size):
            rows = slice(start, start + block_size)
            retrieval.fill_vote_distributions(
                self.find_neighbours(windows[rows], np.empty(0, np.int64))[:], self._weights[:], out[rows]
            )
        return out

    def find_neighbours(self, windows: Array, excluded_positions: Array) -> retrieval.Matches:
        shape = len(windows), self._neighbour_count
        matches = retrieval.Matches(
            masks=np.empty(shape, np.uint32),
            next_symbols=np.empty(shape, np.int32),
            counts=np.empty(len(windows), np.int64),
            lengths=np.empty(len(windows), np.int64),
        )
        retrieval.find_neighbours(
            as_readonly(windows),
            self._index[:],
            self.arrays["lags"],
            self.settings["width"],
            excluded_positions,
            matches[:],
        )
        return matches

    @cached_property
    def _neighbour_count(self) -> int:
        return len(self.arrays["lags"]) * int(self.settings["width"])

    @cached_property
    def _index(self) -> retrieval.Index:
        return retrieval.Index(
            text=as_readonly(self.arrays["text"].astype(get_narrowest_dtype(self.vocabulary.input_size))),
            order=self.arrays["order"],
            keys=self.arrays["keys"],
            bits_per_symbol=get_key_bits_per_symbol(self.vocabulary),
            eos_id=self.vocabulary.eos_id,
        )

    @cached_property
    def _weights(self) -> retrieval.Weights:
        return to_kernel_weights(self.arrays["agreement"], self.arrays["null"], self.arrays["substitutions"])

    def validate(self) -> Self:
        arrays = self.arrays
        output_size = self.vocabulary.output_size
        for name in "text", "order", "lags":
            check_shape(name, arrays[name], (None,))
        check_shape("keys", arrays["keys"], arrays["order"][::STRIDE].shape)
        check_range("text", arrays["text"], 0, output_size - 1)
        check_range("order", arrays["order"], WINDOW, len(arrays["text"]) - WINDOW - 1)
        lags = arrays["lags"]
        check_range("lags", lags, 0, WINDOW - 1)
        check_setting("lags[0]", lags[0], lags[0] == 0, "be 0")
        check_sorted("lags", lags, strict=True)
        check_integer("width", self.settings["width"], 1, _MAX_WIDTH)

        check_shape("agreement", arrays["agreement"], (WINDOW,))
        check_range("agreement", arrays["agreement"], -MAX_AGREEMENT, MAX_AGREEMENT)
        check_shape("null", arrays["null"], (WINDOW + 1,))
        check_range("null", arrays["null"], -MAX_NULL, MAX_NULL)
        substitutions = arrays["substitutions"]
        if substitutions.shape != (0, 0):
            check_shape("substitutions", substitutions, (output_size, output_size))
        is_probability = np.abs(substitutions - 0.5) <= 0.501
        check_elements("substitutions", substitutions, is_probability, "have values in [-0.001, 1.001]")
        return self


def get_key_bits_per_symbol(vocabulary: Vocabulary) -> int:
    """Return the bits per symbol in a key: at most 7, so that nine symbols fit, even if some collide."""
    return min(vocabulary.output_size.bit_length(), 7)


def to_kernel_weights(agreement: Array, null: Array, substitutions: Array) -> retrieval.Weights:
    factors = np.exp((agreement.reshape(4, 1, 8) * BYTE_BITS).sum(axis=2))
    substitutions = np.pad(substitutions, [(0, 0), (0, -len(substitutions) % LANES)])
    return retrieval.Weights(
        factors.astype(np.float32), np.exp(null, dtype=np.float32), substitutions.astype(np.float32)
    )
