"""Write a known log as a random export, and check how it is read.

`python -m tests.random_exports 5000` checks 5,000 exports and prints the frequency of each outcome.
"""

import csv
import logging
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from random import Random
from typing import NamedTuple

import polars as pl

import spicefast
from tests.reading import parse_suggestions

DATES = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%d/%m/%y",
    "%Y%m%d",
]
CLOCKS = {
    60: ["%H:%M", "%I:%M %p", "%H:%M:%S"],
    1: ["%H:%M:%S", "%I:%M:%S %p"],
    0.001: ["%H:%M:%S.%f", "%H:%M:%S,%f"],
}
DAY = 86_400


class Event(NamedTuple):
    case: str
    activity: str
    position: int
    time: datetime
    start: datetime


def draw_events(rng, resolution, has_ties):
    base_time = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=rng.randrange(365))
    span = rng.choice([3, 40, 400]) * DAY
    max_wait = 4 * DAY if resolution == DAY else rng.choice([600, 8 * 3600, 3 * DAY])
    events = []
    for case in range(rng.randint(4, 25)):
        ticks = int(rng.randrange(span) / resolution)
        is_tied = False
        for position in range(1, rng.randint(3, 9)):
            # Consecutive ties would also make the start times equal.
            is_tied = has_ties and position > 1 and not is_tied and rng.random() < 0.3
            wait = 0 if is_tied else rng.randint(2, int(max_wait / resolution))
            ticks += wait
            start_ticks = ticks - (0 if is_tied else rng.randint(1, wait - 1))
            time, start = (base_time + timedelta(seconds=x * resolution) for x in (ticks, start_ticks))
            events.append(Event(f"c{case}", rng.choice("abcdefg"), position, time, start))
    return events


