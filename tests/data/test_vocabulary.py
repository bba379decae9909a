"""Learning a `Vocabulary` and encoding labels with it."""

import pytest

from spicefast import Corpus, DataError, Vocabulary
from tests.data.helpers import to_lists


@pytest.mark.parametrize("large_label", [5000, 2**31 - 1])
def test_vocabulary_ids_are_dense_for_large_labels(large_label):
    vocabulary, ids = Vocabulary.learn(Corpus.from_sequences([[1, large_label, 1]]))
    assert (vocabulary.labels, to_lists(ids)) == ((1, large_label), [[0, 1, 0]])
    rows = [[0, 1, 99, large_label - 1, large_label], [2**31 - 2]]
    for prefixes in rows, Corpus.from_sequences(rows):
        assert to_lists(vocabulary.encode(prefixes)) == [[3, 0, 3, 3, 1], [3]]


def test_encode_maps_first_out_of_range_symbol_to_unknown():
    assert to_lists(Vocabulary([0, 1]).encode(Corpus.from_sequences([[1, 2]]))) == [[1, 3]]


@pytest.mark.parametrize("label", [None, float("nan")])
def test_learn_rejects_missing_values(label):
    with pytest.raises(DataError, match="None and NaN"):
        Vocabulary.learn([[label]])


def test_encode_matches_numbers_with_their_text():
    vocabulary = Vocabulary.learn([["10", "9", "007", "x"]])[0]
    assert vocabulary.labels == ("9", "10", "007", "x")
    for prefixes in [[9, 7, 10]], Corpus.from_sequences([[9, 7, 10]]):
        assert to_lists(vocabulary.encode(prefixes)) == [[0, 5, 1]]
    assert to_lists(Vocabulary([7, 9]).encode([["9", "007"]])) == [[1, 3]]


@pytest.mark.parametrize("flat_list", [["10", "11"], [1, 2]])
def test_encode_rejects_flat_list(flat_list):
    with pytest.raises(TypeError, match="list of sequences"):
        Vocabulary(["10", "11"]).encode(flat_list)
