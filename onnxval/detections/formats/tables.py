"""Finished detections as the rows of one output, such as [N, 6]."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxval.detections.formats.base import Format, FormatSpec, Precedence, by_image, is_padding, usual_cuts
from onnxval.detections.formats.side_outputs import parts_beside, with_parts
from onnxval.detections.formats.tasks import Task, task_of
from onnxval.detections.rows import ORDERS, FormatMismatch, Rows, corners, numbers
from onnxval.detections.sample_run import BOX_NAME, INVERTED_SHARE, SampleRun, are_scores, are_whole, named, within
from onnxval.load.model import Value
from onnxval.numerics.boxes import to_centres
from onnxval.numerics.margins import Array, widen

# "box" stands for four columns. In order: Ultralytics, PaddleDetection, YOLOv7, SSD's DetectionOutput, and others.
LAYOUTS = (
    ("box", "score", "label"),
    ("label", "score", "box"),
    ("image", "box", "label", "score"),
    ("image", "label", "score", "box"),
    ("box", "label", "score"),
    ("image", "box", "score", "label"),
    ("box", "score"),
)


@dataclass
class Table(Format):
    output: str
    layout: tuple[str, ...]
    order: str = "xyxy"
    # What follows the layout's columns.
    task: Task = field(default_factory=Task)
    # Other outputs by role: masks, keypoints, and the count of each image's rows where all images share one list.
    roles: dict[str, str] = field(default_factory=dict)
    extras: list[str] = field(default_factory=list)
    scoreless_is_padding: bool = False

    def __post_init__(self) -> None:
        self.outputs = list(dict.fromkeys([self.output, *self.roles.values(), *self.extras]))
        fields = ", ".join(ORDERS[self.order] if field == "box" else field for field in self.layout)
        self.assumed = f"each row of {self.output!r} is {fields}{self.task}"

    @property
    def flag(self) -> str:
        return f"rows:columns={'+'.join(self.layout)}" if self.name == "rows" else self.name

    @property
    def width(self) -> int:
        return len(self.layout) + 3 + self.task.width

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        array = self._array(outputs)
        fields = self._fields(array)
        labels = widen(fields["label"]) if "label" in fields else None
        if labels is not None and not are_whole(labels):
            raise FormatMismatch(f"the labels in {self.output!r} are not whole numbers")
        columns = {self.output: fields["box"], f"{self.output} (scores)": fields["score"]}
        boxes, scores = corners(fields["box"], self.order), widen(fields["score"])
        rows = Rows(boxes, scores, labels, columns=columns, box_type=array.dtype, score_type=array.dtype)
        if "angle" in fields:
            rows = rows.turned(to_centres(boxes), fields["angle"])
        rows = self.task.added_to(rows, self.output, array.reshape(-1, self.width))
        rows = with_parts(rows, outputs, self.roles, self.extras, array.shape[:-1])
        real = scores != 0 if self.scoreless_is_padding else ~is_padding(rows)
        if "image" in fields:
            return by_image(rows, widen(fields["image"]), real & (fields["image"] != -1))
        counts = self._counts(outputs, array)
        images = by_image(rows, np.repeat(np.arange(len(counts)), counts), real, len(counts))
        return self.task.with_masks(images, self.output, inputs, outputs)

    def fits(self, outputs: Mapping[str, Value]) -> bool:
        try:
            fields = self._fields(widen(self._array(outputs)))
        except FormatMismatch:
            return False
        indices = [fields[key] for key in ("label", "image") if key in fields]
        inverted = 0 if self.order.endswith("wh") else (self._sizes(fields["box"]) < 0).any(axis=1).sum()
        return (
            all(are_whole(values) and within(values, -1, 1e5) for values in indices)
            and are_scores(fields["score"])
            and bool(self.stated or inverted <= INVERTED_SHARE * len(fields["box"]))
        )

    def is_unmistakable(self, outputs: Mapping[str, Value]) -> bool:
        """Whether chance is no explanation: whole labels beside fractional scores, and boxes that have a size."""
        fields = self._fields(widen(self._array(outputs)))
        real = np.isfinite(fields["box"]).all(axis=1) & (fields["score"] > 0)
        boxes = fields["box"][real]
        if (
            "label" not in fields
            or are_whole(fields["score"])
            or 2 * (self._sizes(boxes) > 0).all(axis=1).sum() <= len(boxes)
        ):
            return False
        # A column of zeros is also what a ReLU leaves, so a few small numbers prove nothing.
        return len(boxes) >= 8 or bool(fields["label"][real].any()) or bool(boxes.max() > 16)

    def _array(self, outputs: Mapping[str, Value]) -> Array:
        array = numbers(outputs, self.output)
        # Paddle marks a list without rows by a lone -1.
        if array.size == 1 and array.item() == -1:
            return np.empty((0, self.width), array.dtype)
        if array.ndim < 2 or array.shape[-1] != self.width:
            raise FormatMismatch(f"{self.output!r} has shape {list(array.shape)}")
        return array

    def _counts(self, outputs: Mapping[str, Value], array: Array) -> Array:
        if "count" not in self.roles:
            return np.full(math.prod(array.shape[:-2]), array.shape[-2])
        counts = numbers(outputs, self.roles["count"]).ravel()
        if not _add_up_to(counts, len(array)):
            raise FormatMismatch(f"{self.roles['count']!r} does not add up to the number of rows")
        return counts

    def _sizes(self, boxes: Array) -> Array:
        return boxes[:, 2:] if self.order.endswith("wh") else boxes[:, 2:] - boxes[:, :2]

    def _fields(self, array: Array) -> dict[str, Array]:
        table, fields, column = array.reshape(-1, self.width), {}, 0
        for name in self.layout:
            fields[name] = table[:, column : column + 4] if name == "box" else table[:, column]
            column += 4 if name == "box" else 1
        return fields


def table_of(run: SampleRun, name: str, output: str, layout: tuple[str, ...], task: Task | None = None) -> Table:
    """An output read in a layout, with the outputs that belong to its rows and the cuts that its caller would apply."""
    array = run.outputs[output]
    roles, extras = parts_beside(run, output, array)
    if array.ndim == 2 and "image" not in layout:
        rows = len(array) if array.size > 1 else 0
        counts = (other for other, values in run.tensors().items() if values.ndim == 1 and _add_up_to(values, rows))
        if (count := next(counts, None)) and count not in extras:
            roles["count"] = count
    order = run.roles.get("order", "cxcywh" if "angle" in layout else "xyxy")
    return usual_cuts(Table(name, output, layout, order, task or Task(), roles, extras), run, output, array.shape[-2])


def recognise(run: SampleRun) -> Iterator[Format]:
    for name, array in run.floats("output").items():
        if not 2 <= array.ndim <= 4:
            continue
        tables = [table_of(run, "rows", name, *choice) for choice in _layouts(run, name, array)]
        vouched = run.asked or run.follows(name, "NonMaxSuppression") or named(name, f"{BOX_NAME}|detection")
        fitting = [
            table
            for table in tables
            if table.fits(run.outputs) and (vouched or "count" in table.roles or table.is_unmistakable(run.outputs))
        ]
        yield from fitting or (tables[:1] if run.asked else [])


def _layouts(run: SampleRun, name: str, array: Array) -> Iterator[tuple[tuple[str, ...], Task]]:
    given = [tuple(run.roles["columns"].split("+"))] if "columns" in run.roles else []
    layouts, width = given or LAYOUTS, array.shape[-1]
    yield from ((layout, Task()) for layout in layouts if len(layout) + 3 == width)
    more = width - len(layouts[0]) - 3
    if more > 0 and (run.asked or run.follows(name, "NonMaxSuppression")):
        task = task_of(run, array.reshape(-1, width)[:, -more:]) if array.ndim == 3 else None
        # Masks and keypoints after these columns are Ultralytics' format.
        if run.asked or task is None or task.name not in ("segment", "pose"):
            yield layouts[0], Task("other", more)


def _add_up_to(counts: Array, rows: int) -> bool:
    return "int" in counts.dtype.name and counts.size > 0 and bool((counts >= 0).all() and counts.sum() == rows)


ROWS = FormatSpec(
    "rows", "rows of 5 or more numbers, such as [N, 6]", recognise, Precedence.TABLES, options=("order", "columns")
)
