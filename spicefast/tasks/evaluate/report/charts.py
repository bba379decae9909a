"""Line charts as SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from spicefast.tasks.evaluate.metrics import compute_wilson_interval

_LEFT_MARGIN = 48
_TOP_MARGIN = 24
_WIDTH = 372
_HEIGHT = 200
_TICK_INTERVALS = 5
_MAX_LENGTHS = 60
_CURVE_TITLES = {
    "validation_loss": "Validation loss",
    "training_loss": "Training loss",
    "validation_ndcg5": "Validation NDCG@5",
}

type _Ticks = Sequence[tuple[float, str]]


def render_accuracy_by_length(rows: list[dict[str, Any]]) -> str:
    if overflow_rows := rows[_MAX_LENGTHS:]:
        positions = sum(row["positions"] for row in overflow_rows)
        accuracy = sum(row["positions"] * row["accuracy"] for row in overflow_rows) / positions
        rows = [
            *rows[:_MAX_LENGTHS],
            {"length": f"{overflow_rows[0]['length']}+", "positions": positions, "accuracy": accuracy},
        ]
    labels = [str(row["length"]) for row in rows]
    return _render_ordinal_chart(rows, labels, 1 if len(rows) < 16 else 5, "Prefix length")


def render_accuracy_over_time(rows: list[dict[str, Any]]) -> str:
    starts = [row["from"] for row in rows]
    if isinstance(starts[0], str):
        days = [start[:10] for start in starts]
        labels = days if len(set(days)) == len(days) else [start[5:16].replace("T", " ") for start in starts]
    else:
        labels = [f"{start:,.6g}" for start in starts]
    return _render_ordinal_chart(rows, labels, 3, "Period from")


def _render_ordinal_chart(
    rows: list[dict[str, Any]], labels: list[str], tick_interval: int, x_label: str
) -> str:
    x_fractions = [(i + 0.5) / len(rows) for i in range(len(rows))]
    ticks = list(zip(x_fractions, labels, strict=True))[::tick_interval]
    return _render_accuracy_chart(
        rows, x_fractions, [f"{x_label} {x}" for x in labels], 0.8 / len(rows), ticks, x_label
    )


def render_calibration(rows: list[dict[str, Any]]) -> str:
    # Omit nearly empty bins, whose accuracy is mostly noise.
    counts = [row["positions"] for row in rows]
    min_count = min(max(sum(counts) / 500, 5), max(counts))
    rows = [row for row in rows if row["positions"] >= min_count]
    confidences = [row["confidence"] for row in rows]
    diagonal = (
        f'<line class="ideal" x1="{_to_svg_x(0)}" y1="{_to_svg_y(0)}" '
        f'x2="{_to_svg_x(1)}" y2="{_to_svg_y(1)}"/>'
    )
    names = [f"Confidence {x:.0%}" for x in confidences]
    return _render_accuracy_chart(
        rows, confidences, names, 0.04, _build_percent_ticks(), "Probability of the first choice", diagonal
    )


def render_training_curve(points: list[dict[str, Any]]) -> str:
    """Draw one model's score against its epochs, or against the sizes that were tried."""
    score_key = next(key for key in _CURVE_TITLES if key in points[0])
    x_key = next(key for key in points[0] if key not in ("member", score_key))
    xs, ys = ([float(point[key]) for point in points] for key in (x_key, score_key))
    (x_fractions, x_ticks) = _scale_to_axis(xs)
    (y_fractions, y_ticks) = _scale_to_axis(ys)
    tooltips = [f"{x_key} {x:g}: {y:.4f}" for x, y in zip(xs, ys, strict=True)]
    title = _CURVE_TITLES[score_key]
    return _render_frame(
        title,
        x_key.replace("_", " ").capitalize(),
        x_ticks,
        y_ticks,
        _render_line(x_fractions, y_fractions, tooltips),
    )


def _scale_to_axis(values: list[float]) -> tuple[list[float], _Ticks]:
    """Return `values` as fractions of an axis with round tick values, and those ticks."""
    step = _round_up((max(values) - min(values)) / (_TICK_INTERVALS - 1) or 1)
    low = math.floor(min(values) / step) * step
    count = max(math.ceil((max(values) - low) / step), 1)
    ticks = [(i / count, f"{low + i * step:.6g}") for i in range(count + 1)]
    return [(x - low) / (count * step) for x in values], ticks


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(x * power for x in (1, 2, 5, 10) if x * power >= value)


