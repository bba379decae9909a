import copy

import numpy as np
import pytest

import spicefast
from spicefast import DataError
from spicefast.store import manifest
from tests.samples import SMALL, get_ring_sequences, serialize_model


@pytest.mark.parametrize("name", SMALL)
def test_load_refuses_corrupted_file_or_gives_same_probs(trained, name, tmp_path):
    model = trained(name)
    rng = np.random.default_rng(0)
    content = serialize_model(model)
    expected = model.rank(get_ring_sequences()[:20]).probs
    refused_count = 0
    for offset in rng.integers(len(content), size=60):
        (tmp_path / "model").write_bytes(content[:offset])
        with pytest.raises(DataError, match=r"model: .*(damaged|not a spicefast model)"):
            spicefast.load(tmp_path / "model")
        (tmp_path / "model").write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        )
        try:
            loaded = spicefast.load(tmp_path / "model", device="cpu")
        except DataError:
            refused_count += 1
        else:
            np.testing.assert_array_equal(loaded.rank(get_ring_sequences()[:20]).probs, expected)
    assert refused_count > 20


def test_load_restores_string_labels(tmp_path):
    spicefast.train([["B", "A", "A", "Prüfung"]] * 5, "mlp", hidden=[16], output=tmp_path / "model")
    rankings = spicefast.load(tmp_path / "model").rank(
        [["B", "A"], ["B", "A", "A"], ["B", "A", "A", "Prüfung"]], 1
    )
    assert rankings == [["A"], ["Prüfung"], [None]]
    assert rankings.symbols.tolist() == [[0], [2], [-1]]


@pytest.mark.parametrize(
    ("name", "array_name", "index", "value"),
    [
        ("wngm", "symbol", 5, 9),
        ("wngm", "symbol", 5, -1),
        ("wngm", "link", 20, 20),
        ("wngm", "link", 0, 1),
        ("wngm", "children", 3, 10**9),
        ("wngm", "children", -1, 10**9),
        ("wngm", "levels", 3, 11),
        ("wngm", "prob", 3, np.nan),
        ("spectral", "start", 0, np.inf),
        ("hmm-tied", "spans", 0, 999),
        ("hmm", "transitions", 0, -1),
        ("auto", "second", 0, np.nan),
    ],
)
def test_load_validates_arrays_before_kernels_read_them(trained, tmp_path, name, array_name, index, value):
    predictor = copy.copy(trained(name).predictor)
    predictor.arrays = {key: values.copy() for key, values in predictor.arrays.items()}
    predictor.arrays[array_name][index] = value
    spicefast.Model(predictor).save(tmp_path / "model")
    with pytest.raises(DataError, match="damaged"):
        spicefast.load(tmp_path / "model")


def test_load_refuses_newer_archive_format(trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 99)
        trained("kn").save(tmp_path / "model")
    with pytest.raises(DataError, match=r"format version 99.*Upgrade"):
        spicefast.load(tmp_path / "model")


def test_load_refuses_unrelated_zip(tmp_path):
    np.savez(tmp_path / "other.npz", a=np.arange(3))
    with pytest.raises(DataError, match="not a spicefast model"):
        spicefast.load(tmp_path / "other.npz")


@pytest.mark.parametrize("name", ["kn", "spectral"])
def test_numpy_loads_arrays_from_archive(trained, tmp_path, name):
    trained(name).save(tmp_path / "model")
    with np.load(tmp_path / "model", allow_pickle=False) as archive:
        for key, array in trained(name).predictor.arrays.items():
            np.testing.assert_array_equal(archive[key].cumsum() if key == "children" else archive[key], array)