def draw_time_columns(rng, resolution, may_have_parts):
    """Return a function that maps a column name prefix and a time to {column name: cell}."""
    date_format = rng.choice(DATES)
    name = rng.choice(["timestamp", "time", "event_time", "created_at", "wann"])
    if resolution == DAY:
        return lambda prefix, time: {f"{prefix}date": f"{time:{date_format}}"}
    clock_format = rng.choice(CLOCKS[resolution])
    zone = timezone(timedelta(minutes=rng.choice([-480, 0, 120, 330])))
    scale = 1000 if resolution < 1 else rng.choice([1, 1000, 10**6])

    def format_parts(prefix, time):
        parts = {x: getattr(time, x) for x in ("year", "month", "day", "hour", "minute", "second")}
        return parts | ({"millisecond": time.microsecond // 1000} if resolution < 1 else {})

    def make_column_formatter(format_time):
        return lambda prefix, time: {f"{prefix}time" if prefix else name: format_time(time)}

    def format_date_and_clock(prefix, time):
        return {f"{prefix}date": f"{time:{date_format}}", f"{prefix}time": f"{time:{clock_format}}"}

    formatters = [
        make_column_formatter(lambda time: f"{time:{date_format} {clock_format}}"),
        make_column_formatter(lambda time: f"{time:{date_format} {clock_format}}"),
        make_column_formatter(lambda time: time.astimezone(zone).isoformat()),
        make_column_formatter(lambda time: round(time.timestamp() * scale)),
        make_column_formatter(
            lambda time: f"{time:%Y%m%dT%H%M%S.%f}" if resolution < 1 else f"{time:%Y%m%d%H%M%S}"
        ),
        format_date_and_clock,
        format_date_and_clock,
    ]
    return rng.choice(formatters + [format_parts] * may_have_parts)


def draw_distractors(rng, events):
    """Return up to 3 columns that must not affect the event order, with one cell per event."""
    starts = {event.case: event.time for event in reversed(events)}
    columns = {
        "amount": lambda _: round(rng.uniform(0, 500), 2),
        "quantity": lambda _: rng.randint(1, 5),
        "is_urgent": lambda _: rng.randint(0, 1),
        "resource": lambda _: rng.choice(["clerk", "robot", 'desk "2", left']),
        "duration": lambda _: f"00:{rng.randrange(60):02}:{rng.randrange(60):02}",
        "response_time": lambda _: rng.randrange(2000),
        "phone": lambda _: rng.randrange(10**9, 2 * 10**9),
        "due_date": lambda event: f"{event.time + timedelta(days=rng.randrange(30)):%Y-%m-%d}",
        "signup_date": lambda event: f"{starts[event.case] - timedelta(days=50):%Y-%m-%d}",
        "case_opened": lambda event: f"{starts[event.case]:%Y-%m-%d %H:%M:%S}",
        "exported_at": lambda _: "2026-02-20 06:00:00",
        "product_release": lambda _: f"20{rng.randint(10, 23)}-0{rng.randint(1, 9)}-2{rng.randint(0, 8)}",
        "synced_at": lambda event: (
            f"{event.time + timedelta(seconds=rng.randrange(5 * DAY)):%Y-%m-%d %H:%M:%S}"
        ),
    }
    return {name: list(map(columns[name], events)) for name in rng.sample(list(columns), rng.randint(0, 3))}


def split_rows(rng, rows, is_in_time_order):
    """Return the rows of each file. Files may overlap if `is_in_time_order`."""
    file_count = min(rng.choice([1, 1, 2, 3, 12]), len(rows) // 2)
    split_points = [0, *sorted(rng.sample(range(1, len(rows)), file_count - 1)), len(rows)]
    overlap = rng.choice([0, 0, 10]) if is_in_time_order else 0
    return [rows[max(split_points[i] - overlap, 0) : split_points[i + 1]] for i in range(file_count)]


def write_export(seed, directory):
    """Write a random export to `directory`, and return its events in their true order."""
    rng = Random(seed)
    resolution = rng.choice([DAY, 60, 1, 1, 0.001])
    tie_breaker = rng.choice([None, None, "file order", "position", "start"])
    events = draw_events(rng, resolution, has_ties=tie_breaker is not None)
    format_time_columns = draw_time_columns(rng, resolution, may_have_parts=tie_breaker != "start")
    case_name = rng.choice(["case_id", "Case ID", "session_id"])
    position_name = rng.choice(["seq", "position", "event_no", "rank"])
    distractors = draw_distractors(rng, events)
    rows = []
    for index, event in enumerate(events):
        row = {case_name: event.case, "activity": event.activity}
        row |= format_time_columns("end_" if tie_breaker == "start" else "", event.time)
        row |= format_time_columns("start_", event.start) if tie_breaker == "start" else {}
        row |= {position_name: event.position} if tie_breaker == "position" else {}
        rows.append((event.time, row | {name: cells[index] for name, cells in distractors.items()}))

    row_order = rng.choice(["case", "time", "newest first", *["shuffled"] * (tie_breaker != "file order")])
    if row_order == "shuffled":
        rng.shuffle(rows)
    elif row_order != "case":
        rows.sort(key=lambda row: row[0])
    rows = [row for _, row in (rows[::-1] if row_order == "newest first" else rows)]
    separator = rng.choice(",;\t")
    for file_index, file_rows in enumerate(split_rows(rng, rows, row_order == "time")):
        names = rng.sample(list(rows[0]), len(rows[0]))
        if rng.random() < 0.15:
            pl.DataFrame(file_rows).select(names).write_parquet(directory / f"part{file_index}.parquet")
            continue
        with (directory / f"part{file_index}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, names, delimiter=separator)
            writer.writeheader()
            writer.writerows(file_rows)
    return events


def read_exactly(directory, output, events, options):
    """Return whether converting `directory` gives `events`. Raise `DataError` if it is rejected."""
    spicefast.convert(directory, output, **options)
    table = pl.read_parquet(output).sort("case", maintain_order=True)
    if "timestamp" not in table.columns or not table["timestamp"].dtype.is_temporal():
        return False
    rows = table.with_columns(pl.col("timestamp").dt.epoch("ms")).rows()
    expected = [(x.case, x.activity, round(x.time.timestamp() * 1000)) for x in events]
    return rows == sorted(expected, key=lambda row: row[0])


def reads_as_suggested(directory, output, events, options, error, depth=3):
    for suggestion in parse_suggestions(str(error)) if depth else ():
        try:
            if read_exactly(directory, output, events, options | suggestion):
                return True
        except spicefast.DataError as next_error:
            if reads_as_suggested(directory, output, events, options | suggestion, next_error, depth - 1):
                return True
    return False


def check_export(seed):
    """Return "read", "refused", "misread", or "refused with no options that work"."""
    with tempfile.TemporaryDirectory() as temp_directory:
        (directory := Path(temp_directory, "export")).mkdir()
        output = Path(temp_directory, "log.parquet")
        events = write_export(seed, directory)
        try:
            return "read" if read_exactly(directory, output, events, {}) else "misread"
        except spicefast.DataError as error:
            has_valid_suggestion = reads_as_suggested(directory, output, events, {}, error)
            return "refused" if has_valid_suggestion else "refused with no options that work"


if __name__ == "__main__":
    logging.disable()
    for outcome, count in Counter(map(check_export, range(int(sys.argv[1])))).items():
        print(f"{outcome}: {count:,} ({count / int(sys.argv[1]):.1%})")
