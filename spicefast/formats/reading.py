"""Read any supported input: files of any format, directories, a data frame or lists."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from spicefast.data.columns import warn_missing_column
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset, Sequences
from spicefast.data.sessions import parse_duration, split_sessions
from spicefast.data.targets import spread_target
from spicefast.errors import DataError, UsageError
from spicefast.formats import refused
from spicefast.formats.context import ReadContext
from spicefast.formats.lines.blocks import LineFormat
from spicefast.formats.paths import are_paths, list_files_with_partitions
from spicefast.formats.registry import FORMATS, import_format_module
from spicefast.formats.source import Source
from spicefast.formats.tables.columns import UnknownColumnsError
from spicefast.formats.tables.suggestions import add_suggestion
from spicefast.formats.tables.table_source import TableSource
from spicefast.formats.targets import find_target
from spicefast.parallel.forks import require_polars
from spicefast.parallel.threads import Pool
from spicefast.store.files import PathLike

type Data = PathLike | Sequences | Any
type OpenedInput = LineFormat | Iterable[TableSource | Dataset]
"""What a format's `read_dataset` returns. No more than the head of the file has been read yet."""

_COLUMN_OPTIONS = {"case", "activity", "time", "dates", "sequence", "use"}
_BINARY_FORMATS = ("parquet", "xlsx")
# These suffixes are used for several layouts, so detection by content takes precedence.
_AMBIGUOUS_SUFFIX_FORMATS = ("csv", "tsv", "jsonl")
# These formats describe a table's rows, independently of the file format that stores the table.
_ROW_LAYOUTS = ("wide", "chars")


def read_dataset(data: Data, context: ReadContext, threads: int | None = None) -> Dataset:
    with Pool(threads) as pool:
        return Dataset.concatenate(stream_datasets(data, context, pool))


def stream_datasets(data: Data, context: ReadContext, pool: Pool) -> Iterator[Dataset]:
    """Yield the sequences in order: in blocks if each has its own line or row, else one dataset per log."""
    try:
        for part in _read_datasets(data, context, pool):
            yield _apply_session_gap(part, context)
    except UnknownColumnsError as error:
        raise add_suggestion(error, context) from None


def _apply_session_gap(data: Dataset, context: ReadContext) -> Dataset:
    """A model's `session_gap` applies to any log with times that is not already split into sessions."""
    gap = context.session_gap
    if gap is None or "session_gap" in data.reading:
        return data
    if data.schema.clock is None:
        if "session_gap" in context.options:
            raise UsageError("--session-gap needs an event log with times, and this data has none.")
        return data
    if context.target is not None:
        data = spread_target(data, find_target(data, context.target))
    sessions = split_sessions(data, parse_duration(gap, "session_gap"))
    return replace(sessions, reading={**data.reading, "session_gap": gap})


def _read_datasets(data: Data, context: ReadContext, pool: Pool) -> Iterator[Dataset]:
    events = None
    for part in _open_inputs(data, context, pool):
        if isinstance(part, TableSource) and part.holds_events(context):
            require_polars()
            from spicefast.formats.tables.events import EventLogBuilder

            # A case may span consecutive tables, as in a log that is partitioned by day.
            if events is None or events.has_seen_no_rows:
                events = EventLogBuilder(part, context)
            events.add(part)
            continue
        if events is not None:
            yield events.finish()
            events = None
        if isinstance(part, TableSource):
            require_polars()
            from spicefast.formats.tables import rows

            if "use" in context.options:
                raise UsageError(f"{part.name} has a sequence in each row, not an event. Leave out --use.")
            yield from rows.read_row_sequences(part, context)
        else:
            yield part
    if events is not None:
        yield events.finish()


def _open_inputs(data: Data, context: ReadContext, pool: Pool) -> Iterator[TableSource | Dataset]:
    if not are_paths(data):
        yield _open_in_memory_data(data, context)
    for path, partitions in list_files_with_partitions(data):
        source = open_source(path, context)
        while (
            source.is_paused() and not _is_certainly_line_format(source, context) and source.lengthen_head()
        ):
            pass
        reader = open_format(source, context)
        for part in reader.stream(source, pool) if isinstance(reader, LineFormat) else reader:
            yield part.with_constants(partitions) if isinstance(part, TableSource) else part


