"""Whether rounding can account for the gap between a module's tensor and the graph's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxval.load.model import reads, subgraphs
from onnxval.numerics.convert import SIGNED_OF_SIZE, TORCH_TYPES
from onnxval.numerics.difference import is_float
from onnxval.ops import Trait, flips, op_of
from onnxval.source.lookup import difference, is_comparable

_FLOAT32_TOLERANCE = 1e-5
_STEPS_OF_NARROW_TYPES = 4
# Rounding that exceeds the tolerance more often than this is no agreement any more, and is left unjudged.
ROUNDING_RANGE = 100
# A close call tips over in only some draws.
_DRAWS, _DRAWS_WITH_DECISIONS = 2, 8
_SLACK = 4
# So many draws that a tie which none of them breaks is no tie.
_DRAWS_TO_RULE_OUT = 32
# An element that a draw moves this far, relative to its size, was chosen otherwise.
_JUMP = 0.01
# A close call that no draw reached may account for this share of the elements that stay put.
_MOST_UNREACHED = 0.02


def tolerance_for(types: Iterable[torch.dtype]) -> float:
    """The relative distance within which two tensors are the same, where these float types are at work."""
    steps = (_STEPS_OF_NARROW_TYPES * torch.finfo(dtype).eps for dtype in types)
    return max([_FLOAT32_TOLERANCE, *steps])


def tolerances_in(graph: ir.Graph) -> dict[ir.Value, float]:
    """For each tensor, that of the narrowest type which it comes from."""
    found = {value: _tolerance_of(value.dtype) for value in (*graph.inputs, *graph.initializers.values())}
    for node in graph:
        inner = [node, *(each for body in subgraphs(node) for each in body.all_nodes())]
        tolerances = (_tolerance_of(dtype) for each in inner for dtype in _types_made(each))
        read = (found.get(value, 0.0) for value in reads(node))
        found |= dict.fromkeys(node.outputs, max([_FLOAT32_TOLERANCE, *tolerances, *read]))
    return found


def _types_made(node: ir.Node) -> list[ir.DataType | None]:
    cast = [ir.DataType(node.attributes.get_int("to") or 1)] if op_of(node).has(Trait.CASTS) else []
    return [*cast, *(value.dtype for value in node.outputs)]


def _tolerance_of(dtype: ir.DataType | None) -> float:
    is_narrow = dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return tolerance_for([TORCH_TYPES[dtype.numpy()]] if dtype is not None and is_narrow else [])


def float_types(values: Iterable[Any]) -> set[torch.dtype]:
    return {each.dtype for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()}


@dataclass(frozen=True)
class Disturbance:
    """Another way to have rounded what a node reads."""

    draw: int

    def __call__(self, node: ir.Node, scope: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        ranks = flips.selects_rows(node) and not _gives_mask(node)
        return {value: self._disturbed(each, ranks) if is_float(each) else each for value, each in scope.items()}

    def _disturbed(self, tensor: torch.Tensor, breaks_ties: bool) -> torch.Tensor:
        """The last bits become a hash of the others, so that equal values stay equal, as `x == x.max()` needs."""
        low = 4 if tensor.element_size() > 2 else 2
        bits = tensor.contiguous().view(SIGNED_OF_SIZE[tensor.element_size()])
        high = bits >> low
        mixed = (high.long() + self.draw * 7919) * 2654435761
        hashed = ((mixed ^ (mixed >> 17)) * 40503 >> 11) & ((1 << low) - 1)
        # A whole number is most likely exact on both sides.
        is_exact = (tensor == tensor.round()) | tensor.isnan()
        result = torch.where(is_exact, tensor, ((high << low) | hashed.to(bits.dtype)).view(tensor.dtype))
        if not breaks_ties:
            return result
        # PyTorch promises no order among equal scores.
        limits, generator = torch.finfo(tensor.dtype), torch.Generator().manual_seed(self.draw)
        noise = torch.randn(tensor.shape, generator=generator).to(tensor)
        return result + noise * (2 * limits.eps * result.abs().nan_to_num(0, 0, 0) + limits.tiny / limits.eps)


def _gives_mask(node: ir.Node) -> bool:
    """A comparison is exact, so it leaves no choice among equals."""
    schema = onnx.defs.get_schema(node.op_type, node.version or 1, node.domain)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return allowed.get(schema.outputs[0].type_str) == ["tensor(bool)"]


def is_rounding(
    expected: torch.Tensor, actual: Any, nodes: list[ir.Node], disturbed: Callable[[Disturbance], Any], tolerance: float
) -> bool:
    """`disturbed` runs the `nodes` again. Rows that merely swap places excuse no change of their values."""
    if not is_comparable(actual):
        return False
    needed = _gaps(expected, actual)
    decides = any(op_of(node).decision or op_of(node).control_flow for node in nodes)
    draws = (disturbed(Disturbance(draw)) for draw in range(_DRAWS_WITH_DECISIONS if decides else _DRAWS))
    reached = (_gaps(actual, each) for each in draws if is_comparable(each))
    if not any(all(gap <= _SLACK * moved for gap, moved in zip(needed, each, strict=True)) for each in reached):
        return False
    if not decides or needed[0] <= ROUNDING_RANGE * tolerance:
        return True
    more = (disturbed(Disturbance(draw)) for draw in range(_DRAWS_TO_RULE_OUT))
    return _moves_what_differs(expected, actual, more, tolerance)


def _moves_what_differs(expected: torch.Tensor, actual: torch.Tensor, draws: Iterable[Any], tolerance: float) -> bool:
    """A tie excuses the elements that it moves, and not the rest of the tensor."""
    own = actual.double().nan_to_num(0, 0, 0)
    gap, reach = (expected.double().nan_to_num(0, 0, 0) - own).abs(), torch.zeros_like(own)
    jump, noise = (_JUMP * own.abs(), 10 * tolerance * own.abs()) if is_float(actual) else (0, 0)
    for each in filter(is_comparable, draws):
        if each.shape != own.shape:
            return True
        reach = reach.maximum((each.double().nan_to_num(0, 0, 0) - own).abs())
        if not ((reach <= jump) & (gap > _SLACK * reach + noise)).any():
            return True
    fixed = reach <= jump
    return int((fixed & (gap > _SLACK * reach + noise)).sum()) <= _MOST_UNREACHED * int(fixed.sum())


def _gaps(first: torch.Tensor, second: torch.Tensor) -> tuple[float, float, bool]:
    """As they are, in any order, and whether the shapes differ."""
    if first.shape != second.shape:
        return 0.0, 0.0, True
    gap = difference(first, second).size
    if gap <= ROUNDING_RANGE * _FLOAT32_TOLERANCE:
        return gap, 0.0, False
    in_any_order = difference(*(each.reshape(-1).double().sort().values for each in (first, second))).relative_l2
    return gap, in_any_order if in_any_order > _FLOAT32_TOLERANCE else 0.0, False
