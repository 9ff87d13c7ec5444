"""Which of the reference's tensors each of the candidate's stands for, when they are twins of one model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxval.load.model import reads
from onnxval.load.names import match_names
from onnxval.ops import Trait, is_random, op_of
from onnxval.pairing.integer_weights import SUFFIX


@dataclass(frozen=True)
class Pairing:
    """The reference's name for each of the candidate's tensors and nodes that has one.

    `partners` are the nodes that read the same tensors as their counterparts. Other pairs rest on their names or on
    what reads them, and count only where their values agree.
    """

    tensors: dict[str, str]
    counterparts: dict[str, str]
    partners: frozenset[str]
    twins: bool


def pair_graphs(reference: ir.Graph, candidate: ir.Graph, twins: bool) -> Pairing:
    if not twins:
        nodes = {node.name or "": node.name or "" for node in candidate}
        names = {value.name: value.name for node in candidate for value in node.outputs if value.name}
        return Pairing(names, nodes, frozenset(nodes), twins)
    tensors, partners = _pair_forwards(reference, candidate)
    counterparts = _pair_backwards(
        candidate, tensors, partners, constant_values(reference) | constant_values(candidate)
    )
    return Pairing(
        {ours.name or "": theirs.name or "" for ours, theirs in tensors.items()},
        {ours.name or "": theirs.name or "" for ours, theirs in counterparts.items()},
        frozenset(node.name or "" for node in partners),
        twins,
    )


def _pair_forwards(reference: ir.Graph, candidate: ir.Graph) -> tuple[dict[ir.Value, ir.Value], dict[ir.Node, ir.Node]]:
    """Names propose a pair and structure confirms it; where a re-export renamed tensors, structure alone finds it."""
    tensors, partners = _boundary(_fed(reference), _fed(candidate)), {}
    outputs = _boundary(list(reference.outputs), list(candidate.outputs))
    constants = constant_values(reference) | constant_values(candidate)
    named = {value.name: value for node in reference for value in node.outputs if value.name}
    quantizable = {value.name: value for value in _fed(reference)} | named
    readers: dict[tuple[ir.Value | None, ...], list[ir.Node]] = defaultdict(list)
    for node in reference:
        readers[tuple(_root(value) for value in reads(node) if value not in constants)].append(node)
    claimed: set[ir.Node] = set()
    clamps_left = _clamps_left(candidate)
    for node in candidate:
        if node.outputs[0] in constants:
            continue
        sources = (
            tensors.get(value if _is_dequantized(value) else _root(value))
            for value in reads(node)
            if value not in constants
        )
        alike = [other for other in readers[tuple(_root(v) if v else None for v in sources)] if other not in claimed]
        namesake = outputs.get(node.outputs[0]) or named.get(node.outputs[0].name or "")
        partner = _choose(node, alike, namesake.producer() if namesake else None)
        if partner is not None:
            claimed.add(partner)
            partners[node] = partner
            tensors.update(zip(node.outputs, partner.outputs, strict=False))
        for value in node.outputs:
            found = outputs.get(value) or tensors.get(value) or named.get(value.name or "")
            if found is None and _converts(node) and node.inputs[0] is not None:
                found = tensors.get(node.inputs[0])
            if found := found or quantizable.get((value.name or "").removesuffix(SUFFIX)):
                tensors[value] = found
        made = node.outputs[0]
        if op_of(node).output_scale is not None and made in tensors and _root(made) not in clamps_left:
            tensors[made] = _past_clamp(tensors[made])
    return tensors, partners


def _clamps_left(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that a Relu or a Clip reads, through any conversions."""
    return {_root(read) for node in graph if op_of(node).has(Trait.CLAMPS) and (read := node.inputs[0]) is not None}


def _past_clamp(value: ir.Value) -> ir.Value:
    """ORT's quantizer removes a Relu or a Clip, and gives its range to the quantized tensor before it."""
    readers = () if value.is_graph_output() else value.consumers()
    return readers[0].outputs[0] if len(readers) == 1 and op_of(readers[0]).has(Trait.CLAMPS) else value


def _pair_backwards(
    candidate: ir.Graph, tensors: dict[ir.Value, ir.Value], partners: dict[ir.Node, ir.Node], constants: set[ir.Value]
) -> dict[ir.Node, ir.Node]:
    """Past a rewritten part, nodes are known by what they make: where those are alike, so is what they read.

    Adds to `tensors`, and returns each node's counterpart.
    """
    counterparts = {}
    for node in reversed(candidate):
        makers = (tensors[value].producer() for value in node.outputs if value in tensors)
        if (other := partners.get(node) or next(filter(None, makers), None)) is None:
            continue
        counterparts[node] = other
        if node not in partners and (node.op_type, len(node.inputs)) == (other.op_type, len(other.inputs)):
            for ours, theirs in zip((*node.inputs, *node.outputs), (*other.inputs, *other.outputs), strict=False):
                if ours is not None and theirs is not None and constants.isdisjoint((ours, theirs)):
                    tensors.setdefault(ours, theirs)
    return counterparts


def _is_dequantized(value: ir.Value) -> bool:
    return (maker := value.producer()) is not None and op_of(maker).has(Trait.DEQUANTIZES)


def _converts(node: ir.Node) -> bool:
    return op_of(node).has(Trait.CONVERTS)


def constant_values(graph: ir.Graph) -> set[ir.Value]:
    constants = set(graph.initializers.values())
    for node in graph:
        if all(value in constants for value in reads(node)) and not is_random(node):
            constants.update(node.outputs)
    return constants


def _choose(node: ir.Node, alike: list[ir.Node], namesake: ir.Node | None) -> ir.Node | None:
    """Among the reference's nodes that read the same tensors, the one that this node replaces."""
    same_type = [other for other in alike if other.op_type == node.op_type]
    if namesake in same_type:
        return namesake
    unchanged = [
        other
        for other in same_type
        if other.attributes == node.attributes and stored_bytes(other) == stored_bytes(node)
    ]
    if unchanged:
        return unchanged[0]
    if _converts(node):
        return None
    if namesake in alike and not op_of(node).has(Trait.QUANTIZED):
        return namesake
    # A simplifier merges such a node into the one before it, which then takes its output's name.
    if namesake is not None and op_of(namesake).has(Trait.FOLDS_INTO_WEIGHTS):
        return None
    return next((other for other in same_type if _shapes(other) == _shapes(node)), None)


def _stored(node: ir.Node) -> list[ir.TensorProtocol | None]:
    return [ir.convenience.get_const_tensor(value) if value else None for value in node.inputs]


def stored_bytes(node: ir.Node) -> list[bytes | None]:
    return [None if tensor is None else tensor.tobytes() for tensor in _stored(node)]


def _shapes(node: ir.Node) -> list[tuple[int, ...] | None]:
    return [None if tensor is None else tuple(tensor.shape.numpy()) for tensor in _stored(node)]


def _root(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and _converts(node) and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _fed(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]


def _boundary(reference: list[ir.Value], candidate: list[ir.Value]) -> dict[ir.Value, ir.Value]:
    ours, theirs = ({value.name or "": value for value in values} for values in (candidate, reference))
    return {ours[name]: theirs[other] for name, other in match_names(list(ours), list(theirs)).items()}
