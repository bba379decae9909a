"""A slow, obvious reference implementation of each kernel."""

import math
import re
from collections import Counter
from itertools import groupby, pairwise, product

import numpy as np


def parse_spice(text):
    """Return the sequences, or None if a line is malformed."""
    rows = []
    for line in re.split(rb"[\r\n]", text):
        fields = [field for field in re.split(rb"[ \t,;]", line) if field]
        if not all(field.isdigit() and int(field) < 2**31 for field in fields):
            return None
        if fields:
            if int(fields[0]) != len(fields) - 1:
                return None
            rows.append([int(field) for field in fields[1:]])
    return rows


def list_prefixes(rows, min_lengths):
    return [row[:n] for row, start in zip(rows, min_lengths, strict=True) for n in range(start, len(row) + 1)]


def build_windows(rows, min_lengths, k, pad):
    return [([pad] * k + prefix)[-k:] for prefix in list_prefixes(rows, min_lengths)]


def list_targets(rows, min_lengths, eos_id):
    return [symbol for row, start in zip(rows, min_lengths, strict=True) for symbol in [*row, eos_id][start:]]


def select_top_k(rows, k):
    return [sorted(range(len(row)), key=lambda i: (-row[i], i))[:k] for row in rows]


def split_tokens(text):
    return [line.split() for line in text.splitlines() if line.split()]


def summarise_surprisal(probs):
    """Return the total and maximum surprisal, the count of zeros in `probs`, and its minimum's index."""
    surprisals = [-math.log(p) for p in probs if p]
    return sum(surprisals), max(surprisals, default=0), probs.count(0), probs.index(min(probs))


def count_new_ngrams(training, row, length):
    """Count the prefixes of `row` that end in `length` symbols that no training prefix ends in."""

    def list_suffixes(row):
        return [("start", *row[:n])[-length:] if length else () for n in range(len(row) + 1)]

    training_suffixes = {suffix for other in training for suffix in list_suffixes(other)}
    return sum(suffix not in training_suffixes for suffix in list_suffixes(row))


def compute_count_distance(row, other, column_count, unk_id):
    row_counts, other_counts = (
        Counter(["end", *(None if s == unk_id else s % column_count for s in x)]) for x in (row, other)
    )
    roots = [(math.sqrt(row_counts[key]), math.sqrt(other_counts[key])) for key in row_counts | other_counts]
    return sum(abs(a - b) for a, b in roots) / sum(a + b for a, b in roots)


def apply_folded_layer(window, tables, scale, cap):
    """`tables` has one (height, inputs, width) array for each group."""
    features = []
    for table in tables:
        starts = range(len(window) - len(table) + 1)
        sums = [sum(table[j, window[start + j]] for j in range(len(table))) for start in starts]
        features.extend(np.max(sums, axis=0))
    return np.clip(np.multiply(features, scale), 0, cap)


def run_lstm(network, prefix):
    """Return the hidden state of a whole-prefix network after `prefix`."""
    (w, w_bias), (r, r_bias) = network.first_layers
    hidden = cell = np.zeros(r.shape[1])
    for step, symbol in enumerate([network.vocabulary.eos_id, *prefix]):
        vector = network.embedding[symbol] + network.positions[min(step, network.window - 1)]
        *gates, candidate = np.split(w @ vector + w_bias + r @ hidden + r_bias, 4)
        input_gate, output_gate, forget_gate = 1 / (1 + np.exp(-np.array(gates)))
        cell = forget_gate * cell + input_gate * np.tanh(candidate)
        hidden = output_gate * np.tanh(cell)
    return hidden


def count_ngrams(rows, eos_id, order):
    """Count n-grams in `rows` padded with a start symbol, `eos_id + 1`, and with `eos_id`."""
    padded = [(eos_id + 1, *row, eos_id) for row in rows]
    return Counter(
        row[i : i + n] for row in padded for n in range(1, order + 1) for i in range(len(row) - n + 1)
    )


def _count_successors(counts, context, eos_id):
    return np.array([counts[(*context, symbol)] for symbol in range(eos_id + 1)], float)


