"""Per-sequence statistics from which anomaly scores are computed."""

import numpy as np

from spicefast_kernels import Array, kernel

# Lower bound on a known symbol's probability, so that an unseen symbol is always less probable.
_MIN_PROB = 1e-29
MAX_COMPARISONS_PER_POSITION = 256


@kernel
def summarise_surprisal(likelihoods: Array, offsets: Array) -> tuple[Array, Array, Array, Array]:
    """Return four (sequences,) arrays that summarise the surprisal of each sequence.

    They are the total and the maximum surprisal of its known symbols, the number of unseen symbols, and the
    index in `likelihoods` of its first least probable entry.

    likelihoods: (offsets[-1] + sequences,), for each symbol and EOS. It is 0 only for an unseen symbol.
    offsets: (sequences + 1,), the start of each sequence, not counting EOS.
    """
    sequence_count = len(offsets) - 1
    totals = np.empty(sequence_count)
    maxima = np.empty(sequence_count)
    unseen_counts = np.empty(sequence_count, np.int64)
    worst_positions = np.empty(sequence_count, np.int64)
    for i in range(sequence_count):
        start = offsets[i] + i
        worst_position = start
        min_prob = 1.0
        unseen_count = 0
        total = 0.0
        product = 1.0
        for j in range(start, offsets[i + 1] + i + 1):
            worst_position = j if likelihoods[j] < likelihoods[worst_position] else worst_position
            probability = max(np.float64(likelihoods[j]), _MIN_PROB) if likelihoods[j] else 1.0
            unseen_count += likelihoods[j] == 0
            min_prob = min(min_prob, probability)
            # Accumulate a product, to take one logarithm for many factors.
            product *= probability
            if product < 1e-250:
                total = total - np.log(product)
                product = 1.0
        totals[i], maxima[i], unseen_counts[i], worst_positions[i] = (
            total - np.log(product),
            -np.log(min_prob),
            unseen_count,
            worst_position,
        )
    return totals, maxima, unseen_counts, worst_positions


@kernel
def count_new_ngrams(contexts: Array, offsets: Array, levels: Array) -> Array:
    """Return (sequences,): the number of prefixes whose longest known context is shorter than the maximum.

    contexts: (offsets[-1] + sequences,), the context node of every prefix, including the empty one.
    offsets: (sequences + 1,), the start of each sequence, not counting EOS.
    levels: (order + 2,), the first trie node of each n-gram length, and then the number of nodes.
    """
    out = np.zeros(len(offsets) - 1, np.int64)
    max_context_length = len(levels) - 3
    for i in range(len(out)):
        sequence_contexts = contexts[offsets[i] + i : offsets[i + 1] + i + 1]
        for length in range(len(sequence_contexts)):
            # The start marker is one more symbol of context.
            out[i] += sequence_contexts[length] < levels[min(length + 1, max_context_length)]
    return out


@kernel
def compute_nearest_count_distances(
    symbols: Array,
    offsets: Array,
    unk_id: int,
    references_by_symbol: Array,
    reference_norms: Array,
    is_selected: Array,
    excluded_references: Array,
) -> Array:
    """Return (sequences,): the Bray-Curtis distance from each sequence to its nearest reference.

    It compares the square roots of symbol counts, including EOS. A sequence is compared with as many of the
    first references as `MAX_COMPARISONS_PER_POSITION` allows.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    references_by_symbol: (columns, references), the square roots of the counts, by `symbol % columns`.
    reference_norms: (references,), the sum of each reference's square roots, including 1 for EOS.
    is_selected: (sequences,). The result is 0 where this is false.
    excluded_references: (sequences,), a reference that each sequence is not compared with, or -1.
    """
    column_count = len(references_by_symbol)
    out = np.zeros(len(is_selected))
    counts = np.zeros(column_count + 1, np.int32)
    present_columns = np.empty(column_count + 2, np.int64)
    overlap = np.empty(len(reference_norms), np.float32)
    bits = overlap.view(np.int32)
    for i in np.flatnonzero(is_selected):
        distinct_count = 0
        for symbol in symbols[offsets[i] : offsets[i + 1]]:
            column = (
                column_count
                if symbol == unk_id
                else symbol
                if symbol < column_count
                else symbol % column_count
            )
            present_columns[distinct_count] = column
            distinct_count += counts[column] == 0
            counts[column] += 1
        reference_count = min(
            len(reference_norms),
            MAX_COMPARISONS_PER_POSITION * (offsets[i + 1] - offsets[i] + 1) // (distinct_count + 2),
        )
        overlap[:reference_count], norm = 1, np.float32(1)
        for column in present_columns[:distinct_count]:
            sqrt_count = np.sqrt(np.float32(counts[column]))
            counts[column] = 0
            norm += sqrt_count
            if column < column_count:
                row = references_by_symbol[column]
                for r in range(reference_count):
                    overlap[r] += min(sqrt_count, row[r])
        for r in range(reference_count):
            overlap[r] /= norm + reference_norms[r]
        if excluded_references[i] >= 0:
            overlap[excluded_references[i]] = 0
        # Positive floats sort as their bits do, and only the integers' maximum is vectorised.
        max_bits = np.int32(0)
        for r in range(reference_count):
            max_bits = bits[r] if bits[r] > max_bits else max_bits
        bits[0] = max_bits
        out[i] = max(1 - 2 * overlap[0], 0)
    return out


@kernel
def compute_fingerprints(symbols: Array, offsets: Array) -> Array:
    """Return (sequences,): a 53-bit hash of each sequence's symbol counts, independent of their order.

    Model files store these values, so the hash must never change.

    symbols: (total_length,), the symbol ids of all sequences, concatenated.
    offsets: (sequences + 1,), the start of each sequence in `symbols`.
    """
    out = np.empty(len(offsets) - 1, np.int64)
    for i in range(len(out)):
        total = np.uint64(0)
        for symbol in symbols[offsets[i] : offsets[i + 1]]:
            mixed = np.uint64(symbol + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            total += mixed ^ mixed >> np.uint64(27)
        out[i] = total >> np.uint64(11)
    return out
