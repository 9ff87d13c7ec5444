"""The operators of the `onnxval` domain. Their coordinates are float32 by definition, whatever the samples' type.

A kernel may order or fuse the steps that give a coordinate as it likes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.load.model import CUSTOM_DOMAIN
from onnxval.ops.core.allowances import stepped
from onnxval.ops.core.call import Call, distance, sensitivity, total
from onnxval.ops.core.cutting import PER_CHANNEL
from onnxval.ops.core.element_types import require, tensors_only, widen
from onnxval.ops.core.estimates import UNIT, Estimate
from onnxval.ops.core.geometry import folded_indices
from onnxval.ops.core.record import Op, Triton

_FAR = 2.0**24
_FOLDS = {"constant": "edge", "replicate": "edge", "wrap": "wrap", "reflect": "symmetric", "reflect101": "reflect"}
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "lanczos4": 8}
_COORDINATE_ERROR = 4 * UNIT
_BLEND_ERROR = 16 * UNIT
# A weight near 0 is a difference of terms near 1, so every tap counts with at least this weight.
_LEAST_WEIGHT = 1 / 8
# Near the horizon a coordinate is less certain than this, in pixels, and nothing is known of the sample.
_LOST = 1 / 4


def present(tensor: Tensor | None) -> Tensor | None:
    """An ONNX function has no optional inputs: an empty tensor stands for an absent one."""
    return tensor if tensor is not None and tensor.numel() else None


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
    require(border in _FOLDS, f"the border {border!r}")
    positions = folded_indices(wanted, extent, _FOLDS[border])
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


def _require_float32_definition(call: Call) -> None:
    require(all(item.dtype != ir.DataType.DOUBLE for item in call.given), f"{call.node.op_type} of float64")


def _instance_norm_allowance(call: Call) -> list[Estimate]:
    """x − mean comes first, so a large mean earns no allowance; only the last addition can cancel."""
    _require_float32_definition(call)
    values = call.values
    value = call.run(values)[0]
    beta = present(values[4]) if len(values) > 4 else None
    cancelled = None if beta is None else beta.abs().reshape(-1, *[1] * (value.ndim - 2)) * _BLEND_ERROR
    y = call.result(value, total([cancelled, sensitivity(call, value)]), _BLEND_ERROR)
    return [y, replace(call[1]), replace(call[2])]


class _Warp:
    """One call's samples, as NHWC in float64, at any coordinates."""

    def __init__(self, call: Call):
        self.options, index = call.attributes, call.optional(2)
        self.images = self.interleaved(call[0].held) - self.options["zero_point"]
        self._sources = warp_sources(self.images, call[1].held, index.held if index else None)

    def interleaved(self, images: Tensor) -> Tensor:
        return permuted(images, self.options["layout"], "NHWC").double()

    def sample(self, x: Tensor, y: Tensor) -> Tensor:
        return blend_taps(self.images, self._sources, *self._taps(x, y), self.options["border_value"])

    def weigh(self, sizes: Tensor, outside: float, x: Tensor, y: Tensor, least: float) -> Tensor:
        """The sum over the taps of `sizes`, with the weights' magnitudes."""
        down, across = (replace(taps, weights=taps.weights.abs() + least) for taps in self._taps(x, y))
        return blend_taps(sizes, self._sources, down, across, outside)

    def _taps(self, x: Tensor, y: Tensor) -> tuple[Taps, Taps]:
        return warp_taps(self.images, x, y, self.options["interpolation"], self.options["border"])


