"""ORT can save an optimized graph that it then refuses to load. These repairs change no arithmetic."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

# ORT's own passes give these an axis, which they have only from opset 13.
_QUANTIZERS, _FIRST_WITH_AXIS = ("QuantizeLinear", "DequantizeLinear"), 13


def repair(model: onnx.ModelProto) -> None:
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), _FIRST_WITH_AXIS)
    _repair_graph(model.graph, opset, outer=set(), renamed={})


def _repair_graph(graph: onnx.GraphProto, opset: int, outer: set[str], renamed: Mapping[str, str]) -> None:
    _drop_repeated_initializers(graph)
    # Each graph is optimized by itself, so a subgraph may invent a name that the graph around it has too.
    made = {name for node in graph.node for name in node.output if name} | {tensor.name for tensor in graph.initializer}
    renamed = {**renamed, **{name: f"{name}@{len(outer)}" for name in made & outer}}
    for named in [*graph.initializer, *graph.output, *graph.value_info]:
        named.name = renamed.get(named.name, named.name)
    visible = outer | made | {info.name for info in graph.input}
    seen: set[str] = set()
    for index, node in enumerate(graph.node):
        if not node.name or node.name in seen:
            node.name = f"{node.name or node.op_type}@{index}"
        seen.add(node.name)
        if renamed:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        if node.op_type in ("MemcpyToHost", "MemcpyFromHost"):
            node.op_type = "Identity"  # ORT inserts its copies between devices afresh.
        if node.op_type in _QUANTIZERS and not node.domain and opset < _FIRST_WITH_AXIS:
            del node.attribute[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _repair_graph(attribute.g, opset, visible, renamed)


def _drop_repeated_initializers(graph: onnx.GraphProto) -> None:
    last = {tensor.name: index for index, tensor in enumerate(graph.initializer)}
    for index in reversed(range(len(graph.initializer))):
        if last[graph.initializer[index].name] != index:
            del graph.initializer[index]
