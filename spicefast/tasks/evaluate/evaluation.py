"""Score a Predictor at every position of whole sequences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.columns import Schema
from spicefast.data.corpus import Corpus, as_readonly
from spicefast.data.prefixes import build_targets, compute_prefix_lengths, zero_prefix_lengths
from spicefast.data.vocabulary import Vocabulary
from spicefast.errors import DataError
from spicefast.options import validate_option
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.predictors.filters import RankingFilter, apply_ranking_filter
from spicefast.tasks.evaluate import steps
from spicefast.tasks.evaluate.metrics import NDCG_DISCOUNTS, compute_observed_ndcg
from spicefast.tasks.evaluate.steps import GroundTruth
from spicefast_kernels import Array

# Minimum gain in validation NDCG@5 for a larger model to be selected.
MIN_NDCG_GAIN = 0.0002
_POSITIONS_PER_TASK = 8192
_CELLS_PER_TASK = 1 << 23
_MAX_PREFIX_LENGTH = 200
_CONFIDENCE_BIN_COUNT = 10
_MAX_CONFUSIONS = 15


def compute_validation_ndcg(predictor: Predictor, validation_corpus: Corpus, threads: int) -> float:
    """Return only the mean NDCG@5. This is faster than `evaluate` for a model with a fast top-k."""
    with Pool(threads) as pool:
        ids = pool.run(
            lambda part: predictor.query_prefixes(part, zero_prefix_lengths(part), 5).ids,
            validation_corpus.split_by_size(_POSITIONS_PER_TASK),
        )
    return compute_observed_ndcg(
        np.concatenate(ids), build_targets(validation_corpus, predictor.vocabulary.eos_id)
    )


class EvaluationConfig(NamedTuple):
    """Which symbols are ranked, and which positions are scored."""

    top: int | None = None
    """The length of the rankings for recall, MRR and NDCG."""
    last: bool = False
    filter: RankingFilter | None = None

    @classmethod
    def from_options(cls, top: int | None, last: bool, filter: RankingFilter | None) -> "EvaluationConfig":
        return cls(
            None if top is None else validate_option("top", top), validate_option("last", last), filter
        )

    @property
    def allows_rests(self) -> bool:
        """Whether to score suffixes. Sampling them is slow, and irrelevant if any ranking option is set."""
        return self.top is None and not self.last and self.filter is None

    @property
    def scored_positions(self) -> str:
        """A target that `filter` excludes is a miss. If it excludes END, end positions are not scored."""
        has_end = self.filter is None or self.filter.outputs[-1]
        return "last symbols" if self.last else "positions" if has_end else "symbols"


@dataclass
class MetricAccumulator:
    sequence_count: int
    target_counts: Array
    """The number of positions with each id as the target. The last id is the unknown symbol."""
    allowed_target_counts: Array
    """As `seen`, without the positions at which the filter excludes the target."""
    ranks: Array
    """A histogram of the target's rank, over at least the top 5 ranks."""
    ranks_after_first: Array
    """As `ranks`, without the empty prefixes."""
    log_loss: float
    by_length: Array
    """Misses and hits for each prefix length."""
    by_confidence: Array
    """The position count, the hit count and the summed top-1 probability, binned by that probability."""
    times: Array
    """For the wait and the remaining time: the count, the summed absolute error and the in-bounds count."""
    steps: list[tuple[GroundTruth, Array]]
    """The ground truth and the top-1 prediction at each position, for a report."""
    suffix_similarities: list[Array]
    """The similarity of the medoid suffix to the true suffix, for a sample of prefixes."""

    def __iadd__(self, other: "MetricAccumulator") -> "MetricAccumulator":
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) + getattr(other, field.name))
        return self


