"""Some nodes of a model as a model of their own: a window, a subgraph, a single node or a reproducer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper

from onnxval.load.values import Value


def partial_model(
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[str],
    weights: Iterable[onnx.TensorProto] | Mapping[str, Value],
    header: onnx.ModelProto,
) -> onnx.ModelProto:
    """`header` gives the opsets, the IR version and the functions. The outputs' types are left to inference."""
    if isinstance(weights, Mapping):
        weights = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    declared = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs) if name]
    return helper.make_model(
        helper.make_graph(list(nodes), "part", list(inputs), declared, list(weights)),
        ir_version=max(header.ir_version, onnx.IR_VERSION_2019_1_22),  # From here, weights need not be inputs.
        opset_imports=header.opset_import,
        functions=header.functions,
        producer_name="onnxval",
    )


def model_header(
    ir_version: int, opsets: Mapping[str, int], functions: Iterable[onnx.FunctionProto] = ()
) -> onnx.ModelProto:
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    return onnx.ModelProto(ir_version=ir_version, opset_import=imports, functions=functions)


def input_for(
    name: str, value: Value, declared: onnx.ValueInfoProto | None = None, fixed_shape: bool = False
) -> onnx.ValueInfoProto:
    """A graph input that takes this value and, without `fixed_shape`, others of its type and rank."""
    if declared is not None and declared.type.WhichOneof("value") not in (None, "tensor_type"):
        return declared
    if isinstance(value, list):
        dtype = value[0].dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    array = np.asarray(value)
    shape = array.shape if fixed_shape else [None] * array.ndim
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
