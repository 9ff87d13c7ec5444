"""Resize and Upsample, whose allowance is built up one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from onnxval.interpreter.geometry import along
from onnxval.interpreter.ops.resize import (
    CROP,
    NEAREST_TIE,
    Axis,
    apply_taps,
    filter_taps,
    nearest_indices,
    resolve_axes,
    source_coordinates,
)
from onnxval.judge.difference import as_numbers, is_float
from onnxval.judge.oracle.checking import check_output
from onnxval.judge.oracle.estimates import Estimate
from onnxval.judge.oracle.rules import Call, choice, distance, rule, total
from onnxval.judge.oracle.samplers import COORDINATE, CUBIC_WEIGHT_UNITS, blend_unit, nearby_maximum, slope

# Each of these coordinates is (index + before) * ratio + after.
_AFFINE_MODES = {
    "half_pixel": (0.5, -0.5),
    "pytorch_half_pixel": (0.5, -0.5),
    "asymmetric": (0.0, 0.0),
    "align_corners": (0.0, 0.0),
    "tf_half_pixel_for_nn": (0.5, 0.0),
}


class Resizing:
    """A node's options in the form of the newest opset, and the axes that it changes.

    ONNX Runtime copies where the shape stays the same, ignores the crop of an axis with scale 1, and aligns corners by
    the whole output length where the specification has a fractional one. `to_the_letter` does none of these.
    """

    def __init__(self, call: Call, to_the_letter: bool = False):
        self.to_the_letter = to_the_letter
        given, helds = call.attributes, [call.held(position) for position in range(4)]
        self.mode = given.get("mode", "nearest").removeprefix("bi")
        self.transformation = given.get("coordinate_transformation_mode", "half_pixel")
        self.nearest_mode = given.get("nearest_mode", "round_prefer_floor")
        self.filter = {name: given[name] for name in ("antialias", "cubic_coeff_a", "exclude_outside") if name in given}
        self.outside = given.get("extrapolation_value", 0.0)
        shape = helds[0].shape
        if call.node.op_type == "Upsample" or call.node.version == 10:
            self.transformation, self.nearest_mode = "asymmetric", "simple"
            axes = resolve_axes(shape, scales=given.get("scales", helds[1]))
        else:
            placing = {name: given[name] for name in ("axes", "keep_aspect_ratio_policy") if name in given}
            axes = resolve_axes(shape, *helds[1:4], **placing)
        if to_the_letter and self.transformation == CROP:
            # A crop's coordinates do not depend on the scale, except that 1 turns them off.
            axes = [
                replace(axis, scale=2.0) if axis.scale == 1 and (axis.start, axis.end) != (0, 1) else axis
                for axis in axes
            ]
        is_copy = all(axis.output == axis.length for axis in axes) and not to_the_letter
        self.axes = {dim: axis for dim, axis in reversed([*enumerate(axes)]) if axis.scale != 1}
        if is_copy or any(axis.output == 0 for axis in axes):
            self.axes = {}

    def coordinates(self, axis: Axis) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each output index samples, and how far off that may be."""
        coordinates = source_coordinates(axis, self.transformation)
        if self.to_the_letter and self.transformation == "align_corners" and axis.output > 1:
            coordinates = coordinates * ((axis.output - 1) / (axis.scale * axis.length - 1))
        largest = coordinates.abs() + 1
        if self.transformation in (CROP, "half_pixel_symmetric"):
            largest = largest.clamp(min=axis.length * (abs(axis.start) if self.transformation == CROP else 0.5))
        return coordinates, largest * COORDINATE

    def nearest_choices(self, axis: Axis) -> torch.Tensor:
        """[ways, output]: the pixel that each usual way of computing the coordinate picks, ONNX Runtime's first.

        Accepting both neighbours of every whole coordinate instead would pass a half-pixel shift at scale 3.
        """
        coordinates, slack = self.coordinates(axis)
        ways = [coordinates.double()]
        if self.transformation not in _AFFINE_MODES:
            ways += [ways[0] - slack, ways[0] + slack]
        elif axis.output > 1 or self.transformation not in ("pytorch_half_pixel", "align_corners"):
            before, after = _AFFINE_MODES[self.transformation]
            indices = torch.arange(axis.output, dtype=torch.float64) + before
            for numerator, denominator in self._ratios(axis):
                product = indices * float(np.float32(numerator / denominator))
                ways += [(product + after).float(), product.float() + after, indices * numerator / denominator + after]
                ways.append(indices / (denominator / numerator) + after)
        stacked = torch.stack([way.double() for way in ways])
        if self.nearest_mode.startswith("round"):
            # Only the CPU provider takes what is merely close to a half as a tie.
            stacked = torch.cat([stacked, stacked + (stacked - stacked.floor() - 0.5).sign() * 2 * NEAREST_TIE])
        return nearest_indices(stacked, axis, self.nearest_mode)

    def _ratios(self, axis: Axis) -> list[tuple[float, float]]:
        if self.transformation == "align_corners":
            return [(axis.length - 1, axis.output - 1)]
        is_from_sizes = np.float32(axis.output / axis.length) == axis.scale
        return [(1, axis.scale), (axis.length, axis.output)] if is_from_sizes else [(1, axis.scale)]


