"""Normalisation. Variances take two passes, so that a large mean does not cancel them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require, tensors_only, widen
from onnxval.interpreter.geometry import along, pad_ends, positive_axis
from onnxval.interpreter.table import operator

# The float32 nearest to 1e-5, 0.9 and 1e-4.
EPSILON = 9.999999747378752e-06
_MOMENTUM = 0.8999999761581421
_LRN_ALPHA = 9.999999747378752e-05


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, with the axes kept."""
    mean = x.mean(list(axes), keepdim=True)
    return mean, (x - mean).square_().mean(list(axes), keepdim=True)


def _standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    mean, variance = moments(x, axes)
    return (x - mean).div_((variance + epsilon).sqrt())


def _trailing_axes(x: Tensor, axis: int) -> list[int]:
    return list(range(positive_axis(axis, x.ndim), x.ndim))


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    running = []
    if training_mode:
        measured = [moment.reshape(-1) for moment in moments(x, [0, *range(2, x.ndim)])]
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), measured, strict=True)]
        mean, variance = measured
    gain, bias, mean = (
        along(values, min(1, x.ndim - 1), x.ndim) if spatial else values
        for values in (scale / (variance + epsilon).sqrt(), bias, mean)
    )
    return (x - mean).mul_(gain).add_(bias).to(x.dtype), *running


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    require(x.ndim > 2, "InstanceNormalization with no spatial axis")
    return _standardised(x, range(2, x.ndim), epsilon).mul_(along(scale, 1, x.ndim)).add_(along(bias, 1, x.ndim))


@operator("GroupNormalization", since=18)
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    opset: int = 21,
) -> Tensor:
    if opset < 21:  # one scale and bias for each group
        scale, bias = (values.repeat_interleave(x.shape[1] // num_groups) for values in (scale, bias))
    y = _standardised(x.unflatten(1, (num_groups, -1)), range(2, x.ndim + 1), epsilon).flatten(1, 2)
    return y * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("LayerNormalization", types=tensors_only)  # ONNX Runtime had it before opset 17
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    native: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    require(stash_type == 1, f"stash_type={stash_type}")
    wide = widen(x)
    mean, variance = moments(wide, _trailing_axes(x, axis))
    deviation = (variance + epsilon).sqrt()
    y = (wide - mean).div_(deviation) * scale
    stash = torch.float32 if native else wide.dtype
    return (y if bias is None else y + bias).to(x.dtype), mean.to(stash), deviation.reciprocal().to(stash)


@operator("RMSNormalization", since=23, types=tensors_only)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    wide = widen(x)
    root_mean_square = (wide.square().mean(_trailing_axes(x, axis), keepdim=True) + epsilon).sqrt()
    return (wide / root_mean_square * scale).to(scale.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    require(axes, "MeanVarianceNormalization with an empty list of axes")
    mean, variance = moments(x, axes)
    return (x - mean) / (variance.sqrt() + 1e-9)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p={p}")
    norm = x.abs().sum(axis, keepdim=True) if p == 1 else x.square().sum(axis, keepdim=True).sqrt()
    return torch.where(norm == 0, 0, x / norm)


@operator("LRN")
def lrn(x: Tensor, *, size: int, alpha: float = _LRN_ALPHA, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = pad_ends(x.square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    return x / (bias + alpha / size * squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)) ** beta
