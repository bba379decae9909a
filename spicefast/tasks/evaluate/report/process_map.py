"""A process map as SVG: a column of activities, with forward edges on the right and back edges on the left.

Each edge is routed along an exclusive segment of a vertical track, so labels never overlap.
"""

from collections import defaultdict
from collections.abc import Mapping
from html import escape
from typing import Any
from unicodedata import east_asian_width

from spicefast.formats.results.output import END_LABEL
from spicefast.tasks.evaluate.wording import format_duration

_BOX_WIDTH = 290
_MIN_BOX_HEIGHT = 30
_BOX_GAP = 42
_TRACK_WIDTH = 66
_PORT_SPACING = 10
_MARGIN = 8
_BEND_RADIUS = 7
_MAX_NAME_CHARACTERS = 33
_ARROW_MARKER = (
    '<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="9" markerHeight="9" '
    'markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0L8 4L0 8z"/></marker>'
)

type _Edge = tuple[int, int]
"""The indices of an edge's source box and target box, counted from the top."""


def render_process_map(result: Mapping[str, Any]) -> str:
    process = result["map"]
    boxes = [
        ("(case starts)", None),
        *((x["activity"], x["count"]) for x in process["activities"]),
        (END_LABEL, None),
    ]
    box_indices = {x["activity"]: index for index, x in enumerate(process["activities"], 1)}
    edges = {
        (box_indices.get(x["from"], 0), box_indices.get(x["to"], len(boxes) - 1)): x for x in process["paths"]
    }
    tracks = _assign_tracks([edge for edge in edges if edge[1] != edge[0] + 1])
    ports = _assign_ports(tracks)
    heights = [
        max(_MIN_BOX_HEIGHT, *(_PORT_SPACING * (len(ports[index, side]) + 1) for side in (-1, 1)))
        for index in range(len(boxes))
    ]
    tops = [_MARGIN + sum(heights[:index]) + index * _BOX_GAP for index in range(len(boxes))]
    left, right = (
        max([1, *(track * side for track in tracks.values())]) * _TRACK_WIDTH + _TRACK_WIDTH // 2
        for side in (-1, 1)
    )
    center_x = left + _BOX_WIDTH // 2
    max_count = max((x["count"] for x in edges.values()), default=1)

    def compute_port_y(box: int, edge: _Edge, endpoint: int) -> float:
        side_ports = ports[box, 1 if tracks[edge] > 0 else -1]
        return round(
            tops[box] + heights[box] * (side_ports.index((edge, endpoint)) + 1) / (len(side_ports) + 1), 1
        )

    lines = []
    labels = []
    for edge, edge_data in edges.items():
        (source, target) = edge
        probability = edge_data["probability"]
        texts = [f"{probability:.0%}" if probability >= 0.005 else "<1%"]
        texts += [] if edge_data["wait"] is None else [format_duration(edge_data["wait"], result)]
        if edge in tracks:
            side = 1 if tracks[edge] > 0 else -1
            start_y = compute_port_y(source, edge, 0)
            stop_y = compute_port_y(target, edge, 1)
            box_side_x = center_x + side * _BOX_WIDTH // 2
            x = box_side_x + tracks[edge] * _TRACK_WIDTH - side * _TRACK_WIDTH // 3
            bend_dy = min(abs(stop_y - start_y) / 2, _BEND_RADIUS)
            bend_dy *= 1 if stop_y > start_y else -1
            bend_x = x - side * _BEND_RADIUS
            path_data = f"M{box_side_x} {start_y}H{bend_x}Q{x} {start_y} {x} {start_y + bend_dy}"
            path_data += f"V{stop_y - bend_dy}Q{x} {stop_y} {bend_x} {stop_y}H{box_side_x}"
            # Put the label in the gap between two boxes, where no other edge crosses the track.
            y: float = (
                tops[source] + heights[source] + _BOX_GAP // 2 if side > 0 else tops[source] - _BOX_GAP // 2
            )
            y = start_y - 2 * _PORT_SPACING if source == target else y
            label_height = 13 * len(texts)
            labels.append(
                f'<rect class="gap" x="{x - 4}" y="{y - label_height / 2}" '
                f'width="8" height="{label_height}"/>'
            )
            labels += [
                _render_label(x, y + 13 * i - 6 * len(texts) + 10, "middle", text)
                for i, text in enumerate(texts)
            ]
        else:
            path_data = f"M{center_x} {tops[target] - _BOX_GAP}V{tops[target]}"
            labels.append(
                _render_label(center_x + 10, tops[target] - _BOX_GAP // 2 + 3, "start", " · ".join(texts))
            )
        tooltip = escape(f"{boxes[source][0]} → {boxes[target][0]}: {edge_data['count']:,}")
        width = 1 + 3 * (edge_data["count"] / max_count) ** 0.5
        lines.append(
            f'<path class="path" d="{path_data}" stroke-width="{width:.1f}"><title>{tooltip}</title></path>'
        )
    shapes = [
        _render_box(left, top, height, *box) for top, height, box in zip(tops, heights, boxes, strict=True)
    ]
    width = left + _BOX_WIDTH + right
    height = tops[-1] + heights[-1] + _MARGIN
    return (
        f'<svg class="map" viewBox="0 0 {width} {height}" style="max-width: {width}px" role="img" '
        f'aria-label="Map of the process">{_ARROW_MARKER}{"".join([*lines, *shapes, *labels])}</svg>'
    )


def _assign_tracks(edges: list[_Edge]) -> dict[_Edge, int]:
    """Assign each edge the nearest free track, shortest edges first. Tracks on the left are negative."""
    tracks: dict[_Edge, int] = {}
    for edge in sorted(edges, key=lambda edge: abs(edge[0] - edge[1])):
        side = 1 if edge[1] > edge[0] else -1
        # A self-loop's label is above its box.
        low = min(edge) - (edge[0] == edge[1])
        high = max(edge)
        occupied = {
            track for (a, b), track in tracks.items() if min(a, b) - (a == b) <= high and low <= max(a, b)
        }
        tracks[edge] = next(side * n for n in range(1, len(edges) + 1) if side * n not in occupied)
    return tracks


def _assign_ports(tracks: Mapping[_Edge, int]) -> dict[tuple[int, int], list[tuple[_Edge, int]]]:
    """Order the edge endpoints on each side of each box, from the top, to reduce crossings."""
    entries_by_side = defaultdict(list)
    for edge, track in tracks.items():
        for endpoint, (box, other_box) in enumerate([edge, edge[::-1]]):
            direction = (other_box > box) - (other_box < box)
            entries_by_side[box, 1 if track > 0 else -1].append(
                ((direction, -direction * abs(track)), edge, endpoint)
            )
    return defaultdict(
        list,
        {
            key: [(edge, endpoint) for _, edge, endpoint in sorted(entries)]
            for key, entries in entries_by_side.items()
        },
    )


def _render_label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text class="label" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _render_box(left: int, top: int, height: int, name: str, count: int | None) -> str:
    """A long `name` is elided in the middle, because its end may hold a lifecycle transition."""
    max_characters = _MAX_NAME_CHARACTERS // (2 if any(east_asian_width(x) in "WF" for x in name) else 1)
    display_name = (
        name
        if len(name) <= max_characters
        else f"{name[: max_characters - 1 - max_characters // 3]}…{name[-(max_characters // 3) :]}"
    )
    text_y = top + height / 2 + 4
    css_class = "end" if count is None else "activity"
    count_element = (
        ""
        if count is None
        else f'<text class="count" x="{left + _BOX_WIDTH - 6}" y="{text_y}" '
        f'text-anchor="end">{count:,}</text>'
    )
    return (
        f'<g class="{css_class}"><title>{escape(name)}</title>'
        f'<rect x="{left}" y="{top}" width="{_BOX_WIDTH}" height="{height}" rx="6"/>'
        f'<text x="{left + 8}" y="{text_y}">{escape(display_name)}</text>{count_element}</g>'
    )
