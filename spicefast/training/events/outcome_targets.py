"""What the network for outcomes learns from each prefix of each case."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spicefast.data import cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Label
from spicefast.data.targets import CaseTarget
from spicefast.errors import DataError, UsageError
from spicefast.training.events.targets import UNKNOWN, Targets
from spicefast_kernels import Array

# Together, the heads have at most 64 classes, which is the width of the narrowest layer.
MAX_TARGET_LABELS = 32
MAX_OUTCOMES = 16


class OutcomeSpec(NamedTuple):
    """What the user asked a model to learn, besides the next symbol and the times."""

    target: str | None = None
    symbols: Sequence[Label] = ()

    @property
    def is_empty(self) -> bool:
        return self.target is None and not self.symbols


NO_OUTCOMES = OutcomeSpec()


def validate_outcomes(target: CaseTarget | None, symbols: Sequence[int]) -> None:
    if target and not 2 <= len(target.labels) <= MAX_TARGET_LABELS:
        raise DataError(
            f"The target {target.name!r} must have from 2 to {MAX_TARGET_LABELS} distinct labels in the "
            f"training cases, got {len(target.labels):,}."
        )
    if len(symbols) > MAX_OUTCOMES:
        raise UsageError(f"--outcome can be given at most {MAX_OUTCOMES} times, got {len(symbols)}.")


def build_outcome_corpus(
    corpus: Corpus, attribute_count: int, target: CaseTarget | None, is_open: Array
) -> Corpus:
    """Return the cases in order of their start, with two more columns for `build_outcome_targets`.

    Those are the case's class or UNKNOWN, and whether its whole sequence is known.
    """
    classes = np.full(len(corpus), UNKNOWN) if target is None else target.classes
    classes = np.where(cases.select_unbiased_cases(corpus, classes >= 0), classes, UNKNOWN)
    is_closed = cases.select_unbiased_cases(corpus, ~is_open)
    case_columns = np.column_stack([classes, is_closed]).repeat(corpus.lengths, axis=0)
    corpus = corpus.with_columns(np.hstack([corpus.resize_columns(1 + attribute_count), case_columns]))
    order = np.argsort(np.nan_to_num(cases.get_start_times(corpus), nan=-np.inf), kind="stable")
    return corpus.take(order[corpus.lengths[order] > 0])


def build_outcome_targets(label_count: int, symbols: Sequence[int]) -> Targets:
    """The heads are those of `OutcomePredictor`. They are computed from a `build_outcome_corpus`."""

    def compute_targets(corpus: Corpus) -> Array:
        assert corpus.columns is not None
        classes, is_closed = corpus.columns[corpus.offsets[:-1], -2:].repeat(corpus.lengths + 1, axis=0).T
        heads = [classes] * bool(label_count)
        heads += [np.where(is_closed, cases.find_later_occurrences(corpus, x), UNKNOWN) for x in symbols]
        return np.column_stack(heads).astype(np.int64)

    class_counts = [label_count] * bool(label_count) + [2] * len(symbols)
    return Targets(compute_targets, [np.ones((0, count)) for count in class_counts])
