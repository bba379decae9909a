"""Read a pipe without blocking until a full block is available."""

import select
import time
from collections.abc import Iterator
from io import BufferedReader

_PAUSE_SECONDS = 0.01


class PipeReader:
    is_paused = False

    def iter_chunks(self, file: BufferedReader, block: int) -> Iterator[bytes]:
        """Yield chunks of at least `block` bytes, or the buffered complete lines when the input pauses."""
        buffer = bytearray()
        buffered_at = 0.0
        while chunk := file.read1(block):
            buffered_at = buffered_at if buffer else time.monotonic()
            buffer += chunk
            # Slow continuous input never pauses, so the timeout runs from the oldest buffered byte.
            timeout = buffered_at + _PAUSE_SECONDS - time.monotonic()
            is_full = len(buffer) >= block
            if is_full or timeout <= 0 or not select.select([file], [], [], timeout)[0]:
                is_idle = not is_full or not select.select([file], [], [], _PAUSE_SECONDS)[0]
                # A partial line may end inside a character. In UTF-16, a line feed has a second byte.
                end = buffer.rfind(b"\n") + 1
                end += bool(end) and buffer[end : end + 1] == b"\0" and end % 2
                self.is_paused = is_idle and bool(end)
                if size := end if self.is_paused else len(buffer) * is_full:
                    yield bytes(buffer[:size])
                    del buffer[:size]
                buffered_at = time.monotonic()
        self.is_paused = False
        yield bytes(buffer)
