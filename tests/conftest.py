import atexit
import os
import shutil
import tempfile

# A fresh cache: Numba would reuse kernels that were compiled without bounds checks. Workers inherit it.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(prefix="spicefast-numba-")
    atexit.register(shutil.rmtree, os.environ["NUMBA_CACHE_DIR"], ignore_errors=True)

# Some tests import PyTorch before spicefast can shorten its spin-wait, which is slow beside other workers.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import functools
import logging
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import spicefast
from spicefast import cli
from tests.samples import SMALL, format_spice, get_ring_sequences

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def small_graph_batches():
    """Reduce the batch size: each query computes a full batch, and most test queries have a few rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("spicefast.engine.graph_engine.MAX_BATCH_SIZES", {"cpu": 32, "cuda": 1024})
        yield


@pytest.fixture(scope="session")
def trained():
    """Return the model of that name in `SMALL`, trained once on `get_ring_sequences()`."""

    @functools.cache
    def train_model(name):
        return spicefast.train(get_ring_sequences(), device="cpu", threads=1, **SMALL[name])

    return train_model


@pytest.fixture
def files(tmp_path, trained):
    """Return the paths of valid training data, prefixes and a model, and an unused output path."""
    paths = SimpleNamespace(
        directory=tmp_path, **{name: tmp_path / name for name in ("train", "prefixes", "model", "out")}
    )
    paths.train.write_text(format_spice(get_ring_sequences()))
    paths.prefixes.write_text(format_spice([[0, 1], [], [3, 4, 5]]))
    trained("mlp").save(paths.model)
    return paths


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process."""
    logger = logging.getLogger("spicefast")
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["spicefast", *map(str, args)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code or 0, out=out, err=err)

    yield run
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, sigterm_handler)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Return a function that raises SIGINT on the `nth` call of `owner.name`, and returns its call log."""

    def patch_function(owner, name, nth):
        function = getattr(owner, name)
        calls = []

        def call_or_interrupt(*args):
            calls.append(1)
            if len(calls) == nth:
                signal.raise_signal(signal.SIGINT)
            return function(*args)

        monkeypatch.setattr(owner, name, call_or_interrupt)
        return calls

    return patch_function


@pytest.fixture(scope="session")
def real_data():
    if "SPICEFAST_DATA" not in os.environ:
        pytest.skip("SPICEFAST_DATA does not name the folder of real data")
    return Path(os.environ["SPICEFAST_DATA"])


@pytest.fixture(scope="session")
def problem(real_data):
    """Return a SPiCe problem's training file, public prefixes and public targets."""
    spice_directory = real_data / "spice"
    return lambda number: (
        spice_directory / f"train/{number}.spice.train.gz",
        spice_directory / f"prefixes/{number}.spice.prefix.public.gz",
        spice_directory / f"targets/{number}.spice.target.public.gz",
    )