def _warp_allowance(call: Call) -> Estimate:
    _require_float32_definition(call)
    require(all(item.is_exact for item in call.given[1:]), "a warp whose matrices or index are not known exactly")
    images, warp, options = call[0], _Warp(call), call.attributes
    projected, terms = (project(matrices, options["size"]) for matrices in (call[1].held, call[1].held.abs()))
    x, y = coordinates = projected[:2] / projected[2]
    slack = (terms[:2] + coordinates.abs() * terms[2]).double() * _COORDINATE_ERROR / projected[2].abs()

    value = warp.sample(x, y)
    corners = (warp.sample(x + a * slack[0], y + b * slack[1]) for a, b in itertools.product((-1, 1), repeat=2))
    spread = torch.stack([distance(corner, value) for corner in corners]).amax(0)
    spread.masked_fill_(~(slack.amax(0) < _LOST)[..., None], torch.inf)
    is_nearest = options["interpolation"] == "nearest"
    ties = permuted(spread > 0, "NHWC", options["layout"]).contiguous() if is_nearest else None
    if not is_nearest:
        spread += warp.weigh(warp.images.abs(), abs(options["border_value"]), x, y, _LEAST_WEIGHT) * _BLEND_ERROR
    if not images.is_exact:
        carried = warp.interleaved(images.bound())
        if is_nearest:
            # The other side of a tie is a pixel with an allowance of its own.
            spread = spread.where(spread == 0, spread + carried.max())
        spread += warp.weigh(carried, 0, x, y, 0)

    value, spread = (permuted(part, "NHWC", options["layout"]).contiguous() for part in (value, spread))
    if images.held.is_floating_point():
        # Spread and error are rounded apart, so a jump across a tie could exceed its own allowance by a rounding.
        return call.result(value, spread * (1 + _BLEND_ERROR), ties=ties)
    return stepped(call, lambda moved: to_levels(moved, options["zero_point"], images.held.dtype), value, spread)


def _preprocess_allowance(call: Call) -> Estimate:
    _require_float32_definition(call)
    images, options = call[0], call.attributes
    geometry = options["size"], options["resize"], options["channels"]
    levels = resized_levels(images.held, *geometry, options["pad"], torch.float64)
    value = normalised(levels, options["divisor"], options["mean"], options["std"])

    # A coordinate's error moves a sample by at most that much of the range of the pixels round it.
    planes = permuted(images.held, "NHWC", "NCHW").float()
    ranges = torch.max_pool2d(planes, 3, 1, 1) + torch.max_pool2d(-planes, 3, 1, 1)
    rows, columns = (torch.arange(2, side + 2, device=planes.device) for side in planes.shape[2:])
    moves = permuted(ranges * ((rows[:, None] + columns) * _COORDINATE_ERROR), "NCHW", "NHWC") + images.bound()
    spread = resized_levels(moves, *geometry, [0.0] * 3, torch.float64) + levels.abs() * _BLEND_ERROR
    rounded_means = [-abs(mean) * _BLEND_ERROR for mean in options["mean"]]
    spread = normalised(spread, abs(options["divisor"]), rounded_means, [abs(std) for std in options["std"]])
    return call.result(value, spread, dtype=ir.DataType.FLOAT)


def _instance_norm_in_triton(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    from onnxval_ops.instance_norm_infer import instance_norm_infer

    inputs = (x, mean, variance, present(gamma), present(beta))
    require(all(value is None or value.dtype in (torch.float32, torch.float16) for value in inputs), "this type")
    return instance_norm_infer(*inputs, **attributes)


def _warp_in_triton(images: Tensor, matrices: Tensor, index: Tensor | None = None, **attributes: Any) -> Tensor:
    from onnxval_ops.warp_perspective import warp_perspective

    require(images.dtype in (torch.float32, torch.uint8, torch.int8), f"images of {images.dtype}")
    if present(index) is None:
        return warp_perspective(images[: len(matrices)], matrices, **attributes)
    return warp_perspective(images, matrices, index, **attributes)


def _preprocess_in_triton(images: Tensor, **attributes: Any) -> Tensor:
    from onnxval_ops.preprocess import preprocess

    require(images.dtype == torch.uint8, f"images of {images.dtype}")
    return preprocess(images, **attributes)


_custom = partial(Op, domain=CUSTOM_DOMAIN, types=tensors_only)
_kernel = partial(Triton, types=tensors_only, always=True)

OPS = [
    _custom(
        "InstanceNormInfer",
        instance_norm_infer,
        allowance=_instance_norm_allowance,
        triton=_kernel(_instance_norm_in_triton),
        axes=PER_CHANNEL,
    ),
    _custom("WarpPerspective", warp_perspective, allowance=_warp_allowance, triton=_kernel(_warp_in_triton)),
    _custom("Preprocess", preprocess, allowance=_preprocess_allowance, triton=_kernel(_preprocess_in_triton)),
]
