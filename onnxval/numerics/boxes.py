"""Box geometry and greedy suppression, in ONNX Runtime's order of operations and in the type of the boxes."""

from __future__ import annotations

import numpy as np

from onnxval.numerics.margins import Array


def from_centres(boxes: Array) -> Array:
    half = boxes[..., 2:] / 2
    return np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], axis=-1)


def to_centres(boxes: Array) -> Array:
    low, high = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([(low + high) / 2, high - low], axis=-1)


def sorted_corners(boxes: Array) -> Array:
    """[..., 4] boxes as the low corner, then the high one."""
    first, second = boxes[..., :2], boxes[..., 2:]
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def iou(a: Array, b: Array) -> Array:
    """Of boxes with sorted corners, broadcast; 0 where they do not overlap, or either has no area or is not finite."""
    with np.errstate(all="ignore"):
        height, width = (np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i]) for i in (0, 1))
        area_a, area_b = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
        shared = height * width
        union = (area_a + area_b) - shared
        return np.where((height > 0) & (width > 0) & (area_a > 0) & (area_b > 0) & (union > 0), shared / union, 0)


class Neighbours:
    """The boxes that may overlap one, found along the first axis. Without it, 90,000 boxes take minutes."""

    def __init__(self, boxes: Array):
        low, high = (boxes[:, column].astype(np.float64) for column in (0, 2))
        self._order = np.argsort(low)
        with np.errstate(invalid="ignore"):
            longest = np.nan_to_num(high - low, nan=0, posinf=np.inf).max(initial=0)
            self._first = np.searchsorted(
                low[self._order], np.nan_to_num(low - 2 * longest, nan=-np.inf, neginf=-np.inf)
            )
        self._last = np.searchsorted(low[self._order], high, side="right")

    def of(self, index: int) -> Array:
        return self._order[self._first[index] : self._last[index]]


def suppress(
    boxes: Array,
    scores: Array,
    candidates: Array,
    iou_threshold: float | None,
    limit: int | None,
    labels: Array | None = None,
) -> Array:
    """The candidates kept, best first; among equal scores the lowest index. Only boxes of one label are rivals."""
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    if iou_threshold is None:
        return candidates[:limit]
    kept: list[int] = []
    ranked, alive = boxes[candidates], np.ones(len(candidates), bool)
    neighbours = Neighbours(ranked)
    for rank, index in enumerate(candidates.tolist()):
        if limit is not None and len(kept) >= limit:
            break
        if alive[rank]:
            kept.append(index)
            near = neighbours.of(rank)
            near = near[alive[near] & (near > rank)]
            if labels is not None:
                near = near[labels[candidates[near]] == labels[index]]
            alive[near[iou(ranked[rank], ranked[near]) > iou_threshold]] = False
    return np.array(kept, np.int64)
