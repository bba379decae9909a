"""The ground truth for each prefix of a log, and the report statistics that are computed from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.cases import compute_time_targets
from spicefast.data.columns import to_datetime64
from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast_kernels import Array

_MAX_ACTIVITIES = 100
_PERIOD_COUNT = 12
# A larger process map would be illegible.
_MAX_MAP_NODES = 18
_MAX_MAP_EDGES = 32
# To be drawn, an edge needs these fractions of its source's outgoing count and of the highest edge count.
_MIN_FRACTION_OF_SOURCE = 0.04
_MIN_FRACTION_OF_MAX = 0.02


class GroundTruth(NamedTuple):
    """Arrays with a row for each prefix. The empty prefix's `last` is the boundary."""

    last_symbols: Array
    targets: Array
    length: Array
    time: Array
    wait: Array
    remaining: Array
    """NaN once the case has ended, and throughout one that is open."""

    @classmethod
    def from_corpus(cls, corpus: Corpus, boundary: int, is_open: bool = False) -> "GroundTruth":
        targets = build_targets(corpus, boundary)
        (time, wait, remaining) = compute_time_targets(corpus)
        remaining[(targets == boundary) | is_open] = np.nan
        return cls(
            np.roll(targets, 1),
            targets,
            compute_prefix_lengths(corpus, zero_prefix_lengths(corpus)),
            time,
            wait,
            remaining,
        )

    @classmethod
    def concatenate(cls, parts: Sequence["GroundTruth"]) -> "GroundTruth":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array | slice) -> "GroundTruth":
        return GroundTruth(*(array[rows] for array in self))


