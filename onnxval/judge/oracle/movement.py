"""Operators that only move data. They get no allowance of their own; their inputs' allowances move with the data."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxval.interpreter.element_types import require
from onnxval.judge.difference import as_numbers
from onnxval.judge.oracle.estimates import Estimate, half_unit
from onnxval.judge.oracle.rules import Call, distance, rule, total
from onnxval.judge.oracle.sums import linear


def moved(call: Call, data: Sequence[int] = (0,)) -> list[Estimate]:
    """`data` lists the inputs that are moved. Shapes and bounds among the others are taken at their estimate."""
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


@rule(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Trilu DepthToSpace SpaceToDepth "
    "ReverseSequence CenterCropPad Dropout"
)
def rearrange(call: Call) -> list[Estimate]:
    return moved(call)


@rule("Concat")
def concatenate(call: Call) -> list[Estimate]:
    return moved(call, range(len(call.inputs)))


@rule("Pad")
def pad(call: Call) -> list[Estimate]:
    (result,) = moved(call, (0, 2))
    if "value" in call.attributes:
        # The attribute, a float32, has padded the spread too.
        result.spread = None if result.spread is None else result.spread.abs()
        result.relative += half_unit(call.dtype)
    return [result]


@rule("Gather GatherElements GatherND Compress")
def gather(call: Call) -> list[Estimate]:
    require(call[1].is_exact, "indices that may go either way")
    return moved(call)


@rule("Scatter ScatterElements ScatterND")
def scatter(call: Call) -> Estimate | list[Estimate]:
    require(call[1].is_exact, "indices that may go either way")
    reduction = call.attributes.get("reduction", "none")
    if reduction == "none":
        return moved(call, (0, 2))
    if reduction == "add":
        ones = {position: torch.ones_like(call[position].held, dtype=torch.float32) for position in (0, 2)}
        terms = call.run(call.helds, ones)[0]
        return linear(call, int(terms.max()) if terms.numel() else 1, (0, 2))
    require(call.is_exact, f"an allowance through a scatter with {reduction}")
    value = call.run(call.values)[0]
    if reduction == "mul":
        factors = call[2].held.numel()
        return call.result(value, relative=call.units(2 * factors, factors))
    return call.unrounded(value, nan_is_open=True)


@rule("Where")
def where(call: Call) -> list[Estimate]:
    (result,) = moved(call, (1, 2))
    if not call[0].is_exact:
        either_way = (call[0].bound() > 0).expand(result.held.shape)
        jump = distance(as_numbers(call[1].held), as_numbers(call[2].held))
        jump = (jump + call[1].bound() + call[2].bound()).where(either_way, 0)
        result.spread, result.ties = total([result.spread, jump.to(result.spread_type)]), either_way
    return [result]


@rule("Shape Size Constant ConstantOfShape EyeLike SequenceEmpty SequenceLength OptionalHasElement")
def from_shapes(call: Call) -> list[Estimate]:
    inputs = call.helds
    if call.node.op_type == "EyeLike" and "dtype" not in call.attributes:
        return [call.unrounded(call.run(inputs)[0])]
    return [Estimate.exactly(value, call.device) for value in call.run(inputs)]


@rule(
    "OneHot NonZero SequenceConstruct SequenceAt SequenceInsert SequenceErase SplitToSequence "
    "ConcatFromSequence Optional OptionalGetElement BitShift BitwiseAnd BitwiseOr BitwiseXor BitwiseNot"
)
def exact_only(call: Call) -> list[Estimate]:
    require(call.is_exact, f"an allowance through {call.node.op_type}")
    dtype = call[2].dtype if call.node.op_type == "OneHot" else None
    return [call.unrounded(value, dtype=dtype) for value in call.run(call.helds)]
