"""GridSample in any number of dimensions. Coordinates are float32 in ONNX Runtime's order, unless the model is float64.

As in ONNX Runtime, padding moves the indices of the taps, not the coordinate.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.ops.resize import cubic_weight
from onnxval.interpreter.ops.shapes import folded_indices
from onnxval.interpreter.table import operator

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


@operator("GridSample", since=16)
@operator("GridSample", domain="com.microsoft")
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


@operator("AffineGrid", since=20, host=(1,))
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    require(not align_corners or (size[2:] > 1).all(), "AffineGrid that aligns the corners of a single pixel")
    return torch.nn.functional.affine_grid(theta, size.tolist(), bool(align_corners))
