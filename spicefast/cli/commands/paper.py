"""The demo, and the commands for the SPiCe competition and its paper."""

import json
import logging
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import spicefast
from spicefast.cli.help import SectionedHelpCommand
from spicefast.cli.options import (
    DataArgument,
    DeviceOption,
    JsonOption,
    SchedulerOption,
    SeedOption,
    ThreadsOption,
    VocabularyOption,
    add_read_options,
    parse_numbers,
    parse_paths,
)
from spicefast.cli.table import print_benchmark
from spicefast.errors import DataError
from spicefast.formatting import format_count
from spicefast.options import Split

_log = logging.getLogger(__name__)
app = typer.Typer()
command = partial(app.command, cls=SectionedHelpCommand, rich_help_panel="Try it, and reproduce the paper")


@command(epilog="Example: spicefast demo")
def demo(
    prefixes: Annotated[int, Option(metavar="N", help="How many prefixes to rank.")] = 1_000_000,
    seed: SeedOption = 0,
) -> None:
    """Train on a generated sample and rank a million prefixes."""
    result = spicefast.run_demo(prefixes, seed)
    throughput = result.prefixes / result.ranking_seconds
    prefix_count_text = format_count(result.prefixes, "prefix", "prefixes")
    print(f"Trained and exported a small MLP in {result.training_seconds:.1f} s.")
    print(f"Ranked {prefix_count_text} from file to file on {result.runs_on}: {throughput:,.0f} a second.")
    print(f"NDCG@5 {result.ndcg5:.4f}; the best possible is {result.best_ndcg5:.4f}.")


@command(epilog="Example: spicefast benchmark archive --methods 3gram,kn --problems 1,2")
def benchmark(
    folder: Annotated[str, Argument(metavar="DIR", help="The SPiCe archive, its files gzipped or not.")],
    methods: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Those of `train`, or spectral-baseline.  [default: the paper's, kn and spectral]",
        ),
    ] = None,
    problems: Annotated[
        str | None, Option(metavar="N,N", help="The problems to run.  [default: 1 to 15]")
    ] = None,
    split: Annotated[Split, Option(help="The test sets to show.")] = "public",
    results: Annotated[
        str, Option(metavar="FILE", help="Finished work is kept here, and not done again.")
    ] = "spicefast-benchmark.json",
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    scheduler: SchedulerOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score methods on the SPiCe problems, beside the published scores."""
    report = spicefast.run_benchmark(
        folder,
        None if methods is None else methods.replace(",", " ").split(),
        None if problems is None else parse_numbers("problems", problems, int),
        split=split,
        results=results,
        seed=seed,
        device=device,
        threads=threads,
        scheduler=scheduler,
    )
    if as_json:
        print(json.dumps(report))
    else:
        print_benchmark(report)
    if report["failed"]:
        raise DataError(f"{format_count(len(report['failed']), 'run')} failed. The causes are above.")


@command(epilog="Example: spicefast build-windows visits.txt -o windows")
@add_read_options
def build_windows(
    data: DataArgument,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    window: Annotated[int, Option("--window", "-k", metavar="K", help="Symbols in a window.")] = 15,
    prefixes: Annotated[bool, Option("--prefixes", help="Only each sequence's last window.")] = False,
    vocabulary: VocabularyOption = None,
    threads: ThreadsOption = None,
    **reading: Any,
) -> None:
    """Write each position's last symbols and what came next as NumPy arrays, to train your own classifier."""
    window_count = spicefast.save_windows(
        parse_paths(data),
        output,
        window,
        prefixes=prefixes,
        vocabulary=vocabulary,
        threads=threads,
        **reading,
    )
    _log.info("Wrote %s to %s.", format_count(window_count, "window"), output)


@command(epilog="Example: spicefast score rankings.npy targets.txt")
def score(
    rankings: Annotated[str, Argument(metavar="RANKINGS", help="The competition's lines, or a .npy file.")],
    targets: Annotated[str, Argument(metavar="TARGETS", help="A SPiCe target file.")],
) -> None:
    """Score rankings as the SPiCe competition did: by NDCG@5, which is 1 at best."""
    print(f"{spicefast.score(rankings, targets):.6f}")
