import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus, Vocabulary
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.predictors.events import HistoryEncoder
from spicefast.predictors.states import States
from spicefast_kernels.events import history
from tests import naive

pytestmark = pytest.mark.kernels
values = st.sampled_from([math.nan, 1.0, 2.0, 7.5])
events = st.tuples(st.integers(0, 4), st.just(math.nan) | st.integers(0, 10**7).map(float), values, values)


@given(st.lists(st.lists(events, max_size=9), max_size=4), st.integers(0, 3), st.integers(0, 9))
def test_history_encoder_matches_reference_and_resumes_from_state(cases, width, split_point):
    columns = np.array([event[1:] for case in cases for event in case]).reshape(-1, 3)[:, :width]
    corpus = Corpus.from_sequences([[event[0] for event in case] for case in cases]).with_columns(
        columns if width else None
    )
    encoder = HistoryEncoder(Vocabulary(range(3)), 2, np.array([2, 0]))
    rows = encoder.compute_histories(corpus, zero_prefix_lengths(corpus))
    expected = [
        naive.compute_event_inputs(
            [x[0] for x in case[:n]], [x[1 : 1 + width] or [math.nan] for x in case[:n]], 3, 2, [2, 0], 5e6
        )
        for case in cases
        for n in range(len(case) + 1)
    ]
    np.testing.assert_allclose(
        history.compute_network_inputs(rows, 2, 5e6).ravel(), np.ravel(expected), rtol=1e-12
    )
    split_points = np.minimum(corpus.lengths, split_point)
    starts = corpus.offsets[:-1]
    suffixes = corpus.gather_ranges(starts + split_points, corpus.lengths - split_points)
    resumed = encoder.compute_histories(
        suffixes,
        suffixes.lengths,
        States(histories=encoder.compute_histories(corpus.gather_ranges(starts, split_points), split_points)),
    )
    np.testing.assert_array_equal(resumed, rows[np.cumsum(corpus.lengths + 1) - 1])
