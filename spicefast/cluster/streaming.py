"""Split the input into parts that workers read directly, and yield their results in input order."""

import codecs
import io
import logging
import re
import secrets
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from spicefast.cluster.connection import Cluster, get_shared_value
from spicefast.data.dataset import Dataset
from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Placement
from spicefast.errors import DataError
from spicefast.formats import reading
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import BlockTotals, LineFormat, ParsedBlock
from spicefast.formats.paths import list_files_with_partitions
from spicefast.formats.reading import Data
from spicefast.formats.registry import FORMATS, infer_format_from_path
from spicefast.formats.source import BLOCK_BYTES, GZIP_MAGIC, align_chunks_to_lines, transcode_to_utf8
from spicefast.options import Device, Precision
from spicefast.parallel.threads import Pool
from spicefast.store.model_file import ModelFile
from spicefast.tasks import pipeline

_log = logging.getLogger(__name__)
_MIN_PART = 1 << 16
_MAX_PART_BYTES = 1 << 23
_PARTS_PER_THREAD = 16
_LINE_END = re.compile(rb"[\r\n]")


class _FileRange(NamedTuple):
    """A byte range of an uncompressed file, aligned to line boundaries."""

    path: Path
    size: int
    layout: LineFormat
    start: int
    stop: int
    fallback_encoding: str | None


class _WholeFile(NamedTuple):
    path: Path
    size: int
    context: ReadContext


type _Part = _FileRange | _WholeFile | pipeline.InputBatch


class _PartResult(NamedTuple):
    results: list[pipeline.BatchResult]
    totals: BlockTotals | None
    """None if a line of a span is malformed."""
    notices: list[str]


class SharedModel:
    """A model's file, which each worker opens once."""

    def __init__(self, file: ModelFile, device: Device, precision: Precision) -> None:
        self._file = file
        self._device = device
        self._precision = precision
        self._placement: Placement | None = None

    def open(self) -> Placement:
        with _MODEL_OPEN_LOCK:
            if self._placement is None:
                self._placement, _ = self._file.open(self._device, self._precision)
            return self._placement


_MODEL_OPEN_LOCK = threading.Lock()


def run_task_on_cluster(
    cluster: Cluster,
    model: SharedModel,
    vocabulary: Vocabulary,
    task: pipeline.Task,
    context: ReadContext,
    data: Data,
) -> Iterator[pipeline.BatchResult]:
    """Run `task` on `cluster`, and yield the same results as the single-machine pipeline."""
    model_key = f"spicefast-{secrets.token_hex(8)}"
    cluster.share(model_key, model)
    pending_parts: deque[_Part] = deque()

    def iter_work_items() -> Iterator[tuple[str, pipeline.Task, _Part]]:
        for part in _split_input(data, context, task, vocabulary, cluster.threads):
            pending_parts.append(part)
            yield model_key, task, part

    totals = BlockTotals()
    for result in cluster.map(_process_part, iter_work_items()):
        part = pending_parts.popleft()
        for message in result.notices:
            _log.warning("%s", message)
        if isinstance(part, _FileRange):
            if result.totals is None:
                # Reread the file from the start to raise the parse error with its line number.
                deque(reading.stream_datasets(part.path, context, Pool(1)), maxlen=0)
                raise DataError(f"{part.path} changed while it was read. Run again.")
            totals.merge(result.totals)
            if part.stop == part.size:
                part.layout.finish(str(part.path), totals)
                totals = BlockTotals()
        yield from result.results


