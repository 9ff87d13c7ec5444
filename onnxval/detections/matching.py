"""Pairing one side's detections with the other's."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxval.detections.rows import Rows
from onnxval.numerics.boxes import from_centres, iou
from onnxval.numerics.margins import Array
from onnxval.numerics.rotated import corner_shift, rotated_iou

SAME_OBJECT_IOU = 0.5
# A box has moved when an edge shifts by more than a pixel, but at least and at most these shares of its longer side.
_SHIFT_SHARES = 0.005, 0.05
_SAME_SCORE = 1e-3
_LARGEST_MATRIX = 4_000_000


@dataclass(frozen=True)
class Pairs:
    """Rows of the reference and of the candidate that are the same object."""

    reference: Array
    candidate: Array


def pair_up(reference: Rows, candidate: Rows, pixel: float, box_iou: float | None = None) -> Pairs:
    """The assignment with the most unchanged detections and, after that, the most overlap."""
    if reference.boxes is None or candidate.boxes is None:
        return _pair_by_key(*(list(zip(_labels(r), r.anchors, strict=True)) for r in (reference, candidate)))  # type: ignore[arg-type]
    if _alike_in_order(reference, candidate, pixel):
        return Pairs(np.arange(len(reference)), np.arange(len(candidate)))
    reference, candidate = reference.light(), candidate.light()
    finite = reference.finite(), candidate.finite()
    sound = np.flatnonzero(finite[0]), np.flatnonzero(finite[1])
    broken = np.flatnonzero(~finite[0]), np.flatnonzero(~finite[1])
    by_overlap = _assign_in_parts(reference.take(sound[0]), candidate.take(sound[1]), pixel, box_iou)
    by_damage = _pair_by_key(_damage(reference.take(broken[0])), _damage(candidate.take(broken[1])))
    first = np.concatenate([sound[0][by_overlap.reference], broken[0][by_damage.reference]])
    second = np.concatenate([sound[1][by_overlap.candidate], broken[1][by_damage.candidate]])
    order = np.argsort(first)
    return Pairs(first[order], second[order])


def shift(a: Array, b: Array) -> Array:
    """How far the edge that moved most did, or a rotated box's corner, broadcast. A NaN does not count."""
    if a.shape[-1] == 5:
        return corner_shift(a, b)
    largest = np.zeros((), a.dtype)
    for edge in range(4):
        largest = np.fmax(largest, np.abs(a[..., edge] - b[..., edge]))
    return largest


def overlap(a: Array, b: Array) -> Array:
    """The IoU of upright or of rotated boxes, broadcast."""
    return rotated_iou(a, b) if a.shape[-1] == 5 else iou(a, b)


def allowed_shift(reference: Rows, candidate: Rows, pixel: float) -> Array:
    """For each of the reference's boxes, the largest shift that is not a move."""
    assert reference.boxes is not None
    boxes = np.nan_to_num(reference.boxes, posinf=0, neginf=0)
    side = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    epsilon = max(
        float(ml_dtypes.finfo(rows.box_type).eps) if "float" in rows.box_type.name else 0.0
        for rows in (reference, candidate)
    )
    allowed = np.maximum(np.clip(pixel, *np.multiply.outer(_SHIFT_SHARES, side)), pixel / 100)
    # A float16 output cannot hold a coordinate of 1,500 to better than a pixel.
    return allowed + 2 * epsilon * np.abs(boxes).max(axis=1)


def relabelled(reference: Rows, candidate: Rows) -> Array:
    """For two sides row for row, whether the label differs."""
    return _labels(reference) != _labels(candidate)


def _labels(rows: Rows) -> Array:
    return np.zeros(len(rows)) if rows.labels is None else np.nan_to_num(rows.labels, nan=-np.inf)


def _scores(rows: Rows) -> Array:
    return np.zeros(len(rows), np.float32) if rows.scores is None else rows.scores