def open_source(path: PathLike, context: ReadContext) -> Source:
    return Source(
        path, context.options.get("encoding"), context.fallback_encoding, context.is_live, context.block_bytes
    )


def _is_certainly_line_format(source: Source, context: ReadContext) -> bool:
    """Whether a paused pipe's partial input is certainly sequences, and not the first rows of a table."""
    try:
        format_name = _detect_format(source, context)
        if not FORMATS[format_name].module.startswith("lines."):
            return False
        reader = open_format(source, context)
    except DataError:
        return False
    if not isinstance(reader, LineFormat):
        return False
    parsed = reader.try_parse(next(source.peek_blocks())[reader.header.size if reader.header else 0 :])
    if isinstance(parsed, str) or not len(parsed.data):
        return False
    is_expected = format_name in ("jsonl", context.options.get("format"), context.saved_layout.get("format"))
    return (
        is_expected
        or context.compute_known_fraction(next(iter(parsed.data.slice(-1, len(parsed.data))))) > 0.5
    )


def open_format(source: Source, context: ReadContext) -> OpenedInput:
    format_name = _detect_format(source, context)
    reader: OpenedInput = import_format_module(format_name).read(source, context)
    if isinstance(reader, LineFormat) or not FORMATS[format_name].may_hold_table:
        supported_options = reader.supported_options if isinstance(reader, LineFormat) else set()
        if unsupported_options := sorted(_COLUMN_OPTIONS & context.options.keys() - supported_options):
            raise UsageError(
                f"{source.name} is read as {format_name}, which has no columns. "
                f"Leave out --{unsupported_options[0]}."
            )
    is_guessed = format_name not in (context.options.get("format"), source.named_format, "lines", "jsonl")
    if isinstance(reader, LineFormat) and is_guessed:
        return replace(reader, error_hint=f" If this is not a {format_name} file, give --format.")
    return reader


def _detect_format(source: Source, context: ReadContext) -> str:
    requested_format = context.options.get("format")
    if requested_format in _BINARY_FORMATS:
        return requested_format
    for format_name in _BINARY_FORMATS if requested_format in (None, *_ROW_LAYOUTS) else ():
        if import_format_module(format_name).can_read(source, context):
            return format_name
    refused.check_bytes(source)
    if source.is_small and not source.head.strip(b"\r\n" if requested_format == "chars" else None):
        raise DataError(f"{source.name}: the file is empty. Add at least one sequence.")
    if requested_format is not None:
        return requested_format
    refused.check_text(source)
    if source.named_format is not None and source.named_format not in _AMBIGUOUS_SUFFIX_FORMATS:
        return source.named_format
    return next(
        format_name for format_name in FORMATS if import_format_module(format_name).can_read(source, context)
    )


def _open_in_memory_data(data: Any, context: ReadContext) -> TableSource | Dataset:
    if _is_frame(data):
        require_polars()
        from spicefast.formats.tables import frames

        return frames.open_frame(data, context)
    if options := context.options.keys() - {"session_gap"}:
        raise UsageError(f"{min(options)} is an option for files and data frames. Leave it out.")
    if isinstance(data, Dataset) and context.vocabulary is not None:
        return _select_model_attributes(data, context)
    # A pandas Series of lists, as from `groupby`, has the ids in its index.
    has_named_index = getattr(getattr(data, "index", None), "name", None) is not None
    return (
        replace(Dataset.from_sequences(data), ids=list(data.index))
        if has_named_index
        else Dataset.from_sequences(data)
    )


def _is_frame(data: Any) -> bool:
    """Inspect the type, so that no library is imported and no lazy frame is resolved."""
    return hasattr(type(data), "columns") and not isinstance(data, Corpus)


def _select_model_attributes(data: Dataset, context: ReadContext) -> Dataset:
    names = context.saved_layout.get("use", [])
    for name in names:
        if data.schema.clock and name not in (*data.schema.attributes, context.target):
            warn_missing_column("The Dataset", name)
    return data.with_attributes(names)
