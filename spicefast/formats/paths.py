"""Expand a file path, a directory or a list of paths into input files."""

import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from spicefast.errors import DataError
from spicefast.store.files import PathLike

# Hidden files, Spark's marker files, Excel's lock files, and a data set's documentation.
_IGNORED_NAME = re.compile(r"[._]|~\$|(readme|licen[cs]e)(\.\w+)?$|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)
_VERSIONED_TABLES = {
    "_delta_log": ("a Delta", "polars.read_delta"),
    "metadata/*.metadata.json": ("an Iceberg", "polars.scan_iceberg"),
    ".hoodie": ("a Hudi", "a Hudi reader"),
}


def are_paths(data: Any) -> bool:
    """A list of strings counts as paths only if the first exists: it may be a mistakenly flat sequence."""
    if not isinstance(data, list | tuple):
        return isinstance(data, str | os.PathLike)
    if not data or not isinstance(first := data[0], str | os.PathLike):
        return False
    first_exists = isinstance(first, os.PathLike) or first == "-" or os.path.exists(first)  # noqa: PTH110
    return first_exists and all(isinstance(path, str | os.PathLike) for path in data)


def list_input_files(data: Any) -> list[PathLike]:
    """Return the files of `data` in order, or an empty list for in-memory data."""
    if not are_paths(data):
        return []
    files: list[PathLike] = []
    for path in _list_input_paths(data):
        if path == "-" or not Path(path).is_dir():
            files.append(path)
        elif directory_files := list(_walk_directory(Path(path), set())):
            files += directory_files
        else:
            raise DataError(f"{path}: the folder has no files. Check the path.")
    return files


def _list_input_paths(data: Any) -> list[PathLike]:
    """A shell expands `part.*` in alphabetical order, which puts `part.10` before `part.2`."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    texts = list(map(str, paths))
    is_series = len({re.sub(r"\d+", "0", text) for text in texts}) == 1
    is_alphabetical = any(texts == sorted(texts, key=key) for key in (str, _remove_punctuation))
    return sorted(paths, key=_get_natural_key) if is_series and is_alphabetical else paths


def _remove_punctuation(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _get_natural_key(path: PathLike) -> list[str | int]:
    return [int(x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", str(path)))]


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    for path in sorted(
        (x for x in directory.iterdir() if not _IGNORED_NAME.match(x.name)), key=_get_natural_key
    ):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk_directory(path, visited)


def list_files_with_partitions(data: Any) -> list[tuple[PathLike, dict[str, str]]]:
    """Return each file with its partition columns: directories such as `day=2024-03-01` below the given path.

    If several paths are given, their common directory counts as that path.
    """
    files = list_input_files(data)
    if not files:
        return []
    input_paths = [Path(path).absolute() for path in _list_input_paths(data)]
    directories = [path if path.is_dir() else path.parent for path in input_paths]
    levels = zip(*(directory.parts for directory in directories), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    if len(files) > 1 or input_paths[0].is_dir():
        _reject_versioned_tables({parent for path in files for parent in Path(path).absolute().parents})
    result = []
    for path in files:
        pairs = (name.partition("=") for name in Path(path).absolute().parent.parts[depth:])
        result.append(
            (path, {unquote(name): unquote(value) for name, equals, value in pairs if name and equals})
        )
    return result


def _reject_versioned_tables(directories: set[Path]) -> None:
    for directory in directories:
        for marker, (table_type, reader) in _VERSIONED_TABLES.items():
            if any(directory.glob(marker)):
                raise DataError(
                    f"{directory} is {table_type} table, whose log says which of its files are current. "
                    f"Read it with {reader}, and pass the data frame or save it as Parquet."
                )
