"""The cache of compiled kernels, tested on a copy of the package with two tiny kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spicefast_kernels

CALLEE = "from spicefast_kernels import inline\n@inline\ndef get_number():\n    return {}\n"
CALLER = """
from spicefast_kernels import kernel
from spicefast_kernels.family.callee import get_number
@kernel
def add_number(x):
    return x + get_number()
"""
PROGRAM = """
from spicefast_kernels.caller import add_number
print(add_number(10), "cached" if add_number.stats.cache_hits else "compiled")
"""
FULL_DISK = """
from numba.core.caching import IndexDataCacheFile
def fail(*_):
    raise OSError(28, "No space left on device")
IndexDataCacheFile._save_data = fail
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "spicefast_kernels"
    directory.mkdir()
    for name in "__init__.py", "cache.py":
        shutil.copy(Path(spicefast_kernels.__file__).with_name(name), directory)
    (directory / "family").mkdir()
    (directory / "family/callee.py").write_text(CALLEE.format(1))
    (directory / "caller.py").write_text(CALLER)
    assert run_program(directory) == "11 compiled"
    return directory


def run_program(package, preamble=""):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-c", preamble + PROGRAM]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def test_changed_callee_recompiles_caller_even_after_failed_write(package):
    (package / "family/callee.py").write_text(CALLEE.format(200))
    assert run_program(package, FULL_DISK) == "210 compiled"
    assert [run_program(package) for _ in range(2)] == ["210 compiled", "210 cached"]


@pytest.mark.parametrize(("suffix", "corrupt_content"), [("nbi", lambda _: b""), ("nbc", flip_middle_bit)])
def test_corrupt_cache_file_is_recompiled_once(package, suffix, corrupt_content):
    (path,) = package.parent.glob(f"cache/*/*.{suffix}")
    path.write_bytes(corrupt_content(path.read_bytes()))
    assert [run_program(package) for _ in range(2)] == ["11 compiled", "11 cached"]
