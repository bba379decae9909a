from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast.data.corpus import Corpus
from spicefast_kernels import filters

pytestmark = pytest.mark.kernels
OUTPUT_COUNT = 6


@st.composite
def draw_output_masks(draw):
    """Spans may extend, shorten, overlap or repeat each other. `seen` may have the unknown symbol."""
    flags = draw(st.lists(st.booleans(), min_size=OUTPUT_COUNT, max_size=OUTPUT_COUNT))
    seen = draw(st.lists(st.integers(0, OUTPUT_COUNT), max_size=6))
    index = st.integers(0, len(seen))
    spans = draw(st.lists(st.tuples(index, index).map(sorted), min_size=1, max_size=8))
    starts, stops = np.array(spans, np.int64).T.copy()
    return filters.OutputMask(np.array(flags), np.array(seen, np.int32), starts, stops)


def list_allowed_outputs(mask):
    flags, seen, starts, stops = mask
    return [
        [output for output in range(OUTPUT_COUNT) if flags[output] and output not in seen[start:stop]]
        for start, stop in zip(starts, stops, strict=True)
    ]


@given(draw_output_masks(), st.integers(0, 7))
def test_mask_disallowed_matches_reference(mask, first_row):
    expected = list_allowed_outputs(mask)[first_row:]
    masked = filters.mask_disallowed(np.full((len(expected), OUTPUT_COUNT), 0.5, np.float32), mask, first_row)
    assert [np.flatnonzero(row == 0.5).tolist() for row in masked] == expected
    assert (np.isnan(masked) | (masked == 0.5)).all()


@given(draw_output_masks(), st.integers(1, 3))
def test_filter_rankings_matches_reference(mask, k):
    expected = [outputs[:k] for outputs in list_allowed_outputs(mask)]
    ranking = np.tile(np.arange(OUTPUT_COUNT, dtype=np.int32), (len(expected), 1))
    ids = np.empty((len(expected), k), np.int32)
    probs = np.empty(ids.shape, np.float32)
    is_short = filters.filter_rankings(ranking, ranking.astype(np.float32), mask, ids, probs)
    assert is_short.tolist() == [len(outputs) < k for outputs in expected]
    assert ids[~is_short].tolist() == probs[~is_short].tolist() == [x for x in expected if len(x) == k]


@given(draw_output_masks())
def test_prepend_spans_matches_reference(mask):
    _, seen, starts, stops = mask
    sequences = [[9] * (index % 3) for index in range(len(starts))]
    corpus = Corpus.from_sequences(sequences)
    symbols, offsets = filters.prepend_spans(corpus.symbols, corpus.offsets, seen, starts, stops)
    assert [symbols[start:stop].tolist() for start, stop in pairwise(offsets)] == [
        [*seen[start:stop], *sequence] for start, stop, sequence in zip(starts, stops, sequences, strict=True)
    ]
