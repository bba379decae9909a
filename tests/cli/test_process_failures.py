"""The command line under signals, full disks, closed pipes and resource limits, in real processes."""

import gzip
import os
import signal
import subprocess
import sys
import time

import pytest

import spicefast
from spicefast import DataError
from tests.samples import format_spice, get_ring_sequences

resource = pytest.importorskip("resource")


def start_cli(*args, limits=None, **options):
    limit_code = "".join(
        f"resource.setrlimit(resource.{name}, ({limit}, {limit}))\n" for name, limit in (limits or {}).items()
    )
    # A shell that runs the tests in the background leaves Ctrl-C ignored.
    code = f"import resource, signal\nsignal.signal(2, signal.default_int_handler)\n{limit_code}"
    command = [sys.executable, "-c", f"{code}import spicefast.cli\nspicefast.cli.main()", *map(str, args)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, **options)


@pytest.fixture
def infer_args(files, trained):
    """Return the arguments of an `infer` command on a long file. `files.out` already exists."""
    trained("kn").save(files.model)
    files.prefixes.write_text(format_spice(get_ring_sequences() * 200))
    spicefast.load(files.model).infer(files.prefixes, files.out)
    files.out.write_text("earlier")
    return "infer", files.prefixes, "--model", files.model, "--threads", 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_write_keeps_existing_output(files, infer_args, signal_number):
    with start_cli("infer", "-", *infer_args[2:], "-o", files.out, stdin=subprocess.PIPE) as process:
        process.stdin.write(files.prefixes.read_bytes())
        process.stdin.flush()
        while not any(temporary_file.stat().st_size for temporary_file in files.directory.glob(".*.part")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal_number)
        process.stdin.close()
        assert process.wait(60) != 0
        assert b"Traceback" not in process.stderr.read()
    assert files.out.read_text() == "earlier"
    assert signal_number == signal.SIGKILL or not list(files.directory.glob(".*"))


@pytest.mark.parametrize("name", ["out", "out.npy", "out.parquet", "model.zip"])
def test_full_disk_is_reported_and_keeps_existing_output(files, infer_args, name):
    (output_path := files.directory / name).write_text("earlier")
    command = ("train", files.prefixes, "--method", "wngm") if name == "model.zip" else infer_args
    with start_cli(*command, "-o", output_path, limits={"RLIMIT_FSIZE": 10_000}) as process:
        last_line = process.communicate()[1].decode().splitlines()[-1]
    assert (process.returncode, output_path.read_text(), list(files.directory.glob(".*"))) == (
        1,
        "earlier",
        [],
    )
    assert last_line.startswith("Error: ")
    assert "free space" in last_line


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="there is no /dev/full")
def test_full_disk_is_reported_when_parquet_file_is_finalised(run, files, infer_args):
    (files.directory / "out.parquet").symlink_to("/dev/full")
    result = run(*infer_args, "-o", files.directory / "out.parquet")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "No space left" in result.err


def test_closed_stdout_pipe_ends_infer_without_message(infer_args):
    with start_cli(*infer_args, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (1, b"")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"999999999999999 999999999999999\n1 0\n", [], "promises 999999999999999 sequences"),
        (b"1 2147483647\n2000000000 1\n", ["--format", "spice"], "promises 2,000,000,000 symbols"),
        (gzip.compress(b"1 " * 2**22, 1) * 200, [], "a line is over 256 MB"),
        (b"a b\n", ["--method", "kn", "--order", 10**9], "order is"),
        (b"a b\n", ["--method", "spectral", "--rank", 10**6], "rank is"),
        (b"a b\n", ["--method", "spectral", "--basis-length", 10**6], "basis_length is"),
        (" ".join(map(str, range(20_000))).encode(), ["--method", "spectral", "--rank", 2000], "at most 163"),
        (None, [], "over 4,194,304 distinct symbols"),
    ],
    ids=["count", "length", "line", "order", "rank", "basis", "automaton", "alphabet"],
)
def test_train_refuses_excessive_sizes_within_resource_limits(tmp_path, content, options, message):
    (tmp_path / "data").write_bytes(content or " ".join(map(str, range(2**22 + 1))).encode())
    limits = {"RLIMIT_DATA": 3 << 29, "RLIMIT_CPU": 30}
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with start_cli(
        "train",
        tmp_path / "data",
        "-o",
        tmp_path / "model",
        "--threads",
        1,
        *options,
        limits=limits,
        env=environment,
    ) as process:
        assert message in process.communicate()[1].decode().splitlines()[-1]
    assert process.returncode in (1, 2)


def test_size_limits_on_sequence_length_and_hankel_entries_are_enforced(monkeypatch):
    monkeypatch.setattr("spicefast.data.dataset.MAX_SEQUENCE_LENGTH", 5)
    with pytest.raises(DataError, match="A sequence has over 5 symbols"):
        spicefast.train([[1] * 6])
    monkeypatch.setattr("spicefast.training.spectral.hankel.MAX_ENTRIES", 5)
    with pytest.raises(DataError, match="could have over 5 entries"):
        spicefast.hankel([[1, 2, 3]])


def test_infer_runs_without_kernel_cache_directory(infer_args):
    """Simulates a read-only install. File permissions would not restrict the root user."""
    code = "import numba.core.caching as caching; caching.CacheImpl._locator_classes = []\n"
    code += "import spicefast.cli; spicefast.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, infer_args)], capture_output=True, check=True
    )
    assert result.stdout.count(b"\n") == 100_000
    assert result.stderr.count(b"Compiling") == 1
