"""Decisions: operators that turn one bit into a different answer, and the flips that they make."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxval.decisions import comparisons, ranking, rounding, samplers, suppression
from onnxval.decisions.margins import Side
from onnxval.load.model import Value
from onnxval.report import Flip

__all__ = ["find_flips", "find_near_flips", "is_decision", "selects_rows"]

Finder = Callable[[ir.Node, Side, Side], list[Flip]]

_SELECTORS = comparisons.BINARY | {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero"}
_FAMILIES = {
    **dict.fromkeys(comparisons.BINARY | comparisons.UNARY, comparisons),
    **dict.fromkeys(rounding.TO_WHOLE | rounding.CASTS | rounding.QUANTIZERS, rounding),
    **dict.fromkeys(ranking.RANKERS, ranking),
    **dict.fromkeys(samplers.SAMPLERS, samplers),
    "NonMaxSuppression": suppression,
}


def is_decision(node: ir.Node) -> bool:
    """Whether the node has a discrete step, so that it can flip."""
    if node.domain not in ("", "com.microsoft"):
        return False
    if node.op_type in rounding.CASTS:
        source = node.inputs[0].dtype if node.inputs[0] is not None else None
        target = ir.DataType(node.attributes.get_int("to", 0)) if node.op_type == "Cast" else node.outputs[0].dtype
        return (source is None or source.is_floating_point()) and not (target and target.is_floating_point())
    if node.op_type in samplers.SAMPLERS:
        return samplers.has_discrete_step(node)
    return node.op_type in _FAMILIES or rounding.requantizes(node)


def selects_rows(node: ir.Node) -> bool:
    """Whether the node's discrete output (indices or a mask) chooses what later tensors hold."""
    return node.domain == "" and node.op_type in _SELECTORS


def find_flips(
    node: ir.Node,
    reference_inputs: Sequence[Value],
    reference_outputs: Sequence[Value],
    candidate_inputs: Sequence[Value],
    candidate_outputs: Sequence[Value],
    doubts: tuple[float, float] = (0.0, 0.0),
) -> list[Flip]:
    """The first few decisions that the sides took differently at a node that is right on both; `count` is the total."""
    reference = side(reference_inputs, reference_outputs, doubts[0])
    candidate = side(candidate_inputs, candidate_outputs, doubts[1])
    if not is_decision(node) or not comparable(node, reference, candidate):
        return []
    find: Finder = rounding.find_requantized_flips if rounding.requantizes(node) else _FAMILIES[node.op_type].find_flips
    with np.errstate(all="ignore"):
        return find(node, reference, candidate)


def find_near_flips(
    node: ir.Node,
    reference_inputs: Sequence[Value],
    reference_outputs: Sequence[Value],
    candidate_inputs: Sequence[Value],
    candidate_outputs: Sequence[Value],
) -> list[Flip]:
    """Decisions that the sides took alike, but by a margin smaller than the noise between them."""
    reference, candidate = side(reference_inputs, reference_outputs), side(candidate_inputs, candidate_outputs)
    if not is_decision(node) or rounding.requantizes(node) or not comparable(node, reference, candidate):
        return []
    find: Finder = _FAMILIES[node.op_type].find_near_flips
    with np.errstate(all="ignore"):
        return find(node, reference, candidate)


def side(inputs: Sequence[Value], outputs: Sequence[Value], doubt: float = 0.0) -> Side:
    given, made = ([None if value is None else np.asarray(value) for value in values] for values in (inputs, outputs))
    return Side(given, made, doubt)


def comparable(node: ir.Node, reference: Side, candidate: Side) -> bool:
    """Whether the sides decided about the same elements, and what they decided was seen."""
    shapes = [[None if value is None else value.shape for value in one.inputs] for one in (reference, candidate)]
    needed = 2 if node.op_type in ("TopK", "DynamicQuantizeLinear") else 1
    seen = all(sum(value is not None for value in one.outputs[:needed]) == needed for one in (reference, candidate))
    return seen and shapes[0] == shapes[1] and bool(reference.inputs[0].size)
