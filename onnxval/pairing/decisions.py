"""Decisions that both sides took correctly: did they take them alike, and by what margin?"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from onnxval.audit.bodies import has_bodies
from onnxval.audit.own_error import slot_estimate, slot_value
from onnxval.audit.steps import Step
from onnxval.load.model import Value
from onnxval.numerics.convert import numpy_type, to_numpy
from onnxval.ops import Trait, Unsupported, flips, op_of
from onnxval.report import Flip

# A sampled element has taken another pixel if it moved this many times as far as any element of the image.
_JUMP = 4
# Up to this many elements, such as the boxes' edges, a rounding's values are kept.
_SMALL_STEP = 1 << 16


@dataclass(frozen=True)
class Selection:
    """A node that chose other rows on the candidate, or rounded otherwise, with what each side read and made."""

    name: str
    node: ir.Node
    sides: tuple[flips.Observed, flips.Observed]


@dataclass
class Decisions:
    """`rows` and `steps` hold, for each top-level node and by tensor, what would force the reference's decision.

    `rows` is for the nodes that choose rows. `steps` is for those that rounded or sampled otherwise, as far as
    `budget` bytes go.
    """

    budget: int
    flips: list[Flip] = field(default_factory=list)
    near_flips: list[Flip] = field(default_factory=list)
    selections: list[Selection] = field(default_factory=list)
    rows: dict[str, dict[str, Value]] = field(default_factory=dict)
    steps: dict[str, dict[str, Value]] = field(default_factory=dict)
    small_steps: dict[str, Selection] = field(default_factory=dict)

    def keep_rows(self, step: Step, reference: Step) -> None:
        if flips.selects_rows(step.node) or has_bodies(step.node):
            chosen = ((value, reference.observed.get(position)) for position, value in enumerate(step.node.outputs))
            if rows := {value.name or "": to_numpy(choice) for value, choice in chosen if _is_discrete(choice)}:
                self.rows[step.name] = rows

    def follow(self, name: str, step: Step, reference: Step, same_outputs: bool) -> None:
        """Inputs inside a fused region are the oracle's; outputs must have been seen."""
        selects = flips.selects_rows(step.node)
        if not (flips.is_decision(step.node) and step.observed and reference.observed) or (
            same_outputs and not selects
        ):
            return
        try:
            sides = _observed(reference), _observed(step)
        except Unsupported:
            return
        found = [] if same_outputs else flips.find_flips(step.node, *sides)
        near = flips.find_near_flips(step.node, *sides) if selects else []
        self.flips += [dataclasses.replace(flip, node=name) for flip in found]
        self.near_flips += [dataclasses.replace(flip, node=name) for flip in near]
        if found and selects:
            self.selections.append(Selection(name, step.node, sides))
        elif found and name == step.name and self.budget > 0:
            forced = _with_reference_steps(step, *sides)
            self.steps[name] = {step.node.outputs[0].name or "": forced}
            self.budget -= forced.nbytes
            if forced.size <= _SMALL_STEP and sides[0].inputs[0].shape == forced.shape:
                self.small_steps[name] = Selection(name, step.node, sides)


def _is_discrete(value: Value) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_floating_point()


def _observed(step: Step) -> flips.Observed:
    outputs = [to_numpy(step.observed.get(position)) for position in range(len(step.node.outputs))]
    return flips.Observed([slot_value(slot, step.device) for slot in step.inputs], outputs, _doubt(step))


def _doubt(step: Step) -> float:
    """How far the oracle's value for a sampler's unexposed image may be from the runtime's."""
    slot = step.inputs[0]
    if not op_of(step.node).has(Trait.SAMPLES) or slot is None or slot.source is None:
        return 0.0
    bound = slot_estimate(slot, step.device).bound()
    return float(bound.max()) if bound.numel() else 0.0


def _with_reference_steps(step: Step, reference: flips.Observed, candidate: flips.Observed) -> np.ndarray:
    """The candidate's output with its flips undone. A sampler keeps its other error, or forcing proved nothing."""
    theirs, ours, declared = reference.outputs[0], candidate.outputs[0], step.node.outputs[0].dtype
    if op_of(step.node).has(Trait.SAMPLES):
        images = [side.inputs[0].astype(np.float64) for side in (reference, candidate)]
        noise = np.fmax.reduce(np.abs(images[0] - images[1]), axis=None, initial=0) + reference.doubt + candidate.doubt
        gaps = np.abs(theirs.astype(np.float64) - ours.astype(np.float64))
        theirs = np.where(gaps <= max(_JUMP * noise, np.nanmax(gaps) / 100), ours, theirs)
    return np.array(theirs, declared.numpy() if declared else numpy_type(ours))
