"""Telling a twin's changed weight or attribute from casting, quantizing and rewriting that changes nothing."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from onnxval.audit.findings import Finding, Unknown, Wrong
from onnxval.audit.own_error import estimates_of, oracle_failure, region_of, slot_estimate
from onnxval.audit.steps import Slot, Step
from onnxval.load.lineage import upstream
from onnxval.load.model import subgraphs
from onnxval.numerics.difference import heat_map, is_float, measure, same_bits
from onnxval.numerics.slices import measure_by_slice
from onnxval.ops import Trait, Unsupported, op_of
from onnxval.ops.oracle import HALF_TYPES
from onnxval.report import Difference

# Exporters fold constants in different orders. This is far above that, and far below a gain of 1.0001.
REEXPORT = 2.0**-17
# float16 converters clamp weights to these magnitudes.
_SMALLEST_HALF, _LARGEST_HALVES = 2e-7, (1e4, 65504.0)
# Where the error falls this many times at a rewritten node, the two graphs have rejoined.
COLLAPSE = 10
_ROUND_NUMBERS = 8


@dataclass(frozen=True)
class _Suspicion:
    error: float
    # Whether a node that might have undone the change lies between the last measurement and here.
    rewritten: bool


class TwinChanges:
    """Follows each changed node's effect downstream. Only one that reaches an output is a finding."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._findings: dict[str, Finding] = {}
        self._carried: dict[ir.Value, dict[str, _Suspicion]] = {}

    def visit(self, step: Step, partner: Step | None, gap: Difference | None) -> bool:
        """Returns whether the node has weights that were cast or quantized."""
        carried: dict[str, _Suspicion] = {}
        for value in () if op_of(step.node).has(Trait.READS_SHAPE) else step.slots:
            carried |= self._carried.get(value, {})
        change, narrowed = _compare(step, partner) if partner is not None else (None, False)
        if partner is None or change is not None:
            carried = {name: dataclasses.replace(each, rewritten=True) for name, each in carried.items()}
        if partner is not None and change is not None and (effect := self._weigh(step, partner, change, gap)):
            carried[step.name] = _Suspicion(effect, rewritten=bool(carried))
        if gap is not None:
            kept = (name for name, each in carried.items() if not (each.rewritten and gap.size * COLLAPSE < each.error))
            carried = dict.fromkeys(kept, _Suspicion(gap.size, False)) if gap.differing else {}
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


def _is_quantized(node: ir.Node) -> bool:
    return op_of(node).has(Trait.QUANTIZED)


def _compare(step: Step, partner: Step) -> tuple[str | None, bool]:
    """What differs between two nodes that read the same tensors, and whether narrower weights explain the rest."""
    node, other = step.node, partner.node
    if node.op_type != other.op_type:
        return f"the twin has {node.op_type} where the reference has {other.op_type}", False
    if subgraphs(node) or op_of(node).has(Trait.CASTS):
        return None, False
    for name in sorted({*node.attributes, *other.attributes}):
        ours, theirs = (_attribute(each, name) for each in (node, other))
        if ours != theirs and not _is_quantized(node):
            return f"the attribute {name} is {ours} in the twin and {theirs} in the reference", False
    narrowed = False
    for index in range(max(len(node.inputs), len(other.inputs))):
        slots = [(*each.inputs, *[None] * (index + 1))[index] for each in (step, partner)]
        if (slots[0] is None) != (slots[1] is None):
            return f"only one of the two models gives it input {index}", False
        if slots[0] is None or slots[1] is None or not (slots[0].constant and slots[1].constant):
            continue
        declared = [node.inputs[index], other.inputs[index]]
        try:
            difference, explained = _compare_weights(slots, declared, step.device)  # type: ignore[arg-type]
        except Unsupported:
            return f"its weight {declared[0] and declared[0].name} cannot be computed", False
        if difference is not None:
            return difference, False
        narrowed |= explained
    return None, narrowed


def _attribute(node: ir.Node, name: str) -> Any:
    attribute = node.attributes.get(name)
    if attribute is None:
        return "absent"
    return attribute.as_tensor().numpy().tolist() if attribute.type == ir.AttributeType.TENSOR else attribute.value


def _compare_weights(slots: list[Slot], declared: list[ir.Value], device: str) -> tuple[str | None, bool]:
    """The twin's come first."""
    actual, expected = (slot_estimate(slot, device) for slot in slots)
    if same_bits(actual.held, expected.held):
        return None, False
    name = declared[0].name or ""
    difference = measure(name, expected.held, actual.held)
    if difference.mismatch:
        return f"its weight {name} has {difference.mismatch} in the twin", False
    if is_float(actual.held) and is_float(expected.held):
        a, b = expected.held.double(), actual.held.double()
        gap = (a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
        if (gap <= REEXPORT * a.abs()).all():
            return None, False
        halves = not HALF_TYPES.keys().isdisjoint([actual.dtype, expected.dtype])
        if _quantizing_explains(a, gap, declared, halves) or _casting_explains(a, b, gap, declared):
            return None, True
    text = f"its weight {name} differs in {difference.differing:,} of {difference.elements:,} elements"
    if difference.actual is not None and difference.expected is not None:
        text += f"; at {difference.worst_index} it is {difference.actual:.9g}, not {difference.expected:.9g}"
    return text, False


def _quantizing_explains(a: torch.Tensor, gap: torch.Tensor, declared: list[ir.Value], halves: bool) -> bool:
    nodes = upstream(value.producer() for value in declared)
    is_narrow = halves or any(map(_is_quantized, nodes))
    # What was computed from weights in low precision is an activation, and no bound on a weight holds for it.
    if is_narrow and not all(op_of(node).has(Trait.CONSTANT | Trait.CONVERTS | Trait.MOVES_DATA) for node in nodes):
        return True
    scales = [node.inputs[1] for node in nodes if op_of(node).has(Trait.DEQUANTIZES)]
    stored = [ir.convenience.get_const_tensor(scale) for scale in scales if scale is not None]
    level = sum(float(abs(scale.numpy()).max()) for scale in stored if scale is not None)
    return level > 0 and bool((gap <= level + 2.0**-10 * a.abs()).all())


def _casting_explains(a: torch.Tensor, b: torch.Tensor, gap: torch.Tensor, declared: list[ir.Value]) -> bool:
    # A 0.5, or a gain of all ones, fits any type. So the reference counts as the one cast only on more evidence.
    stored = [declared[1], *(value for node in upstream([declared[1].producer()]) for value in node.inputs)]
    tensors = (value and ir.convenience.get_const_tensor(value) for value in stored)
    maybe_cast = (
        any(tensor is not None and tensor.dtype in HALF_TYPES for tensor in tensors) or len(a.unique()) > _ROUND_NUMBERS
    )
    clamped = torch.zeros_like(gap, dtype=torch.bool)
    for largest in _LARGEST_HALVES:
        clamped |= (torch.minimum(a.abs(), b.abs()) == largest) & (a.sign() == b.sign())
    for half in HALF_TYPES.values():
        # One side holds only values of the narrow type, whatever type it stores them in.
        fits = any(((x.to(half).double() == x) | x.isnan()).all() for x in ((b, a) if maybe_cast else (b,)))
        cast = (a.to(half) == b.to(half)) | (gap <= _SMALLEST_HALF) | clamped
        if fits and (cast | (gap <= torch.finfo(half).eps * 0.501 * a.abs())).all():
            return True
    return False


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
