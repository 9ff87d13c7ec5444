"""Raw heads, which give every anchor or query a box and leave the choice to the caller."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxval.detections.lists import FIXED_LIST_ROWS, box_order
from onnxval.detections.rows import (
    DEFAULT_IOU_THRESHOLD,
    DEFAULT_SCORE_THRESHOLD,
    MAX_DETECTIONS,
    ORDERS,
    Format,
    FormatMismatch,
    Rows,
    best_class,
    corners,
    numbers,
    sigmoid,
    softmax,
)
from onnxval.detections.sample_run import BOX_NAME, LABEL_NAME, SCORE_NAME, SampleRun, are_scores, named, within
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

_FEWEST_ANCHORS = 8


@dataclass
class Yolo(Format):
    output: str
    channels_first: bool
    objectness: bool
    classes: int

    positional = True
    limit = MAX_DETECTIONS
    score_threshold = DEFAULT_SCORE_THRESHOLD
    iou_threshold = DEFAULT_IOU_THRESHOLD

    def __post_init__(self) -> None:
        self.name = "yolov5" if self.objectness else "yolov8"
        self.outputs = [self.output]
        fields = f"{ORDERS['cxcywh']}, {'objectness, ' if self.objectness else ''}{self.classes} class scores"
        self.assumed = f"each {'column' if self.channels_first else 'row'} of {self.output!r} is {fields}"

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        head = numbers(outputs, self.output)
        end = 4 + self.objectness + self.classes
        if head.ndim != 3 or head.shape[1 if self.channels_first else 2] < end:
            raise FormatMismatch(f"{self.output!r} has shape {list(head.shape)}")
        return [self._rows(table.T if self.channels_first else table, end) for table in head]

    def _rows(self, table: Array, end: int) -> Rows:
        class_scores = widen(table[:, end - self.classes : end])
        scores, labels = best_class(class_scores)
        columns = {self.output: table[:, :4], f"{self.output} (scores)": table[:, 4:end]}
        if end < table.shape[1]:
            columns[f"{self.output} (other columns)"] = table[:, end:]
        if self.objectness:
            scores = scores * widen(table[:, 4])
        boxes = corners(table[:, :4], "cxcywh")
        return Rows(boxes, scores, labels, np.arange(len(table)), None, class_scores, columns, table.dtype, table.dtype)


@dataclass
class Queries(Format):
    """A box [B, N, 4] and class scores [B, N, C] for each of DETR's queries, or each of SSD's anchors."""

    name: str
    boxes: str
    scores: str
    order: str
    # "softmax" or "sigmoid" for logits; "none" for scores.
    activation: str
    background: int | None = None
    classes_first: bool = False

    limit = MAX_DETECTIONS

    def __post_init__(self) -> None:
        self.outputs = [self.boxes, self.scores]
        scores = "class scores" if self.activation == "none" else f"logits for a {self.activation}"
        background = "" if self.background is None else f", class {self.background} being no object"
        self.assumed = f"boxes {self.boxes!r} as {ORDERS[self.order]}; {self.scores!r} as {scores}{background}"
        self.score_threshold = DEFAULT_SCORE_THRESHOLD if self.activation == "none" else 0.5
        self.iou_threshold = DEFAULT_IOU_THRESHOLD if self.name == "anchors" else None

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        boxes, scores = numbers(outputs, self.boxes), numbers(outputs, self.scores)
        scores = scores.swapaxes(-1, -2) if self.classes_first and scores.ndim == 3 else scores
        if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4) or scores.shape[2] <= (self.background or 0):
            raise FormatMismatch(
                f"{self.boxes!r} and {self.scores!r} have shapes {list(boxes.shape)} and {list(scores.shape)}"
            )
        return [self._rows(*image) for image in zip(boxes, scores, strict=True)]

    def _rows(self, boxes: Array, raw: Array) -> Rows:
        class_scores = {"softmax": softmax, "sigmoid": sigmoid, "none": np.array}[self.activation](widen(raw))  # type: ignore[operator]
        anchors = np.arange(len(boxes))
        types = boxes.dtype, raw.dtype
        if self.activation == "sigmoid":
            # Every class of a query is a detection of its own.
            anchors, labels = np.divmod(np.arange(class_scores.size), class_scores.shape[1])
            columns = {self.boxes: boxes[anchors], self.scores: class_scores.ravel()}
            placed = corners(boxes, self.order)[anchors]
            return Rows(placed, class_scores.ravel(), labels, anchors, None, None, columns, *types)
        if self.background is not None:
            class_scores[:, self.background] = -np.inf
        scores, labels = best_class(class_scores)
        columns = {self.boxes: boxes, self.scores: scores}
        return Rows(corners(boxes, self.order), scores, labels, anchors, None, class_scores, columns, *types)


def recognise_yolo(run: SampleRun, objectness: bool | None = None) -> Format | None:
    for name, head in run.floats("output").items():
        if head.ndim != 3 or not head.size or (run.selectors(name) and not run.asked):
            continue
        # Anchors outnumber channels in any real head, so that reading goes first.
        for channels_first in sorted((True, False), key=lambda first: head.shape[1 if first else 2]):
            table = (head.swapaxes(1, 2) if channels_first else head).reshape(
                -1, head.shape[1 if channels_first else 2]
            )
            count = _score_columns(table)
            if not count or not (run.asked or _holds_boxes(run, name, table)):
                continue
            has_objectness = objectness
            if has_objectness is None:
                has_objectness = not channels_first and _has_objectness(table[:, 4 : 4 + count])
            if count > has_objectness:
                return Yolo(name, channels_first, has_objectness, count - has_objectness)
    return None


def recognise_queries(run: SampleRun, name: str | None = None) -> Format | None:
    """DETR, RF-DETR or a dense anchor head; `name` is the one that the user asked for."""
    for boxes_name, boxes in run.floats("boxes").items():
        if boxes.ndim != 3 or boxes.shape[2] != 4 or not boxes.size:
            continue
        for scores_name, scores in run.floats("scores").items():
            if scores_name == boxes_name or scores.ndim != 3 or not scores.size or len(scores) != len(boxes):
                continue
            if boxes.shape[1] not in scores.shape[1:]:
                continue
            if name == "anchors" or (name is None and are_scores(scores)):
                found = _anchors(run, boxes_name, boxes, scores_name, scores)
            else:
                found = _detr(run, name, boxes_name, boxes, scores_name, scores)
            if found:
                # RF-DETR and RT-DETR choose their queries by TopK, which may put them in another order.
                found.positional = not run.selectors(boxes_name)
                return found
    return None


def _detr(
    run: SampleRun, name: str | None, boxes_name: str, boxes: Array, logits_name: str, logits: Array
) -> Queries | None:
    if logits.shape[1] != boxes.shape[1]:
        return None
    if name is None:
        by_name = named(boxes_name, BOX_NAME) and named(logits_name, f"logit|{LABEL_NAME}|{SCORE_NAME}")
        shares = within(boxes[..., :2], -0.5, 1.5) and within(boxes[..., 2:], 0, 2)
        if run.is_filtered(boxes_name) or not shares or not (by_name or run.made_by(boxes_name, "Sigmoid")):
            return None
        # Under a softmax every query favours some class, if only "no object". Under a sigmoid most favour none.
        favoured = np.median(logits.max(axis=-1)) > -1 and logits.shape[-1] > 1
        name = "detr" if favoured and (boxes_name, logits_name) != ("dets", "labels") else "rf-detr"
    order = run.roles.get("order", "cxcywh")
    if name == "detr":
        return Queries(name, boxes_name, logits_name, order, "softmax", background=logits.shape[-1] - 1)
    return Queries(name, boxes_name, logits_name, order, "sigmoid")


def _anchors(run: SampleRun, boxes_name: str, boxes: Array, scores_name: str, scores: Array) -> Queries | None:
    by_name = named(boxes_name, BOX_NAME) and named(scores_name, SCORE_NAME)
    plausible = by_name and boxes.shape[1] >= FIXED_LIST_ROWS and not run.selectors(boxes_name)
    if not run.asked and not (plausible and within(boxes[..., 2:], -0.5, np.inf)):
        return None
    classes_first = scores.shape[1] != boxes.shape[1]
    scores = scores.swapaxes(1, 2) if classes_first else scores
    background = None
    if scores.shape[2] > 1 and np.allclose(scores.sum(axis=2), 1, atol=1e-2):
        background = 0 if scores[..., 0].mean() >= scores[..., -1].mean() else scores.shape[2] - 1
    order = box_order(run, boxes_name, boxes)
    return Queries("anchors", boxes_name, scores_name, order, "none", background, classes_first)


def _score_columns(table: Array) -> int:
    """How many columns after the box hold scores. Mask coefficients or keypoints may follow them."""
    outside = (((table[:, 4:] < -1e-3) | (table[:, 4:] > 1.001)) & np.isfinite(table[:, 4:])).any(axis=0)
    return int(outside.argmax()) if outside.any() else outside.size


def _holds_boxes(run: SampleRun, name: str, table: Array) -> bool:
    table = table[np.isfinite(table).all(axis=1)]
    if len(table) < _FEWEST_ANCHORS or not within(table[:, 2:4], 0, np.inf):
        return False
    sized = table[(table[:, 2:4] > 0).all(axis=1), :4]
    if len(sized) and (np.median(sized, axis=0) > 2).all():
        return True
    # Boxes as shares of the image look like any other probabilities, so the graph must vouch for them.
    maker = run.maker(name)
    parts = [value.producer() for value in maker.inputs if value] if maker and maker.op_type == "Concat" else []
    squashed = [part is not None and part.op_type == "Sigmoid" for part in parts]
    return len(table) >= FIXED_LIST_ROWS and within(table[:, :4], -0.5, 2) and squashed[:2] == [False, True]


def _has_objectness(scores: Array) -> bool:
    """Whether the first score is YOLOv5's objectness, or the first class of a transposed YOLOv8 head."""
    if scores.shape[1] < 2:
        return False
    first, best = scores[:, 0], scores[:, 1:].max(axis=1)
    # YOLOv5 is not trained to give the background low class scores; YOLOv8 is.
    if np.nanmedian(best) > 0.05:
        return True
    confident = np.maximum(first, best) > 0.5
    return not confident.any() or bool((np.minimum(first, best)[confident] > 0.1).mean() >= 0.5)
