"""The anomaly detection task: each sequence's score, flag, reason and least likely position."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spicefast.data.cases import detect_open_cases, get_last_symbols
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Dataset
from spicefast.data.silence import MAX_SILENCE_FACTOR, compute_silences
from spicefast.data.vocabulary import Vocabulary
from spicefast.engine.placement import Workload
from spicefast.formats.results.table import CategoricalColumn, Column, SymbolColumn, Table
from spicefast.formatting import format_count
from spicefast.predictors.base import Predictor
from spicefast.tasks.anomaly.detector import Detector
from spicefast.tasks.anomaly.format1 import Format1Detector
from spicefast.tasks.anomaly.format2 import Format2Detector
from spicefast.tasks.anomaly.statistics import UNSEEN_SURPRISAL, compute_sequence_statistics
from spicefast.tasks.anomaly.verdicts import Reason
from spicefast.tasks.as_of import NO_SILENCE, Silence
from spicefast.tasks.pipeline import InputBatch, Task
from spicefast.tasks.results import Results
from spicefast.validation import check_setting
from spicefast_kernels import Array

type AnyDetector = Detector | Format1Detector | Format2Detector

_REASONS = (*(reason.name.lower().replace("_", " ") for reason in Reason), None)
_POSITIONS_PER_BATCH = 1 << 16


class Surprises(Results):
    """How abnormal each sequence is, as `Model.surprise` returns it.

    As in any `Results`, each sequence has a dictionary, and each attribute holds a whole column.

    Attributes:
        ids: Each sequence's case id, or else its number.
        anomalous: Whether it is flagged.
        score: How rare it is. About 1 in 100 normal sequences score above 4.6.
        reason: Why it is flagged, or None.
        log_prob: The natural logarithm of its probability.
        new_counts: Whether it is flagged, and its symbol counts are unusual enough by themselves.
        position: Its least likely position, from 1.
        seen: The symbol there, or None for the end.
        unseen: Whether that symbol never came in training.
        expected: The three likeliest symbols there.
        open: Whether it is judged as still running, if the model learned from times or with `ends_with`.

    Example:
        >>> model = spicefast.train([["open", "edit", "save"]] * 300, "kn")
        >>> found = model.surprise([["open", "edit", "save"], ["open", "crash"]])
        >>> found.anomalous.tolist(), found.reason
        ([False, True], [None, 'unseen symbol'])
    """

    def __repr__(self) -> str:
        return (
            f"<Surprises of {format_count(len(self), 'sequence')}, "
            f"{self.anomalous.sum():,} of them anomalous>"
        )


class Totals(NamedTuple):
    sequences: int
    anomalous: int


def deserialize_detector(stored: Mapping[str, Any], predictor: Predictor) -> AnyDetector:
    detector_class = (
        Detector if "scaler" in stored else Format2Detector if "tails" in stored else Format1Detector
    )
    detector = detector_class.deserialize(stored)
    member_count = len(predictor.symbol_predictor.members)
    if detector.member is not None:
        is_valid = type(detector.member) is int and 0 <= detector.member < member_count
        check_setting(
            "surprise.member",
            detector.member,
            is_valid,
            "be null or an index below the member count {}",
            member_count,
        )
    return detector


@dataclass(frozen=True)
class AnomalyTask(Task):
    detector: AnyDetector
    false_alarms: float | None
    """None for the detector's default threshold."""
    silence: Silence = NO_SILENCE
    final_symbols: Sequence[int] = ()
    """A case that has an id, and ends with one of these, is finished."""

    @property
    def workload(self) -> Workload:
        # Format 2 counts new n-grams, which a graph does not expose either.
        needs_internals = self.detector.member is not None or isinstance(self.detector, Format2Detector)
        return Workload.MEMBERS if needs_internals else Workload.STEPPING

    def split_into_batches(self, data: Dataset, vocabulary: Vocabulary) -> Iterator[Dataset]:
        start = 0
        for part in data.corpus.split_by_size(_POSITIONS_PER_BATCH) or [data.corpus]:
            yield data.slice(start, start + len(part))
            start += len(part)

    def compute_table(self, predictor: Predictor, corpus: Corpus, batch: InputBatch) -> Table:
        vocabulary = predictor.vocabulary
        data = batch.data
        scorer = predictor.unwrap()
        may_be_open = self._find_open_cases(corpus, batch, vocabulary)
        model_statistics = detector_statistics = compute_sequence_statistics(
            scorer, corpus, may_be_open=may_be_open
        )
        if self.detector.member is not None:
            member = predictor.symbol_predictor.members[self.detector.member]
            detector_statistics = (
                model_statistics
                if member is scorer
                else compute_sequence_statistics(member, corpus, may_be_open=model_statistics.is_open)
            )
        verdicts = self.detector.compute_verdicts(
            detector_statistics, corpus, vocabulary.unk_id, self.false_alarms
        )
        symbol_indices = model_statistics.worst_positions - np.arange(len(corpus))
        target_ids = np.full(len(corpus), vocabulary.eos_id)
        is_before_end = symbol_indices < corpus.offsets[1:]
        target_ids[is_before_end] = corpus.symbols[symbol_indices[is_before_end]]
        unseen_ids = data.corpus.symbols[symbol_indices[target_ids == vocabulary.unk_id]].tolist()
        columns: dict[str, Column] = {
            "anomalous": verdicts.anomalous,
            "log_prob": -model_statistics.total_surprisal - UNSEEN_SURPRISAL * model_statistics.unseen_counts,
            "score": verdicts.score,
            "new_counts": verdicts.new_counts,
            "position": symbol_indices - corpus.offsets[:-1] + 1,
            "seen": SymbolColumn(
                target_ids, unseen_ids if data.labels is None else [data.labels[x] for x in unseen_ids]
            ),
            "unseen": target_ids == vocabulary.unk_id,
            "expected": SymbolColumn(model_statistics.expected_ids),
            "reason": CategoricalColumn(
                np.where(verdicts.anomalous, verdicts.reason, len(_REASONS) - 1), _REASONS
            ),
        }
        if self.silence.waits or self.final_symbols:
            columns["open"] = detector_statistics.is_open
        return Table(len(corpus), data.ids, columns)

    def _find_open_cases(self, corpus: Corpus, batch: InputBatch, vocabulary: Vocabulary) -> Array | bool:
        waits = self.silence.waits
        is_declared = bool(self.final_symbols) and batch.data.ids is not None
        may_be_open = detect_open_cases(corpus, self.final_symbols) if is_declared else True
        if waits is None or np.isnan(batch.as_of):
            return may_be_open & is_declared
        max_waits = waits.longest_waits[waits.get_classes(vocabulary)[get_last_symbols(corpus)]]
        return np.asarray(
            may_be_open & (compute_silences(corpus, batch.as_of) < MAX_SILENCE_FACTOR * max_waits)
        )
