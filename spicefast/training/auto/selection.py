"""Choose a mixture's members by trading validation loss against latency."""

import logging
import math
from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor, iter_probability_blocks
from spicefast.predictors.query import gather_likelihoods
from spicefast.tasks.evaluate.metrics import NDCG_DISCOUNTS, compute_observed_ndcg
from spicefast.training.auto import gate_training, policy
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.latency import LatencyEstimator
from spicefast.training.auto.policy import LatencyPenalty
from spicefast.training.context import TrainingContext
from spicefast_kernels import Array, topk

type MemberIndices = tuple[int, ...]
"""Candidate indices, in ascending order."""

_log = logging.getLogger(__name__)
# Mixtures are compared on the first candidate's likeliest outputs, whatever the alphabet's size.
_SHORTLIST_SIZE = 32
# Models are compared by loss, which is less noisy than NDCG. The relative NDCG gain per nat is measured, and
# clipped to this range.
_GAIN_PER_NAT_LIMITS = (0.1, 2)
# Each member must also lower the loss by this many nats, since it adds to the latency of a single prefix.
_NATS_PER_MEMBER = 0.001
_MAX_MEMBERS = 5
# The number of a group's best sizes that are tried in mixtures. The others are only tried alone.
_MIXED_SIZES_PER_GROUP = 3


class CandidateScores(NamedTuple):
    """A candidate's predictions at each validation position."""

    shortlisted: Array
    target_probs: Array
    loss: float
    ndcg: float


