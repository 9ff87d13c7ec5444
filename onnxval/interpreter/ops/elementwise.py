"""Arithmetic, comparison and logic, element by element."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from onnxval.interpreter.element_types import moved, require, tensors_only, widen
from onnxval.interpreter.table import operator

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs, "Neg": torch.neg, "Reciprocal": torch.reciprocal, "Sqrt": torch.sqrt,
    "Exp": torch.exp, "Log": torch.log, "Floor": torch.floor, "Ceil": torch.ceil, "Round": torch.round,
    "Sin": torch.sin, "Cos": torch.cos, "Tan": torch.tan, "Asin": torch.asin, "Acos": torch.acos, "Atan": torch.atan,
    "Sinh": torch.sinh, "Cosh": torch.cosh, "Tanh": torch.tanh,
    "Asinh": torch.asinh, "Acosh": torch.acosh, "Atanh": torch.atanh,
    "IsNaN": torch.isnan, "Not": torch.logical_not,
}  # fmt: skip
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add, "Sub": torch.sub, "Mul": torch.mul,
    "Equal": torch.eq, "Less": torch.lt, "LessOrEqual": torch.le, "Greater": torch.gt, "GreaterOrEqual": torch.ge,
    "And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor,
}  # fmt: skip
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Sum": torch.add,
    "Max": torch.maximum,
    "Min": torch.minimum,
}
_BITWISE = {"BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or, "BitwiseXor": torch.bitwise_xor}


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(function, inputs)


def of_one_input(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A built-in of torch with a signature, by which the table rejects attributes."""
    return lambda x: function(x)


for _name, _unary in _UNARY.items():
    operator(_name)(of_one_input(_unary))
for _name, _binary in (_BINARY | _VARIADIC).items():
    operator(_name)(_folded(_binary))
for _name, _bitwise in _BITWISE.items():
    operator(_name, since=18, types=moved)(_folded(_bitwise))
operator("Expm1", since=29)(of_one_input(torch.expm1))
operator("Log1p", since=29)(of_one_input(torch.log1p))
operator("BitwiseNot", since=18, types=moved)(of_one_input(torch.bitwise_not))


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return functools.reduce(torch.add, inputs) / len(inputs)


@operator("Sign", since=9)
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


@operator("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    require(x.is_floating_point(), "Erf of integers")
    return x.erf()


@operator("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _safe_divisor(b: Tensor) -> Tensor:
    """With 1 for -1, by which dividing the lowest integer traps."""
    if (b == 0).any():
        raise ValueError("integer division by zero")
    return b.masked_fill(b == -1, 1) if b.is_signed() else b


@operator("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    divisor = _safe_divisor(b)
    return torch.where(divisor == b, torch.div(a, divisor, rounding_mode="trunc"), -a)


@operator("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_floating_point():
        return (torch.fmod if fmod else torch.remainder)(a, _safe_divisor(b))
    return torch.fmod(a, b) if fmod else torch.remainder(a, b).copysign(b)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype and x.is_floating_point():
        return x.pow(y)
    if x.is_floating_point() or y.is_floating_point():
        return x.double().pow(y.double()).to(x.dtype)
    return x.long().pow(y.long()).to(x.dtype)


@operator("BitShift", since=11)
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction={direction}")
    return x << y if direction == "LEFT" else x >> y


@operator("Clip", types=tensors_only)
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


@operator("Where", since=9, types=moved)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)
