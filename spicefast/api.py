"""A function for each command. Engines and training are imported only when a call needs them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from spicefast.data import cases
from spicefast.data.dataset import Dataset, Label, Labels, to_label_list
from spicefast.data.sessions import parse_deadline
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import UsageError
from spicefast.formats import reading as reader
from spicefast.formats import writing
from spicefast.formats.context import (
    ReadContext,
    load_saved_layout,
    split_read_options,
    validate_read_options,
)
from spicefast.formats.parsing.event_times import read_option_time
from spicefast.formats.paths import list_input_files
from spicefast.formats.reading import Data
from spicefast.formats.registry import FORMATS
from spicefast.formats.results import numbering
from spicefast.formats.symbol_list import AllowedSymbols, list_symbol_files
from spicefast.formats.targets import add_target, find_target
from spicefast.model import Duration, Model
from spicefast.options import Device, Precision, ReadOptions, validate_option
from spicefast.parallel.threads import Pool, resolve_thread_count
from spicefast.runner import ExecutionOptions
from spicefast.store.files import PathLike, check_output, check_suffix
from spicefast.store.model_file import check_model_output, is_model_file
from spicefast.tasks.anomaly.scores import check_recall_options, compute_detection_metrics
from spicefast.tasks.evaluate import scoring
from spicefast.tasks.evaluate.evaluation import EvaluationConfig
from spicefast.tasks.evaluate.outcomes import OutcomeScorer
from spicefast.tasks.evaluate.report.page import write_report
from spicefast.tasks.filtering import FilterCache
from spicefast.tasks.rank import Rankings
from spicefast.tasks.results import Results
from spicefast.training.cross_validation import CrossValidator
from spicefast.training.events.outcome_targets import OutcomeSpec
from spicefast.training.registry import MethodName, Spectral, Variant, get_method_class
from spicefast.training.run import TrainingResult, TrainingRun, learn_vocabulary
from spicefast_kernels import Array

if TYPE_CHECKING:
    from spicefast.training.spectral.hankel import Hankel


def read(data: Data, *, threads: int | None = None, **reading: Unpack[ReadOptions]) -> Dataset:
    """Read sequences into memory, so that several calls can share them.

    Args:
        data: A file, a folder or a list of paths; a pandas or Polars frame; a list of sequences; a
            dictionary from ids to sequences; a 2-D array; a `Dataset`; or a `Corpus`.
        threads: How many threads to use. By default, one for each core.
        **reading: What cannot be worked out from the data. `case`, `activity`, `time` and `sequence` name
            columns, and `use` names the attributes to keep. The others are `format`, `separator`, `dates`,
            `encoding`, `decimal`, `duplicates` and `session_gap`. docs/formats.md explains each.

    Returns:
        The sequences, with their ids and labels.

    Example:
        >>> import pandas as pd
        >>> log = pd.DataFrame({"ticket": [7, 8, 7], "step": ["open", "open", "close"]})
        >>> list(spicefast.read(log, case="ticket", activity="step"))
        [['open', 'close'], ['open']]
    """
    return reader.read_dataset(data, ReadContext(validate_read_options(reading), keeps_times=True), threads)


def convert(data: Data, output: PathLike, to: str | None = None, **reading: Unpack[ReadOptions]) -> int:
    """Write sequences in another format.

    Args:
        data: The sequences, in any form that `read` takes.
        output: The file, whose suffix picks the format, or "-" for standard output.
        to: The format, such as "jsonl" or "xes", whatever the file's name.
        **reading: How to read a file or a data frame, as in `read`.

    Returns:
        The number of sequences.

    Example:
        >>> spicefast.convert([["open", "save"], ["open", "close"]], "visits.jsonl")
        2
    """
    to = writing.choose_output_format(output, to)
    check_output(output, list_input_files(data))
    context = ReadContext(
        validate_read_options(reading), keeps_times=FORMATS[to].holds_times, is_verbatim=True
    )
    sequences = reader.read_dataset(data, context)
    writing.write_dataset(sequences, output, to)
    return len(sequences)


def train(
    data: Data,
    method: MethodName = "auto",
    *,
    output: PathLike | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    progress: bool = True,
    threshold: bool = True,
    resume: bool = False,
    target: str | None = None,
    outcome: Labels = (),
    ends_with: Labels = (),
    **settings: Any,
) -> Model:
    """Learn a model from whole sequences.

    Args:
        data: The sequences, in any form that `read` takes.
        method: The kind of model. "auto" is the most accurate, "compact" ranks faster, and "kn" trains in
            seconds. docs/methods.md describes them all.
        output: A file to save the model in. A long run keeps checkpoints beside it.
        seed: The same seed and number of threads give the same model.
        device: Where networks train: "cpu", "cuda", or "auto" for a GPU if one works.
        threads: How many threads to use. By default, one for each core.
        progress: Show a network's progress bar, if there is a terminal.
        threshold: Set the thresholds that `Model.surprise` needs. N-gram models train sooner without them.
        resume: Go on from the checkpoints beside `output`.
        target: A column with a label for each whole case, to learn too. It may be empty for open cases.
        outcome: A symbol, or a list of them. The model also learns whether each is still to come.
        ends_with: The activities that finish a case. By default, the times tell which cases are still open.
        **settings: The method's own options, such as `budget` in seconds, and those of `read`.

    Returns:
        The model.

    Example:
        >>> spicefast.train([["open", "edit", "save"], ["open", "close"]], "kn", order=2)
        <spicefast kn model of 4 symbols>
    """
    reading, method_options = split_read_options(settings)
    configured_method = get_method_class(method).from_options(method_options)
    source_paths = list_input_files(data)
    threshold = validate_option("threshold", threshold)
    resume = validate_option("resume", resume)
    threads = resolve_thread_count(threads)
    if output is not None:
        check_model_output(output, source_paths, method, configured_method.is_network())
    outcomes = OutcomeSpec(None if target is None else str(target), to_label_list(outcome))
    run = TrainingRun(
        configured_method,
        validate_option("seed", seed),
        validate_option("device", device),
        threads,
        progress,
        outcomes,
    )
    run.validate_read_options(reading)
    sequences = reader.read_dataset(
        data, add_target(ReadContext(reading, keeps_times=True), outcomes.target), threads
    )
    sequences = replace(sequences, reading={"encoding": reading.get("encoding"), **sequences.reading})
    predictor, manifest, checkpoints = run.train(
        sequences, threshold, output, resume, to_label_list(ends_with)
    )
    model = Model(predictor, manifest, trained_on=source_paths)
    if output is not None:
        model.save(output)
        if not model.interrupted:
            checkpoints.clear()
    return model


def cross_validate(
    data: Data,
    method: MethodName = "auto",
    folds: int = 5,
    *,
    report: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Deal the sequences into folds at random, and score each fold with a model trained on the others.

    Args:
        data, method: As in `train`.
        folds: How many folds.
        report: An `.html` file for a page with charts.
        **settings: The options of `train` that are not for saving, and those of `Model.evaluate`.

    Returns:
        The scores of `Model.evaluate`, with each fold's under "folds".

    Example:
        >>> spicefast.cross_validate([["open", "edit", "save"]] * 10, "kn", folds=2)["accuracy"]
        1.0
    """
    folds = validate_option("folds", folds)
    return _train_and_evaluate(
        lambda validator, _: validator.run_k_fold(folds), data, method, report, **settings
    )


