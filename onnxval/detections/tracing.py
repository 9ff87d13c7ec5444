"""Finding, among a node's flips, the one that concerns a given detection."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxval import decisions
from onnxval.decisions import comparisons, suppression
from onnxval.decisions.boxes import iou
from onnxval.decisions.margins import Array, Side, element_at, widen
from onnxval.decisions.ranking import Ranking
from onnxval.decisions.selection import Contest, Selection
from onnxval.detections.rows import corners
from onnxval.load.model import Value
from onnxval.report import Change, Detection, Flip

_SAME_BOX_IOU = 0.98


def locate(
    change: Change,
    node: ir.Node,
    reference_inputs: Sequence[Value],
    reference_outputs: Sequence[Value],
    candidate_inputs: Sequence[Value],
    candidate_outputs: Sequence[Value],
) -> Flip | None:
    """The flip of an NMS, a comparison or a TopK that cost or gave this very detection its place.

    A detection known only by its index in an NMS gains its box and score here.
    """
    sides = decisions.side(reference_inputs, reference_outputs), decisions.side(candidate_inputs, candidate_outputs)
    if not decisions.selects_rows(node) or not decisions.comparable(node, *sides):
        return None
    find = {"NonMaxSuppression": _in_suppression, "TopK": _in_ranking}.get(node.op_type)
    find = _in_comparison if node.op_type in comparisons.BINARY else find
    with np.errstate(all="ignore"):
        for keeper, detection in enumerate((change.reference, change.candidate)):
            if find and detection and (flip := find(detection, keeper, node, *sides)):
                return flip
    return None


def _in_suppression(detection: Detection, keeper: int, node: ir.Node, reference: Side, candidate: Side) -> Flip | None:
    best: tuple[tuple[float, ...], Contest, int] | None = None
    for contest in suppression.contests(node, reference, candidate):
        selection = (contest.reference, contest.candidate)[keeper]
        disputed = contest.disputed()
        image, label = contest.prefix
        for index in disputed[selection.is_kept[disputed]].tolist():
            likeness = _likeness(detection, selection, index)
            rank = likeness, float(image == detection.image), float(label == detection.label)
            if likeness and (best is None or rank > best[0]):
                best = rank, contest, index
    if best is None:
        return None
    _, contest, index = best
    if detection.box is None:
        selection = (contest.reference, contest.candidate)[keeper]
        order = "xyxy" if node.attributes.get_int("center_point_box", 0) else "yxyx"
        detection.box = tuple(corners(selection.boxes[index], order).tolist())
        detection.score = float(selection.scores[index])
    cause = contest.root_cause(index)
    return contest.flip(cause) if cause else None


def _likeness(detection: Detection, selection: Selection, index: int) -> float:
    """Zero if the box is another. A graph may rescale a box or rescore it after suppression, but seldom both."""
    overlap = 0.0
    if detection.box is not None:
        box = np.array(detection.box)
        overlap = float(iou(selection.boxes[index], np.stack([box, box[[1, 0, 3, 2]]])).max())
    same_score = bool(_is_score(detection, selection.scores[index]))
    same_anchor = detection.anchor == index
    return overlap + same_score + same_anchor if same_score or same_anchor or overlap >= _SAME_BOX_IOU else 0.0


def _in_comparison(detection: Detection, keeper: int, node: ir.Node, reference: Side, candidate: Side) -> Flip | None:
    positions = comparisons.flipped(node, reference, candidate)
    tested = comparisons.operands(node, (reference, candidate)[keeper])[0]
    if detection.score is None:
        found = positions[positions == detection.anchor]
    else:
        found = positions[_is_score(detection, widen(tested.flat[positions]))]
    return comparisons.flip_at(node, reference, candidate, found[0]) if len(found) else None


def _in_ranking(detection: Detection, keeper: int, node: ir.Node, reference: Side, candidate: Side) -> Flip | None:
    ranking = Ranking.of(node, reference, candidate)
    if ranking.chosen[0].shape != ranking.chosen[1].shape:
        return None
    differs = (np.sort(ranking.chosen[0]) != np.sort(ranking.chosen[1])).any(axis=-1)
    for position in np.flatnonzero(differs).tolist():
        row = element_at(position, differs.shape)
        exchanged = ranking.exchanged(row)
        for at in np.flatnonzero(_is_score(detection, widen(ranking.values[keeper][row][exchanged[keeper]]))):
            what = f"compete for the top {ranking.chosen[0].shape[-1]}"
            return ranking.flip(row, exchanged[keeper][at], exchanged[1 - keeper][at], what)
    return None


def _is_score(detection: Detection, values: Array) -> Array:
    return values == (np.nan if detection.score is None else np.float64(detection.score))
