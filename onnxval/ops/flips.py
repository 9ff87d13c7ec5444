"""Decisions: operators that turn one bit into a different answer, and the flips that they make."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxval.ops.core.decision import Choice, Decision, Entry, Observed
from onnxval.ops.table import op_of
from onnxval.report import Change, Flip

__all__ = [
    "Choice",
    "Entry",
    "Observed",
    "choice_of",
    "derived_outputs",
    "find_flips",
    "find_near_flips",
    "is_decision",
    "locate",
    "rounding_choice",
    "selects_rows",
]


def is_decision(node: ir.Node) -> bool:
    """Whether the node has a discrete step, so that it can flip."""
    return _decision(node) is not None


def selects_rows(node: ir.Node) -> bool:
    """Whether the node's discrete output (indices or a mask) chooses what later tensors hold."""
    decision = _decision(node)
    return decision is not None and decision.selects_rows


def find_flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    """The first few decisions that the sides took differently at a node that is right on both; `count` is the total."""
    decision = _seen_decision(node, reference, candidate)
    with np.errstate(all="ignore"):
        return decision.flips(node, reference, candidate) if decision else []


def find_near_flips(node: ir.Node, reference: Observed, candidate: Observed) -> list[Flip]:
    """Decisions that the sides took alike, but by a margin smaller than the noise between them."""
    decision = _seen_decision(node, reference, candidate)
    with np.errstate(all="ignore"):
        return decision.near_flips(node, reference, candidate) if decision and decision.near_flips else []


def locate(change: Change, node: ir.Node, reference: Observed, candidate: Observed) -> Flip | None:
    """The node's flip that cost or gave this very detection its place.

    A detection known only by its index in an NMS gains its box and score here.
    """
    decision = _seen_decision(node, reference, candidate)
    if decision is None or decision.locate is None:
        return None
    with np.errstate(all="ignore"):
        for keeper, detection in enumerate((change.reference, change.candidate)):
            if detection and (flip := decision.locate(detection, keeper, node, reference, candidate)):
                return flip
    return None


def choice_of(node: ir.Node, reference: Observed, candidate: Observed) -> Choice | None:
    """What the node chose on each side, so that its flips can be undone one at a time."""
    decision = _seen_decision(node, reference, candidate)
    return decision.choice(node, reference, candidate) if decision and decision.choice else None


def rounding_choice(node: ir.Node, reference: Observed, candidate: Observed) -> Choice:
    """The same for a node that rounds each element by itself."""
    theirs, ours = reference.outputs[0], candidate.outputs[0]

    def flip(entry: Entry, rival: Entry | None) -> Flip | None:
        output = theirs.copy()
        output.flat[entry[0]] = ours.flat[entry[0]]
        found = find_flips(node, reference, Observed(candidate.inputs, [output, *candidate.outputs[1:]]))
        return found[0] if found and found[0].count == 1 else None

    return Choice(([(at,) for at in np.flatnonzero(theirs != ours).tolist()], []), flip, is_elementwise=True)


def derived_outputs(node: ir.Node, position: int, given: ir.Value) -> dict[int, ir.Node]:
    """With the output at `position` forced to `given`, the nodes that compute its other outputs, by position."""
    decision = _decision(node)
    return decision.derived_outputs(node, position, given) if decision and decision.derived_outputs else {}


def _decision(node: ir.Node) -> Decision | None:
    decision = op_of(node).decision
    return decision if decision and decision.applies(node) else None


def _seen_decision(node: ir.Node, reference: Observed, candidate: Observed) -> Decision | None:
    """None unless the sides decided about the same elements, and what they decided was seen."""
    decision, sides = _decision(node), (reference, candidate)
    if decision is None:
        return None
    shapes = [[None if value is None else value.shape for value in side.inputs] for side in sides]
    seen = all(
        at < len(side.outputs) and side.outputs[at] is not None for side in sides for at in decision.outputs_needed
    )
    return decision if seen and shapes[0] == shapes[1] and reference.inputs[0].size else None
