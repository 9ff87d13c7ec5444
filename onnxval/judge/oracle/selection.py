"""Operators that choose elements. Any choice is right that an input within its allowance permits, ties included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxval.interpreter.ops.nms import Array, Neighbours, corners, iou
from onnxval.interpreter.ops.pooling import pool_window
from onnxval.interpreter.tensors import to_numpy
from onnxval.judge.difference import as_numbers, describe_mismatch
from onnxval.judge.oracle.estimates import UNIT, Estimate
from onnxval.judge.oracle.rules import Call, choice, distance, rule

_IOU_ROUNDING = 16 * UNIT
_OTHER_CHOICE = "it chose another of several right answers"


def _reach(x: Estimate, axis: int) -> torch.Tensor:
    """How far any element of a row, and so each of its order statistics, may move. Rows with a NaN have no order."""
    reach = x.bound().amax(axis, keepdim=True).nan_to_num(torch.inf, torch.inf)
    return reach.masked_fill(as_numbers(x.held).isnan().any(axis, keepdim=True), torch.inf)


def _indices(indices: torch.Tensor, open_ones: torch.Tensor) -> Estimate:
    spread = torch.where(open_ones, torch.inf, 0).expand(indices.shape) if open_ones.any() else None
    return Estimate(indices, ir.DataType.INT64, spread)


def _adopted(expected: torch.Tensor, observed: torch.Tensor, valid: torch.Tensor) -> Estimate:
    """The observed indices where they are valid, and the oracle's where they are not."""
    note = None if torch.equal(expected, observed) else _OTHER_CHOICE
    return Estimate(observed.where(valid, expected), ir.DataType.INT64, note=note)


def _fits(estimate: Estimate, observed: Any) -> bool:
    return (
        isinstance(observed, torch.Tensor) and observed.numel() > 0 and not describe_mismatch(estimate.held, observed)
    )


@rule("TopK")
def top_k(call: Call) -> list[Estimate]:
    x, axis = call[0], call.attributes.get("axis", -1)
    values, indices = call.run(call.helds)
    if values.numel() == 0:
        return [call.unrounded(values), call.unrounded(indices)]
    count, reach = values.shape[axis], _reach(x, axis)
    ranked = (
        as_numbers(x.held)
        .topk(min(count + 1, x.held.shape[axis]), axis, bool(call.attributes.get("largest", 1)))
        .values
    )
    close = ~(ranked.diff(dim=axis).abs() > 2 * reach)
    unsorted = not call.attributes.get("sorted", 1)
    spread = reach if reach.any() else None
    return [call.unrounded(values, spread), _indices(indices, close.any(axis, keepdim=True) | unsorted)]


