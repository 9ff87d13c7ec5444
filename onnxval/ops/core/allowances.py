"""Allowances that several families share: for moving data, for smooth functions and for steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxval.numerics.difference import as_numbers, is_float
from onnxval.ops.core.call import Call, Rule, distance, sensitivity, total
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import UNIT, Estimate, half_unit

# One ULP, for what IEEE 754 rounds correctly; three, for a GPU's approximate division and square root.
ROUNDED = 2
DIVIDED = 6


def rearranged(call: Call, data: Sequence[int] = (0,)) -> list[Estimate]:
    """Moving data adds no allowance: those of the inputs listed in `data` move with them.

    Shapes and bounds among the other inputs are taken at their estimate.
    """
    sources = {position: item for position in data if (item := call.optional(position)) is not None}
    values, dtype = call.run(call.helds), next(iter(sources.values())).dtype
    results = [call.unrounded(value, dtype=dtype) for value in values]
    if all(item.is_exact for item in sources.values()):
        return results
    require(isinstance(values[0], torch.Tensor), "an allowance on what is not a tensor")
    if len(sources) > 1:
        spreads = {position: item.bound() for position, item in sources.items()}
    else:
        ((position, source),) = sources.items()
        spreads = {} if source.spread is None else {position: source.spread}
        for result in results:
            if result.dtype == dtype:
                result.relative, result.floor = source.relative, source.floor
    if spreads:
        for result, spread in zip(results, call.run(call.helds, spreads), strict=True):
            result.spread = spread if result.dtype == dtype else None
    if any(item.ties is not None for item in sources.values()):
        marks = {p: item.bound() * (0 if item.ties is None else item.ties) for p, item in sources.items()}
        for result, ties in zip(results, call.run(call.helds, marks), strict=True):
            result.ties = ties > 0 if result.spread is not None else None
    return results


def exact_only(call: Call, dtype: ir.DataType | None = None) -> list[Estimate]:
    require(call.is_exact, f"an allowance through {call.node.op_type}")
    return [call.unrounded(value, dtype=dtype) for value in call.run(call.helds)]


def from_shapes(call: Call) -> list[Estimate]:
    return [Estimate.exactly(value, call.device) for value in call.run(call.helds)]


def change_sign(call: Call, nan_is_open: bool = False) -> Estimate:
    x = call[0]
    return call.unrounded(
        call.run(call.helds)[0], x.spread, relative=x.relative, floor=x.floor, nan_is_open=nan_is_open
    )


def approximated(of_result: int, absolute: int = 0, of_argument: int = 0, nan_is_open: bool = True) -> Rule:
    """For a smooth function: units of the result, absolute units, and units of the argument's size.

    The absolute ones serve functions that kernels compute as a difference from 1, the last those that they multiply by
    the argument or reduce to a period. Approximations are made for float32, and some kernels use them for float64 too.
    """

    def allowance(call: Call) -> Estimate:
        require(call.dtype is not None, f"{call.node.op_type} of integers")
        unit = UNIT + half_unit(call.dtype) / 4
        value = call.run(call.values)[0]
        own: Any = sum(item.held.abs() for item in call.given) * (of_argument * unit) if of_argument else None
        spread = total([own, sensitivity(call, value)])
        return call.result(value, spread, of_result * unit, absolute * unit, nan_is_open=nan_is_open)

    return allowance


TRANSCENDENTAL = approximated(8, 12)


def decided(call: Call, value: torch.Tensor, either_way: torch.Tensor | None) -> Estimate:
    """A boolean result, some elements of which may go either way."""
    if either_way is None or not either_way.any():
        return Estimate(value, ir.DataType.BOOL)
    return call.unrounded(value, either_way, ties=either_way.expand(value.shape))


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


def step_function(call: Call, nan_is_open: bool = False) -> Estimate:
    """An element within its allowance of a step may land on either side."""
    x = call[0]
    if not is_float(x.held):
        return call.unrounded(call.run(call.helds)[0], x.spread)
    result = stepped(call, lambda moved: call.run([moved])[0], x.held, x.allowance)
    result.nan_is_open = nan_is_open
    return result


def nan_input(call: Call) -> str | None:
    """The undefined case of operators that order their inputs."""
    has_nan = any(is_float(item.held) and item.held.isnan().any() for item in call.given)
    return f"{call.node.op_type} of NaN" if has_nan else None
