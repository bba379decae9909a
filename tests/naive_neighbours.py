"""Slow reference implementations of the kernels behind `neighbours`."""

from collections import defaultdict
from itertools import pairwise

import numpy as np

from spicefast_kernels.neighbours import candidates as c
from spicefast_kernels.neighbours import cooccurrence as co
from spicefast_kernels.neighbours import item_vectors as iv


def count_direct_neighbours(rows, eos_id):
    """Return each item's neighbours, with their eight channels."""
    table = defaultdict(lambda: defaultdict(lambda: np.zeros(8)))
    counts = defaultdict(int)
    for row in rows:
        last_counted = {}
        for index, item in enumerate([eos_id, *row], -1):
            counts[item] += 1
            before = row[max(index - co.LONG_RANGE, 0) : max(index, 0)][::-1]
            after = row[index + 1 : index + 1 + co.LONG_RANGE]
            for other in {*before, *after}:
                sums = table[item][other]
                sums[co.NEXT] += after[:1] == [other]
                for channel, side in (co.AFTER, after), (co.BEFORE, before):
                    sums[channel] += 1 / (side.index(other) + 1) if other in side[: co.SHORT_RANGE] else 0
                if last_counted.get((item, other), -np.inf) < index - co.LONG_RANGE:
                    last_counted[item, other] = index
                    sums[co.NEAR] += (len(before) + len(after) + 1) ** -co.LENGTH_POWER
    for item, row in table.items():
        for other, sums in row.items():
            sums /= (counts[item] + co.PSEUDOCOUNT) ** co.ITEM_COUNT_POWER * (
                counts[other] + co.PSEUDOCOUNT
            ) ** co.NEIGHBOUR_COUNT_POWER
            sums[co.OVERALL] = sums @ co.CHANNEL_WEIGHTS
    return table


def unpack_table(starts, links, strengths):
    return [
        dict(
            zip(links[low:high].tolist(), co.STRENGTH_VALUES[strengths[low:high]].astype(float), strict=True)
        )
        for low, high in pairwise(starts)
    ]


def count_two_hop_neighbours(rows, max_followed, item_weights):
    table = []
    for item, row in enumerate(rows):
        neighbours = defaultdict(lambda: np.zeros(8), {other: x.copy() for other, x in row.items()})
        table.append(neighbours)
        for middle, a in list(row.items())[:max_followed]:
            for other, b in list(rows[middle].items())[:max_followed]:
                if middle not in (item, other):
                    neighbours[other][co.TWO_HOP_SHORT] += (a[co.AFTER] + a[co.BEFORE]) * (
                        b[co.AFTER] + b[co.BEFORE]
                    )
                    neighbours[other][co.TWO_HOP_NEAR] += a[co.NEAR] * b[co.NEAR]
                    neighbours[other][co.TWO_HOP_AFTER] += a[co.AFTER] * b[co.AFTER]
        for other, sums in neighbours.items():
            sums[co.OVERALL] = sums @ co.CHANNEL_WEIGHTS * item_weights[other]
    return table


def train_item_vectors(text, positions, is_kept, negatives, state):
    """Update `state` in place with one Adagrad batch."""
    sources, targets, source_squares, target_squares = state

    def apply_adagrad(vectors, squares, item, gradient, decay):
        squares[item] += np.mean(gradient**2)
        vectors[item] -= iv.LEARNING_RATE / np.sqrt(squares[item]) * (gradient + decay * vectors[item])

    examples = []
    negative_gradients = np.zeros((len(negatives), iv.DIMENSIONS))
    for index, bits in zip(positions, is_kept, strict=True):
        earlier = text[:index][::-1].tolist()
        earlier = earlier[: min(earlier.index(text[0]), iv.WINDOW)]
        weights = iv.POSITION_DECAY ** np.arange(len(earlier))
        context_items = [
            (x, w / np.linalg.norm(weights))
            for d, (x, w) in enumerate(zip(earlier, weights, strict=True))
            if bits >> d & 1
        ]
        query = sum((w * sources[x] for x, w in context_items), np.zeros(iv.DIMENSIONS))
        keys = targets[[text[index], *negatives]]
        errors = np.exp(keys @ query) / np.exp(keys @ query).sum() - np.eye(len(keys))[0]
        negative_gradients += np.outer(errors[1:], query)
        examples.append((text[index], errors[0] * query, errors @ keys, context_items))
    for item, target_gradient, query_gradient, context_items in examples:
        apply_adagrad(targets, target_squares, item, target_gradient, iv.WEIGHT_DECAY)
        for x, w in context_items:
            apply_adagrad(sources, source_squares, x, w * query_gradient, iv.WEIGHT_DECAY * w**2)
    for item, target_gradient in zip(negatives, negative_gradients, strict=True):
        apply_adagrad(targets, target_squares, item, target_gradient, 0)