@rule("Resize Upsample")
def resize(call: Call) -> Estimate:
    x, resizing = call[0], Resizing(call)
    if not resizing.axes:
        value = call.run(call.helds)[0]
        return call.unrounded(value, x.allowance if value.shape == x.held.shape else None, x.dtype)
    if resizing.mode == "nearest":
        value = call.run(call.helds)[0]
        spread, jumps = _nearest_spread(resizing, x)
    else:
        source = x.value if is_float(x.held) else x.held.double()
        value = call.run(call.helds, {0: source})[0]
        spread, jumps = _interpolated_spread(call, resizing), None
    if resizing.transformation == CROP:
        jumps = total([jumps, _crop_jumps(resizing, x, value)])
    spread, ties = total([spread, jumps]), None if jumps is None else jumps > 0
    if resizing.mode == "nearest":
        rounded_fill = call.units(0, 1) if resizing.outside else 0.0
        return call.unrounded(value, spread, x.dtype, ties=ties, relative=rounded_fill)
    if is_float(x.held):
        return call.result(value, spread, ties=ties, nan_is_open=True)
    # ONNX leaves the rounding open: ONNX Runtime truncates, and has 10-bit weights for channels-last images.
    assert spread is not None
    limits = torch.iinfo(x.held.dtype)
    levels = value.round().clamp(limits.min, limits.max).to(x.held.dtype)
    return call.unrounded(levels, spread.floor() + (1 if value.ndim - 1 in resizing.axes else 2))


@choice("Resize")
def resize_to_the_letter(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    """Where ONNX Runtime departs from the specification, a provider may follow either."""
    usual, literal = Resizing(call), Resizing(call, to_the_letter=True)
    is_fractional = usual.transformation == "align_corners" and any(
        abs(axis.scale * axis.length - axis.output) > COORDINATE * axis.output for axis in usual.axes.values()
    )
    if observed[0] is None or not is_float(call[0].held) or (usual.axes == literal.axes and not is_fractional):
        return list(estimates)
    value = call[0].value
    for dim, axis in literal.axes.items():
        coordinates = literal.coordinates(axis)[0]
        if literal.mode == "nearest":
            value = value.index_select(dim, nearest_indices(coordinates, axis, literal.nearest_mode).to(value.device))
        else:
            value = apply_taps(value, dim, *filter_taps(coordinates, axis, mode=literal.mode, **literal.filter))
        if literal.transformation == CROP:
            outside = (coordinates < 0) | (coordinates > axis.length - 1)
            value = value.masked_fill(along(outside.to(value.device), dim, value.ndim), literal.outside)
    spread = _nearest_spread(literal, call[0])[0] if literal.mode == "nearest" else _interpolated_spread(call, literal)
    other = call.result(value, spread, note="it follows the ONNX specification, from which ONNX Runtime departs here")
    fits = (item for item in (estimates[0], other) if not check_output("", item, observed[0], "").outside)
    return [next(fits, estimates[0])]


def _nearest_spread(resizing: Resizing, x: Estimate) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The input's allowance as moved, and the jump to the other pixel where there is a choice."""
    choices = {dim: resizing.nearest_choices(axis).to(x.held.device) for dim, axis in resizing.axes.items()}
    if x.is_exact and all((ways == ways[0]).all() for ways in choices.values()):
        return None, None
    lowest = highest = own = as_numbers(x.held)
    carried = x.bound()
    for dim, ways in choices.items():
        ends = ways.amin(0), ways.amax(0)
        own = own.index_select(dim, ways[0])
        lowest = torch.minimum(*(lowest.index_select(dim, end) for end in ends))
        highest = torch.maximum(*(highest.index_select(dim, end) for end in ends))
        carried = torch.maximum(*(carried.index_select(dim, end) for end in ends))
    return carried, torch.maximum(distance(lowest, own), distance(highest, own))


def _interpolated_spread(call: Call, resizing: Resizing) -> torch.Tensor:
    image = call[0].held.to(call[0].spread_type)
    unit, is_cubic = blend_unit(call), resizing.mode == "cubic"
    spread = call[0].bound()
    for dim, axis in resizing.axes.items():
        coordinates, slack = resizing.coordinates(axis)
        indices, weights = filter_taps(coordinates, axis, mode=resizing.mode, **resizing.filter)
        taps, sizes = weights.shape[1], weights.abs()
        weight_errors = unit * ((4 + taps) * sizes + (4 * CUBIC_WEIGHT_UNITS if is_cubic else 2) / taps)
        steepness = 1.5 * nearby_maximum(slope(image, dim), [dim]) if is_cubic else slope(image, dim)
        moved = apply_taps(steepness, dim, indices, sizes * slack[:, None])
        spread = moved.add_(apply_taps(spread, dim, indices, sizes))
        spread += apply_taps(image.abs(), dim, indices, weight_errors)
        if dim != min(resizing.axes):
            image = apply_taps(image, dim, indices, weights)
    return spread


def _crop_jumps(resizing: Resizing, x: Estimate, value: torch.Tensor) -> Any:
    """A sample within rounding of the image's edge may be interpolated or extrapolated."""
    on_edge = torch.zeros(value.shape, dtype=torch.bool, device=value.device)
    for dim, axis in resizing.axes.items():
        coordinates, slack = resizing.coordinates(axis)
        near = (coordinates - (axis.length - 1)).abs() <= slack
        if axis.start:
            near |= coordinates.abs() <= slack
        on_edge |= along(near.to(value.device), dim, value.ndim)
    peak = float(as_numbers(x.held).abs().nan_to_num(0, 0).max())
    return on_edge * (2 * peak + abs(resizing.outside)) if on_edge.any() else None
