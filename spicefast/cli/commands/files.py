"""The commands that inspect, convert and generate data files."""

import logging
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import spicefast
from spicefast.cli.help import SectionedHelpCommand
from spicefast.cli.options import (
    DataArgument,
    JsonOption,
    add_read_options,
    parse_paths,
)
from spicefast.cli.output import print_metadata
from spicefast.cli.table import print_candidates
from spicefast.formats.cells import escape_control_characters
from spicefast.formats.registry import Format
from spicefast.formatting import format_count
from spicefast.options import SampleName

_log = logging.getLogger(__name__)
app = typer.Typer()
command = partial(app.command, cls=SectionedHelpCommand, rich_help_panel="Look at data, and write it")


@command(epilog="Example: spicefast info log.csv")
@add_read_options
def info(
    files: Annotated[list[str], Argument(metavar="FILE", help="A model, or data.")],
    as_json: JsonOption = False,
    **reading: Any,
) -> None:
    """Describe a model, or show how a data file is read."""
    metadata = spicefast.info(parse_paths(files), **reading)
    print_metadata(
        {name: value for name, value in metadata.items() if as_json or name not in ("candidates", "curve")},
        as_json,
    )
    if "candidates" in metadata and not as_json:
        print_candidates(metadata)


@command(epilog="Example: spicefast convert log.xes.gz -o log.jsonl")
@add_read_options
def convert(
    data: DataArgument,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="Its name picks the format.")] = "-",
    to: Annotated[
        Format | None, Option(metavar="FORMAT", help="The format to write, whatever the name: see --format.")
    ] = None,
    **reading: Any,
) -> None:
    """Write the sequences in another format."""
    _log.info(
        "Wrote %s.", format_count(spicefast.convert(parse_paths(data), output, to, **reading), "sequence")
    )


@command(epilog="Example: spicefast sample process")
def sample(
    job: Annotated[SampleName, Argument(metavar="JOB", help="process, clicks, anomalies or paper.")],
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write in.")] = ".",
) -> None:
    """Write generated data, to follow one of the guides with."""
    for path, description in spicefast.sample(job, output).items():
        print(escape_control_characters(f"{path}: {description}."))
