"""The event networks' inputs, as in `spicefast_kernels.events.history`. All tensors are float64."""

from typing import NamedTuple

import numpy as np

from spicefast.data.columns import SECONDS_PER_DAY
from spicefast.engine.lowering.prefixes import Prefixes, stack_rows
from spicefast.engine.tensor import Tensor, concatenate, where
from spicefast.predictors.events import HistoryEncoder
from spicefast_kernels.events.history import GAPS, INPUTS_PER_ATTRIBUTE, MAX_TEXT_CODE, WINDOW


class _Clock(NamedTuple):
    """Each field has shape (batch, 1)."""

    start: Tensor
    now: Tensor
    untimed_count: Tensor


class _Attributes(NamedTuple):
    """The kernel's fields of the same names, each (batch, attributes)."""

    value: Tensor
    before: Tensor
    first: Tensor
    changed_at: Tensor
    is_back: Tensor
    changes: Tensor
    run: Tensor
    missing: Tensor


def compute_inputs(histories: HistoryEncoder, latest: float, prefixes: Prefixes) -> Tensor:
    """Return (batch, inputs), as `history.compute_network_inputs` does. NaN stands for an unknown input."""
    clock, counts, last_times = _scan_times(histories, prefixes)
    symbols = prefixes.read_window(WINDOW, newest_first=True).astype("float64")
    offsets = prefixes.get_window_offsets(GAPS + 1, newest_first=True)
    times = prefixes.read_columns(offsets, 1).reshape(-1, GAPS + 1)
    last_symbol = symbols.slice(0, 1)
    pair = _combine_categories(last_symbol, symbols.slice(1, 2))
    inputs = [
        symbols,
        pair,
        _combine_categories(pair, symbols.slice(2, 3)),
        (_compute_remainder(clock.now, 7 * SECONDS_PER_DAY) / SECONDS_PER_DAY).apply("Floor"),
        prefixes.lengths.astype("float64"),
        clock.untimed_count,
        clock.now - clock.start,
        _compute_remainder(clock.now, SECONDS_PER_DAY),
        where(clock.now > latest, latest, clock.now),
        times.slice(0, GAPS) - times.slice(1, GAPS + 1),
    ]
    if histories.attribute_count:
        attributes = _scan_attributes(histories.attribute_count, prefixes)
        attribute_inputs = _compute_attribute_inputs(attributes, clock.now, last_symbol)
        inputs.append(attribute_inputs.reshape(-1, histories.attribute_count * INPUTS_PER_ATTRIBUTE))
    inputs.append(stack_rows([counts, clock.now - last_times], axis=2).apply("Flatten"))
    return concatenate(inputs)


def _combine_categories(value: Tensor, symbol: Tensor) -> Tensor:
    return (value + np.e) * (symbol + np.pi)


def _compute_remainder(seconds: Tensor, period: int) -> Tensor:
    return seconds - (seconds / period).apply("Floor") * period


def _scan_times(histories: HistoryEncoder, prefixes: Prefixes) -> tuple[_Clock, Tensor, Tensor]:
    """Return the clock, and for each counted symbol its count and the time of its last occurrence."""
    # The extra id matches no symbol, and keeps the tensors from being empty. Its inputs are never used.
    counted_symbols = np.append(histories.counted_symbols, -1)

    def add_event(
        offsets: Tensor, start: Tensor, now: Tensor, untimed_count: Tensor, counts: Tensor, last_times: Tensor
    ) -> list[Tensor]:
        time = prefixes.read_columns(offsets, 1).reshape(-1, 1)
        is_untimed = time.is_nan()
        is_counted = prefixes.read_symbols(offsets).equals(counted_symbols)
        return [
            where(start.is_nan(), time, start),
            where(is_untimed, now, time),
            where(is_untimed, untimed_count + (offsets >= 0).astype("float64"), 0),
            counts + is_counted.astype("float64"),
            where(is_counted, time, last_times),
        ]

    fills = [(1, np.nan), (1, np.nan), (1, 0), (len(counted_symbols), 0), (len(counted_symbols), np.nan)]
    initial = [prefixes.fill_rows(width, value, "float64") for width, value in fills]
    *clock, counts, last_times = prefixes.scan(add_event, initial, stride=1)
    return _Clock(*clock), counts, last_times


def _scan_attributes(attribute_count: int, prefixes: Prefixes) -> _Attributes:
    def add_event(offsets: Tensor, *fields: Tensor) -> _Attributes:
        state = _Attributes(*fields)
        columns = prefixes.read_columns(offsets, 1 + attribute_count).reshape(-1, 1 + attribute_count)
        time = columns.slice(0, 1)
        value = columns.slice(1, 1 + attribute_count)
        is_present = ~value.is_nan()
        is_first = is_present & state.value.is_nan()
        is_change = is_present & ~is_first & ~value.equals(state.value)
        return _Attributes(
            value=where(is_present, value, state.value),
            before=where(is_change, state.value, state.before),
            first=where(is_first, value, state.first),
            changed_at=where(is_first | is_change, time, state.changed_at),
            is_back=where(is_change, value.equals(state.before).astype("float64"), state.is_back),
            changes=state.changes + is_change.astype("float64"),
            run=where(is_change, 0, state.run) + is_present.astype("float64"),
            # It also counts padding, but is unused until the first value resets it.
            missing=where(is_present, 0, state.missing + 1),
        )

    unknown = prefixes.fill_rows(attribute_count, np.nan, "float64")
    zeros = prefixes.fill_rows(attribute_count, 0, "float64")
    return _Attributes(*prefixes.scan(add_event, [unknown] * 4 + [zeros] * 4, stride=1))


def _compute_attribute_inputs(state: _Attributes, now: Tensor, last_symbol: Tensor) -> Tensor:
    """Return (batch, attributes, EACH)."""
    # NaN for as long as the value is unknown, and then 0.
    zero_or_nan = state.value * 0
    numeric_value = where(state.value > MAX_TEXT_CODE, state.value, np.nan)
    inputs = [
        state.value,
        _combine_categories(state.value, last_symbol),
        state.before,
        state.first,
        zero_or_nan + state.value.equals(state.first).astype("float64") + state.is_back * 2,
        numeric_value,
        numeric_value - now,
        zero_or_nan + state.changes,
        zero_or_nan + state.run,
        now - state.changed_at,
        zero_or_nan + state.missing,
    ]
    return stack_rows(inputs, axis=2)
