"""Arithmetic and mathematical functions, element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.numerics.difference import as_numbers, is_float
from onnxval.ops.core.allowances import (
    DIVIDED,
    ROUNDED,
    TRANSCENDENTAL,
    approximated,
    change_sign,
    exact_only,
    nan_input,
)
from onnxval.ops.core.call import Call, Rule, sensitivity, total
from onnxval.ops.core.element_types import moved, require, tensors_only, widen
from onnxval.ops.core.estimates import HALF_TYPES, UNIT, Estimate, half_unit
from onnxval.ops.core.formulas import binary_formula, unary_formula
from onnxval.ops.core.readings import int64_compared_by_halves, int64_through_float64, open_on_overflow
from onnxval.ops.core.record import Op, Trait, Triton
from onnxval.ops.core.sums import weighted_sum

# An addend that was fused into a long sum takes part in its roundings.
_FUSED_ADDEND = 24


def folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


def of_one_input(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A built-in of torch with a signature, by which the table rejects attributes."""
    return lambda x: function(x)


def mean(*inputs: Tensor) -> Tensor:
    return functools.reduce(torch.add, inputs) / len(inputs)


def erf(x: Tensor) -> Tensor:
    require(x.is_floating_point(), "Erf of integers")
    return x.erf()


def _safe_divisor(b: Tensor) -> Tensor:
    """With 1 for -1, by which dividing the lowest integer traps."""
    if (b == 0).any():
        raise ValueError("integer division by zero")
    return b.masked_fill(b == -1, 1) if b.is_signed() else b


def div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    divisor = _safe_divisor(b)
    return torch.where(divisor == b, torch.div(a, divisor, rounding_mode="trunc"), -a)


def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_floating_point():
        return (torch.fmod if fmod else torch.remainder)(a, _safe_divisor(b))
    # torch's vectorised remainder is NaN where the quotient overflows.
    with np.errstate(all="ignore"):
        return to_torch(np.asarray((np.fmod if fmod else np.remainder)(to_numpy(a), to_numpy(b))), a.device)


def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype and x.is_floating_point():
        return x.pow(y)
    if x.is_floating_point() or y.is_floating_point():
        return x.double().pow(y.double()).to(x.dtype)
    return x.long().pow(y.long()).to(x.dtype)


def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction={direction}")
    return x << y if direction == "LEFT" else x >> y


def clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None, *, native: bool = False
) -> Tensor:
    """The bounds are attributes before opset 11. Where they cross, `max` wins. A missing one still clips infinity."""
    require(x.dtype != torch.uint64, "arithmetic in uint64")
    if x.is_floating_point():
        largest = torch.finfo(torch.float32 if x.dtype == torch.float64 and not native else x.dtype).max
        min, max = -largest if min is None else min, largest if max is None else max
    y = widen(x)
    for bound, limit in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            y = limit(y, torch.as_tensor(bound, dtype=y.dtype, device=y.device).reshape(()))
    return y.to(x.dtype)


def _size(item: Estimate) -> Tensor:
    return as_numbers(item.held).abs().to(item.spread_type)


def _in_own_type(call: Call) -> Any:
    """A correctly rounded operation gives the same in float32 as in float64 rounded to float32."""
    require(call.is_exact or not call.attributes.get("broadcast"), "an allowance through legacy broadcasting")
    return call.run(call.helds)[0]


def _add_allowance(call: Call) -> Estimate:
    value = _in_own_type(call)
    if call.is_exact:
        return call.result(value, relative=call.units(ROUNDED))
    spread = total(item.allowance for item in call.given)
    return call.result(value, spread, call.units(_FUSED_ADDEND))


