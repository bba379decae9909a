"""Generate candidates for the item after a window of items, and compute their features for the scorer.

A `Catalogue` has these, where the last two inputs are EOS and the unknown symbol:

starts, neighbours, strengths: a `cooccurrence` table.
input_embeddings: (inputs, 2 * HALF_DIMENSIONS) int8, an item's vector when it is in the window.
output_embeddings: its vector as a candidate, as many uint8 values with zero point 128, viewed as int32.
item_features: (inputs, ITEM_FEATURE_COUNT).
popularity: (inputs,), a distribution over the items.
allows_repeats: a bool, whether an item can occur again in a sequence.

The two halves of an embedding are compared separately.

An item is reached if it is a neighbour of an item in the window. Each gets a slot. `slots` holds each input's
slot, and is 0 between windows. The highest-scoring items become candidates, each with a row of features. The
first three rows represent EOS, the other reached items, and all items in proportion to `popularity`.
"""

from typing import Any, NamedTuple

import numpy as np

from spicefast_kernels import Array, inline, kernel
from spicefast_kernels.dense import BLOCK_ROWS
from spicefast_kernels.neighbours.cooccurrence import CHANNELS, OVERALL, STRENGTH_VALUES, decode_strengths
from spicefast_kernels.simd import (
    ROUNDING_BIAS,
    bitcast,
    compare_greater,
    count_bits,
    count_trailing_zeros,
    load,
    multiply_add_quads,
    prefetch,
    reduce_sum,
    store,
    to_float32,
)

WINDOW = 32
HALF_DIMENSIONS = 32
ITEM_FEATURE_COUNT = 8
MAX_NEIGHBOURS = 96
EOS_ROW, REACHED_ROW, POPULARITY_ROW, FIRST_ITEM_ROW = range(4)
MAX_CANDIDATE_ROWS = 96
# A row has the channels summed under three decays, the embedding products under each, then item features.
DECAY_COUNT = 3
PRODUCTS_START, ITEM_FEATURES_START, FEATURE_COUNT = range(
    DECAY_COUNT * CHANNELS, (DECAY_COUNT + 3) * CHANNELS, CHANNELS
)
# An item of the window also has its recency, its count and two flags. The first two rows set a flag to -1.
RECENCY_COLUMN = ITEM_FEATURES_START - 2
FREQUENCY_COLUMN = ITEM_FEATURES_START - 1
FLAGS_START = FEATURE_COUNT - 2
# All rows share a context: the last item's features, the window's mean item features, and these columns.
LOG_LENGTH_COLUMN, DIVERSITY_COLUMN, QUERY_NORM_COLUMN, BIAS_COLUMN, CONTEXT_SIZE = range(
    2 * ITEM_FEATURE_COUNT, 2 * ITEM_FEATURE_COUNT + 5
)

_AGES = np.arange(WINDOW)
DECAY_WEIGHTS = np.array([_AGES == 0, 0.55**_AGES, 0.9**_AGES], np.float32)
OVERALL_DECAY_WEIGHTS = ((_AGES + 1) ** -0.6).astype(np.float32)
NEIGHBOUR_LIMITS = np.maximum(MAX_NEIGHBOURS / (1 + _AGES / 4), 16).astype(np.int64)
"""The number of neighbours that are read for an item, indexed by its age in the window."""
LOG_OFFSET = 2.0**-7
FEATURE_SCALE = 512
"""The fixed-point value of 1 in the int16 features."""
_LOG_OFFSET_BITS = int(np.float32(LOG_OFFSET).view(np.int32))
_LOG_SHIFT = 23 - 9
QUERY_NORM = 63
_CUMULATIVE_DECAY_WEIGHTS = np.cumsum(DECAY_WEIGHTS, axis=1)
_QUAD_COUNT = 2 * HALF_DIMENSIONS // 4
SCAN_LANES = 32
# Factors for a binary search on a logarithmic scale.
BISECTION_STEPS = (2 ** -(16 / 2 ** np.arange(9))).astype(np.float32)
MAX_SCORE = 2.0**10
MAX_SLOTS = 1 + WINDOW + int(NEIGHBOUR_LIMITS.sum())


class CandidateBuffers(NamedTuple):
    ids: Array
    """Each slot's item. Slot 0 means no item."""
    scores: Array
    """Each slot's overall strength, or 0 once it has a row. The window's own items have none."""
    slot_rows: Array
    """Each slot's row, or 0."""
    items: Array
    """Each row's item."""
    sums: Array
    """Each row's channels. They are 0 between windows."""
    features: Array
    feature_pairs: Array
    context: Array
    entry_slots: Array
    hits: Array
    queries: Array
    query_quads: Array
    packed: Array
    packed_quads: Array


