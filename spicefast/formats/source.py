"""Input as UTF-8 in blocks of whole lines, from a file or standard input, gzipped or not."""

import codecs
import gzip
import logging
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import cast

from spicefast.errors import DataError
from spicefast.formats.pipe import PipeReader
from spicefast.formats.registry import infer_format_from_path
from spicefast.store.files import PathLike

_log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 19
MAX_LINE_LENGTH = 1 << 28
# Decompression bomb limit: beyond this many output bytes, the expansion ratio may not exceed `MAX_EXPANSION`.
MAX_UNCHECKED_BYTES = 1 << 27
MAX_EXPANSION = 500
GZIP_MAGIC = b"\x1f\x8b"
NOT_UTF8_MESSAGE = "this is not UTF-8 text. Name the file's encoding with --encoding."
_HEAD_BYTES = 1 << 16
_MAX_QUOTED_LENGTH = 32
_UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# The start of UTF-16 text, or else the line from the first byte that is not ASCII.
_NOT_ASCII = re.compile(rb"(?s)\A.?\0.{0,999}|[\x80-\xff][^\r\n]{0,400}[\r\n]?")
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']((?!utf)[\w-]+)""", re.IGNORECASE)


def get_display_name(path: PathLike) -> str:
    return "standard input" if path == "-" else str(path)


class Source:
    """An input that supports peeking at its start. It can be consumed once, as either bytes or text."""

    def __init__(
        self,
        path: PathLike,
        encoding: str | None = None,
        fallback_encoding: str | None = None,
        live: bool = False,
        block_bytes: int | None = None,
    ) -> None:
        """With no `encoding`, text is UTF-8, UTF-16, or else `fallback_encoding`, by default Windows-1252.

        A `live` source does not block on a pipe that has paused at the end of a line.
        """
        self.path = path
        self.name = get_display_name(path)
        self.named_format = infer_format_from_path(path)
        """The format that the file name indicates, or None."""
        self._pipe = PipeReader() if live else None
        self.encoding = encoding
        self.fallback_encoding = fallback_encoding
        self._raw_chunks = read_raw_chunks(path, self._pipe, block_bytes or BLOCK_BYTES)
        self.start = _read_at_least(self._raw_chunks, _HEAD_BYTES, self.is_paused)
        """The first bytes of the input, before decoding."""
        if encoding is None and (xml_declaration := _XML_ENCODING.match(self.start)):
            self.encoding = xml_declaration[1].decode()

    def is_paused(self) -> bool:
        """Whether all available input has been read from a pipe that is still open."""
        return self._pipe is not None and self._pipe.is_paused

    def lengthen_head(self) -> bool:
        """If `head` is short only because the input paused, wait for more input and return True."""
        if len(self.head) >= _HEAD_BYTES - 3 or not self.is_paused():
            return False
        self._buffered_chunks[:] = [
            b"".join(
                [*self._buffered_chunks, _read_at_least(self._decoded_chunks, _HEAD_BYTES, self.is_paused)]
            )
        ]
        for name in "head", "lines":
            self.__dict__.pop(name, None)
        return True

    def read_bytes(self) -> bytes:
        return b"".join([self.start, *self._raw_chunks])

    @cached_property
    def _decoded_chunks(self) -> Iterator[bytes]:
        return transcode_to_utf8(
            chain([self.start], self._raw_chunks),
            self.name,
            self.encoding,
            self.fallback_encoding,
            self.is_paused,
        )

    @cached_property
    def _buffered_chunks(self) -> list[bytes]:
        return [
            _read_at_least(self._decoded_chunks, _HEAD_BYTES, self.is_paused).removeprefix(codecs.BOM_UTF8)
        ]

    @cached_property
    def head(self) -> bytes:
        return self._buffered_chunks[0][: _HEAD_BYTES - 3]

    @property
    def is_small(self) -> bool:
        """Whether `head` contains the entire input."""
        return len(self._buffered_chunks[0]) < _HEAD_BYTES - 3 and not self.is_paused()

    @cached_property
    def lines(self) -> list[bytes]:
        """The lines of `head`, with their line endings."""
        lines = self.head.splitlines(keepends=True)
        return lines if len(self.head) < _HEAD_BYTES - 3 or len(lines) == 1 else lines[:-1]

    def peek_blocks(self) -> Iterator[bytes]:
        """Peek at blocks of lines, also beyond `head`. They stay buffered, so reading yields them again."""

        def read_and_buffer() -> Iterator[bytes]:
            yield from self._buffered_chunks[:]
            for chunk in self._decoded_chunks:
                self._buffered_chunks.append(chunk)
                yield chunk

        return align_chunks_to_lines(read_and_buffer(), self.name)

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the text in chunks with arbitrary boundaries."""
        return chain(self._buffered_chunks, self._decoded_chunks)

    def iter_blocks(self, skip: int = 0) -> Iterator[bytes]:
        """Yield the text in blocks of complete lines, omitting the first `skip` bytes."""
        for block in align_chunks_to_lines(self.iter_chunks(), self.name):
            if skip < len(block):
                yield _remove_boms(block[skip:])
            skip = max(skip - len(block), 0)


def _remove_boms(block: bytes) -> bytes:
    """Concatenated files may each have started with a byte order mark."""
    bom = codecs.BOM_UTF8
    # Fast path: a single-byte search is much faster, and rarely matches.
    return block.removeprefix(bom).replace(b"\n" + bom, b"\n") if bom[:1] in block else block


def _read_at_least(chunks: Iterator[bytes], min_size: int, is_paused: Callable[[], bool]) -> bytes:
    """Concatenate `chunks` until there are `min_size` bytes, or the input ends or pauses."""
    buffer = b""
    while (
        len(buffer) < min_size and not (buffer and is_paused()) and (chunk := next(chunks, None)) is not None
    ):
        buffer += chunk
    return buffer


def read_raw_chunks(path: PathLike, pipe: PipeReader | None, block_bytes: int) -> Iterator[bytes]:
    name = get_display_name(path)
    with ExitStack() as stack:
        file = (
            cast(BufferedReader, sys.stdin.buffer)
            if path == "-"
            else stack.enter_context(Path(path).open("rb"))
        )
        if not file.peek(2).startswith(GZIP_MAGIC):
            # On Windows, `select` does not support pipes, so a read cannot time out.
            if pipe is not None and os.name == "posix" and not file.seekable():
                yield from pipe.iter_chunks(file, block_bytes)
            else:
                yield from iter(lambda: file.read(block_bytes), b"")
            return
        stream = gzip.GzipFile(fileobj=(compressed := _CountingReader(file)))
        try:
            while chunk := stream.read(block_bytes):
                check_expansion(stream.tell(), compressed.size, name)
                yield chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{name}: the gzip data is damaged or cut short. Copy the file again.") from error


class _CountingReader:
    """Counts the bytes read, because a pipe does not support `tell`."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self.size = 0

    def read(self, size: int, /) -> bytes:
        self.size += len(data := self._file.read(size))
        return data

    def seek(self, offset: int, /) -> int:
        return self._file.seek(offset)


