"""Box geometry, in the arithmetic of ONNX Runtime's NonMaxSuppression."""

from __future__ import annotations

import numpy as np

from onnxval.decisions.margins import Array


def from_centres(boxes: Array) -> Array:
    half = boxes[..., 2:] / 2
    return np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], axis=-1)


def sorted_corners(boxes: Array) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def iou(a: Array, b: Array) -> Array:
    """Intersection over union of boxes with sorted corners, broadcast; 0 where either has no area or is not finite."""
    width, height = (
        np.maximum(np.minimum(a[..., k + 2], b[..., k + 2]) - np.maximum(a[..., k], b[..., k]), 0) for k in (0, 1)
    )
    common = width * height
    ratio = common / (_area(a) + _area(b) - common)
    return np.where(np.isfinite(ratio), ratio, 0)


def _area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