class Catalogue(NamedTuple):
    """The module's docstring describes the arrays."""

    starts: Array
    neighbours: Array
    strengths: Array
    input_embeddings: Array
    output_embeddings: Array
    item_features: Array
    popularity: Array
    allows_repeats: bool


@kernel
def allocate_candidate_buffers() -> CandidateBuffers:
    """Return zeroed buffers for one window at a time. `CandidateBuffers` describes them."""
    size = MAX_SLOTS + SCAN_LANES
    queries = np.zeros(2 * HALF_DIMENSIONS, np.int8)
    packed = np.zeros(_QUAD_COUNT * 32, np.int8)
    features = np.zeros((MAX_CANDIDATE_ROWS, FEATURE_COUNT), np.int16)
    return CandidateBuffers(
        np.zeros(size, np.int32),
        np.zeros(size, np.float32),
        np.zeros(size, np.uint8),
        np.zeros(MAX_CANDIDATE_ROWS, np.int32),
        np.zeros((MAX_CANDIDATE_ROWS, PRODUCTS_START), np.float32),
        features,
        features.view(np.int32),
        np.zeros((BLOCK_ROWS, CONTEXT_SIZE), np.float32),
        np.zeros(size, np.uint16),
        np.zeros(MAX_NEIGHBOURS + 1, np.uint16),
        queries,
        queries.view(np.int32),
        packed,
        packed.view(np.int32),
    )


@inline
def bisect_thresholds(
    values: Array, count: int, target_count: int, max_value: float
) -> tuple[np.float32, np.float32]:
    """Bisect for two close thresholds: more than `target_count` values exceed the lower, not the higher.

    The lower is 0 if there is no such threshold. `values[count:]` must be 0 up to a multiple of `SCAN_LANES`.
    """
    high = np.float32(max_value)
    low = np.float32(0)
    for step in BISECTION_STEPS:
        middle = high * step
        above_count = 0
        for start in range(0, count, SCAN_LANES):
            above_count += count_bits(compare_greater(load(values, start, SCAN_LANES), middle))
        low, high = (middle, high) if above_count > target_count else (low, middle)
    return low, high


@inline
def _assign_slots(
    window: Array, size: int, catalogue: Catalogue, slots: Array, buffers: CandidateBuffers
) -> tuple[int, int]:
    """Assign slots to the window's items, then to their neighbours. Return the next free slot after each."""
    starts = catalogue.starts
    neighbours = catalogue.neighbours
    strengths = catalogue.strengths
    input_embeddings = catalogue.input_embeddings
    item_features = catalogue.item_features
    slot_count = 1
    ids = buffers.ids
    scores = buffers.scores
    entry_slots = buffers.entry_slots
    for age in range(size):
        item = window[WINDOW - 1 - age]
        for line_offset in range(0, NEIGHBOUR_LIMITS[age], 16):
            prefetch(neighbours, starts[item] + line_offset)
            prefetch(strengths, (starts[item] + line_offset) * CHANNELS)
            prefetch(strengths, (starts[item] + line_offset + 8) * CHANNELS)
        prefetch(input_embeddings, item * 2 * HALF_DIMENSIONS)
        prefetch(item_features, item * ITEM_FEATURE_COUNT)
        if not slots[item]:
            slots[item] = slot_count
            ids[slot_count] = item
            slot_count = slot_count + 1
    window_slot_count = slot_count
    entry_count = np.uint64(0)
    for age in range(size):
        item = window[WINDOW - 1 - age]
        weight = OVERALL_DECAY_WEIGHTS[age]
        for entry in range(
            np.uint64(starts[item]), np.uint64(min(starts[item] + NEIGHBOUR_LIMITS[age], starts[item + 1]))
        ):
            neighbour = np.uint32(neighbours[entry])
            # Branchless, because `is_new` is unpredictable.
            is_new = slots[neighbour] == 0
            slot = np.uint64(slots[neighbour] + (slot_count & -np.int64(is_new)))
            slots[neighbour] = entry_slots[entry_count] = slot
            ids[slot], slot_count, entry_count = neighbour, slot_count + is_new, entry_count + np.uint64(1)
            scores[slot] += weight * STRENGTH_VALUES[strengths[entry, OVERALL]]
    return window_slot_count, slot_count


