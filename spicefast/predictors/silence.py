"""Condition any predictor on each case's silence: the time elapsed since its last event."""

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import compute_prefix_lengths, count_rows
from spicefast.predictors.base import Predictor
from spicefast.predictors.query import (
    OutputMask,
    QueryResult,
)
from spicefast.predictors.states import States
from spicefast.predictors.waits import NEUTRAL_ROW, SilenceEvidence, WaitTable
from spicefast.predictors.wrapper import PredictorWrapper
from spicefast_kernels import Array


class SilenceConditionedPredictor(PredictorWrapper):
    """Conditions on there being no event between a prefix's last event and `as_of`, by Bayes' rule.

    A state has the prefix's `SilenceEvidence`. A symbol that is added without a time has no
    silence after it, so only the first step of a continuation is conditioned.
    """

    def __init__(self, inner: Predictor, waits: WaitTable, as_of: float, may_end: bool) -> None:
        super().__init__(inner)
        self._waits = waits
        self._as_of = as_of
        self._may_end = may_end
        self._classes = waits.get_classes(self.vocabulary)

    def compute_own_arrays(self, batch: Corpus, first: Array, origin: States | None) -> dict[str, Array]:
        count = count_rows(batch, first)
        evidence = SilenceEvidence(np.full(count, NEUTRAL_ROW, np.int32), np.ones(count, np.float32))
        if batch.columns is not None and len(batch.symbols):
            lengths = compute_prefix_lengths(batch, first)
            last_events = batch.offsets[:-1].repeat(batch.lengths - first + 1) + lengths - 1
            silences = np.where(lengths > 0, self._as_of - batch.times[last_events], 0)
            last_classes = self._classes[batch.symbols[last_events]]
            evidence = self._waits.find_evidence(last_classes, silences, self._may_end)
        return evidence._asdict()

    def predict_proba(self, states: States) -> Array:
        evidence = SilenceEvidence(**states.arrays)
        probs = super().predict_proba(states)
        if _is_neutral(evidence):
            return probs
        weighted = self._waits.ratios[evidence.rows].take(
            self._classes[: self.vocabulary.output_size], axis=1
        )
        weighted[:, -1] = evidence.end_factors
        weighted *= probs
        # Rows without evidence are not normalised again, so that no result depends on its batch.
        has_evidence = (evidence.rows != NEUTRAL_ROW) | (evidence.end_factors != 1)
        weighted /= np.where(has_evidence, weighted.sum(axis=1), 1)[:, None]
        return np.asarray(weighted)

    def sample_symbols(self, states: States, uniforms: Array, owners: Array) -> Array:
        if _is_neutral(SilenceEvidence(**states.arrays)):
            return self.inner.sample_symbols(states.inner, uniforms, owners)
        return super().sample_symbols(states, uniforms, owners)


class _EndAfterSilence(SilenceConditionedPredictor):
    """With a single symbol class, only END changes rank, so top-k needs no full probability row."""

    has_fast_top_k = True

    def query(
        self, states: States, k: int = 0, mask: OutputMask | None = None, targets: Array | None = None
    ) -> QueryResult:
        if targets is not None:
            return super().query(states, k, mask, targets)
        evidence = SilenceEvidence(**states.arrays)
        end_id = self.vocabulary.eos_id
        end_ids = np.full(len(states), end_id, np.int32)
        ids, probs, end_probs = self.inner.query(states.inner, k, mask, end_ids)
        totals = 1 + end_probs * (evidence.end_factors - 1)
        if mask is None or mask.outputs[end_id]:
            # END's probability can only increase, so the top k of the other outputs suffices. NaN sorts last.
            probs = np.column_stack(
                [np.where(ids == end_id, np.nan, probs), end_probs * evidence.end_factors]
            )
            order = np.argsort(-probs, axis=1, kind="stable")[:, :-1]
            probs = np.take_along_axis(probs, order, axis=1)
            ids = np.take_along_axis(np.column_stack([ids, end_ids]), order, axis=1)
            ids[np.isnan(probs)] = -1
        return QueryResult(ids, probs / totals[:, None], end_probs[:0])


def condition_on_silence(
    predictor: Predictor, waits: WaitTable | None, as_of: float, may_end: bool
) -> Predictor:
    """Return `predictor`, unwrapped, if `waits` is None or `as_of` is NaN."""
    if waits is None or np.isnan(as_of):
        return predictor.unwrap()
    return (SilenceConditionedPredictor if len(waits.symbols) else _EndAfterSilence)(
        predictor, waits, as_of, may_end
    )


def _is_neutral(evidence: SilenceEvidence) -> bool:
    return bool((evidence.rows == NEUTRAL_ROW).all() and (evidence.end_factors == 1).all())
