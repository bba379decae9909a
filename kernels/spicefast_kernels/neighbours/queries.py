"""Query `scorer`'s distribution for a window. Only `fill_distributions` visits the whole alphabet.

Each kernel takes a `Catalogue`, a `Network` in fixed point, and `slots`: (inputs,) scratch space, of which
each thread needs its own.
"""

import numpy as np

from spicefast_kernels import Array, Packed, inline, kernel
from spicefast_kernels.filters import OutputMask, update_flags
from spicefast_kernels.neighbours.candidates import (
    EOS_ROW,
    FIRST_ITEM_ROW,
    MAX_SLOTS,
    POPULARITY_ROW,
    REACHED_ROW,
    SCAN_LANES,
    CandidateBuffers,
    Catalogue,
    allocate_candidate_buffers,
    bisect_thresholds,
    compute_candidate_features,
    release_slots,
)
from spicefast_kernels.neighbours.scorer import Network, allocate_layer_buffers, score_candidates
from spicefast_kernels.simd import compare_greater, count_trailing_zeros, load

_BANNED_SLOT = MAX_SLOTS
_MAX_UNSORTED_KEYS = 128


@inline
def _compute_probability(probs: Array, row: int, strength: np.float32, popularity: np.float32) -> np.float32:
    """Return an item's probability, from its `row` or else its `strength`, plus its `popularity` term."""
    return np.float32(
        (probs[row] if row else probs[REACHED_ROW] * strength) + probs[POPULARITY_ROW] * popularity
    )


@kernel
def fill_distributions(
    windows: Array, packed_catalogue: Packed, packed_network: Packed, slots: Array, out: Array
) -> None:
    """Write the next-item distribution of each window.

    windows: (rows, WINDOW), the last item ids, oldest first, padded on the left with EOS.
    out: (rows, outputs), receives the probabilities.
    """
    catalogue = Catalogue(*packed_catalogue)
    network = Network(*packed_network)
    buffers = allocate_candidate_buffers()
    layers = allocate_layer_buffers()
    popularity = catalogue.popularity
    probs = layers.probs
    eos_id = out.shape[1] - 1
    for r in range(len(windows)):
        row_count, slot_count = compute_candidate_features(windows[r], catalogue, slots, buffers)
        score_candidates(row_count, slot_count, eos_id > 0, network, buffers, layers)
        popularity_prob = probs[POPULARITY_ROW]
        for item in range(eos_id):
            out[r, item] = popularity_prob * popularity[item]
        for slot in range(1, slot_count):
            item = buffers.ids[slot]
            if item < eos_id:
                out[r, item] = _compute_probability(
                    probs, buffers.slot_rows[slot], buffers.scores[slot], popularity[item]
                )
        out[r, eos_id] = probs[EOS_ROW]
        release_slots(slot_count, slots, buffers)


@inline
def _make_sort_key(value: np.float32, item: int | np.uint32) -> int:
    """Return an integer that sorts by descending `value`, and then by ascending `item`."""
    return int(np.int64(item) - (np.int64(np.float32(value).view(np.int32)) << 32))


