"""The candidates of `neighbours`, as in `spicefast_kernels.neighbours.candidates`.

Each window has a fixed-length list of entries: the window's items, newest first, and then the leading entries
of each item's neighbour row. An item's slot is the index of its first entry.
"""

from typing import NamedTuple

import numpy as np

from spicefast.engine.lowering.prefixes import Prefixes
from spicefast.engine.tensor import Tensor, concatenate, look_up, where
from spicefast.predictors.neighbours import Neighbours
from spicefast_kernels.neighbours.candidates import (
    BISECTION_STEPS,
    FIRST_ITEM_ROW,
    MAX_CANDIDATE_ROWS,
    MAX_SCORE,
    NEIGHBOUR_LIMITS,
    OVERALL_DECAY_WEIGHTS,
    WINDOW,
)
from spicefast_kernels.neighbours.cooccurrence import OVERALL, STRENGTH_VALUES

CANDIDATE_COUNT = MAX_CANDIDATE_ROWS - FIRST_ITEM_ROW
LINK_AGES = np.arange(WINDOW).repeat(NEIGHBOUR_LIMITS)
"""For each neighbour entry, the age of the window item whose row contains it."""
_LINK_RANKS = np.concatenate([np.arange(width) for width in NEIGHBOUR_LIMITS])
ENTRY_COUNT = WINDOW + len(LINK_AGES)


class Candidates(NamedTuple):
    window: Tensor
    """int32 (batch, WINDOW), the newest item first."""
    in_window: Tensor
    """bool (batch, WINDOW). An empty prefix has one item, the boundary."""
    distinct_count: Tensor
    """float32 (batch, 1): the number of distinct items in the window."""
    links: Tensor
    """int32 (batch, entries - WINDOW): indices into the model's `neighbours`, or its length for none."""
    entry_items: Tensor
    """int32 (batch, entries). An absent entry has the unknown id."""
    entry_slots: Tensor
    """int32 (batch, entries)."""
    scores: Tensor
    """float32 (batch, entries): the overall co-occurrence weight of each slot, and 0 for other entries."""
    slots: Tensor
    """int32 (batch, CANDIDATE_COUNT): each candidate's slot. These are distinct."""
    is_present: Tensor
    """bool (batch, CANDIDATE_COUNT). False where there are too few candidates."""


def find_candidates(model: Neighbours, prefixes: Prefixes) -> Candidates:
    vocabulary = model.vocabulary
    starts = model.arrays["starts"].astype(np.int32)
    link_count = int(starts[-1])
    window = prefixes.read_window(WINDOW, newest_first=True)
    in_window = prefixes.lengths.clip(low=1) > np.arange(WINDOW)

    row_lengths = where(in_window, look_up(np.diff(starts), window), 0).take(LINK_AGES, axis=1)
    links = look_up(starts, window).take(LINK_AGES, axis=1) + _LINK_RANKS
    links = where(row_lengths > _LINK_RANKS, links, link_count)
    linked_items = look_up(np.append(model.arrays["neighbours"], np.int32(vocabulary.unk_id)), links)
    entry_items = concatenate([where(in_window, window, vocabulary.unk_id), linked_items])

    entry_indices = prefixes.tile_row(np.arange(ENTRY_COUNT))
    item_slots = prefixes.fill_rows(vocabulary.input_size, ENTRY_COUNT)
    entry_slots = item_slots.put_along_rows(entry_items, entry_indices, "min").take_along_rows(entry_items)
    entry_slots = entry_slots.astype("int32")

    cooccurrence_weights = np.append(STRENGTH_VALUES[model.arrays["strengths"][:, OVERALL]], np.float32(0))
    contributions = (look_up(cooccurrence_weights, links) * OVERALL_DECAY_WEIGHTS[LINK_AGES]).astype(
        "float64"
    )
    # GPU summation order is nondeterministic. Accumulating in float64 keeps the float32 result stable.
    scores = prefixes.fill_rows(ENTRY_COUNT, 0, "float64")
    scores = scores.put_along_rows(entry_slots.slice(WINDOW, ENTRY_COUNT), contributions, "add").astype(
        "float32"
    )
    scores = scores * (np.arange(ENTRY_COUNT) >= WINDOW)

    is_distinct = entry_slots.slice(0, WINDOW).equals(np.arange(WINDOW)) & in_window
    can_repeat = is_distinct & (window < (vocabulary.eos_id if model.settings["repeats"] else 0))
    slots, is_present = _choose_slots(can_repeat.astype("float32"), scores)
    distinct_count = is_distinct.astype("float32").sum()
    return Candidates(
        window, in_window, distinct_count, links, entry_items, entry_slots, scores, slots, is_present
    )


def _choose_slots(can_repeat: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Select the window's items, then slots above the bisection's upper threshold, then above its lower."""
    free_count = CANDIDATE_COUNT - can_repeat.sum()
    low = free_count * 0
    high = low + MAX_SCORE
    for step in BISECTION_STEPS:
        middle = high * step
        is_too_low = (scores > middle).astype("float32").sum() > free_count
        low = where(is_too_low, middle, low)
        high = where(is_too_low, high, middle)
    link_scores = scores.slice(WINDOW, ENTRY_COUNT)
    link_tiers = (link_scores > low).astype("float32") + (link_scores > high).astype("float32")
    # Within a tier, the earlier slot comes first. A priority is positive only in a tier above 0.
    priorities = concatenate([can_repeat * 3, link_tiers]) * ENTRY_COUNT - np.arange(ENTRY_COUNT)
    top_priorities, slots = priorities.select_top_k(CANDIDATE_COUNT)
    return slots.astype("int32"), top_priorities > 0
