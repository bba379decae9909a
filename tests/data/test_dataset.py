"""Labels and ids of a `Dataset`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spicefast
from spicefast import Corpus


@pytest.mark.kernels
@given(st.lists(st.lists(st.lists(st.text('a7"\\\n\0é', max_size=2)), max_size=3), min_size=1, max_size=3))
def test_concatenate_merges_labels(parts):
    data = spicefast.Dataset.concatenate(
        map(spicefast.Dataset.from_sequences, [Corpus.from_sequences([[7]]), *parts])
    )
    assert list(data) == [["7"], *(row for part in parts for row in part)]
    assert len(set(data.labels)) == len(data.labels)


@pytest.mark.parametrize("to_numpy", [np.array, lambda values: list(np.array(values))])
def test_dataset_accepts_numpy_ids_and_labels(to_numpy, tmp_path):
    data = spicefast.Dataset(Corpus.from_sequences([[0, 1], [0]]), to_numpy([5, 6]), to_numpy([70, 80]))
    spicefast.train(data, "kn").infer(data, tmp_path / "next.jsonl", 1)
    spicefast.convert(data, tmp_path / "data.jsonl")
    assert (tmp_path / "next.jsonl").read_text().splitlines()[1].startswith('{"id": 80, "next": [')
    assert (tmp_path / "data.jsonl").read_text().startswith('{"id": 70, "symbols": ["5", "6"]}')
