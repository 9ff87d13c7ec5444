"""The geometry of the page's two pictures: the sample with its boxes, and the heat map."""

from __future__ import annotations

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onnxval.report import Box, Comparison, Detection, HeatMap

# x, y, width and height.
Rectangle = tuple[float, float, float, float]
_RAMP = ("#14102e", "#5b1a78", "#b5367a", "#f8765c", "#fcf4b6")
_NOT_FINITE = (0, 229, 255)


@dataclass
class MarkedChange:
    number: int
    kind: str
    reference: Rectangle | None
    candidate: Rectangle | None
    badge: tuple[float, float]
    close_up: Rectangle


@dataclass
class Scene:
    width: int
    height: int
    # The size of one of the screen's pixels, roughly, in the picture's.
    unit: float
    reference: list[Rectangle]
    candidate: list[Rectangle]
    changes: dict[int, MarkedChange]


@dataclass
class HeatFigure:
    png: str
    largest: float
    has_non_finite: bool
    ramp: tuple[str, ...] = _RAMP


def scene(comparison: Comparison) -> Scene | None:
    if comparison.picture is None:
        return None
    width, height = Image.open(io.BytesIO(base64.b64decode(comparison.picture))).size
    result = Scene(width, height, max(width, height) / 520, [], [], {})
    if (detections := comparison.detections) is None:
        return result
    result.reference = list(filter(None, map(rectangle_of, detections.reference)))
    result.candidate = list(filter(None, map(rectangle_of, detections.candidate)))
    for number, change in enumerate(detections.changes, 1):
        reference, candidate = rectangle_of(change.reference), rectangle_of(change.candidate)
        if (shown := reference or candidate) is None:
            continue
        x, y, across, down = shown
        margin, side = 12 * result.unit, max(1.5 * across, 1.5 * down, 40 * result.unit)
        badge = (min(max(x - margin / 2, margin), width - margin), min(max(y - margin / 2, margin), height - margin))
        close_up = (x + (across - side) / 2, y + (down - side) / 2, side, side)
        result.changes[number] = MarkedChange(number, change.kind, reference, candidate, badge, close_up)
    return result


def rectangle_of(detection: Detection | None) -> Rectangle | None:
    """The picture shows the first image of a batch."""
    box: Box | None = detection.box if detection is not None and detection.image == 0 else None
    if box is None or not all(map(math.isfinite, box)):
        return None
    x1, y1, x2, y2 = (round(float(side), 3) for side in box)
    return min(x1, x2), min(y1, y2), round(abs(x2 - x1), 3), round(abs(y2 - y1), 3)


def heat_figure(heat_map: HeatMap | None) -> HeatFigure | None:
    if heat_map is None or not np.size(heat_map.cells):
        return None
    cells = np.array(heat_map.cells, np.float64)
    finite = np.isfinite(cells)
    largest = float(cells[finite].max(initial=0))
    shares = np.where(finite, cells, 0) / (largest or 1)
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in _RAMP])
    colours = np.stack([np.interp(shares, np.linspace(0, 1, len(stops)), channel) for channel in stops.T], axis=-1)
    colours[~finite] = _NOT_FINITE
    png = io.BytesIO()
    Image.fromarray(colours.astype(np.uint8)).save(png, "PNG")
    return HeatFigure(base64.b64encode(png.getvalue()).decode(), largest, not finite.all())