@inline
def _select_candidates(
    window_slot_count: int, slot_count: int, catalogue: Catalogue, buffers: CandidateBuffers
) -> int:
    """Assign rows to the window's items if `allows_repeats`, then by score. Return the number of rows."""
    output_embeddings = catalogue.output_embeddings
    item_features = catalogue.item_features
    popularity = catalogue.popularity
    allows_repeats = catalogue.allows_repeats
    row_count = FIRST_ITEM_ROW
    ids = buffers.ids
    scores = buffers.scores
    slot_rows = buffers.slot_rows
    items = buffers.items
    for slot in range(1, window_slot_count):
        scores[slot] = 0
        if allows_repeats and ids[slot] < len(popularity) - 2:
            slot_rows[slot], items[row_count], row_count = row_count, ids[slot], row_count + 1
    # Among near ties, the lowest slots are selected.
    for threshold in bisect_thresholds(scores, slot_count, MAX_CANDIDATE_ROWS - row_count, MAX_SCORE)[::-1]:
        for start in range(0, slot_count, SCAN_LANES):
            bits = compare_greater(load(scores, start, SCAN_LANES), threshold)
            while bits and row_count < MAX_CANDIDATE_ROWS:
                selected_slot = np.uint64(start + count_trailing_zeros(bits))
                bits = bits & bits - 1
                prefetch(output_embeddings, ids[selected_slot] * _QUAD_COUNT)
                prefetch(item_features, ids[selected_slot] * ITEM_FEATURE_COUNT)
                prefetch(popularity, ids[selected_slot])
                slot_rows[selected_slot], items[row_count], scores[selected_slot], row_count = (
                    row_count,
                    ids[selected_slot],
                    0,
                    row_count + 1,
                )
    return row_count


@inline
def _sum_channels(window: Array, size: int, catalogue: Catalogue, buffers: CandidateBuffers) -> None:
    starts = catalogue.starts
    strengths = catalogue.strengths
    entry_count = 0
    sums = buffers.sums
    hits = buffers.hits
    slot_rows = buffers.slot_rows
    entry_slots = buffers.entry_slots
    for age in range(size):
        item = window[WINDOW - 1 - age]
        hit_count = np.uint64(0)
        start = starts[item]
        width = min(NEIGHBOUR_LIMITS[age], starts[item + 1] - start)
        for n in range(width):
            row = slot_rows[entry_slots[np.uint64(entry_count + n)]]
            hits[hit_count] = n << 8 | row
            hit_count += np.uint64(row != 0)
        entry_count += width
        fast_decay = DECAY_WEIGHTS[1, age]
        slow_decay = DECAY_WEIGHTS[2, age]
        for hit in range(hit_count):
            values = decode_strengths(strengths, start + (hits[hit] >> 8))
            offset = (hits[hit] & 255) * PRODUCTS_START
            if age == 0:
                store(sums, offset, values)
            store(sums, offset + CHANNELS, load(sums, offset + CHANNELS, CHANNELS) + values * fast_decay)
            store(
                sums, offset + 2 * CHANNELS, load(sums, offset + 2 * CHANNELS, CHANNELS) + values * slow_decay
            )


