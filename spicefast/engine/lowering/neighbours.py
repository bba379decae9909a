"""The features and the scorer of `neighbours`, as in `spicefast_kernels.neighbours.candidates` and `scorer`.

The kernels compute in fixed point. These nodes hold the same integers in float32.
"""

import math

import numpy as np

from spicefast.engine.lowering.candidates import (
    CANDIDATE_COUNT,
    ENTRY_COUNT,
    LINK_AGES,
    Candidates,
    find_candidates,
)
from spicefast.engine.lowering.prefixes import Prefixes, stack_rows
from spicefast.engine.tensor import Tensor, as_int64, concatenate, look_up, where
from spicefast.predictors.neighbours import Neighbours
from spicefast_kernels import Array
from spicefast_kernels.neighbours import scorer
from spicefast_kernels.neighbours.candidates import (
    DECAY_COUNT,
    DECAY_WEIGHTS,
    EOS_ROW,
    FEATURE_COUNT,
    FEATURE_SCALE,
    FIRST_ITEM_ROW,
    FLAGS_START,
    HALF_DIMENSIONS,
    ITEM_FEATURE_COUNT,
    LOG_OFFSET,
    MAX_CANDIDATE_ROWS,
    POPULARITY_ROW,
    QUERY_NORM,
    REACHED_ROW,
    WINDOW,
)
from spicefast_kernels.neighbours.cooccurrence import CHANNELS, STRENGTH_VALUES

# Multiplied by this, every decoded co-occurrence weight is exact in float16.
_WEIGHT_SCALE = 256
_INT8_MAX = 127
_DECAY_SUMS = np.cumsum(DECAY_WEIGHTS, axis=1).T
"""Cumulative decay weights, indexed by [window length - 1, decay schedule]."""


def lower_neighbours(model: Neighbours, prefixes: Prefixes) -> Tensor:
    boundary = model.vocabulary.eos_id
    prefixes.requirements.allows_tf32 = False
    candidates = find_candidates(model, prefixes)
    logits = _compute_logits(model, *_compute_features(model, prefixes, candidates))

    is_present = candidates.is_present.astype("float32")
    candidate_scores = candidates.scores.take_along_rows(candidates.slots)
    other_scores = candidates.scores.put_along_rows(candidates.slots, candidate_scores * (1 - is_present))
    other_score_sum = other_scores.sum_rows(ENTRY_COUNT)
    logits = where(concatenate([prefixes.fill_rows(FIRST_ITEM_ROW, 1), is_present]) > 0, logits, -1e30)
    has_items = prefixes.fill_rows(1, boundary > 0)
    is_possible = concatenate(
        [prefixes.fill_rows(1, 1), (other_score_sum > 0).astype("float32"), has_items, is_present]
    )
    probs = (logits - logits.max()).clip(low=scorer.MIN_LOGIT).exp() * is_possible
    probs = probs / probs.sum_rows(MAX_CANDIDATE_ROWS)

    slot_probs = other_scores * (probs.slice(REACHED_ROW, REACHED_ROW + 1) / other_score_sum.clip(low=1e-20))
    slot_probs = slot_probs.put_along_rows(
        candidates.slots, probs.slice(FIRST_ITEM_ROW, MAX_CANDIDATE_ROWS), "add"
    )
    # Only one entry of an item is not 0, so these sums do not depend on their order.
    ids = concatenate([candidates.entry_items.clip(high=boundary), prefixes.fill_rows(1, boundary, "int32")])
    values = concatenate([slot_probs, probs.slice(EOS_ROW, EOS_ROW + 1)])
    rows = probs.slice(POPULARITY_ROW, POPULARITY_ROW + 1) * model.arrays["shares"][:-1]
    return rows.put_along_rows(ids, values, "add")


def _truncate(value: Tensor) -> Tensor:
    return value.astype("int32").astype("float32")


def _compute_features(model: Neighbours, prefixes: Prefixes, candidates: Candidates) -> tuple[Tensor, Tensor]:
    """Return the candidates' features (batch, candidates, FEATURES) and the context (batch, CONTEXT)."""
    items = candidates.entry_items.take_along_rows(candidates.slots)
    length = prefixes.lengths.clip(high=WINDOW)
    decay_sums = look_up(_DECAY_SUMS, length.clip(low=1) - 1).reshape(-1, DECAY_COUNT)
    in_window = candidates.in_window.astype("float32").unsqueeze()
    products, scales = _compute_products(model, candidates.window, in_window, items, decay_sums)

    # A candidate from the window has its age as its slot.
    is_repeat = candidates.slots < WINDOW
    recency = np.zeros(ENTRY_COUNT, np.float32)
    recency[:WINDOW] = FEATURE_SCALE // (np.arange(WINDOW) + 1)
    occurs = items.unsqueeze().equals(candidates.window.unsqueeze(1)).astype("float32")
    history = stack_rows(
        [look_up(recency, candidates.slots), occurs.sum(keepdims=False) * FEATURE_SCALE], axis=2
    )
    feature_table = prefixes.graph.add_constant(model.arrays["traits"])
    item_features = _truncate(feature_table.take(items) * FEATURE_SCALE)
    features = [
        _compute_channel_features(model, prefixes, candidates),
        products,
        history,
        item_features.slice(0, ITEM_FEATURE_COUNT - 2),
        where(
            is_repeat.unsqueeze(),
            FEATURE_SCALE,
            item_features.slice(ITEM_FEATURE_COUNT - 2, ITEM_FEATURE_COUNT - 1),
        ),
        item_features.slice(ITEM_FEATURE_COUNT - 1, ITEM_FEATURE_COUNT) + occurs.slice(1, 2) * FEATURE_SCALE,
    ]

    window_features = feature_table.take(candidates.window) * in_window
    context = [
        window_features.take(0, axis=1),
        (window_features * DECAY_WEIGHTS[-1][:, None]).sum(axis=1, keepdims=False)
        / decay_sums.slice(DECAY_COUNT - 1, DECAY_COUNT),
        (length.astype("float32") + 1).log(),
        candidates.distinct_count / in_window.sum(axis=1, keepdims=False),
        scales.slice(2 * DECAY_COUNT - 2, 2 * DECAY_COUNT - 1) * (QUERY_NORM * _INT8_MAX),
        prefixes.fill_rows(1, 1),
    ]
    return concatenate(features), concatenate(context)


