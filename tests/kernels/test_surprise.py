import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus, Vocabulary
from spicefast.data.prefixes import zero_prefix_lengths
from spicefast.training.ngram import fit as ngram
from spicefast_kernels import surprise
from tests import naive
from tests.samples import draw_corpora

pytestmark = pytest.mark.kernels


@given(st.lists(st.lists(st.sampled_from([0, 2.0**-90, 0.25, 0.5, 1]), min_size=1, max_size=30), max_size=5))
def test_summarise_surprisal_matches_reference(rows):
    offsets = np.cumsum([0, *(len(row) - 1 for row in rows)])
    *sums, least_likely_indices = surprise.summarise_surprisal(
        np.array([p for row in rows for p in row], np.float32), offsets
    )
    actual = np.column_stack([*sums, least_likely_indices - offsets[:-1] - np.arange(len(rows))])
    np.testing.assert_allclose(
        actual, np.reshape(list(map(naive.summarise_surprisal, rows)), (-1, 4)), atol=1e-9
    )


@given(draw_corpora(min_size=1), draw_corpora(), st.integers(1, 5))
def test_count_new_ngrams_matches_reference(training, rows, order):
    model = ngram.fit_kneser_ney(Corpus.from_sequences(training), Vocabulary(range(6)), order, None)
    corpus = Corpus.from_sequences(rows)
    contexts = model.compute_states(corpus, zero_prefix_lengths(corpus))["contexts"]
    actual = surprise.count_new_ngrams(contexts, corpus.offsets, model.arrays["levels"])
    assert actual.tolist() == [naive.count_new_ngrams(training, row, order - 1) for row in rows]


@given(draw_corpora(min_size=2), draw_corpora(largest=6), st.integers(1, 6), st.integers(-1, 1))
def test_nearest_count_distances_match_reference(references, rows, column_count, skipped_index):
    table = np.sqrt(
        [[sum(s % column_count == c for s in row) for row in references] for c in range(column_count)]
    )
    corpus = Corpus.from_sequences(rows)
    table = table.astype(np.float32)
    is_requested = np.arange(len(rows)) != 1
    actual = surprise.compute_nearest_count_distances(
        corpus.symbols,
        corpus.offsets,
        6,
        table,
        table.sum(axis=0) + 1,
        is_requested,
        np.full(len(rows), skipped_index),
    )
    others = [row for index, row in enumerate(references) if index != skipped_index]
    expected = [
        min(naive.compute_count_distance(row, other, column_count, 6) for other in others) for row in rows
    ]
    np.testing.assert_allclose(actual, expected * is_requested, atol=1e-5)


@given(draw_corpora(largest=2, longest=4))
def test_fingerprints_are_equal_only_for_equal_multisets(rows):
    corpus = Corpus.from_sequences(rows)
    fingerprints = surprise.compute_fingerprints(corpus.symbols, corpus.offsets)
    assert [[x == y for x in fingerprints] for y in fingerprints] == [
        [sorted(x) == sorted(y) for x in rows] for y in rows
    ]
