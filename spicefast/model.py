"""The public model class, with a method for each task. Inputs and outputs are labels, not symbol ids."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, Self, Unpack, cast

from spicefast.data.cases import detect_open_cases
from spicefast.data.dataset import Label, Labels, to_label_list
from spicefast.data.sessions import parse_deadline
from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Placement, Workload
from spicefast.errors import UsageError
from spicefast.formats import reading as reader
from spicefast.formats.context import load_saved_layout, validate_read_options
from spicefast.formats.paths import are_paths, list_input_files
from spicefast.formats.reading import Data
from spicefast.formats.results.output import Output
from spicefast.formats.symbol_list import AllowedSymbols, list_symbol_files
from spicefast.formats.targets import add_target
from spicefast.formatting import format_count
from spicefast.options import ReadOptions, validate_option
from spicefast.parallel.threads import Pool
from spicefast.predictors.arrays import ArrayModel
from spicefast.predictors.base import Predictor, as_predictor
from spicefast.predictors.filters import apply_ranking_filter
from spicefast.predictors.waits import WaitTable
from spicefast.runner import DEFAULT_EXECUTION_OPTIONS, ExecutionOptions, TaskRunner
from spicefast.store import model_file
from spicefast.store.export import export_model
from spicefast.store.files import PathLike, check_output, check_suffix
from spicefast.store.manifest import Manifest, translate_decode_errors
from spicefast.store.model_file import ModelFile
from spicefast.tasks import pipeline
from spicefast.tasks.anomaly.detector import Detector
from spicefast.tasks.anomaly.scores import check_recall_options, compute_detection_metrics
from spicefast.tasks.anomaly.surprise import AnomalyTask, Surprises, Totals, deserialize_detector
from spicefast.tasks.as_of import NO_SILENCE, Silence, Timestamp, build_default_silence, build_silence
from spicefast.tasks.clocks import check_clock
from spicefast.tasks.complete import SuffixTask
from spicefast.tasks.evaluate import held_out
from spicefast.tasks.evaluate.evaluation import EvaluationConfig
from spicefast.tasks.evaluate.outcomes import OutcomeScorer
from spicefast.tasks.evaluate.overlap import TrainingSample
from spicefast.tasks.evaluate.report.page import write_report
from spicefast.tasks.filtering import FilterCache
from spicefast.tasks.outcomes import OutcomeQuestions
from spicefast.tasks.pipeline import Task
from spicefast.tasks.rank import Rankings, RankTask
from spicefast.tasks.results import Results
from spicefast.tasks.watch import Tracker
from spicefast.training.registry import list_predictor_classes

type Duration = str | float | timedelta | None

_MAX_FAST_PATH_PREFIXES = 64
_WARM_UP_TOP_K = 20


class Model:
    """A trained model. `spicefast.train` and `spicefast.load` return one, and several threads may share it.

    Args:
        predictor: Your own `Predictor`, to run it as a model.
        manifest: What training recorded besides the weights. Leave it out for your own predictor.
        trained_on: Files that the model's outputs must never replace.

    Attributes:
        vocabulary: The symbols that the model knows.
        predictor: The `Predictor` inside, which gives whole distributions.

    Example:
        >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
        >>> model.rank([["open"]], top=1)
        Rankings([['edit']])
    """

    _external_file: ModelFile | None = None
    """The file that the model was loaded from, kept only if the predictor cannot be serialized."""

    def __init__(
        self, predictor: Predictor, manifest: Manifest | None = None, *, trained_on: Sequence[PathLike] = ()
    ) -> None:
        self.predictor = as_predictor(predictor)
        self.vocabulary = self.predictor.vocabulary
        self.manifest = manifest = manifest or Manifest()
        self._detector = (
            deserialize_detector(manifest.detector, self.predictor) if manifest.detector else None
        )
        self._waits = WaitTable.deserialize(manifest.waits, self.vocabulary) if manifest.waits else None
        sample = manifest.training_sample
        self._training_sample = TrainingSample.deserialize(sample) if sample else None
        self._layout = load_saved_layout(manifest.reading)
        self._runner = TaskRunner(Placement(self.predictor), self._layout)
        self._filters = FilterCache(self.vocabulary)
        # The paths that this model was trained on or loaded from. Outputs must never overwrite them.
        self._training_paths = _resolve_paths(trained_on)
        self._source_paths = list[str]()

    @classmethod
    def open(
        cls,
        content: bytes,
        name: str = "The model",
        execution: ExecutionOptions = DEFAULT_EXECUTION_OPTIONS,
        vocabulary: Vocabulary | None = None,
        files: Sequence[PathLike] = (),
    ) -> Self:
        """Open a model from the bytes of its file. `spicefast.load` does the same from a path.

        Args:
            content: The file's bytes.
            name: What error messages call the file.
            execution: The device, the precision and the scheduler, as in `spicefast.load`.
            vocabulary: The labels of your own ONNX classifier.
            files: Files that the model's outputs must never replace.

        Returns:
            The model.

        Example:
            >>> _ = spicefast.train([["open", "save"]], "kn", output="model.zip")
            >>> with open("model.zip", "rb") as file:
            ...     spicefast.Model.open(file.read())
            <spicefast kn model of 2 symbols>
        """
        # The workers may have a GPU that this machine lacks.
        device, precision, _ = ExecutionOptions("cpu") if execution.scheduler else execution
        file = ModelFile(content, name, list_predictor_classes(), vocabulary)
        placement, manifest = file.open(device, precision)
        predictor = placement.on_cpu
        with translate_decode_errors(name, UsageError, AttributeError):
            model = cls(predictor, manifest)
            model.info()
        model._runner = TaskRunner(placement, model._layout, execution)
        model._source_paths = _resolve_paths(files)
        model._external_file = None if model_file.can_save(predictor) else file
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model as the bytes of its file, if it has a file representation."""
        if (file := self._build_model_file()) is None:
            return type(self), (self.predictor, self.manifest)
        return type(self).open, (
            file.content,
            file.name,
            self._runner.options,
            file.vocabulary,
            [*self._training_paths, *self._source_paths],
        )

    def __repr__(self) -> str:
        return f"<spicefast {self.info()['method']} model of {format_count(len(self.vocabulary), 'symbol')}>"

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C interrupted training."""
        return self.manifest.is_interrupted

    @property
    def runs_on(self) -> str:
        """The device and precision used for ranking, such as "the CPU in int8" or "CUDA in fp32"."""
        return self._runner.placement.select_predictor(Workload.RANKING).runs_on

    def info(self) -> dict[str, Any]:
        """Describe the model.

        Returns:
            What `spicefast info --json` prints, such as the method, its settings and the labels.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.info()["method"], model.info()["alphabet"]
            ('kn', 3)
        """
        manifest = self.manifest
        header = {
            "kind": "model",
            "format_version": manifest.format_version,
            "alphabet": len(self.vocabulary),
        }
        metadata = {**self.predictor.describe(), **(manifest.choice or {})}
        if manifest.cut_short_by:
            metadata["cut_short_by"] = manifest.cut_short_by
        if manifest.ends_with:
            metadata["ends_with"] = [self.vocabulary.labels[i] for i in manifest.ends_with]
        if isinstance(self._detector, Detector):
            metadata["expected_false_alarms"] = round(self._detector.expected_rate, 6)
        metadata["curve"] = metadata.pop("curve", [])
        return header | metadata | {"reading": self._layout, "labels": list(self.vocabulary.labels)}

    def save(self, path: PathLike) -> None:
        """Write the model to one file, which `spicefast.load` opens.

        Args:
            path: The file. End its name with `.zip`, or with `.onnx` for a network.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.save("model.zip")
        """
        if not model_file.can_save(self.predictor):
            raise UsageError(
                "Only a model that spicefast trained can be saved. Keep this one in its own form."
            )
        is_network = not isinstance(self.predictor, ArrayModel)
        model_file.check_model_output(path, self._training_paths, self.info()["method"], is_network)
        model_file.save_model(self.predictor, self.manifest, path)

    def export(self, path: PathLike, top: int = 5) -> None:
        """Write the model in another tool's format.

        Args:
            path: The file: `.onnx` for any model, `.arpa` for an n-gram model, or `.vec` for a network's
                symbol vectors. Add `.gz` to compress one of the last two.
            top: For `.onnx`, how many symbols the graph's outputs `top_ids` and `top_probabilities` have.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.export("model.onnx")
            >>> spicefast.load("model.onnx").rank([["open"]], top=1)
            Rankings([['edit']])
        """
        self._check_output(path)
        export_model(self.predictor, self.manifest, path, top)

    def warm_up(self) -> None:
        """Do now the work that the first request would wait for. `spicefast.load` calls this by default.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.warm_up()
        """
        prefixes = [list(self.vocabulary.labels[:2])]
        # Cached top-k rankings also serve every request with a smaller `top`.
        self.rank(prefixes, _WARM_UP_TOP_K, no_repeats=True)[0]
        self.rank(prefixes, _WARM_UP_TOP_K)

    def rank(
        self,
        prefixes: Data,
        top: int = 5,
        *,
        horizon: int = 1,
        no_end: bool = False,
        no_repeats: bool = False,
        only: AllowedSymbols = None,
        ends_with: Labels = (),
        as_of: Timestamp = None,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Rankings:
        """Rank the symbols that may come next after each prefix, which is a sequence so far.

        Args:
            prefixes: A list of sequences, or anything else that `spicefast.read` takes.
            top: How many symbols to rank for each prefix.
            horizon: How many steps ahead to look. 1 is the next symbol.
            no_end: Never rank the end of the sequence.
            no_repeats: Never rank a symbol that the prefix already has.
            only: The symbols that may be ranked, with None for the end, or a file with one on each line.
            ends_with: Leave out the cases that end with one of these. By default, as in training. A sequence
                with no id is always answered.
            as_of: For an event log, the moment up to which its cases are known to have been silent. For
                `auto` and `compact`, the default is the end of the log. "last-event" ignores silence.
            threads: How many threads to use. By default, one for each core.
            **reading: How to read a file or a data frame, as in `spicefast.read`.

        Returns:
            A list of symbols for each prefix, the likeliest first. None stands for the end of the sequence.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.rank([["open"], ["open", "edit", "save"]], top=1)
            Rankings([['edit'], [None]])
        """
        top = validate_option("top", top)
        horizon = validate_option("horizon", horizon)
        output_filter = self._filters.get(no_end, no_repeats, only)
        final_symbols = self._resolve_final_symbols(ends_with)
        if (
            type(prefixes) is list
            and len(prefixes) <= _MAX_FAST_PATH_PREFIXES
            and horizon == 1
            and threads is None
            and as_of is None
            and not reading
            and not are_paths(prefixes)
        ):
            # Fast path: ranking a batch this small takes less time than starting a pipeline.
            corpus = self.vocabulary.encode(prefixes)
            pipeline.warn_of_unknown_symbols(self.vocabulary.count_unknown(corpus))
            predictor = self._runner.placement.start_job(Workload.RANKING)
            result = apply_ranking_filter(predictor, output_filter).query_prefixes(
                corpus, corpus.lengths, top
            )
            return Rankings(result.ids, result.probs, self.vocabulary, None)
        task = RankTask(
            top, horizon, False, final_symbols, output_filter, self._build_silence(as_of, reading)
        )
        table = self._runner.collect_results(task, prefixes, threads, reading)
        (top_ids, _), probs = cast(Any, table.columns.values())
        return Rankings(top_ids, probs, self.vocabulary, table.get_names())

    def infer(
        self,
        prefixes: Data,
        output: PathLike,
        top: int = 5,
        *,
        probs: bool = False,
        horizon: int = 1,
        no_end: bool = False,
        no_repeats: bool = False,
        only: AllowedSymbols = None,
        ends_with: Labels = (),
        as_of: Timestamp = None,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> int:
        """Rank as `rank` does, but stream the answers to a file, so that memory stays small.

        Args:
            prefixes, top, horizon, no_end, no_repeats, only: As in `rank`.
            ends_with, as_of, threads, **reading: As in `rank`.
            output: A `.csv`, `.tsv`, `.jsonl`, `.parquet` or `.npy` file, or "-" for standard output.
            probs: Add probabilities to the SPiCe competition's format. Tables always have them.

        Returns:
            The number of prefixes.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.infer([["open"], ["open", "edit"]], "next.csv")
            2
        """
        self._check_output(output, *list_symbol_files(only))
        settings = (
            validate_option("top", top),
            validate_option("horizon", horizon),
            validate_option("probs", probs),
        )
        output_filter = self._filters.get(no_end, no_repeats, only)
        task = RankTask(
            *settings,
            self._resolve_final_symbols(ends_with),
            output_filter,
            self._build_silence(as_of, reading),
        )
        return self.write(task, prefixes, output, threads=threads, **reading)["rows"]

    def complete(
        self,
        prefixes: Data,
        *,
        samples: int | None = None,
        outcome: Labels = (),
        deadline: Duration = None,
        explain: bool = False,
        longest: int = 1000,
        seed: int = 0,
        ends_with: Labels = (),
        as_of: Timestamp = None,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Results:
        """Predict the rest of each sequence.

        Args:
            prefixes, ends_with, as_of, threads, **reading: As in `rank`.
            samples: Draw this many rests at random for each prefix, in place of the one typical rest.
            outcome: A symbol. Each row then has the `chance` that it comes in the rest. With a list of
                several, `chances` maps each to its probability. By default, the outcomes of training.
            deadline: A duration such as "30d". `late` is then the probability that the case ends more than
                that long after its start.
            explain: Add the `reasons`: the attributes and activities that move the answer most.
            longest: The most symbols in a rest.
            seed: The same seed gives the same rests.

        Returns:
            A row for each rest, with its `id`, the `rest` and whether it `ended`. A model that learned from
            times also says when the case will move on and end, and one with a `target` maps each label to
            its probability.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.complete([["open"]]).rest
            [['edit', 'save']]
        """
        task = self._build_suffix_task(
            samples,
            self._build_questions(outcome, deadline, explain),
            longest,
            seed,
            ends_with,
            self._build_silence(as_of, reading),
        )
        return self.run(task, prefixes, threads=threads, **reading)

    def save_complete(
        self,
        prefixes: Data,
        output: PathLike,
        *,
        samples: int | None = None,
        outcome: Labels = (),
        deadline: Duration = None,
        explain: bool = False,
        longest: int = 1000,
        seed: int = 0,
        ends_with: Labels = (),
        as_of: Timestamp = None,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> int:
        """Stream what `complete` returns to a file.

        Args:
            prefixes, samples, outcome, deadline, explain, longest, seed: As in `complete`.
            ends_with, as_of, threads, **reading: As in `complete`.
            output: A `.csv`, `.tsv`, `.jsonl` or `.parquet` file, or "-" for standard output.

        Returns:
            The number of rows.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.save_complete([["open"]], "rests.csv", samples=10)
            10
        """
        task = self._build_suffix_task(
            samples,
            self._build_questions(outcome, deadline, explain),
            longest,
            seed,
            ends_with,
            self._build_silence(as_of, reading),
        )
        return self.write(task, prefixes, output, threads=threads, **reading)["rows"]

    def tracker(
        self,
        top: int = 5,
        *,
        idle: int = 1_000_000,
        no_end: bool = False,
        no_repeats: bool = False,
        only: AllowedSymbols = None,
        session_gap: str | timedelta | None = None,
    ) -> Tracker:
        """Follow many cases at once, and answer each event as it happens.

        Args:
            top: How many symbols to rank after each event.
            idle: Forget a case once this many events of other cases have come since its last one.
            no_end, no_repeats, only: What to leave out of the rankings, as in `rank`.
            session_gap: A case starts again after a wait longer than this, such as "30m". By default, it is
                that of training. "none" turns it off.

        Returns:
            A tracker that holds no case yet.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.tracker(top=1).add("doc-1", "open")["next"]
            ['edit']
        """
        output_filter = self._filters.get(no_end, no_repeats, only)
        attributes = self._layout.get("use", ())
        predictor = self._runner.placement.start_job(Workload.STEPPING)
        layout = load_saved_layout({**self._layout, **validate_read_options({"session_gap": session_gap})})
        return Tracker(
            predictor,
            validate_option("top", top),
            validate_option("idle", idle),
            attributes,
            output_filter,
            layout,
        )

    def watch(
        self,
        events: PathLike = "-",
        output: PathLike = "-",
        top: int = 5,
        *,
        idle: int = 1_000_000,
        no_end: bool = False,
        no_repeats: bool = False,
        only: AllowedSymbols = None,
        **reading: Unpack[ReadOptions],
    ) -> int:
        """Answer each event in a pipe or a file with a line of JSON, as `spicefast watch` does.

        Args:
            events: JSON Lines, or a table with a header. "-" is standard input.
            output: The file to write, or "-" for standard output.
            top, idle, no_end, no_repeats, only: As in `tracker`.
            **reading: How to read a file or a data frame, as in `spicefast.read`.

        Returns:
            The number of events, once the input ends. If lines were left out, `DataError` is raised in its
            place, after the answers to all other lines have been written.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> with open("events.jsonl", "w") as file:
            ...     print('{"case": "doc-1", "activity": "open"}', file=file)
            >>> model.watch("events.jsonl", "answers.jsonl")
            1
        """
        from spicefast.formats import live

        self._check_output(output, events, *list_symbol_files(only))
        target = Output(output, "jsonl")
        tracker = self.tracker(
            top,
            idle=idle,
            no_end=no_end,
            no_repeats=no_repeats,
            only=only,
            session_gap=reading.get("session_gap"),
        )
        target.require_table()
        return tracker.write(
            live.stream_events(
                events, self._runner.build_read_context(reading), partial(check_clock, self.predictor)
            ),
            target,
        )

    def surprise(
        self,
        data: Data,
        false_alarms: float | None = None,
        *,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Surprises:
        """Find the sequences that are unlike the training data.

        Args:
            data: The sequences, in any form that `spicefast.read` takes.
            false_alarms: The largest share of normal sequences that may be flagged. By default, the
                threshold is the one that training chose.
            threads: How many threads to use. By default, one for each core.
            **reading: How to read a file or a data frame, as in `spicefast.read`.

        Returns:
            A row for each sequence, with the flag `anomalous`, a `score` and the least likely `position`.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 300, "kn")
            >>> model.surprise([["open", "edit", "save"], ["save", "open"]]).anomalous
            array([False,  True])
        """
        return Surprises(
            self._runner.collect_results(self._build_anomaly_task(false_alarms), data, threads, reading),
            self.vocabulary,
        )

    def save_surprise(
        self,
        data: Data,
        output: PathLike,
        false_alarms: float | None = None,
        *,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Totals:
        """Stream what `surprise` returns to a file.

        Args:
            data, false_alarms, threads, **reading: As in `surprise`.
            output: A `.csv`, `.tsv`, `.jsonl` or `.parquet` file, or "-" for standard output.

        Returns:
            The numbers of sequences and of anomalous ones.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 300, "kn")
            >>> model.save_surprise([["open", "edit", "save"], ["save", "open"]], "surprises.csv")
            Totals(sequences=2, anomalous=1)
        """
        totals = self.write(self._build_anomaly_task(false_alarms), data, output, threads=threads, **reading)
        return Totals(totals["rows"], totals["anomalous"])

    def evaluate(
        self,
        data: Data,
        *,
        top: int | None = None,
        last: bool = False,
        no_end: bool = False,
        no_repeats: bool = False,
        only: AllowedSymbols = None,
        report: PathLike | None = None,
        anomalous: "Data | None" = None,
        false_alarms: float | None = None,
        target: str | None = None,
        outcome: Labels = (),
        deadline: Duration = None,
        ends_with: Labels = (),
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> dict[str, Any]:
        """Score the model on whole sequences that it has not learned from.

        Args:
            data: The sequences, in any form that `spicefast.read` takes.
            top: Add the recall, MRR and NDCG of rankings of this length.
            last: Score only each sequence's last symbol. By default, every position is scored.
            no_end, no_repeats, only: What to leave out of the rankings, as in `rank`.
            report: An `.html` file for a page with charts.
            anomalous: Sequences that are known to be anomalous. `data` must then be normal, and the result
                says how well `surprise` tells the two apart.
            false_alarms: The rate for that test, as in `surprise`.
            target: The column of the cases' labels. By default, that of training, if `data` has it.
            outcome, deadline: Score these probabilities of `complete`.
            ends_with: The activities that finish a case. The end of any other case is not scored.
            threads: How many threads to use. By default, one for each core.
            **reading: How to read a file or a data frame, as in `spicefast.read`.

        Returns:
            What `spicefast evaluate --json` prints, such as `accuracy`, `ndcg5` and `perplexity`.

        Example:
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.evaluate([["open", "edit", "save"]])["accuracy"]
            1.0
        """
        config = EvaluationConfig.from_options(top, last, self._filters.get(no_end, no_repeats, only))
        check_recall_options(top, anomalous)
        if report is not None:
            self._check_output(report, data, anomalous, *list_symbol_files(only))
            check_suffix(report, "the report", ".html", ".htm")
        anomaly_metrics = {}
        sequences = data
        final_symbols = self._resolve_final_symbols(ends_with)
        context = self._runner.build_read_context(reading, "describe")
        outcome_scorer = self._build_outcome_scorer(target, outcome, deadline)
        context = add_target(context, outcome_scorer.target)
        if report is not None or anomalous is not None:
            context = replace(context, keeps_times=True)
        if anomalous is not None:
            task = replace(self._build_anomaly_task(false_alarms), silence=NO_SILENCE, final_symbols=())
            sequences = reader.read_dataset(data, context, threads)
            context = replace(context, options={})
            # Exclude open cases, which would be scored as ending too early.
            closed_cases = sequences.select(
                ~detect_open_cases(self.vocabulary.encode(sequences), final_symbols)
            )
            normal_results = self.run(task, closed_cases, threads=threads)
            anomaly_metrics = compute_detection_metrics(
                [normal_results], [self.run(task, anomalous, threads=threads, **reading)]
            )
        with Pool(threads) as pool:
            blocks = reader.stream_datasets(sequences, context, pool)
            predictor = self._runner.placement.start_job(Workload.STEPPING)
            scores = held_out.evaluate_held_out(
                predictor,
                blocks,
                final_symbols,
                config,
                outcome_scorer,
                pool,
                report is not None,
                self._training_sample,
                self._build_silence(None, reading),
            )
        result = {"method": self.info()["method"], **scores, **anomaly_metrics}
        if report is not None:
            write_report(result, data, report)
        return result

    def run(
        self, task: Task, data: Data, *, threads: int | None = None, **reading: Unpack[ReadOptions]
    ) -> Results:
        """Run any task in memory. The methods for each task are built on this and on `write`.

        Args:
            task: What to compute for each sequence. docs/architecture.md says how to write one.
            data: The sequences, in any form that `spicefast.read` takes.
            threads: How many threads to use. By default, one for each core.
            **reading: How to read a file or a data frame, as in `spicefast.read`.

        Returns:
            The task's rows.

        Example:
            >>> from spicefast.tasks.rank import RankTask
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.run(RankTask(top=1), [["open"]]).next
            [['edit']]
        """
        return Results(self._runner.collect_results(task, data, threads, reading), self.vocabulary)

    def write(
        self,
        task: Task,
        data: Data,
        output: PathLike,
        *,
        threads: int | None = None,
        **reading: Unpack[ReadOptions],
    ) -> Counter[str]:
        """Stream any task to a file.

        Args:
            task, data, threads, **reading: As in `run`.
            output: The file, whose suffix picks the format, or "-" for standard output.

        Returns:
            The number of rows under "rows", and for each column of flags, the number that are true.

        Example:
            >>> from spicefast.tasks.rank import RankTask
            >>> model = spicefast.train([["open", "edit", "save"]] * 3, "kn")
            >>> model.write(RankTask(top=1), [["open"]], "next.csv")["rows"]
            1
        """
        target = Output(output)
        task.check_output(target)
        self._check_output(output, data)
        return self._runner.write_results(task, data, target, threads, reading, self._build_model_file)

    def _build_model_file(self) -> ModelFile | None:
        if not model_file.can_save(self.predictor):
            return self._external_file
        return ModelFile(
            model_file.serialize_model(self.predictor, self.manifest), "The model", list_predictor_classes()
        )

    def _check_output(self, output: PathLike, *inputs: Data) -> None:
        check_output(
            output,
            [*chain.from_iterable(map(list_input_files, inputs)), *self._training_paths, *self._source_paths],
        )

    def _build_outcome_scorer(self, target: str | None, outcome: Labels, deadline: Duration) -> OutcomeScorer:
        trained_target = (model := self.predictor.outcome_model) and model.target_name
        if target is not None and not trained_target:
            raise UsageError("This model has no target. Give --target when you train.")
        questions = self._build_questions(outcome, deadline)
        labels = [self.vocabulary.labels[symbol] for symbol in questions.symbols]
        return OutcomeScorer(
            target or trained_target or None, labels, questions.deadline, requires_target=target is not None
        )

    def _build_anomaly_task(self, false_alarms: float | None) -> AnomalyTask:
        rate = None if false_alarms is None else validate_option("false_alarms", false_alarms)
        if not self._detector:
            raise UsageError(
                "This model has no threshold for surprise. Use one that spicefast trained with a threshold, "
                "and not its ONNX export."
            )
        self._detector.warn_of_limits(rate)
        if not isinstance(self._detector, Detector):
            return AnomalyTask(self._detector, rate)
        return AnomalyTask(
            self._detector, rate, build_default_silence(self._waits, True), self.manifest.ends_with
        )

    def _build_silence(self, as_of: Timestamp, reading: ReadOptions) -> Silence:
        if as_of is None:
            return build_default_silence(self._waits, self.manifest.reads_silence)
        return build_silence(as_of, self._waits, reading.get("dates") or self._layout.get("dates"))

    def _resolve_final_symbols(self, ends_with: Labels) -> Sequence[int]:
        if type(ends_with) is tuple and not ends_with:
            return self.manifest.ends_with
        return (
            self.vocabulary.resolve_labels(to_label_list(ends_with), "--ends-with") or self.manifest.ends_with
        )

    def _build_suffix_task(
        self,
        samples: int | None,
        questions: OutcomeQuestions,
        longest: int,
        seed: int,
        ends_with: Labels,
        silence: Silence,
    ) -> SuffixTask:
        return SuffixTask(
            None if samples is None else validate_option("samples", samples),
            questions,
            validate_option("longest", longest),
            validate_option("seed", seed),
            self._resolve_final_symbols(ends_with),
            silence,
        )

    def _build_questions(
        self, outcome: Labels, deadline: Duration, explain: bool = False
    ) -> OutcomeQuestions:
        is_one_label = isinstance(outcome, tuple) and self.vocabulary.ids[outcome] != self.vocabulary.unk_id
        labels = [cast(Label, outcome)] if is_one_label else to_label_list(outcome)
        symbols = list(dict.fromkeys(self.vocabulary.resolve_labels(labels, "--outcome")))
        if not symbols and (outcome_model := self.predictor.outcome_model):
            symbols = outcome_model.outcome_symbols
        duration = None
        if deadline is not None:
            if (time_model := self.predictor.time_model) is None:
                raise UsageError(
                    "--deadline needs a model that has learned from times. "
                    "Train auto or compact on an event log."
                )
            duration = parse_deadline(deadline, time_model.schema.clock)
        return OutcomeQuestions(symbols, duration, validate_option("explain", explain))


def _resolve_paths(paths: Sequence[PathLike]) -> list[str]:
    return ["-" if path == "-" else os.path.realpath(path) for path in paths]
