"""Reading a model into the one form that the rest of the package works on."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxval.errors import InputError

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ir.Model"
# An array; a list for a sequence; a dict for a map; None for an empty optional.
Value: TypeAlias = Any

CUSTOM_DOMAIN = "onnxval"
MAX_NESTING = 24
_LARGEST_EMBEDDED = 1 << 30
_LFS_POINTER = b"version https://git-lfs"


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


def load_model(source: ModelSource | Model) -> Model:
    if isinstance(source, Model):
        return source
    if isinstance(source, ir.Model):
        return _normalise(source.clone(), None)
    if isinstance(source, onnx.ModelProto):
        return _normalise(_deserialise(source, "the model"), None)
    path = Path(source)
    model = _deserialise(_read_proto(path), str(path))
    _attach_external_data(model, path)
    return _normalise(model, path)


def save_model(model: ir.Model, path: Path) -> Path:
    """One file, unless the weights are external already or too large for it."""
    tensors = list(stored_tensors(model))
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    if external or sum(tensor.nbytes for tensor in tensors) > _LARGEST_EMBEDDED:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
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
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            yield from (a.as_tensor() for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)


def name_nodes(graph: ir.Graph | ir.Function) -> None:
    """Give each unnamed node, here and in subgraphs, the name `<op_type>_<index in its graph>`."""
    taken = {node.name for node in graph}
    for index, node in enumerate(graph):
        if not node.name:
            node.name = _unused(f"{node.op_type}_{index}", taken)
        for subgraph in subgraphs(node):
            name_nodes(subgraph)


def _unused(name: str, taken: set[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _spec(value: ir.Value) -> TensorSpec:
    is_tensor = isinstance(value.type, ir.TensorType) and value.dtype not in (None, ir.DataType.UNDEFINED)
    dtype = value.dtype.numpy() if is_tensor and value.dtype is not None else None
    if value.shape is None:
        return TensorSpec(value.name or "", dtype, None)
    shape = tuple((dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape)
    return TensorSpec(value.name or "", dtype, shape)


def _read_proto(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError(f"{path} is over the 2 GB that an ONNX file can hold: save it with external data")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from error
    if not content:
        raise InputError(f"{path} is empty: export or download the model again")
    if content.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
    try:
        return onnx.load_model_from_string(content)
    except DecodeError as error:
        raise InputError(f"{path} is truncated or is not an ONNX model: export or download it again") from error


def _deserialise(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        missing = "outputs" if not proto.graph.output else "opset"
        raise InputError(f"{label} is truncated or is not a complete ONNX model: it declares no {missing}")
    _check_graph(proto.graph, label, depth=0)
    try:
        model = ir.from_proto(proto)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InputError(f"{label} is not a valid ONNX model: {cause}") from error
    _clear_invented_names(model.graph, proto.graph)
    return model


def _check_graph(graph: onnx.GraphProto, label: str, depth: int) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{label} nests subgraphs more than {MAX_NESTING} deep")
    for name, count in Counter(node.name for node in graph.node if node.name).items():
        if count > 1:
            raise InputError(
                f"{label} has duplicate node names ({count} nodes are called {name!r}), which ONNX Runtime refuses: "
                "rename them, for example with onnx_ir.passes.common.NameFixPass"
            )
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _check_graph(attribute.g, label, depth + 1)


def _clear_invented_names(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    """onnx_ir names unnamed nodes by a scheme of its own."""
    for node, node_proto in zip(graph, proto.node, strict=True):
        node.name = node_proto.name
        for subgraph, inner in zip(subgraphs(node), (a.g for a in node_proto.attribute if a.HasField("g")), strict=True):
            _clear_invented_names(subgraph, inner)


def _attach_external_data(model: ir.Model, path: Path) -> None:
    folder = path.absolute().parent
    for tensor in stored_tensors(model):
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        file = folder / tensor.location
        # A hub cache links the model and its data into one folder of blobs.
        if not any(file.resolve().is_relative_to(root) for root in (folder.resolve(), path.resolve().parent)):
            raise InputError(f"{path}: the external data {str(tensor.location)!r} lies outside the model's folder")
        if not file.is_file():
            raise InputError(f"{path}: its external data file {file} is missing: copy it next to the model")
        if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(f"{path}: its external data file {file} is truncated: copy it again")
        tensor.base_dir = folder


def _normalise(model: ir.Model, path: Path | None) -> Model:
    label = str(path or "the model")
    has_functions = any(function.domain != CUSTOM_DOMAIN for function in model.functions.values())
    rewritten = has_functions or not all(node.name for node in model.graph.all_nodes())
    name_nodes(model.graph)
    if has_functions:
        _inline_functions(model, label)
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
    return Model(model, path, rewritten)


def _is_sorted(graph: ir.Graph) -> bool:
    order = {node: index for index, node in enumerate(graph)}
    return all(order.get(value.producer(), -1) < order[node] for node in graph for value in reads(node))  # type: ignore[arg-type]


def _inline_functions(model: ir.Model, label: str) -> None:
    """Inline local functions, calling each inner node `<call>/<node>`."""
    for function in model.functions.values():
        name_nodes(function)
    for _ in range(MAX_NESTING):
        calls = [
            node
            for node in model.graph.all_nodes()
            if node.domain != CUSTOM_DOMAIN and node.op_identifier() in model.functions
        ]
        if not calls:
            for key in [key for key in model.functions if key[0] != CUSTOM_DOMAIN]:
                del model.functions[key]
            return
        for call in calls:
            _inline_call(model, call)
    raise InputError(f"{label} nests functions more than {MAX_NESTING} deep")


def _inline_call(model: ir.Model, call: ir.Node) -> None:
    function = model.functions[call.op_identifier()]
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    body = function.graph.clone()
    given = {name: a for name, a in {**function.attributes, **call.attributes}.items() if a.value is not None}
    actual = dict(zip(body.inputs, [*call.inputs, *[None] * len(body.inputs)], strict=False))
    for node in body.all_nodes():
        for index, value in enumerate(node.inputs):
            if value in actual:
                node.replace_input_with(index, actual[value])
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                del node.attributes[name]
                if found := given.get(attribute.ref_attr_name or ""):
                    node.attributes.add(ir.Attr(name, found.type, found.value))
        for value in node.outputs:
            value.name = value.name and f"{call.name}/{value.name}"
    results = [actual.get(value, value) for value in body.outputs]
    body.outputs.clear()
    nodes = list(body)
    body.remove(nodes)
    for node in nodes:
        node.name = f"{call.name}/{node.name}"
    for index, result in enumerate(results[: len(call.outputs)]):
        if result is None or result.producer() not in nodes or result in results[:index]:
            nodes.append(ir.node("Identity", [result], name=f"{call.name}/output_{index}"))
            results[index] = nodes[-1].outputs[0]
    assert call.graph is not None
    ir.convenience.replace_nodes_and_values(call.graph, call, [call], nodes, call.outputs, results[: len(call.outputs)])  # type: ignore[arg-type]
