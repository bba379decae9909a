"""Preprocess an event log for training."""

import logging

import numpy as np

from spicefast.data import cases
from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus
from spicefast.data.vocabulary import Vocabulary
from spicefast.training import extra
from spicefast.training.events import leakage
from spicefast.training.events.open_cases import OpenCases, impute_censored_suffixes
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
_LEAKAGE_SAMPLE_POSITIONS = 100_000


def prepare_event_log(
    corpus: Corpus,
    schema: Schema,
    vocabulary: Vocabulary,
    reads_columns: bool,
    open_cases: OpenCases,
    seed: int,
    threads: int,
) -> tuple[Corpus, Schema]:
    """Return the corpus and the schema that a `TrainingContext` takes."""
    schema = Schema(schema.clock if cases.has_times(corpus) else None, schema.attributes)
    if reads_columns and schema != Schema() and extra.find_missing_packages():
        _log.warning("Without the `train` extra, the model reads no times, and cannot say when.")
    if not reads_columns or schema == Schema() or extra.find_missing_packages():
        return impute_censored_suffixes(corpus, open_cases, len(vocabulary), seed, threads).with_columns(
            None
        ), Schema()
    is_open = open_cases.is_open
    _warn_about_leakage(corpus.select(~is_open), schema, vocabulary, seed)
    if cases.has_distinct_start_times(corpus):
        # Validation takes the last cases as the newest. Open cases go first: their suffixes are imputed.
        order = np.lexsort((_get_start_times(corpus), ~is_open))
        corpus = corpus.take(order)
        open_cases = open_cases._replace(is_open=is_open[order])
    corpus = corpus.with_columns(corpus.resize_columns(1 + len(schema.attributes)))
    return impute_censored_suffixes(corpus, open_cases, len(vocabulary), seed, threads), schema


def sort_by_start_time(corpus: Corpus) -> Corpus:
    """Sort open and closed cases together by start time, for a model that assumes chronological order."""
    if (
        corpus.columns is None
        or not corpus.columns[:, -1].any()
        or not cases.has_distinct_start_times(corpus)
    ):
        return corpus
    return corpus.take(np.argsort(_get_start_times(corpus), kind="stable"))


def _get_start_times(corpus: Corpus) -> Array:
    """A case with no time counts as the oldest."""
    return np.nan_to_num(cases.get_start_times(corpus), nan=-np.inf)


def _warn_about_leakage(closed_cases: Corpus, schema: Schema, vocabulary: Vocabulary, seed: int) -> None:
    if not len(closed_cases.symbols):
        return
    sample = closed_cases.select(closed_cases.sample_mask(_LEAKAGE_SAMPLE_POSITIONS, seed))
    for attribute_index, name in enumerate(schema.attributes):
        if leaked_target := leakage.detect_target_leakage(sample, attribute_index, vocabulary.eos_id):
            _log.warning(
                "%r may give the future away: it tells %s. If it is filled in later, leave it out of --use.",
                name,
                leaked_target,
            )
