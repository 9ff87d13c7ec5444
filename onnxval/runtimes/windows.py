"""Running a graph a window of nodes at a time, so that every tensor is seen but few are held."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper

from onnxval.errors import ProviderError
from onnxval.load.partial import input_for, partial_model
from onnxval.load.values import Value
from onnxval.runtimes.session import Arrays, as_array

RunWindow: TypeAlias = "Callable[..., dict[str, Value]]"
# ORT's time to build a session grows faster than the number of its outputs.
_MOST_NODES = 500
_WEIGHTS_PER_BUDGET = 2
_MOST_AXES = 8


class Windows:
    """Each window is a model of its own, fed with the live tensors of those before it. No node runs twice."""

    def __init__(
        self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], build: Callable[[onnx.ModelProto], RunWindow]
    ):
        self._model, self._nodes, self._build = model, nodes, build
        self._reads = [node_reads(node) for node in nodes]
        self._last_read = {name: index for index, names in enumerate(self._reads) for name in names}
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._declared = {info.name: info for info in [*model.graph.value_info, *model.graph.input]}
        # The length of a list of sizes may follow from such an input's shape.
        self._static_inputs = {info.name: info for info in model.graph.input if _is_static(info)}
        self._weight_bytes = sum(map(_stored_size, self._weights.values()))
        self._sessions: dict[tuple[range, tuple[object, ...]], RunWindow] = {}

    def run(
        self, windows: Sequence[range], inputs: Arrays, budget: int, on_node: Callable[[str], None], **options: Any
    ) -> Iterator[tuple[str, Value]]:
        """`windows` are from `plan`. The `options` go to each window's run."""
        live = dict(inputs)
        # Each session holds a copy of its weights.
        keeps = len(windows) == 1 or self._weight_bytes < _WEIGHTS_PER_BUDGET * budget
        for window in windows:
            only = self._nodes[window[0]].name if len(window) == 1 else None
            if only:
                on_node(only)
            feeds = {name: live[name] for index in window for name in self._reads[index] if name in live}
            key = window, tuple(_kind_of(value) for value in feeds.values())
            try:
                session = self._sessions.get(key) or self._load(window, feeds)
                if keeps:
                    self._sessions[key] = session
                results = session(feeds, **options)
            except ProviderError as error:
                error.node = only or error.node
                raise
            del feeds, session
            live = {
                name: value for name, value in (live | results).items() if self._last_read.get(name, -1) > window[-1]
            }
            for name in list(results):
                yield name, results.pop(name)

    def plan(self, inputs: Arrays, sizes: Mapping[str, int], budget: int) -> Iterator[range]:
        known = {name: getattr(value, "nbytes", 0) for name, value in inputs.items()}
        start = held = 0
        for index, node in enumerate(self._nodes):
            # Where shape inference gave up, an output is taken to be as large as the largest input.
            guess = max((known.get(name, 0) for name in self._reads[index]), default=0)
            known.update({name: sizes.get(name, guess) for name in node.output})
            weights = (self._weights[name] for name in self._reads[index] if name in self._weights)
            size = 1 + sum(known[name] for name in node.output) + sum(map(_stored_size, weights))
            if index > start and (held + size > budget or index - start >= _MOST_NODES):
                yield range(start, index)
                start, held = index, 0
            held += size
        if start < len(self._nodes):
            yield range(start, len(self._nodes))

    def _load(self, window: range, feeds: Arrays) -> RunWindow:
        inputs = [
            self._static_inputs.get(name)
            or input_for(name, _stand_in(value), self._declared.get(name), fixed_shape=_may_be_sizes(value))
            for name, value in feeds.items()
        ]
        nodes = [self._nodes[index] for index in window]
        read = dict.fromkeys(name for index in window for name in self._reads[index])
        weights = [self._weights[name] for name in read if name in self._weights and name not in feeds]
        model = partial_model(nodes, inputs, (name for node in nodes for name in node.output), weights, self._model)
        sparse = self._model.graph.sparse_initializer
        model.graph.sparse_initializer.extend(tensor for tensor in sparse if tensor.values.name in read)
        return self._build(model)


def _is_static(info: onnx.ValueInfoProto) -> bool:
    dims = info.type.tensor_type.shape.dim
    return len(dims) > 0 and all(dim.dim_value > 0 for dim in dims)


def _may_be_sizes(value: Value) -> bool:
    """ORT refuses some nodes unless it knows the length of a list of sizes, such as Resize's."""
    return getattr(value, "ndim", 0) == 1 and str(value.dtype).endswith("int64") and len(value) <= _MOST_AXES


def _shape_of(value: Value) -> list[int]:
    """As much of the shape as a window's session is built for. The other lengths are given as 0."""
    return list(value.shape) if _may_be_sizes(value) else [0] * value.ndim


def _kind_of(value: Value) -> object:
    if not hasattr(value, "dtype"):
        return type(value)
    return str(value.dtype).removeprefix("torch."), _may_be_sizes(value), *_shape_of(value)


def _stand_in(value: Value) -> Value:
    """An array of this kind, without fetching a tensor from its device."""
    return as_array(value.new_empty(_shape_of(value)) if hasattr(value, "new_empty") else value)


def node_reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the names that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in node_reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(names))


def consumers_of(graph: onnx.GraphProto) -> defaultdict[str, list[onnx.NodeProto]]:
    """The nodes that have each tensor among their own inputs."""
    consumers = defaultdict(list)
    for node in graph.node:
        for name in dict.fromkeys(node.input):
            consumers[name].append(node)
    return consumers


def _stored_size(tensor: onnx.TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
