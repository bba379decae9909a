"""The time budget of a training run, which expires after a number of seconds or at Ctrl-C."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_log = logging.getLogger(__name__)
# `reserve_seconds` leaves at least this fraction of the remaining time, however much is reserved.
_MIN_UNRESERVED_FRACTION = 0.25


@dataclass
class _RunState:
    """The state shared by all the budgets of one training run."""

    is_interrupted: bool = False
    is_out_of_time: bool = False


class Budget:
    """A time limit that starts when it is created. A stage's unused time goes to the stages after it."""

    def __init__(self, seconds: float = math.inf, run_state: _RunState | None = None) -> None:
        self._start_time = time.monotonic()
        self._total_seconds = max(seconds, 1e-9)
        self._run_state = run_state or _RunState()

    @property
    def remaining_seconds(self) -> float:
        """Ctrl-C does not change this value."""
        return self._total_seconds - (time.monotonic() - self._start_time)

    @property
    def spent_fraction(self) -> float:
        """With no time limit this stays 0, so runs are reproducible."""
        if self._run_state.is_interrupted:
            return 1
        return min((time.monotonic() - self._start_time) / self._total_seconds, 1)

    @property
    def stop_reason(self) -> str | None:
        """Why any stage of the run stopped early, or None."""
        if self._run_state.is_interrupted:
            return "Ctrl-C"
        return "budget" if self._run_state.is_out_of_time else None

    def has_time_for(self, seconds: float) -> bool:
        """Whether a step of `seconds` fits. If not, `stop_reason` is set, and the caller must skip it."""
        has_time = self.remaining_seconds > seconds
        self._run_state.is_out_of_time |= not has_time
        return has_time and not self._run_state.is_interrupted

    def is_expired(self) -> bool:
        return not self.has_time_for(0)

    def allot_seconds(self, seconds: float) -> "Budget":
        """Return a budget of the same run that starts now."""
        return Budget(seconds, self._run_state)

    def allot_fraction(self, fraction: float) -> "Budget":
        """Return a budget with `fraction` of the remaining time."""
        return self.allot_seconds(self.remaining_seconds * fraction)

    def reserve_seconds(self, seconds: float) -> "Budget":
        """Return a budget that leaves `seconds` for the work that follows it."""
        remaining_seconds = self.remaining_seconds
        return self.allot_seconds(
            max(remaining_seconds - seconds, remaining_seconds * _MIN_UNRESERVED_FRACTION)
        )

    def extend_to_fraction(self, fraction: float) -> "Budget":
        """Return a budget with the remaining time, but at least `fraction` of the total."""
        return self.allot_seconds(max(self.remaining_seconds, self._total_seconds * fraction))

    @contextmanager
    def expire_on_sigint(self) -> Iterator[None]:
        """Make the first Ctrl-C expire every budget of the run. A second one interrupts as usual."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle_sigint(*_: object) -> None:
            signal.signal(signal.SIGINT, previous_handler)
            self._run_state.is_interrupted = True
            _log.warning("Finishing with the best so far. Ctrl-C again to abandon it.")

        previous_handler = signal.signal(signal.SIGINT, handle_sigint)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous_handler)
