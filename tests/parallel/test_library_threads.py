"""Other libraries' threads, under CPU load and across a fork. benchmarks/test_limits.py times them."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import threadpoolctl
import torch

import spicefast
from spicefast import UnavailableError
from spicefast.training.spectral import svd
from tests.samples import SMALL, get_ring_sequences, serialize_model

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="this is for GNU's OpenMP and for fork")
POLARS_SCRIPT = """
import os, sys
import spicefast
import spicefast.engine.runtime  # Sets the telemetry variable of onnxruntime.

model = spicefast.load("model", warm_up=False)
environment = dict(os.environ)
assert "polars" not in sys.modules
{statement}
assert dict(os.environ) == environment
print(sys.modules["polars"].thread_pool_size())
"""


@requires_linux
@pytest.mark.parametrize(
    ("user_settings", "expected_spin_count"),
    [({}, 1000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_training_sets_openmp_spin_count_unless_user_has(user_settings, expected_spin_count):
    code = """
import os, spicefast
spicefast.train([[0, 1, 2]] * 20, "rnn", units=4, epochs=1, device="cpu", threads=2)
print({name: os.environ[name] for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY") if name in os.environ})
"""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))
    }
    environment |= {"OMP_DISPLAY_ENV": "verbose", **user_settings}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{expected_spin_count}'" in result.stderr
    assert result.stdout.strip() == str(user_settings)


def test_training_is_reproducible_on_two_threads_and_changes_no_setting():
    def get_settings():
        return dict(os.environ), torch.get_num_threads(), threadpoolctl.threadpool_info()

    expected = serialize_model(spicefast.train(get_ring_sequences(), device="cpu", threads=2, **SMALL["mlp"]))
    settings = get_settings()
    assert (
        serialize_model(spicefast.train(get_ring_sequences(), device="cpu", threads=2, **SMALL["mlp"]))
        == expected
    )
    assert get_settings() == settings


def test_spectral_training_limits_blas_to_one_thread(monkeypatch):
    original_svd = svd.svd
    thread_counts = set()

    def record_thread_counts(*args, **options):
        thread_counts.update(
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        )
        return original_svd(*args, **options)

    monkeypatch.setattr(svd, "svd", record_thread_counts)
    with threadpoolctl.threadpool_limits(2, "blas"):
        spicefast.train(get_ring_sequences(), "spectral")
    assert thread_counts == {1}


@requires_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_reads_lines_and_rejects_tables(tmp_path):
    table = tmp_path / "log.csv"
    lines = tmp_path / "log.txt"
    spicefast.convert([["a", "b"]] * 3, table)
    spicefast.convert([["a"]], lines)
    model = spicefast.train(table, "kn")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(model.rank, (lines, 1)).get(60) == [["b"]]
        with pytest.raises(UnavailableError, match="spawn"):
            pool.apply_async(model.rank, (table,)).get(60)


@pytest.mark.parametrize(
    ("statement", "user_limit", "expected"),
    [
        ("spicefast.read('log.csv', threads=1)", None, 1),
        ("spicefast.read('log.csv', threads=5)", None, 5),
        ("spicefast.read('log.csv', threads=1)", "3", 3),
        ("model.infer([['a']], 'out.parquet', threads=1)", None, 1),
    ],
)
def test_polars_uses_requested_thread_count(tmp_path, monkeypatch, statement, user_limit, expected):
    (tmp_path / "log.csv").write_text("case,activity\n1,a\n1,b\n")
    spicefast.train(tmp_path / "log.csv", "kn", threads=1, output=tmp_path / "model")
    monkeypatch.delenv("POLARS_MAX_THREADS", raising=False)
    if user_limit:
        monkeypatch.setenv("POLARS_MAX_THREADS", user_limit)
    command = [sys.executable, "-c", POLARS_SCRIPT.format(statement=statement)]
    assert int(subprocess.check_output(command, cwd=tmp_path)) == expected