@inline
def _pack_queries(window: Array, size: int, input_embeddings: Array, buffers: CandidateBuffers) -> None:
    """Pack the window's mean embeddings for `multiply_add_quads`. `sums[EOS_ROW]` gets each lane's scale."""
    for decay in range(DECAY_COUNT):
        for half in range(2):
            query = to_float32(
                load(
                    input_embeddings,
                    window[WINDOW - 1] * 2 * HALF_DIMENSIONS + half * HALF_DIMENSIONS,
                    HALF_DIMENSIONS,
                )
            )
            for age in range(1, size if decay else 1):
                embedding = load(
                    input_embeddings,
                    window[WINDOW - 1 - age] * 2 * HALF_DIMENSIONS + half * HALF_DIMENSIONS,
                    HALF_DIMENSIONS,
                )
                query = query + to_float32(embedding) * DECAY_WEIGHTS[decay, age]
            norm = np.sqrt(reduce_sum(query * query)) + np.float32(1e-3)
            store(
                buffers.queries,
                half * HALF_DIMENSIONS,
                query * (QUERY_NORM / norm) + ROUNDING_BIAS - ROUNDING_BIAS,
            )
            buffers.sums[EOS_ROW, 2 * decay + half] = norm / (
                _CUMULATIVE_DECAY_WEIGHTS[decay, size - 1] * QUERY_NORM * 127 * 127
            )
        for quad in range(_QUAD_COUNT):
            buffers.packed_quads[quad * 8 + 2 * decay + 2 * quad // _QUAD_COUNT] = buffers.query_quads[quad]


@inline
def _compute_embedding_products(packed: Array, output_embeddings: Array, item: int) -> Any:
    sums = multiply_add_quads(load(packed, 0, 32), output_embeddings[np.uint32(item), 0])
    for quad in range(1, _QUAD_COUNT):
        sums = sums + multiply_add_quads(
            load(packed, quad * 32, 32), output_embeddings[np.uint32(item), quad]
        )
    return sums


@kernel
def compute_candidate_features(
    window: Array, catalogue: Catalogue, slots: Array, buffers: CandidateBuffers
) -> tuple[int, int]:
    """Fill `buffers`, and return the numbers of rows and slots in use. `release_slots` must follow.

    window: (WINDOW,), the last item ids, oldest first, padded on the left with EOS.
    catalogue: see the module's docstring.
    slots: (inputs,), all zero. Receives the slot of each reached item and each item of the window.
    buffers: from `allocate_candidate_buffers`. The results are its `features`, (MAX_CANDIDATE_ROWS,
        FEATURE_COUNT), and row 0 of its `context`, (BLOCK_ROWS, CONTEXT_SIZE).
    """
    input_embeddings = catalogue.input_embeddings
    output_embeddings = catalogue.output_embeddings
    item_features = catalogue.item_features
    popularity = catalogue.popularity
    features = buffers.features
    context = buffers.context
    items = buffers.items
    sums = buffers.sums
    eos_id = len(popularity) - 2
    length = 0
    while length < WINDOW and window[WINDOW - 1 - length] != eos_id:
        length += 1
    size = max(length, 1)
    window_slot_count, slot_count = _assign_slots(window, size, catalogue, slots, buffers)
    row_count = _select_candidates(window_slot_count, slot_count, catalogue, buffers)
    _sum_channels(window, size, catalogue, buffers)
    _pack_queries(window, size, input_embeddings, buffers)
    # The unknown symbol's embedding is zero, so its products are the contribution of the zero point, 128.
    scales = load(sums, 0, CHANNELS) * FEATURE_SCALE
    zero_point_products = _compute_embedding_products(buffers.packed, output_embeddings, eos_id + 1)
    context[0, QUERY_NORM_COLUMN] = sums[EOS_ROW, 2 * DECAY_COUNT - 2] * QUERY_NORM * 127
    mean = zero = scales * 0
    for row in range(FIRST_ITEM_ROW, row_count):
        row_start = row * FEATURE_COUNT
        for decay in range(DECAY_COUNT):
            # A float's bit pattern, read as an integer, approximates its logarithm.
            channel_sums = load(sums, row * PRODUCTS_START + decay * CHANNELS, CHANNELS)
            store(
                features,
                row_start + decay * CHANNELS,
                bitcast(channel_sums + LOG_OFFSET) - _LOG_OFFSET_BITS >> _LOG_SHIFT,
            )
            store(sums, row * PRODUCTS_START + decay * CHANNELS, zero)
        store(
            features,
            row_start + PRODUCTS_START,
            to_float32(
                _compute_embedding_products(buffers.packed, output_embeddings, items[row])
                - zero_point_products
            )
            * scales,
        )
        store(
            features,
            row_start + ITEM_FEATURES_START,
            load(item_features, items[row] * ITEM_FEATURE_COUNT, ITEM_FEATURE_COUNT) * FEATURE_SCALE,
        )
    for age in range(size):
        item = window[WINDOW - 1 - age]
        mean = (
            mean + load(item_features, item * ITEM_FEATURE_COUNT, ITEM_FEATURE_COUNT) * DECAY_WEIGHTS[2, age]
        )
        row = buffers.slot_rows[slots[item]]
        if row:
            features[row, RECENCY_COLUMN] = max(features[row, RECENCY_COLUMN], FEATURE_SCALE // (age + 1))
            features[row, FREQUENCY_COLUMN] += FEATURE_SCALE
            features[row, FLAGS_START] = FEATURE_SCALE
            features[row, FLAGS_START + 1] += FEATURE_SCALE * (age == 1)
    features[EOS_ROW, FLAGS_START] = -FEATURE_SCALE
    features[REACHED_ROW, FLAGS_START + 1] = -FEATURE_SCALE
    store(context, 0, load(item_features, window[WINDOW - 1] * ITEM_FEATURE_COUNT, ITEM_FEATURE_COUNT))
    store(context, ITEM_FEATURE_COUNT, mean / _CUMULATIVE_DECAY_WEIGHTS[2, size - 1])
    context[0, LOG_LENGTH_COLUMN] = np.log(length + 1)
    context[0, DIVERSITY_COLUMN] = (window_slot_count - 1) / size
    context[0, BIAS_COLUMN] = 1
    return row_count, slot_count


@kernel
def release_slots(slot_count: int, slots: Array, buffers: CandidateBuffers) -> None:
    """Reset the slots and scores that `compute_candidate_features` set.

    slots: (inputs,), each input's slot. All zero on return.
    buffers: filled by `compute_candidate_features`, which also returns `slot_count`.
    """
    ids = buffers.ids
    scores = buffers.scores
    slot_rows = buffers.slot_rows
    for slot in range(1, slot_count):
        slots[np.uint32(ids[slot])] = 0
    for slot in range(slot_count):
        scores[slot] = 0
        slot_rows[slot] = 0
