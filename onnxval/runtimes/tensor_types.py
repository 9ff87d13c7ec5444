"""The types and sizes of a model's tensors, as shape inference finds them in its outline."""

from __future__ import annotations

import math

import onnx
from onnx import helper

from onnxval.runtimes.session import Arrays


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
