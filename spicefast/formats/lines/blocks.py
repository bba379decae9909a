"""Shared code for formats with one sequence per line: block parsing, and locating an invalid line."""

import logging
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.formats.source import NOT_UTF8_MESSAGE, Source
from spicefast.formatting import format_count
from spicefast.parallel.threads import Pool

_log = logging.getLogger(__name__)


class InvalidLineError(Exception):
    """A line of a block is malformed. The message is accurate only if the block is a single line."""


class ParsedBlock(NamedTuple):
    data: Dataset
    line_feeds: int
    left_out: int = 0
    """The number of lines that the header counts but that yield no sequence."""
    notice: str | None = None


class Header(NamedTuple):
    sequences: int
    alphabet: int
    line: int
    size: int
    """The byte offset of the end of the header line."""


@dataclass(frozen=True)
class LineFormat:
    """The parser for one file. It is picklable."""

    reading: Mapping[str, Any]
    parse: Callable[[bytes], ParsedBlock]
    header: Header | None = None
    error_hint: str = ""
    """Appended to every error message."""
    supported_options: Set[str] = frozenset()
    """The column options that the format supports."""

    def stream(self, source: Source, pool: Pool) -> Iterator[Dataset]:
        """Yield the file's sequences in order, a block at a time."""
        line_number, header_bytes = (self.header.line + 1, self.header.size) if self.header else (1, 0)
        # Each block is held until the next is parsed, so that a small invalid file yields nothing.
        totals = BlockTotals()
        pending = None
        pool.is_paused = source.is_paused
        for block, parsed in pool.map(
            lambda block: (block, self.try_parse(block)), source.iter_blocks(header_bytes)
        ):
            if not isinstance(parsed, ParsedBlock):
                raise self._locate_error(block, source.name, line_number)
            line_number += parsed.line_feeds or block.count(b"\r")
            totals.add(parsed)
            if len(parsed.data):
                if pending is not None:
                    yield pending
                pending = replace(parsed.data, reading=self.reading)
            if pending is not None and source.is_paused():
                yield pending
                pending = None
        self.finish(source.name, totals)
        if pending is not None:
            yield pending

    def finish(self, name: str, totals: "BlockTotals") -> None:
        count = totals.sequences + totals.left_out
        if self.header and count != self.header.sequences:
            remedy = (
                "Copy it again if it was cut short, or correct"
                if count < self.header.sequences
                else "Correct"
            )
            # No thousands separators, to match the header.
            declared_count = format_count(self.header.sequences, "sequence").replace(",", "")
            raise DataError(
                f"{name}, line {self.header.line}: the header promises {declared_count} and "
                f"the file has {count}. {remedy} the header.{self.error_hint}"
            )
        for notice in totals.notices:
            _log.warning("%s: %s", name, notice.format(count=totals.left_out, s="s" * (totals.left_out != 1)))
        if not totals.sequences:
            raise DataError(f"{name}: the file has no sequences. Add at least one.")

    def try_parse(self, block: bytes) -> ParsedBlock | str:
        """Return the parsed `block`, or an error message."""
        try:
            parsed = self.parse(block)
            return parsed._replace(data=parsed.data.normalize_labels())
        except (InvalidLineError, DataError) as error:
            return str(error)
        except UnicodeError:
            return NOT_UTF8_MESSAGE

    def _locate_error(self, block: bytes, source_name: str, line_number: int) -> DataError:
        lines = block.splitlines(keepends=True)
        error_message = self.try_parse(block)
        while len(lines) > 1:
            half = len(lines) // 2
            if isinstance(result := self.try_parse(b"".join(lines[:half])), str):
                lines = lines[:half]
                error_message = result
            elif isinstance(result := self.try_parse(b"".join(lines[half:])), str):
                lines = lines[half:]
                error_message = result
                line_number = line_number + half
            else:
                break
        return DataError(f"{source_name}, line {line_number}: {error_message}{self.error_hint}")


class BlockTotals:
    """Counts and warnings accumulated over a file's blocks."""

    def __init__(self) -> None:
        self.sequences = self.left_out = 0
        self.notices: set[str] = set()

    def add(self, parsed: ParsedBlock) -> None:
        self.sequences += len(parsed.data)
        self.left_out += parsed.left_out
        self.notices.update([parsed.notice] if parsed.notice else [])

    def merge(self, other: "BlockTotals") -> None:
        self.sequences += other.sequences
        self.left_out += other.left_out
        self.notices |= other.notices
