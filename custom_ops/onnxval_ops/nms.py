"""NonMaxSuppression, selecting the same indices as ONNX Runtime's CPU kernel.

Candidates score above the threshold, and equal scores keep their order. A box is suppressed when
IoU = I/((A1 + A2) − I), in float32, is above the threshold for a box already kept. Boxes without area overlap nothing.
"""

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import EXACT, INTERPRETED, block_size, check_choice, check_tensor, launching

BLOCK = 256 if INTERPRETED else 64  # candidates settled together, in a BLOCK × BLOCK tile
WARPS = 8


@triton.jit
def _extent(box: tl.tensor, CENTERED: tl.constexpr) -> tl.tuple:
    first, second = tl.load(box), tl.load(box + 2)
    if CENTERED:
        low, high = first - second * 0.5, first + second * 0.5
    else:
        low, high = tl.where(first >= second, second, first), tl.where(first >= second, first, second)
    return low, high


@triton.jit
def _overlapping(a: tl.tensor, b: tl.tensor, threshold: tl.tensor, CENTERED: tl.constexpr) -> tl.tensor:
    """Whether IoU is above the threshold, for each pair of the boxes that `a` (rows) and `b` (columns) point to."""
    area_a, area_b, shared = 1.0, 1.0, 1.0
    for axis in tl.static_range(2):
        low_a, high_a = _extent(a[:, None] + axis, CENTERED)
        low_b, high_b = _extent(b[None, :] + axis, CENTERED)
        area_a *= high_a - low_a
        area_b *= high_b - low_b
        shared *= tl.maximum(tl.minimum(high_a, high_b) - tl.maximum(low_a, low_b), 0.0)
    union = (area_a + area_b) - shared
    return (shared > 0) & (area_a > 0) & (area_b > 0) & (union > 0) & (tl.div_rn(shared, union) > threshold)


@triton.jit
def _any_in_row(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), axis=1) > 0


@triton.jit(do_not_specialize=["classes", "length", "limit"])
def _suppress(
    boxes: tl.tensor,
    ranking: tl.tensor,
    candidates: tl.tensor,
    selected: tl.tensor,
    classes: tl.tensor,
    length: tl.tensor,
    limit: tl.tensor,
    threshold: tl.tensor,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program walks one class of one image, from the best score down."""
    group = tl.program_id(0).to(tl.int64)
    boxes += group // classes * length * 4
    ranking += group * length
    selected += group * limit
    count = tl.load(candidates + group)
    lane = tl.arange(0, BLOCK)
    start, kept = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while (start < count) & (kept < limit):
        alive = start + lane < count
        index = tl.load(ranking + start + lane, mask=alive, other=0)
        block = boxes + index * 4
        done = tl.zeros((), tl.int64)
        while done < kept:
            # Spare lanes repeat the last box kept, which changes nothing.
            earlier = boxes + tl.load(selected + tl.minimum(done + lane, kept - 1)) * 4
            alive &= ~_any_in_row(_overlapping(block, earlier, threshold, CENTERED))
            done += BLOCK

        # Within the block, a box stays if no better one that stays overlaps it. Each round settles at least one more.
        beaten_by = _overlapping(block, block, threshold, CENTERED) & (lane[None, :] < lane[:, None])
        stays, changes = alive, 1
        while changes > 0:
            revised = alive & ~_any_in_row(beaten_by & stays[None, :])
            changes = tl.max((revised != stays).to(tl.int32))
            stays = revised

        slot = kept + tl.cumsum(stays.to(tl.int32)) - 1
        tl.store(selected + slot, index, mask=stays & (slot < limit))
        tl.debug_barrier()  # other threads read these indices in the next round
        kept += tl.sum(stays.to(tl.int32))
        start += BLOCK


def non_max_suppression(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    max_output_boxes_per_class: int | torch.Tensor | None = None,
    iou_threshold: float | torch.Tensor | None = None,
    score_threshold: float | torch.Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> torch.Tensor:
    """Select from `boxes` [N, B, 4] by `scores` [N, C, B]: int64 rows of (image, class, box), best first in a class.

    As in ONNX, nothing is selected without `max_output_boxes_per_class`. The result's length depends on the data, so
    this waits for the device.
    """
    check_tensor("boxes", boxes, (torch.float32,), ("N", "B", 4))
    images, length = boxes.shape[:2]
    check_tensor("scores", scores, (torch.float32,), (images, "C", length), device=boxes.device)
    check_choice("center_point_box", center_point_box, (0, 1))
    limit = 0 if max_output_boxes_per_class is None else min(int(max_output_boxes_per_class), length)
    overlap = 0.0 if iou_threshold is None else float(iou_threshold)
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, not {overlap}")
    if limit <= 0 or not scores.numel():
        return boxes.new_empty((0, 3), dtype=torch.int64)

    eligible = torch.ones_like(scores, dtype=torch.bool) if score_threshold is None else scores > float(score_threshold)
    keys = torch.where(eligible, scores + 0.0, -torch.inf)  # adding 0 makes −0 tie with +0 in any sort
    ranking = keys.argsort(dim=2, descending=True, stable=True)
    classes = scores.shape[1]
    selected = ranking.new_full((images, classes, limit), -1)
    with launching(boxes):
        _suppress[(images * classes,)](
            boxes.contiguous(),
            ranking.contiguous(),
            eligible.sum(dim=2).contiguous(),
            selected,
            classes,
            length,
            limit,
            overlap,
            CENTERED=center_point_box,
            BLOCK=block_size(length, BLOCK) if INTERPRETED else BLOCK,
            num_warps=WARPS,
            **EXACT,
        )
    rows = (selected >= 0).nonzero().contiguous()
    rows[:, 2] = selected[rows.unbind(dim=1)]
    return rows