def check_expansion(size: int, compressed_size: int, source_name: str) -> None:
    if size > max(MAX_UNCHECKED_BYTES, MAX_EXPANSION * compressed_size):
        raise DataError(
            f"{source_name} expands to over {MAX_EXPANSION} times its size. If it is sound, unpack it first."
        )


def transcode_to_utf8(
    chunks: Iterator[bytes],
    source_name: str,
    encoding: str | None,
    fallback_encoding: str | None,
    is_paused: Callable[[], bool] = bool,
) -> Iterator[bytes]:
    """Detection is deferred to the first non-ASCII byte, since UTF-8 and Windows encodings agree on ASCII."""
    chunk = b""
    if encoding is None:
        for chunk in chunks:
            if not chunk.isascii() or b"\0" in chunk[:2]:
                break
            yield chunk
        else:
            return
        import chardet

        chunk += b"" if is_paused() else _read_at_least(chunks, _HEAD_BYTES, is_paused)
        sample = next(_NOT_ASCII.finditer(chunk))[0]
        encoding = (
            chardet.detect(
                sample,
                include_encodings=[*_UNICODE_ENCODINGS, fallback_encoding or "cp1252"],
                no_match_encoding="utf-8",
            )["encoding"]
            or "utf-8"
        )
        # Windows-1252 decodes nearly any bytes, but real text rarely has 4 non-ASCII bytes in a row.
        if encoding == "Windows-1252" and re.search(rb"[\x80-\xff]{4}", chunk):
            raise DataError(
                f"{source_name} is not UTF-8 or Windows-1252 text. Name its encoding with --encoding."
            )
        if not encoding.lower().startswith("utf"):
            _log.info("%s is read as %s. If that is wrong, give --encoding.", source_name, encoding)
    try:
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            yield from chain([chunk], chunks)
        else:
            yield from map(str.encode, codecs.iterdecode(chain([chunk], chunks), encoding))
    except (UnicodeError, LookupError, TypeError):
        raise DataError(
            f"{source_name} is not all {encoding} text. Name its encoding with --encoding."
        ) from None


def align_chunks_to_lines(chunks: Iterable[bytes], source_name: str) -> Iterator[bytes]:
    pending: list[bytes] = []
    size = 0
    for chunk in chunks:
        # A trailing CR stays pending, because its LF may start the next chunk.
        line_end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if line_end:
            yield b"".join([*pending, memoryview(chunk)[:line_end]])
            pending = []
            size = 0
        elif (size := size + len(chunk)) > MAX_LINE_LENGTH:
            raise DataError(
                f"{source_name}: a line is over {MAX_LINE_LENGTH >> 20} MB long. Split that sequence."
            )
        pending.append(chunk[line_end:])
    if last_line := b"".join(pending):
        yield last_line + b"\n"


def read_numbered_lines(path: PathLike) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the line number and the fields of each non-empty line. A `#` starts a comment."""
    lines = (line for block in Source(path).iter_blocks() for line in block.splitlines())
    for line_number, line in enumerate(lines, 1):
        if fields := line.partition(b"#")[0].split():
            yield line_number, fields


def quote_excerpt(field: bytes | str) -> str:
    """Quote `field` for a message, truncated and with control characters escaped."""
    excerpt = field[:_MAX_QUOTED_LENGTH]
    return repr(excerpt if isinstance(excerpt, str) else excerpt.decode(errors="replace")) + "..." * (
        len(field) > _MAX_QUOTED_LENGTH
    )
