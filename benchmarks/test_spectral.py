"""Hankel matrices and the baseline fit against scikit-splearn. Both start from sequences in memory."""

import subprocess
from pathlib import Path

import pytest

import spicefast
from benchmarks.workloads import require_peer_program
from spicefast.formats.lines.spice import dumps


@pytest.fixture(params=[4, 9])
def corpus(request, get_training_file):
    return spicefast.read(get_training_file(request.param)).corpus


@pytest.fixture
def run_splearn(corpus, tmp_path):
    command = [require_peer_program("splearn/bin/python"), Path(__file__).with_name("splearn_peer.py")]
    (tmp_path / "data").write_bytes(dumps(corpus))
    return lambda job: list(
        map(float, subprocess.check_output([*command, job, tmp_path / "data"]).split()[-2:])
    )


def test_hankel(compare_speed, corpus, run_splearn):
    """Symbols per second, for H and every H_a."""

    def ours():
        hankel = spicefast.hankel(corpus, "factor", 4)
        return hankel.matrix, [hankel.shifted(symbol) for symbol in hankel.vocabulary.labels]

    matrix, _ = compare_speed(
        ours, lambda: run_splearn("hankel")[0], "scikit-splearn", 100, corpus.positions, rounds=3
    )
    assert matrix.sum() == run_splearn("hankel")[1]


def test_fit(compare_speed, corpus, run_splearn, threads):
    """Symbols per second."""

    def ours():
        return spicefast.train(corpus, "spectral", baseline=True, threads=threads, threshold=False)

    model = compare_speed(
        ours, lambda: run_splearn("fit")[0], "scikit-splearn", 10, corpus.positions, rounds=3
    )
    assert model.info()["rank"] == 4
