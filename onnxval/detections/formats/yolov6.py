"""Meituan's YOLOv6: [B, N, 5 + classes] as in YOLOv5, but the objectness is a column of ones."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.detections.formats.base import Format, FormatSpec, Precedence
from onnxval.detections.formats.heads import head_views
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.sample_run import SampleRun

_CUTS = Postprocessing(score=0.25, iou=0.45, limit=300)


def recognise(run: SampleRun) -> Iterator[Format]:
    for view in head_views(run):
        if view.holds_boxes() and (run.asked or view.has_constant_objectness()):
            yield from view.readings("yolov6", objectness=True, cuts=_CUTS)


YOLOV6 = FormatSpec("yolov6", "a head [B, N, 5 + classes] with scores from 0 to 1", recognise, Precedence.HEADS)
