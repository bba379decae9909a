"""The commands that train, evaluate and export models."""

import json
import logging
import time
from functools import partial
from typing import Annotated, Any

import typer
from typer import Argument, Option

import spicefast
from spicefast.cli.help import SectionedHelpCommand
from spicefast.cli.options import (
    DataArgument,
    DeadlineOption,
    DeviceOption,
    EndsWithOption,
    FalseAlarmsOption,
    JsonOption,
    OutcomeOption,
    SeedOption,
    TargetOption,
    ThreadsOption,
    VocabularyOption,
    add_filter_options,
    add_method_options,
    add_read_options,
    load_model,
    parse_list_options,
    parse_paths,
    parse_rate,
)
from spicefast.cli.table import print_candidates, print_evaluation
from spicefast.errors import UsageError
from spicefast.training.registry import MethodName

_log = logging.getLogger(__name__)
app = typer.Typer()
command = partial(app.command, cls=SectionedHelpCommand, rich_help_panel="Learn")


@command(epilog="Example: spicefast train log.csv -o model.zip")
@add_read_options
@add_method_options
def train(
    data: DataArgument,
    output: Annotated[str, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    method: Annotated[MethodName, Option(metavar="METHOD", help="The kind of model: see below.")] = "auto",
    target: TargetOption = None,
    outcome: OutcomeOption = None,
    ends_with: EndsWithOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoints beside the output.")] = False,
    threshold: Annotated[bool, Option(help="Set the thresholds that `surprise` needs.")] = True,
    **settings: Any,
) -> None:
    """Learn a model from whole sequences."""
    start_time = time.perf_counter()
    model = spicefast.train(
        parse_paths(data),
        method,
        output=output,
        seed=seed,
        device=device,
        threads=threads,
        threshold=threshold,
        resume=resume,
        target=target,
        outcome=outcome,
        ends_with=ends_with,
        **parse_list_options(settings),
    )
    info = model.info()
    if "candidates" in info and output != "-":
        print_candidates(info)
    score = info.get("validation_ndcg5")
    if "chosen" in info and output != "-":
        auto_score = info["auto_validation_ndcg5"]
        gap = max(auto_score - info["validation_ndcg5"], 0)
        print(f"Chose {info['chosen']}. It gives up {gap:.4f} of auto's {auto_score:.4f} validation NDCG@5.")
    score_text = "" if score is None else f" Validation NDCG@5 {score:.4f}."
    _log.info("Wrote %s in %.1f s.%s", output, time.perf_counter() - start_time, score_text)


@command(epilog="Example: spicefast evaluate log.csv --report report.html")
@add_read_options
@add_filter_options
def evaluate(
    data: DataArgument,
    model: Annotated[
        str | None, Option("--model", "--onnx", metavar="MODEL", help="Score this model, and train none.")
    ] = None,
    folds: Annotated[
        int | None, Option(metavar="N", help="Cross-validate in N folds, in place of a back-test.")
    ] = None,
    start: Annotated[
        str | None,
        Option("--from", metavar="DATE", help="Where the back-test starts.  [default: the last fifth]"),
    ] = None,
    method: Annotated[
        MethodName | None,
        Option(metavar="METHOD", help="The kind of model to train: see below.  [default: auto]"),
    ] = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Train each model within about this time.")
    ] = None,
    top: Annotated[int | None, Option(metavar="K", help="Add the recall, MRR and NDCG of the top K.")] = None,
    last: Annotated[bool, Option("--last", help="Score only each sequence's last symbol.")] = False,
    target: TargetOption = None,
    outcome: OutcomeOption = None,
    deadline: DeadlineOption = None,
    ends_with: EndsWithOption = None,
    report: Annotated[str | None, Option(metavar="FILE.html", help="Write a page with charts too.")] = None,
    anomalous: Annotated[
        str | None,
        Option(metavar="FILE", help="Known anomalies. Measure how well `surprise` tells them from DATA."),
    ] = None,
    false_alarms: FalseAlarmsOption = None,
    vocabulary: VocabularyOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
    **reading: Any,
) -> None:
    """Measure how well a model predicts.

    By default this is a back-test: it trains on the earlier cases, and scores the later ones.
    """
    if sum(x is not None for x in (model, folds, start)) > 1:
        raise UsageError("Give only one of --model, --folds and --from.")
    if model and (method or budget):
        raise UsageError("--method and --budget are for training. Leave them out, or leave out --model.")
    if vocabulary and not model:
        raise UsageError("--vocabulary is for your own classifier. Give that with --model.")
    settings = {
        "report": report,
        "top": top,
        "last": last,
        "target": target,
        "outcome": outcome,
        "deadline": deadline,
        "anomalous": anomalous,
        "false_alarms": parse_rate(false_alarms),
        "threads": threads,
        "ends_with": ends_with,
        **reading,
    }
    if model is None:
        settings |= {"seed": seed, "device": device, "budget": budget}
        if folds is None:
            result = spicefast.back_test(parse_paths(data), method or "auto", start, **settings)
        else:
            result = spicefast.cross_validate(parse_paths(data), method or "auto", folds, **settings)
    else:
        result = load_model(model, device=device, vocabulary=vocabulary).evaluate(
            parse_paths(data), **settings
        )
    if as_json:
        print(json.dumps(result))
    else:
        print_evaluation(result)


@command(epilog="Example: spicefast export model.zip -o model.onnx")
def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="Any model for .onnx, n-grams for .arpa, or a network for .vec.")
    ],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help=".onnx, .arpa or .vec.")],
    top: Annotated[int, Option(metavar="K", help="How many symbols an ONNX graph ranks.")] = 5,
) -> None:
    """Write a model as one ONNX graph, n-grams as ARPA, or symbol vectors in word2vec's format."""
    load_model(model, device="cpu").export(output, top)
    _log.info("Wrote %s.", output)
