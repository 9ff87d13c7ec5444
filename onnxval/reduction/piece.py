"""Some nodes of a model with the tensors that they read, as a model of their own."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxval.load.model import Model, Value, reads, subgraphs
from onnxval.load.partial import input_for, model_header, partial_model
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.ops import Trait, Unsupported, evaluate, op_of
from onnxval.pairing.graphs import constant_values


class NotCaptured(Exception):
    """A node reads a tensor that the provider did not expose and the oracle cannot derive."""


@dataclass(frozen=True)
class Piece:
    """`header` is a model without a graph: the opsets, the IR version and any functions."""

    nodes: list[onnx.NodeProto]
    fed: dict[str, Value]
    weights: dict[str, Value]
    outputs: list[str]
    header: onnx.ModelProto

    @property
    def values(self) -> dict[str, Value]:
        return self.weights | self.fed

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """With the shapes of its inputs fixed, and all others inferred."""
        inputs = (input_for(name, value, fixed_shape=True) for name, value in self.fed.items())
        model = partial_model(self.nodes, inputs, self.outputs, self.weights, self.header)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)

    def shapes(self) -> dict[str, list[int]]:
        """Of the tensors whose rank is known, with 0 for an unknown size."""
        graph = self.model.graph
        types = {info.name: info.type.tensor_type for info in [*graph.value_info, *graph.output]}
        shapes = {name: [d.dim_value for d in kind.shape.dim] for name, kind in types.items() if kind.HasField("shape")}
        return shapes | {name: list(value.shape) for name, value in self.values.items() if hasattr(value, "shape")}

    def with_values(self, values: Mapping[str, Value]) -> Piece:
        fed, weights = ({name: values.get(name, own[name]) for name in own} for own in (self.fed, self.weights))
        return dataclasses.replace(self, fed=fed, weights=weights)


@dataclass(frozen=True)
class Specimen:
    """The blamed side's piece. Where a twin's node was changed, `original` is the reference model's."""

    piece: Piece
    original: Piece | None = None

    @property
    def pieces(self) -> list[Piece]:
        return [self.piece] if self.original is None else [self.piece, self.original]

    @property
    def reference(self) -> Piece:
        return self.original or self.piece


def cut(model: Model, chosen: Collection[ir.Node], values: Mapping[str, Value], shown: Collection[str] = ()) -> Piece:
    """What the nodes read from outside is fed from `values`. Constants stay initializers, so that fusions fire.

    The outputs are the tensors that none of the nodes reads, and those `shown`.
    """
    constants = {value for value in constant_values(model.graph) if value.name not in values}
    nodes, fed, weights = set(chosen), {}, {}
    pending = [value for node in model.graph if node in nodes for value in reads(node)]
    for value in pending:
        name, producer = value.name or "", value.producer()
        if producer in nodes:
            continue
        if value not in constants:
            if name not in values:
                raise NotCaptured(name)
            fed[name] = values[name]
        elif (folded := _fold(value)) is not None:
            weights[name] = folded
        elif producer is not None:
            nodes.add(producer)
            pending += reads(producer)
    ordered = [node for node in model.graph if node in nodes]
    made = [value for node in ordered for value in node.outputs if value.name]
    ends = [value for value in made if value not in pending or value.name in shown]
    used = [value for value in ends if value.uses() or value.is_graph_output()]
    protos = [ir.serde.serialize_node(node) for node in ordered]
    for proto in protos:
        # An exporter keeps stack traces here, with the user's paths and code.
        proto.ClearField("doc_string")
        proto.ClearField("metadata_props")
    outputs = [value.name or "" for value in used or ends]
    return _in_numpy_types(Piece(protos, fed, weights, outputs, _header(model, ordered)))


def renamed(piece: Piece, names: Mapping[str, str]) -> Piece:
    """The tensors that a subgraph takes from outside must not be among `names`."""
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in piece.nodes]
    for node in nodes:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    fed = {names.get(name, name): value for name, value in piece.fed.items()}
    return dataclasses.replace(piece, nodes=nodes, fed=fed, outputs=[names.get(name, name) for name in piece.outputs])


def _fold(value: ir.Value) -> Value:
    """None for a quantized weight, whose DequantizeLinear takes part in fusions, and for what cannot be computed."""
    node = value.producer()
    if node is None or op_of(node).has(Trait.CONSTANT):
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else np.array(tensor.numpy())
    if op_of(node).has(Trait.DEQUANTIZES) or subgraphs(node):
        return None
    inputs = {each: _fold(each) for each in reads(node)}
    if any(array is None for array in inputs.values()):
        return None
    try:
        outputs = evaluate(node, [to_torch(inputs[each]) if each in inputs else None for each in node.inputs])
    except Unsupported:
        return None
    folded = to_numpy(outputs[value.index() or 0])
    return folded if isinstance(folded, np.ndarray) else None


def _header(model: Model, nodes: list[ir.Node]) -> onnx.ModelProto:
    inner = [each for node in nodes for graph in subgraphs(node) for each in graph.all_nodes()]
    called = {node.op_identifier() for node in [*nodes, *inner]}
    functions = [function for key, function in model.onnx.functions.items() if key in called]
    domains = {"", "ai.onnx", *(domain for domain, _, _ in called)}
    opsets = {domain: version for domain, version in model.onnx.opset_imports.items() if domain in domains}
    return model_header(model.onnx.ir_version, opsets, map(ir.serde.serialize_function, functions))


def _numpy_lacks(dtype: np.dtype) -> bool:
    return dtype.type.__module__ != "numpy"


def _in_numpy_types(piece: Piece) -> Piece:
    """The script has only NumPy, so bfloat16, float8 and int4 cross the piece's edges as float32, which is exact."""
    nodes, fed, outputs = list(piece.nodes), {}, []
    for name, value in piece.fed.items():
        if isinstance(value, np.ndarray) and _numpy_lacks(value.dtype):
            to = helper.np_dtype_to_tensor_dtype(value.dtype)
            nodes.insert(0, helper.make_node("Cast", [f"{name}/float32"], [name], f"{name}/narrowed", to=to))
            name, value = f"{name}/float32", value.astype(np.float32)
        fed[name] = value
    for info in piece.model.graph.output:
        name, kind = info.name, info.type.tensor_type.elem_type
        if kind and _numpy_lacks(helper.tensor_dtype_to_np_dtype(kind)):
            nodes.append(
                helper.make_node("Cast", [name], [f"{name}/float32"], f"{name}/widened", to=onnx.TensorProto.FLOAT)
            )
            name = f"{name}/float32"
        outputs.append(name)
    return (
        piece if len(nodes) == len(piece.nodes) else dataclasses.replace(piece, nodes=nodes, fed=fed, outputs=outputs)
    )
