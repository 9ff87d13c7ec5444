"""Megvii's YOLOX: [B, N, 5 + classes], where a box is an offset from its cell and the logarithm of its size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from onnxval.detections.formats.base import Format, FormatSpec, Precedence, grid_cells
from onnxval.detections.formats.heads import Head, HeadView, head_views
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.rows import MAX_DETECTIONS, FormatMismatch
from onnxval.detections.sample_run import SampleRun, within
from onnxval.load.model import Value
from onnxval.numerics.margins import Array, widen

# As in its demos.
_CUTS = Postprocessing(score=0.3, iou=0.45, limit=MAX_DETECTIONS, across_classes=True)
# A typical centre lies within this many cells of its own.
_LARGEST_OFFSET = 2


class GridHead(Head):
    box_fields = "offset, log size"

    def centres_and_sizes(self, columns: Array, inputs: Mapping[str, Value]) -> Array:
        cells = grid_cells(inputs, len(columns))
        if cells is None:
            raise FormatMismatch(f"the image does not have {len(columns)} cells")
        columns = widen(columns)
        return np.column_stack([columns[:, :2] + cells[:, :2], np.exp(columns[:, 2:])]) * cells[:, 2:]


def recognise(run: SampleRun) -> Iterator[Format]:
    for view in head_views(run):
        boxes = view.table[:, :4]
        if np.nanmedian(np.abs(boxes[:, :2])) > _LARGEST_OFFSET:
            if run.asked or _may_be_decoded(view):
                heads = view.readings("yolox", objectness=True, cuts=_CUTS)
                yield from (head for head in heads if run.asked or not head.task.width)
        elif run.asked or (view.scores.shape[1] == view.table.shape[1] - 4 and not within(boxes, 0, 1)):
            yield from view.readings("yolox", objectness=True, cuts=_CUTS, kind=GridHead)


def _may_be_decoded(view: HeadView) -> bool:
    """Exported with --decode_in_inference it has YOLOv5's columns, but one row for each cell where that has three."""
    return (
        view.holds_boxes()
        and view.has_objectness() is not False
        and not view.has_constant_objectness()
        and grid_cells(view.run.inputs, view.anchors) is not None
    )


YOLOX = FormatSpec("yolox", "a head [B, N, 5 + classes] with scores from 0 to 1", recognise, Precedence.HEADS)
