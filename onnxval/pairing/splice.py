"""A twin with some of the float32 model's nodes put back. The rest keeps its own weights and scales."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxval.errors import InputError
from onnxval.load.inline import unused_name
from onnxval.load.lineage import upstream
from onnxval.load.model import Model, load_model, reads
from onnxval.ops import Trait, op_of
from onnxval.pairing.conversion import Conversion, grid_parameters

# Before this, every weight had to be listed as an input.
_IR_WITH_PLAIN_WEIGHTS = 4


def keeping(conversion: Conversion, names: Collection[str]) -> Model:
    """With these of the conversion's parts in float32. No tensor is rounded between two of them."""
    return load_model(_Splice(conversion, names).finished())


def nodes_kept(conversion: Conversion, names: Iterable[str]) -> list[ir.Node]:
    """The reference's nodes of these parts, and those that compute their constants."""
    parts = [conversion.parts[name] for name in names]
    constants = (value.producer() for part in parts for value in part.inputs if value in conversion.constants)
    nodes = upstream(constants).union(*(part.nodes for part in parts))
    return [node for node in conversion.reference.graph if node in nodes]


def _copies(original: ir.Graph, copy: ir.Graph) -> dict[ir.Value, ir.Value]:
    def values(graph: ir.Graph) -> list[ir.Value]:
        return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]

    return dict(zip(values(original), values(copy), strict=True))


