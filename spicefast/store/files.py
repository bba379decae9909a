"""Output path validation and atomic file writes."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from spicefast.errors import UsageError

type PathLike = str | os.PathLike[str]

# A file with one of these suffixes is assumed to be in that format, so no other format may be written to it.
_KNOWN_SUFFIXES = (
    ".7z .arpa .arrow .avro .bz2 .ckpt .csv .db .fa .fasta .feather .gguf .gz .h5 .hdf5 .htm .html .joblib "
    ".json .jsonl .keras .ndjson .npy .npz .ods .onnx .orc .parquet .pb .pdf .pickle .pkl .png .pt .pth .rds "
    ".safetensors .sqlite .svg .tar .tsv .txt .vec .xes .xls .xlsx .xml .xz .yaml .yml .zip .zst"
)


def check_suffix(path: PathLike, description: str, *allowed_suffixes: str) -> None:
    """Raise UsageError if `path` has a known format's suffix that is not in `allowed_suffixes`."""
    suffix = Path(path).suffix.lower()
    if suffix in _KNOWN_SUFFIXES.split() and suffix not in allowed_suffixes:
        raise UsageError(
            f"{path}: {description} is not written as {suffix}. End the name with {allowed_suffixes[0]}."
        )


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise UsageError, before any work is done, if `path` is one of `inputs` or cannot be written."""
    if path == "-":
        return
    target = Path(path)
    if target.is_dir():
        raise UsageError(f"{path} is a folder. Name a file for the output.")
    if not Path(os.path.realpath(path)).parent.is_dir():
        raise UsageError(f"{path}: the folder {target.parent} does not exist. Create it first.")
    if target.is_file() and any(_is_same_file(target, source) for source in inputs):
        raise UsageError(f"{path} is also an input, and would be lost. Choose another output name.")
    if not is_stream(path):
        check_writable(Path(os.path.realpath(path)).parent, path)


def check_writable(directory: Path, name: PathLike) -> None:
    """Test by creating a file: permission bits do not reflect a read-only mount, nor apply to root."""
    try:
        with tempfile.TemporaryFile(dir=directory, prefix=".spicefast-"):
            pass
    except OSError as error:
        raise UsageError(f"{name} cannot be written: {error.strerror}. Choose another folder.") from None


def _is_same_file(target: Path, source: PathLike) -> bool:
    if source == "-":
        return os.path.samestat(target.stat(), os.fstat(0))
    return Path(source).exists() and target.samefile(source)


def is_stream(path: PathLike) -> bool:
    """Whether `path` is standard output, a pipe or a device, any of which may be a terminal."""
    # /dev/stdout may resolve to a regular file that the shell is appending to.
    is_descriptor = os.fspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return path == "-" or is_descriptor or (Path(path).exists() and not Path(path).is_file())


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Write a temporary file in the directory of `path`, and rename it to `path` on success.

    `-`, pipes and devices are written directly.
    """
    if path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if is_stream(path):
        with Path(path).open("ab") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".spicefast-{secrets.token_hex(6)}.part")
    try:
        with temporary_path.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.filename in (None, str(temporary_path)):
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
