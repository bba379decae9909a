import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast_kernels import medoid
from tests import naive

pytestmark = pytest.mark.kernels


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), min_size=10, max_size=10))
def test_find_medoids_matches_reference(rows):
    batch = Corpus.from_sequences(rows)
    actual = medoid.find_medoids(batch.symbols.copy(), batch.offsets, 5, 3)
    assert actual.tolist() == [naive.find_medoid(rows[:5]), 5 + naive.find_medoid(rows[5:])]


@pytest.mark.parametrize("seed", range(12))
def test_find_medoids_handles_sequences_longer_than_machine_word(seed):
    rng = np.random.default_rng(seed)
    rows = []
    base = rng.integers(4, size=rng.integers(66, 140)).tolist()
    for _ in range(4):
        row = base[: len(base) - rng.integers(2)]
        rows.append(row)
        for index in 63, *rng.integers(len(row) - 1, size=3):
            if rng.random() < 0.5:
                row[index : index + 2] = row[index : index + 2][::-1]
    batch = Corpus.from_sequences(rows)
    assert medoid.find_medoids(batch.symbols.copy(), batch.offsets, 4, 4).tolist() == [
        naive.find_medoid(rows)
    ]


def test_find_medoids_compares_only_lengths_beyond_max_compared_length():
    # By untruncated edit distance, the third sequence would be the farthest from the others.
    tails = [0] * 300, [0] * 100, [1] * 200
    batch = Corpus.from_sequences([[0] * medoid.MAX_COMPARED_LENGTH + tail for tail in tails])
    assert medoid.find_medoids(batch.symbols.copy(), batch.offsets, 3, 2).tolist() == [2]


@given(
    st.lists(
        st.tuples(*(st.lists(st.integers(0, 3), min_size=n, max_size=70) for n in (1, 0))),
        min_size=1,
        max_size=3,
    )
)
def test_compute_edit_distances_matches_reference(pairs):
    corpus = Corpus.from_sequences([*(a for a, _ in pairs), *(b for _, b in pairs)])
    expected = [naive.compute_edit_distance(a, b) / max(len(a), len(b)) for a, b in pairs]
    assert medoid.compute_edit_distances(corpus.symbols, corpus.offsets, 4).tolist() == expected
