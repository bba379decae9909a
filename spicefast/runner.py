"""Run a task with one model: read the input, and compute on this machine's threads or on a cluster."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from spicefast.data.dataset import Dataset
from spicefast.engine.placement import Placement, resolve_device
from spicefast.formats import reading as reader
from spicefast.formats.context import Layout, ReadContext, validate_read_options
from spicefast.formats.reading import Data
from spicefast.formats.results.output import Output
from spicefast.formats.results.table import Table
from spicefast.options import Device, Precision, ReadOptions
from spicefast.parallel.threads import Pool
from spicefast.store.model_file import ModelFile
from spicefast.tasks import pipeline
from spicefast.tasks.pipeline import Task

# Enough lines to fill several of a GPU's batches.
_GPU_BLOCK_BYTES = 1 << 23


class ExecutionOptions(NamedTuple):
    """The device, the precision and the Dask scheduler that a model runs with."""

    device: Device = "auto"
    precision: Precision = "auto"
    scheduler: str | None = None


DEFAULT_EXECUTION_OPTIONS = ExecutionOptions()


@dataclass(frozen=True)
class TaskRunner:
    placement: Placement
    layout: Layout
    """How the model's training data was read."""
    options: ExecutionOptions = DEFAULT_EXECUTION_OPTIONS

    def build_read_context(
        self,
        reading: ReadOptions,
        purpose: Literal["describe", "answer"] = "answer",
        task: Task | None = None,
    ) -> ReadContext:
        predictor = self.placement.on_cpu
        wants_times = predictor.time_model is not None or (task is not None and task.silence.is_used)
        options = validate_read_options(reading)
        return ReadContext(options, purpose, self.layout, predictor.vocabulary, keeps_times=wants_times)

    def collect_results(self, task: Task, data: Data, threads: int | None, reading: ReadOptions) -> Table:
        """Run `task` in memory, on this machine."""
        sequences = reader.read_dataset(data, self.build_read_context(reading, task=task), threads)
        with Pool(threads) as pool:
            return pipeline.collect_results(task, self._process_blocks(task, [sequences], pool))

    def write_results(
        self,
        task: Task,
        data: Data,
        output: Output,
        threads: int | None,
        reading: ReadOptions,
        build_model_file: Callable[[], ModelFile | None],
    ) -> Counter[str]:
        """Stream `task` to `output`. `build_model_file` is called only to send the model to a cluster."""
        context = self.build_read_context(reading, task=task)
        vocabulary = self.placement.on_cpu.vocabulary
        device, precision, scheduler = self.options
        with ExitStack() as stack:
            pool = stack.enter_context(Pool(threads))
            if scheduler is None:
                block_bytes = _GPU_BLOCK_BYTES if self.placement.uses_gpu(task.workload) else None
                blocks = reader.stream_datasets(
                    data, replace(context, is_live=True, block_bytes=block_bytes), pool
                )
                results = self._process_blocks(task, blocks, pool)
            else:
                from spicefast.cluster import connection, streaming

                device = resolve_device(device, precision)
                cluster = stack.enter_context(connection.connect_cluster(scheduler, threads, device != "cpu"))
                model_file = build_model_file()
                assert model_file is not None, "Only a model that was loaded from a file has a scheduler."
                model = streaming.SharedModel(model_file, device, precision)
                results = streaming.run_task_on_cluster(cluster, model, vocabulary, task, context, data)
            return pipeline.write_results(task, results, output, vocabulary, pool)

    def _process_blocks(
        self, task: Task, blocks: Iterable[Dataset], pool: Pool
    ) -> Iterator[pipeline.BatchResult]:
        if self.placement.uses_gpu(task.workload):
            task = task.enlarge_batches()
        return pipeline.run_task(task, self.placement.start_job(task.workload), blocks, pool)
