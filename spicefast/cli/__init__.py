"""The command-line interface. It parses arguments, calls the Python API and prints the results."""

import atexit
import gc
import io
import logging
import signal
import sys
from typing import NoReturn

from spicefast.cli.commands import app
from spicefast.cli.output import NoticeFormatter
from spicefast.errors import SpicefastError, UsageError

_log = logging.getLogger("spicefast")


def main() -> None:
    # Garbage collection of module objects, during import and at exit, would take a third of a short run.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_gc)
    # The encoding of a pipe on Windows, or in the C locale, cannot represent every label.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(NoticeFormatter())
    _log.handlers = [handler]
    _log.setLevel(logging.INFO)
    # Raise SystemExit on SIGTERM, so that cleanup handlers delete partially written output.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(prog_name="spicefast")
    except SpicefastError as error:
        _exit_with_error(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        hint = (
            "Check the path."
            if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
            else ""
        )
        _exit_with_error(
            f"{path_prefix}{error.strerror or error}. {hint or 'Check the permissions and the free space.'}",
            1,
        )
    except MemoryError:
        _exit_with_error("Out of memory. Use less data or a smaller model.", 1)


def _skip_final_gc() -> None:
    # After gc.freeze(), Triton (imported by PyTorch) would print long, spurious leak reports.
    if "triton" not in sys.modules:
        gc.freeze()


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    _log.error("Error: %s", message)
    sys.exit(exit_code)
