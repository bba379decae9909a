import json

import numpy as np
import pytest

import spicefast
from tests.samples import format_spice


def test_build_windows_reproduces_figure_1_of_paper(run, tmp_path):
    (tmp_path / "data").write_text("1 8\n3 7 4 5\n")
    assert run("build-windows", tmp_path / "data", "-o", tmp_path / "w", "-k", 5).status == 0
    windows = np.load(tmp_path / "w/windows.npy")
    labels = np.load(tmp_path / "w/labels.npy")
    assert windows.tolist() == [[-2] * 5, [-2, -2, -2, -2, 7], [-2, -2, -2, 7, 4], [-2, -2, 7, 4, 5]]
    assert labels.tolist() == [7, 4, 5, -1]


@pytest.mark.parametrize(
    ("symbol", "dtype"), [(127, "int8"), (128, "int16"), (32767, "int16"), (32768, "int32")]
)
def test_build_windows_stores_prefix_windows_in_narrowest_dtype(run, tmp_path, symbol, dtype):
    (tmp_path / "data").write_text(format_spice([[1, 2, symbol], []], alphabet=10**6))
    run("build-windows", tmp_path / "data", "-o", tmp_path / "w", "-k", 2, "--prefixes")
    windows = np.load(tmp_path / "w/windows.npy")
    assert (windows.tolist(), windows.dtype) == ([[2, symbol], [-2, -2]], dtype)
    assert not (tmp_path / "w/labels.npy").exists()


def test_build_windows_reuses_vocabulary_for_text_labels(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").write_text("a b c\n")
    (tmp_path / "later").write_text("c b\nc new\n")
    run("build-windows", "train", "-o", "w")
    assert json.loads((tmp_path / "w/vocabulary.json").read_text()) == ["a", "b", "c"]
    for options in ["-o", "w"], ["-o", "p", "--vocabulary", "w/vocabulary.json"]:
        assert "1 unknown symbol" in run("build-windows", "later", "--prefixes", "-k", 2, *options).err
        assert np.load(tmp_path / options[1] / "windows.npy").tolist() == [[2, 1], [2, 4]]
    assert "--vocabulary" in run("build-windows", "later", "--prefixes", "-o", "other").err
    assert spicefast.build_windows([["c"]], 1, prefixes=True, vocabulary=["a", "b", "c"])[0] == [[2]]


def test_save_windows_matches_build_windows(files):
    spicefast.save_windows(files.train, files.out, 1000)
    for name, array in zip(("windows", "labels"), spicefast.build_windows(files.train, 1000), strict=True):
        np.testing.assert_array_equal(np.load(files.out / f"{name}.npy"), array)
