"""Telling a twin's changed weight or attribute from casting, quantizing and rewriting that changes nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from onnxval.audit.own_error import slot_estimate
from onnxval.audit.steps import Slot, Step
from onnxval.load.lineage import upstream
from onnxval.load.model import Model, subgraphs
from onnxval.numerics import float16
from onnxval.numerics.convert import stored_array, to_torch
from onnxval.numerics.difference import is_float, measure, same_bits
from onnxval.ops import Trait, Unsupported, evaluate, op_of
from onnxval.ops.oracle import HALF_TYPES
from onnxval.pairing.attributes import changed_attribute, named_inputs
from onnxval.pairing.graphs import Pairing, stored_bytes
from onnxval.pairing.integer_weights import SCALE_ERROR, SUFFIX
from onnxval.report import Difference

# Exporters fold constants in different orders. This is far above that, and far below a gain of 1.0001.
REEXPORT = 2.0**-17
# float16 converters clamp weights to these magnitudes.
_SMALLEST_HALF, _LARGEST_HALVES = 2e-7, (1e4, float16.LARGEST)
_ROUND_NUMBERS = 8
# No cast moves a weight by this share of its tensor's largest.
_BEYOND_CASTING = 2.0**-7


@dataclass(frozen=True)
class _Change:
    description: str
    # A clamped constant is often a mask, whose exact size no longer matters a few nodes later.
    is_clamp: bool = False


def has_other_weights(reference: Model, twin: Model, pairing: Pairing) -> bool:
    """A quick look at the stored weights. Whether a change has any effect shows only in a trace."""
    theirs = {node.name: node for node in reference.graph}
    for node in (each for each in twin.graph if pairing.twins and each.name in pairing.partners):
        for values in zip(theirs[pairing.counterparts[node.name or ""]].inputs, node.inputs, strict=False):
            stored = [value.const_value for value in values if value is not None and value.const_value is not None]
            if len(stored) == 2 and _are_far_apart(*(to_torch(stored_array(each)) for each in stored)):
                return True
    return False


def _are_far_apart(a: Any, b: Any) -> bool:
    if not is_float(a) or (a.dtype, a.shape) != (b.dtype, b.shape) or same_bits(a, b):
        return False
    return bool((a - b).abs().max() > _BEYOND_CASTING * a.abs().max())


def _is_quantized(node: ir.Node) -> bool:
    return op_of(node).has(Trait.QUANTIZED)


def _grid(node: ir.Node) -> list[bytes | None]:
    return stored_bytes(node)[1:]


def _is_whole_quantizer(node: ir.Node) -> bool:
    """Whether it is one of a pair that rounds a tensor and scales it back alike. Its scale is then only calibration."""
    first = node.inputs[0].producer() if op_of(node).has(Trait.DEQUANTIZES) and node.inputs[0] else node
    if first is None or not op_of(first).has(Trait.QUANTIZES) or first.outputs[0].is_graph_output():
        return False
    grid, readers = _grid(first), first.outputs[0].consumers()
    return any(grid) and all(op_of(each).has(Trait.DEQUANTIZES) and _grid(each) == grid for each in readers)


def compare_nodes(step: Step, partner: Step) -> tuple[_Change | None, bool]:
    """What differs between two nodes that read the same tensors, and whether narrower weights explain the rest."""
    node, other = step.node, partner.node
    if node.op_type != other.op_type:
        return _Change(f"the second model has {node.op_type} where the first has {other.op_type}"), False
    if subgraphs(node) or op_of(node).has(Trait.CASTS):
        return None, False
    if not _is_quantized(node) and (attribute := changed_attribute(step, other)):
        return _Change(attribute), False
    if _is_whole_quantizer(node) and _is_whole_quantizer(other):
        return None, _grid(node) != _grid(other)
    narrowed, clamped = False, None
    ours, theirs = named_inputs(node), named_inputs(other)
    for role in dict.fromkeys([*ours, *theirs]):
        if role not in ours or role not in theirs:
            return _Change(f"only one of the two models gives it the input {role}"), False
        declared, slots = [ours[role], theirs[role]], [step.slots[ours[role]], partner.slots[theirs[role]]]
        if not (slots[0].constant and slots[1].constant):
            continue
        try:
            change, explained = _compare_weights(slots, declared, step)
        except Unsupported:
            return _Change(f"its weight {declared[0].name} cannot be computed"), False
        if change is not None and not change.is_clamp:
            return change, False
        narrowed, clamped = narrowed or explained, clamped or change
    return clamped, narrowed


def _compare_weights(slots: list[Slot], declared: list[ir.Value], step: Step) -> tuple[_Change | None, bool]:
    """The twin's come first."""
    actual, expected = (slot_estimate(slot, step.device) for slot in slots)
    if same_bits(actual.held, expected.held):
        return None, False
    name, held, nodes = declared[0].name or "", actual.held, upstream(value.producer() for value in declared)
    if is_float(expected.held) and not is_float(held) and (later := _later_dequantizer(step.node)) is not None:
        parameters = (value and ir.convenience.get_const_tensor(value) for value in later.inputs[1:])
        held = evaluate(later, [held, *(each and to_torch(stored_array(each), step.device) for each in parameters)])[0]
        nodes = {*nodes, later}
    elif is_float(expected.held) and not is_float(held) and name == f"{declared[1].name}{SUFFIX}":
        return None, True  # Integer operators read it. IntegerWeights compares its values.
    difference = measure(name, expected.held, held)
    if difference.mismatch:
        return _Change(describe_weight(difference)), False
    if is_float(held) and is_float(expected.held):
        a, b = expected.held.double(), held.double()
        gap = (a - b).abs().masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
        if (gap <= REEXPORT * a.abs()).all():
            return None, False
        halves = not HALF_TYPES.keys().isdisjoint([actual.dtype, expected.dtype])
        if _quantizing_explains(a, gap, nodes, halves) or _casting_explains(a, b, gap, declared):
            return None, True
        clamped = _clamped(a, b)
        if clamped.any() and _casting_explains(a, b, gap.masked_fill(clamped, 0), declared):
            return _Change(_describe_clamp(declared[1].name or "", a[clamped], b[clamped]), is_clamp=True), True
    return _Change(describe_weight(difference)), False


