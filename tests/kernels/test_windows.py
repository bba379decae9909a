import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spicefast import Corpus
from spicefast.data import windows
from spicefast.data.prefixes import build_targets
from tests import naive
from tests.samples import draw_corpora, draw_prefix_requests

pytestmark = pytest.mark.kernels


@given(draw_prefix_requests(100, 40), st.integers(1, 35), st.sampled_from([np.int8, np.int16, np.int32]))
def test_windows_and_targets_match_reference(request, k, dtype):
    rows, min_lengths = request
    corpus = Corpus.from_sequences(rows)
    assert windows.extract_windows(corpus, min_lengths, k, -2, dtype).tolist() == naive.build_windows(
        rows, min_lengths, k, -2
    )
    assert build_targets(corpus, -1, dtype).tolist() == naive.list_targets(rows, [0] * len(rows), -1)


def test_extract_windows_handles_long_sequences_on_several_threads(monkeypatch):
    monkeypatch.setattr(windows, "_ROWS_PER_TASK", 5003)
    rng = np.random.default_rng(0)
    rows = [rng.integers(100, size=n).tolist() for n in (9000, 0, 3, 4096)]
    min_lengths = np.array([2, 0, 1, 0])
    expected = naive.build_windows(rows, min_lengths, 15, -2)
    for threads in 1, 3:
        assert (
            windows.extract_windows(
                Corpus.from_sequences(rows), min_lengths, 15, -2, np.int8, threads
            ).tolist()
            == expected
        )


@given(draw_corpora(), st.data())
def test_gather_ranges_matches_slicing(rows, data):
    flat = [symbol for row in rows for symbol in row]
    ranges = data.draw(st.lists(st.tuples(*[st.integers(0, len(flat))] * 2).map(sorted), max_size=4))
    starts, stops = np.array(ranges, np.int64).reshape(-1, 2).T
    assert [
        gathered.tolist() for gathered in Corpus.from_sequences(rows).gather_ranges(starts, stops - starts)
    ] == [flat[start:stop] for start, stop in ranges]
