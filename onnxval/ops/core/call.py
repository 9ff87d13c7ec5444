"""What an allowance rule is given to work with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxval.arithmetic import Arithmetic
from onnxval.numerics.convert import Device
from onnxval.numerics.difference import is_float
from onnxval.ops.core.element_types import require
from onnxval.ops.core.estimates import FLOAT_TYPES, HALF_TYPES, UNIT, Estimate, generic_estimate, half_unit, onnx_type
from onnxval.ops.core.evaluation import attributes, run_semantics
from onnxval.ops.core.record import Op

# Eight roundings to float64: there the oracle is no better than the provider.
_DOUBLE_UNIT = 2.0**-50
_INNER_OPSET = 21
_PAST_A_TIE = "inside a fused region, it takes a rounding tie or a boundary the other way"


@dataclass(eq=False)
class Call:
    """A node, and what is known of its inputs."""

    op: Op
    node: ir.Node
    inputs: Sequence[Estimate | None]
    arithmetic: Arithmetic
    device: Device
    # Whether the operator works in float32 even on float64 data.
    stashes: bool = False

    def __getitem__(self, position: int) -> Estimate:
        """A required input."""
        found = self.inputs[position]
        assert found is not None
        return found

    def optional(self, position: int) -> Estimate | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return attributes(self.node)

    @functools.cached_property
    def given(self) -> list[Estimate]:
        return [item for item in self.inputs if item is not None]

    @functools.cached_property
    def dtype(self) -> ir.DataType | None:
        """The graph's type of the first float input."""
        return next((item.dtype for item in self.given if item.dtype in FLOAT_TYPES), None)

    @property
    def is_exact(self) -> bool:
        return all(item.is_exact for item in self.given)

    @property
    def helds(self) -> list[Any]:
        return [item and item.held for item in self.inputs]

    def held(self, position: int) -> Any:
        """None for an omitted input."""
        item = self.optional(position)
        return item and item.held

    @property
    def values(self) -> list[Any]:
        return [item and item.value for item in self.inputs]

    def run(self, inputs: Sequence[Any], replaced: dict[int, Any] | None = None) -> list[Any]:
        """The node on these inputs, some of them replaced by position."""
        inputs = [(replaced or {}).get(position, value) for position, value in enumerate(inputs)]
        return run_semantics(self.op, self.node, inputs, self.device, native=self.dtype == ir.DataType.DOUBLE)

    def inner(self, op: Op, *inputs: Estimate | None, **attributes: Any) -> Call:
        """Another operator, as one step of this node."""
        values = [None if item is None else ir.Value(name=f"input_{position}") for position, item in enumerate(inputs)]
        node = ir.node(op.op_type, values, attributes, outputs=[ir.Value(name="output")], version=_INNER_OPSET)
        return Call(op, node, inputs, self.arithmetic, self.device)

    def step(self, op: Op, *inputs: Estimate | None, **attributes: Any) -> Estimate:
        return self.inner(op, *inputs, **attributes).estimate()[0]

    def estimate(self) -> list[Estimate]:
        found = (self.op.allowance or _generic_allowance)(self)
        results = [found] if isinstance(found, Estimate) else found
        for item in self.given:
            other_reading = item.other_reading or (None if item.ties is None else _PAST_A_TIE)
            for result in results:
                result.other_reading = result.other_reading or other_reading
                result.nan_is_open |= item.nan_is_open
                if item.widening > result.widening:
                    result.precision, result.widening = item.precision, item.widening
        return results

    def units(self, single: float, half: float = 0.0) -> float:
        """A relative error of so many roundings to float32, plus so many to the graph's type where that is a half."""
        if self.dtype == ir.DataType.DOUBLE and not self.stashes:
            return single * _DOUBLE_UNIT
        return single * UNIT + half * half_unit(self.dtype)

    def result(
        self,
        value: Any,
        spread: torch.Tensor | None = None,
        relative: float = 0.0,
        floor: float = 0.0,
        dtype: ir.DataType | None = None,
        **fields: Any,
    ) -> Estimate:
        """A computed output. Where its type is a half, it may be one more ULP of that type off."""
        result = self.unrounded(value, spread, dtype, **fields)
        if result.dtype not in FLOAT_TYPES:
            return result
        if result.dtype in HALF_TYPES:
            limits = torch.finfo(HALF_TYPES[result.dtype])
            relative, floor = relative + limits.eps, floor + limits.tiny * limits.eps
        result.relative, result.floor = relative, floor
        return result

    def unrounded(
        self, value: Any, spread: torch.Tensor | None = None, dtype: ir.DataType | None = None, **fields: Any
    ) -> Estimate:
        """An output that takes no rounding of its own."""
        dtype = (dtype or self.dtype or onnx_type(value)) if is_float(value) else onnx_type(value)
        result = Estimate(value, dtype, **fields)
        if is_float(value):
            result.held = value.to(result.spread_type)
        if spread is not None:
            result.spread = spread.to(result.spread_type).expand(tuple(value.shape))
        return result


Rule: TypeAlias = Callable[[Call], "Estimate | list[Estimate]"]
# Given a provider's outputs, the estimates for the choices that it made, as far as those are valid.
Choice: TypeAlias = Callable[[Call, Sequence[Estimate], Sequence[Any]], list[Estimate]]


def _generic_allowance(call: Call) -> list[Estimate]:
    require(call.is_exact, f"no bound carries an allowance through {call.node.op_type}")
    return [generic_estimate(value, call.dtype, call.arithmetic) for value in call.run(call.values)]


def total(terms: Iterable[torch.Tensor | None]) -> torch.Tensor | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def sensitivity(call: Call, value: torch.Tensor, positions: Iterable[int] | None = None) -> torch.Tensor | None:
    """How far the first output moves within the allowances of inputs in each of which it is monotonic."""
    moves = []
    for position in range(len(call.inputs)) if positions is None else positions:
        item = call.optional(position)
        if item is None or item.is_exact:
            continue
        values, bound = call.values, item.bound()
        # An unknown element stays unknown, even through a function that saturates.
        bound = bound.nan_to_num(torch.nan, torch.nan)
        low, high = (call.run(values, {position: values[position] + step})[0] for step in (-bound, bound))
        moves.append(torch.maximum(distance(low, value), distance(high, value)))
    return total(moves)


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """|a - b|, which is 0 between equal infinities."""
    return (a - b).abs_().masked_fill_(a == b, 0)
