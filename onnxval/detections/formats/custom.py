"""A user's own function from a model's outputs to its detections."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxval.detections.formats.base import Format
from onnxval.detections.rows import FormatMismatch, Rows, corners
from onnxval.detections.sample_run import SampleRun
from onnxval.errors import InputError
from onnxval.load.model import Value
from onnxval.load.user_code import describe_failure, load_function
from onnxval.numerics.boxes import to_centres
from onnxval.numerics.margins import widen

_FIELDS = ("boxes", "scores", "labels", "masks", "keypoints", "angles")


class _OutputCopies(Mapping[str, Value]):
    """Copies of the outputs, which the function may change, and a record of those that it took."""

    def __init__(self, values: Mapping[str, Value]):
        self._values = values
        self.taken: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self.taken:
            value = self._values[name]
            self.taken[name] = value.copy() if isinstance(value, np.ndarray) else value
        return self.taken[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Custom(Format):
    def __init__(self, spec: str, run: SampleRun):
        super().__init__("function")
        self._spec = spec
        self._function = load_function(spec)
        self._wants_inputs = "inputs" in inspect.signature(self._function).parameters
        self.assumed = f"{spec} reads the detections"
        copies = _OutputCopies(run.outputs)
        try:
            self._call(run.inputs, copies)
        except FormatMismatch as mismatch:
            raise InputError(f"--detections: {mismatch}") from mismatch
        self.outputs = list(copies.taken)

    def read(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> list[Rows]:
        return self._call(inputs, _OutputCopies(outputs))

    def _call(self, inputs: Mapping[str, Value], outputs: _OutputCopies) -> list[Rows]:
        try:
            result = (
                self._function(outputs, inputs=_OutputCopies(inputs)) if self._wants_inputs else self._function(outputs)
            )
        except Exception as error:
            raise FormatMismatch(describe_failure(error, self._spec.rpartition(":")[0])) from error
        is_batch = isinstance(result, list) and all(isinstance(item, Mapping | tuple) for item in result) and result
        try:
            return [_rows(image) for image in (result if is_batch else [result])]
        except (KeyError, TypeError, ValueError) as error:
            raise FormatMismatch(
                f"{self._spec} must return a dict of boxes [N, 4] and, if it has them, {', '.join(_FIELDS[1:])}; "
                f"or an array [N, 6]; or a list of such dicts, one for each image ({error})"
            ) from error


def _rows(result: Any) -> Rows:
    if isinstance(result, tuple):
        result = dict(zip(_FIELDS, result, strict=False))
    elif not isinstance(result, Mapping):
        table = np.asarray(result)
        table = table.reshape(len(table), 6)
        result = {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5]}
    boxes = np.asarray(result["boxes"])
    boxes = boxes.reshape(len(boxes), 4)
    scores, labels, angles = (
        None if result.get(field) is None else widen(np.asarray(result[field])).reshape(len(boxes))
        for field in ("scores", "labels", "angles")
    )
    masks = None if result.get("masks") is None else np.asarray(result["masks"])
    if masks is not None and len(masks) != len(boxes):
        raise ValueError(f"{len(masks)} masks for {len(boxes)} boxes")
    columns = {"detections (boxes)": widen(boxes)} | ({} if scores is None else {"detections (scores)": scores})
    upright = corners(boxes, "xyxy")
    rows = Rows(upright, scores, labels, masks=masks, columns=columns, box_type=boxes.dtype)
    if result.get("keypoints") is not None:
        points = widen(np.asarray(result["keypoints"]))
        if points.ndim != 3 or len(points) != len(boxes) or points.shape[2] < 2:
            raise ValueError(f"keypoints of shape {list(points.shape)} for {len(boxes)} boxes")
        rows = replace(rows, keypoints=points[..., :2], columns=columns | {"detections (keypoints)": points})
    return rows if angles is None else rows.turned(to_centres(upright), angles)
