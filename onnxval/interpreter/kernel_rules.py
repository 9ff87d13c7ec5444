"""What a runtime relies on in a kernel: it leaves its inputs alone, and returns the types that its node declares."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from onnxval.numerics.convert import TORCH_TYPES, numpy_type
from onnxval.numerics.difference import same_bits


def check_rules(
    node: ir.Node, given: Sequence[Any], afterwards: Sequence[Any], outputs: list[Any]
) -> tuple[str | None, list[Any]]:
    """The first rule that the kernel broke, and its outputs in their proper types."""
    deeds = [
        f"overwrote its input {value.name}, which other nodes or the caller may still read"
        for value, before, after in zip(node.inputs, given, afterwards, strict=False)
        if value is not None and not same_bits(before, after)
    ]
    proper = list(outputs)
    for position, wanted in enumerate(_declared_types(node, given)):
        if isinstance(made := outputs[position], torch.Tensor) and wanted not in (None, made.dtype):
            names = (str(dtype).removeprefix("torch.") for dtype in (made.dtype, wanted))
            deeds.append(
                "returned {} for {name}, which the node declares as {}".format(*names, name=node.outputs[position].name)
            )
            proper[position] = made.to(wanted)
    return next(iter(deeds), None), proper


def _declared_types(node: ir.Node, inputs: Sequence[Any]) -> list[torch.dtype | None]:
    """From the operator's schema where ONNX has one, since few models state every tensor's type."""
    types = {value.name: value.dtype for value in node.outputs}
    given = {value.name: tensor for value, tensor in zip(node.inputs, inputs, strict=False) if value and value.name}
    if onnx.defs.has(node.op_type, node.version or 1, node.domain) and all(map(torch.is_tensor, given.values())):
        protos = {
            name: onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(numpy_type(tensor)), None)
            for name, tensor in given.items()
        }
        schema = onnx.defs.get_schema(node.op_type, node.version or 1, node.domain)
        # Where the node does not fit its schema, what the model states is all that is known.
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), protos)
            types |= {name: ir.DataType(kind.tensor_type.elem_type) for name, kind in inferred.items()}
    found = (types[value.name] for value in node.outputs)
    return [TORCH_TYPES.get(dtype.numpy()) if dtype else None for dtype in found]