def _compute_channel_features(model: Neighbours, prefixes: Prefixes, candidates: Candidates) -> Tensor:
    """Return (batch, candidates, WAYS * CHANNELS): log of the window's decay-weighted co-occurrences."""
    prefixes.require_row_width(CANDIDATE_COUNT * WINDOW * CHANNELS)
    candidate_indices = where(
        candidates.is_present, prefixes.tile_row(range(CANDIDATE_COUNT), "int32"), CANDIDATE_COUNT
    )
    slot_candidates = prefixes.fill_rows(ENTRY_COUNT, CANDIDATE_COUNT, "int32")
    slot_candidates = slot_candidates.put_along_rows(candidates.slots, candidate_indices)
    link_candidates = slot_candidates.take_along_rows(candidates.entry_slots.slice(WINDOW, ENTRY_COUNT))
    # A candidate has at most one link from each age. The links of all other items go to an extra row.
    links = prefixes.fill_rows((CANDIDATE_COUNT + 1) * WINDOW, len(model.arrays["neighbours"]), "int32")
    links = links.put_along_rows(link_candidates * WINDOW + LINK_AGES, candidates.links)

    cooccurrence_weights = (STRENGTH_VALUES * _WEIGHT_SCALE).astype(np.float16)[model.arrays["strengths"]]
    cooccurrence_weights = np.pad(cooccurrence_weights, [(0, 1), (0, 0)])
    values = look_up(cooccurrence_weights, links.slice(0, CANDIDATE_COUNT * WINDOW)).astype("float32")
    sums = values.reshape(-1, WINDOW * CHANNELS) @ np.kron(DECAY_WEIGHTS.T / _WEIGHT_SCALE, np.eye(CHANNELS))

    # The kernel approximates log2 from a float's bits: the exponent, plus the mantissa as a fraction.
    ratios = (sums + LOG_OFFSET) / LOG_OFFSET
    exponents = (ratios.log() / math.log(2)).astype("int32")
    mantissas = ratios / look_up(2 ** np.arange(64, dtype=np.float32), exponents) - 1
    logarithms = exponents.astype("float32") * FEATURE_SCALE + (mantissas * FEATURE_SCALE).apply("Floor")
    return logarithms.reshape(-1, CANDIDATE_COUNT, DECAY_COUNT * CHANNELS)


def _compute_products(
    model: Neighbours, window: Tensor, in_window: Tensor, items: Tensor, decay_sums: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the products of `items` and the window's mean vectors, and their scales (batch, 2 * WAYS).

    There is one product for each decay schedule and each half of the embedding.
    """
    decay_indices = np.arange(DECAY_COUNT).repeat(2)
    half_masks = np.tile(np.eye(2).repeat(HALF_DIMENSIONS, axis=1), (DECAY_COUNT, 1))
    input_embeddings = look_up(model.arrays["sources"], window).astype("float32") * in_window
    queries = (input_embeddings.coerce(DECAY_WEIGHTS[decay_indices]) @ input_embeddings) * half_masks
    norms = (queries * queries).sum_rows(2 * HALF_DIMENSIONS).apply("Sqrt") + 1e-3
    queries = (queries * (QUERY_NORM / norms)).apply("Round")
    scales = norms.reshape(-1, 2 * DECAY_COUNT) / (
        decay_sums.take(decay_indices, axis=1) * (QUERY_NORM * _INT8_MAX**2)
    )
    output_embeddings = (
        look_up(model.arrays["targets"], items).astype("float32") - model.arrays["targets"][-1]
    )
    products = output_embeddings @ queries.apply("Transpose", perm=[0, 2, 1])
    return _truncate(products * (scales * FEATURE_SCALE).unsqueeze(1)), scales


def _compute_logits(model: Neighbours, features: Tensor, context: Tensor) -> Tensor:
    """Return (batch, ROWS): the logits of END, the other reached items, all items, and each candidate."""
    input_weights, context_weights, hidden_weights, bias, output_weights = model.fixed_point_scorer
    row_indicators = np.zeros((MAX_CANDIDATE_ROWS, FEATURE_COUNT))
    row_indicators[EOS_ROW, FLAGS_START] = row_indicators[REACHED_ROW, FLAGS_START + 1] = -FEATURE_SCALE
    features = (
        features.graph.add_node("Pad", features, as_int64(0, FIRST_ITEM_ROW, 0, 0, 0, 0)) + row_indicators
    )
    sums = features @ _unpack_pairs(input_weights) + _truncate(context @ context_weights).unsqueeze(1)
    hidden = (sums / (1 << scorer.ACTIVATION_SHIFT)).apply("Floor").clip(0, scorer.MAX_INT16)
    hidden = (hidden @ _unpack_pairs(hidden_weights) + bias).apply("Relu")
    return (hidden @ output_weights[:, None]).reshape(-1, MAX_CANDIDATE_ROWS)


def _unpack_pairs(pairs: Array) -> Array:
    """Return the int16 matrix whose rows `scorer.convert_to_fixed_point` packed in pairs."""
    return pairs.view(np.int16).reshape(*pairs.shape, 2).swapaxes(1, 2).reshape(-1, pairs.shape[1])