def count_pairs(left: Array, right: Array) -> tuple[Array, Array, Array]:
    """Return the distinct (`left`, `right`) id pairs and their counts, in descending order of count."""
    pairs, counts = np.unique(left.astype(np.int64) << 32 | right, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return pairs[order] >> 32, pairs[order] & 0xFFFFFFFF, counts[order]


def score_successor_baseline(
    steps: GroundTruth, training_steps: GroundTruth, symbol_count: int
) -> dict[str, Any]:
    """Score a baseline: the last symbol's most frequent successor and median times in `training_steps`."""
    (sources, targets, _) = count_pairs(training_steps.last_symbols, training_steps.targets)
    successors = np.full(symbol_count, -1)
    first_indices = np.unique(sources, return_index=True)[1]
    successors[sources[first_indices]] = targets[first_indices]
    hits = successors[steps.last_symbols] == steps.targets
    is_nonempty_prefix = steps.length > 0
    scores = {
        "accuracy": float(hits.mean()),
        "accuracy_after_first": float(hits[is_nonempty_prefix].mean()) if is_nonempty_prefix.any() else None,
    }
    for name in "wait", "remaining":
        errors = np.abs(
            _compute_group_medians(training_steps.last_symbols, getattr(training_steps, name), symbol_count)[
                steps.last_symbols
            ]
            - getattr(steps, name)
        )
        if len(errors := errors[~np.isnan(errors)]):
            scores[f"{name}_error"] = float(errors.mean())
    return scores


def _compute_group_medians(groups: Array, values: Array, group_count: int) -> Array:
    """Return each group's median, ignoring NaN. An empty group gets the overall median."""
    groups = groups[~np.isnan(values)]
    values = values[~np.isnan(values)]
    if not len(values):
        return np.full(group_count, np.nan)
    counts = np.bincount(groups, minlength=group_count)
    median_indices = np.minimum(np.cumsum(counts) - (counts + 1) // 2, len(values) - 1)
    return np.asarray(
        np.where(counts, values[np.lexsort((values, groups))][median_indices], np.median(values))
    )


def score_by_activity(
    steps: GroundTruth, predictions: Array, names: Sequence[str | None]
) -> list[dict[str, Any]]:
    """Return the precision and recall of the most frequent symbols. `predictions` has the top-1 ids."""
    target_counts, predicted_counts, hit_counts = (
        np.bincount(x, minlength=len(names))
        for x in (steps.targets, predictions, predictions[predictions == steps.targets])
    )
    return [
        {
            "activity": names[i],
            "count": int(target_counts[i]),
            "recall": float(hit_counts[i] / target_counts[i]),
            "precision": float(hit_counts[i] / predicted_counts[i]) if predicted_counts[i] else None,
        }
        for i in np.argsort(-target_counts, kind="stable")[:_MAX_ACTIVITIES]
        if target_counts[i]
    ]


def score_over_time(steps: GroundTruth, predictions: Array, has_dates: bool) -> list[dict[str, Any]]:
    """Score the predictions in periods of equal length, by the time of each prefix's last event."""
    times = steps.time[has_time := ~np.isnan(steps.time)]
    hits = (predictions == steps.targets)[has_time]
    if not len(times) or times.min() == times.max():
        return []
    start_time, end_time = np.quantile(times, [0.001, 0.999], method="nearest").tolist()
    starts = np.linspace(start_time, end_time, _PERIOD_COUNT, endpoint=False)
    periods = np.searchsorted(starts[1:], times, side="right")
    counts, hit_counts = (np.bincount(periods, x, _PERIOD_COUNT) for x in (None, hits))
    return [
        {"from": start, "positions": int(count), "accuracy": float(hit_count / count)}
        for start, count, hit_count in zip(
            (to_datetime64(starts).astype(str) if has_dates else starts).tolist(),
            counts,
            hit_counts,
            strict=True,
        )
        if count
    ]


def build_process_map(steps: GroundTruth, names: Sequence[str | None]) -> dict[str, Any]:
    """Return the most frequent symbols, ordered by mean position, and the main edges between them.

    In an edge, None is the start or the end of a case.
    """
    boundary = names.index(None)
    outgoing_counts = np.bincount(steps.last_symbols, minlength=len(names))
    is_frequent = outgoing_counts[:boundary] > _MIN_FRACTION_OF_MAX * outgoing_counts[:boundary].max(
        initial=0
    )
    node_ids = [
        i for i in np.argsort(-outgoing_counts[:boundary], kind="stable")[:_MAX_MAP_NODES] if is_frequent[i]
    ]
    mean_log_positions = np.bincount(steps.last_symbols, np.log1p(steps.length), len(names)) / np.maximum(
        outgoing_counts, 1
    )
    sources, targets, counts = count_pairs(steps.last_symbols, steps.targets)
    (candidate_edges,) = np.nonzero(
        np.isin(sources, [*node_ids, boundary]) & np.isin(targets, [*node_ids, boundary])
    )
    # Always keep each symbol's most frequent incoming edge and outgoing edge.
    required_edges = {
        int(i)
        for endpoints in (sources, targets)
        for i in candidate_edges[np.unique(endpoints[candidate_edges], return_index=True)[1]]
    }
    is_main = (counts >= _MIN_FRACTION_OF_SOURCE * outgoing_counts[sources]) & (
        counts >= _MIN_FRACTION_OF_MAX * counts[0]
    )
    optional_edges = [int(i) for i in candidate_edges if i not in required_edges and is_main[i]]
    edges = []
    for i in sorted([*required_edges, *optional_edges[: max(_MAX_MAP_EDGES - len(required_edges), 0)]]):
        waits = steps.wait[(steps.last_symbols == sources[i]) & (steps.targets == targets[i])]
        is_timed = targets[i] != boundary and not np.isnan(waits).all()
        edges.append(
            {
                "from": names[sources[i]],
                "to": names[targets[i]],
                "count": int(counts[i]),
                "probability": float(counts[i] / outgoing_counts[sources[i]]),
                "wait": float(np.nanmedian(waits)) if is_timed else None,
            }
        )
    return {
        "activities": [
            {"activity": names[i], "count": int(outgoing_counts[i])}
            for i in sorted(node_ids, key=lambda i: mean_log_positions[i])
        ],
        "paths": edges,
        "left_out": int(np.count_nonzero(outgoing_counts[:boundary])) - len(node_ids),
    }
