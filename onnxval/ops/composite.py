"""Operators that are made of several steps. One function gives both their semantics and their allowance.

It computes with `Bounded` tensors, whose arithmetic carries an error bound along when the oracle calls it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.arithmetic import PLAIN
from onnxval.numerics.difference import is_float
from onnxval.ops.core.call import Call, distance, total
from onnxval.ops.core.element_types import as_given, computed, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.evaluation import run_semantics
from onnxval.ops.core.record import Op, Trait

_STEP_OPSET = 21
_LEVELS = (torch.uint8, torch.int8)
# TF32 and float16 keep ten bits of each factor.
_TEN_BITS = 2.0**-10
_USUAL_TERMS = 256


@dataclass(frozen=True, eq=False)
class Bounded:
    """A tensor and how far from it a correct provider may be; None is 0. Without a `call`, no bound is kept."""

    value: Tensor
    error: Tensor | None = None
    call: Call | None = None

    @property
    def shape(self) -> torch.Size:
        return self.value.shape

    @property
    def bound(self) -> Tensor:
        return torch.zeros_like(self.value) if self.error is None else self.error.expand(self.shape)

    @functools.cached_property
    def size(self) -> Tensor:
        return self.value.abs()

    def exact(self, value: Tensor | float) -> Bounded:
        """A constant in this tensor's type, on its device."""
        return Bounded(torch.as_tensor(value, dtype=self.value.dtype, device=self.value.device), None, self.call)

    def moved(self, move: Callable[[Tensor], Tensor]) -> Bounded:
        return Bounded(move(self.value), None if self.error is None else move(self.bound), self.call)

    def __getitem__(self, index: Any) -> Bounded:
        return self.moved(lambda x: x[index])

    def split(self, sizes: int | Sequence[int], axis: int = -1) -> list[Bounded]:
        """Into so many equal parts, or into parts of these sizes."""
        sizes = [self.shape[axis] // sizes] * sizes if isinstance(sizes, int) else list(sizes)
        errors = [None] * len(sizes) if self.error is None else self.bound.split(sizes, axis)
        return [Bounded(*part, self.call) for part in zip(self.value.split(sizes, axis), errors, strict=True)]

    def __neg__(self) -> Bounded:
        return Bounded(-self.value, self.error, self.call)

    def __add__(self, other: Bounded | None) -> Bounded:
        """None is an omitted bias. The bound holds however a kernel groups a short sum."""
        if other is None:
            return self
        value = self.value + other.value
        if self.call is None:
            return Bounded(value)
        rounding = (self.size + other.size).mul_(self.call.units(2, 1)).nan_to_num_(0, 0)
        return Bounded(value, total([rounding, self.error, other.error]), self.call)

    def __sub__(self, other: Bounded) -> Bounded:
        return self + -other

    def __mul__(self, other: Bounded | float) -> Bounded:
        other = other if isinstance(other, Bounded) else self.exact(other)
        value = self.value * other.value
        if self.call is None:
            return Bounded(value)
        error = value.abs().mul_(self.call.units(2, 1))
        if self.error is not None:
            error += self.error * other.size
        if other.error is not None:
            error += other.error * (self.size + self.bound)
        return Bounded(value, error, self.call)

    def __matmul__(self, other: Bounded) -> Bounded:
        """For operators that carry a bound through many products. `step("MatMul")` knows more cases, and is slower."""
        value = self.value @ other.value
        if self.call is None:
            return Bounded(value)
        own = self.size * product_share(self.call, self.shape[-1])
        error = (own if self.error is None else own + self.error) @ other.size
        if other.error is not None:
            error += (self.size + self.bound) @ other.bound
        return Bounded(value, error.add_(value.abs(), alpha=result_share(self.call, self.shape[-1])), self.call)

    def monotonic(self, function: Callable[[Tensor], Tensor]) -> Bounded:
        """With the allowance of Sigmoid and Tanh, whose tails are a difference from 1."""
        value = function(self.value)
        if self.call is None:
            return Bounded(value)
        error = value.abs().mul_(self.call.units(8, 2)).add_(self.call.units(12, 3))
        if self.error is not None:
            low, high = function(self.value - self.error), function(self.value + self.error)
            error += torch.maximum(distance(low, value), distance(high, value))
        return Bounded(value, error, self.call)

    def open_where(self, is_open: Tensor) -> Bounded:
        """Any value is right at these elements."""
        return self if self.call is None else replace(self, error=self.bound.masked_fill(is_open, math.inf))

    def step(self, op_type: str, *others: Bounded | None, **attributes: Any) -> Bounded:
        """One of ONNX's own operators, with its own allowance, on this tensor and the others."""
        return self.steps(op_type, 1, *others, **attributes)[0]

    def steps(self, op_type: str, outputs: int, *others: Bounded | None, **attributes: Any) -> list[Bounded]:
        from onnxval.ops.table import op_named  # The table imports the families, which import this.

        inputs, op = [self, *others], op_named("", op_type)
        names = [None if item is None else ir.Value(name="input") for item in inputs]
        results = [ir.Value(name="output") for _ in range(outputs)]
        node = ir.node(op_type, names, attributes, outputs=results, version=_STEP_OPSET)
        if (call := self.call) is None:
            return [Bounded(value) for value in run_semantics(op, node, [item and item.value for item in inputs])]
        given = [None if item is None else call.unrounded(item.value, item.error) for item in inputs]
        return [bounded(item, call) for item in Call(op, node, given, call.arithmetic, call.device).estimate()]


def bounded(estimate: Estimate, call: Call) -> Bounded:
    return Bounded(estimate.value, None if estimate.is_exact else estimate.bound().double(), call)


def joined(parts: Sequence[Bounded | None], axis: int) -> Bounded:
    """Concatenates those that are given."""
    given = [part for part in parts if part is not None]
    error = None if all(part.error is None for part in given) else torch.cat([part.bound for part in given], axis)
    return Bounded(torch.cat([part.value for part in given], axis), error, given[0].call)


def _is_reduced(call: Call) -> bool:
    return call.arithmetic.low_precision or (call.arithmetic.tf32 and not call.units(0, 1))


def product_share(call: Call, terms: int) -> float:
    """A sum of products may be off by this share of the sum of their sizes, as in MatMul."""
    return call.units(32 + math.sqrt(terms), 3) + _TEN_BITS * _is_reduced(call)


def result_share(call: Call, terms: int) -> float:
    """And by this share of its own size."""
    half_sums = _TEN_BITS * 0.75 * math.sqrt(terms) * call.arithmetic.low_precision
    return call.units(math.sqrt(terms)) + _TEN_BITS * _is_reduced(call) + half_sums


def as_estimate(call: Call, result: Bounded) -> Estimate:
    estimate = call.result(result.value, result.error, call.units(2) * (result.error is not None), nan_is_open=True)
    if call.op.has(Trait.PRODUCT | Trait.QUANTIZED) and _is_reduced(call):
        estimate.precision = "low-precision" if call.arithmetic.low_precision else "tf32"
        estimate.widening = product_share(call, _USUAL_TERMS) / product_share(
            replace(call, arithmetic=PLAIN), _USUAL_TERMS
        )
    return estimate


def is_vacuous(estimate: Estimate) -> bool:
    """Whether the allowance is as large as the result, so that meeting it proves nothing."""
    if estimate.spread is None or not estimate.held.numel():
        return False
    known = estimate.spread.isfinite() & estimate.held.isfinite()
    allowed, size = (torch.where(known, x.abs(), 0).sum() for x in (estimate.spread, estimate.held))
    return bool(~known.any() | ((allowed > size) & (size > 0)))


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.dtype in _LEVELS)