def accumulate_metrics(
    predictor: Predictor,
    corpora: Iterable[tuple[Corpus, Array]],
    config: EvaluationConfig,
    pool: Pool,
    detail: bool,
    shared_vocabulary: Vocabulary | None = None,
) -> MetricAccumulator:
    """`corpora` pairs each corpus with a mask of its open cases, whose ends are not scored.

    Symbols are counted and filtered by the ids of `shared_vocabulary`, which has all the predictor's labels.
    """
    vocabulary = predictor.vocabulary
    time_predictor = predictor.time_model
    shared_vocabulary = vocabulary if shared_vocabulary is None else shared_vocabulary
    to_shared_ids = np.array(
        [
            *map(shared_vocabulary.ids.__getitem__, vocabulary.labels),
            shared_vocabulary.eos_id,
            shared_vocabulary.unk_id,
        ],
        np.int32,
    )
    ranking_length = max(min(config.top or 0, shared_vocabulary.output_size), 5)
    filter = config.filter and config.filter._replace(
        outputs=as_readonly(config.filter.outputs[to_shared_ids[:-1]])
    )
    ranker = apply_ranking_filter(predictor, filter)

    def score_batch(batch: tuple[Corpus, bool]) -> MetricAccumulator:
        (part, is_open) = batch
        time_scores = np.zeros((2, 3))
        report_steps = []
        targets = build_targets(part, vocabulary.eos_id)
        lengths = compute_prefix_lengths(part, zero_prefix_lengths(part))
        selection: Any = (
            targets != vocabulary.eos_id if is_open or config.scored_positions != "positions" else slice(None)
        )
        if config.last:
            selection &= np.roll(~selection, -1)
            prefixes = part.gather_ranges(part.offsets[:-1][part.lengths > 0], lengths[selection])
            ids, probs, likelihoods = ranker.query_prefixes(
                prefixes, prefixes.lengths, ranking_length, targets=targets[selection]
            )
        else:
            result = ranker.query_prefixes(part, zero_prefix_lengths(part), ranking_length, targets=targets)
            ids, probs, likelihoods = (array[selection] for array in result)
        allowed_targets = (
            targets[selection]
            if filter is None
            else targets[selection][_mask_allowed_targets(filter, part, targets)[selection]]
        )
        targets = targets[selection]
        lengths = lengths[selection]
        probs = np.nan_to_num(probs[:, :1])
        hit_rows, hit_ranks = np.nonzero(ids == targets[:, None])
        hits = ids[:, 0] == targets
        by_confidence = np.zeros((3, _CONFIDENCE_BIN_COUNT))
        if detail or time_predictor:
            truth = GroundTruth.from_corpus(part, vocabulary.eos_id, is_open).take(selection)
        if time_predictor:
            time_quantiles = time_predictor.predict_quantiles(
                time_predictor.history_encoder.compute_histories(part, zero_prefix_lengths(part))[selection]
            )
            time_scores = np.array(
                [
                    sum_time_scores(time_quantiles.wait, truth.wait),
                    sum_time_scores(time_quantiles.remaining, truth.remaining),
                ]
            )
        if detail:
            bins = np.minimum(
                (probs[:, 0] * _CONFIDENCE_BIN_COUNT).astype(np.int64), _CONFIDENCE_BIN_COUNT - 1
            )
            by_confidence = np.array(
                [np.bincount(bins, x, _CONFIDENCE_BIN_COUNT) for x in (None, hits, probs[:, 0])]
            )
            report_steps = [
                (
                    truth._replace(
                        last_symbols=to_shared_ids[truth.last_symbols], targets=to_shared_ids[targets]
                    ),
                    to_shared_ids[ids[:, 0]],
                )
            ]
        return MetricAccumulator(
            len(part),
            np.bincount(to_shared_ids[targets], minlength=shared_vocabulary.input_size),
            np.bincount(to_shared_ids[allowed_targets], minlength=shared_vocabulary.input_size),
            np.bincount(hit_ranks, minlength=ranking_length),
            np.bincount(hit_ranks[lengths[hit_rows] > 0], minlength=ranking_length),
            -np.log(likelihoods[likelihoods > 0]).sum(dtype=np.float64),
            np.bincount(
                2 * np.minimum(lengths, _MAX_PREFIX_LENGTH) + hits, minlength=2 * _MAX_PREFIX_LENGTH + 2
            ).reshape(-1, 2),
            by_confidence,
            time_scores,
            report_steps,
            [],
        )

    def iter_batches() -> Iterator[tuple[Corpus, bool]]:
        for corpus, open_mask in corpora:
            subsets = (
                [(corpus.select(open_mask == x), x) for x in (False, True)]
                if open_mask.any()
                else [(corpus, False)]
            )
            yield from (
                (part, is_open)
                for subset, is_open in subsets
                for part in subset.split_by_size(batch_positions)
            )

    batch_positions = min(
        max(_POSITIONS_PER_TASK * 4, shared_vocabulary.input_size), _CELLS_PER_TASK // ranking_length + 1
    )
    batch_totals = pool.map(score_batch, iter_batches())
    total = next(batch_totals)
    for batch_total in batch_totals:
        total += batch_total
    return total


def _mask_allowed_targets(filter: RankingFilter, corpus: Corpus, targets: Array) -> Array:
    """Return a mask of the positions at which `filter` allows the target symbol."""
    is_allowed = np.append(filter.outputs, False)[targets]
    if filter.no_repeats:
        pairs = np.arange(len(corpus)).repeat(corpus.lengths + 1) << 32 | targets
        is_first = np.zeros(len(targets), bool)
        is_first[np.unique(pairs, return_index=True)[1]] = True
        is_allowed &= is_first
    return is_allowed


def sum_time_scores(quantiles: Array, truth: Array) -> list[float]:
    """Return how many times are known, their summed absolute error, and how many are within the bounds."""
    (low, median, high) = quantiles[~np.isnan(truth)].T
    truth = truth[~np.isnan(truth)]
    return [len(truth), np.abs(median - truth).sum(), int(((low <= truth) & (truth <= high)).sum())]


