"""Stepwise EM, for any topology of hidden states."""

import io
import math
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.tasks.evaluate.evaluation import compute_validation_ndcg
from spicefast.training.context import HoldoutFit, TrainingContext
from spicefast.training.hmm.topologies import Counts, Topology
from spicefast_kernels import Array
from spicefast_kernels.automaton.forward import accumulate_expected_counts, pad_emissions, pad_rows

# A longer sequence is split into chunks for training, which bounds the E step's memory.
_MAX_CHUNK_LENGTH = 4096
_MIN_STALL_ROUNDS = 4
_LAST_PASSES = 3
_PSEUDO_COUNT = 0.5


class SequenceChunks(NamedTuple):
    """Chunks of a `stream` of concatenated sequences, each sequence terminated by END."""

    stream: Array
    starts: Array
    stops: Array

    @classmethod
    def from_corpus(cls, corpus: Corpus, end: int) -> "SequenceChunks":
        ends = corpus.offsets + np.arange(len(corpus) + 1)
        inner_points = [
            np.arange(ends[i], ends[i + 1], _MAX_CHUNK_LENGTH)
            for i in np.flatnonzero(corpus.lengths >= _MAX_CHUNK_LENGTH)
        ]
        split_points = np.unique(np.concatenate([ends, *inner_points]))
        return cls(build_targets(corpus, end), split_points[:-1], split_points[1:])

    def take(self, indices: Array) -> "SequenceChunks":
        return SequenceChunks(self.stream, self.starts[indices], self.stops[indices])


class EmConfig(NamedTuple):
    """Its `repr` is part of a checkpoint's key, so renaming a field invalidates existing checkpoints."""

    rounds: int
    """The maximum number of rounds. Each ends with an evaluation on the validation data."""
    least: float
    """A state with less than this fraction of the probability mass is skipped."""
    positions: float = math.inf
    """The positions per round. A round is at most one epoch."""
    batch: int = 8000
    pseudo_count: float = _PSEUDO_COUNT
    """The smoothing during training. A larger value lets transitions that have fallen to zero recover."""
    tolerance: float = 0
    """The minimum decrease in loss, in nats per position, that counts as an improvement."""
    anneals: bool = False
    """Whether to start at a high learning rate, to escape poor local optima. This disables early stopping."""

    def compute_learning_rate(self, step: int, steps_per_round: int, batch_count: int) -> float:
        if self.anneals:
            return max(0.9 * (1 - step / steps_per_round / self.rounds), 1 / batch_count)
        return max(min(0.7, math.sqrt(8 / step)), min(1.5 / batch_count, 1))


class EmResult(NamedTuple):
    counts: Counts
    rounds: int
    losses: list[float]
    """The validation loss after each round. Empty if no data is held out."""


def run_e_step(
    model: Counts,
    spans: Array,
    chunks: SequenceChunks,
    pool: Pool,
    skip_threshold: float,
    with_counts: bool = True,
) -> tuple[float, Counts]:
    """The E step: the log-likelihood of `chunks` and, if `with_counts` is set, their expected counts."""
    padded_transitions = pad_rows(model.transitions)
    padded_emissions = pad_emissions(model.emissions, spans)

    def process_chunks(indices: Array) -> tuple[float, Array, Array]:
        transitions = np.zeros_like(padded_transitions[: None if with_counts else 0])
        emissions = np.zeros_like(padded_emissions)
        return (
            accumulate_expected_counts(
                *chunks.take(indices),
                padded_transitions,
                padded_emissions,
                spans,
                skip_threshold,
                transitions,
                emissions,
            ),
            transitions,
            emissions,
        )

    # Small tasks also keep the float32 sums short.
    task_count = max(pool.threads, int((chunks.stops - chunks.starts).sum()) >> 16)
    results = pool.map(
        process_chunks, np.array_split(np.arange(len(chunks.starts)), min(task_count, len(chunks.starts)))
    )
    log_likelihood, transitions, emissions = next(results)
    for result in results:
        log_likelihood += result[0]
        transitions += result[1]
        emissions += result[2]
    transitions = transitions[:, : model.transitions.shape[1]] * model.transitions[: len(transitions)]
    return log_likelihood, Counts(transitions, emissions[:, : model.emissions.shape[1]])


def sample_initial_counts(topology: Topology, rng: np.random.Generator) -> Counts:
    prior = topology.build_prior(100 * _PSEUDO_COUNT)
    return Counts(*(x * rng.exponential(size=x.shape).astype(np.float32) for x in prior))


