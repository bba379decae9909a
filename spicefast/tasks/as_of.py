"""The as-of time of a task. An open case's silence is the time from its last event to the as-of time."""

import logging
from datetime import date
from typing import Literal, NamedTuple

import numpy as np

from spicefast.data.cases import has_times
from spicefast.data.dataset import Dataset
from spicefast.data.silence import find_export_time
from spicefast.errors import UsageError
from spicefast.formats.parsing.event_times import OptionTime, read_option_time
from spicefast.formatting import format_count
from spicefast.predictors.waits import WaitTable

_log = logging.getLogger(__name__)

type Timestamp = date | str | float | None
"""The `as_of` that a user gives."""


class Silence(NamedTuple):
    """How a task conditions on the silence of open cases. The default ignores silence."""

    waits: WaitTable | None = None
    as_of: OptionTime | Literal["export", "last-event"] = "last-event"

    @property
    def is_used(self) -> bool:
        return self.waits is not None and self.as_of != "last-event"

    def resolve_time(self, log: Dataset) -> float:
        """Return the as-of time in seconds, or NaN to ignore silence. `log` must be a whole log."""
        if not (self.waits and self.is_used and len(log.corpus.symbols)):
            return np.nan
        has_same_unit = log.schema.has_dates == self.waits.has_dates
        if not isinstance(self.as_of, OptionTime):
            if not (has_same_unit and has_times(log.corpus)):
                return np.nan
            export_time = find_export_time(log.corpus.times)
            _log.info(
                "Cases count as silent up to %s, the end of the log.", log.schema.format_time(export_time)
            )
            return export_time
        seconds = self.as_of.get_seconds(log.schema.clock)
        if not has_same_unit:
            expected = "dates" if self.waits.has_dates else "plain numbers"
            raise UsageError(f"--as-of needs a log whose times are {expected}, as they were in training.")
        if later_count := int(np.count_nonzero(log.corpus.times > seconds)):
            _log.warning(
                "The log has %s after --as-of, which the model reads too.", format_count(later_count, "event")
            )
        return seconds


NO_SILENCE = Silence()


def build_default_silence(waits: WaitTable | None, is_enabled: bool) -> Silence:
    return Silence(waits, "export" if is_enabled and waits and waits.has_shared_clock else "last-event")


def build_silence(as_of: Timestamp, waits: WaitTable | None, date_format: str | None) -> Silence:
    """`date_format` is the log's date format, which is also used to parse `as_of`."""
    if isinstance(as_of, str) and as_of.strip().lower() == "last-event":
        return Silence(waits, "last-event")
    if waits is None:
        raise UsageError(
            f"--as-of is {as_of!r}, but this model has not learned how long cases wait. "
            "Train it again on a log with times, or leave the option out."
        )
    return Silence(waits, read_option_time(as_of, date_format, "--as-of"))