def _mul_allowance(call: Call) -> Estimate:
    value, (a, b) = _in_own_type(call), call.given
    relative = (1 + a.relative) * (1 + b.relative) - 1 + call.units(ROUNDED)
    if call.is_exact:
        return call.result(value, relative=relative)
    first, second = _absolute_part(a), _absolute_part(b)
    terms = [
        None if first is None else first * _size(b).mul_(1 + b.relative),
        None if second is None else second * _size(a).mul_(1 + a.relative),
        None if first is None or second is None else first * second,
        *(item.folding_error() for item in (a, b) if item.folding_error),
    ]
    return call.result(value, total(terms), relative)


def _absolute_part(item: Estimate) -> Tensor | None:
    return Estimate(item.held, item.dtype, item.spread, floor=item.floor).allowance


def _div_allowance(call: Call) -> Estimate:
    value, divisor = _in_own_type(call), call.given[-1]
    if call.is_exact:
        return call.result(value, relative=call.units(DIVIDED, 2))
    require(is_float(value), "an allowance through integer division")
    numerator = call[0].allowance if call.node.op_type == "Div" else None
    carried = total([numerator, None if divisor.is_exact else value.abs().nan_to_num_(0, 0) * divisor.bound()])
    assert carried is not None
    nearest_to_zero = (divisor.held.abs() - divisor.bound()).clamp_min_(0)
    return call.result(value, carried / nearest_to_zero, call.units(DIVIDED, 2))


def _extreme_allowance(call: Call) -> Estimate:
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


def _clip_allowance(call: Call) -> Estimate:
    result = _extreme_allowance(call)
    if call.dtype in HALF_TYPES:
        # A missing bound is the largest number of the graph's type, not of the float32 in which halves are held.
        largest = torch.finfo(HALF_TYPES[call.dtype]).max
        result.held = torch.where(call[0].held.isinf(), result.held.clamp(-largest, largest), result.held)
    return result


def _tan_allowance(call: Call) -> Estimate:
    """A quotient of a sine and a cosine, each with an absolute error."""
    value = call.run(call.values)[0]
    angle = call[0].held.abs().mul_(2 * UNIT).add_(16 * UNIT) + call[0].bound()
    slope = value.square().add_(1)
    spread = angle * slope / (1 - angle * value.abs()).clamp_min_(0)
    return call.result(value, spread, 8 * UNIT)


def _power_allowance(call: Call) -> Estimate:
    """GPUs compute 2**(y * log2(x)), which turns the exponent's rounding into an error that grows with its size."""
    value = call.run(call.values)[0]
    if not is_float(value):
        require(call.is_exact, "an allowance through an integer power")
        return open_on_overflow(call.unrounded(value), call[0].held.double().pow(call[1].held.double()))
    size = value.abs()
    own = torch.xlogy(size, size).abs_().mul_(4)
    if call.node.op_type == "Pow":
        own += size * as_numbers(call[1].held).abs() * 8
    spread = total([own.mul_(UNIT).nan_to_num_(0, 0), sensitivity(call, value)])
    return call.result(value, spread, 8 * UNIT + 2 * half_unit(call.dtype), nan_is_open=True)


def _mod_allowance(call: Call) -> Estimate:
    require(call.is_exact, "an allowance through a remainder")
    return call.result(call.run(call.values)[0], relative=call.units(ROUNDED))


def _sum_allowance(call: Call) -> Estimate:
    return weighted_sum(call, len(call.inputs), range(len(call.inputs)))


def _zero_divisor(call: Call) -> str | None:
    divisor = call[1].held
    return "integer division by zero" if not is_float(divisor) and not as_numbers(divisor).all() else None


def _mod_departure(call: Call) -> str | None:
    return int64_through_float64(call) if call.attributes.get("fmod") else None


def _fold_in_triton(formula: str, *inputs: Tensor, average: bool = False) -> Tensor:
    """From left to right in float32, so that float16 is rounded once."""
    from onnxval_ops.elementwise import binary

    y = functools.reduce(partial(binary, formula), (x.float() for x in inputs))
    return (binary("mul", y, y.new_full((), 1 / len(inputs))) if average else y).to(inputs[0].dtype)


