"""The `Task` interface, and the pipeline that streams a task's results to a file."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import ClassVar, NamedTuple

import numpy as np

from spicefast.data.cases import detect_open_cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Workload
from spicefast.formats.results.output import Output
from spicefast.formats.results.table import Table
from spicefast.formats.results.writer import TableEncoder
from spicefast.formatting import format_count
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.predictors.silence import condition_on_silence
from spicefast.tasks.as_of import NO_SILENCE, Silence
from spicefast.tasks.clocks import check_clock

_log = logging.getLogger(__name__)


class InputBatch(NamedTuple):
    data: Dataset
    first_index: int
    """The index of the batch's first sequence in the whole input."""
    as_of: float = np.nan
    """The time up to which the cases have had no event, or NaN to predict at each case's last event."""
    part_index: int = 0
    """The index of the result part to compute, in `range(Task.part_count)`."""


class BatchResult(NamedTuple):
    table: Table
    unknown_count: int
    is_spice: bool = False
    finished_count: int = 0


class Task(ABC):
    """A computation on batches of sequences. It is sent to other processes, so it holds only settings."""

    counts_rows: ClassVar[bool] = False
    """Whether results depend on a batch's `first`, which a worker that reads the input itself cannot know."""
    ends_with: Sequence[int] = ()
    """A case that has an id, and ends with one of these symbols, is finished and gets no output row."""
    silence: Silence = NO_SILENCE

    @property
    def workload(self) -> Workload:
        return Workload.STEPPING

    @property
    def part_count(self) -> int:
        """The number of parts in a batch's result. It exceeds 1 if one sequence's result is too large."""
        return 1

    def enlarge_batches(self) -> "Task":
        """Return the same task with batches that are large enough to saturate a GPU."""
        return self

    @abstractmethod
    def split_into_batches(self, data: Dataset, vocabulary: Vocabulary) -> Iterable[Dataset]:
        """Split `data` into one or more batches, each with a result of at most a few megabytes."""

    @abstractmethod
    def compute_table(self, predictor: Predictor, corpus: Corpus, batch: InputBatch) -> Table:
        """Compute the batch's result. `corpus` is its data, encoded with the predictor's vocabulary."""

    def estimate_row_size(self, vocabulary: Vocabulary) -> int:
        """Estimate the output size of one sequence, as a multiple of the size of a short line."""
        return 1

    def check_output(self, output: Output) -> None:
        output.require_table()

    def select_output_columns(self, table: Table, output: Output, is_spice: bool) -> tuple[Table, bool]:
        """Return the columns to write, and whether to format symbols as in the SPiCe competition."""
        return table, False

    def report_totals(self, totals: Counter[str]) -> None:  # noqa: B027
        """Log end-of-job messages. `totals` has the count of `rows`, and each boolean column's True count."""

    def condition_predictor(
        self, predictor: Predictor, batch: InputBatch, allows_end: bool = True
    ) -> Predictor:
        """Condition `predictor` on the cases' silence, and on their continuing if `allows_end` is false."""
        may_end = allows_end and not self.ends_with
        return condition_on_silence(predictor, self.silence.waits, batch.as_of, may_end)

    def process_batch(self, predictor: Predictor, batch: InputBatch) -> BatchResult:
        check_clock(predictor, batch.data.schema.clock)
        corpus = predictor.vocabulary.encode(batch.data)
        input_count = len(batch.data)
        if self.ends_with and batch.data.ids is not None:
            is_open = detect_open_cases(corpus, self.ends_with)
            data_with_ids = replace(batch.data, ids=batch.data.get_names(batch.first_index))
            corpus = corpus.select(is_open)
            batch = batch._replace(data=data_with_ids.select(is_open))
        table = self.compute_table(predictor, corpus, batch)
        is_spice = batch.data.reading.get("format") == "spice"
        if batch.part_index:
            return BatchResult(table, 0, is_spice)
        return BatchResult(
            table, predictor.vocabulary.count_unknown(corpus), is_spice, input_count - len(corpus)
        )


def slice_dataset(data: Dataset, batch_size: int) -> Iterator[Dataset]:
    return (data.slice(start, start + batch_size) for start in range(0, max(len(data), 1), batch_size))


def iter_input_batches(task: Task, blocks: Iterable[Dataset], vocabulary: Vocabulary) -> Iterator[InputBatch]:
    first_index = 0
    for block in blocks:
        as_of = task.silence.resolve_time(block)
        for data in task.split_into_batches(block, vocabulary):
            yield from (
                InputBatch(data, first_index, as_of, part_index) for part_index in range(task.part_count)
            )
            first_index += len(data)


def run_task(
    task: Task, predictor: Predictor, blocks: Iterable[Dataset], pool: Pool
) -> Iterator[BatchResult]:
    return pool.map(
        lambda batch: task.process_batch(predictor, batch),
        iter_input_batches(task, blocks, predictor.vocabulary),
    )


def collect_results(task: Task, results: Iterable[BatchResult]) -> Table:
    return Table.concatenate([table for table, _ in _accumulate_totals(task, results, Counter())])


def write_results(
    task: Task, results: Iterator[BatchResult], output: Output, vocabulary: Vocabulary, pool: Pool
) -> Counter[str]:
    """Write the results. Return the count of `rows`, and each boolean column's True count."""
    first_result = next(results)
    totals = Counter[str]()
    is_spice = first_result.is_spice and vocabulary.is_numeric
    writer = TableEncoder(
        output, vocabulary, *task.select_output_columns(first_result.table, output, is_spice)
    )

    def encode_table(item: tuple[Table, int]) -> object:
        return writer.encode(task.select_output_columns(item[0], output, is_spice)[0], item[1])

    def iter_tables() -> Iterator[tuple[Table, int]]:
        # An empty table could repeat the header, so one is written only if there are no rows at all.
        yield from (
            item
            for item in _accumulate_totals(task, chain([first_result], results), totals)
            if item[0].row_count
        )
        if not totals["rows"]:
            yield first_result.table, 0

    output.write(pool.map(encode_table, iter_tables()), pool)
    return totals


def _accumulate_totals(
    task: Task, results: Iterable[BatchResult], totals: Counter[str]
) -> Iterator[tuple[Table, int]]:
    """Yield each table with its row offset, update `totals`, and log the summary messages at the end."""
    unknown_count = finished_count = 0
    for table, batch_unknown_count, _, batch_finished_count in results:
        finished_count += batch_finished_count
        yield table, totals["rows"]
        flag_columns = {
            name: column
            for name, column in table.columns.items()
            if isinstance(column, np.ndarray) and column.dtype == bool
        }
        totals.update(
            {name: int(column.sum()) for name, column in flag_columns.items()}, rows=table.row_count
        )
        unknown_count += batch_unknown_count
    warn_of_unknown_symbols(unknown_count)
    if finished_count and not totals["rows"]:
        _log.warning(
            "Every case has finished, so there is nothing to predict. Give a log that has running cases, "
            "or use `evaluate` to see how well these would have been predicted."
        )
    elif finished_count:
        _log.info("Left out %s.", format_count(finished_count, "finished case"))
    task.report_totals(totals)


def warn_of_unknown_symbols(count: int) -> None:
    if count:
        _log.warning("%s, not seen in training.", format_count(count, "unknown symbol"))
