"""Resize and Upsample, one axis after another.

Coordinates are float32, in ONNX Runtime's order of operations, whatever the data's type: their rounding moves a result
more than a small fault would. As in ONNX Runtime, and unlike the specification, an axis with scale 1 ignores its crop,
equal shapes give a copy (with antialias, equal lengths on one axis do), a crop does not change the output's size, and
align_corners uses the whole output length.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.convert import to_torch
from onnxval.numerics.difference import as_numbers, is_float
from onnxval.numerics.margins import Array, widen
from onnxval.ops.core.call import Call, distance, total
from onnxval.ops.core.checking import check_output
from onnxval.ops.core.cutting import Axes, Cut, attribute, input_ranks
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import TRITON_FLOATS, covering, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.evaluation import attributes
from onnxval.ops.core.geometry import along, ints, positive_axes
from onnxval.ops.core.record import Op, Trait, Triton
from onnxval.ops.core.sampling import (
    COORDINATE,
    CUBIC_WEIGHT_UNITS,
    Crossings,
    beyond_input_noise,
    blend_unit,
    cubic_weight,
    nearby_maximum,
    sampler_flips,
    slope,
    straddles,
)

NEAREST_TIE = 1e-6
CROP = "tf_crop_and_resize"
# Each of these coordinates is (index + before) * ratio + after.
_AFFINE_MODES = {
    "half_pixel": (0.5, -0.5),
    "pytorch_half_pixel": (0.5, -0.5),
    "asymmetric": (0.0, 0.0),
    "align_corners": (0.0, 0.0),
    "tf_half_pixel_for_nn": (0.5, 0.0),
}
# What ONNX Runtime does, and what the specification says.
_READINGS = {
    "copy": ("copies an input whose shape does not change", "resamples an input whose shape does not change"),
    "crop": ("ignores the crop of an axis with scale 1", "crops an axis with scale 1"),
    "align_corners": ("aligns the corners by the whole output length", "aligns the corners by the fractional length"),
}


@dataclass(frozen=True)
class Axis:
    """How one axis is resized. `scale`, and the crop from `start` to `end`, are float32 values."""

    length: int
    output: int
    scale: float
    start: float = 0.0
    end: float = 1.0


def _floats(values: Any) -> list[float]:
    return [] if values is None else torch.as_tensor(values, dtype=torch.float32).reshape(-1).tolist()


def resolve_axes(
    shape: Sequence[int],
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> list[Axis]:
    """One Axis for each of the input's, from Resize's inputs as tensors or lists."""
    policy = keep_aspect_ratio_policy
    require(policy in ("stretch", "not_larger", "not_smaller"), f"keep_aspect_ratio_policy={policy}")
    chosen = positive_axes(axes, len(shape)) or list(range(len(shape)))
    lengths = np.array([shape[axis] for axis in chosen], np.float32)
    factors, outputs = np.array(_floats(scales), np.float32), ints(sizes)
    if sorted([len(factors), len(outputs)]) != [0, len(chosen)]:
        raise ValueError(f"Resize needs either {len(chosen)} scales or {len(chosen)} sizes")
    if not outputs:
        outputs = [int(size) for size in factors * lengths]
    else:
        factors = np.divide(np.array(outputs, np.float32), lengths, out=np.ones_like(lengths), where=lengths > 0)
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            outputs = [math.floor(float(size) + 0.5) for size in factors * lengths]
    crop = _floats(roi)
    if len(crop) != 2 * len(chosen):  # exporters leave anything here when there is no crop
        crop = [0.0] * len(chosen) + [1.0] * len(chosen)
    resolved = [Axis(length, length, 1.0) for length in shape]
    for index, axis in enumerate(chosen):
        resolved[axis] = Axis(
            shape[axis], outputs[index], float(factors[index]), crop[index], crop[index + len(chosen)]
        )
    return resolved


def source_coordinates(axis: Axis, coordinate_transformation_mode: str = "half_pixel") -> Tensor:
    """Where each output index samples the input, unclamped, as float32 on the CPU."""
    mode, single = coordinate_transformation_mode, axis.output == 1
    i = np.arange(axis.output, dtype=np.float32)
    length, output, scale, start, end = map(np.float32, (axis.length, axis.output, axis.scale, axis.start, axis.end))
    coordinates: Any
    if scale == 1 or (single and mode in ("pytorch_half_pixel", "align_corners")):
        coordinates = i
    elif mode in ("half_pixel", "pytorch_half_pixel"):
        coordinates = (i + 0.5) / scale - 0.5
    elif mode == "asymmetric":
        coordinates = i / scale
    elif mode == "tf_half_pixel_for_nn":
        coordinates = (i + 0.5) / scale
    elif mode == "align_corners":
        coordinates = i * (length - 1) / (output - 1)
    elif mode == "half_pixel_symmetric":
        # NumPy 1 would widen a float32 scalar that meets a Python number.
        offset = length / np.float32(2) * (np.float32(1) - output / (scale * length))
        coordinates = float(offset) + (i.astype(np.float64) + 0.5) / axis.scale - 0.5
    elif mode == CROP and single:
        coordinates = [0.5 * float(start + end) * (axis.length - 1)]
    else:
        require(mode == CROP, f"coordinate_transformation_mode={mode}")
        coordinates = start * (length - 1) + i * (end - start) * (length - 1) / (output - 1)
    return torch.from_numpy(np.asarray(coordinates, np.float32))


def nearest_indices(coordinates: Tensor, axis: Axis, nearest_mode: str = "round_prefer_floor") -> Tensor:
    """`simple` is the rule before opset 11: down when enlarging, up when shrinking."""
    if nearest_mode == "simple":
        nearest_mode = "ceil" if axis.scale < 1 else "floor"
    low = coordinates.double().floor()
    fraction = coordinates - low
    rounds_up = {
        "floor": fraction > 1,
        "ceil": fraction > 0,
        "round_prefer_floor": fraction > 0.5 + NEAREST_TIE,
        "round_prefer_ceil": fraction >= 0.5 - NEAREST_TIE,
    }
    require(nearest_mode in rounds_up, f"nearest_mode={nearest_mode}")
    return (low + rounds_up[nearest_mode]).clamp(0, axis.length - 1).long()


def filter_taps(
    coordinates: Tensor,
    axis: Axis,
    *,
    mode: str = "linear",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> tuple[Tensor, Tensor]:
    """The input indices and the float64 weights behind each output index, both [output, taps]."""
    require(mode in ("linear", "cubic"), f"mode={mode}")
    if antialias:
        coordinates = (coordinates + 0.5).double() - 0.5  # ONNX Runtime rounds the pixel's centre once more
    elif mode == "linear":
        coordinates = coordinates.clamp(0, axis.length - 1)
    centres = coordinates.double()[:, None]
    stretch = max(1 / axis.scale, 1.0) if antialias else 1.0
    support = stretch * (1 if mode == "linear" else 2)
    positions = (centres - support).floor() + torch.arange(1, math.ceil(2 * support) + 1)
    distances = (positions - centres) / stretch
    weights = (1 - distances.abs()).relu() if mode == "linear" else cubic_weight(distances, cubic_coeff_a)
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < axis.length))
    if antialias or exclude_outside:
        totals = weights.sum(1, keepdim=True)
        weights = weights / totals.masked_fill(totals == 0, 1)
    if antialias:  # a tap beyond the filter must not fetch a NaN
        positions = torch.where(distances.abs() * stretch < support, positions, centres.round())
    elif mode == "linear":  # ONNX Runtime halves the last pixel's weight, and so keeps an infinity there
        weights = weights.masked_fill(centres == axis.length - 1, 0.5)
    return positions.clamp(0, axis.length - 1).long(), weights


def apply_taps(x: Tensor, dim: int, indices: Tensor, weights: Tensor) -> Tensor:
    y = x.new_zeros([len(indices) if axis == dim else size for axis, size in enumerate(x.shape)])
    for index, weight in zip(indices.to(x.device).T, weights.to(x).T, strict=True):
        y.addcmul_(_take(x, dim, index), along(weight, dim, x.ndim))
    return y


def _take(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """index_select, which is several times slower than gather along the last axis on a CPU."""
    shape = [len(indices) if axis == dim else size for axis, size in enumerate(x.shape)]
    return (
        x.gather(dim, along(indices, dim, x.ndim).expand(shape)) if dim == x.ndim - 1 else x.index_select(dim, indices)
    )


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require(mode == "nearest" or x.is_floating_point(), "interpolating integers, whose rounding is left open")
    resolved = resolve_axes(x.shape, roi, scales, sizes, axes=axes, keep_aspect_ratio_policy=keep_aspect_ratio_policy)
    shape = [axis.output for axis in resolved]
    if shape == list(x.shape) or 0 in shape:
        return x if x.numel() and 0 not in shape else x.new_empty(shape)
    changed = {dim: axis for dim, axis in enumerate(resolved) if axis.scale != 1}
    coordinates = {dim: source_coordinates(axis, coordinate_transformation_mode) for dim, axis in changed.items()}
    for dim, axis in reversed(changed.items()):
        if mode == "nearest":
            x = _take(x, dim, nearest_indices(coordinates[dim], axis, nearest_mode).to(x.device))
        elif not antialias or axis.output != axis.length:
            shaping: dict[str, Any] = {"cubic_coeff_a": cubic_coeff_a, "exclude_outside": exclude_outside}
            x = apply_taps(x, dim, *filter_taps(coordinates[dim], axis, mode=mode, antialias=antialias, **shaping))
    if coordinate_transformation_mode == CROP:
        for dim, axis in changed.items():
            outside = (coordinates[dim] < 0) | (coordinates[dim] > axis.length - 1)
            x = x.masked_fill(along(outside.to(x.device), dim, x.ndim), extrapolation_value)
    return x


def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")


class Resizing:
    """A node's options in the form of the newest opset, and the axes that it changes.

    ONNX Runtime copies where the shape stays the same, ignores the crop of an axis with scale 1, and aligns corners by
    the whole output length where the specification has a fractional one. `to_the_letter` does none of these.
    """

    def __init__(self, node: ir.Node, inputs: Sequence[Any], to_the_letter: bool = False):
        self.to_the_letter = to_the_letter
        given, helds = attributes(node), [*inputs, None]
        self.mode = given.get("mode", "nearest").removeprefix("bi")
        self.transformation = given.get("coordinate_transformation_mode", "half_pixel")
        self.nearest_mode = given.get("nearest_mode", "round_prefer_floor")
        self.filter = {name: given[name] for name in ("antialias", "cubic_coeff_a", "exclude_outside") if name in given}
        self.outside = given.get("extrapolation_value", 0.0)
        shape = inputs[0].shape
        if node.op_type == "Upsample" or node.version == 10:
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
        self.all_axes = axes
        is_copy = all(axis.output == axis.length for axis in axes) and not to_the_letter
        self.axes = {dim: axis for dim, axis in reversed([*enumerate(axes)]) if axis.scale != 1}
        if is_copy or any(axis.output == 0 for axis in axes):
            self.axes = {}

    def coordinates(self, axis: Axis) -> tuple[Tensor, Tensor]:
        """Where each output index samples, and how far off that may be."""
        coordinates = source_coordinates(axis, self.transformation)
        if self.to_the_letter and self.transformation == "align_corners" and axis.output > 1:
            coordinates = coordinates * ((axis.output - 1) / (axis.scale * axis.length - 1))
        largest = coordinates.abs() + 1
        if self.transformation in (CROP, "half_pixel_symmetric"):
            largest = largest.clamp(min=axis.length * (abs(axis.start) if self.transformation == CROP else 0.5))
        return coordinates, largest * COORDINATE

    def nearest_choices(self, axis: Axis) -> Tensor:
        """[ways, output]: the pixel that each usual way of computing the coordinate picks, ONNX Runtime's first.

        Accepting both neighbours of every whole coordinate instead would pass a half-pixel shift at scale 3.
        """
        coordinates, slack = self.coordinates(axis)
        ways = [coordinates.double()]
        if self.transformation not in _AFFINE_MODES:
            ways += [ways[0] - slack, ways[0] + slack]
        elif self.transformation == "align_corners" and axis.length == 1:
            pass  # Every coordinate is 0.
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


def _allowance(call: Call) -> Estimate:
    x, resizing = call[0], Resizing(call.node, call.helds)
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
    result = call.unrounded(levels, spread.floor() + (1 if value.ndim - 1 in resizing.axes else 2))
    result.reading = "it rounds interpolated integers to the nearest"
    result.other_reading = "it does not round interpolated integers to the nearest, which ONNX leaves open"
    return result


def _chosen_reading(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    """Where ONNX Runtime departs from the specification, a provider may follow either."""
    usual, literal = Resizing(call.node, call.helds), Resizing(call.node, call.helds, to_the_letter=True)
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
    options = [estimates[0], other]
    if check_output("", estimates[0], other.held, "").outside:
        case = "align_corners" if is_fractional else "crop" if usual.all_axes != literal.all_axes else "copy"
        ort, letter = _READINGS[case]
        options[0] = replace(options[0], reading=f"as ONNX Runtime does, it {ort}")
        other.reading = f"as the specification says, it {letter}"
    return [next((item for item in options if not check_output("", item, observed[0], "").outside), estimates[0])]


def _nearest_spread(resizing: Resizing, x: Estimate) -> tuple[Tensor | None, Tensor | None]:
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


def _interpolated_spread(call: Call, resizing: Resizing) -> Tensor:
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


def _crop_jumps(resizing: Resizing, x: Estimate, value: Tensor) -> Any:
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


def _has_discrete_step(node: ir.Node) -> bool:
    is_crop = node.attributes.get_string("coordinate_transformation_mode") == CROP
    return is_crop or node.attributes.get_string("mode", "nearest") == "nearest"


def _crossings(node: ir.Node, reference: Observed, candidate: Observed) -> Iterator[Crossings]:
    resizing, other = (Resizing(node, to_torch(list(side.inputs))) for side in (reference, candidate))
    mode = resizing.transformation
    coordinates = {
        dim: (source_coordinates(first, mode).numpy(), source_coordinates(second, mode).numpy())
        for dim, (first, second) in enumerate(zip(resizing.all_axes, other.all_axes, strict=True))
        if first.scale != 1 or second.scale != 1
    }
    lengths = reference.inputs[0].shape
    if mode == CROP:
        fill = resizing.outside
        filled = [_is_fill(side.outputs[0], fill) for side in (reference, candidate)]
        for dim, values in coordinates.items():
            last = lengths[dim] - 1
            bounds = np.where(values[0] < last / 2, 0, last)
            lines = [marks.all(axis=_other_axes(marks, dim)) for marks in filled]
            flipped = (lines[0] != lines[1]) & straddles(values, bounds, lengths[dim])
            subject = f"index {{}} of axis {dim} is filled with {fill:g} on one side: it samples at"
            yield Crossings("bounds", subject, "bound", values, bounds, flipped)
    if resizing.mode == "nearest":
        yield from _nearest_crossings(coordinates, resizing.nearest_mode.startswith("round"), reference, candidate)


def _nearest_crossings(
    coordinates: dict[int, tuple[Array, Array]], halves: bool, reference: Observed, candidate: Observed
) -> Iterator[Crossings]:
    lengths = reference.inputs[0].shape
    steps = {dim: np.floor(values[0]) + 0.5 if halves else np.rint(values[0]) for dim, values in coordinates.items()}
    suspects = {dim: straddles(values, steps[dim], lengths[dim]) for dim, values in coordinates.items()}
    if not any(marks.any() for marks in suspects.values()):
        return
    other_pixel = beyond_input_noise(reference, candidate)
    if not other_pixel.any():
        return
    for dim, values in coordinates.items():
        # A flipped column also changes an element of every row, so rows are judged on the columns beyond suspicion.
        evidence = other_pixel
        for other, marks in suspects.items():
            if other != dim and not marks.all():
                evidence = evidence.compress(~marks, axis=other)
        flipped = suspects[dim] & evidence.any(axis=_other_axes(evidence, dim))
        subject = f"index {{}} of axis {dim} takes another pixel: it samples at"
        yield Crossings("round", subject, "step at", values, steps[dim], flipped)


def _is_fill(output: Array, fill: float) -> Array:
    return np.asarray(np.isnan(widen(output)) if np.isnan(fill) else output == np.array(fill).astype(output.dtype))


def _other_axes(array: Array, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(array.ndim) if axis != dim)


def _upsample_in_triton(x: Tensor, scales: Tensor | list[float], *, mode: str = "nearest") -> Tensor:
    """ORT rounds to the nearest pixel downwards on an axis that grows, and upwards on one that shrinks."""
    from onnxval_ops.resize import resize

    mode = mode.removeprefix("bi")
    factors = scales.tolist() if isinstance(scales, Tensor) else scales
    grows, shrinks = any(factor > 1 for factor in factors), any(factor < 1 for factor in factors)
    require(mode != "nearest" or not (grows and shrinks), "nearest Resize-10 that both grows and shrinks")
    rounding = "ceil" if shrinks else "floor"
    return resize(x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


def _refit_sizes(node: onnx.NodeProto, cut: Cut) -> None:
    if name := cut.stored_input(node, 3):
        rank = max(input_ranks(node, cut.shapes)[0], 1)
        axes = attribute(node, "axes", range(len(cut.before[name])))
        cut.shrink_sizes(name, [(node.input[0], axis % rank) for axis in axes])


_TRITON_TYPES = covering(*TRITON_FLOATS, torch.uint8, torch.int8)
_UPSAMPLE = Op(
    "Upsample",
    upsample,
    since=7,
    host=(1,),
    allowance=_allowance,
    decision=Decision(partial(sampler_flips, _crossings), applies=_has_discrete_step),
    triton=Triton(_upsample_in_triton, host=(1,), types=_TRITON_TYPES, always=True),
    axes=Axes(data_inputs=1, refit=_refit_sizes),
    traits=Trait.SAMPLES,
    implied={"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
)
_RESIZE_10 = replace(_UPSAMPLE, op_type="Resize", since=10, choice=_chosen_reading)

OPS = [
    _UPSAMPLE,
    _RESIZE_10,
    replace(
        _RESIZE_10,
        since=11,
        implied={},
        semantics=resize,
        host=(1, 2, 3),
        triton=Triton("resize.resize", host=(1, 2, 3), types=_TRITON_TYPES, always=True),
    ),
]