def _build_percent_ticks() -> _Ticks:
    return [(i / _TICK_INTERVALS, f"{i / _TICK_INTERVALS:.0%}") for i in range(_TICK_INTERVALS + 1)]


def _to_svg_x(fraction: float) -> float:
    return round(_LEFT_MARGIN + fraction * _WIDTH, 1)


def _to_svg_y(fraction: float) -> float:
    return round(_TOP_MARGIN + (1 - fraction) * _HEIGHT, 1)


def _render_text(x: float, y: float, anchor: str, text: str, css_class: str = "") -> str:
    return f'<text class="{css_class}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_accuracy_chart(
    rows: list[dict[str, Any]],
    x_fractions: list[float],
    names: list[str],
    bar_width: float,
    x_ticks: _Ticks,
    x_label: str,
    extra_svg: str = "",
) -> str:
    """Draw each row's accuracy and its 95% interval, over a bar for its predictions (right axis)."""
    step = max(_round_up(max(row["positions"] for row in rows) / _TICK_INTERVALS), 1)
    elements = [_render_text(_to_svg_x(1) + 52, _TOP_MARGIN - 12, "end", "Predictions (bars)", "count")]
    for i in range(_TICK_INTERVALS + 1):
        count = i * step
        tick_label = (
            f"{count / 1e6:g}M" if step >= 1e6 else f"{count / 1e3:g}k" if step >= 1e4 else f"{count:,.0f}"
        )
        elements.append(
            _render_text(
                _to_svg_x(1) + 8,
                _to_svg_y(i / _TICK_INTERVALS) + 4,
                "start",
                tick_label if i else "0",
                "count",
            )
        )
    for row, x_fraction in zip(rows, x_fractions, strict=True):
        height = row["positions"] / (_TICK_INTERVALS * step)
        elements.append(
            f'<rect class="bar" x="{_to_svg_x(x_fraction - bar_width / 2)}" y="{_to_svg_y(height)}" '
            f'width="{bar_width * _WIDTH:.1f}" height="{height * _HEIGHT:.1f}"/>'
        )
        low, high = compute_wilson_interval(row["accuracy"], row["positions"])
        elements.append(
            f'<line class="interval" x1="{_to_svg_x(x_fraction)}" x2="{_to_svg_x(x_fraction)}" '
            f'y1="{_to_svg_y(low)}" y2="{_to_svg_y(high)}"/>'
        )
    tooltips = [
        f"{name}: {row['accuracy']:.1%} of {row['positions']:,}"
        for name, row in zip(names, rows, strict=True)
    ]
    line = _render_line(x_fractions, [row["accuracy"] for row in rows], tooltips)
    return _render_frame(
        "Accuracy", x_label, x_ticks, _build_percent_ticks(), "".join(elements) + extra_svg + line
    )


def _render_line(x_fractions: list[float], y_fractions: list[float], tooltips: list[str]) -> str:
    points = [(_to_svg_x(x), _to_svg_y(y)) for x, y in zip(x_fractions, y_fractions, strict=True)]
    circles = (
        f'<circle cx="{x}" cy="{y}" r="3"><title>{escape(tooltip)}</title></circle>'
        for (x, y), tooltip in zip(points, tooltips, strict=True)
    )
    return f'<polyline class="line" points="{" ".join(f"{x},{y}" for x, y in points)}"/>{"".join(circles)}'


def _render_frame(title: str, x_label: str, x_ticks: _Ticks, y_ticks: _Ticks, content: str) -> str:
    elements = [
        _render_text(4, _TOP_MARGIN - 12, "start", title, "score"),
        _render_text(_to_svg_x(0.5), _to_svg_y(0) + 36, "middle", x_label),
    ]
    elements += [
        _render_text(_to_svg_x(x_fraction), _to_svg_y(0) + 17, "middle", text) for x_fraction, text in x_ticks
    ]
    for y_fraction, text in y_ticks:
        elements.append(
            f'<line class="grid" x1="{_to_svg_x(0)}" x2="{_to_svg_x(1)}" '
            f'y1="{_to_svg_y(y_fraction)}" y2="{_to_svg_y(y_fraction)}"/>'
        )
        elements.append(_render_text(_LEFT_MARGIN - 6, _to_svg_y(y_fraction) + 4, "end", text, "score"))
    label = escape(f"{title} by {x_label.lower()}")
    return f'<svg viewBox="0 0 474 270" role="img" aria-label="{label}">{"".join(elements)}{content}</svg>'
