"""Which of the reference's tensors each of the candidate's stands for, when they are twins of one model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxval.judge.own_error import is_quantized
from onnxval.load.model import reads
from onnxval.load.names import match_names

# What a converter inserts between the nodes of the original.
_CONVERSIONS = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
# A simplifier merges these into the node before them, which then takes their output's name.
_FOLDED_INTO_WEIGHTS = ("BatchNormalization", "Add", "Sub", "Mul", "Div")


@dataclass
class Pairing:
    """`tensors` maps the candidate's to the reference's.

    `partners` has the nodes that read the same tensors as their partner does; other pairs rest on their names alone.
    """

    tensors: dict[ir.Value, ir.Value] = field(default_factory=dict)
    partners: dict[ir.Node, ir.Node] = field(default_factory=dict)

    def counterpart(self, node: ir.Node) -> ir.Node | None:
        paired = (self.tensors[value].producer() for value in node.outputs if value in self.tensors)
        return self.partners.get(node) or next(filter(None, paired), None)


def pair_by_name(reference: ir.Graph, candidate: ir.Graph) -> Pairing:
    """For one graph, or a copy of it with a few nodes added."""
    pairing, nodes = Pairing(), {node.name: node for node in reference}
    for node in candidate:
        if partner := nodes.get(node.name):
            pairing.partners[node] = partner
            pairing.tensors.update(zip(node.outputs, partner.outputs, strict=True))
    return pairing


def pair_twins(reference: ir.Graph, candidate: ir.Graph) -> Pairing:
    """Names propose a pair and structure confirms it; where a re-export renamed tensors, structure alone finds it."""
    pairing = Pairing(_boundary(_fed(reference), _fed(candidate)))
    outputs = _boundary(list(reference.outputs), list(candidate.outputs))
    constants = constant_values(reference) | constant_values(candidate)
    named = {value.name: value for node in reference for value in node.outputs if value.name}
    readers: dict[tuple[ir.Value | None, ...], list[ir.Node]] = defaultdict(list)
    for node in reference:
        readers[tuple(_root(value) for value in reads(node) if value not in constants)].append(node)
    claimed: set[ir.Node] = set()
    for node in candidate:
        if node.outputs[0] in constants:
            continue
        sources = (pairing.tensors.get(_root(value)) for value in reads(node) if value not in constants)
        alike = [other for other in readers[tuple(_root(v) if v else None for v in sources)] if other not in claimed]
        namesake = outputs.get(node.outputs[0]) or named.get(node.outputs[0].name or "")
        partner = _choose(node, alike, namesake.producer() if namesake else None)
        if partner is not None:
            claimed.add(partner)
            pairing.partners[node] = partner
            pairing.tensors.update(zip(node.outputs, partner.outputs, strict=False))
        for value in node.outputs:
            found = outputs.get(value) or pairing.tensors.get(value) or named.get(value.name or "")
            if found is None and node.op_type in _CONVERSIONS:
                found = pairing.tensors.get(node.inputs[0]) if node.inputs[0] is not None else None
            if found := found or named.get((value.name or "").removesuffix("_quantized")):
                pairing.tensors[value] = found
    return pairing


def constant_values(graph: ir.Graph) -> set[ir.Value]:
    constants = set(graph.initializers.values())
    for node in graph:
        if all(value in constants for value in reads(node)) and "Random" not in node.op_type:
            constants.update(node.outputs)
    return constants


def _choose(node: ir.Node, alike: list[ir.Node], namesake: ir.Node | None) -> ir.Node | None:
    """Among the reference's nodes that read the same tensors, the one that this node replaces."""
    same_type = [other for other in alike if other.op_type == node.op_type]
    if namesake in same_type:
        return namesake
    unchanged = [
        other for other in same_type if other.attributes == node.attributes and _weights(other) == _weights(node)
    ]
    if unchanged:
        return unchanged[0]
    if node.op_type in _CONVERSIONS:
        return None
    if namesake in alike and not is_quantized(node):
        return namesake
    if namesake is not None and namesake.op_type in _FOLDED_INTO_WEIGHTS:
        return None
    return next((other for other in same_type if _shapes(other) == _shapes(node)), None)


def _stored(node: ir.Node) -> list[ir.TensorProtocol | None]:
    return [ir.convenience.get_const_tensor(value) if value else None for value in node.inputs]


def _weights(node: ir.Node) -> list[bytes | None]:
    return [None if tensor is None else tensor.tobytes() for tensor in _stored(node)]


def _shapes(node: ir.Node) -> list[tuple[int, ...] | None]:
    return [None if tensor is None else tuple(tensor.shape.numpy()) for tensor in _stored(node)]


def _root(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and node.op_type in _CONVERSIONS and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _fed(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def _boundary(reference: list[ir.Value], candidate: list[ir.Value]) -> dict[ir.Value, ir.Value]:
    ours, theirs = ({value.name or "": value for value in values} for values in (candidate, reference))
    return {ours[name]: theirs[other] for name, other in match_names(list(ours), list(theirs)).items()}