def _alike_in_order(reference: Rows, candidate: Rows, pixel: float) -> bool:
    """The usual case, which needs no assignment."""
    return (
        len(reference) == len(candidate)
        and bool(reference.finite().all() and candidate.finite().all())
        and not relabelled(reference, candidate).any()
        and bool((shift(reference.outlines, candidate.outlines) <= allowed_shift(reference, candidate, pixel)).all())
        and bool((np.abs(_scores(reference) - _scores(candidate)) <= _SAME_SCORE).all())
    )


def _assign_in_parts(reference: Rows, candidate: Rows, pixel: float, box_iou: float | None) -> Pairs:
    """Thousands of boxes are paired within each label first, so that no matrix holds every pair."""
    if len(reference) * len(candidate) <= _LARGEST_MATRIX:
        return _assign(reference, candidate, pixel, box_iou)
    labels = _labels(reference), _labels(candidate)
    partners = np.full(len(reference), -1)

    def assign(first: Array, second: Array) -> None:
        pairs = _assign(reference.take(first), candidate.take(second), pixel, box_iou)
        partners[first[pairs.reference]] = second[pairs.candidate]

    for label in np.intersect1d(*labels):
        assign(np.flatnonzero(labels[0] == label), np.flatnonzero(labels[1] == label))
    assign(np.flatnonzero(partners < 0), np.setdiff1d(np.arange(len(candidate)), partners))
    return Pairs(np.flatnonzero(partners >= 0), partners[partners >= 0])


def _assign(reference: Rows, candidate: Rows, pixel: float, box_iou: float | None) -> Pairs:
    first, second = reference.outlines[:, None], candidate.outlines[None, :]
    overlaps = overlap(first, second)
    in_place = shift(first, second) <= allowed_shift(reference, candidate, pixel)[:, None]
    if box_iou is not None:
        in_place |= overlaps >= box_iou
    possible = in_place | (overlaps >= SAME_OBJECT_IOU)
    if reference.rotated is not None:
        # A box that turned on the spot is still the same object.
        possible |= iou(from_centres(first[..., :4]), from_centres(second[..., :4])) >= SAME_OBJECT_IOU
    if (possible.sum(axis=0) <= 1).all() and (possible.sum(axis=1) <= 1).all():
        return Pairs(*np.nonzero(possible))

    from scipy.optimize import linear_sum_assignment

    same_label = _labels(reference)[:, None] == _labels(candidate)[None, :]
    score_gap = np.minimum(np.abs(_scores(reference)[:, None] - _scores(candidate)[None, :]), 1)
    # One unchanged pair outweighs the two changed pairs that breaking it up could make.
    weights = overlaps.astype(np.float64) + same_label + 8.0 * (in_place & same_label) + 0.25 * (1 - score_gap)
    if reference.anchors is not None and candidate.anchors is not None:
        weights += 0.5 * (reference.anchors[:, None] == candidate.anchors[None, :])
    rows, columns = linear_sum_assignment(np.where(possible, weights, 0), maximize=True)
    real = possible[rows, columns]
    return Pairs(rows[real], columns[real])


def _damage(rows: Rows) -> list[bytes]:
    """Which of each row's numbers are NaN or infinite: such rows pair only with rows damaged alike."""
    assert rows.boxes is not None
    table = np.column_stack([rows.boxes, _scores(rows)])
    kinds = np.isnan(table) + 2 * np.isposinf(table) + 3 * np.isneginf(table)
    return [row.tobytes() for row in kinds]


def _pair_by_key(reference: list[object] | list[bytes], candidate: list[object] | list[bytes]) -> Pairs:
    waiting = defaultdict(list)
    for row, key in reversed(list(enumerate(candidate))):
        waiting[key].append(row)
    pairs = [(row, waiting[key].pop()) for row, key in enumerate(reference) if waiting[key]]
    return Pairs(*np.array(pairs, np.int64).reshape(-1, 2).T)
