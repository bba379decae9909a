"""Online prediction for an event stream of many interleaved cases."""

import math
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from spicefast.data.columns import Clock, LiveEvents
from spicefast.data.corpus import Corpus
from spicefast.data.dataset import Label
from spicefast.data.sessions import LiveSessions, parse_duration
from spicefast.errors import DataError
from spicefast.formats.context import NONE, Layout
from spicefast.formats.parsing.event_times import TimeReader
from spicefast.formats.python_events import as_list, build_event_columns
from spicefast.formats.results.output import Output
from spicefast.formats.results.table import Column, DatetimeColumn, SymbolColumn, Table
from spicefast.formats.results.writer import TableEncoder
from spicefast.formatting import format_count
from spicefast.parallel.threads import Pool
from spicefast.predictors.base import Predictor
from spicefast.predictors.filters import RankingFilter, apply_ranking_filter
from spicefast.predictors.states import States
from spicefast.tasks.anomaly.statistics import UNSEEN_SURPRISAL
from spicefast.tasks.clocks import check_clock
from spicefast.tasks.distribution_cache import DistributionCache
from spicefast.tasks.pipeline import warn_of_unknown_symbols
from spicefast.tasks.results import Results
from spicefast.tasks.time_prediction import predict_time_columns
from spicefast_kernels import Array
from spicefast_kernels.cases import EVENT_COUNT, LAST_EVENT_CLOCK, group_events

# Above this output size, a case's cached distribution would take more memory than its state.
_MAX_CACHED_OUTPUTS = 512
_MAX_BATCH_EVENTS = 1 << 15
_MAX_BATCH_BYTES = 1 << 23
_MIN_EVENTS_BETWEEN_EVICTIONS = 1024
_SINGLE_EVENT_OFFSETS = np.array([0, 1])