class _Splice:
    """Works on copies of both graphs. `_copy` has the copy of each value of either."""

    def __init__(self, conversion: Conversion, names: Collection[str]):
        self._conversion, self._model = conversion, conversion.twin.onnx.clone()
        self._graph, source = self._model.graph, conversion.reference.graph.clone()
        self._copy = _copies(conversion.twin.graph, self._graph) | _copies(conversion.reference.graph, source)
        self._node = dict(zip(conversion.twin.graph, self._graph, strict=True))
        self._added: list[ir.Node] = []
        self._weights: list[ir.Value] = []
        self._output_names = [value.name for value in self._graph.outputs]
        self._narrowed = {node for part in conversion.parts.values() for node in part.stand_ins}

        kept = nodes_kept(conversion, names)
        made = dict.fromkeys(value for node in kept for value in node.outputs)
        source.outputs.clear()
        copies = dict(zip(conversion.reference.graph, source, strict=True))
        self._added += [copies[node] for node in kept]
        source.remove(self._added)
        for value in dict.fromkeys(value for node in kept for value in reads(node) if value not in made):
            self._copy[value].replace_all_uses_with(self._in_float32(value))
        for value in (value for value in made if value in conversion.versions):
            self._hand_over(value)

    def _in_float32(self, value: ir.Value) -> ir.Value:
        """What a kept node reads for a tensor that no kept node makes."""
        conversion = self._conversion
        if value.is_initializer():
            weight = value.const_value
            assert weight is not None
            self._weights.append(ir.val(value.name, weight.dtype, ir.Shape(weight.shape.numpy()), const_value=weight))
            return self._weights[-1]
        if value not in conversion.versions:
            raise InputError(f"the second model has nothing that stands for the tensor {value.name!r}")
        first, *later = conversion.versions[value]
        kind, maker = conversion.type_of(value) or ir.DataType.FLOAT, first.producer()
        is_plain = not conversion.is_integer(first, value) and conversion.type_of(first) in (kind, None)
        if is_plain and maker not in self._narrowed:
            self._bypass(value, self._copy[first])
            return self._copy[first]
        # Reading past the quantizer would stop the runtime from running its maker in integers.
        for version in later:
            if (
                (node := version.producer())
                and op_of(node).has(Trait.DEQUANTIZES)
                and conversion.type_of(version) in (kind, None)
            ):
                return self._copy[version]
        if is_plain:
            return self._copy[first]
        if conversion.is_integer(first, value):
            return self._add("DequantizeLinear", [self._copy[first], *self._grid(first)], f"{value.name}_dequantized")
        return self._add("Cast", [self._copy[first]], f"{value.name}_float32", to=kind)

    def _hand_over(self, value: ir.Value) -> None:
        """Give a kept node's output to the twin's readers, in the form that each takes."""
        conversion, exact = self._conversion, self._copy[value]
        first = conversion.versions[value][0]
        self._bypass(value, exact)
        kind = conversion.type_of(first)
        if conversion.is_integer(first, value):
            exact = self._add("QuantizeLinear", [exact, *self._grid(first)], f"{value.name}_quantized")
        elif kind is not None and kind != (conversion.type_of(value) or ir.DataType.FLOAT) and kind.is_floating_point():
            exact = self._add("Cast", [exact], f"{value.name}_{kind.name.lower()}", to=kind)
        self._replace(first, exact, self._copy[first].uses())

    def _bypass(self, value: ir.Value, exact: ir.Value) -> None:
        """The twin's float32 nodes, and its outputs, need not read this tensor through a rounding."""
        conversion = self._conversion
        kind = conversion.type_of(value) or ir.DataType.FLOAT
        narrow = {self._node[node] for node in self._narrowed | conversion.converters}
        for version in conversion.versions[value]:
            if conversion.type_of(version) in (kind, None) and not conversion.is_integer(version, value):
                self._replace(version, exact, [use for use in self._copy[version].uses() if use.node not in narrow])

    def _replace(self, version: ir.Value, by: ir.Value, uses: Iterable[tuple[ir.Node, int]]) -> None:
        for node, position in list(uses):
            node.replace_input_with(position, by)
        for position, output in enumerate(self._graph.outputs):
            if output is self._copy[version] and output is not by and not by.is_graph_input():
                by.type, by.shape = output.type, output.shape
                self._graph.outputs[position] = by

    def _grid(self, version: ir.Value) -> list[ir.Value | None]:
        if (parameters := grid_parameters(version)) is None:
            raise InputError(f"the scale of the second model's tensor {version.name!r} cannot be found")
        return [value and self._copy[value] for value in parameters]

    def _add(self, op_type: str, inputs: list[ir.Value | None], name: str, **attributes: int) -> ir.Value:
        self._added.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return self._added[-1].outputs[0]

    def finished(self) -> ir.Model:
        graph, model = self._graph, self._model
        live = upstream(value.producer() for value in graph.outputs)
        read = {*graph.outputs, *(value for node in live for value in reads(node))}
        graph.remove([node for node in graph if node not in live])
        for value in [value for value in graph.initializers.values() if value not in read]:
            if value.is_graph_input():
                graph.inputs.remove(value)
            del graph.initializers[value.name or ""]
        added, weights = [node for node in self._added if node in live], [v for v in self._weights if v in read]
        self._name(added, weights)
        graph.extend(added)
        for weight in weights:
            graph.register_initializer(weight)
        # ORT's converter declares weights as float16 that it has left in float32.
        for weight in graph.initializers.values():
            weight.type = ir.TensorType(weight.const_value.dtype) if weight.const_value is not None else weight.type
        graph.sort()
        reference = self._conversion.reference.onnx
        model.ir_version = max(model.ir_version, reference.ir_version, _IR_WITH_PLAIN_WEIGHTS)
        model.opset_imports.update({**reference.opset_imports, **model.opset_imports})
        model.functions.update({**reference.functions, **model.functions})
        return model

    def _name(self, added: list[ir.Node], weights: list[ir.Value]) -> None:
        """What is put back has its old name, unless the twin still uses that."""
        graph = self._graph
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        taken, taken_by_nodes = {value.name for value in values} | {*self._output_names}, {node.name for node in graph}
        outputs = dict(zip(graph.outputs, self._output_names, strict=True))
        for value in [*weights, *(value for node in added for value in node.outputs if value.name)]:
            if value.const_value is not None:
                # Renaming a value renames its tensor, which the reference shares.
                value.const_value = copy.copy(value.const_value)
            value.name = unused_name(value.name or "", taken)
        for value, name in outputs.items():
            value.name = name
        for node in added:
            node.name = unused_name(node.name or "", taken_by_nodes)
