"""Pooling, one spatial axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import Window, along, window
from onnxval.interpreter.table import operator


def pool_window(x: Tensor, kernel_shape: Sequence[int], **placing: Any) -> Window:
    unknown = placing.keys() - {"auto_pad", "pads", "strides", "dilations", "ceil_mode"}
    require(not unknown, f"pooling with the attributes {sorted(unknown)}")
    return window(x.shape[2:], kernel_shape, **placing)


def lowest(dtype: torch.dtype) -> float | int:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _pooled(x: Tensor, sliding: Window, neutral: float, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    y = sliding.pad(x, neutral)
    for axis, (size, count) in enumerate(zip(sliding.kernel, sliding.output, strict=True)):
        before = (slice(None),) * (2 + axis)
        y = functools.reduce(combine, [y[(*before, sliding.tap(axis, offset, count))] for offset in range(size)])
    return y


@operator("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, output_count: int = 1, **placing: Any
) -> Tensor | tuple[Tensor, Tensor]:
    sliding = pool_window(x, kernel_shape, **placing)
    y = _pooled(x, sliding, lowest(x.dtype), torch.maximum)
    if output_count == 1:
        return y
    positions = torch.arange(x.numel(), device=x.device)
    if storage_order:
        positions = positions.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    values, positions = sliding.pad(x), sliding.pad(positions.reshape(x.shape), -1)
    indices = torch.full_like(y, -1, dtype=torch.int64)
    for tap in sliding.taps(sliding.output):
        indices = torch.where((indices < 0) & ((values[tap] == y) | values[tap].isnan()), positions[tap], indices)
    return y, indices


def average_divisors(lengths: Sequence[int], sliding: Window, count_include_pad: int) -> Tensor:
    """How many elements each window averages. What ceil_mode adds beyond the padding never counts."""
    divisors = torch.tensor(1)
    for axis, length in enumerate(lengths):
        starts = torch.arange(sliding.output[axis]) * sliding.strides[axis] - sliding.begin[axis]
        positions = starts[:, None] + torch.arange(sliding.kernel[axis]) * sliding.dilations[axis]
        counted = (
            positions < length + sliding.end[axis] if count_include_pad else (positions >= 0) & (positions < length)
        )
        divisors = divisors * along(counted.sum(1), axis, len(lengths))
    return divisors


@operator("AveragePool")
def average_pool(x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **placing: Any) -> Tensor:
    sliding = pool_window(x, kernel_shape, **placing)
    return _pooled(x, sliding, 0, torch.add) / average_divisors(x.shape[2:], sliding, count_include_pad).to(x)


@operator("LpPool", since=2)
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **placing: Any) -> Tensor:
    return _pooled(x.abs() ** p, pool_window(x, kernel_shape, **placing), 0, torch.add) ** (1 / p)


def _spatial_axes(x: Tensor) -> list[int]:
    require(x.ndim > 2, "global pooling with no spatial axis")
    return list(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


@operator("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (x.abs() ** p).sum(_spatial_axes(x), keepdim=True) ** (1 / p)