def _split_input(
    data: Data, context: ReadContext, task: pipeline.Task, vocabulary: Vocabulary, threads: int
) -> Iterator[_Part]:
    def read_on_client(data: Data) -> Iterator[_Part]:
        return pipeline.iter_input_batches(task, reading.stream_datasets(data, context, Pool(1)), vocabulary)

    files = list_files_with_partitions(data)
    input_paths = [path for path, _ in files]
    # A worker is given one file, and would miss the columns in the names of its directories.
    are_plain_files = all(path != "-" and Path(path).is_file() and not columns for path, columns in files)
    if task.counts_rows or not input_paths or not are_plain_files:
        yield from read_on_client(data)
        return
    paths = [Path(path).absolute() for path in input_paths]
    formats = (reading.open_format(reading.open_source(path, context), context) for path in paths)
    layouts = [layout if isinstance(layout, LineFormat) else None for layout in formats]
    # A case may span several table files, and together they form one export with one as-of time.
    table_count = sum(
        layout is None and FORMATS[infer_format_from_path(path) or "csv"].may_hold_table
        for layout, path in zip(layouts, paths, strict=True)
    )
    if table_count > 1:
        yield from read_on_client(data)
        return
    sizes = [path.stat().st_size for path in paths]
    part_bytes = min(max(sum(sizes) // (threads * _PARTS_PER_THREAD), _MIN_PART), _MAX_PART_BYTES)
    part_bytes = max(part_bytes // task.estimate_row_size(vocabulary), 1)
    for path, size, layout in zip(paths, sizes, layouts, strict=True):
        if (
            size > part_bytes
            and layout is not None
            and (spans := _split_file(path, size, layout, context, part_bytes))
        ):
            yield from spans
        elif len(paths) > 1:
            yield _WholeFile(path, size, context)
        else:
            yield from read_on_client(data)


def _split_file(
    path: Path, file_size: int, layout: LineFormat, context: ReadContext, part_bytes: int
) -> list[_FileRange]:
    """Return [] if the file is gzipped, or if its line endings may not be single ASCII bytes."""
    with path.open("rb") as stream:
        head = stream.read(1 << 12)
        is_wide_encoding = b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # `header.size` is in UTF-8 bytes, so it may not be a file offset if the header is not ASCII.
        has_non_ascii_header = (
            layout.header and not head.removeprefix(codecs.BOM_UTF8)[: layout.header.size].isascii()
        )
        if (
            head.startswith(GZIP_MAGIC)
            or is_wide_encoding
            or has_non_ascii_header
            or "encoding" in context.options
        ):
            return []
        split_points = [3 * head.startswith(codecs.BOM_UTF8) + (layout.header.size if layout.header else 0)]
        while split_points[-1] < file_size:
            stream.seek(split_points[-1] + part_bytes)
            while (chunk := stream.read(1 << 12)) and not (line_end := _LINE_END.search(chunk)):
                pass
            split_points.append(
                stream.tell() - len(chunk) + line_end.end() if chunk and line_end else file_size
            )
    return [
        _FileRange(path, file_size, layout, *bounds, context.fallback_encoding)
        for bounds in pairwise(split_points)
    ]


def _process_part(model_key: str, task: pipeline.Task, part: _Part) -> _PartResult:
    """Run on a worker."""
    predictor = get_shared_value(model_key).open().select_predictor(task.workload)
    totals = BlockTotals()
    pool = Pool(1)
    if isinstance(part, pipeline.InputBatch):
        return _PartResult([task.process_batch(predictor, part)], totals, [])
    blocks: Iterable[Dataset]
    if not (part.path.is_file() and part.path.stat().st_size == part.size):
        raise DataError(
            f"{part.path}: a worker does not see this file. Put it on a disk that all of them share."
        )
    if isinstance(part, _WholeFile):
        blocks = reading.stream_datasets(part.path, part.context, pool)
    else:
        with part.path.open("rb") as stream:
            stream.seek(part.start)
            text = io.BytesIO(stream.read(part.stop - part.start))
        chunks = transcode_to_utf8(
            iter(lambda: text.read(BLOCK_BYTES), b""), str(part.path), None, part.fallback_encoding
        )
        parse_results = list(map(part.layout.try_parse, align_chunks_to_lines(chunks, str(part.path))))
        parsed_blocks = [x for x in parse_results if isinstance(x, ParsedBlock)]
        if len(parsed_blocks) < len(parse_results):
            return _PartResult([], None, [])
        for block in parsed_blocks:
            totals.add(block)
        blocks = [replace(x.data, reading=part.layout.reading) for x in parsed_blocks if len(x.data)]
    with _capture_warnings() as messages:
        return _PartResult(list(pipeline.run_task(task, predictor, blocks, pool)), totals, messages)


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Capture this thread's log warnings for the client. The user does not see a worker's log."""
    messages = list[str]()
    thread_id = threading.get_ident()
    logger = logging.getLogger("spicefast")

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread_id:
                messages.append(record.getMessage())

    logger.addHandler(collector := Collector(logging.WARNING))
    try:
        yield messages
    finally:
        logger.removeHandler(collector)
