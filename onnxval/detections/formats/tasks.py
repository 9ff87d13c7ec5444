"""The columns that follow a YOLO's box and scores: mask coefficients, keypoints or an angle."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxval.detections.rows import LARGEST_SHARE, FormatMismatch, Rows, image_size, numbers
from onnxval.detections.sample_run import SampleRun, are_scores
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

_PROTOTYPE_STRIDE = 4
# YOLO26 does not bound its angles, so this share of them may lie beyond half a turn.
_STRAY_ANGLES = 0.25


@dataclass(frozen=True)
class Task:
    """`name` is one of Ultralytics' tasks, or "other" for columns of unknown meaning."""

    name: str = "detect"
    width: int = 0
    prototypes: str = ""
    keypoint_size: int = 3

    def __str__(self) -> str:
        """The end of a list of what a row holds."""
        return {
            "detect": "",
            "segment": ", mask",
            "pose": f", {self.width // self.keypoint_size} keypoints",
            "obb": ", angle",
            "other": ", and more",
        }[self.name]

    def added_to(self, rows: Rows, output: str, table: Array) -> Rows:
        """`table` holds the whole rows. Their last columns also face the gate, but for an angle, which may wrap."""
        if not self.width:
            return rows
        last = table[:, -self.width :]
        if self.name == "obb":
            rows = rows.turned(table[:, :4], last)
            return replace(rows, columns=rows.columns | {output: rows.boxes})  # type: ignore[arg-type]
        if self.name == "pose":
            points = last.reshape(len(last), self.width // self.keypoint_size, self.keypoint_size)
            rows = replace(rows, keypoints=widen(points[..., :2]))
        return replace(rows, columns=rows.columns | {f"{output} (other columns)": last})

    def with_masks(
        self, images: list[Rows], output: str, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
    ) -> list[Rows]:
        """A mask is its coefficients' sum of the image's prototypes, inside its box."""
        if self.name != "segment":
            return images
        prototypes = widen(numbers(outputs, self.prototypes))
        if prototypes.ndim != 4 or prototypes.shape[:2] != (len(images), self.width):
            raise FormatMismatch(f"{self.prototypes!r} has shape {list(prototypes.shape)}")
        sides = np.array(prototypes.shape[:1:-1])
        scale = np.tile(sides / (image_size(inputs) or sides * _PROTOTYPE_STRIDE), 2)

        def drawn(rows: Rows, planes: Array) -> Rows:
            masks = np.tensordot(widen(rows.columns[f"{output} (other columns)"]), planes, 1)
            windows = np.ceil(np.nan_to_num(rows.outlines * scale).clip(0, np.tile(sides, 2))).astype(np.int64)
            return replace(rows, masks=masks, mask_level=0.0, mask_windows=windows)

        return [
            replace(rows, complete=partial(drawn, planes=planes))
            for rows, planes in zip(images, prototypes, strict=True)
        ]


def prototype_counts(run: SampleRun) -> dict[int, str]:
    """Each output that is a stack of planes for each image, by the number of its planes."""
    return {array.shape[1]: name for name, array in run.tensors().items() if array.ndim == 4}


def task_of(run: SampleRun, columns: Array) -> Task | None:
    """What a row's last columns are. None if they cannot be what the user or the metadata says."""
    width, told = columns.shape[1], run.task
    size = run.metadata.keypoint_size or (3 if width % 3 == 0 and are_scores(columns[:, 2::3]) else 2)
    prototypes = prototype_counts(run).get(width, "")
    possible = {"detect": not width, "segment": bool(prototypes), "obb": width == 1, "pose": width and not width % size}
    if told is None:
        # An exporter that names the classes but no task is YOLOv5's, which has boxes and masks only.
        is_open = not run.metadata.names
        possible["obb"] &= is_open and np.count_nonzero(np.abs(columns) > math.pi) <= _STRAY_ANGLES * columns.size
        possible["pose"] = (
            possible["pose"] and is_open and (size == 3 or (columns.size and np.nanmedian(columns) > LARGEST_SHARE))
        )
        told = next((name for name, fits in possible.items() if fits), "other")
    elif not possible.get(told):
        return None
    return Task(told, width, prototypes, size)
