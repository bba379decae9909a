"""Group the events of interleaved cases into contiguous runs, one per case."""

import numpy as np

from spicefast_kernels import Array, kernel

# The columns of a case's row: the clock at its last event, its number of events, and its run in this batch.
LAST_EVENT_CLOCK, EVENT_COUNT, RUN_INDEX = range(3)


@kernel
def group_events(
    slots: Array, symbols: Array, clock: int, max_idle_events: int, cases: Array
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Group a batch of events by case, and update `cases`. Event `i` occurs at `clock + i`.

    A case restarts if more than `max_idle_events` other events occurred since its last event.

    slots: (events,), the row in `cases` of each event's case.
    symbols: (events,), symbol ids.
    cases: (capacity, 3), with the columns above. A negative clock marks a case without events.

    Return each run's slot (runs,), whether it starts a new case (runs,), the grouped symbols (events,), their
    offsets (runs + 1,), each event's index in the grouped symbols (events,), and its position in its case,
    counted from 1 (events,).
    """
    event_count = len(slots)
    run_count = 0
    run_slots = np.empty(event_count, np.int64)
    is_new_case = np.empty(event_count, np.bool_)
    offsets = np.zeros(event_count + 1, np.int64)
    runs = np.empty(event_count, np.int64)
    indices = np.empty(event_count, np.int64)
    positions = np.empty(event_count, np.int64)
    for i in range(event_count):
        slot = slots[i]
        if cases[slot, LAST_EVENT_CLOCK] < clock:
            run_slots[run_count], is_new_case[run_count] = (
                slot,
                cases[slot, LAST_EVENT_CLOCK] < 0
                or clock + i - cases[slot, LAST_EVENT_CLOCK] - 1 > max_idle_events,
            )
            cases[slot, EVENT_COUNT] *= not is_new_case[run_count]
            cases[slot, RUN_INDEX] = run_count
            run_count = run_count + 1
        cases[slot, LAST_EVENT_CLOCK] = clock + i
        cases[slot, EVENT_COUNT] += 1
        runs[i], positions[i] = cases[slot, RUN_INDEX], cases[slot, EVENT_COUNT]
        indices[i] = offsets[runs[i] + 1]
        offsets[runs[i] + 1] += 1
    offsets = np.cumsum(offsets[: run_count + 1])
    grouped = np.empty(event_count, np.int32)
    for i in range(event_count):
        indices[i] += offsets[runs[i]]
        grouped[indices[i]] = symbols[i]
    return run_slots[:run_count], is_new_case[:run_count], grouped, offsets, indices, positions
