"""RoiAlign. Sample positions are float32 in ONNX Runtime's order, unless the model itself is float64.

As in ONNX Runtime and ONNX's reference, `max` takes the largest weighted term rather than the largest sample, and a
sample outside the image reads pixel (0, 0) with weight 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.margins import widen
from onnxval.ops.core.call import Call, distance
from onnxval.ops.core.cutting import Axes, Cut
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import first_float, require
from onnxval.ops.core.estimates import UNIT, Estimate
from onnxval.ops.core.evaluation import attributes
from onnxval.ops.core.geometry import chunk_elements
from onnxval.ops.core.record import Op, Trait, Triton
from onnxval.ops.core.sampling import (
    COORDINATE,
    Crossings,
    blend_unit,
    nearby_maximum,
    reduced_unit,
    sampler_flips,
    slope,
)
from onnxval.ops.core.sums import drift_units, random_units

_MOST_SAMPLES = 1 << 24


@dataclass(frozen=True)
class Bins:
    """One axis of every ROI, each [rois] on the CPU: where it starts, a bin's size, and the samples in a bin."""

    start: Tensor
    size: Tensor
    grid: Tensor
    count: int

    def positions(self, rois: Tensor | list[int]) -> Tensor:
        """[rois, bins, samples], unclamped, for ROIs (by index) that share one grid count."""
        start, size = self.start[rois, None, None], self.size[rois, None, None]
        samples = torch.arange(int(self.grid[rois][0]), dtype=start.dtype)
        bins = torch.arange(self.count, dtype=start.dtype)[:, None]
        return (start + bins * size) + ((samples + 0.5) * size) / len(samples)


def default_coordinate_mode(opset: int) -> str:
    return "half_pixel" if opset >= 16 else "output_half_pixel"


