"""A float16 or int8 twin, read as the float32 model's nodes and tensors: which were narrowed, and to what."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxval.audit.own_error import main_node
from onnxval.load.lineage import upstream
from onnxval.load.model import Model, reads
from onnxval.ops import Trait, op_of
from onnxval.ops.oracle import HALF_TYPES
from onnxval.pairing.attributes import changed_factor
from onnxval.pairing.graphs import Pairing, constant_values, pair_graphs
from onnxval.pairing.integer_weights import SUFFIX
from onnxval.runtimes.ort.converters import quantizable_operators
from onnxval.runtimes.ort.element_types import declared_types, with_element_types
from onnxval.runtimes.outline import outline

_GRID_TYPES = {kind for kind in ir.DataType if kind.is_integer() and kind.bitwidth <= 16}


@dataclass(frozen=True, eq=False)
class Part:
    """Nodes of the reference between tensors that the twin has too, and the twin's nodes that stand for them.

    That is one node, unless the converter merged several, as it does a Conv and its Relu. The last makes `outputs`.
    """

    nodes: tuple[ir.Node, ...]
    stand_ins: tuple[ir.Node, ...]

    @property
    def main(self) -> ir.Node:
        return main_node(self.nodes)

    @property
    def inputs(self) -> list[ir.Value]:
        read = (value for node in self.nodes for value in reads(node))
        return [value for value in dict.fromkeys(read) if value.producer() not in self.nodes]

    @property
    def outputs(self) -> list[ir.Value]:
        return list(self.nodes[-1].outputs)

    @property
    def changed_factor(self) -> str | None:
        """ORT's quantizer gives a node's integer form a suffix."""
        names = self.main.name, f"{self.main.name}_quant"
        return next(
            filter(None, (changed_factor(self.main, each) for each in self.stand_ins if each.name in names)), None
        )


class Conversion:
    """`versions` has the twin's forms of each of the reference's tensors, the one that is computed first.

    `parts` are the narrowed ones, in the graph's order, by the name of their main node.
    """

    def __init__(self, reference: Model, twin: Model):
        self.reference, self.twin = reference, twin
        pairing = pair_graphs(reference.graph, twin.graph, twins=True)
        self.constants = constant_values(reference.graph) | constant_values(twin.graph)
        self._types = _types_of(reference) | _types_of(twin)
        own = {(node.name, node.op_type) for node in reference.graph}
        self.converters = {
            node
            for node in twin.graph
            if op_of(node).has(Trait.CONVERTS | Trait.QUANTIZES)
            if node.name not in pairing.partners and (node.name, node.op_type) not in own
        }
        self.versions = self._versions(pairing)
        self._paired = {value for values in self.versions.values() for value in values}
        self._places = {node: place for model in (reference, twin) for place, node in enumerate(model.graph)}
        every = [self._part(node) for node in reference.graph if not self.versions.keys().isdisjoint(node.outputs)]
        narrowed = set(filter(self._is_narrowed, every))
        narrowed |= self._owners_of_stray_roundings(every, narrowed)
        self.parts: dict[str, Part] = {}
        for part in filter(narrowed.__contains__, every):
            self.parts[(part.nodes[-1] if part.main.name in self.parts else part.main).name or ""] = part

    def type_of(self, value: ir.Value) -> ir.DataType | None:
        return self._types.get(value)

    def is_integer(self, version: ir.Value, value: ir.Value) -> bool:
        """Whether the twin's `version` holds the reference's real tensor `value` as integers."""
        if (kind := self.type_of(version)) is not None:
            return kind in _GRID_TYPES and (self.type_of(value) or ir.DataType.FLOAT).is_floating_point()
        # No type is known past an operator from a user's library.
        maker = version.producer()
        is_quantizer = maker is not None and op_of(maker).has(Trait.QUANTIZES)
        return is_quantizer or (version.name or "").endswith(SUFFIX)

    def is_quantized(self, value: ir.Value) -> bool:
        return any(self.is_integer(version, value) for version in self.versions.get(value, ()))

    def is_half(self, value: ir.Value) -> bool:
        return any(self.type_of(version) in HALF_TYPES for version in self.versions.get(value, ()))

    @property
    def makers(self) -> dict[str, str]:
        """For each tensor that a narrowed part makes, that part."""
        return {value.name or "": name for name, part in self.parts.items() for value in part.outputs}

    @property
    def has_halves(self) -> bool:
        return any(map(self.is_half, self.versions))

    @property
    def half_inputs(self) -> list[str]:
        """Those that the twin takes in half precision, whichever nodes are put back."""
        return self._halves_at(self.reference.graph.inputs, self.twin.graph.inputs)

    @property
    def half_outputs(self) -> list[str]:
        return self._halves_at(self.reference.graph.outputs, self.twin.graph.outputs)

    def _halves_at(self, ours: Iterable[ir.Value], theirs: Iterable[ir.Value]) -> list[str]:
        halves = {value for value in theirs if value.dtype in HALF_TYPES}
        return [value.name or "" for value in ours if not halves.isdisjoint(self.versions.get(value, ()))]

    def _versions(self, pairing: Pairing) -> dict[ir.Value, list[ir.Value]]:
        theirs = {value.name: value for value in _computed(self.reference.graph) if value not in self.constants}
        paired = {
            value: theirs[name]
            for value in _computed(self.twin.graph)
            if value not in self.constants and (name := pairing.tensors.get(value.name or "")) in theirs
        }
        versions = defaultdict(list)
        for value, original in paired.items():
            # Before a quantizer that stands in for a Relu, it is no tensor at which the graphs can be joined.
            later = {paired.get(node.outputs[0]) if node in self.converters else original for node in value.consumers()}
            if not later or original in later or None in later or value.is_graph_output():
                versions[original].append(value)
        return dict(versions)

    def _part(self, last: ir.Node) -> Part:
        made = (self.versions[value][0].producer() for value in last.outputs if value in self.versions)
        return Part(self._back_to(self.versions, [last]), self._back_to(self._paired, filter(None, made)))

    def _back_to(self, known: Collection[ir.Value], last: Iterable[ir.Node]) -> tuple[ir.Node, ...]:
        found = set(last)
        stack = list(found)
        while stack:
            read = (value for value in reads(stack.pop()) if value not in known and value not in self.constants)
            new = {maker for value in read if (maker := value.producer()) is not None} - found
            found |= new
            stack += new
        return tuple(sorted(found, key=self._places.__getitem__))

    def _is_narrowed(self, part: Part) -> bool:
        for node in (node for node in part.stand_ins if not op_of(node).has(Trait.READS_SHAPE)):
            read = reads(node)
            weights = upstream(value.producer() for value in read if value in self.constants)
            touched = [*read, *node.outputs, *(value for each in weights for value in reads(each))]
            if any(self.type_of(value) in HALF_TYPES for value in touched):
                return True
            if any(op_of(each).has(Trait.QUANTIZED) for each in (node, *weights)):
                return True
            # Between two quantized nodes, one that has no integer form looks just like one that has.
            makers = (value.producer() for value in read)
            reads_grid = any(maker is not None and op_of(maker).has(Trait.DEQUANTIZES) for maker in makers)
            if reads_grid and node.op_type in quantizable_operators():
                return True
        # A node that only moves or picks integers has no mark of its own.
        return any(self.is_integer(self.versions[value][0], value) for value in part.outputs if value in self.versions)

    def _owners_of_stray_roundings(self, every: list[Part], narrowed: set[Part]) -> set[Part]:
        """A tensor that is rounded between two float32 nodes must be some part's to restore."""
        touched = {value for part in narrowed for value in (*part.inputs, *part.outputs)}
        stray = {value for value in self.versions.keys() - touched if self.is_half(value) or self.is_quantized(value)}
        fed = {value for value in stray if value.producer() is None}
        return {part for part in every if not (stray.isdisjoint(part.outputs) and fed.isdisjoint(part.inputs))}


