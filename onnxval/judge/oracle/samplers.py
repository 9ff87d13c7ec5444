"""Samplers other than Resize. A coordinate that is a few roundings off moves a result by that times the local slope."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.roi_align import Bins, default_coordinate_mode, roi_bins
from onnxval.judge.oracle.estimates import UNIT, Estimate, half_unit
from onnxval.judge.oracle.rules import Call, distance, rule
from onnxval.judge.oracle.sums import drift_units, random_units

# A coordinate's allowance, as a share of the largest number on the way to it: FMA, reciprocals, another order.
COORDINATE = 5 * UNIT
# The polynomials of cubic weights cancel, so their error does not shrink with the weight.
CUBIC_WEIGHT_UNITS = 24


def blend_unit(call: Call) -> float:
    """Weights are float32 whatever the data, and CUDA rounds them to a half type."""
    return UNIT + half_unit(call.dtype) / 3


def _reduced_unit(call: Call) -> float:
    """ONNX Runtime's CUDA RoiAlign takes even its coordinates and sums in float16, which counts as low precision."""
    return half_unit(call.dtype) if call.arithmetic.low_precision else 0.0


def slope(x: torch.Tensor, axis: int) -> torch.Tensor:
    """The larger of each element's differences from its two neighbours."""
    steps = x.diff(dim=axis).abs_()
    edge = torch.zeros_like(x.narrow(axis, 0, 1))
    return torch.maximum(torch.cat([edge, steps], axis), torch.cat([steps, edge], axis))


def nearby_maximum(x: torch.Tensor, axes: Iterable[int]) -> torch.Tensor:
    """The largest of each element and its neighbours. Listing an axis twice reaches twice as far."""
    for axis in axes:
        length, source, x = x.shape[axis], x, x.clone()
        for start in (0, 1):
            part = x.narrow(axis, start, length - 1)
            torch.maximum(part, source.narrow(axis, 1 - start, length - 1), out=part)
    return x


@rule("GridSample")
def grid_sample(call: Call) -> Estimate:
    x, grid = call[0], call[1]
    mode, axes = call.attributes.get("mode", "linear"), list(range(2, x.held.ndim))
    value = call.run(call.values)[0]
    nudge = grid.held.abs().add_(1).mul_(2 * COORDINATE + 4 * _reduced_unit(call)).add_(grid.bound())
    moves = torch.zeros_like(value, dtype=x.spread_type)
    for direction in torch.eye(len(axes), device=value.device):
        sides = (call.run([x.held, grid.held + sign * direction * nudge])[0] for sign in (-1, 1))
        moves += functools.reduce(torch.maximum, (distance(side, value) for side in sides))
    if mode == "nearest":
        carried = 0 if x.is_exact else call.run([nearby_maximum(x.bound(), axes), grid.held])[0]
        return call.unrounded(value, moves + carried, ties=moves > 0, nan_is_open=True)
    is_cubic = "cubic" in mode
    errors = x.held.abs().mul_((4 * CUBIC_WEIGHT_UNITS if is_cubic else 12) * blend_unit(call))
    errors = nearby_maximum(errors.add_(x.bound() * (1 + is_cubic)), axes * (1 + is_cubic))
    padding = "reflection" if call.attributes.get("padding_mode") == "reflection" else "border"
    aligned = call.attributes.get("align_corners", 0)
    nearest = call.inner("GridSample", x, grid, mode="nearest", padding_mode=padding, align_corners=aligned)
    return call.result(value, moves + nearest.run([errors, grid.held])[0], nan_is_open=True)


@rule("RoiAlign")
def roi_align(call: Call) -> Estimate:
    x, rois = call[0], call[1]
    require(call[2].is_exact, "batch indices that may go either way")
    value = call.run(call.values)[0]
    if value.numel() == 0:
        return call.unrounded(value)
    options = {name: setting for name, setting in call.attributes.items() if name != "mode"}
    options.setdefault("coordinate_transformation_mode", default_coordinate_mode(call.node.version or 16))
    bins, is_max = roi_bins(rois.held, **options), call.attributes.get("mode") == "max"
    # How far the vertical and the horizontal coordinates of each ROI may be off.
    rounding = COORDINATE + 5 * _reduced_unit(call)
    ends = (rois.held.abs() * rounding + 2 * rois.bound()).reshape(-1, 2, 2).amax(1).flip(1)
    slacks = ends.T * abs(options.get("spatial_scale", 1.0)) + rounding

    def pooled(image: torch.Tensor) -> torch.Tensor:
        return call.run(call.helds, {0: image})[0]

    samples = int((bins[0].grid * bins[1].grid).max().clamp(min=1))
    size = x.held.abs()
    share = 12 * blend_unit(call) + (UNIT + _reduced_unit(call)) * (random_units(samples) + drift_units(samples))
    spread = pooled(size * share + x.bound())
    if is_max:
        # The largest of a sample's four weights is at least a quarter.
        spread += pooled(nearby_maximum(size, (2, 3))) * (4 * slacks.sum(0))[:, None, None, None]
    else:
        for axis, slack in zip((2, 3), slacks, strict=True):
            spread += pooled(slope(x.held, axis)) * slack[:, None, None, None]
    down, across = (_share_on_boundary(*both) for both in zip(bins, x.held.shape[2:], slacks.cpu(), strict=True))
    crossing = (down[:, None, :, None] + across[:, None, None, :]).to(spread)
    peaks = size.nan_to_num(0, 0).amax((2, 3), keepdim=True)[call[2].held.long()]
    jumps = (crossing.ceil() if is_max else crossing) * peaks
    if not options.get("sampling_ratio"):
        jumps += _other_grid_counts(call, value, bins, slacks)
    return call.result(value, spread + jumps, ties=jumps > spread, nan_is_open=True)


def _share_on_boundary(bins: Bins, length: int, slack: torch.Tensor) -> torch.Tensor:
    """For each ROI and bin, the share of its samples that may fall on either side of the in-bounds test."""
    shares = torch.zeros(len(slack), bins.count)
    for count in bins.grid[bins.grid > 0].unique():
        members = (bins.grid == count).nonzero()[:, 0]
        positions = bins.positions(members)
        gaps = torch.minimum((positions + 1).abs(), (positions - length).abs())
        shares[members] = (gaps <= slack[members, None, None]).float().mean(2)
    return shares


def _other_grid_counts(call: Call, value: torch.Tensor, bins: tuple[Bins, Bins], slacks: torch.Tensor) -> torch.Tensor:
    """A bin has ceil(size) samples, so a size within rounding of a whole number has two right answers."""
    sizes = torch.stack([axis.size * axis.count for axis in bins]).to(slacks)
    whole = torch.stack([axis.size.round() * axis.count for axis in bins]).to(slacks)
    near = ((sizes - whole).abs() <= 2 * slacks) & (whole != 0)
    members, jumps = near.any(0).nonzero()[:, 0], torch.zeros_like(value)
    if len(members) == 0:
        return jumps
    image, rois, batch_indices = call.helds
    nudges = (4 * slacks * near).flip(0).T[members] / call.attributes.get("spatial_scale", 1.0)
    for signs in torch.tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]], device=nudges.device):
        moved = rois[members] + torch.cat([torch.zeros_like(nudges), nudges * signs], 1)
        other = call.run([image, moved, batch_indices[members]])[0]
        jumps[members] = torch.maximum(jumps[members], 1.01 * distance(other, value[members]))
    return jumps