@kernel
def _collect_top_k_keys(
    row_count: int,
    slot_count: int,
    k: int,
    popularity: Array,
    slots: Array,
    is_allowed: Array,
    popular_items: Array,
    buffers: CandidateBuffers,
    probs: Array,
    values: Array,
    keys: Array,
) -> int:
    """Write sort keys for a superset of the top `k` allowed outputs, and return the number of keys."""
    ids = buffers.ids
    scores = buffers.scores
    slot_rows = buffers.slot_rows
    popularity_prob = probs[POPULARITY_ROW]
    eos_id = len(popularity) - 2
    values[EOS_ROW] = probs[EOS_ROW] * is_allowed[eos_id]
    buffers.items[EOS_ROW] = eos_id
    for row in range(FIRST_ITEM_ROW, len(values)):
        item = np.uint32(buffers.items[row])
        is_eligible = is_allowed[item] & (slots[item] != _BANNED_SLOT) & (row < row_count)
        values[row] = (probs[row] + popularity_prob * popularity[item]) * np.float32(is_eligible)
    # At least k candidates are above this, or else it is 0.
    threshold = bisect_thresholds(values, row_count, k - 1, 2.0)[0]
    key_count = 0
    for row in range(row_count):
        keys[key_count] = _make_sort_key(values[row], buffers.items[row])
        key_count += values[row] > threshold
    if not len(popular_items):
        return key_count
    # The factor 0.999 is a margin for rounding errors.
    min_score = (threshold * np.float32(0.999) - popularity_prob * popularity[popular_items[0]]) / max(
        probs[REACHED_ROW], 1e-30
    )
    for start in range(0, slot_count, SCAN_LANES):
        mask = compare_greater(load(scores, start, SCAN_LANES), np.float32(max(min_score, 0)))
        while mask:
            slot = np.uint64(start + count_trailing_zeros(mask))
            mask = mask & mask - 1
            item = np.uint32(ids[slot])
            value = probs[REACHED_ROW] * scores[slot] + popularity_prob * popularity[item]
            if value > threshold and is_allowed[item] and slots[item] != _BANNED_SLOT:
                keys[key_count] = _make_sort_key(value, item)
                key_count = key_count + 1
    limit = key_count + k
    for n in range(len(popular_items)):
        item = np.uint32(popular_items[n])
        if key_count == limit or popularity_prob * popularity[item] <= threshold:
            break
        if (
            is_allowed[item]
            and slots[item] != _BANNED_SLOT
            and not (slot_rows[slots[item]] or scores[slots[item]])
        ):
            keys[key_count] = _make_sort_key(popularity_prob * popularity[item], item)
            key_count = key_count + 1
    return key_count


@kernel
def _write_top_k(keys: Array, key_count: int, ids: Array, bits: Array, r: int) -> None:
    """Write row `r` of the top k, with -1 and NaN at ranks without a key.

    `keys` must already be sorted if `key_count` exceeds `_MAX_UNSORTED_KEYS`.
    """
    k = ids.shape[1]
    for n in range(key_count):
        key = keys[n]
        rank = 0 if key_count <= _MAX_UNSORTED_KEYS else n
        # Counting the smaller keys is branchless, so it is faster than sorting a few keys.
        for other in range(key_count if key_count <= _MAX_UNSORTED_KEYS else 0):
            rank += keys[other] < key
        if rank < k:
            ids[r, rank] = key & 0xFFFFFFFF
            bits[r, rank] = -(key >> 32)
    for rank in range(key_count, k):
        ids[r, rank] = bits[r, rank] = -1


