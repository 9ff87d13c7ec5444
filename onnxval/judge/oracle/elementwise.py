"""Operators that work on one element at a time."""

from __future__ import annotations

import functools
from typing import Any

import onnx_ir as ir
import torch

from onnxval.interpreter.element_types import require
from onnxval.judge.difference import as_numbers, is_float
from onnxval.judge.oracle.estimates import UNIT, Estimate, half_unit
from onnxval.judge.oracle.rules import Call, rule, sensitivity, total

# One ULP, for what IEEE 754 rounds correctly; three, for a GPU's approximate division and square root.
ROUNDED = 2
DIVIDED = 6
# An addend that was fused into a long sum takes part in its roundings.
_FUSED_ADDEND = 24

# Units of the result, absolute units, and units of the argument's size. The absolute ones serve functions that kernels
# compute as a difference from 1, the last those that they multiply by the argument or reduce to a period.
_FUNCTIONS = {
    "Sqrt Softsign": (DIVIDED, 0, 0),
    "Asin Atan Sinh Cosh": (32, 4, 0),
    "Log Acos Asinh Acosh Atanh Sigmoid Tanh Erf Softplus Elu Celu": (8, 12, 0),
    "Selu": (8, 24, 0),
    "HardSigmoid": (2, 4, 0),
    "Sin Cos": (8, 16, 2),
    "Gelu FastGelu QuickGelu Swish Mish HardSwish": (8, 0, 12),
}
_FUNCTION_UNITS = {op_type: units for op_types, units in _FUNCTIONS.items() for op_type in op_types.split()}


def _size(item: Estimate) -> torch.Tensor:
    return as_numbers(item.held).abs().to(item.spread_type)


def _in_own_type(call: Call) -> Any:
    """A correctly rounded operation gives the same in float32 as in float64 rounded to float32."""
    require(call.is_exact or not call.attributes.get("broadcast"), "an allowance through legacy broadcasting")
    return call.run(call.helds)[0]


@rule("Add Sub")
def add(call: Call) -> Estimate:
    value = _in_own_type(call)
    if call.is_exact:
        return call.result(value, relative=call.units(ROUNDED))
    spread = total(item.allowance for item in call.given)
    return call.result(value, spread, call.units(_FUSED_ADDEND))


@rule("Mul")
def multiply(call: Call) -> Estimate:
    value, (a, b) = _in_own_type(call), call.given
    relative = (1 + a.relative) * (1 + b.relative) - 1 + call.units(ROUNDED)
    if call.is_exact:
        return call.result(value, relative=relative)
    first, second = _absolute_part(a), _absolute_part(b)
    terms = [
        None if first is None else first * _size(b).mul_(1 + b.relative),
        None if second is None else second * _size(a).mul_(1 + a.relative),
        None if first is None or second is None else first * second,
    ]
    return call.result(value, total(terms), relative)


def _absolute_part(item: Estimate) -> torch.Tensor | None:
    return Estimate(item.held, item.dtype, item.spread, floor=item.floor).allowance


@rule("Div Reciprocal")
def divide(call: Call) -> Estimate:
    value, divisor = _in_own_type(call), call.given[-1]
    if call.is_exact:
        return call.result(value, relative=call.units(DIVIDED, 2))
    require(is_float(value), "an allowance through integer division")
    numerator = call[0].allowance if call.node.op_type == "Div" else None
    carried = total([numerator, None if divisor.is_exact else value.abs().nan_to_num_(0, 0) * divisor.bound()])
    assert carried is not None
    nearest_to_zero = (divisor.held.abs() - divisor.bound()).clamp_min_(0)
    return call.result(value, carried / nearest_to_zero, call.units(DIVIDED, 2))


@rule("Neg Abs Relu")
def change_sign(call: Call) -> Estimate:
    x = call[0]
    value, is_maximum = call.run(call.helds)[0], call.node.op_type == "Relu"
    return call.unrounded(value, x.spread, relative=x.relative, floor=x.floor, nan_is_open=is_maximum)


@rule("Max Min Clip")
def choose_one(call: Call) -> Estimate:
    spreads = [item.spread for item in call.given if item.spread is not None]
    # Before opset 11, Clip's bounds are float32 attributes, which a kernel rounds to the tensor's type.
    rounded_bounds = half_unit(call.dtype) if call.attributes else 0.0
    return call.unrounded(
        call.run(call.helds)[0],
        functools.reduce(torch.maximum, spreads) if spreads else None,
        relative=max(item.relative for item in call.given) + rounded_bounds,
        floor=max(item.floor for item in call.given),
        nan_is_open=True,
    )


