"""Decoded boxes and class scores for every anchor, as SSD gives them, and any detector whose maker is unknown."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxval.detections.formats.base import FIXED_LIST_ROWS, USUAL_NMS, Format, FormatSpec, Precedence
from onnxval.detections.formats.lists import box_order
from onnxval.detections.formats.queries import NEEDS, ROLES, QueryView, query_views
from onnxval.detections.sample_run import BOX_NAME, SCORE_NAME, SampleRun, are_pixel_boxes, are_scores, named, within


def recognise(run: SampleRun) -> Iterator[Format]:
    for view in query_views(run):
        if run.asked or _are_anchors(run, view):
            scores, background = view.scores, None
            if view.sums_to_one():
                background = 0 if scores[..., 0].mean() >= scores[..., -1].mean() else scores.shape[2] - 1
            order = box_order(run, view.boxes_name, view.boxes)
            yield view.read_as("anchors", order, USUAL_NMS, background=background)
            return


def _are_anchors(run: SampleRun, view: QueryView) -> bool:
    if view.boxes.shape[1] < FIXED_LIST_ROWS or run.selectors(view.boxes_name) or not are_scores(view.scores):
        return False
    if named(view.boxes_name, BOX_NAME) and named(view.scores_name, SCORE_NAME):
        return within(view.boxes[..., 2:], -0.5, np.inf)
    return len(run.outputs) == 2 and are_pixel_boxes(view.boxes, "xyxy")


ANCHORS = FormatSpec("anchors", NEEDS, recognise, Precedence.QUERIES, ROLES, ("order",))
