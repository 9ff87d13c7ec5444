"""The operators of the `onnxval` domain. Their coordinates are float32 by definition, whatever the samples' type."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require, tensors_only, widen
from onnxval.interpreter.table import operator
from onnxval.load.model import CUSTOM_DOMAIN

_FAR = 2.0**24
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "lanczos4": 8}


def present(tensor: Tensor | None) -> Tensor | None:
    """An ONNX function has no optional inputs: an empty tensor stands for an absent one."""
    return tensor if tensor is not None and tensor.numel() else None


@operator("InstanceNormInfer", domain=CUSTOM_DOMAIN, types=tensors_only)
def instance_norm_infer(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gamma, beta = present(gamma), present(beta)
    planes = (*x.shape[:2], *[1] * (x.ndim - 2))
    centred = widen(x) - widen(mean).reshape(planes)
    deviation = (widen(variance) + epsilon).sqrt()
    if gamma is None and beta is None:
        y = centred / deviation.reshape(planes)
    elif gamma is None or beta is None:
        raise ValueError("give gamma and beta together, or neither")
    else:
        y = centred * (widen(gamma) / deviation).reshape(planes) + widen(beta).reshape(planes[1:])
    return y.to(x.dtype), mean.clone(), variance.clone()


@dataclass
class Taps:
    """What each output pixel reads along one axis; every field is [taps, M, height, width]."""

    positions: Tensor
    kept: Tensor
    weights: Tensor


def project(matrices: Tensor, size: Sequence[int]) -> Tensor:
    """matrix·(x, y, 1) for every output pixel, as [3, M, height, width]."""
    entries = matrices.float().permute(2, 1, 0)[..., None, None]
    rows, columns = (torch.arange(side, dtype=torch.float32, device=matrices.device) for side in size)
    return (entries[0] * columns + entries[1] * rows[:, None]) + entries[2]


def warp_taps(images: Tensor, x: Tensor, y: Tensor, interpolation: str, border: str) -> tuple[Taps, Taps]:
    """The taps down the rows and along the columns of NHWC `images`, for samples at these coordinates."""
    require(interpolation in _TAPS, f"the interpolation {interpolation!r}")
    return (
        _axis_taps(y, images.shape[1], _TAPS[interpolation], border, images.dtype),
        _axis_taps(x, images.shape[2], _TAPS[interpolation], border, images.dtype),
    )


def _axis_taps(coordinates: Tensor, extent: int, count: int, border: str, dtype: torch.dtype) -> Taps:
    coordinates = coordinates.nan_to_num(-_FAR).clamp(-_FAR, _FAR)
    if count == 1:
        wanted = coordinates.round().long()[None]
        weights = torch.ones_like(wanted, dtype=dtype)
    else:
        offsets = torch.arange(1 - count // 2, 1 + count // 2, device=coordinates.device).reshape(-1, 1, 1, 1)
        wanted = coordinates.floor().long() + offsets
        weights = _weights(((coordinates - coordinates.floor()).to(dtype) - offsets).abs())
    positions = _within(wanted, extent, border)
    return Taps(positions, (positions == wanted) | (border != "constant"), weights)


def _weights(distance: Tensor) -> Tensor:
    if len(distance) == 2:
        return 1 - distance
    if len(distance) == 4:
        a = -0.75
        inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        return torch.where(distance <= 1, inner, a * (distance - 1) * (distance - 2) ** 2)
    window = distance.sinc() * (distance / 4).sinc()
    return window / window.sum(0)


def _within(wanted: Tensor, extent: int, border: str) -> Tensor:
    if border == "reflect":
        return torch.minimum(wanted % (2 * extent), (-1 - wanted) % (2 * extent))
    if border == "reflect101":
        period = max(2 * extent - 2, 1)
        return torch.minimum(wanted % period, -wanted % period)
    require(border in ("wrap", "replicate", "constant"), f"the border {border!r}")
    return wanted % extent if border == "wrap" else wanted.clamp(0, extent - 1)


def blend_taps(images: Tensor, sources: Tensor, down: Taps, across: Taps, outside: float) -> Tensor:
    """The weighted sum over the taps of NHWC `images`, as NHWC. A tap that is not kept counts as `outside`."""
    total = images.new_zeros(*down.positions.shape[1:], images.shape[3])
    for row, row_kept, row_weight in zip(down.positions, down.kept, down.weights, strict=True):
        for column, kept, weight in zip(across.positions, across.kept, across.weights, strict=True):
            samples = images[sources[:, None, None], row, column].where((row_kept & kept)[..., None], outside)
            total += (row_weight * weight)[..., None] * samples
    return total


def warp_sources(images: Tensor, matrices: Tensor, index: Tensor | None) -> Tensor:
    """The image that each matrix reads."""
    index = present(index)
    sources = torch.arange(len(matrices), device=matrices.device) if index is None else index.long()
    if ((sources < 0) | (sources >= len(images))).any():
        raise IndexError(f"a matrix reads an image outside [0, {len(images)})")
    return sources


def permuted(images: Tensor, layout: str, to: str) -> Tensor:
    return images.permute([layout.index(axis) for axis in to])


def to_levels(blended: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    return (blended.round() + zero_point).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("WarpPerspective", domain=CUSTOM_DOMAIN, types=tensors_only)
def warp_perspective(
    images: Tensor,
    matrices: Tensor,
    index: Tensor | None = None,
    *,
    size: Sequence[int],
    interpolation: str,
    border: str,
    border_value: float,
    layout: str,
    zero_point: int,
) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    samples = permuted(images, layout, "NHWC").to(dtype) - zero_point
    x, y, depth = project(matrices, size)
    taps = warp_taps(samples, x / depth, y / depth, interpolation, border)
    blended = blend_taps(samples, warp_sources(images, matrices, index), *taps, border_value)
    warped = blended.to(images.dtype) if images.is_floating_point() else to_levels(blended, zero_point, images.dtype)
    return permuted(warped, "NHWC", layout).contiguous()


def resized_levels(
    images: Tensor, size: Sequence[int], resize: str, channels: str, pad: Sequence[float], dtype: torch.dtype
) -> Tensor:
    """Preprocess before it normalises: NCHW, in 8-bit levels."""
    require(resize in ("stretch", "letterbox") and channels in ("rgb", "bgr"), f"{resize!r} with {channels!r}")
    levels = permuted(images.flip(3) if channels == "bgr" else images, "NHWC", "NCHW").to(dtype)
    ratio = min(side / extent for side, extent in zip(size, levels.shape[2:], strict=True))
    for axis in (3, 2):
        content = size[axis - 2] if resize == "stretch" else max(round(levels.shape[axis] * ratio), 1)
        levels = _resize_axis(levels, axis, content)
    canvas = levels.new_tensor(pad).reshape(3, 1, 1).repeat(len(images), 1, *size)
    (height, width), top, left = levels.shape[2:], (size[0] - levels.shape[2]) // 2, (size[1] - levels.shape[3]) // 2
    canvas[..., top : top + height, left : left + width] = levels
    return canvas


def _resize_axis(levels: Tensor, axis: int, content: int) -> Tensor:
    # On the host, because torch's CUDA kernels divide by a scalar through its reciprocal.
    extent = levels.shape[axis]
    scale = torch.tensor(content / extent, dtype=torch.float32)
    coordinates = ((torch.arange(content, dtype=torch.float32) + 0.5) / scale - 0.5).clamp(0, extent - 1)
    coordinates = coordinates.to(levels.device)
    low, high = (levels.index_select(axis, end.long()) for end in (coordinates.floor(), coordinates.ceil()))
    return low + coordinates.frac().reshape(-1, *[1] * (3 - axis)) * (high - low)


def normalised(levels: Tensor, divisor: float, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    by, centre, spread = (levels.new_tensor(value).reshape(-1, 1, 1) for value in (divisor, mean, std))
    return (levels / by - centre) / spread


@operator("Preprocess", domain=CUSTOM_DOMAIN, types=tensors_only)
def preprocess(
    images: Tensor,
    *,
    size: Sequence[int],
    resize: str,
    channels: str,
    divisor: float,
    mean: Sequence[float],
    std: Sequence[float],
    pad: Sequence[float],
) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    return normalised(resized_levels(images, size, resize, channels, pad, dtype), divisor, mean, std)