class Tracker:
    """Follows many cases as their events happen, and predicts what comes next in each.

    `Model.tracker` makes one. It holds a small state for each case, so that an event costs the same however
    long its case is. A case is forgotten once `idle` events of other cases have come since its last.
    `len(tracker)` counts the cases that are held.

    Attributes:
        vocabulary: The model's symbols.

    Example:
        >>> tracker = spicefast.train([["open", "edit", "save"]] * 20, "kn").tracker(top=1)
        >>> tracker.add("doc-1", "open")["next"], tracker.add("doc-1", "edit")["next"]
        (['edit'], ['save'])
    """

    def __init__(
        self,
        predictor: Predictor,
        top: int,
        idle: int,
        attributes: Sequence[str] = (),
        filter: RankingFilter | None = None,
        layout: Layout | None = None,
    ) -> None:
        """`attributes` names the model's input attributes. `layout` is that of its training data."""
        self._layout = layout or {}
        self._time_reader = TimeReader(self._layout, check_clock=partial(check_clock, predictor))
        session_gap = self._layout.get("session_gap", NONE)
        self._sessions = (
            None if session_gap == NONE else LiveSessions(parse_duration(session_gap, "session_gap"))
        )
        self._time_model = predictor.time_model
        ranker = predictor.unwrap()
        if not ranker.has_fast_likelihood and predictor.vocabulary.output_size <= _MAX_CACHED_OUTPUTS:
            # One cached distribution gives both an event's ranking and the next event's surprisal.
            ranker = DistributionCache(ranker)
        ranker = apply_ranking_filter(ranker, filter)
        predictor = self._time_model.with_symbol_predictor(ranker) if self._time_model else ranker
        self._attributes = tuple(attributes)
        self._reads_columns = bool(self._time_model or attributes)
        self._predictor = predictor
        self.vocabulary = predictor.vocabulary
        self._top = top
        self._max_idle_events = idle
        self._initial_state = predictor.initial_states(1)
        self._states = predictor.initial_states(0)
        self._slots = _SlotAllocator()
        self._cases = np.empty((0, 3), np.int64)
        self._event_count = self._last_eviction = self._unknown_count = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The number of cases that are held."""
        with self._lock:
            self._evict_idle_cases()
            return len(self._slots)

    def add(
        self, case: Hashable, symbol: Label, time: Any = None, attributes: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Add one event to a case, and predict what follows it.

        Args:
            case: The case's id. A new id starts a new case.
            symbol: What happened.
            time: When, for a model that reads times: a datetime, or text or a number as in a file. It
                must have a time zone if and only if the training data's times had one.
            attributes: The event's other values by name, for a model that reads them.

        Returns:
            The case's `id`, its likeliest `next` symbols and their `probs`, the event's `surprise` (-ln of
            its probability) and its `position` from 1. A model with times also says when, as in `complete`.

        Example:
            >>> tracker = spicefast.train([["open", "edit", "save"]] * 20, "kn").tracker(top=1)
            >>> answer = tracker.add("doc-1", "open")
            >>> answer["next"], answer["position"]
            (['edit'], 1)
        """
        predictor = self._predictor
        symbol_ids = np.array([self.vocabulary.ids[symbol]], np.int32)
        columns = clock = None
        if self._reads_columns or self._sessions:
            columns, clock = self._read_columns(
                1, [time], {attribute: [value] for attribute, value in (attributes or {}).items()}
            )
        with self._lock:
            key = case
            if self._sessions:
                (key,), ended_keys = self._assign_keys([case], columns)
                self._release_slots(ended_keys)
            slot = self._slots[key]
            self._ensure_capacity()
            (last_event_index, length, _) = self._cases[slot].tolist()
            row = slice(slot, slot + 1)
            is_new_case = (
                last_event_index < 0 or self._event_count - last_event_index - 1 > self._max_idle_events
            )
            previous_state, length = (
                (self._initial_state, 1) if is_new_case else (self._states.take(row), length + 1)
            )
            likelihood = predictor.query(previous_state, targets=symbol_ids).likelihoods.item()
            next_state = (
                self._advance_runs(previous_state, symbol_ids, _SINGLE_EVENT_OFFSETS, columns)
                if self._reads_columns
                else predictor.advance(previous_state, symbol_ids)
            )
            self._states.put(row, next_state)
            self._cases[slot, LAST_EVENT_CLOCK] = self._event_count
            self._cases[slot, EVENT_COUNT] = length
            self._count_events(1)
        ids, probs, _ = predictor.query(next_state, self._top)
        outcomes = self.vocabulary.outcomes
        labels = [outcomes[i] for i in ids.tolist()[0] if i >= 0]
        result = {
            "id": case,
            "next": labels,
            "probs": probs.tolist()[0][: len(labels)],
            "surprise": abs(math.log(likelihood)) if likelihood else UNSEEN_SURPRISAL,
            "position": length,
        }
        if self._time_model:
            for name, column in predict_time_columns(
                self._time_model, next_state["histories"], clock
            ).items():
                result[name] = (
                    column.to_datetimes()[0] if isinstance(column, DatetimeColumn) else column.item()
                )
        return result

    def add_many(
        self,
        cases: Iterable[Hashable],
        symbols: Iterable[Label],
        times: Iterable[Any] | None = None,
        attributes: Mapping[str, Iterable[Any]] | None = None,
    ) -> Results:
        """Add many events in their order, as `add` would but far faster.

        Args:
            cases: Each event's case id.
            symbols: Each event's symbol.
            times: Each event's time, for a model that reads times.
            attributes: A dictionary of columns or a data frame, for a model that reads attributes.

        Returns:
            A row for each event, with the keys of `add`.

        Example:
            >>> tracker = spicefast.train([["open", "edit", "save"]] * 20, "kn").tracker(top=1)
            >>> tracker.add_many(["a", "b", "a"], ["open", "open", "edit"]).next
            [['edit'], ['edit'], ['save']]
        """
        cases = as_list(cases)
        columns = None
        clock = None
        if self._reads_columns or self._sessions:
            columns, clock = self._read_columns(len(cases), times, {} if attributes is None else attributes)
        return Results(
            self._process_events(LiveEvents(cases, as_list(symbols), columns, clock)), self.vocabulary
        )

    def close(self, case: Hashable) -> None:
        """Forget a case that has ended.

        Args:
            case: Its id. One that is not held is ignored.

        Example:
            >>> tracker = spicefast.train([["open", "edit", "save"]] * 20, "kn").tracker(top=1)
            >>> _ = tracker.add("doc-1", "open")
            >>> tracker.close("doc-1")
            >>> len(tracker)
            0
        """
        with self._lock:
            self._release_slots([self._sessions.get_key(case) if self._sessions else case])

    def write(self, events: Iterable[LiveEvents], output: Output) -> int:
        """Write the predictions for each batch of `events` as it arrives. Return the event count."""
        writer = TableEncoder(output, self.vocabulary, self._process_events(LiveEvents([], [])))
        initial_event_count = self._event_count

        errors: list[BaseException] = []

        def encode_batches() -> Iterator[Any]:
            try:
                for batch in events:
                    row_offset = self._event_count - initial_event_count
                    yield writer.encode(self._process_events(batch), row_offset)
            except (DataError, KeyboardInterrupt) as error:
                # Defer the error: raising it would discard the output file, and events cannot be reread.
                if self._event_count == initial_event_count:
                    raise
                errors.append(error)

        # This pool starts no thread. A `with` block would limit Polars to one thread for the whole process.
        pool = Pool(1)
        pool.is_paused = lambda: True
        output.write(encode_batches(), pool)
        warn_of_unknown_symbols(self._unknown_count)
        if errors:
            raise errors[0]
        return self._event_count - initial_event_count

    def _read_columns(self, event_count: int, times: Any, attributes: Any) -> tuple[Array, Clock | None]:
        return build_event_columns(
            event_count, times, attributes, self._attributes, self._layout, self._time_reader
        )

    def _assign_keys(
        self, cases: Sequence[Hashable], columns: Array | None
    ) -> tuple[Sequence[Hashable], list[Hashable]]:
        """Return the key of each event's slot, and the keys of the sessions that these events have ended."""
        if self._sessions is None:
            return cases, []
        return self._sessions.assign_keys(
            cases, [math.nan] * len(cases) if columns is None else columns[:, 0].tolist()
        )

    def _release_slots(self, keys: Iterable[Any]) -> None:
        for key in keys:
            if key in self._slots:
                self._cases[self._slots.release(key), LAST_EVENT_CLOCK] = -1
                if self._sessions:
                    self._sessions.forget_session(key)

    def _advance_runs(
        self, initial_states: States, symbols: Array, offsets: Array, columns: Array | None
    ) -> States:
        """Return the state after each event. `offsets` delimits each case's run of events in `symbols`."""
        runs = Corpus.unchecked(symbols, offsets, self.vocabulary.input_size, columns)
        return self._predictor.compute_states(runs, np.ones(len(runs), np.int64), initial_states)

    def _process_events(self, events: LiveEvents) -> Table:
        cases, symbols, columns, clock = events
        if len(cases) != len(symbols):
            raise DataError(
                f"The events have {format_count(len(cases), 'case')} and "
                f"{format_count(len(symbols), 'symbol')}. "
                "Give one of each for every event."
            )
        symbol_ids = np.fromiter(map(self.vocabulary.ids.__getitem__, symbols), np.int32, len(symbols))
        # No case can expire within a batch of at most `idle` events.
        batch_size = max(
            min(self._max_idle_events, _MAX_BATCH_EVENTS, _MAX_BATCH_BYTES // self._initial_state.row_bytes),
            1,
        )
        with self._lock:
            self._unknown_count += int(np.count_nonzero(symbol_ids == self.vocabulary.unk_id))
            starts = range(0, max(len(cases), 1), batch_size)
            spans = [slice(start, start + batch_size) for start in starts]
            tables = [
                self._advance_batch(
                    cases[span], symbol_ids[span], None if columns is None else columns[span], clock
                )
                for span in spans
            ]
        return Table.concatenate(tables)._replace(ids=cases)

    def _advance_batch(
        self, cases: Sequence[Hashable], symbol_ids: Array, event_columns: Array | None, clock: Clock | None
    ) -> Table:
        predictor = self._predictor
        keys, ended_keys = self._assign_keys(cases, event_columns)
        event_columns = event_columns if self._reads_columns else None
        slots = self._assign_slots(keys)
        distinct_slots, is_new_case, symbols, offsets, indices, positions = group_events(
            slots, symbol_ids, self._event_count, self._max_idle_events, self._cases
        )
        previous_states = self._states.take(distinct_slots)
        if is_new_case.any():
            previous_states.put(is_new_case, self._initial_state)
        first_likelihoods = predictor.query(previous_states, targets=symbols[offsets[:-1]]).likelihoods
        if len(distinct_slots) == len(slots) and event_columns is None:
            next_states = predictor.advance(previous_states, symbols)
            likelihoods = first_likelihoods
            self._states.put(distinct_slots, next_states)
        else:
            next_states = self._advance_runs(
                previous_states,
                symbols,
                offsets,
                None if event_columns is None else event_columns[np.argsort(indices)],
            )
            targets = np.roll(symbols, -1)
            targets[offsets[1:] - 1] = self.vocabulary.unk_id
            likelihoods = np.roll(predictor.query(next_states, targets=targets).likelihoods, 1)
            likelihoods[offsets[:-1]] = first_likelihoods
            self._states.put(distinct_slots, next_states.take(offsets[1:] - 1))
        self._release_slots(ended_keys)
        self._count_events(len(slots))
        ids, probs, _ = predictor.query(next_states, self._top)
        likelihoods = likelihoods[indices].astype(np.float64)
        columns: dict[str, Column] = {
            "next": SymbolColumn(ids.take(indices, axis=0)),
            "probs": probs.take(indices, axis=0),
            "surprise": np.abs(
                np.log(likelihoods, out=np.full(len(slots), UNSEEN_SURPRISAL), where=likelihoods > 0)
            ),
            "position": positions,
        }
        if self._time_model:
            columns |= predict_time_columns(self._time_model, next_states["histories"][indices], clock)
        return Table(len(slots), None, columns)

    def _assign_slots(self, cases: Sequence[Hashable]) -> Array:
        try:
            slots = np.fromiter(map(self._slots.__getitem__, cases), np.int64, len(cases))
        except (DataError, TypeError):
            # New cases that precede an invalid id have a slot but no event, so they would never be evicted.
            for case, slot in list(self._slots.items()):
                if slot >= len(self._cases) or self._cases[slot, LAST_EVENT_CLOCK] < 0:
                    self._slots.release(case)
            raise
        self._ensure_capacity()
        return slots

    def _ensure_capacity(self) -> None:
        if (required_rows := len(self._slots.cases)) > len(self._cases):
            added_rows = max(required_rows, len(self._cases) * 3 // 2, 16) - len(self._cases)
            self._states = States.concatenate(
                [self._states, self._initial_state.take(np.zeros(added_rows, np.int64))]
            )
            self._cases = np.vstack([self._cases, np.full((added_rows, 3), -1)])

    def _count_events(self, event_count: int) -> None:
        self._event_count += event_count
        if self._event_count - self._last_eviction > max(
            self._max_idle_events >> 2, _MIN_EVENTS_BETWEEN_EVICTIONS
        ):
            self._evict_idle_cases()

    def _evict_idle_cases(self) -> None:
        last_event_indices = self._cases[:, LAST_EVENT_CLOCK]
        self._last_eviction = self._event_count
        (idle_slots,) = np.nonzero(
            (last_event_indices >= 0) & (self._event_count - last_event_indices - 1 > self._max_idle_events)
        )
        self._release_slots([self._slots.cases[slot] for slot in idle_slots.tolist()])


class _SlotAllocator(dict[Hashable, int]):
    """Maps each case to its row index in the tracker's arrays. A lookup of a new case allocates a row."""

    def __init__(self) -> None:
        self.cases: list[Hashable] = []
        self._free_slots: list[int] = []

    def __missing__(self, case: Hashable) -> int:
        if case != case:
            raise DataError("NaN cannot be a case's id. Drop or rename it.")
        if self._free_slots:
            self[case] = slot = self._free_slots.pop()
            self.cases[slot] = case
        else:
            self[case] = slot = len(self.cases)
            self.cases.append(case)
        return slot

    def release(self, case: Hashable) -> int:
        self._free_slots.append(slot := self.pop(case))
        self.cases[slot] = None
        return slot
