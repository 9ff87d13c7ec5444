"""Reading a model into the one form that the rest of the package works on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx import ModelProto

from onnxval.errors import InputError
from onnxval.load.inline import inline_functions, unused_name
from onnxval.load.limits import SMALLEST_EXTERNAL
from onnxval.load.model_file import MAP_TYPE, check_proto, deserialise, locate_external_data, read_proto
from onnxval.load.partial import model_header
from onnxval.load.values import Value as Value

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ir.Model"

CUSTOM_DOMAIN = "onnxval"
_LARGEST_EMBEDDED = 1 << 30


@dataclass(frozen=True)
class TensorSpec:
    """A declared input or output. A dimension is a size, a symbol, or None where it is unknown."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None


@dataclass(eq=False)
class Model:
    """A sorted graph in which every node has a unique name and knows its opset (`node.version`).

    Local functions are inlined, except onnxval's own operators. `path` is None for a model made in memory;
    `rewritten` says whether naming or inlining made the graph differ from the file.
    """

    onnx: ir.Model
    path: Path | None = None
    rewritten: bool = False
    data_folder: Path | None = None
    # The names of its nodes before any were named or inlined.
    stated_names: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return str(self.path or self.graph.name or "model")

    @property
    def graph(self) -> ir.Graph:
        return self.onnx.graph

    @property
    def inputs(self) -> list[TensorSpec]:
        """The inputs that must be fed: initializers that are also listed as inputs are left out."""
        return [_spec(value) for value in self.graph.inputs if not value.is_initializer()]

    @property
    def outputs(self) -> list[TensorSpec]:
        return [_spec(value) for value in self.graph.outputs]

    def header(self) -> ModelProto:
        """The model without its graph, for `partial_model`."""
        functions = map(ir.serde.serialize_function, self.onnx.functions.values())
        return model_header(self.onnx.ir_version, self.onnx.opset_imports, functions)


def load_model(source: ModelSource | Model) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, ir.Model):
        return _normalise(Model(source.clone()), "the model")
    if not isinstance(source, onnx.ModelProto | str | os.PathLike):
        raise InputError(f"a model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    path, proto = (None, source) if isinstance(source, onnx.ModelProto) else (Path(source), read_proto(Path(source)))
    label = str(path or "the model")
    check_proto(proto, label)
    folder = locate_external_data(proto, path)
    moved = path is not None and folder != path.absolute().parent
    model = _normalise(Model(deserialise(proto, label), path, moved, folder), label)
    for tensor in stored_tensors(model.onnx):
        if isinstance(tensor, ir.ExternalTensor) and folder is not None:
            tensor.base_dir = folder
    return model


def save_model(model: ir.Model, path: Path, largest_embedded: int = _LARGEST_EMBEDDED) -> Path:
    """One file, unless the weights are external already or take more bytes than that."""
    tensors = list(stored_tensors(model))
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    if external or sum(tensor.nbytes for tensor in tensors) > largest_embedded:
        # Saving swaps the tensors for a while, and another thread may be reading the model.
        ir.save(model.clone(), path, external_data=f"{path.name}.data", size_threshold_bytes=SMALLEST_EXTERNAL)
    else:
        ir.save(model, path)
    return path


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def input_names(node: ir.Node) -> list[str]:
    """The node's inputs by position, with "" for an omitted one."""
    return [(value.name or "") if value is not None else "" for value in node.inputs]


def output_names(node: ir.Node) -> list[str]:
    """The node's outputs by position, with "" for an omitted one."""
    return [value.name or "" for value in node.outputs]


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value that the node reads, once: its inputs and what its subgraphs take from outside."""
    values = [value for value in node.inputs if value is not None and value.name]
    for graph in subgraphs(node):
        values += captures(graph)
    return list(dict.fromkeys(values))


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph takes from the graphs around it."""
    own = {*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)}
    used = [*(value for node in graph for value in reads(node)), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    bodies = [graph for function in model.functions.values() for graph in (function.graph, *function.subgraphs())]
    for graph in (*model.graphs(), *bodies):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            yield from (
                a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR and not a.is_ref()
            )


def takes_map(graph: ir.Graph) -> bool:
    """onnx_ir has no map type, so it cannot save such a graph as ORT needs it."""
    return any(MAP_TYPE in value.metadata_props for value in graph.inputs)


def name_nodes(graph: ir.Graph | ir.Function) -> None:
    """Give each unnamed node, here and in subgraphs, the name `<op_type>_<index in its graph>`."""
    taken = {node.name for node in graph}
    for index, node in enumerate(graph):
        if not node.name:
            node.name = unused_name(f"{node.op_type}_{index}", taken)
        for subgraph in subgraphs(node):
            name_nodes(subgraph)


def _spec(value: ir.Value) -> TensorSpec:
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype not in (None, ir.DataType.UNDEFINED)
    dtype = value.dtype.numpy() if is_tensor and value.dtype is not None else None
    if value.shape is None:
        return TensorSpec(value.name or "", dtype, None)
    shape = tuple((dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape)
    return TensorSpec(value.name or "", dtype, shape)


def _normalise(loaded: Model, label: str) -> Model:
    model = loaded.onnx
    functions = [function for function in model.functions.values() if function.domain != CUSTOM_DOMAIN]
    loaded.rewritten |= bool(functions) or not all(node.name for node in model.graph.all_nodes())
    loaded.stated_names = frozenset(node.name for node in model.graph if node.name)
    loaded.rewritten |= takes_map(model.graph)
    for graph in (model.graph, *(function.graph for function in functions)):
        name_nodes(graph)
    if functions:
        inline_functions(model, CUSTOM_DOMAIN, label)
    for value in [*(value for node in model.graph for value in reads(node)), *model.graph.outputs]:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise InputError(f"{label} is not a valid ONNX model: nothing produces the tensor {value.name!r}")
    if not _is_sorted(model.graph):
        try:
            model.graph.sort()
        except ValueError as error:
            raise InputError(f"{label} is not a valid ONNX model: its graph has a cycle") from error
    opsets = {("" if domain == "ai.onnx" else domain): version for domain, version in model.opset_imports.items()}
    for node in model.graph.all_nodes():
        if node.domain not in opsets:
            raise InputError(f"{label} is not a valid ONNX model: it imports no opset for the domain {node.domain!r}")
        node.version = opsets[node.domain]
    return loaded


def _is_sorted(graph: ir.Graph) -> bool:
    order: dict[ir.Node | None, int] = {node: index for index, node in enumerate(graph)}
    return all(order.get(value.producer(), -1) < order[node] for node in graph for value in reads(node))
