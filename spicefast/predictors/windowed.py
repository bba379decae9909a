"""The base class of the models whose input is a fixed-length window of the last symbols."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows
from spicefast.data.windows import extract_windows
from spicefast.predictors.base import StatefulPredictor
from spicefast.predictors.states import States
from spicefast_kernels import Array


class WindowPredictor(StatefulPredictor):
    """A state is the last `window` symbols, as int32, padded on the left."""

    window: int

    def compute_states(self, batch: Corpus, first: Array, origin: States | None = None) -> States:
        count_rows(batch, first, self.vocabulary)
        if origin is not None:
            symbols = np.insert(
                batch.symbols, batch.offsets[:-1].repeat(self.window), origin["windows"].ravel()
            )
            offsets = batch.offsets + self.window * np.arange(len(batch) + 1)
            batch = Corpus.unchecked(symbols, offsets, self.vocabulary.input_size)
            first = first + self.window
        return States(windows=extract_windows(batch, first, self.window, self.vocabulary.eos_id, np.int32))

    def advance(self, states: States, symbols: Array) -> States:
        return States(windows=np.concatenate([states["windows"][:, 1:], symbols[:, None]], axis=1))