class Selection:
    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.candidates = list[Candidate]()
        self.scores = list[CandidateScores]()
        self._latency = LatencyEstimator.from_corpus(context.corpus, context.vocabulary.output_size)

    @property
    def required_members(self) -> MemberIndices:
        return tuple(index for index, candidate in enumerate(self.candidates) if candidate.is_required)

    def add_trained(self, candidate: Candidate, trained_context: TrainingContext) -> int:
        """Log and add a candidate that was trained in `trained_context`, and return its index.

        With another seed it is a replica, which forms its own group. With less validation data, all
        candidates are rescored on that.
        """
        _log.info("Trained %s.", candidate.name)
        if seed_offset := trained_context.seed - self.context.seed:
            candidate = candidate._replace(
                name=f"{candidate.name}, copy {seed_offset + 1}",
                group=(candidate.group, seed_offset),
                is_averaged=False,
            )
        if trained_context.valid.positions < self.context.valid.positions:
            split = self.context.split.limit_validation(trained_context.split.max_valid_positions)
            self.context = self.context.with_split(split)
            self.scores = []
        return self.add(candidate)

    def add(self, candidate: Candidate) -> int:
        """Score `candidate` on the validation data, and return its index."""
        self.candidates.append(candidate)
        if not self.scores:
            valid = self.context.valid
            min_prefix_lengths = zero_prefix_lengths(self.context.valid)
            self._shortlist = (
                self.candidates[0].model.query_prefixes(valid, min_prefix_lengths, _SHORTLIST_SIZE).ids
            )
            self._targets = build_targets(valid, self.context.vocabulary.eos_id)
            self._lengths = compute_prefix_lengths(valid, min_prefix_lengths)
            self._target_columns = gate_training.find_target_columns(self._targets, self._shortlist)
            self._losses: dict[MemberIndices, float] = {}
        self.scores += [self._score_candidate(x.model) for x in self.candidates[len(self.scores) :]]
        self._gain_per_nat = self._measure_gain_per_nat()
        return len(self.candidates) - 1

    def _measure_gain_per_nat(self) -> float:
        """Return the best candidate's relative NDCG gain over unigram frequencies, per nat of loss saved."""
        frequencies = np.bincount(self._targets) / len(self._targets)
        best = min(self.scores, key=lambda x: x.loss)
        top = np.sort(frequencies)[::-1][: len(NDCG_DISCOUNTS)]
        relative_gain = 1 - top @ NDCG_DISCOUNTS[: len(top)] / max(best.ndcg, 1e-9)
        nats_saved = -np.log(frequencies[self._targets]).mean() - best.loss
        return float(np.clip(relative_gain / max(nats_saved, 1e-9), *_GAIN_PER_NAT_LIMITS))

    def _score_candidate(self, model: Predictor) -> CandidateScores:
        def score_part(task: tuple[Corpus, int]) -> list[tuple[Array, Array, Array]]:
            (part, start) = task
            results = []
            for span, rows in iter_probability_blocks(model, part, zero_prefix_lengths(part)):
                positions = slice(start + span.start, start + span.stop)
                target_probs = gather_likelihoods(rows, self._targets[positions])
                results.append(
                    (
                        np.take_along_axis(rows, self._shortlist[positions], axis=1),
                        target_probs,
                        topk.select_top_k(rows, 5)[0],
                    )
                )
            return results

        parts = self.context.valid.split_by_size(8192)
        starts = np.cumsum([0, *(part.positions for part in parts[:-1])]).tolist()
        with Pool(self.context.threads) as pool:
            batches = [
                x for results in pool.run(score_part, list(zip(parts, starts, strict=True))) for x in results
            ]
        shortlisted, target_probs, top_ids = map(np.concatenate, zip(*batches, strict=True))
        loss = -np.log(target_probs).mean(dtype=np.float64)
        return CandidateScores(
            shortlisted, target_probs, float(loss), compute_observed_ndcg(top_ids, self._targets)
        )

    def compute_loss(self, members: MemberIndices) -> float:
        """Return the mixture's validation loss in nats per position, with its gate cross-validated."""
        if len(members) == 1:
            return self.scores[members[0]].loss
        if members not in self._losses:
            rows = np.array([self.scores[i].shortlisted for i in members])
            target_probs = np.column_stack([self.scores[i].target_probs for i in members])
            self._losses[members] = gate_training.estimate_mixture_loss(
                gate_training.build_gate_data(rows, self._target_columns, target_probs, self._lengths)
            )
        return self._losses[members]

    def compute_penalty(
        self, members: MemberIndices, penalty: LatencyPenalty, *extra_latencies: float
    ) -> float:
        """Return the penalty in nats for `members` plus members with `extra_latencies` in nanoseconds."""
        latencies = [*(self.candidates[i].latency for i in members), *extra_latencies]
        doublings = math.log2(max(self._latency.estimate_total(latencies), penalty.free_latency))
        return penalty.gain_per_doubling / self._gain_per_nat * doublings + _NATS_PER_MEMBER * len(latencies)

    def compute_objective(self, members: MemberIndices, penalty: LatencyPenalty) -> float:
        return -self.compute_loss(members) - self.compute_penalty(members, penalty)

    def include_member(self, members: MemberIndices, index: int) -> MemberIndices:
        """Return `members` with candidate `index`, which replaces any other of its group."""
        group = self.candidates[index].group
        return tuple(sorted([index, *(i for i in members if self.candidates[i].group != group)]))

    def choose_auto_members(self) -> MemberIndices:
        """Return `auto`'s choice. On a small dataset it includes the baseline and each averaged group."""
        if not policy.is_small_dataset(self.context.corpus):
            return self.choose_members(policy.AUTO_PENALTY)
        averaged = (i for i in self._get_best_per_group(1) if self.candidates[i].is_averaged)
        return self.choose_members(policy.AUTO_PENALTY, required=(0, *averaged))

    def choose_members(self, penalty: LatencyPenalty, required: MemberIndices = ()) -> MemberIndices:
        """Hill-climb from the best known choice by adding or dropping one member. Always keep `required`."""
        required = tuple(sorted({*required, *self.required_members}))
        compute_objective = partial(self.compute_objective, penalty=penalty)
        known_choices = [required, *((i,) for i in range(len(self.candidates))), *sorted(self._losses)]
        members = max((x for x in known_choices if x and set(x) >= set(required)), key=compute_objective)
        with Pool(self.context.threads) as pool:
            while True:
                moves = [members, *self._generate_moves(members, required)]
                best_move = moves[int(np.argmax(pool.run(compute_objective, moves)))]
                if best_move == members or not self.context.budget.has_time_for(
                    policy.SELECTION_STEP_SECONDS
                ):
                    return best_move
                members = best_move

    def _get_best_per_group(self, count: int) -> list[int]:
        """Return the `count` best candidates of each group, ranked by their individual loss."""
        groups: dict[Hashable, list[int]] = {}
        for i in sorted(range(len(self.candidates)), key=lambda i: self.scores[i].loss):
            groups.setdefault(self.candidates[i].group, []).append(i)
        return sorted(i for ranked in groups.values() for i in ranked[:count])

    def _generate_moves(self, members: MemberIndices, required: MemberIndices) -> Iterable[MemberIndices]:
        shortlist = self._get_best_per_group(_MIXED_SIZES_PER_GROUP)
        added = (self.include_member(members, i) for i in shortlist if i not in members)
        dropped = (tuple(i for i in members if i != removed) for removed in members)
        return (x for x in (*added, *dropped) if 0 < len(x) <= _MAX_MEMBERS and set(x) >= set(required))
