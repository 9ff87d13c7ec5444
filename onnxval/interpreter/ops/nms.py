"""NonMaxSuppression, on the host, in ONNX Runtime's order of operations and in the type of the boxes."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.table import operator
from onnxval.interpreter.tensors import Device, to_numpy

Array: TypeAlias = np.ndarray[Any, Any]


def corners(boxes: Array, center_point_box: int = 0) -> Array:
    """[..., 4] boxes as the low corner, then the high one."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        return np.concatenate([first - second / 2, first + second / 2], -1)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)


def iou(a: Array, b: Array) -> Array:
    """Of boxes from `corners`, broadcast against each other; 0 where they do not overlap or either has no area."""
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


def select(boxes: Array, scores: Array, most: int, iou_threshold: float, score_threshold: float | None) -> list[int]:
    """The indices kept of one image's `corners` for one class, best first; among equal scores the lowest index."""
    candidates = np.arange(len(scores)) if score_threshold is None else np.flatnonzero(scores > score_threshold)
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    kept: list[int] = []
    ranked, alive = boxes[candidates], np.ones(len(candidates), bool)
    neighbours = Neighbours(ranked)
    for rank, index in enumerate(candidates.tolist()):
        if len(kept) >= most:
            break
        if alive[rank]:
            kept.append(index)
            near = neighbours.of(rank)
            near = near[alive[near] & (near > rank)]
            alive[near[iou(ranked[rank], ranked[near]) > iou_threshold]] = False
    return kept


@operator("NonMaxSuppression", since=10, host=(0, 1, 2, 3, 4))
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
    device: Device = "cpu",
) -> Tensor:
    require(center_point_box in (0, 1), f"center_point_box={center_point_box}")
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    most = 0 if max_output_boxes_per_class is None else int(max_output_boxes_per_class)
    overlap = 0.0 if iou_threshold is None else float(iou_threshold)
    cut = None if score_threshold is None else float(score_threshold)
    rows = [
        (image, label, index)
        for image, image_boxes in enumerate(corners(to_numpy(boxes), center_point_box))
        for label, class_scores in enumerate(to_numpy(scores[image]))
        for index in select(image_boxes, class_scores, most, overlap, cut)
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device).reshape(len(rows), 3)
