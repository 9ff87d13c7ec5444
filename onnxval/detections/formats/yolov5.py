"""YOLOv5 and YOLOv7: [B, N, 5 + classes], where a score is the objectness times the best class's."""

from __future__ import annotations

from collections.abc import Iterator

from onnxval.detections.formats.base import Format, FormatSpec, Precedence
from onnxval.detections.formats.heads import head_views
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.sample_run import SampleRun

_CUTS = Postprocessing(score=0.25, iou=0.45, limit=300)


def recognise(run: SampleRun) -> Iterator[Format]:
    for view in head_views(run):
        if view.holds_boxes() and (run.asked or not view.has_constant_objectness()):
            heads = view.readings("yolov5", objectness=True, cuts=_CUTS)
            yield from (head for head in heads if run.asked or head.stated or view.has_objectness() is not False)


YOLOV5 = FormatSpec(
    "yolov5", "a head [B, N, 5 + classes] with scores from 0 to 1", recognise, Precedence.HEADS, options=("task",)
)
