"""Resize and Upsample, one axis after another.

Coordinates are float32, in ONNX Runtime's order of operations, whatever the data's type: their rounding moves a result
more than a small fault would. As in ONNX Runtime, and unlike the specification, an axis with scale 1 ignores its crop,
equal shapes give a copy (with antialias, equal lengths on one axis do), a crop does not change the output's size, and
align_corners uses the whole output length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import along, ints, positive_axes
from onnxval.interpreter.table import operator

NEAREST_TIE = 1e-6
CROP = "tf_crop_and_resize"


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
        offset = length / 2 * (1 - output / (scale * length))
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


def cubic_weight(distance: Tensor, a: float) -> Tensor:
    u = distance.abs()
    return torch.where(
        u <= 1, ((a + 2) * u - (a + 3)) * u * u + 1, (((a * u - 5 * a) * u + 8 * a) * u - 4 * a) * (u < 2)
    )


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


@operator("Resize", since=11, host=(1, 2, 3))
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


@operator("Upsample", since=7, host=(1,))
@operator("Resize", since=10, host=(1,))
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple")