@rule("LeakyRelu PRelu")
def leaky(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    return call.result(value, sensitivity(call, value), call.units(2 * ROUNDED, 1), nan_is_open=True)


@rule(" ".join(_FUNCTION_UNITS))
def function(call: Call) -> Estimate:
    """Approximations are made for float32, and some kernels use them for float64 too."""
    require(call.dtype is not None, f"{call.node.op_type} of integers")
    of_result, absolute, of_argument = _FUNCTION_UNITS[call.node.op_type]
    unit = UNIT + half_unit(call.dtype) / 4
    value = call.run(call.values)[0]
    own: Any = sum(item.held.abs() for item in call.given) * (of_argument * unit) if of_argument else None
    spread = total([own, sensitivity(call, value)])
    return call.result(value, spread, of_result * unit, absolute * unit, nan_is_open=call.node.op_type != "Sqrt")


@rule("BiasGelu")
def bias_gelu(call: Call) -> Estimate:
    return call.step("Gelu", call.step("Add", call[0], call[1]))


@rule("Tan")
def tangent(call: Call) -> Estimate:
    """A quotient of a sine and a cosine, each with an absolute error."""
    value = call.run(call.values)[0]
    angle = call[0].held.abs().mul_(2 * UNIT).add_(16 * UNIT) + call[0].bound()
    slope = value.square().add_(1)
    spread = angle * slope / (1 - angle * value.abs()).clamp_min_(0)
    return call.result(value, spread, 8 * UNIT)


@rule("Exp Pow")
def power(call: Call) -> Estimate:
    """GPUs compute 2**(y * log2(x)), which turns the exponent's rounding into an error that grows with its size."""
    value = call.run(call.values)[0]
    if not is_float(value):
        require(call.is_exact, "an allowance through an integer power")
        return call.unrounded(value)
    size = value.abs()
    own = torch.xlogy(size, size).abs_().mul_(4)
    if call.node.op_type == "Pow":
        own += size * as_numbers(call[1].held).abs() * 8
    spread = total([own.mul_(UNIT).nan_to_num_(0, 0), sensitivity(call, value)])
    return call.result(value, spread, 8 * UNIT + 2 * half_unit(call.dtype), nan_is_open=True)


@rule("Mod")
def remainder(call: Call) -> Estimate:
    require(call.is_exact, "an allowance through a remainder")
    return call.result(call.run(call.values)[0], relative=call.units(ROUNDED))


@rule("Range")
def count_up(call: Call) -> Estimate:
    """A kernel may add the step over and over."""
    value = call.run(call.helds)[0]
    if not is_float(value) or value.numel() == 0:
        return call.unrounded(value)
    steps = torch.arange(value.numel(), device=value.device)
    spread = (steps + 2) * (value.abs().cummax(0).values * call.units(2) + call[2].bound()) + call[0].bound()
    return call.result(value, spread)


@rule("IsNaN IsInf")
def classify(call: Call) -> Estimate:
    x = call[0]
    unknown = total([None if x.spread is None else ~x.spread.isfinite(), x.held.isnan() if x.nan_is_open else None])
    return decided(call, call.run(call.helds)[0], unknown)


@rule("And Or Xor Not")
def logic(call: Call) -> Estimate:
    return decided(call, call.run(call.helds)[0], total(item.bound() > 0 for item in call.given if not item.is_exact))


@rule("Less LessOrEqual Greater GreaterOrEqual Equal")
def compare(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    slack = total(item.allowance for item in call.given)
    if slack is None:
        return call.unrounded(value)
    gap = (as_numbers(call[0].value) - as_numbers(call[1].value)).abs_()
    return decided(call, value, ~(gap > slack) & (slack != 0))


def decided(call: Call, value: torch.Tensor, either_way: torch.Tensor | None) -> Estimate:
    """A boolean result, some elements of which may go either way."""
    if either_way is None or not either_way.any():
        return Estimate(value, ir.DataType.BOOL)
    return call.unrounded(value, either_way, ties=either_way.expand(value.shape))
