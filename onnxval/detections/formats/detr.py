"""DETR, whose logits go through a softmax, and RF-DETR and its kin, whose logits go through a sigmoid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxval.detections.formats.base import Format, FormatSpec, Precedence
from onnxval.detections.formats.queries import NEEDS, ROLES, Queries, QueryView, query_views
from onnxval.detections.formats.side_outputs import parts_beside
from onnxval.detections.postprocessing import Postprocessing
from onnxval.detections.sample_run import BOX_NAME, LABEL_NAME, SCORE_NAME, SampleRun, are_scores, named, within

_CUTS = Postprocessing(score=0.5, limit=300)


def recognise_softmax(run: SampleRun) -> Iterator[Format]:
    for view, found in _readings(run, "detr"):
        if run.asked or _uses_softmax(view) is not False:
            last = view.scores.shape[2] - 1
            yield replace(found, activation="softmax", background=last, classes=last)


def recognise_sigmoid(run: SampleRun) -> Iterator[Format]:
    for view, found in _readings(run, "rf-detr"):
        if run.asked or _uses_softmax(view) is not True:
            yield replace(found, activation="sigmoid", every_class=True)


def _readings(run: SampleRun, name: str) -> Iterator[tuple[QueryView, Queries]]:
    """At most one. With four classes either output could be the boxes, and the likelier names decide."""
    for view in sorted(query_views(run), key=lambda view: not _is_named(view)):
        if not view.classes_first and (run.asked or _are_queries(run, view)):
            others = replace(
                run, outputs={key: value for key, value in run.outputs.items() if key != view.scores_name}, roles={}
            )
            roles, extras = parts_beside(others, view.boxes_name, view.boxes)
            order = run.roles.get("order", "cxcywh")
            yield view, view.read_as(name, order, _CUTS, roles=roles, extras=extras)
            return


def _is_named(view: QueryView) -> bool:
    return named(view.boxes_name, BOX_NAME) and named(view.scores_name, f"logit|{LABEL_NAME}|{SCORE_NAME}")


def _are_queries(run: SampleRun, view: QueryView) -> bool:
    shares = within(view.boxes[..., :2], -0.5, 1.5) and within(view.boxes[..., 2:], 0, 2)
    vouched = _is_named(view) or run.made_by(view.boxes_name, "Sigmoid")
    return shares and vouched and not are_scores(view.scores) and not run.is_filtered(view.boxes_name)


def _uses_softmax(view: QueryView) -> bool | None:
    """Under a softmax most queries favour the last class, "no object". Under a sigmoid most favour none.

    None where they do both or neither, as in an untrained model.
    """
    logits = view.scores
    if logits.shape[2] == 1 or (view.boxes_name, view.scores_name) == ("dets", "labels"):
        return False
    favour_last = (logits.argmax(axis=-1) == logits.shape[2] - 1).mean() > 0.5
    favour_some = np.median(logits.max(axis=-1)) > -1
    return bool(favour_last) if favour_last == favour_some else None


DETR = FormatSpec("detr", NEEDS, recognise_softmax, Precedence.QUERIES, ROLES, ("order",))
RF_DETR = FormatSpec("rf-detr", NEEDS, recognise_sigmoid, Precedence.QUERIES, ROLES, ("order",))