def _score_ranks(rank_fractions: Array) -> dict[str, float]:
    """`rank_fractions[i]` is the fraction of positions whose target has rank `i + 1`."""
    ranks = np.arange(1, len(rank_fractions) + 1)
    gains = {"recall": np.ones(len(ranks)), "mrr": 1 / ranks, "ndcg": 1 / np.log2(ranks + 1)}
    return {name: float((rank_fractions * gain).sum()) for name, gain in gains.items()}


def compute_metrics(total: MetricAccumulator, config: EvaluationConfig) -> dict[str, Any]:
    """An unknown symbol counts as a miss. It is excluded from the perplexity, as its probability is always 0.

    The baseline is the best prediction that ignores the prefix: the symbol frequencies of the evaluated
    sequences. A target that the filter excludes is a miss for the baseline too.
    """
    position_count = int(total.target_counts.sum())
    counts = np.sort(total.target_counts[:-1][total.target_counts[:-1] > 0])[::-1]
    if not position_count:
        raise DataError("The sequences are empty, and their ends are not scored. Give some with symbols.")

    def compute_ranking_metrics(ranks: Array, log_loss: float) -> dict[str, float]:
        metrics = {
            "accuracy": float(ranks[0] / position_count),
            "top5": float(ranks[:5].sum() / position_count),
            "ndcg5": float(ranks[:5] @ NDCG_DISCOUNTS / position_count),
            "perplexity": float(np.exp(log_loss / max(counts.sum(), 1))),
        }
        if config.top:
            metrics |= _score_ranks(ranks[: config.top] / position_count)
        return metrics

    misses, hits = total.by_length[1:].sum(axis=0).tolist()
    result: dict[str, Any] = {
        "sequences": total.sequence_count,
        "positions": position_count,
        "unknown": int(total.target_counts[-1]),
        **compute_ranking_metrics(total.ranks, total.log_loss),
        "accuracy_after_first": hits / (hits + misses) if hits + misses else None,
        "baseline": compute_ranking_metrics(
            np.pad(np.sort(total.allowed_target_counts[:-1])[::-1], (0, 5)),
            -counts @ np.log(counts / counts.sum()),
        ),
    }
    result |= {"top": config.top} if config.top else {}
    if config.top and hits + misses:
        later_scores = _score_ranks(total.ranks_after_first[: config.top] / (hits + misses))
        result |= {f"{name}_after_first": score for name, score in later_scores.items()}
    result |= {"scored": config.scored_positions} if config.scored_positions != "positions" else {}
    for name, (count, error_sum, covered_count) in zip(
        ("wait", "remaining"), total.times.tolist(), strict=True
    ):
        result |= (
            {f"{name}_error": error_sum / count, f"{name}_coverage": covered_count / count} if count else {}
        )
    if len(similarities := np.concatenate([[], *total.suffix_similarities])):
        result |= {"rest_similarity": float(similarities.mean()), "rests_scored": len(similarities)}
    return result


def compute_report_data(
    total: MetricAccumulator,
    vocabulary: Vocabulary,
    schema: Schema,
    training_steps: GroundTruth | None = None,
) -> dict[str, Any]:
    """Return a report's data. The last length includes all longer prefixes, and the label None is END.

    The successor baseline is fitted on `training_steps`, or by default on the evaluated steps.
    """
    names = [*map(str, vocabulary.labels), None, "(unseen symbol)"]
    truth = GroundTruth.concatenate([x for x, _ in total.steps])
    predictions = np.concatenate([x for _, x in total.steps])
    confusions = steps.count_pairs(
        truth.targets[truth.targets != predictions], predictions[truth.targets != predictions]
    )
    return {
        "by_length": [
            {"length": length, "positions": misses + hits, "accuracy": hits / (misses + hits)}
            for length, (misses, hits) in enumerate(total.by_length.tolist())
            if misses + hits
        ],
        "calibration": [
            {"confidence": confidence_sum / count, "accuracy": hits / count, "positions": int(count)}
            for count, hits, confidence_sum in total.by_confidence.T.tolist()
            if count
        ],
        "confusions": [
            {"seen": names[target], "predicted": names[prediction], "count": count}
            for target, prediction, count in zip(
                *(x[:_MAX_CONFUSIONS].tolist() for x in confusions), strict=True
            )
        ],
        "successor_baseline": steps.score_successor_baseline(
            truth, truth if training_steps is None else training_steps, len(names)
        ),
        "by_activity": steps.score_by_activity(truth, predictions, names),
        "over_time": steps.score_over_time(truth, predictions, schema.has_dates),
        "map": steps.build_process_map(truth, names),
        "clock": schema.clock,
    }
