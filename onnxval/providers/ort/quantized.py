"""ORT CPU renames quantized tensors when it shifts them to uint8 or moves their channels last. This finds them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import onnx

_REGRIDDED = "DoubleQDQRemoved_"
_TOKEN = re.compile(r"_token_\d+$")
# Fused operators whose layout is their own, so that no Transpose can have been pushed through them.
_FUSED = {
    "QLinearConv": "Conv",
    "QLinearAveragePool": "AveragePool",
    "QLinearGlobalAveragePool": "GlobalAveragePool",
    "QLinearMatMul": "MatMul",
    "QGemm": "Gemm",
}


def is_regridded(node: onnx.NodeProto) -> bool:
    """Where ORT merges two quantizations, the first one's output keeps its name but lies on a new grid."""
    return node.op_type != "DequantizeLinear" and _has_new_grid(node)


def _has_new_grid(node: onnx.NodeProto) -> bool:
    return any(name.startswith(_REGRIDDED) for name in node.input)


class QuantizedTensors:
    """`names` maps each renamed tensor that could be identified to its name before the rewrite."""

    def __init__(self, graph: onnx.GraphProto, original: onnx.GraphProto, types: Mapping[str, onnx.TypeProto.Tensor]):
        self.names: dict[str, str] = {}
        self.channels_last: set[str] = set()
        self._nodes = {node.name: node for node in original.node}
        self._consumers = defaultdict(list)
        for node in original.node:
            for name in dict.fromkeys(node.input):
                self._consumers[name].append(node)
        kept = {name for node in original.node for name in node.output}
        present = {name for node in graph.node for name in node.output}
        for node in graph.node:
            name, plain = self._identify(node)
            # Without its type, a shift to uint8 could not be undone.
            typed = plain in types and types[plain].elem_type
            if typed and name not in kept and plain not in present and name not in self.names:
                self.names[name] = plain
                present.add(plain)
                if any(attribute.name == "channels_last" and attribute.i for attribute in node.attribute):
                    self.channels_last.add(name)

    def _identify(self, node: onnx.NodeProto) -> tuple[str, str]:
        """One of this node's tensors, and its original name or "". A node keeps the name of the one it replaces."""
        source = self._nodes.get(node.name) or self._nodes.get(_TOKEN.sub("", node.name))
        if source is None or _has_new_grid(node):
            return "", ""
        if node.op_type == source.op_type == "QuantizeLinear" and node.input[0] == source.input[0]:
            return node.output[0], source.output[0]
        if node.op_type == source.op_type == "DequantizeLinear" and node.output[0] == source.output[0]:
            return node.input[0], source.input[0]
        if _FUSED.get(node.op_type) == source.op_type:
            return node.output[0], self._quantized(source.output[0])
        return "", ""

    def _quantized(self, name: str) -> str:
        """ORT drops an activation that the quantization after it implies."""
        readers = self._consumers[name]
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):
            return self._quantized(readers[0].output[0])
        return readers[0].output[0] if len(readers) == 1 and readers[0].op_type == "QuantizeLinear" else ""
