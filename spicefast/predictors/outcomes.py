"""A network that predicts how a case turns out: its target's label, and which symbols are still to come."""

from typing import Any, NamedTuple, Self

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import count_rows, iter_prefix_batches
from spicefast.predictors.events import EventModelWrapper
from spicefast.validation import check_integer, check_setting
from spicefast_kernels import Array

# A history has up to a few thousand numbers.
_MAX_HISTORY_ROWS = 2048


class OutcomeProbabilities(NamedTuple):
    target: Array
    """(prefixes, labels). It has no columns if the model has no target."""
    chances: Array
    """(prefixes, outcome symbols): the probability that each symbol occurs after the prefix."""


class OutcomePredictor(EventModelWrapper):
    """It has a softmax head for the target, if any, and then one of two classes for each outcome symbol."""

    KIND = "outcomes"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.target_name: str | None = self.settings["target"]
        self.target_labels: list[str] = self.settings["labels"]
        self.outcome_symbols: list[int] = self.settings["outcomes"]
        head_sizes = [len(self.target_labels)] * bool(self.target_labels) + [2] * len(self.outcome_symbols)
        self.head_offsets = np.cumsum([0, *head_sizes])

    @property
    def outcome_model(self) -> "OutcomePredictor":
        return self

    def predict_outcomes(self, batch: Corpus, first: Array) -> OutcomeProbabilities:
        """`batch` and `first` select the prefixes, as in `probabilities`."""
        outputs = np.empty((count_rows(batch, first, self.vocabulary), self.head_offsets[-1]), np.float32)
        for rows, part, part_first in iter_prefix_batches(batch, first, _MAX_HISTORY_ROWS):
            outputs[rows] = self._compute_outputs(self.history_encoder.compute_histories(part, part_first))
        label_count = len(self.target_labels)
        return OutcomeProbabilities(outputs[:, :label_count], outputs[:, label_count + 1 :: 2])

    def describe(self) -> dict[str, Any]:
        description = self.inner.describe()
        if self.target_name is not None:
            description |= {"target": self.target_name, "target_labels": self.target_labels}
        if self.outcome_symbols:
            description["outcomes"] = [self.vocabulary.labels[x] for x in self.outcome_symbols]
        if effects := self.settings["attribute_effects"]:
            description["attribute_effects"] = dict(effects)
        return description

    def validate(self) -> Self:
        labels = self.target_labels
        are_texts = type(labels) is list and all(type(x) is str for x in labels)
        check_setting("labels", labels, are_texts and len(set(labels)) == len(labels), "be distinct texts")
        has_name = type(self.target_name) is str
        check_setting("target", self.target_name, has_name == bool(labels), "be a text if there are labels")
        for symbol in self.outcome_symbols:
            check_integer("outcomes", symbol, 0, len(self.vocabulary) - 1)
        check_setting("outcomes", self.outcome_symbols, labels or self.outcome_symbols, "not be empty")
        check_integer("rarest_label", self.settings["rarest_label"], 0, max(len(labels) - 1, 0))
        return super().validate()
