"""A raw head in one output: for every anchor a box, perhaps an objectness, and a score for each class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxval.detections.formats.base import FIXED_LIST_ROWS, Format, grid_cells
from onnxval.detections.formats.tasks import Task, prototype_counts, task_of
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.rows import LARGEST_SHARE, FormatMismatch, Rows, best_class, corners, image_size, numbers
from onnxval.detections.sample_run import REQUANTIZERS, RESHAPERS, SampleRun, are_pixel_boxes, source, within
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

_FEWEST_ANCHORS = 8
# A class score that most anchors exceed was not trained to be low on the background.
_BACKGROUND_SCORE = 0.05


@dataclass
class Head(Format):
    output: str
    channels_first: bool
    objectness: bool
    task: Task = field(default_factory=Task)
    # Whether another task fits the same columns.
    task_is_open: bool = False

    box_fields = "centre, size"

    def __post_init__(self) -> None:
        self.outputs = [self.output]
        scores = f"{'objectness, ' * self.objectness}{self.classes} class score{'s' * (self.classes != 1)}"
        line = "column" if self.channels_first else "row"
        self.assumed = f"{self.name}: each {line} of {self.output!r} is {self.box_fields}, {scores}{self.task}"

    @property
    def flag(self) -> str:
        return f"{self.name}:task={self.task.name}" if self.task_is_open else self.name

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        head = numbers(outputs, self.output)
        width = 4 + self.objectness + (self.classes or 0) + self.task.width
        if head.ndim != 3 or head.shape[1 if self.channels_first else 2] != width:
            raise FormatMismatch(f"{self.output!r} has shape {list(head.shape)}")
        images = [self._rows(table.T if self.channels_first else table, inputs) for table in head]
        return self.task.with_masks(images, self.output, inputs, outputs)

    def centres_and_sizes(self, columns: Array, inputs: Mapping[str, Value]) -> Array:
        """One image's boxes, from its first four columns."""
        return columns

    def _rows(self, table: Array, inputs: Mapping[str, Value]) -> Rows:
        boxes, raw_scores = self.centres_and_sizes(table[:, :4], inputs), table[:, 4 : table.shape[1] - self.task.width]
        class_scores = widen(raw_scores[:, int(self.objectness) :])
        scores, labels = best_class(class_scores)
        if self.objectness:
            scores = scores * widen(table[:, 4])
        columns = {self.output: boxes, f"{self.output} (scores)": raw_scores}
        anchors, types = np.arange(len(table)), (table.dtype, table.dtype)
        rows = Rows(corners(boxes, "cxcywh"), scores, labels, anchors, None, class_scores, columns, *types)
        return self.task.added_to(rows, self.output, table)


