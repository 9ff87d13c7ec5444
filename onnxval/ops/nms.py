"""NonMaxSuppression, on the host, in ONNX Runtime's order of operations and in the type of the boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.boxes import Neighbours, from_centres, iou, sorted_corners, suppress
from onnxval.numerics.convert import Device, to_numpy
from onnxval.numerics.margins import MAX_FLIPS, Array, Site, counted, widen
from onnxval.numerics.selection import Cause, Selection, SelectionPair
from onnxval.ops.core.allowances import nan_input
from onnxval.ops.core.call import Call
from onnxval.ops.core.choices import BY_INDEX, OTHER_CHOICE
from onnxval.ops.core.cutting import Axes
from onnxval.ops.core.decision import Choice, Decision, Entry, Observed, is_score_of
from onnxval.ops.core.element_types import covering, require
from onnxval.ops.core.estimates import UNIT, Estimate
from onnxval.ops.core.record import Op, Triton
from onnxval.report import Detection, Flip

_IOU_ROUNDING = 16 * UNIT
# Tracing one box takes a pass over all that were kept, and a two-stage detector keeps tens of thousands.
_MOST_TRACED = 200
_SAME_BOX_IOU = 0.98


def _corners(boxes: Array, center_point_box: int) -> Array:
    return from_centres(boxes) if center_point_box else sorted_corners(boxes)


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
    device: Device = "cpu",
) -> Tensor:
    require(center_point_box in (0, 1), f"center_point_box={center_point_box}")
    if boxes.ndim != 3 or scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    most = 0 if max_output_boxes_per_class is None else int(max_output_boxes_per_class)
    overlap = 0.0 if iou_threshold is None else float(iou_threshold)
    cut = None if score_threshold is None else float(score_threshold)
    rows = [
        (image, label, index)
        for image, image_boxes in enumerate(_corners(to_numpy(boxes), center_point_box))
        for label, class_scores in enumerate(to_numpy(scores[image]))
        for index in suppress(image_boxes, class_scores, _candidates(class_scores, cut), overlap, most).tolist()
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device).reshape(len(rows), 3)


def _candidates(scores: Array, cut: float | None) -> Array:
    return np.arange(len(scores)) if cut is None else np.flatnonzero(scores > cut)


def _allowance(call: Call) -> Estimate:
    return call.unrounded(call.run(call.helds)[0])


def _chosen_boxes(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    expected, rows = estimates[0].held, observed[0]
    if rows is None or rows.dtype != torch.int64 or rows.shape[1:] != (3,):
        return list(estimates)
    if torch.equal(rows, expected):
        return [replace(estimates[0], reading=BY_INDEX if _has_ties(to_numpy(call[1].held), to_numpy(rows)) else None)]
    if not _is_valid_suppression(call, to_numpy(rows)):
        return list(estimates)
    reading = "it decides equal scores, or a score or an IoU on its threshold, the other way"
    return [Estimate(rows, ir.DataType.INT64, note=OTHER_CHOICE, reading=reading)]


def _has_ties(scores: Array, rows: Array) -> bool:
    """Whether a box that was kept has the score of another in its image and class."""
    groups = rows[:, 0] * scores.shape[1] + rows[:, 1]
    for kept in np.split(rows, np.flatnonzero(np.diff(groups)) + 1) if len(rows) else ():
        own = scores[kept[0, 0], kept[0, 1]]
        chosen = own[kept[:, 2]]
        if np.isin(own[own >= chosen.min()], chosen).sum() > len(np.unique(chosen)):
            return True
    return False


def _is_valid_suppression(call: Call, rows: Array) -> bool:
    boxes = _corners(to_numpy(call[0].held), call.attributes.get("center_point_box", 0)).astype(np.float64)
    scores, score_slack = to_numpy(call[1].value), to_numpy(call[1].bound())
    most, overlap, cut = (
        default if (item := call.optional(position)) is None else float(item.held)
        for position, default in ((2, 0.0), (3, 0.0), (4, -np.inf))
    )
    groups = rows[:, 0] * scores.shape[1] + rows[:, 1]
    if (rows < 0).any() or (rows >= scores.shape).any() or (np.diff(groups) < 0).any():
        return False
    with np.errstate(all="ignore"):
        sides = (boxes[..., 2:] - boxes[..., :2]).min(-1)
        iou_slack = np.nan_to_num(8 * to_numpy(call[0].bound()).max(-1) / sides)
        return all(
            np.isnan(scores[image, label]).any()
            or _is_valid_class(
                rows[groups == image * scores.shape[1] + label, 2],
                (boxes[image], iou_slack[image]),
                (scores[image, label] - score_slack[image, label], scores[image, label] + score_slack[image, label]),
                (int(most), overlap, cut),
            )
            for image, label in np.ndindex(scores.shape[:2])
        )


def _is_valid_class(
    kept: Array, boxes: tuple[Array, Array], scores: tuple[Array, Array], limits: tuple[int, float, float]
) -> bool:
    """Replay the provider's choices: none may be surely suppressed, or pass over a box that surely outranks it."""
    (places, slack), (low, high), (most, overlap, cut) = boxes, scores, limits
    possible, sure = high > cut if np.isfinite(cut) else np.ones(len(high), bool), low > cut
    if len(kept) > max(most, 0):
        return False
    neighbours, rivals = Neighbours(places), np.argsort(low).tolist()
    for index in kept:
        while rivals and not sure[rivals[-1]]:
            rivals.pop()
        if not possible[index] or (rivals and low[rivals[-1]] > high[index]):
            return False
        near = neighbours.of(index)
        near = near[possible[near]]
        overlaps = iou(places[index], places[near])
        tolerance = slack[near] + slack[index] + _IOU_ROUNDING * overlaps * (overlaps != overlap)
        possible[near] &= ~(overlaps - tolerance > overlap)
        sure[near] &= ~(overlaps + tolerance > overlap)
        possible[index] = sure[index] = False
    return len(kept) >= most or not sure.any()


