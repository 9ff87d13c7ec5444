"""NonMaxSuppression's own result as the model's output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxval.detections.formats.base import Format, FormatSpec, Precedence, by_image
from onnxval.detections.rows import ORDERS, FormatMismatch, Rows, corners, numbers, per_row, row_shape
from onnxval.detections.sample_run import SampleRun, source, suppression_indices
from onnxval.load.model import Value
from onnxval.numerics.margins import widen


@dataclass
class Indices(Format):
    output: str
    # Whether the rows are (image, class, box), or box indices alone.
    whole: bool
    # What the indices point into, where that is an input or an output of the model.
    boxes: str | None
    scores: str | None
    order: str
    # Outputs gathered by the indices.
    extras: list[str]
    # Which of `boxes` and `scores` are outputs.
    shown: list[str]

    def __post_init__(self) -> None:
        self.outputs = [self.output, *self.extras, *self.shown]
        self.assumed = f"{self.output!r} holds NonMaxSuppression's indices"
        if self.boxes:
            self.assumed += f" into {self.boxes!r}, as {ORDERS[self.order]}"

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        selected = numbers(outputs, self.output)
        if self.whole and selected.shape[-1:] != (3,):
            raise FormatMismatch(f"{self.output!r} has shape {list(selected.shape)}")
        table = selected.reshape(-1, 3 if self.whole else 1).astype(np.int64)
        real = (table >= 0).all(axis=1)
        columns = {name: per_row(outputs, name, (len(table),))[real] for name in self.extras}
        table = table[real]
        anchors = table[:, -1]
        images, labels = table.T[:2] if self.whole else np.zeros((2, len(table)), np.int64)
        rows = Rows(None, labels=labels if self.whole else None, anchors=anchors, columns=columns)
        tensors = {**inputs, **outputs}
        try:
            if self.boxes:
                boxes = numbers(tensors, self.boxes)
                boxes = boxes.reshape(-1, *boxes.shape[-2:])[images, anchors] if len(table) else np.empty((0, 4))
                rows = replace(rows, boxes=corners(boxes, self.order), box_type=boxes.dtype)
                rows.columns[self.boxes] = boxes
            if self.scores:
                scores = numbers(tensors, self.scores)
                scores = scores[(None,) * (3 - scores.ndim)][images, labels, anchors]
                rows = replace(rows, scores=widen(scores), score_type=scores.dtype)
                rows.columns[self.scores] = scores
        except IndexError as error:
            raise FormatMismatch(f"{self.output!r} points outside the boxes") from error
        rows = replace(rows, columns={name: column for name, column in rows.columns.items() if name in self.outputs})
        return by_image(rows, images, np.ones(len(rows), bool))


def recognise(run: SampleRun) -> Iterator[Format]:
    for name, array in run.tensors("output").items():
        node, column = suppression_indices(run.value(name)) or (None, None)
        whole = column is None and array.shape[-1:] == (3,)
        if not (node and (whole or column == 2)) and not (run.asked and "int" in array.dtype.name):
            continue
        boxes, scores = (run.roles.get(role) for role in ("boxes", "scores"))
        order = "yxyx"
        if node is not None:
            visible = _visible(run)
            boxes, scores = (
                given or (visible.get(source(value, {"Identity", "Cast", "Unsqueeze"})) if value else None)
                for given, value in zip((boxes, scores), node.inputs, strict=False)
            )
            order = "cxcywh" if node.attributes.get_int("center_point_box", 0) else order
        if not whole and not _is_one_list(run, scores):
            boxes = scores = None
        rows = (array.size // 3 if whole else array.size,)
        extras = [
            other
            for other, values in run.tensors().items()
            if other != name and node in run.selectors(other) and row_shape(values.shape, rows) is not None
        ]
        shown = [other for other in (boxes, scores) if other and other in run.outputs]
        yield Indices("nms", name, whole, boxes, scores, run.roles.get("order", order), extras, shown)


def _visible(run: SampleRun) -> dict[object, str]:
    """The name under which each tensor can be seen from outside the graph."""
    values = [*(v for v in run.model.graph.inputs if v.name in run.inputs), *run.model.graph.outputs]
    return {source(value, {"Identity", "Cast", "Unsqueeze"}): value.name or "" for value in values}


def _is_one_list(run: SampleRun, scores: str | None) -> bool:
    """Box indices alone say which box only if there is one image and one class."""
    array = {**run.inputs, **run.outputs}.get(scores or "")
    return array is not None and array.size == array.shape[-1]


NMS = FormatSpec(
    "nms", "integer indices [N, 3]", recognise, Precedence.INDICES, ("output", "boxes", "scores"), ("order",)
)
