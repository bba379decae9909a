from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast.training.neighbours import tables
from spicefast_kernels.neighbours import cooccurrence
from tests import naive_neighbours

pytestmark = pytest.mark.kernels


def assert_strongest(actual, expected, width):
    """Assert that `actual` has the `width` strongest entries of `expected`, within 8-bit precision."""
    assert len(actual) == min(len(expected), width)
    for other, values in actual.items():
        np.testing.assert_allclose(values, expected[other], rtol=0.07, atol=1e-7)
    strengths = [expected[other][-1] for other in actual]
    assert strengths == pytest.approx(
        sorted((x[-1] for x in expected.values()), reverse=True)[:width], rel=1e-4
    )


@given(st.lists(st.lists(st.integers(0, 11), max_size=80), min_size=1, max_size=5), st.sampled_from([3, 20]))
def test_cooccurrence_tables_keep_strongest_neighbours(rows, width):
    corpus = Corpus.from_sequences(rows)
    item_weights = np.linspace(1, 2, 14, dtype=np.float32)
    text = np.insert(corpus.symbols, corpus.offsets, 12)
    starts = np.append(0, np.cumsum(np.bincount(text[:-1], minlength=14)))
    order = cooccurrence.index_occurrences(text, starts)
    assert order.tolist() == np.argsort(text[:-1], kind="stable").tolist()
    direct = tables._build_table(
        partial(cooccurrence.count_direct_neighbours, text, starts, order), 14, width, 1
    )
    direct_rows = naive_neighbours.unpack_table(*direct)
    expected = naive_neighbours.count_direct_neighbours(rows, 12)
    for item, row in enumerate(direct_rows):
        assert_strongest(row, expected[item], width)
    two_hop = naive_neighbours.unpack_table(
        *tables._build_table(
            partial(cooccurrence.count_two_hop_neighbours, direct, 2, item_weights), 14, 5, 1
        )
    )
    for row, expected in zip(
        two_hop, naive_neighbours.count_two_hop_neighbours(direct_rows, 2, item_weights), strict=True
    ):
        assert_strongest(row, expected, 5)
