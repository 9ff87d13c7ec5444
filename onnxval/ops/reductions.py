"""Reductions, global pools and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.difference import is_float
from onnxval.numerics.float16 import OVERFLOWS_AT
from onnxval.ops.core.allowances import nan_input
from onnxval.ops.core.call import Call, Rule, total
from onnxval.ops.core.choices import fits
from onnxval.ops.core.cutting import WITH_SETTINGS
from onnxval.ops.core.element_types import first_float, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import ints, positive_axes, positive_axis
from onnxval.ops.core.readings import (
    int64_compared_by_halves,
    int64_through_float64,
    maximum_of_minus_infinity,
    negative_axis_of_empty,
    open_on_overflow,
)
from onnxval.ops.core.record import Op, Triton
from onnxval.ops.core.sums import sum_error, sum_over, weighted_sum


def _reduction_axes(rank: int, axes: Any = None, noop_with_empty_axes: int = 0) -> list[int]:
    """The sorted axes that a Reduce operator removes; [] where it reduces nothing."""
    return sorted(set(positive_axes(axes, rank))) or ([] if noop_with_empty_axes else list(range(rank)))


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


def _running(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        dim = positive_axis(int(axis), x.ndim)
        y = function(x.flip(dim) if reverse else x, dim, dtype=x.dtype)
        if exclusive and y.numel():
            y = y.roll(1, dim)
            y.select(dim, 0).fill_(neutral)
        return y.flip(dim) if reverse else y

    return accumulate


def _spatial_axes(x: Tensor) -> list[int]:
    require(x.ndim > 2, "global pooling with no spatial axis")
    return list(range(2, x.ndim))


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (x.abs() ** p).sum(_spatial_axes(x), keepdim=True) ** (1 / p)


def _reduced_axes(call: Call) -> list[int]:
    rank = call[0].held.ndim
    if call.node.op_type.startswith("Global"):
        return list(range(2, rank))
    axes = call.attributes.get("axes") if call.optional(1) is None else call[1].held
    return _reduction_axes(rank, axes, call.attributes.get("noop_with_empty_axes", 0))


def _of_integers(call: Call, value: Tensor) -> Estimate:
    x = call[0]
    require(x.is_exact, "an allowance through a reduction of integers")
    real = call.run(call.helds, {0: x.held.double()})[0]
    if call.node.op_type == "ReduceMean":
        real = real * math.prod(x.held.shape[axis] for axis in _reduced_axes(call))
    return open_on_overflow(call.unrounded(value), real)


def _departure(call: Call) -> str | None:
    axes = ints(call.attributes.get("axes") if call.optional(1) is None else call[1].held)
    compares = call.node.op_type in ("ReduceMax", "ReduceMin")
    return negative_axis_of_empty(call, axes) or (int64_compared_by_halves if compares else int64_through_float64)(call)


def _sum_allowance(call: Call) -> Estimate:
    x, op_type, axes = call[0], call.node.op_type, _reduced_axes(call)
    value = call.run(call.values)[0]
    if not is_float(value):
        return _of_integers(call, value)
    terms, carried = x.held.abs() if op_type == "ReduceL1" else x.held, x.allowance
    if op_type in ("ReduceSumSquare", "ReduceL2"):
        terms, carried = terms.square(), None if carried is None else carried * (2 * terms.abs() + carried)
    per_term = total([carried, terms.abs() * call.units(0, 1) if call.units(0, 1) else None])
    error = sum_error(call, terms, axes) + (0 if per_term is None else sum_over(per_term, axes))
    error = error.reshape(value.shape)
    if op_type in ("ReduceMean", "GlobalAveragePool"):
        count = math.prod(terms.shape[axis] for axis in axes)
        error /= count
        if call.arithmetic.low_precision and call.dtype == ir.DataType.FLOAT16:
            # A runtime that sums in float16, as ORT's CUDA provider does here, overflows before it divides.
            value = torch.where(value.abs() * count >= OVERFLOWS_AT, value * math.inf, value)
    elif op_type == "ReduceL2":
        error = torch.fmin(error / value, error.sqrt())
    elif op_type == "ReduceLogSum":
        error = -torch.log1p(-error / value.exp()) + call.units(12, 2)
    return call.result(value, error, call.units(6), nan_is_open=op_type == "ReduceMean" and terms.numel() == 0)


def _chosen_mean_of_nothing(call: Call, estimates: Sequence[Estimate], observed: Sequence[Any]) -> list[Estimate]:
    if call[0].held.numel() or not fits(estimates[0], observed[0]):
        return list(estimates)
    reading = f"it gives {observed[0].flatten()[0].item():g} as the mean of no elements, which ONNX leaves undefined"
    return [Estimate(observed[0], estimates[0].dtype, reading=reading)]


def _log_sum_exp_allowance(call: Call) -> Estimate:
    x, axes = call[0], _reduced_axes(call)
    require(is_float(x.held) and x.held.numel() and axes, "a log-sum-exp of integers or of nothing")
    value = call.run(call.values)[0]
    terms = (x.held - x.held.amax(axes, keepdim=True)).exp_()
    error = sum_error(call, terms, axes) / sum_over(terms, axes) + call.units(32, 4)
    if not x.is_exact:
        error = error + (x.value + x.bound()).logsumexp(axes, keepdim=True) - value.reshape(error.shape)
    return call.result(value, error.reshape(value.shape), call.units(8), nan_is_open=True)


def _product_allowance(call: Call) -> Estimate:
    x = call[0]
    if not is_float(x.held):
        return _of_integers(call, call.run(call.helds)[0])
    require(x.spread is None and not x.floor, "an allowance through a product")
    factors = math.prod(x.held.shape[axis] for axis in _reduced_axes(call))
    return call.result(call.run(call.values)[0], relative=math.expm1(factors * (x.relative + call.units(2, 1))))


def _extreme_allowance(call: Call) -> Estimate:
    x, axes = call[0], _reduced_axes(call)
    value, spread = call.run(call.helds)[0], x.spread
    if spread is not None:
        spread = (spread.amax(axes) if axes else spread).reshape(value.shape)
    return call.unrounded(value, spread, relative=x.relative, floor=x.floor, nan_is_open=True)


def _running_sum_allowance(call: Call) -> Estimate:
    return weighted_sum(call, call[0].held.shape[int(call[1].held)])


def _global_pool_in_triton(kind: str, x: Tensor) -> Tensor:
    from onnxval_ops.reduce import reduce

    return reduce(kind, x, range(2, x.ndim))


def _reduce_in_triton(
    kind: str, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    from onnxval_ops.reduce import reduce

    return reduce(kind, x, _reduction_axes(x.ndim, axes, noop_with_empty_axes), keepdims=bool(keepdims))


def _reduction(
    op_type: str,
    function: Callable[[Tensor, list[int]], Tensor],
    formula: str,
    allowance: Rule = _sum_allowance,
    **fields: Any,
) -> Op:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = _reduction_axes(x.ndim, axes, noop_with_empty_axes)
        # With nothing to reduce, the steps before and after the sum still apply.
        y = (function(x, chosen) if chosen else function(x[None], [0])).to(x.dtype)
        return y.reshape([1 if axis in chosen else size for axis, size in enumerate(x.shape)]) if keepdims else y

    triton = Triton(partial(_reduce_in_triton, formula), host=(1,), types=first_float)
    return Op(
        op_type,
        reduce,
        host=(1,),
        allowance=allowance,
        departure=_departure,
        triton=triton,
        axes=WITH_SETTINGS,
        **fields,
    )


OPS = [
    _reduction("ReduceSum", torch.sum, "sum"),
    _reduction("ReduceMean", _mean, "mean", choice=_chosen_mean_of_nothing),
    _reduction("ReduceL1", lambda x, axes: x.abs().sum(axes), "l1"),
    _reduction("ReduceL2", lambda x, axes: _real(x).square().sum(axes).sqrt(), "l2"),
    _reduction("ReduceSumSquare", lambda x, axes: x.square().sum(axes), "sum_square"),
    _reduction("ReduceLogSum", lambda x, axes: _real(x).sum(axes).log(), "log_sum"),
    _reduction("ReduceLogSumExp", lambda x, axes: _real(x).logsumexp(axes), "log_sum_exp", _log_sum_exp_allowance),
    _reduction("ReduceProd", _product, "prod", _product_allowance),
    _reduction("ReduceMax", partial(_extreme, largest=True), "max", _extreme_allowance, undefined=nan_input),
    _reduction("ReduceMin", partial(_extreme, largest=False), "min", _extreme_allowance, undefined=nan_input),
    Op(
        "GlobalAveragePool",
        global_average_pool,
        allowance=_sum_allowance,
        triton=Triton(partial(_global_pool_in_triton, "mean")),
    ),
    Op(
        "GlobalMaxPool",
        global_max_pool,
        allowance=_extreme_allowance,
        undefined=nan_input,
        departure=maximum_of_minus_infinity,
        triton=Triton(partial(_global_pool_in_triton, "max")),
    ),
    Op("GlobalLpPool", global_lp_pool, since=2),
    Op("CumSum", _running(torch.cumsum, 0), since=11, host=(1,), allowance=_running_sum_allowance),
    Op("CumProd", _running(torch.cumprod, 1), since=26, host=(1,)),
]
