"""The network that reads an event log's times and attributes."""

import logging
from typing import cast

import numpy as np

from spicefast.data.corpus import Corpus
from spicefast.data.prefixes import build_targets, zero_prefix_lengths
from spicefast.predictors.base import Predictor
from spicefast.predictors.events import EventNetwork
from spicefast.training import extra
from spicefast.training.auto.candidate import Candidate
from spicefast.training.auto.family import MemberFamily
from spicefast.training.auto.selection import Selection
from spicefast.training.context import TrainingContext
from spicefast.training.events import limits
from spicefast.training.events.networks import train_next_event_network
from spicefast.training.overhead import has_time_for_torch
from spicefast_kernels import Array

_log = logging.getLogger(__name__)
# Times count as useful if they lower the loss by `_MIN_TIME_GAIN` nats and by `_MIN_STANDARD_ERRORS` standard
# errors. Even useless ones lower it a little, because the network mostly trains with them.
_MIN_TIME_GAIN = 0.01
_MIN_STANDARD_ERRORS = 1.5


class EventNetworkFamily(MemberFamily):
    name = "event network"
    # An event log gains most from this network and from the time network.
    budget_fraction = 0.6

    def requires_mixture(self, context: TrainingContext) -> bool:
        return _can_read_columns(context)

    def is_applicable(self, context: TrainingContext) -> bool:
        return (
            not extra.find_missing_packages() and _can_read_columns(context) and has_time_for_torch(context)
        )

    def report_skipped(self, context: TrainingContext) -> None:
        if _can_read_columns(context):
            _log.warning("For lack of time, the log's times and attributes do not bear on the next symbol.")
        elif context.corpus.columns is not None:
            _log.warning(
                "With over %s symbols, times and attributes do not bear on the next one.",
                f"{limits.MAX_EVENT_OUTPUTS:,}",
            )

    def add_members(self, context: TrainingContext, selection: Selection) -> None:
        """Require the network regardless of latency, if timestamps help or attributes were requested.

        An attribute may determine one rare transition, which no mean over the validation data would show.
        """
        model, refit, trained_context = train_next_event_network(context, self.epochs)
        schema = context.schema
        if not (schema.attributes or _do_times_help(model, selection.candidates[0].model, context.valid)):
            _log.info("On validation data, the log's times do not help to predict the next symbol.")
            return
        input_names = ["times"] * bool(schema.clock) + ["attributes"] * bool(schema.attributes)
        candidate = Candidate(
            f"network with {' and '.join(input_names)}",
            model,
            refit,
            group=self.name,
            latency=self._estimate_latency(cast(EventNetwork, model)),
            is_required=True,
            reads_columns=True,
        )
        selection.add_trained(candidate, trained_context)

    def _estimate_latency(self, model: EventNetwork) -> float:
        member_count, _, units = model.arrays["first"].shape
        member_latency = 3 * units + 6 * self.latency.output_size
        return float(400 + 5 * self.latency.prefix_length + member_count * member_latency)


def _can_read_columns(context: TrainingContext) -> bool:
    return context.corpus.columns is not None and context.vocabulary.output_size <= limits.MAX_EVENT_OUTPUTS


def _do_times_help(network: Predictor, baseline: Predictor, valid: Corpus) -> bool:
    """Whether timestamps improve `network` on `valid`, and it beats `baseline` alone or averaged with it."""
    first = zero_prefix_lengths(valid)
    targets = build_targets(valid, network.vocabulary.eos_id)
    timed_probs = network.query_prefixes(valid, first, targets=targets).likelihoods
    untimed_probs = network.query_prefixes(valid.with_columns(None), first, targets=targets).likelihoods
    baseline_probs = baseline.query_prefixes(valid, first, targets=targets).likelihoods
    mean_probs = (timed_probs + baseline_probs) / 2
    return _is_better(timed_probs, untimed_probs) and (
        _is_better(timed_probs, baseline_probs) or _is_better(mean_probs, baseline_probs)
    )


def _is_better(probs: Array, reference_probs: Array) -> bool:
    gains = np.log(probs / reference_probs)
    return bool(gains.mean() > max(_MIN_TIME_GAIN, _MIN_STANDARD_ERRORS * gains.std() / len(gains) ** 0.5))
