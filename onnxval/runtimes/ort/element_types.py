"""Element types past ORT's own operators, at which ONNX's inference stops."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper

_BY_NAME = {f"tensor({name.lower()})": kind for name, kind in TensorProto.DataType.items()}


def with_element_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with inferred types. Those that only an operator's type constraints give have no shape."""
    model = onnx.shape_inference.infer_shapes(model)
    opsets = {each.domain: each.version for each in model.opset_import}
    while _declare(model.graph, {}, opsets):
        model = onnx.shape_inference.infer_shapes(model)
    return model


def declared_types(graph: onnx.GraphProto) -> dict[str, int]:
    """A sequence has the type 0, and a tensor of unknown type has no entry."""
    typed = (each for each in [*graph.value_info, *graph.input, *graph.output] if _is_typed(each.type))
    types = {each.name: each.type.tensor_type.elem_type for each in typed}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def _is_typed(kind: onnx.TypeProto) -> bool:
    return bool(kind.tensor_type.elem_type) or kind.WhichOneof("value") not in (None, "tensor_type")


def _declare(graph: onnx.GraphProto, outer: Mapping[str, int], opsets: Mapping[str, int]) -> bool:
    """Returns whether it has found any new type."""
    types, is_new = {**outer, **declared_types(graph)}, False
    entries = {each.name: each for each in [*graph.value_info, *graph.output]}
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            is_new |= _declare(body, types, opsets)
        if bodies or all(name in types for name in node.output if name):
            continue
        for name, kind in _constrained(node, types, opsets.get(node.domain, 1)).items():
            if name and kind and name not in types:
                entry = entries[name] if name in entries else graph.value_info.add(name=name)
                entry.type.MergeFrom(helper.make_tensor_type_proto(kind, None))
                types[name], is_new = kind, True
    return is_new


def _constrained(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> dict[str, int | None]:
    """An output has the type of an input with the same type parameter, or the only one that it may have."""
    versions = [each for each in _schemas().get((node.domain, node.op_type), ()) if each.since_version <= opset]
    if not versions:
        return {}
    schema = max(versions, key=lambda each: each.since_version)
    only = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    bound = _BY_NAME | {name: _BY_NAME.get(allowed[0]) for name, allowed in only.items() if len(allowed) == 1}
    bound |= {each: types[name] for name, each in _parameters(node.input, schema.inputs) if types.get(name)}
    return {name: bound.get(each) for name, each in _parameters(node.output, schema.outputs)}


def _parameters(names: Any, formal: list[Any]) -> list[tuple[str, str]]:
    """The last one may be variadic."""
    return [(name, formal[min(at, len(formal) - 1)].typeStr) for at, name in enumerate(names if formal else ())]


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas
