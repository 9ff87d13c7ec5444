"""Finding the original graph's tensors in the graph that ORT really runs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from onnxval.load.values import Value
from onnxval.runtimes.ort.blocked import WIDENED, BlockedTensors
from onnxval.runtimes.ort.quantized import QuantizedTensors, is_regridded
from onnxval.runtimes.ort.repair import repair
from onnxval.runtimes.windows import node_reads


class DeployedGraph:
    """`nodes` follows the original's order as far as it can; `names` are the original tensors that it holds."""

    def __init__(self, model: onnx.ModelProto, original: onnx.ModelProto, types: Mapping[str, onnx.TypeProto.Tensor]):
        graph = model.graph
        repair(model)
        self._types = types
        self._producers = {name: node for node in original.graph.node for name in node.output if name}
        self._blocked = BlockedTensors(graph, original.graph, types)
        self._quantized = QuantizedTensors(graph, original.graph, types)
        self._renamed = self._blocked.names | self._quantized.names
        self._outputs = {info.name for info in original.graph.output}
        self._original, self.loose = self._match(graph)
        self.names = frozenset(self._original.values())
        self.widened = frozenset(
            plain for name, plain in self._original.items() if self._renamed.get(name, name) != plain
        )
        self.nodes = self._ordered(graph)

    def original_name(self, name: str) -> str | None:
        return self._original.get(name)

    def originals(self, name: str, value: Value) -> Iterator[tuple[str, Value]]:
        original = self._original.get(name)
        if original is None:
            return
        value = self._blocked.plain(name, value)
        if name in self._quantized.channels_last:
            value = np.ascontiguousarray(np.moveaxis(value, -1, 1))
        kind = self._types.get(original)
        if kind is not None and kind.elem_type == onnx.TensorProto.INT8 and value.dtype == np.uint8:
            value = (value ^ np.uint8(128)).view(np.int8)  # ORT shifts int8 activations to uint8.
        yield original, value

    def sizes(self, original_sizes: Mapping[str, int]) -> dict[str, int]:
        named = {name: self._plain_name(name) for node in self.nodes for name in node.output}
        return {name: original_sizes[plain] for name, plain in named.items() if plain in original_sizes}

    def origin(self, node_name: str) -> str:
        """The original node that makes what this deployed node makes."""
        return self._origins.get(node_name, node_name)

    @functools.cached_property
    def _origins(self) -> dict[str, str]:
        made = ((node.name, self._plain_name(name)) for node in self.nodes for name in node.output)
        return {node: self._producers[plain].name for node, plain in made if plain in self._producers}

    def _plain_name(self, name: str) -> str:
        return self._renamed.get(name, name).removeprefix(WIDENED)

    def _match(self, graph: onnx.GraphProto) -> tuple[dict[str, str], frozenset[str]]:
        """For each original tensor, the one deployed tensor that its consumers read."""
        readers = defaultdict(list)
        for node in graph.node:
            for name in node_reads(node):
                readers[name].append(node)
        # ORT moves quantization across nodes such as MaxPool, whose outputs keep their names but not their values.
        requantized = {
            n.output[0] for n in graph.node if n.op_type == "DequantizeLinear" and n.output[0] not in self._producers
        }
        stored = {tensor.name for tensor in graph.initializer}
        # It also transposes a quantized constant in place, to suit a reader that it has moved to another layout.
        turned = {
            n.output[0]
            for n in graph.node
            if n.op_type == "DequantizeLinear" and n.input[0] in stored
            if not all(self._keeps_layout(reader, n.output[0]) for reader in readers[n.output[0]])
        }
        narrow: dict[str, str] = {}
        wide: dict[str, str] = {}
        for node in graph.node:
            for name in node.output:
                plain = self._plain_name(name)
                is_same = requantized.isdisjoint(node.input) and not is_regridded(node) and name not in turned
                if plain in self._producers and (plain in self._outputs or is_same):
                    is_wide = self._renamed.get(name, name) != plain
                    # A later, unblocked copy replaces the blocked one.
                    (wide if is_wide else narrow)[plain] = name
        made_by = {name: node for node in graph.node for name in node.output}
        loose = set()
        for plain in narrow.keys() & wide.keys():
            rounding = made_by[narrow[plain]]
            if wide[plain] in rounding.input and any(reader is not rounding for reader in readers[wide[plain]]):
                loose.add(plain)
        loose.update(plain for plain, name in narrow.items() if self._is_bypassed(plain, made_by[name], readers))
        return {name: plain for plain, name in (wide | narrow).items()}, frozenset(loose)

    def _is_bypassed(self, plain: str, maker: onnx.NodeProto, readers: Mapping[str, list[onnx.NodeProto]]) -> bool:
        """Whether the model's own Cast to float16 makes it, and ORT gave one of its readers the Cast's input."""
        cast, kind = self._producers[plain], self._types.get(plain)
        if not (cast.op_type == maker.op_type == "Cast" and kind and kind.elem_type == onnx.TensorProto.FLOAT16):
            return False
        others = (reader for reader in readers[maker.input[0]] if reader is not maker)
        sources = (self._producers.get(self._plain_name(reader.output[0])) for reader in others)
        return any(source is None or cast.input[0] not in source.input for source in sources)

    def _keeps_layout(self, reader: onnx.NodeProto, name: str) -> bool:
        """Whether this is a product, which takes its weights as they are, or a node that ORT has left alone."""
        source = self._producers.get(self._plain_name(reader.output[0]))
        is_unchanged = source is not None and source.op_type == reader.op_type and name in source.input
        return is_unchanged or reader.op_type.endswith(("Conv", "ConvTranspose", "MatMul", "Gemm"))

    def _ordered(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        """The judge reads tensors in the original's order, and would have to hold any that came early."""
        nodes = list(graph.node)
        index_of = {name: index for index, node in enumerate(nodes) for name in node.output if name}
        deployed_name = {plain: name for name, plain in self._original.items()}
        order: dict[int, None] = {}
        stack = [index_of[deployed_name[name]] for name in reversed(self._producers) if name in deployed_name]
        while stack:
            needed = (index_of.get(name) for name in node_reads(nodes[stack[-1]]))
            waiting = [index for index in needed if index is not None and index not in order]
            if waiting:
                stack += waiting
            else:
                order[stack.pop()] = None
        return [nodes[index] for index in order]
