"""Reductions, running totals and selection by rank. Among equals the lowest index wins."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import indexed, require
from onnxval.interpreter.geometry import positive_axis, reduction_axes
from onnxval.interpreter.table import operator


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes)
    return x.sum(axes).div(max(math.prod(x.shape[axis] for axis in axes), 1), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis)
    return x


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.dtype == torch.bool:
        return x.any(axes) if largest else x.all(axes)
    if x.numel():
        return x.amax(axes) if largest else x.amin(axes)
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return torch.full_like(x.sum(axes), low if largest else high)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceSum": torch.sum,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceL1": lambda x, axes: x.abs().sum(axes),
    "ReduceL2": lambda x, axes: _real(x).square().sum(axes).sqrt(),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes),
    "ReduceLogSum": lambda x, axes: _real(x).sum(axes).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes),
}


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = reduction_axes(x.ndim, axes, noop_with_empty_axes)
        # With nothing to reduce, the steps before and after the sum still apply.
        y = (function(x, chosen) if chosen else function(x[None], [0])).to(x.dtype)
        return y.reshape([1 if axis in chosen else size for axis, size in enumerate(x.shape)]) if keepdims else y

    return reduce


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        dim = positive_axis(int(axis), x.ndim)
        y = function(x.flip(dim) if reverse else x, dim, dtype=x.dtype)
        if exclusive and y.numel():
            y = y.roll(1, dim)
            y.select(dim, 0).fill_(neutral)
        return y.flip(dim) if reverse else y

    return accumulate


for _name, _function in _REDUCTIONS.items():
    operator(_name, host=(1,))(_reduction(_function))
operator("ArgMax", types=indexed)(_position(torch.argmax))
operator("ArgMin", types=indexed)(_position(torch.argmin))
operator("CumSum", since=11, host=(1,))(_running(torch.cumsum, 0))
operator("CumProd", since=26, host=(1,))(_running(torch.cumprod, 1))


@operator("TopK", host=(1,), types=indexed)
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Always sorted, which is one of the orders that sorted=0 permits."""
    if not 0 <= int(k) <= x.shape[axis]:
        raise ValueError(f"k is {int(k)}, but axis {axis} has {x.shape[axis]} elements")
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, int(k)).contiguous(), indices.narrow(axis, 0, int(k)).contiguous()


@operator("NonZero", since=9, types=indexed)
def non_zero(x: Tensor) -> Tensor:
    require(x.ndim, "NonZero of a scalar, on whose shape implementations disagree")
    return x.nonzero().T
