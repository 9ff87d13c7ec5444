"""GridSample in any number of dimensions. Coordinates are float32 in ONNX Runtime's order, unless the model is float64.

As in ONNX Runtime, padding moves the indices of the taps, not the coordinate.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.margins import widen
from onnxval.ops.core.call import Call, distance
from onnxval.ops.core.cutting import Axes, input_ranks
from onnxval.ops.core.decision import Decision, Observed
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import folded_indices
from onnxval.ops.core.record import MICROSOFT, Op, Trait, Triton
from onnxval.ops.core.sampling import (
    COORDINATE,
    CUBIC_WEIGHT_UNITS,
    Crossings,
    beyond_input_noise,
    blend_unit,
    cubic_weight,
    nearby_maximum,
    reduced_unit,
    sampler_flips,
    straddles,
)

_MODES = {"bilinear": "linear", "linear": "linear", "bicubic": "cubic", "cubic": "cubic", "nearest": "nearest"}
_FARTHEST = 2.0**62


def source_coordinates(grid: Tensor, length: int, align_corners: int = 0, dtype: torch.dtype = torch.float32) -> Tensor:
    """Pixel coordinates along one axis, from that axis's component of the grid (the grid lists the last axis first)."""
    shifted = grid.to(dtype) + 1
    return shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2


def _taps(coordinates: Tensor, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The index, perhaps outside the image, and the weight of each tap along one axis."""
    low = coordinates.round() if mode == "nearest" else coordinates.floor()
    index, fraction = low.nan_to_num().clamp(-_FARTHEST, _FARTHEST).long(), coordinates - low
    if mode == "nearest":
        return [(index, torch.ones_like(fraction))]
    if mode == "linear":
        return [(index, 1 - fraction), (index + 1, fraction)]
    return [(index + offset, cubic_weight(fraction - offset, -0.75)) for offset in (-1, 0, 1, 2)]


def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
    native: bool = False,
) -> Tensor:
    folds = {"zeros": "edge", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    require(mode in _MODES and padding_mode in folds, f"mode={mode} with padding_mode={padding_mode}")
    require(x.is_floating_point() and all(x.shape[2:]), "GridSample of integers or of an empty image")
    lengths, points = x.shape[2:], grid.flatten(1, -2)[:, None]
    axes = []
    for length, component in zip(lengths, reversed(points.unbind(-1)), strict=True):
        coordinates = source_coordinates(component, length, align_corners, grid.dtype if native else torch.float32)
        axes.append(_taps(coordinates.to(torch.promote_types(coordinates.dtype, x.dtype)), _MODES[mode]))
    pixels, y = x.flatten(2), x.new_zeros(*x.shape[:2], points.shape[2])
    for taps in itertools.product(*axes):
        offsets, outside = torch.zeros_like(taps[0][0]), torch.zeros_like(taps[0][0], dtype=torch.bool)
        for length, (index, _) in zip(lengths, taps, strict=True):
            inside = folded_indices(index, length, folds[padding_mode])
            offsets, outside = offsets * length + inside, outside | (inside != index)
        values = pixels.gather(2, offsets.expand_as(y))
        if padding_mode == "zeros":
            values.masked_fill_(outside, 0)
        y.addcmul_(values, torch.as_tensor(math.prod(weight for _, weight in taps), dtype=x.dtype))
    return y.reshape(*x.shape[:2], *grid.shape[1:-1])


def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    require(not align_corners or (size[2:] > 1).all(), "AffineGrid that aligns the corners of a single pixel")
    return torch.nn.functional.affine_grid(theta, size.tolist(), bool(align_corners))


def _allowance(call: Call) -> Estimate:
    x, grid = call[0], call[1]
    mode, axes = call.attributes.get("mode", "linear"), list(range(2, x.held.ndim))
    value = call.run(call.values)[0]
    nudge = grid.held.abs().add_(1).mul_(2 * COORDINATE + 4 * reduced_unit(call)).add_(grid.bound())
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
    nearest = call.inner(call.op, x, grid, mode="nearest", padding_mode=padding, align_corners=aligned)
    return call.result(value, moves + nearest.run([errors, grid.held])[0], nan_is_open=True)


def _cubic_border(call: Call) -> str | None:
    """onnx.reference moves the coordinate to the border; ONNX Runtime and PyTorch move each tap."""
    if "cubic" not in call.attributes.get("mode", "") or call.attributes.get("padding_mode") != "border":
        return None
    for length, component in zip(call[0].held.shape[2:], reversed(call[1].held.unbind(-1)), strict=True):
        coordinates = source_coordinates(component, length, call.attributes.get("align_corners", 0))
        if ((coordinates < 0) | (coordinates > length - 1)).any():
            return "cubic sampling beyond the border"
    return None


def _crossings(node: ir.Node, reference: Observed, candidate: Observed) -> Iterator[Crossings]:
    aligned = node.attributes.get_int("align_corners", 0)
    other_pixel = beyond_input_noise(reference, candidate).any(axis=1)
    point = ", ".join(["{}"] * other_pixel.ndim)
    for component, length in enumerate(reversed(reference.inputs[0].shape[2:])):
        first, second = (
            source_coordinates(torch.tensor(widen(side.inputs[1][..., component])), length, aligned).numpy()
            for side in (reference, candidate)
        )
        steps = np.floor(first) + 0.5
        flipped = other_pixel & straddles((first, second), steps, length)
        subject = f"point [{point}] takes another pixel: its coordinate {component} is"
        yield Crossings("round", subject, "step at", (first, second), steps, flipped)


def _opset_16_in_triton(x: Tensor, grid: Tensor, *, mode: str = "bilinear", **attributes: Any) -> Tensor:
    from onnxval_ops.grid_sample import grid_sample

    return grid_sample(x, grid, mode=mode.removeprefix("bi"), **attributes)


_GRID_SAMPLE = Op(
    "GridSample",
    grid_sample,
    allowance=_allowance,
    undefined=_cubic_border,
    decision=Decision(
        partial(sampler_flips, _crossings), applies=lambda node: node.attributes.get_string("mode") == "nearest"
    ),
    axes=Axes(lambda node, shapes: "ncabd"[: input_ranks(node, shapes)[0]] + ",n*->nc*"),
    traits=Trait.SAMPLES,
)

OPS = [
    replace(_GRID_SAMPLE, domain=MICROSOFT),
    replace(_GRID_SAMPLE, since=16, triton=Triton(_opset_16_in_triton, always=True)),
    replace(_GRID_SAMPLE, since=20, triton=Triton("grid_sample.grid_sample", always=True)),
    Op("AffineGrid", affine_grid, since=20, host=(1,)),
]
