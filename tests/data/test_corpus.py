"""Validation, selection and prefix batches of a `Corpus`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus, DataError
from spicefast.data.prefixes import iter_prefix_batches
from tests import naive
from tests.data.helpers import to_lists
from tests.samples import draw_prefix_requests


@pytest.mark.parametrize(
    ("symbols", "offsets"),
    [
        ([-1], [0, 1]),
        ([2**31], [0, 1]),
        ([0.5], [0, 1]),
        ([1], [0, 2]),
        ([1], [1, 1]),
        ([1], [0, 2, 1]),
        ([], []),
    ],
)
def test_corpus_rejects_invalid_arrays(symbols, offsets):
    with pytest.raises(DataError):
        Corpus(symbols, offsets)


def test_corpus_is_immutable_after_validation():
    symbols = np.array([1, 2], np.int32)
    corpus = Corpus(symbols, [0, 2])
    symbols[0] = -5
    assert to_lists(corpus) == [[1, 2]]
    with pytest.raises(ValueError, match="read-only"):
        corpus.symbols[0] = -5


def test_select_requires_mask_and_slice_follows_python_semantics():
    corpus = Corpus.from_sequences([[1] * 5, [2], [3]])
    with pytest.raises(DataError, match="boolean"):
        corpus.select(np.array([0, 0, 1]))
    assert (to_lists(corpus.slice(1, -1)), to_lists(corpus.slice(5, 6))) == ([[2]], [])


@given(draw_prefix_requests(), st.integers(1, 9))
def test_iter_prefix_batches_yields_every_prefix_once(request, batch_size):
    rows, min_lengths = request
    expected = naive.list_prefixes(rows, min_lengths)
    actual = []
    for span, batch, batch_min_lengths in iter_prefix_batches(
        Corpus.from_sequences(rows), min_lengths, batch_size
    ):
        prefixes = naive.list_prefixes(to_lists(batch), batch_min_lengths)
        assert len(prefixes) <= batch_size
        assert prefixes == expected[span]
        actual += prefixes
    assert actual == expected
