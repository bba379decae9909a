"""Write sequences in another format."""

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError, UsageError
from spicefast.formats.registry import (
    FORMATS,
    get_file_suffix,
    import_format_module,
    infer_format_from_path,
    validate_format,
)
from spicefast.formats.results.output import Output
from spicefast.parallel.threads import Pool
from spicefast.store.files import PathLike

# These formats escape control characters, or contain only numbers.
_TERMINAL_SAFE_FORMATS = ("jsonl", "json", "csv", "tsv", "spice")


def choose_output_format(path: PathLike, requested_format: str | None) -> str:
    format_name = (
        infer_format_from_path(path) if requested_format is None else validate_format(requested_format)
    )
    if format_name is None and path != "-" and get_file_suffix(path) not in ("", ".txt", ".dat"):
        raise UsageError(f"{path}: the name does not say which format to write. Give it with --to.")
    format_name = format_name or ("jsonl" if path == "-" else "lines")
    if not hasattr(import_format_module(format_name), "write"):
        raise UsageError(f"{path}: {format_name} is read but not written. Write .csv instead.")
    return format_name


def write_dataset(data: Dataset, path: PathLike, format_name: str) -> None:
    output = Output(path, by_suffix=False)
    if not FORMATS[format_name].holds_empty and not data.corpus.lengths.all():
        raise DataError(
            f"Some sequences are empty, and {format_name} cannot hold those. Write .jsonl instead."
        )
    is_unescaped_terminal = output.is_terminal and format_name not in _TERMINAL_SAFE_FORMATS
    if is_unescaped_terminal and not all(
        str(text).isprintable() for text in (*(data.labels or ()), *(data.ids or ()))
    ):
        raise DataError("A symbol or id has control characters, which a terminal would obey. Write a file.")
    with Pool() as pool:
        output.write(import_format_module(format_name).write(data, output.is_terminal), pool)
