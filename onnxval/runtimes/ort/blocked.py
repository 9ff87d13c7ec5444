"""ORT CPU's NCHWc rewrite renames tensors and stores their channels in blocks. This undoes both."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime as ort

from onnxval.load.values import Value
from onnxval.runtimes.windows import consumers_of

DOMAIN = "com.microsoft.nchwc"
# ORT CPU computes float16 nodes in float32, in tensors named with this prefix.
WIDENED = "InsertedPrecisionFreeCast_"
_HINT = re.compile(r"(.+?)(?:_bn|_mul)?_nchwc(?:_token_\d+)?")


class BlockedTensors:
    """`names` maps each blocked tensor that could be identified to its name before the rewrite."""

    def __init__(self, graph: onnx.GraphProto, original: onnx.GraphProto, types: Mapping[str, onnx.TypeProto.Tensor]):
        self.names: dict[str, str] = {}
        self._channels: dict[str, int | None] = {}
        # To broadcast, ORT reshapes blocked tensors to five axes and back. These wait, with their names, to come back.
        self._split: dict[str, str | None] = {}
        self._types = types
        self._nodes = {node.name: node for node in original.node}
        self._producers = {name: node for node in original.node for name in node.output}
        self._consumers = consumers_of(original)
        for node in graph.node:
            self._visit(node)

    def plain(self, name: str, value: Value) -> Value:
        if name not in self.names:
            return value
        batch, padded, height, width = value.shape
        block = _block_size()
        planes = value.reshape(batch, padded // block, height, width, block)
        # In terms that suit an array and a torch tensor alike. The reshape copies.
        return planes.swapaxes(2, 4).swapaxes(3, 4).reshape(value.shape)[:, : self._channels[name]]

    def _visit(self, node: onnx.NodeProto) -> None:
        """Note the channel count of a blocked output (None where there is no padding) and find its name."""
        blocked = [name for name in node.input if name in self._channels]
        if node.op_type == "ReorderOutput" or not (blocked or node.domain == DOMAIN):
            return
        output = node.output[0]
        self._channels[output] = self._channels[blocked[0]] if blocked and node.op_type != "Concat" else None
        split = [name for name in blocked if name in self._split]
        if node.op_type == "Reshape" and split:
            if name := self._split[split[0]]:
                self._name(output, name)
            return
        if node.op_type == "Reshape" or split:
            self._split[output] = self._kept_name(node) if split else None
            return
        hint = _HINT.fullmatch(node.name) if node.domain == DOMAIN else None
        name = self._follow_fusions(hint[1].removeprefix(WIDENED), node) if hint else self._kept_name(node)
        if hint and node.op_type == "Conv" and node.name.startswith(f"{hint[1]}_nchwc"):
            self._channels[output] = self._filters(hint[1].removeprefix(WIDENED))
            name = name if self._channels[output] else None
        if name is not None:
            self._name(output, name, bool(hint and hint[1].startswith(WIDENED)))

    def _name(self, blocked: str, name: str, widened: bool = False) -> None:
        """Blocked tensors are always float32, whatever the graph says."""
        is_half = name in self._types and self._types[name].elem_type == onnx.TensorProto.FLOAT16
        self.names[blocked] = WIDENED + name if widened or is_half else name

    def _kept_name(self, node: onnx.NodeProto) -> str | None:
        """Element-wise nodes keep their own names; a fused one is called `<its last node>/<Pass>/`."""
        source = self._nodes.get(node.name.removesuffix("/QuickGeluFusion/"))
        same_node = source is not None and node.op_type in (source.op_type, "QuickGelu")
        return str(source.output[0]) if source is not None and same_node else None

    def _follow_fusions(self, name: str, node: onnx.NodeProto) -> str | None:
        """The node is named for the tensor that it made before a residual Add and an activation were merged in."""
        if name not in self._producers:
            return None
        activation = next((a.s.decode() for a in node.attribute if a.name == "activation"), None)
        adds = len(node.input) > 3
        steps = [("Add", "Sum")] if adds else []
        if activation and (adds or self._producers[name].op_type != activation):
            steps.append((activation,))  # type: ignore[arg-type]
        for op_types in steps:
            consumers = self._consumers[name]
            if len(consumers) != 1 or consumers[0].op_type not in op_types:
                return None
            name = consumers[0].output[0]
        return name

    def _filters(self, name: str) -> int | None:
        """The number of filters of the Conv that the fused tensor `name` starts from."""
        node = self._producers.get(name)
        while node is not None and node.op_type not in ("Conv", "FusedConv"):
            node = next((self._producers[source] for source in node.input if source in self._producers), None)
        weights = self._types.get(node.input[1]) if node is not None else None
        return weights.shape.dim[0].dim_value if weights is not None and weights.shape.dim else None


@functools.cache
def _block_size() -> int:
    """8 or 16, by the processor. In blocked order, a pixel's channels come before the next pixel."""
    text = f'<ir_version: 8, opset_import: ["": 13, "{DOMAIN}": 1]> g (float[1,64,1,2] x) => (float[1,64,1,2] y) '
    model = onnx.parser.parse_model(text + f"{{ y = {DOMAIN}.ReorderInput(x) }}")
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    second_pixel = np.tile(np.array([0, 1], np.float32), (1, 64, 1, 1))
    return int(session.run(None, {"x": second_pixel})[0].argmax())
