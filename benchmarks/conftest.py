"""Interleave timings of spicefast and a peer, because CPU speed drifts, and report the median ratio."""

import os
import statistics
import time
from functools import partial
from pathlib import Path

import pytest

REPORT_LINES = []
LOG_PATH = Path(__file__).parent.parent / ".benchmarks/figures.txt"


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=1, help="cores for spicefast and for each threaded peer")


def pytest_configure(config):
    threads = config.getoption("threads")
    for name in "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS":
        os.environ[name] = str(threads)
    is_parallel = config.getoption("numprocesses", None) or hasattr(config, "workerinput")
    # lmplz has no option for its threads. Every child process inherits this.
    if hasattr(os, "sched_setaffinity") and not is_parallel:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def pytest_collection_modifyitems(items):
    """Schedule the longest tests first, to balance the load across workers."""
    items.sort(key=lambda item: item.originalname != "test_five_folds")


def pytest_runtest_logreport(report):
    """Append each result immediately, so that a long run can be monitored and a crash loses nothing."""
    if report.when == "call" and "PYTEST_XDIST_WORKER" not in os.environ:
        name = report.nodeid.partition("::test_")[2]
        lines = [f"{name:<44} {text}" for _, text in report.user_properties]
        REPORT_LINES.extend(lines)
        LOG_PATH.parent.mkdir(exist_ok=True)
        with LOG_PATH.open("a") as log:
            log.writelines(f"{line}\n" for line in lines)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"beside the peers, with --threads {config.getoption('threads')}")
    for line in REPORT_LINES:
        terminalreporter.line(line)


@pytest.fixture(scope="session")
def threads(request):
    return request.config.getoption("threads")


@pytest.fixture(scope="session")
def data_directory():
    if "SPICEFAST_DATA" not in os.environ:
        pytest.skip("SPICEFAST_DATA does not name the data directory")
    return Path(os.environ["SPICEFAST_DATA"])


@pytest.fixture(scope="session")
def get_training_file(data_directory):
    """Return a function that maps a SPiCe problem number to its training file."""
    # NumPy must not load before `pytest_configure` has set its threads.
    from benchmarks.workloads import find_training_file

    return partial(find_training_file, data_directory)


@pytest.fixture
def report(record_property):
    return partial(record_property, "figure")


@pytest.fixture
def compare_speed(benchmark, report):
    def compare_speed(ours, peer, name, goal, item_count, peer_item_count=None, rounds=5, other_peers=()):
        """Report the speedup of `ours` over `peer`, and return the result of `ours`.

        A slow peer may process only `peer_item_count` items. A peer that returns a float reports its own
        duration in seconds. `other_peers` maps names to more peers, for which the goal is a speedup of 2.
        """
        peers = {name: peer, **dict(other_peers)}
        peer_seconds = {name: [] for name in peers}

        def time_peers():
            for name, peer in peers.items():
                start_time = time.perf_counter()
                result = peer()
                seconds = result if isinstance(result, float) else time.perf_counter() - start_time
                peer_seconds[name].append(seconds * item_count / (peer_item_count or item_count))

        ours()
        result = benchmark.pedantic(ours, setup=time_peers, rounds=rounds)
        our_seconds = benchmark.stats.stats.data
        rate = item_count / statistics.median(our_seconds)
        for peer_name, seconds in peer_seconds.items():
            ratio = statistics.median(
                peer_time / our_time for peer_time, our_time in zip(seconds, our_seconds, strict=True)
            )
            benchmark.extra_info[peer_name] = ratio
            peer_goal = goal if peer_name == name else goal and 2
            verdict = (
                ""
                if peer_goal is None
                else f" (goal {peer_goal}x, {'met' if ratio >= peer_goal else 'MISSED'})"
            )
            report(f"{rate:>14,.0f} /s {ratio:8.{1 if ratio > 3 else 3}f}x {peer_name}{verdict}")
        return result

    return compare_speed
