"""ORT CPU renames quantized tensors when it shifts them to uint8 or moves their channels last. This finds them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import onnx

from onnxval.runtimes.windows import consumers_of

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
# Operators that ORT pushes a Transpose through, with the positions of their data among the scales and zero points.
_ANY_LAYOUT = {
    "QLinearAdd": slice(0, 4, 3),
    "QLinearMul": slice(0, 4, 3),
    "QLinearConcat": slice(2, None, 3),
    "QLinearSigmoid": slice(1),
    "QLinearLeakyRelu": slice(1),
    "MaxPool": slice(1),
}
_TO_CHANNELS_LAST = [0, 2, 3, 1]


def is_regridded(node: onnx.NodeProto) -> bool:
    """Where ORT merges two quantizations, the first one's output keeps its name but lies on a new grid."""
    return node.op_type != "DequantizeLinear" and _has_new_grid(node)


def _has_new_grid(node: onnx.NodeProto) -> bool:
    return any(name.startswith(_REGRIDDED) for name in node.input)


def _is_channels_last(node: onnx.NodeProto) -> bool:
    return any(attribute.name == "channels_last" and attribute.i for attribute in node.attribute)


def _scalars(graph: onnx.GraphProto) -> dict[str, float]:
    scalars = (each for each in graph.initializer if each.data_type == each.FLOAT and math.prod(each.dims) == 1)
    return {each.name: onnx.numpy_helper.to_array(each).item() for each in scalars if not each.external_data}


class QuantizedTensors:
    """`names` maps each renamed tensor that could be identified to its name before the rewrite."""

    def __init__(self, graph: onnx.GraphProto, original: onnx.GraphProto, types: Mapping[str, onnx.TypeProto.Tensor]):
        self.names: dict[str, str] = {}
        self.channels_last: set[str] = set()
        self._nodes = {node.name: node for node in original.node}
        self._consumers = consumers_of(original)
        self._makers = {name: node for node in original.node for name in node.output}
        self._scales = _scalars(graph), _scalars(original)
        present = {name for node in graph.node for name in node.output}
        identified = [(*self._identify(node), _is_channels_last(node)) for node in graph.node]
        identified += self._factors(graph)
        # Without its type, a shift to uint8 could not be undone.
        typed = [(name, plain, moved) for name, plain, moved in identified if plain in types and types[plain].elem_type]
        transposed = [(name, plain, True) for name, plain in self._transposed(graph).items()]
        for name, plain, is_channels_last in [*typed, *transposed]:
            if name not in self._makers and plain not in present and name not in self.names:
                self.names[name] = plain
                present.add(plain)
                if is_channels_last:
                    self.channels_last.add(name)

    def _source(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """A node keeps the name of the one it replaces."""
        return self._nodes.get(node.name) or self._nodes.get(_TOKEN.sub("", node.name))

    def _transposed(self, graph: onnx.GraphProto) -> dict[str, str]:
        """In a model that was written with QLinear operators, the original of each tensor that is now channels-last."""
        originals: dict[str, str] = {}
        for node in graph.node:
            source = self._source(node)
            if node.op_type == "Transpose" and any(list(a.ints) == _TO_CHANNELS_LAST for a in node.attribute):
                originals[node.output[0]] = node.input[0]
            elif source is None or source.op_type != node.op_type.removeprefix("Nhwc"):
                continue
            elif data := _ANY_LAYOUT.get(source.op_type):
                if [originals.get(name) for name in node.input[data]] == source.input[data]:
                    originals[node.output[0]] = source.output[0]
            elif _is_channels_last(node) and not _is_channels_last(source):
                originals[node.output[0]] = source.output[0]
        transposes = {node.output[0] for node in graph.node if node.op_type == "Transpose"}
        return {name: plain for name, plain in originals.items() if name not in transposes}

    def _identify(self, node: onnx.NodeProto) -> tuple[str, str]:
        """One of this node's tensors, and its original name if that is known."""
        source = self._source(node)
        if source is None or _has_new_grid(node):
            return "", ""
        if node.op_type == source.op_type == "QuantizeLinear" and node.input[0] == source.input[0]:
            return node.output[0], source.output[0]
        if node.op_type == source.op_type == "DequantizeLinear" and node.output[0] == source.output[0]:
            return node.input[0], source.input[0]
        if _FUSED.get(node.op_type) == source.op_type:
            return node.output[0], self._quantized(source.output[0])
        return "", ""

    def _factors(self, graph: onnx.GraphProto) -> Iterator[tuple[str, str, bool]]:
        """What each fused product reads, and a MatMul's Softmax. Unseen, they would join many nodes in one region."""
        makers = {name: node for node in graph.node for name in node.output}
        for node in (node for node in graph.node if node.op_type == "QLinearMatMul"):
            for position in (0, 1):
                if (plain := self._operand(node, position)) is None:
                    continue
                name = node.input[3 * position]
                yield name, plain, False
                # Its output is where the original's was, so no Transpose has been pushed through it.
                softmax = makers.get(name)
                source = self._source(softmax) if softmax and softmax.op_type == "QLinearSoftmax" else None
                is_same = source is not None and self._quantized(source.output[0]) == plain
                if softmax and is_same and (logits := self._operand(softmax, 0)):
                    yield softmax.input[0], logits, False
        for node in graph.node:
            if node.op_type == "QLinearConv" and (plain := self._operand(node, 0)):
                yield node.input[0], plain, _is_channels_last(node)

    def _operand(self, node: onnx.NodeProto, position: int) -> str | None:
        """The quantized tensor behind an input of this fused node's source, if the node reads it at its scale."""
        source = self._source(node)
        if source is None or node.op_type != f"QLinear{source.op_type}" or _has_new_grid(node):
            return None
        maker = self._makers.get(source.input[position])
        if maker is None or maker.op_type != "DequantizeLinear":
            return None
        # By value, since ORT merges equal constants.
        ours, theirs = self._scales[0].get(node.input[3 * position + 1]), self._scales[1].get(maker.input[1])
        return maker.input[0] if ours is not None and ours == theirs else None

    def _quantized(self, name: str) -> str:
        """ORT drops an activation that the quantization after it implies."""
        readers = self._consumers[name]
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):
            return self._quantized(readers[0].output[0])
        return readers[0].output[0] if len(readers) == 1 and readers[0].op_type == "QuantizeLinear" else ""