def is_narrow(graph: ir.Graph) -> bool:
    """Whether anything in it is quantized or in half precision."""
    return any(
        op_of(node).has(Trait.QUANTIZED)
        or (op_of(node).has(Trait.CASTS) and node.attributes.get_int("to") in HALF_TYPES)
        or any(value is not None and value.dtype in HALF_TYPES for value in node.inputs)
        for node in graph.all_nodes()
    )


def grid_parameters(value: ir.Value) -> list[ir.Value | None] | None:
    """The scale and the zero point of one of the twin's integer tensors."""
    for reader in value.consumers():
        if op_of(reader).has(Trait.DEQUANTIZES) and reader.inputs[0] is value:
            return list(reader.inputs[1:3])
    maker = value.producer()
    if maker is None or not maker.inputs or maker.inputs[0] is None:
        return None
    position = op_of(maker).output_scale
    return grid_parameters(maker.inputs[0]) if position is None else list(maker.inputs[position : position + 2]) or None


def _computed(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *(value for node in graph for value in node.outputs if value.name)]


def _types_of(model: Model) -> dict[ir.Value, ir.DataType]:
    proto = outline(model)
    # ORT's converter leaves declarations that disagree. They then stand as they are.
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = with_element_types(proto)
    inferred, types = declared_types(proto.graph), {}
    for value in (*_computed(model.graph), *model.graph.initializers.values()):
        if found := inferred.get(value.name or "") or value.dtype:
            types[value] = ir.DataType(found)
    return types
