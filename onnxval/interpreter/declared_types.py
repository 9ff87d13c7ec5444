"""The element types that a kernel must return."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxval.numerics.convert import TORCH_TYPES, numpy_type


def declared_types(
    nodes: Sequence[ir.Node], read: Mapping[ir.Value, Any], outputs: Sequence[ir.Value]
) -> list[torch.dtype | None]:
    """From the operators' schemas where ONNX has them, since few models state every tensor's type.

    `read` has the tensors that the nodes take from outside.
    """
    types: dict[ir.Value, ir.DataType | None] = {
        value: ir.DataType.from_numpy(numpy_type(tensor)) for value, tensor in read.items() if torch.is_tensor(tensor)
    }
    for node in nodes:
        given = {value.name: types.get(value) for value in node.inputs if value is not None and value.name}
        inferred = _inferred(node, given)
        for value in node.outputs:
            stated = value.dtype if isinstance(value.type, ir.TensorType) else None
            types[value] = inferred.get(value.name or "") or stated
    return [TORCH_TYPES.get(dtype.numpy()) if (dtype := types[value]) else None for value in outputs]


def _inferred(node: ir.Node, given: Mapping[str, ir.DataType | None]) -> dict[str, ir.DataType]:
    if onnx.defs.has(node.op_type, node.version or 1, node.domain) and all(given.values()):
        protos = {name: onnx.helper.make_tensor_type_proto(dtype or 0, None) for name, dtype in given.items()}
        schema = onnx.defs.get_schema(node.op_type, node.version or 1, node.domain)
        # Where the node does not fit its schema, what the model states is all that is known.
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), protos)
            return {name: ir.DataType(kind.tensor_type.elem_type) for name, kind in inferred.items()}
    return {}
