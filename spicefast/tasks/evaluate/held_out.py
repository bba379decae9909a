"""Score a trained model on a stream of held-out sequences."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from spicefast.data.cases import find_declared_open_cases
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.errors import DataError
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.tasks.as_of import Silence
from spicefast.tasks.clocks import check_clock
from spicefast.tasks.evaluate import evaluation, suffixes, wording
from spicefast.tasks.evaluate.evaluation import EvaluationConfig
from spicefast.tasks.evaluate.outcomes import OutcomeScorer
from spicefast.tasks.evaluate.overlap import OverlapCheck, TrainingSample
from spicefast.tasks.evaluate.risks import describe_risks
from spicefast_kernels import Array

_log = logging.getLogger(__name__)


def evaluate_held_out(
    predictor: Predictor,
    blocks: Iterator[Dataset],
    final_symbols: Sequence[int],
    config: EvaluationConfig,
    outcome_scorer: OutcomeScorer,
    pool: Pool,
    detail: bool,
    training_sample: TrainingSample | None,
    silence: Silence,
) -> dict[str, Any]:
    """With `detail`, the result also has the data for the HTML report."""
    first_block = next(blocks)
    vocabulary = predictor.vocabulary
    if not len(first_block):
        raise DataError("There are no sequences to evaluate on. Give at least one.")
    overlap = OverlapCheck(training_sample) if training_sample else None

    def encode_block(block: Dataset) -> tuple[Corpus, Array]:
        check_clock(predictor, block.schema.clock)
        corpus = vocabulary.encode(block)
        outcome_scorer.add_cases(predictor, block, ends_with=final_symbols)
        if overlap:
            overlap.add_corpus(corpus)
        return corpus, find_declared_open_cases(corpus, final_symbols)

    encoded_blocks = map(encode_block, chain([first_block], blocks))
    corpus, is_open = first_encoded = next(encoded_blocks)
    total = evaluation.accumulate_metrics(
        predictor, chain([first_encoded], encoded_blocks), config, pool, detail
    )
    if predictor.time_model and config.allows_rests:
        total.suffix_similarities = [
            suffixes.compute_suffix_similarities(predictor, corpus.select(~is_open), 0, pool)
        ]
    result = evaluation.compute_metrics(total, config) | outcome_scorer.compute_metrics()
    if detail:
        questions = outcome_scorer.build_questions(predictor)
        result |= describe_risks(predictor, questions, silence, first_block, final_symbols)
    if overlap and overlap.is_training_data:
        _log.warning(wording.TRAINING_DATA_WARNING)
        result["is_training_data"] = True
    if detail:
        result |= evaluation.compute_report_data(total, vocabulary, first_block.schema)
        result["curve"] = predictor.describe().get("curve", [])
    return result | ({"clock": first_block.schema.clock} if first_block.schema.clock else {})