def list_recent_items(model, prefix):
    """Return the items of the window, most recent first."""
    return prefix[::-1][: c.WINDOW] or [model.vocabulary.eos_id]


def find_reached_items(model, prefix):
    """Return the channels of each item that the window's rows reach, summed for each decay and overall."""
    rows = unpack_table(*model.catalogue[:3])
    sums = defaultdict(lambda: np.zeros((c.DECAY_COUNT + 1, 8)))
    for d, item in enumerate(list_recent_items(model, prefix)):
        for other, values in list(rows[item].items())[: c.NEIGHBOUR_LIMITS[d]]:
            sums[other] += np.outer([*c.DECAY_WEIGHTS[:, d], c.OVERALL_DECAY_WEIGHTS[d]], values)
    return sums


def compute_features(model, prefix, items):
    """Return the feature rows of the candidates `items`, and the context features."""
    window = list_recent_items(model, prefix)
    sums = find_reached_items(model, prefix)
    arrays = model.arrays
    weights = c.DECAY_WEIGHTS[:, : len(window)] / c.DECAY_WEIGHTS[:, : len(window)].sum(axis=1, keepdims=True)
    queries = (weights @ arrays["sources"][window] / 127).reshape(c.DECAY_COUNT, 2, -1)
    out = np.zeros((c.FIRST_ITEM_ROW + len(items), c.FEATURE_COUNT))
    scales = np.linalg.norm(queries, axis=2, keepdims=True) / c.QUERY_NORM + 1e-12
    rounded = np.round(queries / scales) * scales
    out[c.EOS_ROW, c.FLAGS_START] = out[c.REACHED_ROW, c.FLAGS_START + 1] = -1
    for row, item in zip(out[c.FIRST_ITEM_ROW :], items, strict=True):
        mantissa, exponent = np.frexp(sums[item][: c.DECAY_COUNT].ravel() / c.LOG_OFFSET + 1)
        row[: c.PRODUCTS_START] = exponent + 2 * mantissa - 2
        target = (arrays["targets"][item] - 128.0).reshape(2, -1) / 127
        row[c.PRODUCTS_START : c.RECENCY_COLUMN] = (rounded * target).sum(axis=2).ravel()
        row[c.ITEM_FEATURES_START :] = arrays["traits"][item]
        if item in window:
            row[c.RECENCY_COLUMN] = 1 / (window.index(item) + 1)
            row[c.FREQUENCY_COLUMN] = window.count(item)
            row[c.FLAGS_START :] = 1, window[1:2] == [item]
    item_features = arrays["traits"][window]
    size = min(len(prefix), c.WINDOW)
    window_features = np.log(size + 1), len(set(window)) / len(window), np.linalg.norm(queries[-1, 0]), 1
    return out, np.concatenate([item_features[0], weights[-1] @ item_features, window_features])


def compute_distribution(model, prefix, items, rows, context, network):
    """Return the probability of each output, given the candidates with their features."""
    input_weights, context_weights, hidden_weights, bias, output_weights = network
    logits = (
        np.maximum(np.maximum(rows @ input_weights + context @ context_weights, 0) @ hidden_weights + bias, 0)
        @ output_weights
    )
    reached_scores = np.zeros(model.vocabulary.output_size)
    for item, sums in find_reached_items(model, prefix).items():
        reached_scores[item] = sums[-1, co.OVERALL] * (
            item not in items and item not in list_recent_items(model, prefix)
        )
    exp_logits = np.exp(logits - logits.max())
    exp_logits[c.REACHED_ROW] *= reached_scores.any()
    out = exp_logits[c.POPULARITY_ROW] * model.arrays["shares"][:-1] + exp_logits[
        c.REACHED_ROW
    ] * reached_scores / (reached_scores.sum() or 1)
    out[[model.vocabulary.eos_id, *items]] += exp_logits[
        [c.EOS_ROW, *range(c.FIRST_ITEM_ROW, len(exp_logits))]
    ]
    return out / exp_logits.sum()
