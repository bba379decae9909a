"""Build the mixture of the chosen candidates: fit its gate, then refit its members on all the data."""

from typing import Any, NamedTuple

import numpy as np

from spicefast.predictors import mixture
from spicefast.predictors.base import Predictor
from spicefast.predictors.mixture import Mixture
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.training.auto import gate_training
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.search import CandidateSearch
from spicefast.training.auto.selection import MemberIndices
from spicefast.training.context import FitResult, TrainingContext
from spicefast_kernels import Array

# A member may outscore the mixture by chance, so the gate is shrunk towards it by these fractions in turn,
# until the mixture scores as well.
_GATE_SHRINK_FRACTIONS = (0.5, 0.75, 0.9)
# Fewer held-out sequences set a 1% threshold poorly. Anomaly scores then come from a model that can be
# cross-validated.
_MIN_THRESHOLD_SEQUENCES = 1000


class Ensemble(NamedTuple):
    holdout_model: Mixture
    """The mixture whose members are trained without the validation data."""
    members: MemberIndices


def fit_ensemble(search: CandidateSearch, members: MemberIndices) -> Ensemble:
    """Fit the gate over the candidates in `members`, and record the search in the mixture's settings."""
    candidates = search.candidates
    scores = search.validation_ndcgs
    gate = mixture.build_fixed_gate([1])
    weights = np.ones(1)
    score = max(scores[i] for i in members)
    if len(members) > 1:
        assert search.selection
        best_member = int(np.argmax([scores[i] for i in members]))
        gate_fit = _fit_gate(search.selection.context, [candidates[i] for i in members], best_member, score)
        if gate_fit:
            gate, weights, score = gate_fit
        else:
            members = (members[best_member],)
    candidate_rows = [
        {"name": candidate.name, "validation_ndcg5": round(ndcg, 6), "weight": 0.0}
        for candidate, ndcg in zip(candidates, scores, strict=True)
    ]
    for i, weight in zip(members, weights, strict=True):
        candidate_rows[i]["weight"] = max(round(float(weight), 4), 0.0001)
    settings: dict[str, Any] = {
        "seed": search.context.seed,
        "validation_ndcg5": round(score, 6),
        "candidates": candidate_rows,
        "curve": [
            {"member": candidates[i].name, **point}
            for i in sorted({0, *members})
            for point in candidates[i].get_curve()
        ],
    }
    return Ensemble(_build_mixture([candidates[i].model for i in members], gate, settings), members)


def refit_ensemble(search: CandidateSearch, ensemble: Ensemble, may_add_baseline: bool = True) -> FitResult:
    """Refit the members with the validation data included.

    With `may_add_baseline`, the baseline may be stored too, only to give better anomaly thresholds.
    """
    holdout_model, members = ensemble
    candidates = search.candidates
    context = search.context
    holdout_context = context.with_split(search.selection.context.split) if search.selection else context
    experts = [candidates[i].refit() for i in members]
    anomaly_index = _choose_anomaly_candidate(
        candidates, members, len(holdout_context.valid), may_add_baseline
    )
    if anomaly_index is None:
        model = _build_mixture(experts, holdout_model.arrays, holdout_model.settings)
        return FitResult(model, lambda _: holdout_model, holdout_context)
    anomaly_candidate = candidates[anomaly_index]
    assert anomaly_candidate.fit_subset
    if anomaly_index in members:
        extra_members = []
        member_index = members.index(anomaly_index)
    else:
        extra_members = [anomaly_candidate.refit()]
        member_index = len(members)
    model = _build_mixture(experts, holdout_model.arrays, holdout_model.settings, *extra_members)
    return FitResult(
        model, anomaly_candidate.fit_subset, context, can_cross_validate=True, member_index=member_index
    )


def _choose_anomaly_candidate(
    candidates: list[Candidate], members: MemberIndices, holdout_size: int, may_add_baseline: bool
) -> int | None:
    """Return the index of the candidate to cross-validate for anomaly scores, or None to use the mixture."""
    is_holdout_small = holdout_size < _MIN_THRESHOLD_SEQUENCES
    # Thresholds must hold with and without columns, so they cannot come from a model that reads columns.
    reads_columns = any(candidates[i].reads_columns for i in members)
    for index in members:
        if candidates[index].fit_subset:
            return index if len(members) == 1 or is_holdout_small or reads_columns else None
    return 0 if (is_holdout_small and may_add_baseline) or reads_columns else None


def _fit_gate(
    context: TrainingContext, members: list[Candidate], best_member: int, min_score: float
) -> tuple[dict[str, Array], Array, float] | None:
    """Return a gate that scores at least `min_score`, the members' mean weights, and the gate's score.

    Return None if there is no such gate, unless `best_member` alone would ignore the requested attributes.
    """
    models = [member.model for member in members]
    training_data = gate_training.collect_gate_data(models, context.valid, context.threads)
    fitted_gate = gate_training.fit_gate(training_data)
    gates = [fitted_gate] + [
        gate_training.shrink_gate_toward_member(fitted_gate, best_member, fraction)
        for fraction in _GATE_SHRINK_FRACTIONS
    ]
    column_member = next((i for i, member in enumerate(members) if member.reads_columns), None)
    if column_member is not None and context.schema.attributes:
        # Validation data may lack a rare transition that an attribute decides, and only this member reads it.
        gates = [gate_training.favour_when_confident(gate, column_member, training_data) for gate in gates]
    may_fail = column_member in (None, best_member) or not context.schema.attributes
    for gate in gates:
        score = compute_validation_ndcg(_build_mixture(models, gate, {}), context.valid, context.threads)
        if score >= min_score or (gate is gates[-1] and not may_fail):
            weights, _ = mixture.apply_gate(
                mixture.to_kernel_gate(gate), training_data.member_probs, training_data.lengths
            )
            return gate, weights.mean(axis=0), score
    return None


def _build_mixture(
    experts: list[Predictor], gate: dict[str, Array], settings: dict[str, Any], *extra_members: Predictor
) -> Mixture:
    """`extra_members` are stored after the `experts`, and the gate ignores them."""
    expert_specs = [[index, None] for index in range(len(experts))]
    members = [*experts, *extra_members]
    return Mixture("auto", experts[0].vocabulary, gate, {**settings, "voices": expert_specs}, members)
