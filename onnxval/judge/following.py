"""Following a decision that both sides took correctly: did they take it alike, and by what margin?"""

from __future__ import annotations

import dataclasses

import numpy as np
import torch

from onnxval.judge.bodies import has_bodies
from onnxval.judge.findings import Decision, Findings
from onnxval.judge.own_error import slot_estimate, slot_value
from onnxval.judge.trace import Step
from onnxval.load.model import Value
from onnxval.numerics.convert import to_numpy
from onnxval.ops import Trait, Unsupported, op_of
from onnxval.ops import flips as decisions

_MOST_ROUNDINGS = 8
_ROUNDINGS = {"Floor", "Ceil", "Round", "Cast", "CastLike"}


def keep_choices(step: Step, reference: Step, found: Findings) -> None:
    if decisions.selects_rows(step.node) or has_bodies(step.node):
        for value, position in zip(step.node.outputs, range(len(reference.node.outputs)), strict=False):
            choice = reference.observed.get(position)
            if isinstance(choice, torch.Tensor) and not choice.is_floating_point():
                found.choices[value.name or ""] = to_numpy(choice)


def follow(name: str, step: Step, reference: Step, same_outputs: bool, found: Findings) -> bool:
    """Returns whether it flipped. Inputs inside a fused region are the oracle's; outputs must have been seen."""
    selects = decisions.selects_rows(step.node)
    if not (decisions.is_decision(step.node) and step.observed and reference.observed) or (
        same_outputs and not selects
    ):
        return False
    try:
        values = decisions.Observed(*_values(reference)), decisions.Observed(*_values(step))
    except Unsupported:
        return False
    if not same_outputs:
        values[0].doubt, values[1].doubt = _doubt(reference), _doubt(step)
    flips = [] if same_outputs else decisions.find_flips(step.node, *values)
    near = decisions.find_near_flips(step.node, *values) if selects else []
    found.flips += [dataclasses.replace(flip, node=name) for flip in flips]
    found.near_flips += [dataclasses.replace(flip, node=name) for flip in near]
    if flips and selects:
        found.decisions.append(Decision(name, step.node, name, values))
    if flips and step.node.op_type in _ROUNDINGS and len(found.roundings) < _MOST_ROUNDINGS:
        found.roundings[name] = np.array(values[0].outputs[0])
    return bool(flips)


def _values(step: Step) -> tuple[list[Value], list[Value]]:
    outputs = [to_numpy(step.observed.get(position)) for position in range(len(step.node.outputs))]
    return [slot_value(slot, step.device) for slot in step.inputs], outputs


def _doubt(step: Step) -> float:
    """How far the oracle's value for a sampler's unexposed image may be from the provider's."""
    slot = step.inputs[0]
    if not op_of(step.node).has(Trait.SAMPLES) or slot is None or slot.source is None:
        return 0.0
    bound = slot_estimate(slot, step.device).bound()
    return float(bound.max()) if bound.numel() else 0.0
