"""Which of a sample's detections are the same object on both sides, and `--box-iou`, which says when one has moved."""

from __future__ import annotations

import dataclasses
from typing import Any, get_args

import numpy as np

from onnxval.detections import Outcome, Reader, wording
from onnxval.detections.matching import SAME_MASK_IOU, mask_overlap, pair_up
from onnxval.detections.postprocessing import result_rows
from onnxval.detections.rows import ORDERS, Rows, corners
from onnxval.detections.sets import SetReader
from onnxval.numerics.boxes import iou
from onnxval.report import Change, ChangeKind, Detection, DetectionReport
from onnxval.runtimes import Arrays

# Places in a report's `reference` and `candidate`.
Pair = tuple[int, int]


def pairs_of(report: DetectionReport) -> list[Pair]:
    """A report lists only the pairs that changed, so the others are paired again."""
    sides, changed = (report.reference, report.candidate), places_of(report)
    pairs = [(first, second) for first, second in changed if first is not None and second is not None]
    rest = [sorted(set(range(len(side))) - {each[role] for each in changed}) for role, side in enumerate(sides)]
    for image in {sides[0][place].image for place in rest[0]}:
        theirs, ours = ([at for at in rest[role] if side[at].image == image] for role, side in enumerate(sides))
        if report.unit != "detection":
            pairs += zip(theirs, ours, strict=False)
        elif ours:
            found = pair_up(_rows([sides[0][at] for at in theirs]), _rows([sides[1][at] for at in ours]), pixel=1.0)
            pairs += [(theirs[a], ours[b]) for a, b in zip(found.reference, found.candidate, strict=True)]
    return sorted(pairs)


def places_of(report: DetectionReport) -> list[tuple[int | None, int | None]]:
    """For each change, where its detections are listed."""
    theirs, ours = ({id(each): at for at, each in enumerate(side)} for side in (report.reference, report.candidate))
    return [(theirs.get(id(change.reference)), ours.get(id(change.candidate))) for change in report.changes]


def _rows(detections: list[Detection]) -> Rows:
    scores, labels, anchors = (
        np.array(values, np.float64) if None not in values else None
        for values in zip(*((each.score, each.label, each.anchor) for each in detections), strict=True)
    )
    boxes = [each.box for each in detections]
    return Rows(None if None in boxes else np.array(boxes, np.float64), scores, labels, anchors)


def overlap(first: Detection, second: Detection) -> float:
    return 1.0 if first.box == second.box else float(iou(np.array(first.box), np.array(second.box)))


def with_box_iou(
    outcome: Outcome, reader: Reader, inputs: Arrays, outputs: tuple[Arrays, Arrays], least: float
) -> tuple[Outcome, list[Pair] | None]:
    """A box has moved if its IoU is below `least`. One that has not still has its mask, score and keypoints judged."""
    report = outcome.report
    if not (isinstance(reader, SetReader) and report.reference and report.candidate and report.reference[0].box):
        return outcome, None
    known = dict(zip(places_of(report), report.changes, strict=True))
    pairs = pairs_of(report) + _distant_pairs(report, known, least)
    theirs, ours = (_result_rows(reader, inputs, side) for side in outputs)
    changes, unchanged = [], []
    for first, second in pairs:
        lost, added, change = (known.pop(key, None) for key in ((first, None), (None, second), (first, second)))
        before, after = report.reference[first], report.candidate[second]
        shared = overlap(before, after)
        # A box without area has no IoU, so the usual rule stands for it.
        has_moved = shared < least and bool(shared or change)
        if (change and change.kind != "moved") or has_moved or not _masks_agree(theirs[first], ours[second]):
            moved = Change("moved", before, after, shared)
            moved.description = wording.describe(moved, f"IoU {shared:.4g} with {wording.place(after)}")
            changes += [each for each in (lost, added, change) if each] or [moved]
        else:
            unchanged.append((theirs[first], ours[second]))
    changes = sorted([*known.values(), *changes], key=lambda change: get_args(ChangeKind).index(change.kind))
    counts: dict[str, Any] = {kind: sum(each.kind == kind for each in changes) for kind in get_args(ChangeKind)}
    matched = len(report.reference) - sum(change.reference is not None for change in changes)
    report = dataclasses.replace(report, matched=matched, changes=changes, **counts)
    flips = [flip for flip in outcome.flips if any(change.decision is flip for change in changes)]
    return Outcome(report, flips, outcome.near_flips, _other_columns(unchanged)), pairs


def _distant_pairs(
    report: DetectionReport, known: dict[tuple[int | None, int | None], Change], least: float
) -> list[Pair]:
    """Boxes that overlap by less than a half were taken for two objects, unless the user allows that much."""
    lost = [first for first, second in known if first is not None and second is None]
    added = [second for first, second in known if second is not None and first is None]
    pairs = []
    for first in lost:
        before = report.reference[first]
        rivals = {at: report.candidate[at] for at in added}
        shares = {
            at: overlap(before, after)
            for at, after in rivals.items()
            if (after.image, after.label) == (before.image, before.label) and _is_finite(before) and _is_finite(after)
        }
        if shares and shares[best := max(shares, key=shares.__getitem__)] >= least:
            pairs.append((first, best))
            added.remove(best)
    return pairs


def _is_finite(detection: Detection) -> bool:
    return bool(np.isfinite([*(detection.box or ()), detection.score or 0.0]).all())


def _result_rows(reader: SetReader, inputs: Arrays, outputs: Arrays) -> list[Rows]:
    """The model's own numbers for each detection, in the order of the report."""
    return [
        rows.take(np.array([row]))
        for rows in reader.format.read(inputs, outputs)
        for row in result_rows(rows, reader.postprocessing.select(rows))
    ]


def _masks_agree(first: Rows, second: Rows) -> bool:
    return first.masks is None or second.masks is None or mask_overlap(first.masks[0], second.masks[0]) >= SAME_MASK_IOU


def _other_columns(pairs: list[tuple[Rows, Rows]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """What the gate must still look at, row for row: all but the boxes themselves."""
    aligned = {}
    for name in pairs[0][0].columns if pairs else ():
        first, second = (np.concatenate([pair[role].columns[name] for pair in pairs]) for role in (0, 1))
        boxes = np.concatenate([pair[0].boxes for pair in pairs])
        if first.shape != boxes.shape or not any(
            np.array_equal(corners(first, order), boxes, equal_nan=True) for order in ORDERS
        ):
            aligned[name] = first, second
    return aligned