def _list_contexts(prefix, eos_id, order):
    padded = (eos_id + 1, *(symbol if symbol < eos_id else "unknown" for symbol in prefix))
    return [padded[len(padded) - n :] for n in range(min(order, len(padded) + 1))]


def predict_kneser_ney(rows, eos_id, parameters, prefix):
    """`parameters` has three discounts and a strength for each order."""
    order = len(parameters)
    row = np.full(eos_id + 1, 1 / (eos_id + 1))
    counts = count_ngrams(rows, eos_id, order)
    adjusted = Counter(gram[1:] for gram in counts)
    adjusted.update({gram: n for gram, n in counts.items() if len(gram) == order or gram[0] == eos_id + 1})
    for context, order_parameters in zip(_list_contexts(prefix, eos_id, order), parameters, strict=False):
        successor_counts = _count_successors(adjusted, context, eos_id)
        if successor_counts.any():
            discounts = np.array([0, *order_parameters[:3]])[np.minimum(successor_counts, 3).astype(int)]
            row = (successor_counts - discounts + (discounts.sum() + order_parameters[3]) * row) / (
                successor_counts.sum() + order_parameters[3]
            )
    return row


def predict_weighted_ngrams(rows, eos_id, weights, prefix):
    """Return the mean over the orders whose context was seen, or else the longest seen context's estimate."""
    counts = count_ngrams(rows, eos_id, max(weights))
    successor_counts = {
        n: _count_successors(counts, _list_contexts(prefix, eos_id, n)[-1], eos_id)
        for n in range(1, max(weights) + 1)
    }
    estimates = {n: row / row.sum() for n, row in successor_counts.items() if row.any()}
    used = {n: weight for n, weight in weights.items() if n in estimates} or {max(estimates): 1}
    return sum(weight * estimates[n] for n, weight in used.items()) / sum(used.values())


def count_words(rows, anchors_start, anchors_end):
    """Count whole sequences, prefixes, suffixes or factors."""
    return Counter(
        tuple(row[i:j])
        for row in rows
        for i in range(1 if anchors_start else len(row) + 1)
        for j in range(len(row) if anchors_end else i, len(row) + 1)
    )


def run_forward_pass(automaton, signed, prefix, leak=0):
    start, transitions, readout, mass, restart = (array.astype(float) for array in automaton)
    state = start
    for symbol in prefix:
        next_states = (
            [(x + leak * restart) @ transitions[symbol] for x in (state, restart)]
            if symbol < len(transitions)
            else []
        )
        state = next((x for x in next_states if x.any() and (signed or x @ mass > 0)), restart)
        state = state / np.abs(state).sum()
    scores = np.maximum(state @ readout, 0)
    return scores / scores.sum() if scores.any() else np.full(len(scores), 1 / len(scores))


def follow_match(ngram_probs, eos_id, order, decay, prefix):
    """Return the matched context and its confidence. `ngram_probs` holds every known n-gram."""
    history = match = (eos_id + 1,)
    confidence = 1 - decay
    for symbol in prefix:
        history += (symbol if symbol < eos_id else "unknown",)
        exact = next(
            history[i:]
            for i in range(max(len(history) - order + 1, 0), len(history) + 1)
            if history[i:] in ngram_probs
        )
        context = match[max(len(match) - order + 2, 0) :]
        is_match = (*context, history[-1]) in ngram_probs
        successors = [(*context, s) for s in range(eos_id) if (*context, s) in ngram_probs]
        match = (*context, symbol) if is_match else max(successors, key=ngram_probs.get, default=None)
        confidence = confidence * decay + (1 - decay) * is_match
        if match is None or 1 - decay ** len(exact) >= confidence - 1e-7:
            match = exact
            confidence = 1 - decay ** len(exact)
    return match, confidence


