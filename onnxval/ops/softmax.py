"""Softmax and LogSoftmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from onnxval.ops.core.call import Call, total
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import positive_axis
from onnxval.ops.core.record import Op, Triton
from onnxval.ops.core.sums import SHORT_SUM, drift_units, random_units, sum_error, sum_over

# Softmax's tail is judged absolutely. Above this floor, exponents stay under 28, each unit of which costs 4.
_SOFTMAX_FLOOR = 2.0**-40
_SOFTMAX_UNITS = 16 + 4 * 28


def _layout(shape: Sequence[int], axis: int | None, opset: int) -> tuple[tuple[int, ...], int]:
    """The shape in which Softmax and its relatives see their input, and the axis there: a matrix before opset 13."""
    if opset >= 13:
        return tuple(shape), positive_axis(-1 if axis is None else axis, len(shape))
    first = positive_axis(1 if axis is None else axis, len(shape))
    return (math.prod(shape[:first]), math.prod(shape[first:])), 1


def over_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int | None, opset: int) -> Tensor:
    shape, axis = _layout(x.shape, axis, opset)
    return function(x.reshape(shape), axis).reshape(x.shape) if x.numel() else x


def softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    return over_rows(torch.softmax, x, axis, opset)


def log_softmax(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
    def logarithms(rows: Tensor, axis: int) -> Tensor:
        peak, place = rows.max(axis, keepdim=True)
        shifted = rows - peak
        # The peak's term, 1, stays out of the sum, where it would absorb the small ones.
        others = shifted.exp().scatter_add_(axis, place, torch.full_like(peak, -1)).sum(axis, keepdim=True)
        return shifted.sub_(others.log1p_())

    return over_rows(logarithms, x, axis, opset)


def _allowance(call: Call) -> Estimate:
    x = call[0]
    require(x.held.numel(), "an empty Softmax")
    seen, axis = _layout(x.held.shape, call.attributes.get("axis"), call.node.version or 13)
    shape = math.prod(seen[:axis]), seen[axis], -1
    logits, value = x.held.reshape(shape), call.run(call.values)[0]
    count = logits.shape[1]
    # The error of the logarithm of the result: the relative error of the result itself.
    shares: list[Tensor | None] = []
    share = call.units(_SOFTMAX_UNITS, 2)
    if count <= SHORT_SUM:
        share += call.units(random_units(count) + drift_units(count))
    else:
        terms = (logits - logits.amax(1, keepdim=True)).exp_()
        shares.append(sum_error(call, terms, [1]) / sum_over(terms, [1]))
    if call.units(0, 1):
        # A kernel may hold x - max in the half type.
        shares.append((logits.amax(1, keepdim=True) - logits).clamp_max_(28) * call.units(0, 1))
    if not x.is_exact:
        shares.append(_carried_log_error(logits, x.bound().reshape(shape)))
    error = total(shares)
    if error is not None:
        error = error.expand(logits.shape).reshape(value.shape)
    if call.node.op_type == "LogSoftmax":
        return call.result(value, error, call.units(8), share, nan_is_open=True)
    if error is not None:
        # Masked logits are so large that their allowance is too; their result stays 0.
        error = error.clamp_max(80).expm1_().mul_(value)
    return call.result(value, error, share, _SOFTMAX_FLOOR, nan_is_open=True)


def _carried_log_error(logits: Tensor, bound: Tensor) -> Tensor:
    """Each logit's own allowance, plus the most that all of them move the logarithm of the denominator."""
    logs = logits.double().log_softmax(1)
    return bound + (logs + bound).logsumexp(1, keepdim=True).abs_().to(bound)


def _in_triton(log: bool, x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    from onnxval_ops.softmax import softmax

    return over_rows(partial(softmax, log=log), x, axis, opset)


OPS = [
    Op("Softmax", softmax, allowance=_allowance, triton=Triton(partial(_in_triton, False))),
    Op("LogSoftmax", log_softmax, allowance=_allowance, triton=Triton(partial(_in_triton, True))),
]
