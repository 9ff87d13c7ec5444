"""A model's structure without its weights: enough to size its tensors, and cheap to keep."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx import helper

from onnxval.errors import InputError
from onnxval.load.model import Model
from onnxval.load.partial import partial_model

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
            try:
                small.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
            except (ValueError, TypeError) as error:
                raise InputError(f"{model.name} is not a valid ONNX model: its weight {name!r} is damaged") from error
        else:
            inputs.append(helper.make_tensor_value_info(name, tensor.dtype.value, tensor.shape.numpy()))
    return partial_model(nodes, inputs, (value.name or "" for value in graph.outputs), small, model.header())
