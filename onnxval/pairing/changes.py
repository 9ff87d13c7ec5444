"""Whether what a twin has changed has an effect, and whether that reaches an output."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from onnxval.audit.findings import Finding, Unknown, Wrong
from onnxval.audit.own_error import estimates_of, oracle_failure, region_of, slot_tensor
from onnxval.audit.steps import Step
from onnxval.numerics.difference import heat_map, is_float, measure
from onnxval.numerics.slices import measure_by_slice
from onnxval.ops import Trait, Unsupported, evaluate, op_of
from onnxval.pairing.changed_nodes import REEXPORT, compare_nodes, describe_weight
from onnxval.pairing.integer_weights import IntegerWeights
from onnxval.report import Difference

# Where the error falls this many times at a rewritten node, the two graphs have rejoined.
COLLAPSE = 10
# A normalisation cancels a shift: the error falls at least this many times, to that of rounding.
_CANCELLED = 1000


@dataclass(frozen=True)
class _Suspicion:
    error: float
    # Whether a node that might have undone the change lies between the last measurement and here.
    rewritten: bool
    is_clamp: bool = False
    # A quantizer replaces many nodes, and its noise swells and fades. There, only another change undoes this one.
    is_firm: bool = False

    def is_undone(self, gap: Difference, cancels: Callable[[], bool]) -> bool:
        if not gap.differing or ((self.rewritten or self.is_clamp) and gap.size * COLLAPSE < self.error):
            return True
        return gap.size <= min(REEXPORT, self.error / _CANCELLED) and cancels()


class TwinChanges:
    """Follows each changed node's effect downstream. Only one that reaches an output is a finding."""

    def __init__(self, prefix: str, reference: ir.Graph, twin: ir.Graph) -> None:
        self._prefix, self._integer_weights = prefix, IntegerWeights(reference, twin)
        self._findings: dict[str, Finding] = {}
        self._carried: dict[ir.Value, dict[str, _Suspicion]] = {}

    def visit(self, step: Step, partner: Step | None, gap: Difference | None) -> bool:
        """Returns whether the node has weights that were cast or quantized."""
        carried: dict[str, _Suspicion] = {}
        for value in () if op_of(step.node).has(Trait.READS_SHAPE) else step.slots:
            carried |= self._carried.get(value, {})
        change, narrowed = compare_nodes(step, partner) if partner is not None else (None, False)
        weight = self._integer_weights.changed(step.node) if change is None else None
        if partner is None or change or weight:
            carried = {
                name: dataclasses.replace(each, rewritten=each.rewritten or bool(change or weight) or not each.is_firm)
                for name, each in carried.items()
            }
        if weight is not None:
            region = region_of([step.node], self._prefix)
            self._findings[step.name] = Wrong(region, describe_weight(weight), cause="model", confirmed=True)
            carried[step.name] = _Suspicion(weight.relative_l2, bool(carried), is_firm=True)
        elif partner and change and (effect := self._weigh(step, partner, change.description, gap)):
            is_firm = self._integer_weights.applies and not self._integer_weights.may_be_folded(partner.node)
            carried[step.name] = _Suspicion(effect, bool(carried), change.is_clamp, is_firm)
        if gap is not None:
            carried = {
                name: each if each.is_clamp else _Suspicion(gap.size, False, is_firm=each.is_firm)
                for name, each in carried.items()
                if not each.is_undone(gap, lambda: partner is not None and _cancels(step, partner))
            }
        if carried:
            self._carried.update(dict.fromkeys(step.node.outputs, carried))
        return narrowed

    def _weigh(self, step: Step, partner: Step, change: str, gap: Difference | None) -> float:
        """Notes the change, and returns the size of its effect."""
        region = region_of([step.node], self._prefix)
        try:
            effect = _effect(step, partner)
        except Unsupported as error:
            self._findings[step.name] = Unknown(region, f"{change}, to what effect is not known ({error})", failed=True)
            return REEXPORT if gap is None else gap.size * (gap.size > REEXPORT)
        seen = partner.observed.get(0), step.observed.get(0)
        is_first = effect and not self._findings and all(each is not None for each in seen)
        drawn = heat_map(region.tensors[0], *seen) if is_first else None
        if effect:
            self._findings[step.name] = Wrong(region, change, cause="model", confirmed=True, heat_map=drawn)
        return effect

    def findings(self, graph: ir.Graph) -> list[Finding]:
        reached = {name for value in graph.outputs for name in self._carried.get(value, {})}
        return [finding for name, finding in self._findings.items() if name in reached]


def _effect(step: Step, partner: Step) -> float:
    """How far the reference's node would be from the twin's on the twin's tensors; 0 if only rounding parts them."""
    data = iter([slot for slot in step.inputs if slot is not None and not slot.constant])
    slots = [slot if slot is None or slot.constant else next(data, slot) for slot in partner.inputs]
    given = {value: slot for value, slot in zip(partner.node.inputs, slots, strict=True) if value and slot}
    unchanged = dataclasses.replace(partner, index=step.index, slots=given, estimates={})
    try:
        pairs = list(zip(estimates_of(unchanged), estimates_of(step), strict=False))
    except (RuntimeError, ValueError, IndexError) as error:
        raise Unsupported(oracle_failure(error)) from error
    effect = 0.0
    for expected, actual in pairs:
        gap = measure_by_slice("", expected.held, actual.held)
        has_numbers = is_float(expected.held) and gap.elements
        largest = float(expected.held.nan_to_num(0, 0, 0).abs().max()) if has_numbers else 0
        if gap.size > REEXPORT or gap.max_abs > REEXPORT * largest:
            effect = max(effect, gap.size)
    return effect


def _input_tensors(step: Step) -> list[Any]:
    return [None if slot is None else slot_tensor(slot, step.device) for slot in step.inputs]


def _cancels(step: Step, partner: Step) -> bool:
    """Whether the node ignores the gap in its first input on other values too, as a saturated one does not."""
    try:
        ours, theirs = _input_tensors(step), _input_tensors(partner)
        if not (is_float(ours[0]) and is_float(theirs[0])) or ours[0].shape != theirs[0].shape or not ours[0].numel():
            return False
        shift = ours[0] - theirs[0]
        probe = torch.randn(shift.shape, generator=torch.Generator().manual_seed(0)).to(shift)
        gap = measure("", *(evaluate(step.node, [x, *ours[1:]])[0] for x in (probe, probe + shift)))
    except Unsupported:
        return False
    return max(gap.size, gap.max_abs) * _CANCELLED < min(1.0, float(shift.abs().max()))