@dataclass
class HeadView:
    """An output seen as a head, one way round. `table` has a row for each anchor of the whole batch."""

    run: SampleRun
    output: str
    channels_first: bool
    anchors: int
    table: Array

    @cached_property
    def scores(self) -> Array:
        """The columns after the box, for as long as they lie from 0 to 1."""
        rest = self.table[:, 4:]
        outside = (((rest < -1e-3) | (rest > 1.001)) & np.isfinite(rest)).any(axis=0)
        return rest[:, : int(outside.argmax())] if outside.any() else rest

    @cached_property
    def sigmoid_parts(self) -> list[bool]:
        """If the graph joins the head from parts, whether each comes from a Sigmoid."""
        return _sigmoid_parts(self.run.value(self.output))

    def holds_boxes(self) -> bool:
        """Whether the first four columns are centres and sizes."""
        boxes, metadata = self.table[:, :4], self.run.metadata
        if self.run.asked or metadata.task or (len(boxes) >= _FEWEST_ANCHORS and are_pixel_boxes(boxes, "cxcywh")):
            return True
        # Boxes as shares of the image look like any other probabilities, so the graph or the metadata must vouch.
        vouched = bool(metadata.names) or (len(boxes) >= FIXED_LIST_ROWS and self.sigmoid_parts[:2] == [False, True])
        return vouched and within(boxes, -0.5, LARGEST_SHARE) and within(boxes[:, 2:], 0, LARGEST_SHARE)

    def has_constant_objectness(self) -> bool:
        return self.scores.shape[1] > 1 and within(self.scores[:, 0], 0.999, 1.001)

    def has_objectness(self) -> bool | None:
        """Whether the first score is an objectness or the first class. None where this sample cannot tell."""
        if self.scores.shape[1] < 2 or self.may_end_in_angle():
            return False
        first, best = self.scores[:, 0], self.scores[:, 1:].max(axis=1)
        # With an objectness to mark the background, a head is not trained to give it low class scores.
        background = np.nanmedian(best)
        if self.has_constant_objectness() or background > max(_BACKGROUND_SCORE, 10 * np.nanmedian(first)):
            return True
        if self.channels_first:
            return False
        # YOLOv5 and YOLOv7 have three anchors in each cell.
        if (
            image_size(self.run.inputs)
            and self.anchors % 3 == 0
            and grid_cells(self.run.inputs, self.anchors // 3) is not None
        ):
            return True
        confident = np.maximum(first, best) > 0.5
        if background > _BACKGROUND_SCORE or not confident.any():
            return None
        both = np.minimum(first, best)[confident] > 0.1
        return True if both.all() else None if both.any() else False

    def may_end_in_angle(self) -> bool:
        """An angle can lie from 0 to 1 as scores do. Unlike them it is no Sigmoid's, nor small on the background."""
        if self.run.task or not 1 < self.scores.shape[1] == self.table.shape[1] - 4:
            return False
        if True in self.sigmoid_parts:
            return not self.sigmoid_parts[-1]
        typical = np.nanmedian(self.scores, axis=0)
        return self.channels_first and bool(typical[:-1].max() < _BACKGROUND_SCORE < typical[-1])

    def readings(self, name: str, objectness: bool, cuts: Postprocessing, kind: type[Head] = Head) -> list[Head]:
        """One for each way to divide the columns into classes and what follows them."""
        start, heads = 4 + objectness, []
        counts = self._class_counts(objectness)
        for classes in counts:
            task = task_of(self.run, self.table[:, start + classes :])
            if task and 0 < classes <= self.scores.shape[1] - objectness:
                stated = bool(self.run.metadata.names) and task.name != "other"
                layout = self.output, self.channels_first, objectness, task, len(counts) > 1
                heads.append(kind(name, *layout, postprocessing=cuts, positional=True, stated=stated, classes=classes))
        return heads

    def _class_counts(self, objectness: bool) -> list[int]:
        run, width = self.run, self.table.shape[1] - 4 - objectness
        if run.metadata.names:
            return [len(run.metadata.names)]
        planes = [count for count in prototype_counts(run) if 0 < width - count <= self.scores.shape[1] - objectness]
        if planes and run.task in (None, "segment"):
            return [width - planes[0]]
        if run.task == "obb":
            return [width - 1]
        if self.may_end_in_angle():
            return [width - 1] if True in self.sigmoid_parts else [width - 1, width]
        return [self.scores.shape[1] - objectness]


def head_views(run: SampleRun, after_top_k: bool = False) -> Iterator[HeadView]:
    """Each output that has scores after its fourth column, either way round."""
    for name, head in run.floats("output").items():
        is_chosen = run.is_filtered(name) if after_top_k else run.selectors(name) or run.metadata.end_to_end
        if head.ndim != 3 or not head.size or (is_chosen and not run.asked):
            continue
        # Anchors outnumber channels in any real head, so that way goes first.
        for channels_first in sorted((True, False), key=lambda first: head.shape[1 if first else 2]):
            rows = head.swapaxes(1, 2) if channels_first else head
            view = HeadView(run, name, channels_first, rows.shape[1], rows.reshape(-1, rows.shape[2]))
            if view.scores.shape[1]:
                yield view
                break


def _sigmoid_parts(value: ir.Value) -> list[bool]:
    node = source(value, RESHAPERS | REQUANTIZERS | {"Transpose"}).producer()
    if node is None or node.op_type != "Concat":
        return [node is not None and node.op_type == "Sigmoid"]
    parts = [_sigmoid_parts(part) for part in node.inputs if part is not None]
    # Levels that are joined along the anchors each hold every kind of column.
    if all(part == parts[0] for part in parts):
        return parts[0]
    return [squashed for part in parts for squashed in part]
