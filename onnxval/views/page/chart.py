"""The geometry of the chart of errors along the graph: two logarithmic panels over one axis of nodes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from onnxval.report import Comparison, Difference, OwnError, Status

WIDTH, LEFT, RIGHT = 1100, 56, 1084
PANEL_HEIGHT = 186
# Zero and what is not a finite number have no place on a logarithmic scale, so each has a row of its own.
_BEYOND, _TOP, _BOTTOM, _ZERO = 12, 32, 152, 174
_MAX_DECADES, _MAX_TICKS = 16, 6


@dataclass
class Panel:
    ticks: list[tuple[float, str]]
    # An SVG path of dots for each status, the worst last so that it lies on top.
    dots: dict[str, str]
    reference_dots: str
    limit: float | None


@dataclass
class Chart:
    own: Panel | None
    accumulated: Panel | None
    ticks: list[tuple[float, int]]
    marker: float | None
    dot_size: float
    width: int = WIDTH
    left: int = LEFT
    right: int = RIGHT
    height: int = PANEL_HEIGHT


def error_chart(comparison: Comparison) -> Chart | None:
    nodes = comparison.nodes
    statuses = [node.status for node in nodes]
    own = _panel(statuses, [_used(node.own) for node in nodes], [_used(node.reference_own) for node in nodes], limit=1)
    accumulated = _panel(statuses, [_relative(node.accumulated) for node in nodes], [], limit=None)
    if own is None and accumulated is None:
        return None
    blamed = comparison.first_divergent and comparison.first_divergent.node
    marker = next((_x(index, len(nodes)) for index, node in enumerate(nodes) if node.name == blamed), None)
    step = next(step for power in range(9) for k in (1, 2, 5) if (step := k * 10**power) * 12 >= len(nodes))
    ticks = [(_x(index, len(nodes)), index) for index in range(0, len(nodes), step)]
    return Chart(own, accumulated, ticks, marker, dot_size=8 if len(nodes) < 60 else 5.5 if len(nodes) < 600 else 3.5)


def _used(own: OwnError | None) -> float | None:
    if own is None:
        return None
    return math.inf if own.outside and own.allowance_used <= 1 else own.allowance_used


def _relative(difference: Difference | None) -> float | None:
    if difference is None:
        return None
    if difference.mismatch or difference.nan_mismatches or difference.inf_mismatches:
        return math.inf
    return difference.relative_l2


def _x(index: int, count: int) -> float:
    return round(LEFT + (index + 0.5) / count * (RIGHT - LEFT), 1)


def _panel(
    statuses: Sequence[Status], values: Sequence[float | None], reference: Sequence[float | None], limit: float | None
) -> Panel | None:
    known = [value for value in (*values, *reference) if value is not None]
    if not known:
        return None
    powers = [math.log10(value) for value in [*known, limit or 0] if 0 < value < math.inf] or [-7]
    # A wild error must not push the limit off the scale.
    high = min(math.floor(max(powers)) + 1, _MAX_DECADES // 2)
    low = min(max(math.floor(min(powers)), high - _MAX_DECADES), high - 2)

    def y(value: float) -> float:
        if not value < math.inf:
            return _BEYOND
        if value <= 0:
            return _ZERO
        share = min(max((math.log10(value) - low) / (high - low), 0), 1)
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def dot(index: int, value: float) -> str:
        return f"M{_x(index, len(statuses)):g} {y(value):g}h0"

    dots = defaultdict(list)
    for index, (status, value) in enumerate(zip(statuses, values, strict=True)):
        if value is not None:
            dots[status].append(dot(index, value))
    step = math.ceil((high - low) / _MAX_TICKS)
    decades = [power for power in range(low, high + 1) if power % step == 0]
    ticks = [(y(10.0**power), f"{10**power:g}" if abs(power) < 4 else f"1e{power}") for power in decades]
    ticks += [(_ZERO, "0")] + [(_BEYOND, "∞")] * any(not value < math.inf for value in known)
    return Panel(
        ticks,
        {status: "".join(dots[status]) for status in get_args(Status) if status in dots},
        "".join(dot(index, value) for index, value in enumerate(reference) if value is not None),
        limit and y(limit),
    )
