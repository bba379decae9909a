"""Deterministic synthetic data for the guides."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path
from random import Random

from spicefast.benchmark.demo import SequenceGenerator
from spicefast.errors import UsageError
from spicefast.formats.lines import spice
from spicefast.options import SampleName, validate_option
from spicefast.store.files import PathLike, atomic_write

type _SampleFiles = dict[str, tuple[str, bytes]]
"""Maps each file name to its description and its content."""

_ORDER_COUNT = 600
_FIRST_ORDER_TIME = datetime(2026, 1, 5, 8)
_ORDER_INTERVAL = timedelta(hours=6)
_COLOURS = ("red", "blue", "green", "black", "white", "grey")
# Each row is a department, in the order in which people tend to buy.
_DEPARTMENTS = (
    ("tent", "mat", "stove", "lantern", "flask"),
    ("bike", "helmet", "lock", "pump", "bell"),
    ("boots", "socks", "jacket", "gloves", "hat"),
    ("kayak", "paddle", "vest", "towel", "bag"),
)


def sample(job: SampleName, folder: PathLike = ".") -> dict[Path, str]:
    """Write generated data for one of the guides. No other file is ever replaced.

    Args:
        job: The guide: "process", "clicks", "anomalies" or "paper".
        folder: Where to write. It is made if it does not exist.

    Returns:
        What each file holds, by its path.

    Example:
        >>> [path.name for path in spicefast.sample("process")]
        ['orders.csv']
    """
    if Path(folder).is_file():
        raise UsageError(f"{folder} is a file. Name a folder for the sample.")
    files = {
        Path(folder, name): file
        for name, file in _SAMPLE_GENERATORS[validate_option("job", job)](Random(0)).items()
    }
    for path, (_, content) in files.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise UsageError(f"{path} exists, and would be lost. Choose another folder.")
    for path, (_, content) in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(content)
    return {path: description for path, (description, _) in files.items()}


def _encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _generate_process_sample(rng: Random) -> _SampleFiles:
    events = []
    for order_index in range(_ORDER_COUNT):
        customer = rng.choice(["new", "regular"])
        amount = round(rng.lognormvariate(5.7, 0.8))
        time = _FIRST_ORDER_TIME + order_index * _ORDER_INTERVAL
        for activity, hours in _generate_order_events(rng, customer == "new", amount):
            time += timedelta(hours=hours * rng.lognormvariate(0, 0.3))
            events.append((time, f"A{order_index + 1},{activity},{time:%Y-%m-%d %H:%M},{customer},{amount}"))
    # The log ends one interval after the last order arrives, so some cases are still open.
    rows = (row for time, row in sorted(events) if time < _FIRST_ORDER_TIME + _ORDER_COUNT * _ORDER_INTERVAL)
    log = _encode_lines(["case,activity,time,customer,amount", *rows])
    return {"orders.csv": (f"The events of {_ORDER_COUNT} orders, some of them still open", log)}


def _generate_order_events(rng: Random, is_new: bool, amount: int) -> Iterator[tuple[str, float]]:
    """Yield each activity of one order, with the median delay before it in hours."""
    yield "receive", 0
    if amount > 500:
        yield "check credit", 20
        if rng.random() < (0.6 if is_new else 0.1):
            yield "cancel", 4
            return
    yield "invoice", 5
    while rng.random() < (0.6 if is_new else 0.1):
        yield "remind", 120
        if rng.random() < 0.2:
            yield "cancel", 72
            return
    yield from [("pay", 48), ("ship", 24), ("deliver", 60)]


def _generate_click_sample(rng: Random) -> _SampleFiles:
    def generate_visits(count: int) -> bytes:
        return _encode_lines(" ".join(_generate_visit(rng)) for _ in range(count))

    items = [
        f"{colour}-{product_name}"
        for department in _DEPARTMENTS
        for colour, product_name in product(_COLOURS, department)
    ]
    open_visits = [["red-tent", "red-mat"], ["blue-bike"], ["black-boots", "grey-socks", "grey-jacket"]]
    return {
        "visits.txt": (
            "Past visits to a shop, each a line of the items that were viewed",
            generate_visits(2000),
        ),
        "later.txt": ("Later visits, to test with", generate_visits(500)),
        "open.jsonl": (
            "Visits that are still going on",
            _encode_lines(
                json.dumps({"id": f"u{index}", "symbols": visit})
                for index, visit in enumerate(open_visits, 1)
            ),
        ),
        "stock.txt": (
            "The items in stock",
            _encode_lines(item for index, item in enumerate(items) if index % 7),
        ),
    }


def _generate_visit(rng: Random) -> Iterator[str]:
    """Yield the items of one visit. Consecutive items usually share a department and a colour."""
    department = rng.choice(_DEPARTMENTS)
    colour = rng.choice(_COLOURS)
    index = rng.randrange(2)
    for _ in range(2 + int(rng.expovariate(0.35))):
        yield f"{colour}-{department[index % len(department)]}"
        department = rng.choice(_DEPARTMENTS) if rng.random() < 0.1 else department
        colour = rng.choice(_COLOURS) if rng.random() < 0.2 else colour
        index += rng.choice([1, 1, 1, 2, -1])


def _generate_anomaly_sample(rng: Random) -> _SampleFiles:
    def generate_normal_runs(count: int) -> list[str]:
        return [" ".join(_generate_backup_run(rng)) for _ in range(count)]

    mutations: list[Callable[[str], str]] = [
        lambda run: run.replace(" verify", ""),
        lambda run: run.replace("copy", "copy disk-error", 1),
        lambda run: run.partition(" verify")[0],
        lambda run: run.replace("lock scan", "scan lock"),
    ]
    incidents = [mutations[index % len(mutations)](run) for index, run in enumerate(generate_normal_runs(40))]
    todays_runs = generate_normal_runs(100)
    todays_runs[1:8:2] = incidents[-4:]
    return {
        "normal.txt": (
            "Normal runs of a backup job, each a line of the events it logged",
            _encode_lines(generate_normal_runs(1000)),
        ),
        "today.txt": ("New runs, four of them faulty", _encode_lines(todays_runs)),
        "later-normal.txt": ("More normal runs, to test with", _encode_lines(generate_normal_runs(500))),
        "incidents.txt": ("Faulty runs, to test with", _encode_lines(incidents[:-4])),
    }


def _generate_backup_run(rng: Random) -> Iterator[str]:
    yield from ["start", "connect", *["retry"] * int(rng.expovariate(1.5)), "lock", "scan"]
    for _ in range(rng.randint(1, 4)):
        yield from ["compress", "copy"] if rng.random() < 0.3 else ["copy"]
    yield from ["verify", "unlock", "finish"]


def _generate_paper_sample(rng: Random) -> _SampleFiles:
    source = SequenceGenerator(rng.randrange(1 << 32))
    prefixes, targets, _ = source.generate_prefixes(2000)
    return {
        "spice/0.spice.train": (
            "Sequences to learn from",
            bytes(spice.dumps(source.generate_sequences(2000))),
        ),
        "spice/0.spice.prefix.public": ("Prefixes to rank", bytes(spice.dumps(prefixes))),
        "spice/0.spice.target.public": (
            "What came after each",
            _encode_lines(f"1.0 {x} 1.0" for x in targets),
        ),
    }


_SAMPLE_GENERATORS = {
    "process": _generate_process_sample,
    "clicks": _generate_click_sample,
    "anomalies": _generate_anomaly_sample,
    "paper": _generate_paper_sample,
}
