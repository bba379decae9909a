"""Interleave the timings of several candidates, because hardware speed drifts."""

import statistics

from benchmarks.workloads import measure_seconds


def time_interleaved(candidates, item_count, round_count=5):
    """Print each candidate's rate. Return the first one's rate, and its median speedup over each."""
    for function in candidates.values():
        function()
    times = {name: [] for name in candidates}
    for _ in range(round_count):
        for name, function in candidates.items():
            times[name].append(measure_seconds(function))
    first_name, first_times = next(iter(times.items()))
    speedups = {}
    for name, samples in times.items():
        speedups[name] = statistics.median(x / first for x, first in zip(samples, first_times, strict=True))
        comparison = "" if name == first_name else f"; {first_name} is {speedups[name]:.2f}x"
        print(f"{name}: {item_count / statistics.median(samples):,.0f} a second{comparison}")
    return item_count / statistics.median(first_times), speedups


def report_goal(goal, is_met):
    print(f"Goal on an H100, {goal}: {'met' if is_met else 'MISSED'}")