def find_neighbours(text, eos_id, prefix, lags, width):
    """Return the neighbours' positions, for 63-bit sort keys with 4 bits for each symbol."""

    def compute_key(history):
        recent = list(history[::-1])
        codes = [symbol + 1 for symbol in recent[: recent.index(eos_id) + 1 if eos_id in recent else None]]
        return int("".join(f"{code:04b}" for code in codes).ljust(63, "0")[:63], 2)

    window = ([eos_id] * 32 + list(prefix))[-32:]
    order = sorted(range(32, len(text) - 32), key=lambda index: compute_key(text[:index]))
    positions = []
    width = min(width, len(order))
    for lag in (lag for lag in lags if lag == 0 or lag + 1 < min(len(prefix), 32)):
        lower_bound = max(
            sum(compute_key(text[:index]) < compute_key(window[: 32 - lag]) for index in order[::4]) - 1, 0
        )
        low = min(max(4 * lower_bound + (4 - width) // 2 + 1, 0), len(order) - width)
        positions += [index + lag for index in order[low : low + width]]
    return positions


def compute_vote_distribution(text, eos_id, prefix, positions, agreement, null, substitutions):
    window = np.array([eos_id] * 32 + list(prefix))[-32:]
    length = min(len(prefix), 32)
    row = np.full(eos_id + 1, np.exp(null[length]) / (eos_id + 1))
    for index in positions:
        agrees = (text[index - 32 : index] == window) & (np.arange(32) >= 31 - length)
        row += (
            np.exp(agreement @ agrees)
            * (substitutions if len(substitutions) else np.eye(eos_id + 1))[text[index]]
        )
    return row / row.sum()


def compute_hmm_counts(transitions, emissions, words):
    """Sum over every path. `emissions` is (outputs, states), and the last state is the start."""
    likelihood = 0
    transition_counts = np.zeros(transitions.shape)
    emission_counts = np.zeros(emissions.shape)
    for word in words:
        paths = [(-1, *path) for path in product(range(len(transitions) - 1), repeat=len(word))]
        weights = np.array([transitions[p[:-1], p[1:]].prod() * emissions[word, p[1:]].prod() for p in paths])
        likelihood += np.log(weights.sum())
        for path, posterior in zip(paths, weights / weights.sum(), strict=True):
            np.add.at(transition_counts, (path[:-1], path[1:]), posterior)
            np.add.at(emission_counts, (word, path[1:]), posterior)
    return likelihood, transition_counts, emission_counts


def compute_gate_features(probs, length):
    features = []
    for member, member_probs in enumerate(probs.T):
        features += [
            member_probs.max() + 1e-4,
            1.001 - member_probs.max(),
            1.001 - member_probs.sum(),
            *(member_probs @ probs[:, : member + 1] + 1e-4),
        ]
    return [*np.log(features), np.log1p(length), 1]


def apply_gate(probs, features, hidden_weights, output_weights):
    """Return the members' weights and the candidates' probabilities."""
    scores, exponents = np.split(
        np.concatenate([np.tanh(features @ hidden_weights), features]) @ output_weights, 2
    )
    weights = np.exp(scores) / np.exp(scores).sum()
    means = probs @ weights
    unnormalized = means * np.prod((probs + 1e-4) ** (0.3 * exponents), axis=1)
    return weights, unnormalized / unnormalized.sum() * means.sum()


def compute_edit_distance(a, b):
    """Return the optimal string alignment distance (edits and adjacent swaps, no symbol edited twice)."""
    d = [[i + j if 0 in (i, j) else 0 for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            d[i][j] = min(d[i - 1][j] + 1, d[i][j - 1] + 1, d[i - 1][j - 1] + (a[i - 1] != b[j - 1]))
            if min(i, j) > 1 and (a[i - 1], a[i - 2]) == (b[j - 2], b[j - 1]):
                d[i][j] = min(d[i][j], d[i - 2][j - 2] + 1)
    return d[-1][-1]


def find_medoid(rows, max_compared=1024):
    def compute_distance(a, b):
        excess = abs(len(a[max_compared:]) - len(b[max_compared:]))
        return (compute_edit_distance(a[:max_compared], b[:max_compared]) + excess) / max(len(a), len(b), 1)

    totals = [sum(compute_distance(a, b) for b in rows) for a in rows]
    return next(i for i, total in enumerate(totals) if total <= min(totals) + 1e-9)


def compute_event_positions(cases, max_idle_events):
    """Return each event's position in its case. It resets after over `max_idle_events` other events."""
    last_indices = {}
    positions = []
    for index, case in enumerate(cases):
        continues_case = case in last_indices and index - last_indices[case] - 1 <= max_idle_events
        positions.append(positions[last_indices[case]] + 1 if continues_case else 1)
        last_indices[case] = index
    return positions


def compute_event_inputs(symbols, columns, eos_id, attribute_count, counted_symbols, max_time):
    """Return the event networks' inputs for one prefix. `columns` has a row for each symbol."""
    nan = math.nan
    window = [*symbols[::-1], *[eos_id] * 5][:5]
    times = [row[0] for row in columns]
    timed = [i for i, time in enumerate(times) if not math.isnan(time)]
    start, now = (times[timed[0]], times[timed[-1]]) if timed else (nan, nan)
    recent = [*times[::-1], nan, nan, nan]

    def cross_features(value, symbol):
        return (value + math.e) * (symbol + math.pi)

    pair = cross_features(*window[:2])
    inputs = [*window, pair, cross_features(pair, window[2]), now // 86400 % 7, len(symbols)]
    inputs += [len(symbols) - 1 - (timed or [-1])[-1], now - start, now % 86400, min(now, max_time)]
    inputs += [recent[0] - recent[1], recent[1] - recent[2]]
    for j in range(1, attribute_count + 1):
        observed = [(row[j], i) for i, row in enumerate(columns) if j < len(row) and not math.isnan(row[j])]
        runs = [list(run) for _, run in groupby(observed, lambda x: x[0])]
        if not runs:
            inputs += [nan] * 11
            continue
        value, previous, earlier = [*(run[0][0] for run in runs[::-1]), nan, nan][:3]
        inputs += [value, cross_features(value, window[0]), previous, observed[0][0]]
        inputs += [(value == observed[0][0]) + 2 * (value == earlier), value, value - now, len(runs) - 1]
        inputs += [len(runs[-1]), now - times[runs[-1][0][1]], len(symbols) - 1 - observed[-1][1]]
    for symbol in counted_symbols:
        inputs += [symbols.count(symbol), now - dict(zip(symbols, times, strict=True)).get(symbol, nan)]
    return inputs


def encode_tabular_row(inputs, keys, starts, input_types):
    """Return the weight of each row of the first layer's table."""
    weights = np.zeros(len(keys) + 1)
    weights[-1] = 1
    for value, low, high, input_type in zip(inputs, starts, starts[1:], input_types, strict=False):
        input_keys = list(keys[low:high])
        if math.isnan(value) or not input_keys:
            continue
        if input_type == 0:
            weights[low + input_keys.index(value) if value in input_keys else high - 1] = 1
        elif input_type == 1:
            weights[low:high] = [np.interp(value, input_keys, row) for row in np.eye(len(input_keys))]
        elif value:
            weights[low] = 1
            weights[high - 1] = math.log(value)
    return weights


def run_tabular_network(weights, layers, heads):
    member_probs = []
    for input_weights, hidden_weights, output_weights in zip(*layers, strict=True):
        units = np.append(np.maximum(weights @ input_weights, 0), 1)
        exp_logits = np.exp(np.append(np.maximum(units @ hidden_weights, 0), 1) @ output_weights)
        member_probs.append(
            np.concatenate([exp_logits[a:b] / exp_logits[a:b].sum() for a, b in pairwise(heads)])
        )
    return np.mean(member_probs, axis=0)


def compute_binned_quantile(probs, bins, level):
    bin_index = next((i for i in range(len(probs)) if sum(probs[: i + 1]) >= level), len(probs) - 1)
    return bins[bin_index][
        min(
            round((level - sum(probs[:bin_index])) / probs[bin_index] * (len(bins[bin_index]) - 1)),
            len(bins[bin_index]) - 1,
        )
    ]


def compute_f1_scores(normal, anomalous):
    """Return the F1 score of the flags, and that of the best threshold on the scores."""

    def compute_f1(true_positives, false_positives):
        return 2 * true_positives / (true_positives + false_positives + len(anomalous))

    thresholds = np.unique(anomalous.score)
    counts = [len(x) - np.sort(x.score).searchsorted(thresholds) for x in (anomalous, normal)]
    return compute_f1(anomalous.anomalous.sum(), normal.anomalous.sum()), compute_f1(*counts).max()
