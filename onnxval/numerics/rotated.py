"""Rotated boxes, as [..., 5]: centre x, centre y, width, height, and the angle in radians from the x axis to y."""

from __future__ import annotations

import numpy as np

from onnxval.numerics.boxes import iou
from onnxval.numerics.margins import Array

_CORNER_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)
_TINY = 1e-7


def corner_points(boxes: Array) -> Array:
    """[..., 4, 2], in order around each box."""
    return boxes[..., None, :2] + _turned(boxes[..., None, 2:4] / 2 * _CORNER_SIGNS, boxes[..., 4:])


def enclosing(boxes: Array) -> Array:
    """The smallest upright boxes around them, as x1, y1, x2, y2."""
    points = corner_points(boxes)
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def corner_shift(a: Array, b: Array) -> Array:
    """How far the corner that moved most did along either axis, broadcast.

    Any corner may come first: half a turn, or a quarter with width and height swapped, gives the same box.
    """
    first, second = corner_points(a), corner_points(b)
    return np.min([np.abs(first - np.roll(second, start, axis=-2)).max(axis=(-1, -2)) for start in range(4)], axis=0)


def rotated_iou(a: Array, b: Array) -> Array:
    """The exact IoU, broadcast; 0 where either box has no area or is not finite."""
    touching = iou(enclosing(a), enclosing(b)) > 0
    a, b = (side[touching].astype(np.float64) for side in np.broadcast_arrays(a, b))
    shared = _shared_area(a, b)
    union = a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - shared
    ratios = np.zeros(touching.shape)
    ratios[touching] = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
    return ratios


def gaussian_iou(a: Array, b: Array) -> Array:
    """ProbIoU, broadcast: 1 minus the Hellinger distance between two Gaussians with the boxes' means and variances."""
    xx, yy, xy = np.moveaxis(_covariance(a) + _covariance(b), -1, 0)
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    determinant = xx * yy - xy**2
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (4 * (determinant + _TINY))
    # The variance along a side of length s is s² / 12, and turning a box leaves its determinant alone.
    spreads = a[..., 2] * a[..., 3] * b[..., 2] * b[..., 3] / 144
    unlike = np.log(determinant / (4 * spreads + _TINY) + _TINY) / 2
    return 1 - np.sqrt(-np.expm1(-np.maximum(apart + unlike, 0)))


def _covariance(boxes: Array) -> Array:
    """[..., 3]: the variances along x and y, and the covariance."""
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    return np.stack(
        [along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin], -1
    )


def _turned(points: Array, angles: Array) -> Array:
    x, y, cos, sin = points[..., 0], points[..., 1], np.cos(angles), np.sin(angles)
    return np.stack([x * cos - y * sin, x * sin + y * cos], axis=-1)


def _shared_area(a: Array, b: Array) -> Array:
    """Seen from b, which is then upright, a's outline is pressed into b. What it still encloses is shared."""
    starts = _turned(corner_points(a) - b[:, None, :2], -b[:, 4:])
    edges, half = np.roll(starts, -1, axis=1) - starts, b[:, None, 2:4] / 2
    # The pressed outline bends only at a's corners, and where an edge crosses the line of one of b's sides.
    with np.errstate(all="ignore"):
        crossings = np.concatenate([np.zeros_like(starts), (half - starts) / edges, (-half - starts) / edges], axis=-1)
    steps = np.sort(np.nan_to_num(crossings).clip(0, 1), axis=-1)
    points = (starts[:, :, None] + steps[..., None] * edges[:, :, None]).reshape(len(a), 4 * steps.shape[-1], 2)
    x, y = np.moveaxis(points.clip(-half, half), -1, 0)
    return np.abs((x * np.roll(y, -1, axis=1) - y * np.roll(x, -1, axis=1)).sum(axis=1)) / 2
