"""Operators that test each element against a threshold, and the logic on their results."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics import margins
from onnxval.numerics.difference import as_numbers
from onnxval.numerics.margins import (
    Array,
    Site,
    counted,
    element_at,
    is_number,
    listed,
    noise_near,
    smallest,
    widen,
)
from onnxval.ops.core.allowances import decided, exact_only, rearranged, step_function
from onnxval.ops.core.call import Call, distance, total
from onnxval.ops.core.decision import Choice, Decision, Entry, Observed, is_score_of
from onnxval.ops.core.element_types import TRITON_FLOATS, covering, indexed, moved, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.formulas import binary_formula, unary_formula
from onnxval.ops.core.readings import int64_compared_by_halves
from onnxval.ops.core.record import Op, Triton
from onnxval.ops.elementwise import folded, of_one_input
from onnxval.report import Detection, Flip


def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


def non_zero(x: Tensor) -> Tensor:
    require(x.ndim, "NonZero of a scalar, on whose shape implementations disagree")
    return x.nonzero().T


def _comparison_allowance(call: Call) -> Estimate:
    value = call.run(call.helds)[0]
    slack = total(item.allowance for item in call.given)
    if slack is None:
        return call.unrounded(value)
    gap = (as_numbers(call[0].value) - as_numbers(call[1].value)).abs_()
    return decided(call, value, ~(gap > slack) & (slack != 0))


def _class_allowance(call: Call) -> Estimate:
    x = call[0]
    unknown = total([None if x.spread is None else ~x.spread.isfinite(), x.held.isnan() if x.nan_is_open else None])
    return decided(call, call.run(call.helds)[0], unknown)


def _logic_allowance(call: Call) -> Estimate:
    return decided(call, call.run(call.helds)[0], total(item.bound() > 0 for item in call.given if not item.is_exact))


def _where_allowance(call: Call) -> list[Estimate]:
    (result,) = rearranged(call, (1, 2))
    if not call[0].is_exact:
        either_way = (call[0].bound() > 0).expand(result.held.shape)
        jump = distance(as_numbers(call[1].held), as_numbers(call[2].held))
        jump = (jump + call[1].bound() + call[2].bound()).where(either_way, 0)
        result.spread, result.ties = total([result.spread, jump.to(result.spread_type)]), either_way
    return [result]


def _flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    changed = _flipped(node, reference, candidate)
    if not len(changed):
        return []
    chosen = changed[listed(_are_close(node, reference, candidate, changed))]
    return counted([_flip_at(node, reference, candidate, position) for position in chosen], len(changed))


def _near_flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    if not margins.is_float(reference.inputs[0]):
        return []
    gaps = [widen(side.inputs[0]) - widen(side.inputs[1]) for side in (reference, candidate)]
    noise = noise_near(np.ravel(gaps[0]), np.ravel(gaps[1]), 0.0)
    distances = np.minimum(np.abs(gaps[0]), np.abs(gaps[1])).ravel()
    near = np.flatnonzero((distances < noise) & np.ravel(reference.outputs[0] == candidate.outputs[0]))
    # What is zero on both sides was clipped or masked, and no noise reaches it.
    near = near[np.logical_or(*(_operands(node, side)[0].flat[near] != 0 for side in (reference, candidate)))]
    near = near[_are_close(node, reference, candidate, near, near=True)]
    nearest = near[smallest(distances[near], 1)]
    return counted([_flip_at(node, reference, candidate, position, near=True) for position in nearest], len(near))


def _are_close(node: ir.Node, reference: Observed, candidate: Observed, positions: Array, near: bool = False) -> Array:
    """Whether neither operand is far from its value on the other side."""
    sides = _operands(node, reference), _operands(node, candidate)
    (x, cut), (other_x, other_cut) = ([widen(operand.flat[positions]) for operand in side] for side in sides)
    tested, against = (Site.of(node, *operand) for operand in zip(*sides, strict=True))
    return (tested.are_near if near else tested.are_close)(x, other_x, cut) & against.are_close(cut, other_cut, x)


def _flipped(node: ir.Node, reference: Observed, candidate: Observed) -> Array:
    """The flat positions at which the test came out differently."""
    if not is_number(reference.inputs[0]) or not is_number(candidate.inputs[0]):
        return np.empty(0, np.int64)
    return np.flatnonzero(_outcome(node, reference) != _outcome(node, candidate))


def _flip_at(node: ir.Node, reference: Observed, candidate: Observed, position: int, near: bool = False) -> Flip:
    sides = _operands(node, reference), _operands(node, candidate)
    element = element_at(position, sides[0][0].shape)
    values, thresholds = ((float(sides[0][k][element]), float(sides[1][k][element])) for k in (0, 1))
    site = Site.of(node, reference.inputs[0], candidate.inputs[0])
    subject = f"element {list(element)} is"
    if thresholds[0] == thresholds[1]:
        flip = site.crossing("compare", element, subject, values, thresholds[0], noun="threshold", near=near)
    elif values[0] == values[1]:
        flip = site.crossing("compare", element, subject, thresholds, values[0], noun="threshold", near=near)
    else:
        flip = site.overtaking(element, subject, values, thresholds, kind="compare", near=near)
    return replace(flip, close=bool(_are_close(node, reference, candidate, np.array([position]), near)[0]))


def _operands(node: ir.Node, side: Observed) -> tuple[Array, ...]:
    """The tested values, then their thresholds (the smaller operand), broadcast to one shape."""
    if len(side.inputs) == 2:
        return np.broadcast_arrays(*sorted(side.inputs[:2], key=lambda operand: -operand.size))
    return np.broadcast_arrays(side.inputs[0], _threshold(node))


def _threshold(node: ir.Node) -> float:
    return node.attributes.get_float("alpha", 1.0) if node.op_type == "ThresholdedRelu" else 0.0


def _outcome(node: ir.Node, side: Observed) -> Array:
    if node.op_type == "NonZero":
        return np.asarray(widen(side.inputs[0]) != 0)
    if node.op_type == "ThresholdedRelu":
        return np.asarray(widen(side.inputs[0]) > _threshold(node))
    if node.op_type == "Sign":
        return np.nan_to_num(widen(side.outputs[0]))
    return np.asarray(side.outputs[0])


def _locate(detection: Detection, keeper: int, node: ir.Node, reference: Observed, candidate: Observed) -> Flip | None:
    positions = _flipped(node, reference, candidate)
    tested = _operands(node, (reference, candidate)[keeper])[0]
    if detection.score is None:
        found = positions[positions == detection.anchor]
    else:
        found = positions[is_score_of(detection, widen(tested.flat[positions]))]
    return _flip_at(node, reference, candidate, found[0]) if len(found) else None


def _choice(node: ir.Node, reference: Observed, candidate: Observed) -> Choice:
    flipped: list[Entry] = [(at,) for at in _flipped(node, reference, candidate).tolist()]
    return Choice((flipped, []), lambda entry, _: _flip_at(node, reference, candidate, entry[0]), is_elementwise=True)


_TEST = Decision(_flips, selects_rows=True, locate=_locate, choice=_choice)
_INEQUALITY = replace(_TEST, near_flips=_near_flips)
_comparison = partial(Op, allowance=_comparison_allowance, decision=_INEQUALITY)
_step = partial(Op, allowance=partial(step_function, nan_is_open=True), decision=Decision(_flips))

OPS = [
    _comparison("Equal", folded(torch.eq), triton=binary_formula("equal"), decision=_TEST),
    _comparison("Less", folded(torch.lt), triton=binary_formula("less")),
    _comparison("LessOrEqual", folded(torch.le), triton=binary_formula("less_or_equal")),
    _comparison("Greater", folded(torch.gt), triton=binary_formula("greater")),
    _comparison("GreaterOrEqual", folded(torch.ge), triton=binary_formula("greater_or_equal")),
    _step("Sign", sign, since=9, departure=int64_compared_by_halves, triton=unary_formula("sign")),
    _step("ThresholdedRelu", thresholded_relu, triton=unary_formula("thresholded_relu", alpha=1.0)),
    Op("NonZero", non_zero, since=9, types=indexed, allowance=exact_only, decision=Decision(_flips, selects_rows=True)),
    Op("IsNaN", of_one_input(torch.isnan), allowance=_class_allowance),
    Op("IsInf", is_inf, since=10, allowance=_class_allowance),
    Op("Not", of_one_input(torch.logical_not), allowance=_logic_allowance),
    Op("And", folded(torch.logical_and), allowance=_logic_allowance),
    Op("Or", folded(torch.logical_or), allowance=_logic_allowance),
    Op("Xor", folded(torch.logical_xor), allowance=_logic_allowance),
    Op(
        "Where",
        where,
        since=9,
        types=moved,
        allowance=_where_allowance,
        triton=Triton("elementwise.where", types=covering(*TRITON_FLOATS, inputs=slice(1, None))),
    ),
]
