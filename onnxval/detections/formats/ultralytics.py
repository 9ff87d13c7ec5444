"""Ultralytics' exports: raw heads from YOLOv8 on, the finished rows of YOLO26 or of nms=True, and its RT-DETR."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxval.detections.formats.base import ALL_ANCHORS_ROWS, FIXED_LIST_ROWS, Format, FormatSpec, Precedence
from onnxval.detections.formats.heads import head_views
from onnxval.detections.formats.tables import Table
from onnxval.detections.formats.tasks import task_of
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.sample_run import SampleRun, are_corners, within

_CUT = Postprocessing(score=0.25)
_CUT_AND_NMS = Postprocessing(score=0.25, iou=0.7, limit=300)
_LAYOUT = "box", "score", "label"


def recognise_head(run: SampleRun) -> Iterator[Format]:
    """[B, 4 + classes, N], with no objectness."""
    for view in head_views(run):
        if view.holds_boxes() and (run.asked or not run.metadata.is_rt_detr):
            heads = view.readings("yolov8", objectness=False, cuts=_CUT_AND_NMS)
            is_possible = view.has_objectness() is not True or (
                view.channels_first and not view.has_constant_objectness()
            )
            yield from (head for head in heads if run.asked or head.stated or is_possible)


def recognise_rows(run: SampleRun) -> Iterator[Format]:
    """[B, 300, 6 and more]: the best rows by TopK, or those that the graph's NMS kept, padded with zeros."""
    for name, array in run.floats("output").items():
        if array.ndim != 3 or array.shape[2] < 6 or (run.metadata.is_rt_detr and not run.asked):
            continue
        task = task_of(run, array.reshape(-1, array.shape[2])[:, 6:])
        if task is None or task.name == "other":
            continue
        is_filtered = run.is_filtered(name)
        stated = run.metadata.task is not None and (run.metadata.end_to_end or is_filtered)
        order = "cxcywh" if task.name == "obb" else "xyxy"
        cuts = Postprocessing() if is_filtered else _CUT
        table = Table(
            "yolo26", name, _LAYOUT, order, task, scoreless_is_padding=is_filtered, postprocessing=cuts, stated=stated
        )
        vouched = run.selectors(name) or task.name == "segment" or table.is_unmistakable(run.outputs)
        # Without a sign of Ultralytics, six columns are the plain `rows`.
        if run.asked or (table.fits(run.outputs) and (stated or (task.width and vouched))):
            yield table


def recognise_rt_detr(run: SampleRun) -> Iterator[Format]:
    """Boxes as shares of the image, in [B, 300, 6] since version 8.4 and in [B, 300, 4 + classes] before it."""
    stated = run.metadata.is_rt_detr
    for view in head_views(run, after_top_k=True):
        name = view.output
        if view.channels_first or not (run.asked or within(view.table[:, :4], 0, 1)):
            continue
        table = Table("rt-detr", name, _LAYOUT, "cxcywh", postprocessing=_CUT, stated=stated)
        is_told = run.asked or stated
        if table.fits(run.outputs):
            if is_told or (
                not are_corners(view.table[:, :4]) and (run.selectors(name) or table.is_unmistakable(run.outputs))
            ):
                yield table
        elif is_told or (
            FIXED_LIST_ROWS <= view.anchors < ALL_ANCHORS_ROWS
            and (
                run.made_by(name, "Concat")
                if run.selectors(name)
                else name == "output0" and np.nanmedian(view.scores) < 0.1
            )
        ):
            heads = view.readings("rt-detr", objectness=False, cuts=replace(_CUT, limit=300))
            yield from (replace(head, positional=False) for head in heads if not head.task.width)


YOLOV8 = FormatSpec(
    "yolov8", "a head [B, 4 + classes, N] with scores from 0 to 1", recognise_head, Precedence.HEADS, options=("task",)
)
YOLO26 = FormatSpec("yolo26", "rows [B, N, 6 or more]", recognise_rows, Precedence.TABLES, options=("task",))
RT_DETR = FormatSpec("rt-detr", "rows [B, N, 6] or [B, N, 4 + classes]", recognise_rt_detr, Precedence.TABLES)
