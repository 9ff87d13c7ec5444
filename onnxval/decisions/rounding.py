"""Flips of operators that round to whole numbers: Floor, Ceil, Round, Cast and the quantizers."""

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
    smallest,
    widen,
)
from onnxval.report import Flip

TO_WHOLE = frozenset({"Floor", "Ceil", "Round"})
CASTS = frozenset({"Cast", "CastLike"})
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})

# A large tensor always has some element beside a step; sizes, counts and pyramid levels are small ones.
_NEAR_FLIP_ELEMENTS = 1024


def requantizes(node: ir.Node) -> bool:
    """Whether the node computes on quantized tensors and rounds its result back to integers."""
    return node.op_type.startswith("QLinear") or node.op_type == "QGemm"


def find_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    if not _rounds(node, reference) or not _rounds(node, candidate):
        return []
    results = widen(reference.outputs[0]), widen(candidate.outputs[0])
    # NaN and infinity were not rounded: they came in that way.
    finite = np.isfinite(widen(reference.inputs[0])) & np.isfinite(widen(candidate.inputs[0]))
    changed = np.flatnonzero((results[0] != results[1]) & finite)
    flips = []
    for position in changed[:MAX_FLIPS]:
        element = element_at(position, results[0].shape)
        values = _unrounded(node, reference, element), _unrounded(node, candidate, element)
        flip = _flip(node, reference, candidate, element, values)
        flip.description += f", giving {results[0][element]:g} and {results[1][element]:g}"
        flips.append(flip)
    return counted(flips, len(changed))


def find_near_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    if node.op_type in QUANTIZERS or not _rounds(node, reference) or reference.inputs[0].size > _NEAR_FLIP_ELEMENTS:
        return []
    values = [widen(side.inputs[0]).ravel() for side in (reference, candidate)]
    steps = _nearest_step(node, reference, values[0])
    margins = np.minimum(np.abs(values[0] - steps), np.abs(values[1] - steps))
    agreed = np.ravel(widen(reference.outputs[0]) == widen(candidate.outputs[0]))
    close = np.flatnonzero(agreed & (margins < np.abs(values[0] - values[1])))
    shape = reference.inputs[0].shape
    flips = [
        _flip(node, reference, candidate, element_at(at, shape), (values[0][at], values[1][at]), near=True)
        for at in close[smallest(margins[close], 1)]
    ]
    return counted(flips, len(close))


def find_requantized_flips(node: ir.Node, reference: Side, candidate: Side) -> list[Flip]:
    """The value before rounding is never seen, so these flips give the two levels and have no margin.

    Once the integer inputs differ, so must the output: that is an echo of an earlier flip.
    """
    results = reference.outputs[0], candidate.outputs[0]
    if is_float(results[0]) or results[0].shape != results[1].shape:
        return []
    changed = np.flatnonzero(results[0] != results[1])
    if not len(changed) or not all(map(np.array_equal, reference.inputs, candidate.inputs)):
        return []
    flips = []
    for position in changed[:MAX_FLIPS]:
        element = element_at(position, results[0].shape)
        levels = float(results[0][element]), float(results[1][element])
        subject = f"from the same inputs, element {list(element)} rounds to"
        flip = Site.of(node, *results).crossing("round", element, subject, levels, sum(levels) / 2, noun="step at")
        flip.margin_ulps = None
        flips.append(flip)
    return counted(flips, len(changed))


def _rounds(node: ir.Node, side: Side) -> bool:
    source, result = side.inputs[0], side.outputs[0]
    if not is_float(source):
        return False
    return node.op_type not in CASTS or result.dtype == bool or "int" in result.dtype.name


def _flip(
    node: ir.Node,
    reference: Side,
    candidate: Side,
    element: tuple[int, ...],
    values: tuple[float, float],
    near: bool = False,
) -> Flip:
    if node.op_type in QUANTIZERS and is_float(reference.outputs[0]):
        step = (float(reference.outputs[0][element]) + float(candidate.outputs[0][element])) / 2
    else:
        step = float(_nearest_step(node, reference, np.array((float(values[0]) + float(values[1])) / 2)))
    subject = f"element {list(element)}{' over its scale' if node.op_type in QUANTIZERS else ''} is"
    site = Site.of(node, reference.inputs[0], candidate.inputs[0])
    return site.crossing("round", element, subject, values, step, noun="step at", near=near)


def _nearest_step(node: ir.Node, side: Side, values: Array) -> Array:
    if node.op_type in ("Floor", "Ceil"):
        return np.rint(values)
    if node.op_type not in CASTS:
        return np.floor(values) + 0.5
    if side.outputs[0].dtype == bool:
        return np.zeros_like(values)
    # Truncation has no step at zero.
    return np.copysign(np.maximum(np.rint(np.abs(values)), 1), values)


def _unrounded(node: ir.Node, side: Side, element: tuple[int, ...]) -> float:
    value = float(side.inputs[0][element])
    if node.op_type not in QUANTIZERS:
        return value
    scale = side.outputs[1] if node.op_type == "DynamicQuantizeLinear" else side.inputs[1]
    if scale.size > 1:
        axis = node.attributes.get_int("axis", 1) % len(element)
        block = node.attributes.get_int("block_size", 0)
        scale = scale[(*element[:axis], element[axis] // block, *element[axis + 1 :]) if block else element[axis]]
    return float(np.float32(value) / np.float32(np.ravel(scale)[0]))
