"""The commands that run inference with a trained model."""

import logging
import time
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import spicefast
from spicefast.cli.help import SectionedHelpCommand
from spicefast.cli.options import (
    HARDWARE_PANEL,
    AsOfOption,
    DataArgument,
    DeadlineOption,
    DeviceOption,
    EndsWithOption,
    FalseAlarmsOption,
    ModelOption,
    PrefixesArgument,
    SchedulerOption,
    TableOutputOption,
    ThreadsOption,
    TopOption,
    VocabularyOption,
    add_event_read_options,
    add_filter_options,
    add_read_options,
    load_model,
    parse_paths,
    parse_rate,
)
from spicefast.formatting import format_count
from spicefast.options import Precision

_log = logging.getLogger(__name__)
app = typer.Typer()
command = partial(app.command, cls=SectionedHelpCommand, rich_help_panel="Predict")


@command(epilog="Example: spicefast infer running.csv --model model.zip -o next.csv")
@add_read_options
@add_filter_options
def infer(
    prefixes: PrefixesArgument,
    model: ModelOption,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .csv, .tsv, .jsonl, .parquet or .npy file, or - to print.",
        ),
    ] = "-",
    top: TopOption = 5,
    probs: Annotated[
        bool, Option("--probs", help="Add probabilities to SPiCe rankings. Tables always have them.")
    ] = False,
    horizon: Annotated[int, Option(metavar="N", help="Rank the symbol N steps ahead.")] = 1,
    ends_with: EndsWithOption = None,
    as_of: AsOfOption = None,
    vocabulary: VocabularyOption = None,
    device: DeviceOption = "auto",
    precision: Annotated[
        Precision,
        Option(help="auto takes the fastest that keeps the score.", rich_help_panel=HARDWARE_PANEL),
    ] = "auto",
    threads: ThreadsOption = None,
    scheduler: SchedulerOption = None,
    **reading: Any,
) -> None:
    """Rank what comes next after each prefix, which is a sequence so far."""
    loaded_model = load_model(
        model, device=device, precision=precision, scheduler=scheduler, vocabulary=vocabulary
    )
    start_time = time.perf_counter()
    prefix_count = loaded_model.infer(
        parse_paths(prefixes),
        output,
        top,
        probs=probs,
        horizon=horizon,
        ends_with=ends_with,
        as_of=as_of,
        threads=threads,
        **reading,
    )
    seconds = time.perf_counter() - start_time
    location = loaded_model.runs_on if scheduler is None else f"Dask's workers ({scheduler})"
    _log.info(
        "Ranked %s on %s in %.2f s.", format_count(prefix_count, "prefix", "prefixes"), location, seconds
    )


@command(epilog="Example: spicefast complete running.csv --model model.zip --outcome Reject")
@add_read_options
def complete(
    prefixes: PrefixesArgument,
    model: ModelOption,
    output: TableOutputOption = "-",
    outcome: Annotated[
        list[str] | None,
        Option(metavar="SYMBOL", help="Add the chance that this symbol comes. Repeat it for more."),
    ] = None,
    deadline: DeadlineOption = None,
    explain: Annotated[
        bool, Option("--explain", help="Add the attributes and events that move the answer most.")
    ] = False,
    samples: Annotated[
        int | None, Option(metavar="N", help="Draw N rests in place of the typical one.")
    ] = None,
    longest: Annotated[int, Option(metavar="N", help="The most symbols in a rest.")] = 1000,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same result.")] = 0,
    ends_with: EndsWithOption = None,
    as_of: AsOfOption = None,
    vocabulary: VocabularyOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    scheduler: SchedulerOption = None,
    **reading: Any,
) -> None:
    """Predict the rest of each sequence, and when it will end."""
    loaded_model = load_model(model, device=device, scheduler=scheduler, vocabulary=vocabulary)
    row_count = loaded_model.save_complete(
        parse_paths(prefixes),
        output,
        samples=samples,
        outcome=outcome,
        deadline=deadline,
        explain=explain,
        longest=longest,
        ends_with=ends_with,
        as_of=as_of,
        seed=seed,
        threads=threads,
        **reading,
    )
    _log.info("Wrote %s.", format_count(row_count, "rest"))


@command(epilog="Example: spicefast surprise today.txt --model normal.zip -o surprises.csv")
@add_read_options
def surprise(
    data: DataArgument,
    model: ModelOption,
    output: TableOutputOption = "-",
    false_alarms: FalseAlarmsOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    scheduler: SchedulerOption = None,
    **reading: Any,
) -> None:
    """Find the sequences that are unlike the training data, and say where."""
    totals = load_model(model, device=device, scheduler=scheduler).save_surprise(
        parse_paths(data), output, parse_rate(false_alarms), threads=threads, **reading
    )
    _log.info(
        "Flagged %s of %s as anomalous.", f"{totals.anomalous:,}", format_count(totals.sequences, "sequence")
    )


@command(epilog="Example: spicefast watch --model model.zip < events.jsonl")
@add_event_read_options
@add_filter_options
def watch(
    model: ModelOption,
    events: Annotated[str, Argument(metavar="EVENTS", help="JSON Lines, or a table with a header.")] = "-",
    top: TopOption = 5,
    idle: Annotated[
        int, Option(metavar="N", help="Forget a case after N events of other cases.")
    ] = 1_000_000,
    vocabulary: VocabularyOption = None,
    device: DeviceOption = "cpu",
    **reading: Any,
) -> None:
    """Answer each event of many cases as it comes."""
    spicefast.load(model, device=device, vocabulary=vocabulary).watch(events, "-", top, idle=idle, **reading)
