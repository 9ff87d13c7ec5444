"""Reductions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import reduction_axes
from onnxval.judge.difference import is_float
from onnxval.judge.oracle.estimates import Estimate
from onnxval.judge.oracle.rules import Call, rule, total

# Up to this many terms, the worst drift of a serial sum is allowed outright; beyond, it is measured on the data.
SHORT_SUM = 1024
# Serial, and the SIMD widths of ONNX Runtime's kernels. Trees and wider lanes do better.
_LANES = (1, 4, 8)
# No kernel adds up a whole plane serially for this operator, and allowing for one would hide faults in large planes.
_LANES_BY_OPERATOR = {"InstanceNormalization": (8,)}
_DRIFT_CHUNK = 1 << 20


def random_units(terms: int) -> float:
    """Roundings that fall at random, as units of the sum of the terms' sizes."""
    return min(terms + 1, 4 + 1.5 * math.sqrt(terms))


def drift_units(terms: int) -> float:
    """Equal terms round the same way at every step of a serial sum: units of the sum itself."""
    return terms / 4


def sum_error(call: Call, terms: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """The allowance for a float32 sum of `terms` in any usual order, with the axes kept."""
    count = math.prod(terms.shape[axis] for axis in axes)
    widths = _LANES_BY_OPERATOR.get(call.node.op_type, _LANES)
    steps = min(count, count // min(widths) + 2 * min(widths))
    error = sum_over(terms.abs(), axes) * call.units(random_units(steps))
    if count <= SHORT_SUM or terms.dtype == torch.float64 or terms.numel() == 0:
        return error + sum_over(terms, axes).abs_() * call.units(drift_units(steps))
    rows = terms.movedim(tuple(axes), tuple(range(-len(axes), 0))).reshape(-1, count).cpu()
    drift = torch.cat([_serial_drift(part.numpy(), widths) for part in rows.split(max(1, _DRIFT_CHUNK // count))])
    return error + 2 * drift.to(error).reshape(error.shape)


def _serial_drift(rows: np.ndarray, widths: Sequence[int]) -> torch.Tensor:
    """What serial float32 sums really lose on these rows. (torch's would accumulate in float64.)"""
    worst = np.zeros(len(rows))
    with np.errstate(all="ignore"):
        for lanes in widths:
            blocks = rows[:, : rows.shape[1] // lanes * lanes].reshape(len(rows), -1, lanes)
            sums = np.cumsum(blocks, axis=1)[:, -1].sum(axis=1, dtype=np.float64)
            worst = np.maximum(worst, np.abs(sums - blocks.sum(axis=(1, 2), dtype=np.float64)))
    return torch.from_numpy(worst)


def sum_over(terms: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    return terms.sum(tuple(axes), keepdim=True) if axes else terms.clone()


def _reduced_axes(call: Call) -> list[int]:
    rank = call[0].held.ndim
    if call.node.op_type.startswith("Global"):
        return list(range(2, rank))
    axes = call.attributes.get("axes") if call.optional(1) is None else call[1].held
    return reduction_axes(rank, axes, call.attributes.get("noop_with_empty_axes", 0))


@rule("ReduceSum ReduceMean GlobalAveragePool ReduceL1 ReduceSumSquare ReduceL2 ReduceLogSum")
def reduce(call: Call) -> Estimate:
    x, op_type, axes = call[0], call.node.op_type, _reduced_axes(call)
    value = call.run(call.values)[0]
    if not is_float(value):
        require(x.is_exact, "an allowance through a reduction of integers")
        return call.unrounded(value)
    terms, carried = x.held.abs() if op_type == "ReduceL1" else x.held, x.allowance
    if op_type in ("ReduceSumSquare", "ReduceL2"):
        terms, carried = terms.square(), None if carried is None else carried * (2 * terms.abs() + carried)
    per_term = total([carried, terms.abs() * call.units(0, 1) if call.units(0, 1) else None])
    error = sum_error(call, terms, axes) + (0 if per_term is None else sum_over(per_term, axes))
    error = error.reshape(value.shape)
    if op_type in ("ReduceMean", "GlobalAveragePool"):
        error /= math.prod(terms.shape[axis] for axis in axes)
    elif op_type == "ReduceL2":
        error = torch.fmin(error / value, error.sqrt())
    elif op_type == "ReduceLogSum":
        error = -torch.log1p(-error / value.exp()) + call.units(12, 2)
    return call.result(value, error, call.units(6), nan_is_open=op_type == "ReduceMean" and terms.numel() == 0)


@rule("ReduceLogSumExp")
def log_sum_exp(call: Call) -> Estimate:
    x, axes = call[0], _reduced_axes(call)
    require(is_float(x.held) and x.held.numel() and axes, "a log-sum-exp of integers or of nothing")
    value = call.run(call.values)[0]
    terms = (x.held - x.held.amax(axes, keepdim=True)).exp_()
    error = sum_error(call, terms, axes) / sum_over(terms, axes) + call.units(32, 4)
    if not x.is_exact:
        error = error + (x.value + x.bound()).logsumexp(axes, keepdim=True) - value.reshape(error.shape)
    return call.result(value, error.reshape(value.shape), call.units(8), nan_is_open=True)


@rule("ReduceProd")
def product(call: Call) -> Estimate:
    x = call[0]
    require(x.spread is None and not x.floor, "an allowance through a product")
    factors = math.prod(x.held.shape[axis] for axis in _reduced_axes(call))
    return call.result(call.run(call.values)[0], relative=math.expm1(factors * (x.relative + call.units(2, 1))))


@rule("ReduceMax ReduceMin GlobalMaxPool")
def extreme(call: Call) -> Estimate:
    x, axes = call[0], _reduced_axes(call)
    value, spread = call.run(call.helds)[0], x.spread
    if spread is not None:
        spread = (spread.amax(axes) if axes else spread).reshape(value.shape)
    return call.unrounded(value, spread, relative=x.relative, floor=x.floor, nan_is_open=True)


def linear(call: Call, terms: int, data: Sequence[int] = (0,)) -> Estimate:
    """An operator that adds up to `terms` of its inputs' elements with positive weights, maybe in their own type."""
    value = call.run(call.values)[0]
    if not is_float(value):
        require(call.is_exact, "an allowance through a sum of integers")
        return call.unrounded(value)
    share = call.units(2 + random_units(terms) + drift_units(terms), random_units(terms) / 2)
    errors = {position: call[position].held.abs().mul_(share) + call[position].bound() for position in data}
    return call.result(value, call.run(call.helds, errors)[0])


@rule("Sum Mean")
def add_all(call: Call) -> Estimate:
    return linear(call, len(call.inputs), range(len(call.inputs)))


@rule("AveragePool")
def average_pool(call: Call) -> Estimate:
    return linear(call, math.prod(call.attributes["kernel_shape"]))


@rule("CumSum")
def running_sum(call: Call) -> Estimate:
    return linear(call, call[0].held.shape[int(call[1].held)])