def _flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    if np.array_equal(reference.outputs[0], candidate.outputs[0]):
        return []
    roots: list[tuple[SelectionPair, Cause]] = []
    swaps: list[tuple[SelectionPair, Cause]] = []
    for pair in selection_pairs(node, reference, candidate):
        disputed = pair.disputed()
        close = pair.site.are_close(pair.reference.scores[disputed], pair.candidate.scores[disputed])
        # A box whose score is far off must be among those traced.
        traced = [*disputed[:_MOST_TRACED].tolist(), *disputed[~close][:1].tolist()]
        causes = filter(None, map(pair.root_cause, traced))
        distinct = {cause.key: cause for cause in causes}
        roots += [(pair, cause) for cause in distinct.values()]
        if swap := pair.first_swap():
            swaps.append((pair, swap))
    return counted([pair.flip(cause) for pair, cause in roots or swaps])


def _near_flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    found = [(pair, cause) for pair in selection_pairs(node, reference, candidate) for cause in pair.near_causes()]
    return counted([pair.flip(cause, near=True) for pair, cause in found[:MAX_FLIPS]], len(found))


def selection_pairs(node: ir.Node, reference: Observed, candidate: Observed) -> Iterator[SelectionPair]:
    """One for each image and class."""
    site = Site.of(node, reference.inputs[1], candidate.inputs[1])
    for image in range(reference.inputs[1].shape[0]):
        selections = zip(_selections(node, reference, image), _selections(node, candidate, image), strict=True)
        for label, both in enumerate(selections):
            yield SelectionPair(site, *both, prefix=(image, label))


def _selections(node: ir.Node, side: Observed, image: int) -> Iterator[Selection]:
    boxes = _corners(widen(side.inputs[0][image]), node.attributes.get_int("center_point_box", 0))
    selected = side.outputs[0][side.outputs[0][:, 0] == image]
    for label, scores in enumerate(widen(side.inputs[1][image])):
        kept = selected[selected[:, 1] == label, 2]
        yield Selection(boxes, scores, kept, side.scalar(4), side.scalar(3) or 0.0, int(side.scalar(2) or 0))


def _locate(detection: Detection, keeper: int, node: ir.Node, reference: Observed, candidate: Observed) -> Flip | None:
    best: tuple[tuple[float, ...], SelectionPair, int] | None = None
    for pair in selection_pairs(node, reference, candidate):
        selection = (pair.reference, pair.candidate)[keeper]
        disputed = pair.disputed()
        image, label = pair.prefix
        kept = disputed[selection.is_kept[disputed]]
        likeness = _likeness(detection, selection, kept)
        rank = float(likeness.max(initial=0)), float(image == detection.image), float(label == detection.label)
        if rank[0] and (best is None or rank > best[0]):
            best = rank, pair, int(kept[likeness.argmax()])
    if best is None:
        return None
    _, pair, index = best
    if detection.box is None:
        selection = (pair.reference, pair.candidate)[keeper]
        # Corners are given with y first, and centres with x first.
        order = [0, 1, 2, 3] if node.attributes.get_int("center_point_box", 0) else [1, 0, 3, 2]
        detection.box = tuple(sorted_corners(selection.boxes[index][order]).tolist())
        detection.score = float(selection.scores[index])
    cause = pair.root_cause(index)
    return pair.flip(cause) if cause else None


def _choice(node: ir.Node, reference: Observed, candidate: Observed) -> Choice:
    pairs = {pair.prefix: pair for pair in selection_pairs(node, reference, candidate)}

    def flip(entry: Entry, rival: Entry | None) -> Flip | None:
        pair = pairs[entry[:2]]
        if rival is not None:
            return pair.flip(Cause("swap", entry[2], rival[2])) if rival[:2] == entry[:2] else None
        cause = pair.root_cause(entry[2])
        # Both boxes of one contest name the same decision.
        if cause and cause.rival is not None and not pair.reference.is_kept[cause.index] and cause.kind != "iou":
            cause = Cause(cause.kind, cause.rival, cause.index)
        return pair.flip(cause) if cause else None

    theirs, ours = (list(map(tuple, side.outputs[0].tolist())) for side in (reference, candidate))
    return Choice((theirs, ours), flip)


def _likeness(detection: Detection, selection: Selection, indices: Array) -> Array:
    """Zero where the box is another. A graph may rescale a box or rescore it after suppression, but seldom both."""
    overlap = np.zeros(len(indices))
    if detection.box is not None:
        box = np.array(detection.box)
        overlap = iou(selection.boxes[indices, None], np.stack([box, box[[1, 0, 3, 2]]])).max(axis=1)
    same_score, same_anchor = is_score_of(detection, selection.scores[indices]), indices == detection.anchor
    return np.where(same_score | same_anchor | (overlap >= _SAME_BOX_IOU), overlap + same_score + same_anchor, 0.0)


OPS = [
    Op(
        "NonMaxSuppression",
        non_max_suppression,
        since=10,
        host=(0, 1, 2, 3, 4),
        allowance=_allowance,
        choice=_chosen_boxes,
        undefined=nan_input,
        decision=Decision(_flips, _near_flips, selects_rows=True, locate=_locate, choice=_choice),
        triton=Triton("nms.non_max_suppression", host=(2, 3, 4), types=covering(torch.float32), always=True),
        axes=Axes("nb-,ncb>--"),
    ),
]
