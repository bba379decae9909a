"""The registry of sequence formats. It has no slow imports, because `--help` imports it.

A format's module defines `can_read(source, context)`, which returns whether a file is certainly in that
format, and `read(source, context)`. A writable format also defines `write(data, is_terminal)`.
"""

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from spicefast.errors import UsageError


class FormatSpec(NamedTuple):
    module: str
    suffixes: str = ""
    """The space-separated file suffixes that indicate this format."""
    holds_empty: bool = False
    """Whether it can hold an empty sequence."""
    holds_times: bool = False
    may_hold_table: bool = True
    """False if the options that name columns never apply."""


# Detection takes the first format whose `can_read` is true. Binary formats precede those that decode text.
FORMATS = {
    "parquet": FormatSpec("tables.parquet", ".parquet", holds_times=True),
    "xlsx": FormatSpec("tables.xlsx", ".xlsx .xlsm"),
    "xes": FormatSpec("tables.xes", ".xes", holds_empty=True, holds_times=True),
    "json": FormatSpec("tables.json", holds_empty=True),
    "jsonl": FormatSpec("lines.jsonl", ".jsonl .ndjson .json", holds_empty=True),
    "fasta": FormatSpec("lines.fasta", ".fasta .fa .fna .faa", holds_empty=True, may_hold_table=False),
    "spice": FormatSpec("lines.spice", ".spice", holds_empty=True),
    "abbadingo": FormatSpec("lines.abbadingo", ".abbadingo", holds_empty=True),
    "spmf": FormatSpec("lines.spmf", ".spmf", holds_empty=True),
    "wide": FormatSpec("tables.wide"),
    "csv": FormatSpec("tables.delimited", ".csv", holds_times=True),
    "tsv": FormatSpec("tables.tsv", ".tsv", holds_times=True),
    "chars": FormatSpec("lines.chars"),
    "lines": FormatSpec("lines.tokens"),
}

if TYPE_CHECKING:
    type Format = str
else:
    Format = Literal[tuple(FORMATS)]


def validate_format(name: Any) -> str:
    if name not in tuple(FORMATS):
        raise UsageError(f"format is {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return str(name)


def import_format_module(name: str) -> Any:
    return import_module(f"spicefast.formats.{FORMATS[name].module}")


def get_file_suffix(path: str | PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def infer_format_from_path(path: str | PathLike[str]) -> str | None:
    """Infer the format from the suffix, or else from an inner part of the name, as in `8.spice.train`."""
    suffix = get_file_suffix(path)
    name_parts = Path(path).name.lower().split(".")[1:]
    by_suffix = (name for name, entry in FORMATS.items() if suffix in entry.suffixes.split())
    return next(by_suffix, None) or next((x for x in ("spice", "abbadingo", "spmf") if x in name_parts), None)