def run_bounded(call: Call, function: Callable[..., Any]) -> list[Estimate]:
    require(all(item.is_exact or _is_data(item.held) for item in call.given), "indices that may go either way")
    inputs = [item and (bounded(item, call) if _is_data(item.held) else item.held) for item in call.inputs]
    results = run_semantics(replace(call.op, semantics=function, types=as_given), call.node, inputs, call.device)
    return [as_estimate(call, x) if isinstance(x, Bounded) else Estimate.exactly(x, call.device) for x in results]


def _in_first_float_type(
    function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, ...]:
    """As `computed`, where tokens or levels may come before the first float input."""
    dtype = next(x.dtype for x in inputs if is_float(x))
    return tuple(x.to(dtype) if is_float(x) else x for x in computed(function, inputs, keywords))


def composite(op_type: str, function: Callable[..., Any], **fields: Any) -> Op:
    """`function` is written as semantics are, but takes and returns floats and 8-bit levels as `Bounded`."""

    @functools.wraps(function)
    def semantics(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        results = as_given(function, [Bounded(x) if _is_data(x) else x for x in inputs], attributes)
        return tuple(x.value if isinstance(x, Bounded) else x for x in results)

    def allowance(call: Call) -> list[Estimate]:
        estimates = run_bounded(call, function)
        if call.op.has(Trait.PRODUCT):
            require(not is_vacuous(estimates[0]), f"the allowance of this {op_type} is as large as the result")
        return estimates

    return Op(op_type, semantics, **{"allowance": allowance, "types": _in_first_float_type, **fields})