def back_test(
    data: Data,
    method: MethodName = "auto",
    start: date | str | float | None = None,
    *,
    report: PathLike | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train on what was known at some date, and score the cases that began later.

    Args:
        data, method: As in `train`.
        start: That date. By default, the last fifth of the cases is scored, by time or else by order.
        report: An `.html` file for a page with charts.
        **settings: The options of `train` that are not for saving, and those of `Model.evaluate`.

    Returns:
        The scores of `Model.evaluate`, with the date and the number of training cases under "back_test".

    Example:
        >>> spicefast.back_test([["open", "edit", "save"]] * 10, "kn")["sequences"]
        2
    """

    def run_back_test(validator: CrossValidator, sequences: Dataset) -> dict[str, Any]:
        if start is None:
            return validator.run_back_test(None)
        start_time = read_option_time(start, sequences.reading.get("dates"), "--from")
        return validator.run_back_test(start_time.get_seconds(sequences.schema.clock))

    return _train_and_evaluate(run_back_test, data, method, report, **settings)


def _train_and_evaluate(
    run_validation: Callable[[CrossValidator, Dataset], dict[str, Any]],
    data: Data,
    method: MethodName,
    report: PathLike | None,
    seed: int = 0,
    device: Device = "auto",
    threads: int | None = None,
    ends_with: Labels = (),
    progress: bool = True,
    top: int | None = None,
    last: bool = False,
    no_end: bool = False,
    no_repeats: bool = False,
    only: AllowedSymbols = None,
    anomalous: Data | None = None,
    false_alarms: float | None = None,
    target: str | None = None,
    outcome: Labels = (),
    deadline: Duration = None,
    **settings: Any,
) -> dict[str, Any]:
    def build_evaluation_config(vocabulary: Vocabulary) -> EvaluationConfig:
        return EvaluationConfig.from_options(top, last, FilterCache(vocabulary).get(no_end, no_repeats, only))

    def score_fold_anomalies(trained: TrainingResult, normal: Dataset) -> None:
        # Score both the normal and the anomalous sequences as closed cases.
        model = Model(trained.predictor, replace(trained.manifest, waits=None, ends_with=()))
        for fold_results, dataset in zip(anomaly_results, (normal, anomalies), strict=True):
            fold_results.append(model.surprise(dataset, false_alarms, threads=threads))

    reading, method_options = split_read_options(settings)
    seed = validate_option("seed", seed)
    device = validate_option("device", device)
    outcomes = OutcomeSpec(None if target is None else str(target), to_label_list(outcome))
    create_run = partial(
        TrainingRun,
        get_method_class(method).from_options(method_options),
        seed,
        device,
        resolve_thread_count(threads),
        progress,
        outcomes,
    )
    create_run().validate_read_options(reading)
    check_recall_options(top, anomalous)
    false_alarms = None if false_alarms is None else validate_option("false_alarms", false_alarms)
    anomaly_results = list[Results](), list[Results]()
    if report is not None:
        check_output(
            report, [*list_input_files(data), *list_input_files(anomalous), *list_symbol_files(only)]
        )
        check_suffix(report, "the report", ".html", ".htm")
    sequences = reader.read_dataset(
        data, add_target(ReadContext(reading, keeps_times=True), outcomes.target), threads
    )
    if anomalous is not None:
        layout_and_vocabulary = load_saved_layout(sequences.reading), learn_vocabulary(sequences)[0]
        anomalies = reader.read_dataset(
            anomalous, ReadContext(reading, "answer", *layout_and_vocabulary, keeps_times=True), threads
        )
    if deadline is not None and not (sequences.schema.clock and get_method_class(method).is_ensemble):
        raise UsageError("--deadline needs an event log with times, and the method auto or compact.")
    outcome_scorer = OutcomeScorer(
        None if outcomes.target is None else find_target(sequences, outcomes.target),
        outcomes.symbols,
        None if deadline is None else parse_deadline(deadline, sequences.schema.clock),
    )
    with Pool(threads) as pool:
        final_labels = to_label_list(ends_with)
        on_fold_trained = None if anomalous is None else score_fold_anomalies
        result = {
            "method": method,
            **run_validation(
                CrossValidator(
                    sequences,
                    create_run,
                    seed,
                    pool,
                    final_labels,
                    build_evaluation_config,
                    outcome_scorer,
                    on_fold_trained,
                ),
                sequences,
            ),
        }
    if anomalous is not None:
        result |= compute_detection_metrics(*anomaly_results)
    if report is not None:
        write_report(result, data, report)
    return result


def hankel(data: Data, variant: Variant = "factor", length: int = 4, size: int | None = None) -> "Hankel":
    """Build the sparse Hankel matrices that spectral learning starts from.

    Args:
        data: The sequences, in any form that `read` takes.
        variant: What is counted: "classic", "prefix", "suffix" or "factor".
        length: The longest word that is a row or a column.
        size: Keep only this many of the most frequent words.

    Returns:
        The matrix, a shifted one for each symbol, and the words of their rows and columns.

    Example:
        >>> spicefast.hankel([["a", "b"], ["b"]], length=1).rows
        [(), ('a',), ('b',)]
    """
    from spicefast.training.spectral.hankel import Hankel, count_words

    Spectral.from_options({"variant": variant, "basis_length": length, "basis_size": size})
    vocabulary, corpus = learn_vocabulary(read(data))
    return Hankel(count_words(corpus, vocabulary, variant, length), vocabulary, variant, length, size)


def load(
    path: PathLike,
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    scheduler: str | None = None,
    vocabulary: PathLike | Vocabulary | Iterable[Label] | None = None,
    warm_up: bool = True,
) -> Model:
    """Open a saved model.

    Args:
        path: A file that `train` wrote, its export to ONNX, or your own ONNX classifier.
        device: "cuda" ranks on a GPU. "cpu" and "auto" rank on the CPU.
        precision: "fp32", "int8", "fp16", or "auto" for the fastest that keeps the score.
        scheduler: A Dask scheduler's address, or "local". Calls that write a file then run on its workers.
        vocabulary: The labels of your own classifier: a list, or the `vocabulary.json` of `save_windows`.
        warm_up: Do now the work that would slow the first request.

    Returns:
        The model.

    Example:
        >>> _ = spicefast.train([["open", "save"]], "kn", output="model.zip")
        >>> spicefast.load("model.zip").rank([["open"]], top=1)
        Rankings([['save']])
    """
    execution_options = ExecutionOptions(
        validate_option("device", device), validate_option("precision", precision), scheduler
    )
    labels = None if vocabulary is None else numbering.load_vocabulary(vocabulary)
    input_paths = [path, vocabulary] if isinstance(vocabulary, str | os.PathLike) else [path]
    model = Model.open(Path(path).read_bytes(), str(path), execution_options, labels, input_paths)
    if validate_option("warm_up", warm_up) and scheduler is None:
        model.warm_up()
    return model


def score(rankings: PathLike | Rankings | Array, targets: PathLike) -> float:
    """Score rankings as the SPiCe competition did.

    Args:
        rankings: What `Model.rank` returned, its `symbols`, or a file that `Model.infer` wrote.
        targets: The competition's file of targets for the same prefixes.

    Returns:
        The mean NDCG@5, which is 1 if every ranking is the best possible.

    Example:
        >>> with open("targets", "w") as file:
        ...     print("1.0 8 1.0", file=file)
        >>> model = spicefast.train([[7, 8, 9]] * 3, "kn")
        >>> spicefast.score(model.rank([[7]]), "targets")
        1.0
    """
    return scoring.score_rankings(rankings.symbols if isinstance(rankings, Rankings) else rankings, targets)


def info(data: Data, **reading: Unpack[ReadOptions]) -> dict[str, Any]:
    """Describe a saved model, or show how data is read.

    Args:
        data: A model's file, or sequences in any form that `read` takes.
        **reading: How to read a file or a data frame, as in `read`.

    Returns:
        What `spicefast info --json` prints.

    Example:
        >>> facts = spicefast.info([["open", "edit", "save"], ["open", "close"]])
        >>> facts["sequences"], facts["alphabet"], facts["longest"]
        (2, 4, 3)
    """
    if isinstance(data, str | os.PathLike) and data != "-" and Path(data).is_file() and is_model_file(data):
        return load(data, device="cpu", warm_up=False).info()
    sequences = reader.read_dataset(
        data, ReadContext(validate_read_options(reading), "describe", keeps_times=True)
    )
    vocabulary, corpus = learn_vocabulary(sequences)
    lengths = corpus.lengths
    first_sequence = sequences.slice(0, 1)
    return {
        "kind": "sequences",
        **sequences.reading,
        "sequences": len(corpus),
        "symbols": len(corpus.symbols),
        "alphabet": len(vocabulary),
        "shortest": int(lengths.min()),
        "mean_length": round(float(lengths.mean()), 2),
        "longest": int(lengths.max()),
        "first_id": first_sequence.get_names()[0],
        "first_symbols": next(iter(first_sequence))[:10],
        "labels": list(vocabulary.labels),
        **cases.describe_event_log(corpus, sequences.schema, vocabulary.labels),
    }
