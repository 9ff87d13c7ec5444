"""What changed in each pair of detections: its label, its box, its mask or its keypoints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxval.detections import wording
from onnxval.detections.matching import Pairs, allowed_shift, overlap, relabelled, shift
from onnxval.detections.rows import Rows
from onnxval.numerics.margins import Array, is_float, widen
from onnxval.report import ChangeKind

SAME_MASK_IOU = 0.9
# A mask's pixel that crosses the level by less than this share of the mask's typical value has not changed.
_SAME_PIXEL_SHARE = 0.01


@dataclass(frozen=True)
class RowChange:
    """A change, with its row on each side that has one."""

    kind: ChangeKind
    reference: int | None
    candidate: int | None
    detail: str = ""
    # The least IoU among the parts that changed; None if one of them has no IoU.
    iou: float | None = None


# A few words on one part of a detection that moved, and that part's IoU.
_Move = tuple[str, float | None]


def find_changes(
    reference: Rows, candidate: Rows, pairs: Pairs, pixel: float, box_iou: float | None = None
) -> tuple[list[RowChange], Pairs]:
    """The changes, and the pairs that did not change. With `box_iou`, a box has moved if its IoU is below that."""
    found = [RowChange("dropped", row, None) for row in unpaired(len(reference), pairs.reference).tolist()]
    found += [RowChange("added", None, row) for row in unpaired(len(candidate), pairs.candidate).tolist()]
    first, second = reference.light().take(pairs.reference), candidate.light().take(pairs.candidate)
    masks = _mask_moves(reference, candidate, pairs)
    parts = _box_moves(first, second, pixel, box_iou), masks, _keypoint_moves(first, second, pixel)
    other_label = relabelled(first, second)
    changed = sorted(set(np.flatnonzero(other_label).tolist()).union(*parts))
    for at in changed:
        rows = int(pairs.reference[at]), int(pairs.candidate[at])
        if other_label[at]:
            iou = None if first.boxes is None else float(overlap(first.outlines[at], second.outlines[at]))
            found.append(RowChange("relabelled", *rows, iou=iou))
        else:
            details, ious = zip(*(moves[at] for moves in parts if at in moves), strict=True)
            found.append(RowChange("moved", *rows, "; ".join(details), None if None in ious else min(ious)))
    return found, Pairs(np.delete(pairs.reference, changed), np.delete(pairs.candidate, changed))


def unpaired(count: int, paired: Array) -> Array:
    return np.delete(np.arange(count), paired)


def _box_moves(first: Rows, second: Rows, pixel: float, box_iou: float | None) -> dict[int, _Move]:
    if first.boxes is None or second.boxes is None:
        return {}
    before, after = first.outlines, second.outlines
    shifts, moves = shift(before, after), dict[int, _Move]()
    has_moved = shifts > allowed_shift(first, second, pixel)
    if box_iou is not None:
        # A box without area has no IoU, so the usual rule stands for it.
        overlaps = overlap(before, after)
        has_moved = np.where(overlaps > 0, (overlaps < box_iou) & (shifts > 0), has_moved)
    for at in np.flatnonzero(has_moved).tolist():
        iou = float(overlap(before[at], after[at]))
        if first.rotated is None:
            detail = f"{_length(shifts[at], pixel)} to {wording.place(second.detection(at, 0, {}))}"
            detail += f", IoU {iou:.4g}" * (box_iou is not None)
        else:
            angles = "{:.1f}° to {:.1f}°".format(*np.degrees([before[at, 4], after[at, 4]]))
            detail = f"a corner moved {_length(shifts[at], pixel)}, angle {angles}, rotated IoU {iou:.3f}"
        moves[at] = detail, iou
    return moves


def _keypoint_moves(first: Rows, second: Rows, pixel: float) -> dict[int, _Move]:
    """A keypoint may shift as far as an edge of its box."""
    if first.keypoints is None or second.keypoints is None:
        return {}
    shifts = np.abs(first.keypoints - second.keypoints).max(axis=-1)
    has_moved, moves = shifts > allowed_shift(first, second, pixel)[:, None], dict[int, _Move]()
    for at in np.flatnonzero(has_moved.any(axis=1)).tolist():
        worst, others = int(np.nanargmax(shifts[at])), int(has_moved[at].sum()) - 1
        more = f", and {others} more less far" if others else ""
        moves[at] = f"keypoint {worst} moved {_length(shifts[at, worst], pixel)}{more}", None
    return moves


def _mask_moves(first: Rows, second: Rows, pairs: Pairs) -> dict[int, _Move]:
    if first.masks is None or second.masks is None:
        return {}
    level = first.mask_level
    if level is None:
        level = 0.5 if is_float(first.masks) and not (first.masks < 0).any() else 0.0
    moves = dict[int, _Move]()
    for at, (row, other) in enumerate(zip(pairs.reference, pairs.candidate, strict=True)):
        before, after = first.masks[row], second.masks[other]
        if first.mask_windows is not None:
            # One window for both, or the least shift of a box's edge could add a whole row of pixels.
            left, top, right, bottom = first.mask_windows[row]
            before, after = before[top:bottom, left:right], after[top:bottom, left:right]
        if (iou := _changed_mask_iou(widen(before), widen(after), level)) is not None:
            moves[at] = f"its masks have IoU {iou:.3f}", iou
    return moves


def _changed_mask_iou(before: Array, after: Array, level: float) -> float | None:
    """None if the mask holds; 0 if the sizes differ, or a pixel is not finite on one side only."""
    if before.shape != after.shape:
        return 0.0
    if level >= 0:  # Most of a mask that is as large as the image is zero.
        used = (before != 0).any(axis=-1) | (after != 0).any(axis=-1)
        before, after = before[used], after[used]
    if not np.array_equal(finite := np.isfinite(before), np.isfinite(after)):
        return 0.0
    first, second = before > level, after > level
    crossed, union = first != second, np.count_nonzero(first | second)
    if not union or 1 - np.count_nonzero(crossed) / union >= SAME_MASK_IOU:
        return None
    typical = np.abs(before[finite & (first | second)]).mean()
    clearly = np.count_nonzero(~(np.abs(before[crossed] - after[crossed]) <= _SAME_PIXEL_SHARE * typical))
    return 1 - np.count_nonzero(crossed) / union if 1 - clearly / union < SAME_MASK_IOU else None


def _length(distance: float, pixel: float) -> str:
    return f"{distance:.3g}{' px' if pixel == 1 else ''}"
