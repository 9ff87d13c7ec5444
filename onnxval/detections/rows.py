"""The one form that every box format is read into."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from onnxval.load.model import Value
from onnxval.numerics.boxes import from_centres, sorted_corners
from onnxval.numerics.margins import Array, is_number, widen
from onnxval.numerics.rotated import enclosing
from onnxval.report import Detection

# As in Ultralytics' YOLO and in RF-DETR.
MAX_DETECTIONS = 300
# Coordinates no larger than this are shares of the image.
LARGEST_SHARE = 2.0

ORDERS = {
    "xyxy": "x1, y1, x2, y2",
    "yxyx": "y1, x1, y2, x2",
    "cxcywh": "centre x, centre y, width, height",
    "xywh": "x, y, width, height",
}


Columns: TypeAlias = dict[str, Array]


class FormatMismatch(Exception):
    """The outputs do not have the shapes or types of the format."""


@dataclass(frozen=True)
class Rows:
    """One image's boxes (x1, y1, x2, y2 in the model's own units), before any cut outside the graph."""

    boxes: Array | None
    scores: Array | None = None
    labels: Array | None = None
    anchors: Array | None = None
    masks: Array | None = None
    # Each row's score for every class, where its label is the best of them.
    class_scores: Array | None = None
    # The model's own numbers, row for row, for the gate.
    columns: Columns = field(default_factory=dict)
    box_type: np.dtype[Any] = field(default=np.dtype(np.float32))
    score_type: np.dtype[Any] = field(default=np.dtype(np.float32))
    # Centre x, centre y, width, height and angle in radians. `boxes` then encloses these.
    rotated: Array | None = None
    # [N, K, 2]: x and y.
    keypoints: Array | None = None
    # A mask is the pixels above this level (None: judge it by their values), inside its window x1, y1, x2, y2.
    mask_level: float | None = None
    mask_windows: Array | None = None
    # Adds what is too large to hold for every anchor, once the detections are chosen and in pixels.
    complete: Callable[[Rows], Rows] | None = None

    @property
    def outlines(self) -> Array:
        """The rotated boxes if there are any, or else the upright ones."""
        assert self.boxes is not None
        return self.boxes if self.rotated is None else self.rotated

    def turned(self, centred: Array, angles: Array) -> Rows:
        """With boxes given as centre and size, each turned about its centre."""
        rotated = np.column_stack([widen(centred[:, :2]), np.abs(widen(centred[:, 2:])), widen(angles)])
        return replace(self, boxes=enclosing(rotated), rotated=rotated)

    def scaled(self, size: tuple[int, int]) -> Rows:
        """With boxes that were shares of an image in its pixels."""
        boxes = self.outlines[:, :4] * np.tile(size, 2)
        return replace(self, boxes=boxes) if self.rotated is None else self.turned(boxes, self.rotated[:, 4])

    def completed(self) -> Rows:
        return self.complete(self) if self.complete else self

    def __len__(self) -> int:
        return len(self.boxes if self.boxes is not None else self.anchors)  # type: ignore[arg-type]

    def take(self, indices: Array) -> Rows:
        if indices.dtype != bool and np.array_equal(indices, np.arange(len(self))):
            return self
        arrays: dict[str, Any] = {name: a[indices] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays, columns={name: column[indices] for name, column in self.columns.items()})

    def light(self) -> Rows:
        """Without the masks and the model's own numbers, which may take megabytes for each row."""
        return replace(self, masks=None, columns={})

    def holds_boxes(self, column: str) -> bool:
        """Whether these of the model's own numbers are the boxes, and nothing else."""
        own = self.columns.get(column)
        if own is None or self.boxes is None or own.shape != self.boxes.shape:
            return False
        boxes = self.boxes if self.rotated is None else corners(self.rotated[:, :4], "cxcywh")
        return any(np.array_equal(corners(own, order), boxes, equal_nan=True) for order in ORDERS)

    def finite(self) -> Array:
        marks = np.ones(len(self), bool) if self.boxes is None else np.isfinite(self.boxes).all(axis=1)
        return np.asarray(marks if self.scores is None else marks & np.isfinite(self.scores))

    def detection(self, row: int, image: int, names: Mapping[int, str]) -> Detection:
        label = None if self.labels is None or not np.isfinite(self.labels[row]) else int(self.labels[row])
        return Detection(
            box=None if self.boxes is None else tuple(self.boxes[row].tolist()),
            score=None if self.scores is None else float(self.scores[row]),
            label=label,
            image=image,
            anchor=None if self.anchors is None else int(self.anchors[row]),
            name=None if label is None else names.get(label),
        )


def image_size(inputs: Mapping[str, Value]) -> tuple[int, int] | None:
    """The width and height of the first input that is shaped like an image."""
    for value in inputs.values():
        shape = value.shape[-3:] if isinstance(value, np.ndarray) and value.ndim >= 3 else (0, 0, 0)
        if shape[0] in (1, 3) and min(shape[1:]) >= 16 and (value.ndim > 3 or shape[0] == 3):
            return shape[2], shape[1]
        if shape[2] in (1, 3) and min(shape[:2]) >= 16:
            return shape[1], shape[0]
    return None


def are_shares(coordinates: Array) -> bool:
    return bool(np.abs(coordinates[np.isfinite(coordinates)]).max(initial=0) <= LARGEST_SHARE)


def numbers(values: Mapping[str, Value], name: str) -> Array:
    value = values.get(name)
    if not isinstance(value, np.ndarray) or not (is_number(value) or value.dtype == bool):
        raise FormatMismatch(f"{name!r} is not a tensor of numbers")
    return value


def row_shape(shape: tuple[int, ...], lead: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape of each detection's part of a tensor, without axes of length one; None if it has no such rows."""
    single = [lead[1:]] if lead[:-1] == (1,) else [(1, *lead), (1, 1, *lead)] if len(lead) == 1 else []
    for start in ((*lead[:-1], 1, lead[-1]), lead, *single):
        if shape[: len(start)] == start:
            return tuple(size for size in shape[len(start) :] if size != 1)
    return None


def per_row(outputs: Mapping[str, Value], name: str, lead: tuple[int, ...]) -> Array:
    """An output with one row for each box of the whole batch."""
    array = numbers(outputs, name)
    rest = row_shape(array.shape, lead)
    if rest is None:
        raise FormatMismatch(f"{name!r}, of shape {list(array.shape)}, has no row for each of {math.prod(lead)} boxes")
    return array.reshape(math.prod(lead), *rest)


def corners(boxes: Array, order: str) -> Array:
    boxes = widen(boxes)
    if order == "cxcywh":
        boxes = from_centres(boxes)
    elif order == "xywh":
        boxes = np.concatenate([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], axis=-1)
    elif order == "yxyx":
        boxes = boxes[..., [1, 0, 3, 2]]
    return sorted_corners(boxes)


def best_class(class_scores: Array) -> tuple[Array, Array]:
    """Each row's best score (NaN if it holds one) and its class."""
    labels = class_scores.argmax(axis=-1)
    return np.take_along_axis(class_scores, labels[..., None], axis=-1)[..., 0], labels


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))
