"""Finished detections as the rows of one output, such as [N, 6]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxval.detections.lists import add_default_postprocessing, by_image, is_padding
from onnxval.detections.rows import ORDERS, Format, FormatMismatch, Rows, corners, numbers
from onnxval.detections.sample_run import BOX_NAME, SampleRun, are_corners, are_scores, are_whole, named, within
from onnxval.load.model import Value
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
    # Whether mask coefficients or keypoints follow the layout's columns.
    has_more: bool = False

    name = "rows"

    def __post_init__(self) -> None:
        self.outputs = [self.output]
        fields = ", ".join(ORDERS[self.order] if field == "box" else field for field in self.layout)
        self.assumed = f"each row of {self.output!r} is {fields}" + (", and more" if self.has_more else "")

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        array = numbers(outputs, self.output)
        if array.ndim < 2 or not _has_width(array, self.layout, self.has_more):
            raise FormatMismatch(f"{self.output!r} has shape {list(array.shape)}")
        fields = _fields(array, self.layout)
        columns = {self.output: fields["box"], f"{self.output} (scores)": fields["score"]}
        if self.has_more:
            columns[f"{self.output} (other columns)"] = fields["more"]
        labels = widen(fields["label"]) if "label" in fields else None
        if labels is not None and not are_whole(labels):
            raise FormatMismatch(f"the labels in {self.output!r} are not whole numbers")
        rows = Rows(
            corners(fields["box"], self.order),
            widen(fields["score"]),
            labels,
            columns=columns,
            box_type=array.dtype,
            score_type=array.dtype,
        )
        if "image" in fields:
            images = widen(fields["image"])
            return by_image(rows, images, ~is_padding(rows) & (images != -1))
        batch = int(np.prod(array.shape[:-2]))
        return by_image(rows, np.repeat(np.arange(batch), array.shape[-2]), ~is_padding(rows), batch)


def recognise(run: SampleRun) -> Format | None:
    for name, array in run.floats("output").items():
        if not 2 <= array.ndim <= 4:
            continue
        found = _recognise_one(run, name, array)
        if found:
            add_default_postprocessing(found, run, name, array.shape[-2])
            return found
    return None


def _recognise_one(run: SampleRun, name: str, array: Array) -> Table | None:
    order = run.roles.get("order", "xyxy")
    if "columns" in run.roles:
        layout = tuple(run.roles["columns"].split("+"))
        has_more = _has_width(array, layout, True)
        return Table(name, layout, order, has_more) if has_more or _has_width(array, layout, False) else None
    suppressed = run.follows(name, "NonMaxSuppression")
    vouched = run.asked or suppressed or named(name, f"{BOX_NAME}|detection")
    options = [(layout, False) for layout in LAYOUTS if _has_width(array, layout, False)]
    if (run.asked or suppressed) and _has_width(array, LAYOUTS[0], True):
        options.append((LAYOUTS[0], True))
    for layout, has_more in options:
        fields = _fields(array, layout)
        if _fits(fields, order) and (vouched or _is_unmistakable(fields)):
            return Table(name, layout, order, has_more)
    return Table(name, options[0][0], order, options[0][1]) if run.asked and options else None


def _fits(fields: dict[str, Array], order: str) -> bool:
    whole = all(are_whole(fields[key]) and within(fields[key], -1, 1e5) for key in ("label", "image") if key in fields)
    return whole and are_scores(fields["score"]) and (order.endswith("wh") or are_corners(fields["box"]))


def _is_unmistakable(fields: dict[str, Array]) -> bool:
    """Whether chance is no explanation: whole labels beside fractional scores, and boxes that have a size."""
    real = np.isfinite(fields["box"]).all(axis=1) & (fields["score"] > 0)
    boxes = fields["box"][real]
    sized = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    if "label" not in fields or are_whole(fields["score"]) or 2 * sized.sum() <= len(boxes):
        return False
    # A column of zeros is also what a ReLU leaves, so a few small numbers prove nothing.
    return len(boxes) >= 8 or bool(fields["label"][real].any()) or bool(boxes.max() > 16)


def _has_width(array: Array, layout: tuple[str, ...], has_more: bool) -> bool:
    width = len(layout) + 3
    return array.shape[-1] > width if has_more else array.shape[-1] == width


def _fields(array: Array, layout: tuple[str, ...]) -> dict[str, Array]:
    table, fields, column = array.reshape(-1, array.shape[-1]), {}, 0
    for field in layout:
        fields[field] = table[:, column : column + 4] if field == "box" else table[:, column]
        column += 4 if field == "box" else 1
    return fields | {"more": table[:, column:]}
