"""Explain any model's answer, by hiding each attribute and each activity of a case in turn."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast_kernels import Array

type AnswerFunction = Callable[[Corpus, Array], Array]
"""Takes altered cases, and the index of each one's original. Returns a probability for each."""

_MAX_REASONS = 3
_MIN_EFFECT = 0.005
# Only this many of a case's activities are tried, the most recent first.
_MAX_ACTIVITIES = 64


def compute_attribute_effects(
    predict: Callable[[Corpus], Array], corpus: Corpus, attribute_count: int
) -> Iterator[Array]:
    """For each attribute, yield the result of `predict` minus its result with that attribute empty."""
    if not attribute_count:
        return
    answers = predict(corpus)
    for attribute in range(attribute_count):
        columns = corpus.resize_columns(1 + attribute_count).copy()
        columns[:, 1 + attribute] = np.nan
        yield answers - predict(corpus.with_columns(columns))


def explain_answers(
    answer: AnswerFunction, corpus: Corpus, data: Dataset, start_symbol: int | None
) -> list[list[dict[str, Any]]]:
    """Return each case's reasons, the largest effect first. `corpus` is `data` with the model's ids.

    `start_symbol` is never hidden: every case begins with it, so the model has seen none without it.
    """
    case_indices = np.arange(len(corpus))
    names = list(data.schema.attributes)
    effects = list(compute_attribute_effects(lambda x: answer(x, case_indices), corpus, len(names)))
    answers = answer(corpus, case_indices)
    last_events = _list_last_occurrences(data.corpus)
    for events in last_events.T:
        (rows,) = np.nonzero((events >= 0) & (corpus.symbols[events] != start_symbol))
        is_kept = data.corpus.take(rows).symbols != data.corpus.symbols[events[rows]].repeat(
            corpus.lengths[rows]
        )
        cases = corpus.take(rows)
        altered = cases.select_events(is_kept, np.append(0, np.cumsum(is_kept))[cases.offsets])
        effects.append(np.zeros(len(corpus)))
        effects[-1][rows] = answers[rows] - answer(altered, rows)

    def describe_cause(case: int, cause: int) -> dict[str, Any]:
        if cause < len(names):
            return {"attribute": names[cause], "value": _get_last_value(data, case, cause)}
        symbol = int(data.corpus.symbols[last_events[case, cause - len(names)]])
        return {"event": symbol if data.labels is None else data.labels[symbol]}

    table = np.reshape(effects, (len(effects), len(corpus))).T.astype(np.float64).round(4)
    ranking = np.argsort(-np.abs(table), axis=1, kind="stable")[:, :_MAX_REASONS]
    return [
        [describe_cause(case, x) | {"effect": row[x]} for x in causes if abs(row[x]) >= _MIN_EFFECT]
        for case, (causes, row) in enumerate(zip(ranking.tolist(), table.tolist(), strict=True))
    ]


def _list_last_occurrences(corpus: Corpus) -> Array:
    """Return (cases, activities): the index of each distinct symbol's last event, latest first, or -1."""
    event_cases = np.arange(len(corpus)).repeat(corpus.lengths)
    pairs = event_cases << 32 | corpus.symbols
    events = np.sort(len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1])
    cases = event_cases[events]
    ranks = cases.searchsorted(cases, "right") - 1 - np.arange(len(events))
    is_tried = ranks < _MAX_ACTIVITIES
    out = np.full((len(corpus), ranks[is_tried].max(initial=-1) + 1), -1)
    out[cases[is_tried], ranks[is_tried]] = events[is_tried]
    return out


def _get_last_value(data: Dataset, case: int, attribute: int) -> str | float:
    """The attribute has an effect, so the case has a value for it."""
    corpus = data.corpus
    assert corpus.columns is not None
    values = corpus.columns[corpus.offsets[case] : corpus.offsets[case + 1], 1 + attribute]
    value = float(values[~np.isnan(values)][-1])
    return list(data.schema.attributes.values())[attribute].get(value, value)