def run_em(context: TrainingContext, topology: Topology, counts: Counts, config: EmConfig) -> EmResult:
    """Run EM from `counts` until the validation loss, if any, stops improving. Return the best round."""
    train = context.train
    end = context.vocabulary.eos_id
    prior = topology.build_prior(config.pseudo_count)
    chunks = SequenceChunks.from_corpus(train, end)
    valid_chunks = SequenceChunks.from_corpus(context.valid, end) if context.has_holdout else None
    # The M step touches every weight, so a larger model takes larger batches.
    batch_size = max(sum(x.size for x in counts) // 40, config.batch)
    batch_count = min(max(train.positions // batch_size, 1), len(chunks.starts))
    steps_per_round = max(int(min(config.positions / train.positions, 1) * batch_count), 1)
    best_counts = counts
    best_round = 0
    round_count = 0
    losses = list[float]()
    checkpoint = context.open_checkpoint(topology.name, topology.states, config, train.positions)
    if saved := checkpoint.load():
        state = list(np.load(io.BytesIO(saved)).values())
        counts = Counts(*state[:2])
        best_counts = Counts(*state[2:4])
        best_round, round_count, losses = (x.tolist() for x in state[4:])

    def serialize_state() -> bytes:
        np.savez(stream := io.BytesIO(), *counts, *best_counts, best_round, round_count, losses)
        return stream.getvalue()

    def is_finished() -> bool:
        stall_rounds = max(_MIN_STALL_ROUNDS, config.rounds // 8)
        has_stalled = (
            round_count > stall_rounds
            and min(losses[-stall_rounds:]) >= min(losses[:-stall_rounds]) - config.tolerance
        )
        return round_count == config.rounds or (has_stalled and not config.anneals)

    def iterate_batches() -> Iterator[Array]:
        for epoch in count():
            order = np.random.default_rng([context.seed, topology.states, epoch]).permutation(
                len(chunks.starts)
            )
            yield from np.array_split(order, batch_count)

    with Pool(context.threads) as pool:

        def compute_e_step(counts: Counts, chunks: SequenceChunks, with_counts: bool) -> tuple[float, Counts]:
            model = topology.run_m_step(counts, prior)
            return run_e_step(model, topology.spans, chunks, pool, config.least, with_counts)

        def compute_loss(counts: Counts) -> float:
            return (
                -round_count
                if valid_chunks is None
                else -compute_e_step(counts, valid_chunks, False)[0] / len(valid_chunks.stream)
            )

        best_loss = compute_loss(best_counts) if round_count else math.inf
        steps = islice(enumerate(iterate_batches(), 1), round_count * steps_per_round, None)
        while not is_finished():
            for step, batch in islice(steps, steps_per_round):
                batch_counts = compute_e_step(counts, chunks.take(batch), True)[1]
                counts = _interpolate_counts(
                    counts,
                    batch_counts,
                    batch_count,
                    config.compute_learning_rate(step, steps_per_round, batch_count),
                )
                if context.budget.is_expired():
                    break
            round_count += 1
            losses.append(compute_loss(counts))
            if losses[-1] < best_loss:
                best_loss = losses[-1]
                best_counts = counts
                best_round = round_count
            if context.budget.is_expired():
                break
            checkpoint.save(serialize_state, is_finished())
    return EmResult(best_counts, best_round, [] if valid_chunks is None else losses)


def build_holdout_fit(
    context: TrainingContext, topology: Topology, result: EmResult, skip_threshold: float
) -> HoldoutFit:
    prior = topology.build_prior(_PSEUDO_COUNT)
    metadata = {
        "states": topology.states,
        "seed": context.seed,
        "epochs": result.rounds,
        "skips_below": skip_threshold,
    }
    holdout_model = topology.build_predictor(
        result.counts, topology.run_m_step(result.counts, prior), context.vocabulary, metadata
    )
    holdout_model.validate()
    if not result.losses:
        return HoldoutFit(holdout_model, lambda: holdout_model, context)
    holdout_model.settings["validation_ndcg5"] = round(
        compute_validation_ndcg(holdout_model, context.valid, context.threads), 6
    )
    holdout_model.settings["curve"] = [
        {"epoch": epoch, "validation_loss": round(loss, 6)} for epoch, loss in enumerate(result.losses, 1)
    ]

    def refit() -> Predictor:
        """Incremental EM: the held-out data's counts are added to those of the rest."""
        held_out = SequenceChunks.from_corpus(context.split.refit_data, context.vocabulary.eos_id)
        total = result.counts
        with Pool(context.threads) as pool:
            for _ in range(_LAST_PASSES):
                model = topology.run_m_step(total, prior)
                _, held_out_counts = run_e_step(model, topology.spans, held_out, pool, skip_threshold)
                total = Counts(*map(np.add, result.counts, held_out_counts))
        return topology.build_predictor(
            total, topology.run_m_step(total, prior), context.vocabulary, holdout_model.settings
        )

    return HoldoutFit(holdout_model, refit, context)


def _interpolate_counts(counts: Counts, batch_counts: Counts, batch_count: int, rate: float) -> Counts:
    """Interpolate `counts` towards `batch_counts`, scaled to a whole epoch. Overwrites `batch_counts`."""
    for new, old in zip(batch_counts, counts, strict=True):
        new *= np.float32(rate * batch_count)
        new += old * np.float32(1 - rate)
        # Counts that only decay would become denormal, and slow.
        np.maximum(new, 1e-12, out=new)
    return batch_counts