def describe_weight(difference: Difference) -> str:
    if difference.mismatch:
        return f"its weight {difference.tensor} has {difference.mismatch} in the second model"
    text = f"its weight {difference.tensor} differs in {difference.differing:,} of {difference.elements:,} elements"
    if difference.actual is not None and difference.expected is not None:
        where = f"at {difference.worst_index} " * bool(difference.worst_index)
        text += f"; {where}it is {difference.actual:.9g}, not {difference.expected:.9g}"
    return text


def _later_dequantizer(node: ir.Node) -> ir.Node | None:
    """An embedding's rows are picked as integers, and only then dequantized, with one stored scale."""
    while op_of(node).has(Trait.MOVES_DATA) and len(readers := node.outputs[0].consumers()) >= 1:
        node = next((each for each in readers if op_of(each).has(Trait.DEQUANTIZES)), readers[0])
    stored = [ir.convenience.get_const_tensor(value) for value in node.inputs[1:] if value is not None]
    is_plain = all(each is not None and each.size == 1 for each in stored)
    return node if op_of(node).has(Trait.DEQUANTIZES) and is_plain else None


def _clamped(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    smaller, limits = torch.minimum(a.abs(), b.abs()), a.new_tensor(_LARGEST_HALVES)
    return torch.isin(smaller, limits) & (a.sign() == b.sign()) & (a.half() != b.half())


def _describe_clamp(name: str, before: torch.Tensor, after: torch.Tensor) -> str:
    worst = int(before.abs().argmax())
    was, now = float(before[worst]), float(after[worst])
    which = f"the constant {name}" if len(before) == 1 else f"{len(before):,} elements of {name}, the largest"
    fits = "although float16 holds it" if abs(was) <= float16.LARGEST else "since float16 cannot hold it"
    return f"the converter clamped {which} from {was:.9g} to {now:.9g}, {fits}"


def _quantizing_explains(a: torch.Tensor, gap: torch.Tensor, nodes: Collection[ir.Node], halves: bool) -> bool:
    is_narrow = halves or any(map(_is_quantized, nodes))
    # What was computed from weights in low precision is an activation, and no bound on a weight holds for it.
    if is_narrow and not all(op_of(node).has(Trait.CONSTANT | Trait.CONVERTS | Trait.MOVES_DATA) for node in nodes):
        return True
    scales = [node.inputs[1] for node in nodes if op_of(node).has(Trait.DEQUANTIZES)]
    stored = [ir.convenience.get_const_tensor(scale) for scale in scales if scale is not None]
    level = sum(float(abs(scale.numpy()).max()) for scale in stored if scale is not None)
    return level > 0 and bool((gap <= level + SCALE_ERROR * a.abs()).all())


def _casting_explains(a: torch.Tensor, b: torch.Tensor, gap: torch.Tensor, declared: list[ir.Value]) -> bool:
    # A 0.5, or a gain of all ones, fits any type. So the reference counts as the one cast only on more evidence.
    stored = [declared[1], *(value for node in upstream([declared[1].producer()]) for value in node.inputs)]
    tensors = (value and ir.convenience.get_const_tensor(value) for value in stored)
    maybe_cast = (
        any(tensor is not None and tensor.dtype in HALF_TYPES for tensor in tensors) or len(a.unique()) > _ROUND_NUMBERS
    )
    for half in HALF_TYPES.values():
        # One side holds only values of the narrow type, whatever type it stores them in.
        fits = any(((x.to(half).double() == x) | x.isnan()).all() for x in ((b, a) if maybe_cast else (b,)))
        cast = (a.to(half) == b.to(half)) | (gap <= _SMALLEST_HALF)
        if fits and (cast | (gap <= torch.finfo(half).eps * 0.501 * a.abs())).all():
            return True
    return False
