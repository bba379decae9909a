"""The networks for events, as in `spicefast_kernels.events.tabular`."""

from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np

from spicefast.engine.lowering.history import compute_inputs
from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.tensor import Tensor, concatenate, look_up, search_sorted, where
from spicefast.predictors.events import QUANTILE_LEVELS, EventModel, EventNetwork, TimePredictor
from spicefast.predictors.outcomes import OutcomePredictor
from spicefast_kernels import Array
from spicefast_kernels.events.tabular import CATEGORY, COUNT


def lower_event_network(model: EventNetwork, prefixes: Prefixes) -> Tensor:
    (rows,) = _compute_heads(model, prefixes)
    return rows


def lower_times(model: TimePredictor, prefixes: Prefixes) -> tuple[Tensor, Tensor]:
    """Return float64 (batch, LEVELS) quantiles of the time to the next event and of the remaining time."""
    next_event_probs, remaining_probs = _compute_heads(model, prefixes)
    next_event_quantiles = _compute_quantiles(next_event_probs, model.arrays["wait_bins"])
    remaining_quantiles = _compute_quantiles(remaining_probs, model.arrays["remaining_bins"])
    return next_event_quantiles, remaining_quantiles.clip(low=next_event_quantiles)


def lower_outcomes(model: OutcomePredictor, prefixes: Prefixes) -> dict[str, tuple[Tensor, int]]:
    """Return the outputs `target` and `chances`, as far as `model` has them, each with its width."""
    heads = _compute_heads(model, prefixes)
    outputs = {"target": (heads.pop(0), len(model.target_labels))} if model.target_labels else {}
    if heads:
        outputs["chances"] = concatenate([head.slice(1, 2) for head in heads]), len(heads)
    return outputs


def _compute_heads(model: EventModel, prefixes: Prefixes) -> list[Tensor]:
    """Return each head's probabilities, averaged over the ensemble members."""
    encoded = _encode_inputs(
        model, compute_inputs(model.history_encoder, model.settings["latest"], prefixes), prefixes
    )
    member_logits = []
    for layer_weights in zip(*(model.arrays[name] for name in ("first", "second", "third")), strict=True):
        value = encoded
        for index, weights in enumerate(layer_weights):
            prefixes.require_row_width(weights.shape[1])
            value = (value.apply("Relu") if index else value) @ weights[:-1] + weights[-1]
        member_logits.append(value)
    return [
        reduce(add, (logits.slice(start, stop).apply("Softmax") for logits in member_logits))
        / len(member_logits)
        for start, stop in pairwise(model.head_offsets.tolist())
    ]


def _encode_inputs(model: EventModel, inputs: Tensor, prefixes: Prefixes) -> Tensor:
    """Return float32 (batch, keys): the coefficient of each first-layer weight row. Each input sets two."""
    starts = model.arrays["starts"]
    zeros = prefixes.fill_rows(len(model.arrays["keys"]), 0)
    used_inputs = np.flatnonzero(np.diff(starts))
    if not len(used_inputs):
        return zeros
    input_types = model.arrays["kinds"][used_inputs]
    is_category = prefixes.graph.add_constant(input_types == CATEGORY)
    is_count = prefixes.graph.add_constant(input_types == COUNT)
    last_indices = starts[used_inputs + 1] - 1
    values = inputs.take(used_inputs, axis=1)

    keys = prefixes.graph.add_constant(model.arrays["keys"])
    first_indices = prefixes.tile_row(starts[used_inputs], "int32")
    lower = search_sorted(keys, values, first_indices, last_indices - 1, int(np.diff(starts).max()) - 2)
    upper = where(is_category, last_indices, lower + 1)
    lower_key = keys.take(lower)
    fraction = ((values - lower_key) / (keys.take(upper) - lower_key)).clip(0, 1)
    fraction = where(is_category, (~lower_key.equals(values)).astype("float64"), fraction)
    lower_weight = where(is_count, (values > 0).astype("float64"), 1 - fraction)
    upper_weight = where(is_count, values.clip(low=1).log(), fraction)
    is_unknown = values.is_nan()
    weights = concatenate([where(is_unknown, 0, x) for x in (lower_weight, upper_weight)])
    return zeros.put_along_rows(concatenate([lower, upper]), weights.astype("float32"))


def _compute_quantiles(probs: Tensor, bins: Array) -> Tensor:
    """`probs` is (batch, bins), and each row of `bins` holds the quantiles within that bin."""
    bin_count, quantile_count = bins.shape
    probs = probs.astype("float64")
    is_below = probs.cumsum().unsqueeze(1) < QUANTILE_LEVELS[:, None]
    bin_indices = is_below.astype("int32").sum(keepdims=False).clip(high=bin_count - 1)
    mass_below = probs.cumsum(exclusive=1).take_along_rows(bin_indices)
    fractions = (QUANTILE_LEVELS - mass_below) / probs.take_along_rows(bin_indices).clip(low=1e-30)
    columns = (fractions.clip(0, 1) * (quantile_count - 1)).apply("Round").astype("int32")
    return look_up(bins.ravel(), bin_indices * quantile_count + columns)