@kernel
def fill_top_k(
    windows: Array,
    packed_catalogue: Packed,
    packed_network: Packed,
    slots: Array,
    packed_output_mask: Packed,
    popular_items: Array,
    targets: Array,
    ids: Array,
    top_probs: Array,
    likelihoods: Array,
) -> None:
    """Write the k most probable allowed outputs of each window, and optionally the probability of its target.

    windows: (rows, WINDOW), the last item ids, oldest first, padded on the left with EOS.
    popular_items: (allowed items,), their ids by descending popularity.
    targets: (rows,), symbol ids, or empty.
    ids, top_probs: (rows, k), receive the outputs and their probabilities.
    likelihoods: shaped like `targets`, receives their probabilities.
    """
    catalogue = Catalogue(*packed_catalogue)
    network = Network(*packed_network)
    output_mask = OutputMask(*packed_output_mask)
    buffers = allocate_candidate_buffers()
    layers = allocate_layer_buffers()
    is_allowed = output_mask.outputs
    history = output_mask.seen
    starts = output_mask.starts
    stops = output_mask.stops
    popularity = catalogue.popularity
    probs = layers.probs
    k = ids.shape[1]
    bits = top_probs.view(np.int32)
    row_flags = is_allowed
    row_items = popular_items
    eos_id = len(popularity) - 2
    values = np.zeros_like(probs)
    keys = np.empty(MAX_SLOTS + k + 1, np.int64)
    # Banning each row's whole span is quadratic in a sequence's length. If that costs more than a copy of
    # `is_allowed`, the copy is updated from row to row instead.
    is_incremental = (stops - starts).sum() > len(is_allowed)
    flags = is_allowed[: len(is_allowed) * is_incremental].copy()
    banned_span = (0, 0)
    skip_count = 0
    for r in range(len(windows)):
        row_count, slot_count = compute_candidate_features(windows[r], catalogue, slots, buffers)
        score_candidates(row_count, slot_count, eos_id > 0, network, buffers, layers)
        if len(targets):
            slot = slots[targets[r]]
            target_prob = _compute_probability(
                probs, buffers.slot_rows[slot], buffers.scores[slot], popularity[targets[r]]
            )
            likelihoods[r] = probs[EOS_ROW] if targets[r] == eos_id else target_prob
        start, stop = (starts[r], stops[r]) if len(starts) else (0, 0)
        if is_incremental:
            skip_count *= update_flags(flags, is_allowed, history, banned_span, (start, stop))
            banned_span = (start, stop)
            start = stop
            while skip_count < len(popular_items) and not flags[popular_items[skip_count]]:
                skip_count += 1
            row_flags = flags
            row_items = popular_items[skip_count:]
        for index in range(start, stop):
            slots[history[index]] = _BANNED_SLOT
        key_count = 0
        if k:
            key_count = _collect_top_k_keys(
                row_count,
                slot_count,
                k,
                popularity,
                slots,
                row_flags,
                row_items,
                buffers,
                probs,
                values,
                keys,
            )
        if key_count > _MAX_UNSORTED_KEYS:
            keys[:key_count].sort()
        _write_top_k(keys, key_count, ids, bits, r)
        for index in range(start, stop):
            slots[history[index]] = 0
        release_slots(slot_count, slots, buffers)


@kernel
def sample_from_windows(
    windows: Array,
    packed_catalogue: Packed,
    packed_network: Packed,
    slots: Array,
    cumulative_popularity: Array,
    uniforms: Array,
    window_indices: Array,
) -> Array:
    """Return (samples,): sampled output ids, each EOS, a reached item, or any item by its popularity.

    windows: (rows, WINDOW), the last item ids, oldest first, padded on the left with EOS.
    cumulative_popularity: (items,), the cumulative sum of the catalogue's `popularity`.
    uniforms: (samples,), uniform random numbers between 0 and 1.
    window_indices: (samples,), each sample's row in `windows`.
    """
    catalogue = Catalogue(*packed_catalogue)
    network = Network(*packed_network)
    buffers = allocate_candidate_buffers()
    layers = allocate_layer_buffers()
    out = np.empty(len(window_indices), np.int32)
    cumulative_probs = np.empty(MAX_SLOTS)
    probs = layers.probs
    eos_id = len(cumulative_popularity)
    slot_count = 0
    for n in range(len(window_indices)):
        if n == 0 or window_indices[n] != window_indices[n - 1]:
            release_slots(slot_count, slots, buffers)
            row_count, slot_count = compute_candidate_features(
                windows[window_indices[n]], catalogue, slots, buffers
            )
            score_candidates(row_count, slot_count, eos_id > 0, network, buffers, layers)
            cumulative_probs[0] = probs[EOS_ROW]
            buffers.ids[0] = eos_id
            for slot in range(1, slot_count):
                row = buffers.slot_rows[slot]
                cumulative_probs[slot] = cumulative_probs[slot - 1] + (
                    probs[row] if row else probs[REACHED_ROW] * buffers.scores[slot]
                )
        threshold = uniforms[n] * (cumulative_probs[slot_count - 1] + probs[POPULARITY_ROW])
        if threshold < cumulative_probs[slot_count - 1]:
            out[n] = buffers.ids[np.searchsorted(cumulative_probs[:slot_count], threshold, side="right")]
        else:
            quantile = (threshold - cumulative_probs[slot_count - 1]) / probs[POPULARITY_ROW]
            out[n] = np.searchsorted(cumulative_popularity[:-1], quantile, side="right")
    release_slots(slot_count, slots, buffers)
    return out
