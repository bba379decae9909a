"""Parsing and windows against NumPy, which runs both on one thread."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import spicefast
from spicefast.formats.lines.spice import dumps

PROBLEMS = [1, 5, 11]
WINDOW = 15


@pytest.mark.parametrize("problem", PROBLEMS)
def test_parse(compare_speed, get_training_file, problem, tmp_path):
    """Bytes per second. The peer receives the text in memory, and neither splits nor checks its lines."""
    text = dumps(spicefast.read(get_training_file(problem)).corpus)
    (tmp_path / "data").write_bytes(text)
    corpus = compare_speed(
        lambda: spicefast.read(tmp_path / "data", threads=1).corpus,
        lambda: np.fromstring(text, np.int32, sep=" "),
        "np.fromstring",
        goal=3,
        item_count=len(text),
        rounds=15,
    )
    assert 2 + corpus.positions == len(np.fromstring(text, np.int32, sep=" "))


def build_windows_with_numpy(corpus, dtype, gather):
    """Lay the sequences out with their padding, and gather rows from a strided view."""
    run_lengths = np.column_stack([np.full(len(corpus), WINDOW), corpus.lengths]).ravel()
    is_symbol = np.repeat(np.tile([False, True], len(corpus)), run_lengths)
    padded = np.full(len(is_symbol) + 1, -2, dtype)
    padded[:-1][is_symbol] = corpus.symbols
    # A row ends just before each symbol, and at each sequence's end.
    is_selected = np.append(is_symbol, False)
    is_selected[np.cumsum(run_lengths)[1::2]] = True
    return gather(padded[:-1], is_selected[WINDOW:]), np.maximum(padded[is_selected], -1)


def _gather_records(padded, is_selected):
    rows = np.ndarray(len(is_selected), f"V{WINDOW * padded.itemsize}", padded, strides=padded.itemsize)
    return rows[is_selected].view(padded.dtype).reshape(-1, WINDOW)


GATHERS = {
    "rows": lambda padded, is_selected: sliding_window_view(padded, WINDOW)[is_selected],
    "records": _gather_records,
}


@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_windows(compare_speed, get_training_file, problem, gather):
    """Windows per second, with their labels. Each problem's result is the lower of its ratios."""
    corpus = spicefast.read(get_training_file(problem)).corpus
    dtype = np.min_scalar_type(-corpus.bound)
    ours = compare_speed(
        lambda: spicefast.build_windows(corpus, WINDOW, threads=1),
        lambda: build_windows_with_numpy(corpus, dtype, GATHERS[gather]),
        "vectorised NumPy",
        goal=3,
        item_count=corpus.positions,
        rounds=15,
    )
    for actual, expected in zip(ours, build_windows_with_numpy(corpus, dtype, GATHERS[gather]), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("copy_count", [1, 20])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_windows_against_fill(compare_speed, get_training_file, problem, copy_count):
    """Windows per second, with their labels. The upper bound is `np.full` on arrays of the same size."""
    corpus = spicefast.Corpus.concatenate([spicefast.read(get_training_file(problem)).corpus] * copy_count)
    arrays = spicefast.build_windows(corpus, WINDOW)
    compare_speed(
        lambda: spicefast.build_windows(corpus, WINDOW, threads=1),
        lambda: [np.full_like(array, 1) for array in arrays],
        "np.full",
        goal=0.5,
        item_count=corpus.positions,
        rounds=15,
    )
