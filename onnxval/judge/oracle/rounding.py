"""Casts and step functions. An element within its allowance of a step may land on either side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from onnxval.interpreter.tensors import to_torch
from onnxval.judge.difference import as_numbers, is_float, is_real
from onnxval.judge.oracle.elementwise import decided
from onnxval.judge.oracle.estimates import FLOAT_TYPES, HALF_TYPES, UNIT, Estimate, half_unit
from onnxval.judge.oracle.rules import Call, distance, rule, total


def stepped(
    call: Call, function: Callable[[torch.Tensor], Any], x: torch.Tensor, slack: torch.Tensor | None
) -> Estimate:
    """A monotonic step function of x, which is known to within `slack`. ONNX gives NaN no integer."""
    result = call.unrounded(function(x))
    centre, jump = as_numbers(result.held), None
    if slack is not None:
        low, high = (as_numbers(function(x + step)) for step in (-slack, slack))
        jump = torch.maximum(distance(low, centre), distance(high, centre))
        jump = jump.masked_fill_(~slack.isfinite().to(jump.device) & x.isfinite().to(jump.device), torch.inf)
    if result.dtype is not None and result.dtype.is_integer() and x.isnan().any():
        jump = total([jump, torch.where(x.isnan(), torch.inf, 0).to(centre.device)])
    if jump is not None and jump.any():
        result.spread, result.ties = jump.to(result.spread_type), jump > 0
    return result


@rule("Floor Ceil Round Sign ThresholdedRelu Shrink")
def step_function(call: Call) -> Estimate:
    x = call[0]
    if not is_float(x.held):
        return call.unrounded(call.run(call.helds)[0], x.spread)
    result = stepped(call, lambda moved: call.run([moved])[0], x.held, x.allowance)
    result.nan_is_open = call.node.op_type in ("Sign", "ThresholdedRelu", "Shrink")
    if call.node.op_type == "Shrink":
        result.relative = call.units(2, 2)
    return result


def target_type(call: Call) -> ir.DataType | None:
    return call[1].dtype if call.node.op_type == "CastLike" else ir.DataType(call.attributes["to"])


@rule("Cast CastLike")
def cast(call: Call) -> Estimate:
    x, to = call[0], target_type(call)
    if not is_real(x.held) or to == ir.DataType.STRING:
        return Estimate.exactly(call.run(call.helds)[0], call.device)
    numbers = as_numbers(x.held)
    if to in FLOAT_TYPES:
        return _cast_to_float(call, x, numbers.to(call.device), to)
    if to == ir.DataType.BOOL:
        return decided(call, numbers != 0, None if x.is_exact else ~(numbers.abs() > x.bound()) & (x.bound() != 0))
    if not is_float(x.held):
        return call.unrounded(call.run(call.helds)[0], x.spread, ties=x.ties)

    def convert(moved: torch.Tensor) -> Any:
        # A value outside the integer type has no defined result: the oracle takes the CPU's.
        return to_torch(call.run([moved.cpu(), *call.helds[1:]])[0], call.device)

    result = stepped(call, convert, x.held, x.allowance)
    if to is not None and to.is_integer() and x.held.isinf().any():
        unknown = torch.where(x.held.isinf(), torch.inf, 0)
        result.spread = total([result.spread, unknown])
    return result


def _cast_to_float(call: Call, x: Estimate, numbers: torch.Tensor, to: ir.DataType | None) -> Estimate:
    """A provider may also skip a Cast that narrows, and go on with the wider value."""
    result = call.unrounded(numbers, x.spread, to, relative=x.relative, floor=x.floor, ties=x.ties)
    if to == x.dtype or to == ir.DataType.DOUBLE:
        return result
    if to in HALF_TYPES and x.is_exact:
        return Estimate.exactly(result.held, call.device, to)
    if to in HALF_TYPES:
        limits = torch.finfo(HALF_TYPES[to])
        result.relative, result.floor = x.relative + half_unit(to), x.floor + limits.tiny * limits.eps
    elif numbers.dtype == torch.float64 and not (x.is_exact and torch.equal(result.held.double(), numbers)):
        result.relative += 2 * UNIT
    return result
