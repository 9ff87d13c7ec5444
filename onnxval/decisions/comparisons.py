"""Flips of operators that test each element against a threshold."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxval.decisions.margins import (
    MAX_FLIPS,
    Array,
    Side,
    Site,
    counted,
    element_at,
    is_float,
    is_number,
    noise_near,
    smallest,
    widen,
)
from onnxval.report import Flip

BINARY = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
UNARY = frozenset({"NonZero", "Sign", "ThresholdedRelu"})


def find_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    changed = flipped(node, reference, candidate)
    return counted([flip_at(node, reference, candidate, position) for position in changed[:MAX_FLIPS]], len(changed))


def find_near_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    if node.op_type not in BINARY - {"Equal"} or not is_float(reference.inputs[0]):
        return []
    gaps = [widen(side.inputs[0]) - widen(side.inputs[1]) for side in (reference, candidate)]
    noise = noise_near(np.ravel(gaps[0]), np.ravel(gaps[1]), 0.0)
    margins = np.minimum(np.abs(gaps[0]), np.abs(gaps[1])).ravel()
    close = np.flatnonzero((margins < noise) & np.ravel(reference.outputs[0] == candidate.outputs[0]))
    closest = close[smallest(margins[close], 1)]
    return counted([flip_at(node, reference, candidate, position, near=True) for position in closest], len(close))


def flipped(node: ir.Node, reference: Side, candidate: Side) -> Array:
    """The flat positions at which the test came out differently."""
    if not is_number(reference.inputs[0]) or not is_number(candidate.inputs[0]):
        return np.empty(0, np.int64)
    return np.flatnonzero(_outcome(node, reference) != _outcome(node, candidate))


def flip_at(node: ir.Node, reference: Side, candidate: Side, position: int, near: bool = False) -> Flip:
    sides = operands(node, reference), operands(node, candidate)
    element = element_at(position, sides[0][0].shape)
    values, thresholds = ((float(sides[0][k][element]), float(sides[1][k][element])) for k in (0, 1))
    site = Site.of(node, reference.inputs[0], candidate.inputs[0])
    subject = f"element {list(element)} is"
    if thresholds[0] == thresholds[1]:
        return site.crossing("compare", element, subject, values, thresholds[0], noun="threshold", near=near)
    if values[0] == values[1]:
        return site.crossing("compare", element, subject, thresholds, values[0], noun="threshold", near=near)
    return site.overtaking(element, subject, values, thresholds, kind="compare", near=near)


def operands(node: ir.Node, side: Side) -> tuple[Array, ...]:
    """The tested values, then their thresholds (the smaller operand), broadcast to one shape."""
    if node.op_type in BINARY:
        return np.broadcast_arrays(*sorted(side.inputs[:2], key=lambda operand: -operand.size))
    return np.broadcast_arrays(side.inputs[0], _threshold(node))


def _threshold(node: ir.Node) -> float:
    return node.attributes.get_float("alpha", 1.0) if node.op_type == "ThresholdedRelu" else 0.0


def _outcome(node: ir.Node, side: Side) -> Array:
    if node.op_type == "NonZero":
        return np.asarray(widen(side.inputs[0]) != 0)
    if node.op_type == "ThresholdedRelu":
        return np.asarray(widen(side.inputs[0]) > _threshold(node))
    if node.op_type == "Sign":
        return np.nan_to_num(widen(side.outputs[0]))
    return np.asarray(side.outputs[0])