def _clip_in_triton(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    from onnxval_ops.elementwise import clip

    limit = torch.finfo(x.dtype).max

    def on_device(bound: Tensor | float) -> Tensor:
        # Filled there, since a CUDA graph cannot hold a copy from the host.
        return (
            bound.reshape(()) if isinstance(bound, Tensor) else x.new_full((), bound, dtype=torch.float32).to(x.dtype)
        )

    return clip(x, on_device(-limit if min is None else min), on_device(limit if max is None else max))


def _unary(op_type: str, allowance: Rule) -> Op:
    """torch and the Triton kernel both know it by its name in lower case."""
    name = op_type.lower()
    return Op(op_type, of_one_input(getattr(torch, name)), allowance=allowance, triton=unary_formula(name))


def _arithmetic(op_type: str, semantics: Callable[..., Tensor], allowance: Rule, **fields: Any) -> Op:
    triton = binary_formula(op_type.lower())
    return Op(op_type, semantics, allowance=allowance, triton=triton, traits=Trait.FOLDS_INTO_WEIGHTS, **fields)


_extreme = partial(Op, allowance=_extreme_allowance, undefined=nan_input, departure=int64_compared_by_halves)
_bitwise = partial(Op, since=18, types=moved, allowance=exact_only)

ADD = _arithmetic("Add", folded(torch.add), _add_allowance)
OPS = [
    ADD,
    _arithmetic("Sub", folded(torch.sub), _add_allowance),
    _arithmetic("Mul", folded(torch.mul), _mul_allowance),
    _arithmetic("Div", div, _div_allowance, undefined=_zero_divisor),
    Op("Mod", mod, since=10, allowance=_mod_allowance, undefined=_zero_divisor, departure=_mod_departure),
    Op("Pow", power, allowance=_power_allowance, departure=int64_through_float64, triton=binary_formula("pow")),
    Op("Sum", folded(torch.add), allowance=_sum_allowance, triton=Triton(partial(_fold_in_triton, "add"))),
    Op("Mean", mean, allowance=_sum_allowance, triton=Triton(partial(_fold_in_triton, "add", average=True))),
    _extreme("Max", folded(torch.maximum), triton=Triton(partial(_fold_in_triton, "max"))),
    _extreme("Min", folded(torch.minimum), triton=Triton(partial(_fold_in_triton, "min"))),
    _extreme(
        "Clip", clip, types=tensors_only, allowance=_clip_allowance, triton=Triton(_clip_in_triton), traits=Trait.CLAMPS
    ),
    _unary("Abs", change_sign),
    _unary("Neg", change_sign),
    _unary("Reciprocal", _div_allowance),
    _unary("Sqrt", approximated(DIVIDED, nan_is_open=False)),
    _unary("Exp", _power_allowance),
    _unary("Tan", _tan_allowance),
    *(_unary(name, approximated(8, 16, 2)) for name in ("Sin", "Cos")),
    *(_unary(name, approximated(32, 4)) for name in ("Asin", "Atan", "Sinh", "Cosh")),
    *(_unary(name, TRANSCENDENTAL) for name in ("Log", "Acos", "Asinh", "Acosh", "Atanh", "Tanh")),
    Op("Erf", erf, since=9, allowance=TRANSCENDENTAL, triton=unary_formula("erf")),
    Op("Expm1", of_one_input(torch.expm1), since=29),
    Op("Log1p", of_one_input(torch.log1p), since=29),
    Op("BitShift", bit_shift, since=11, allowance=exact_only),
    _bitwise("BitwiseAnd", folded(torch.bitwise_and)),
    _bitwise("BitwiseOr", folded(torch.bitwise_or)),
    _bitwise("BitwiseXor", folded(torch.bitwise_xor)),
    _bitwise("BitwiseNot", of_one_input(torch.bitwise_not)),
]
