"""Split cases into sessions at gaps of inactivity."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import timedelta

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY, Clock
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError, UsageError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": SECONDS_PER_DAY}
_DURATION = re.compile(r"(\d+\.?\d*) ?(s|m|h|d)(ec|econd|in|inute|r|our|ay)?s?", re.IGNORECASE)


def format_duration(value: object) -> str:
    return (
        f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        if isinstance(value, timedelta)
        else str(value)
    )


def parse_duration(text: str, option: str) -> float:
    """Return the seconds of a duration such as 30m."""
    match = _DURATION.fullmatch(text.strip())
    if match is None or not float(match[1]) or match[0].lower().endswith("ms"):
        raise UsageError(f"{option} is {text!r}. Give a duration above 0, such as 90s, 30m, 12h or 30d.")
    return float(match[1]) * _UNIT_SECONDS[match[2].lower()]


def parse_deadline(value: object, clock: Clock | None) -> float:
    """Return a duration in the unit of a log's times. If those are plain numbers, it may be one too."""
    text = format_duration(value)
    if clock == "numbers" and re.fullmatch(r"\d+\.?\d*", text):
        return float(text)
    return parse_duration(text, "--deadline")


def split_sessions(data: Dataset, gap_seconds: float) -> Dataset:
    """Start a sequence after each wait that is longer than `gap_seconds`. Case `u` gives `u#1`, `u#2`..."""
    corpus = data.corpus
    times = corpus.times
    (timed_events,) = np.nonzero(~np.isnan(times))
    (gaps,) = np.nonzero(np.diff(times[timed_events]) > gap_seconds)
    cases_before, cases_after = (
        corpus.offsets.searchsorted(timed_events[x], "right") - 1 for x in (gaps, gaps + 1)
    )
    is_inside_case = cases_before == cases_after
    offsets = np.sort(np.concatenate([corpus.offsets, timed_events[gaps + 1][is_inside_case]]))
    session_counts = 1 + np.bincount(cases_after[is_inside_case], minlength=len(corpus))
    ids = [
        f"{name}#{number}"
        for name, count in zip(data.get_names(), session_counts.tolist(), strict=True)
        for number in range(1, count + 1)
    ]
    return replace(
        data, corpus=Corpus.unchecked(corpus.symbols, offsets, corpus.bound, corpus.columns), ids=ids
    )


class LiveSessions:
    """Gives each live event the key of its session, which is its case and a serial number."""

    def __init__(self, gap_seconds: float) -> None:
        self._gap_seconds = gap_seconds
        self._latest: dict[Hashable, tuple[int, float]] = {}
        """Each case's current serial number, and the time of its latest event."""

    def assign_keys(
        self, cases: Sequence[Hashable], times: Sequence[float]
    ) -> tuple[list[Hashable], list[Hashable]]:
        """Return each event's key, and the keys of the sessions that have ended."""
        keys: list[Hashable] = []
        ended: list[Hashable] = []
        for case, time in zip(cases, times, strict=True):
            if case != case:
                raise DataError("NaN cannot be a case's id. Drop or rename it.")
            number, latest_time = self._latest.get(case, (0, math.nan))
            if time - latest_time > self._gap_seconds:
                ended.append((case, number))
                number += 1
            # A late event, or one with no time, does not move the session's end.
            self._latest[case] = (
                number,
                time if time > latest_time or math.isnan(latest_time) else latest_time,
            )
            keys.append((case, number))
        return keys, ended

    def get_key(self, case: Hashable) -> Hashable:
        return case, self._latest.get(case, (0,))[0]

    def forget_session(self, key: tuple[Hashable, int]) -> None:
        if self.get_key(key[0]) == key:
            self._latest.pop(key[0], None)
