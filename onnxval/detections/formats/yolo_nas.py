"""Deci's YOLO-NAS without its NMS: corners [B, N, 4] in pixels, and scores [B, N, classes], one row for each cell."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.detections.formats.base import Format, FormatSpec
from onnxval.detections.formats.queries import NEEDS, ROLES, query_views
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.sample_run import SampleRun

# As super-gradients predicts with its COCO models.
_CUTS = Postprocessing(score=0.25, iou=0.7, limit=300)


def recognise(run: SampleRun) -> Iterator[Format]:
    for view in query_views(run):
        if run.asked or (not view.classes_first and view.is_decoded_grid(strides=(8, 16, 32))):
            yield view.read_as("yolo-nas", "xyxy", _CUTS, every_class=True)
            return


YOLO_NAS = FormatSpec("yolo-nas", NEEDS, recognise, roles=ROLES)
