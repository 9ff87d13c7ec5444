"""A raw head in two outputs: a box [B, N, 4] and class scores [B, N, C] for every query or anchor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from onnxval.detections.formats.base import Format, grid_cells
from onnxval.detections.formats.side_outputs import with_parts
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.rows import ORDERS, FormatMismatch, Rows, best_class, corners, numbers, sigmoid, softmax
from onnxval.detections.sample_run import SampleRun, are_pixel_boxes, are_scores
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

ROLES = "scores", "boxes"
NEEDS = "boxes [B, N, 4] and class scores [B, N, classes]"


@dataclass
class Queries(Format):
    boxes: str
    scores: str
    order: str
    # What turns the scores from logits into probabilities, if they are logits.
    activation: Literal["softmax", "sigmoid"] | None = None
    # Whether every class of a query is a detection of its own, and not only its best.
    every_class: bool = False
    background: int | None = None
    classes_first: bool = False
    # Other outputs with a row for each query: masks and keypoints by role, and the rest.
    roles: dict[str, str] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outputs = list(dict.fromkeys([self.boxes, self.scores, *self.roles.values(), *self.extras]))
        scores = f"logits for a {self.activation}" if self.activation else "class scores"
        background = "" if self.background is None else f", class {self.background} being no object"
        order = "centre, size" if self.order == "cxcywh" else ORDERS[self.order]
        parts = "".join(f", with {role}" for role in self.roles)
        self.assumed = f"{self.name}: boxes {self.boxes!r} as {order}; {self.scores!r} as {scores}{background}{parts}"

    def boxes_and_scores(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> tuple[Array, Array]:
        boxes, scores = numbers(outputs, self.boxes), numbers(outputs, self.scores)
        return boxes, scores.swapaxes(-1, -2) if self.classes_first and scores.ndim == 3 else scores

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        boxes, scores = self.boxes_and_scores(inputs, outputs)
        if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4) or scores.shape[2] <= (self.background or 0):
            raise FormatMismatch(
                f"{self.boxes!r} and {self.scores!r} have shapes {list(boxes.shape)} and {list(scores.shape)}"
            )

        def complete(rows: Rows, image: int) -> Rows:
            assert rows.anchors is not None and rows.scores is not None
            columns = {
                self.boxes: boxes[image, rows.anchors],
                self.scores: rows.scores,
                f"{self.scores} (all classes)": scores[image, rows.anchors],
            }
            rows = replace(rows, columns=columns, mask_level=0.0 if self.activation else None)
            places = image * boxes.shape[1] + rows.anchors  # type: ignore[operator]
            return with_parts(rows, outputs, self.roles, self.extras, boxes.shape[:2], places)

        return [
            replace(self._rows(boxes[image], scores[image]), complete=partial(complete, image=image))
            for image in range(len(boxes))
        ]

    def _rows(self, boxes: Array, raw: Array) -> Rows:
        class_scores = {"softmax": softmax, "sigmoid": sigmoid, None: np.array}[self.activation](widen(raw))  # type: ignore[operator]
        if self.background is not None:
            class_scores[:, self.background] = -np.inf
        rows = Rows(
            corners(boxes, self.order), anchors=np.arange(len(boxes)), box_type=boxes.dtype, score_type=raw.dtype
        )
        if self.every_class:
            anchors, labels = np.divmod(np.arange(class_scores.size), class_scores.shape[1])
            return replace(rows.take(anchors), scores=class_scores.ravel(), labels=labels)
        scores, labels = best_class(class_scores)
        return replace(rows, scores=scores, labels=labels, class_scores=class_scores)


@dataclass(frozen=True)
class QueryView:
    """Two outputs seen as boxes and their class scores. `scores` has the classes last."""

    run: SampleRun
    boxes_name: str
    boxes: Array
    scores_name: str
    scores: Array
    classes_first: bool

    def sums_to_one(self) -> bool:
        return self.scores.shape[2] > 1 and np.allclose(self.scores.sum(axis=2), 1, atol=1e-2)

    def is_decoded_grid(self, strides: tuple[int, ...]) -> bool:
        """Whether each cell at these strides has one box of corners in pixels, and a sigmoid's score for each class."""
        return (
            grid_cells(self.run.inputs, self.boxes.shape[1], strides) is not None
            and not self.run.selectors(self.boxes_name)
            and are_pixel_boxes(self.boxes, "xyxy")
            and are_scores(self.scores)
            and not self.sums_to_one()
        )

    def read_as(self, name: str, order: str, cuts: Postprocessing, **settings: Any) -> Queries:
        # RF-DETR and RT-DETR choose their queries by TopK, which may put them in another order.
        positional = not self.run.selectors(self.boxes_name)
        found = Queries(name, self.boxes_name, self.scores_name, order, classes_first=self.classes_first, **settings)
        return replace(found, postprocessing=cuts, positional=positional, classes=self.scores.shape[2])


def query_views(run: SampleRun) -> Iterator[QueryView]:
    all_scores = run.floats("scores")
    for boxes_name, boxes in run.floats("boxes").items():
        if boxes.ndim != 3 or boxes.shape[2] != 4 or not boxes.size:
            continue
        for name, scores in all_scores.items():
            if (
                name != boxes_name
                and scores.ndim == 3
                and scores.size
                and len(scores) == len(boxes)
                and boxes.shape[1] in scores.shape[1:]
            ):
                classes_first = scores.shape[1] != boxes.shape[1]
                yield QueryView(
                    run, boxes_name, boxes, name, scores.swapaxes(1, 2) if classes_first else scores, classes_first
                )
