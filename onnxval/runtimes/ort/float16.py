"""True float16 on ORT's CPU provider, which would otherwise run chains of float16 nodes in float32.

ORT drops the roundings between casts that it has inserted itself, but keeps those that a graph states.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper

from onnxval.errors import ProviderError
from onnxval.runtimes.ort.element_types import declared_types, with_element_types

_WIDE = "@float32"


def with_stated_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each float16 node computes in float32 and then rounds, as a GPU's kernels do."""
    drop_declarations_of_weights(model.graph)
    try:
        inferred = with_element_types(model)
    except onnx.shape_inference.InferenceError as error:
        raise ProviderError(f"the model's float16 tensors cannot be found, as its types disagree: {error}") from error
    _state_rounding(inferred.graph, {})
    return inferred


def drop_declarations_of_weights(graph: onnx.GraphProto) -> None:
    """ORT's converter marks every declared weight as float16, also those that it leaves in float32."""
    stored = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in stored:
            del graph.value_info[index]


def _state_rounding(graph: onnx.GraphProto, outer: Mapping[str, int]) -> None:
    types = {**outer, **declared_types(graph)}
    read = {name for node in graph.node for name in node.input if name}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            _state_rounding(body, types)
        kinds = [types.get(name) for name in [*node.input, *node.output] if name]
        reads_half = TensorProto.FLOAT16 in (types.get(name) for name in node.input)
        # To go on would leave all that follows in float32, and call it float16.
        if reads_half and (unknown := [name for name in node.output if name in read and name not in types]):
            raise ProviderError(f"true float16 needs the type of {unknown[0]!r}: state it in the model's value_info")
        is_half = reads_half and all(kinds)
        nodes += _widened(node, types) if is_half and not bodies and not node.op_type.startswith("Cast") else [node]
    graph.CopyFrom(
        helper.make_graph(
            nodes,
            graph.name,
            graph.input,
            graph.output,
            graph.initializer,
            value_info=graph.value_info,
            sparse_initializer=graph.sparse_initializer,
        )
    )


def _widened(node: onnx.NodeProto, types: Mapping[str, int]) -> list[onnx.NodeProto]:
    made, before, after = next(filter(None, node.output)), [], []
    for position, name in enumerate(node.input):
        if types.get(name) == TensorProto.FLOAT16:
            node.input[position] = wide = f"{made}@input{position}{_WIDE}"
            before.append(helper.make_node("Cast", [name], [wide], wide, to=TensorProto.FLOAT))
    for position, name in enumerate(node.output):
        if types.get(name) == TensorProto.FLOAT16:
            node.output[position] = wide = name + _WIDE
            after.append(helper.make_node("Cast", [wide], [name], wide, to=TensorProto.FLOAT16))
    return [*before, node, *after]
