"""A model's structure without its weights: enough to size its tensors, and cheap to keep."""

from __future__ import annotations

import math

import onnx
import onnx_ir as ir
from onnx import helper

from onnxval.load.model import Model
from onnxval.providers.base import Arrays

# Shape inference reads small constants, such as Reshape's target.
_LARGEST_KEPT = 128


def outline(model: Model) -> onnx.ModelProto:
    graph = model.graph
    inputs = [ir.serde.serialize_value(value) for value in graph.inputs if not value.is_initializer()]
    constants = [
        (name, value.const_value) for name, value in graph.initializers.items() if value.const_value is not None
    ]
    nodes = []
    for node in graph:
        if node.op_type == "Constant" and "value" in node.attributes:
            constants.append((node.outputs[0].name or "", node.attributes["value"].as_tensor()))
        else:
            nodes.append(ir.serde.serialize_node(node))
    small = []
    for name, tensor in constants:
        if tensor.size <= _LARGEST_KEPT and tensor.dtype != ir.DataType.STRING:
            small.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        else:
            inputs.append(helper.make_tensor_value_info(name, tensor.dtype.value, tensor.shape.numpy()))
    outputs = [onnx.ValueInfoProto(name=value.name) for value in graph.outputs]
    return helper.make_model(
        helper.make_graph(nodes, "outline", inputs, outputs, small),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in model.onnx.opset_imports.items()],
        functions=[ir.serde.serialize_function(function) for function in model.onnx.functions.values()],
    )


def tensor_types(model: onnx.ModelProto, inputs: Arrays) -> dict[str, onnx.TypeProto.Tensor]:
    """What shape inference finds for these inputs. The outline's own inputs take their shapes."""
    for info in model.graph.input:
        if hasattr(inputs.get(info.name), "shape") and info.type.HasField("tensor_type"):
            sized = helper.make_tensor_type_proto(info.type.tensor_type.elem_type, inputs[info.name].shape)
            info.type.CopyFrom(sized)
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        graph = model.graph
    types = {info.name: info.type.tensor_type for info in [*graph.input, *graph.value_info, *graph.output]}
    return types | {t.name: helper.make_tensor_type_proto(t.data_type, t.dims).tensor_type for t in graph.initializer}


def tensor_sizes(types: dict[str, onnx.TypeProto.Tensor]) -> dict[str, int]:
    return {
        name: math.prod(dim.dim_value for dim in kind.shape.dim)
        * helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        for name, kind in types.items()
        if kind.elem_type and kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim)
    }