@choice("TopK")
def chosen_top_k(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    x, axis = call[0], call.attributes.get("axis", -1)
    best, positions = estimates
    values, indices = observed[0], observed[-1]
    is_sorted, largest = call.attributes.get("sorted", 1), bool(call.attributes.get("largest", 1))

    def in_order_of(chosen: torch.Tensor) -> torch.Tensor:
        ranks = chosen.argsort(dim=axis, descending=largest, stable=True).argsort(dim=axis)
        return best.held if is_sorted else best.held.gather(axis, ranks)

    if not _fits(positions, indices):
        held = in_order_of(values) if _fits(best, values) else best.held
        return [Estimate(held, best.dtype, best.spread), Estimate(positions.held, positions.dtype)]
    inside = indices.clamp(0, x.held.shape[axis] - 1)
    picked = x.held.gather(axis, inside)
    uses = torch.zeros_like(x.held, dtype=torch.int32).scatter_add_(axis, inside, torch.ones_like(inside).int())
    gap = distance(as_numbers(picked), as_numbers(in_order_of(picked)))
    valid = (inside == indices) & (uses.gather(axis, inside) == 1) & ~(gap > 2 * _reach(x, axis))
    return [Estimate(picked, best.dtype, best.spread), _adopted(positions.held, indices, valid)]


def _shortfall(call: Call) -> torch.Tensor:
    """How far each element is from winning an ArgMax or ArgMin, beyond what its allowance covers."""
    x, axis = as_numbers(call[0].held), call.attributes.get("axis", 0)
    best = x.amax(axis, keepdim=True) if call.node.op_type == "ArgMax" else x.amin(axis, keepdim=True)
    return distance(x, best.expand_as(x)) - 2 * _reach(call[0], axis)


@rule("ArgMax ArgMin")
def position_of_extreme(call: Call) -> Estimate:
    indices = call.run(call.helds)[0]
    contenders = (~(_shortfall(call) > 0)).sum(call.attributes.get("axis", 0))
    return _indices(indices, contenders.reshape(indices.shape) > 1)


@choice("ArgMax ArgMin")
def chosen_extreme(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    expected, indices, axis = estimates[0].held, observed[0], call.attributes.get("axis", 0)
    if not _fits(estimates[0], indices):
        return [Estimate(expected, ir.DataType.INT64)]
    inside = indices.clamp(0, call[0].held.shape[axis] - 1)
    shortfall = _shortfall(call).gather(axis, inside if call.attributes.get("keepdims", 1) else inside.unsqueeze(axis))
    return [_adopted(expected, indices, (inside == indices) & ~(shortfall.reshape(indices.shape) > 0))]


@rule("MaxPool")
def max_pool(call: Call) -> list[Estimate]:
    x = call[0]
    values, *indices = call.run(call.helds)
    spread = None if x.spread is None else call.run([x.spread])[0]
    pooled = call.unrounded(values, spread, relative=x.relative, floor=x.floor, nan_is_open=True)
    return [pooled, *(_indices(item, torch.tensor(True, device=item.device)) for item in indices)]


@choice("MaxPool")
def chosen_maximum(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    if len(observed) < 2 or not _fits(estimates[1], observed[1]):
        return list(estimates)
    x, pooled, indices = call[0].held, estimates[0], observed[1]
    placing = dict(call.attributes)
    column_major = placing.pop("storage_order", 0)
    window = pool_window(x, **placing)
    inside = indices.clamp(0, x.numel() - 1)
    image, channel, *place = torch.unravel_index(inside, (*x.shape[:2], *x.shape[:1:-1]) if column_major else x.shape)
    place = place[::-1] if column_major else place
    own = torch.unravel_index(torch.arange(indices.numel(), device=x.device).reshape(indices.shape), indices.shape)
    valid = (inside == indices) & (image == own[0]) & (channel == own[1])
    for axis, coordinate in enumerate(place):
        offset = coordinate - (own[2 + axis] * window.strides[axis] - window.begin[axis])
        step = window.dilations[axis]
        valid &= (offset >= 0) & (offset % step == 0) & (offset < window.kernel[axis] * step)
    valid &= ~(distance(as_numbers(call[0].held)[image, channel, *place], as_numbers(pooled.held)) > 2 * pooled.bound())
    return [pooled, _adopted(estimates[1].held, indices, valid)]


@rule("NonMaxSuppression")
def suppress(call: Call) -> Estimate:
    return call.unrounded(call.run(call.helds)[0])


@choice("NonMaxSuppression")
def chosen_boxes(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    expected, rows = estimates[0].held, observed[0]
    if rows is None or rows.dtype != torch.int64 or rows.shape[1:] != (3,) or torch.equal(rows, expected):
        return list(estimates)
    is_valid = _is_valid_suppression(call, to_numpy(rows))
    return [Estimate(rows, ir.DataType.INT64, note=_OTHER_CHOICE)] if is_valid else list(estimates)


def _is_valid_suppression(call: Call, rows: Array) -> bool:
    boxes = corners(to_numpy(call[0].held), call.attributes.get("center_point_box", 0)).astype(np.float64)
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
