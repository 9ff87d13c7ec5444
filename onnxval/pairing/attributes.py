"""Two nodes' attributes and inputs by what they mean, whatever each leaves out and whichever opset it is of."""

from __future__ import annotations

import functools
from typing import Any

import onnx
import onnx_ir as ir

from onnxval.audit.own_error import slot_estimate
from onnxval.audit.steps import Step
from onnxval.numerics.difference import same_bits
from onnxval.ops import Unsupported, evaluate, op_of


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """By the specification's names, since a later opset may insert an input. An empty constant counts as left out."""
    schema = _schema(node.domain, node.op_type, node.version)
    names = [each.name for each in schema.inputs] if schema else []
    # Some first inputs were renamed between opsets.
    return {
        names[position] if 0 < position < len(names) else str(position): value
        for position, value in enumerate(node.inputs)
        if value is not None and value.name and not _is_empty(value)
    }


def changed_attribute(step: Step, other: ir.Node) -> str | None:
    """A sentence on the first attribute whose value in the reference's node `other` would change the step's result."""
    node = step.node
    ours, theirs = _in_force(node), _in_force(other)
    stated = {*node.attributes, *other.attributes}
    names = sorted(
        name for name in stated | (ours.keys() & theirs.keys()) if _value(ours, name) != _value(theirs, name)
    )
    if not names or _gives_the_same(step, {name: theirs.get(name) for name in names}):
        return None
    name = next((name for name in names if not _gives_the_same(step, {name: theirs.get(name)})), names[0])
    twin, reference = _describe(node, ours, name), _describe(other, theirs, name)
    return f"the attribute {name} is {twin} in the second model and {reference} in the first"


def changed_factor(original: ir.Node, converted: ir.Node) -> str | None:
    """A sentence on the first real-valued attribute, such as Gemm's beta, that a converter has changed."""
    before, after = _in_force(original), _in_force(converted)
    for name in sorted(before.keys() & after.keys()):
        if before[name].type == ir.AttributeType.FLOAT and before[name].value != after[name].value:
            return f"the conversion changed its attribute {name} from {before[name].value:g} to {after[name].value:g}"
    for name in sorted(original.attributes.keys() - after.keys()):
        if before[name].type == ir.AttributeType.FLOAT and before[name].value != 1:
            return (
                f"the conversion to {converted.op_type} dropped its attribute {name}, which is {before[name].value:g}"
            )
    return None


@functools.cache
def _schema(domain: str, op_type: str, opset: int | None) -> onnx.defs.OpSchema | None:
    is_known = opset is not None and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if is_known and opset else None


def _is_empty(value: ir.Value) -> bool:
    return (stored := ir.convenience.get_const_tensor(value)) is not None and not stored.size


def _in_force(node: ir.Node) -> dict[str, ir.Attr]:
    schema = _schema(node.domain, node.op_type, node.version)
    defaults = (each.default_value for each in schema.attributes.values()) if schema else ()
    unstated = [ir.serde.deserialize_attribute(each) for each in defaults if each.name]
    unstated += ir.convenience.convert_attributes(dict(op_of(node).implied))
    return {each.name: each for each in unstated} | dict(node.attributes)


def _value(attributes: dict[str, ir.Attr], name: str) -> Any:
    attribute = attributes.get(name)
    if attribute is None:
        return "absent"
    return attribute.as_tensor().numpy().tolist() if attribute.type == ir.AttributeType.TENSOR else attribute.value


def _describe(node: ir.Node, attributes: dict[str, ir.Attr], name: str) -> str:
    is_default = name in attributes and name not in node.attributes
    return f"{_value(attributes, name)}" + f" (opset {node.version}'s default)" * is_default


def _gives_the_same(step: Step, replaced: dict[str, ir.Attr | None]) -> bool:
    """On the step's own inputs, with these attributes replaced or removed. What cannot be run is not the same."""
    node = step.node
    attributes = [each for each in (dict(node.attributes) | replaced).values() if each is not None]
    stand_ins = [value and ir.Value(name=value.name) for value in node.inputs]
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    edited = ir.Node(node.domain, node.op_type, stand_ins, attributes, outputs=outputs, version=node.version)
    try:
        inputs = [slot and slot_estimate(slot, step.device).held for slot in step.inputs]
        return same_bits(evaluate(node, inputs, step.device), evaluate(edited, inputs, step.device))
    except (Unsupported, RuntimeError, ValueError, IndexError):
        return False