def roi_bins(
    rois: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> tuple[Bins, Bins]:
    """The vertical and the horizontal bins. `grid` is a float, and is negative for an inverted adaptive ROI."""
    mode = coordinate_transformation_mode
    require(mode in ("half_pixel", "output_half_pixel"), f"coordinate_transformation_mode={mode}")
    corners = rois.to("cpu", dtype) * spatial_scale - (0.5 if mode == "half_pixel" else 0.0)

    def bins(start: Tensor, end: Tensor, count: int) -> Bins:
        size = (end - start if mode == "half_pixel" else (end - start).clamp(min=1)) / count
        return Bins(start, size, torch.full_like(size, sampling_ratio) if sampling_ratio > 0 else size.ceil(), count)

    return bins(corners[:, 1], corners[:, 3], output_height), bins(corners[:, 0], corners[:, 2], output_width)


def is_outside(positions: Tensor, length: int) -> Tensor:
    return (positions < -1) | (positions > length)


def _neighbours(positions: Tensor, length: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Indices, weights and the outside test, each [rois, bins, 2 × samples], on the device of `like`."""
    clamped = positions.to(like).clamp(0, length - 1)
    low = clamped.long()
    fraction, outside = clamped - low, is_outside(positions, length).to(like.device)
    pairs = (low, (low + 1).clamp(max=length - 1)), (1 - fraction, fraction), (outside, outside)
    indices, weights, outside = (torch.cat(pair, -1) for pair in pairs)
    return indices, weights, outside


def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int = 16,
    native: bool = False,
) -> Tensor:
    require(mode in ("avg", "max"), f"mode={mode}")
    require(rois.isfinite().all(), "ROIs that are not finite")
    if ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise IndexError(f"a batch index lies outside the batch of {len(x)}")
    vertical, horizontal = roi_bins(
        rois,
        coordinate_transformation_mode=coordinate_transformation_mode or default_coordinate_mode(opset),
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
        dtype=x.dtype if native else torch.float32,
    )
    channels, height, width = x.shape[1:]
    y = x.new_zeros(len(rois), output_height, output_width, channels)
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (down, across) in enumerate(zip(vertical.grid.tolist(), horizontal.grid.tolist(), strict=True)):
        if down > 0 and across > 0:
            groups.setdefault((int(down), int(across)), []).append(index)
    pixels = x.permute(0, 2, 3, 1).flatten(0, 2).contiguous() if groups else x
    for (down, across), members in groups.items():
        samples = output_height * output_width * down * across
        require(samples <= _MOST_SAMPLES, f"an ROI with {samples} samples")
        for chunk in torch.tensor(members).split(max(chunk_elements(x) // (4 * samples * max(channels, 1)), 1)):
            rows = (part[:, :, None, :, None] for part in _neighbours(vertical.positions(chunk), height, x))
            columns = (part[:, None, :, None, :] for part in _neighbours(horizontal.positions(chunk), width, x))
            (row, column), (row_weight, column_weight), (above, beside) = zip(rows, columns, strict=True)
            origins = (batch_indices[chunk].long() * height * width).to(x.device)[:, None, None, None]
            offsets = origins + (row * width + column).masked_fill(above | beside, 0).flatten(3)
            weights = (row_weight * column_weight).masked_fill(above | beside, 0).flatten(3)
            terms = pixels.index_select(0, offsets.flatten()).unflatten(0, offsets.shape).mul_(weights[..., None])
            y[chunk] = terms.sum(3) / (down * across) if mode == "avg" else terms.amax(3)
    return y.permute(0, 3, 1, 2).contiguous()


def _placing(node: ir.Node) -> dict[str, Any]:
    """The node's attributes as `roi_bins` takes them."""
    stated = {name: setting for name, setting in attributes(node).items() if name != "mode"}
    return {"coordinate_transformation_mode": default_coordinate_mode(node.version or 16)} | stated


def _allowance(call: Call) -> Estimate:
    x, rois = call[0], call[1]
    require(call[2].is_exact, "batch indices that may go either way")
    value = call.run(call.values)[0]
    if value.numel() == 0:
        return call.unrounded(value)
    options = _placing(call.node)
    bins, is_max = roi_bins(rois.held, **options), call.attributes.get("mode") == "max"
    # How far the vertical and the horizontal coordinates of each ROI may be off.
    rounding = COORDINATE + 5 * reduced_unit(call)
    ends = (rois.held.abs() * rounding + 2 * rois.bound()).reshape(-1, 2, 2).amax(1).flip(1)
    slacks = ends.T * abs(options.get("spatial_scale", 1.0)) + rounding

    def pooled(image: Tensor) -> Tensor:
        return call.run(call.helds, {0: image})[0]

    samples = int((bins[0].grid * bins[1].grid).max().clamp(min=1))
    size = x.held.abs()
    share = 12 * blend_unit(call) + (UNIT + reduced_unit(call)) * (random_units(samples) + drift_units(samples))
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


def _share_on_boundary(bins: Bins, length: int, slack: Tensor) -> Tensor:
    """For each ROI and bin, the share of its samples that may fall on either side of the in-bounds test."""
    shares = torch.zeros(len(slack), bins.count)
    for count in bins.grid[bins.grid > 0].unique():
        members = (bins.grid == count).nonzero()[:, 0]
        positions = bins.positions(members)
        gaps = torch.minimum((positions + 1).abs(), (positions - length).abs())
        shares[members] = (gaps <= slack[members, None, None]).float().mean(2)
    return shares


def _other_grid_counts(call: Call, value: Tensor, bins: tuple[Bins, Bins], slacks: Tensor) -> Tensor:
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


def _crossings(node: ir.Node, reference: Observed, candidate: Observed) -> Iterator[Crossings]:
    options = _placing(node)
    rois = widen(reference.inputs[1]), widen(candidate.inputs[1])
    sides = [roi_bins(torch.tensor(side), **options) for side in rois]
    # ROIs that lie apart are other ROIs, put in this row by an earlier flip.
    same_roi = np.abs(rois[0] - rois[1]).max(axis=1) * options.get("spatial_scale", 1.0) < 1
    for direction, length, first, second in zip(("down", "across"), reference.inputs[0].shape[2:], *sides, strict=True):
        grids = first.grid.numpy(), second.grid.numpy()
        sizes = first.size.numpy(), second.size.numpy()
        subject = f"ROI {{}} takes another number of samples {direction}: its bin size is"
        yield Crossings("round", subject, "step at", sizes, np.minimum(*grids), same_roi & (grids[0] != grids[1]))

        ends = first.start + first.size * first.count
        reaches_out = ((torch.minimum(first.start, ends) < 0) | (torch.maximum(first.start, ends) > length - 1)).numpy()
        crossing = np.zeros((2, len(same_roi)), np.float32)
        usable = same_roi & reaches_out & (grids[0] == grids[1]) & (grids[0] > 0) & (grids[0] <= 4 * length)
        for roi in np.flatnonzero(usable).tolist():
            positions = first.positions([roi]).flatten(), second.positions([roi]).flatten()
            for at in (is_outside(positions[0], length) != is_outside(positions[1], length)).nonzero()[:1]:
                crossing[:, roi] = positions[0][at].item(), positions[1][at].item()
        bounds = np.where(crossing[0] < 0, -1, length)
        subject = f"a sample of ROI {{}} leaves the image on one side: {direction}, it lies at"
        yield Crossings("bounds", subject, "bound", (crossing[0], crossing[1]), bounds, crossing[0] != crossing[1])


def _opset_10_in_triton(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Any) -> Tensor:
    from onnxval_ops.roi_align import roi_align

    return roi_align(x, rois, batch_indices, coordinate_transformation_mode="output_half_pixel", **attributes)


def _refit_batch_indices(node: onnx.NodeProto, cut: Cut) -> None:
    if (name := cut.stored_input(node, 2)) and (node.input[0], 0) in cut.axes:
        cut.after[name] = np.clip(cut.after[name] - cut.kept.start, 0, cut.length - 1)


_ROI_ALIGN = Op(
    "RoiAlign",
    roi_align,
    host=(1, 2),
    allowance=_allowance,
    decision=Decision(partial(sampler_flips, _crossings)),
    axes=Axes("nchw,r-,r>rc--", refit=_refit_batch_indices),
    traits=Trait.SAMPLES,
)

OPS = [
    replace(_ROI_ALIGN, since=10, triton=Triton(_opset_10_in_triton, types=first_float, always=True)),
    replace(_ROI_ALIGN, since=16, triton=Triton("roi_align.roi_align", types=first_float, always=True)),
]
