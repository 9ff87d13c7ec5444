"""Replaying a stretch of nodes as one CUDA graph. Launching a dense kernel from Python takes longer than it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxval.load.model import reads

Tensors: TypeAlias = dict[ir.Value, torch.Tensor]
# A replay copies its inputs and outputs, which costs about as much as launching one node.
_FEWEST_NODES = 3
# A stretch that meets more sets of shapes than this runs the others node by node.
_MOST_GRAPHS = 4


@dataclass(frozen=True, eq=False)
class Stretch:
    """Nodes that only launch kernels. `reads` come from outside it, and `outputs` are needed after it."""

    nodes: tuple[ir.Node, ...]
    reads: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


def in_stretches(graph: ir.Graph, only_launches: Callable[[ir.Node], bool]) -> Iterator[ir.Node | Stretch]:
    """The graph in running order. Another node, such as a Constant, goes ahead of a stretch unless it needs it."""
    nodes: list[ir.Node] = []
    made: set[ir.Value] = set()
    for node in graph:
        if only_launches(node):
            nodes.append(node)
            made.update(node.outputs)
            continue
        if not made.isdisjoint(reads(node)):
            yield from _joined(nodes)
            nodes, made = [], set()
        yield node
    yield from _joined(nodes)


def _joined(nodes: list[ir.Node]) -> list[ir.Node] | list[Stretch]:
    if len(nodes) < _FEWEST_NODES:
        return nodes
    members = set(nodes)
    taken = dict.fromkeys(value for node in nodes for value in reads(node) if value.producer() not in members)
    made = (value for node in nodes for value in node.outputs)
    needed = (value for value in made if value.is_graph_output() or not members.issuperset(value.consumers()))
    return [Stretch(tuple(nodes), tuple(taken), tuple(needed))]


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors

    def replay(self, inputs: Tensors) -> Tensors:
        if inputs:
            torch._foreach_copy_(list(self.inputs.values()), list(inputs.values()))
        self.graph.replay()
        # The next replay of any graph in the pool may overwrite them.
        return {value: tensor.clone() for value, tensor in self.outputs.items()}


@dataclass
class CudaGraphs:
    """The graphs of one interpreter. A stretch is captured when it meets the same shapes twice in a row."""

    replays: int = 0
    _captured: dict[Stretch, dict[Hashable, _Captured | None]] = field(default_factory=dict)
    _latest: dict[Stretch, Hashable] = field(default_factory=dict)

    def run(
        self,
        stretch: Stretch,
        inputs: Mapping[ir.Value, Any],
        compute: Callable[[Tensors], Tensors],
        only_launches: Callable[[ir.Node], bool],
    ) -> Tensors:
        """What `compute` gives for the inputs. `only_launches` is asked again: other shapes may take another path."""
        inputs = dict(inputs)
        if not all(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs.values()):
            return compute(inputs)
        shapes = tuple((value, tensor.shape, tensor.dtype) for value, tensor in inputs.items())
        known = self._captured.setdefault(stretch, {})
        if captured := known.get(shapes):
            self.replays += 1
            return captured.replay(inputs)
        is_repeat, self._latest[stretch] = self._latest.get(stretch) == shapes, shapes
        if not is_repeat or shapes in known or len(known) == _MOST_GRAPHS or not _has_room():
            return compute(inputs)
        # A plain run on the graph's own inputs compiles and uploads all that the capture will need.
        kept = {value: tensor.clone(memory_format=torch.contiguous_format) for value, tensor in inputs.items()}
        results = {value: tensor.clone() for value, tensor in compute(kept).items()}
        is_worth_it = any(tensor.numel() for tensor in results.values()) and all(map(only_launches, stretch.nodes))
        known[shapes] = self._capture(kept, compute) if is_worth_it else None
        return results

    def _capture(self, inputs: Tensors, compute: Callable[[Tensors], Tensors]) -> _Captured:
        graph, (stream, pool) = torch.cuda.CUDAGraph(), self._stream_and_pool
        # Not `torch.cuda.graph`, which empties the allocator's cache for every stretch.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = compute(inputs)
            finally:
                graph.capture_end()
        return _Captured(graph, inputs, outputs)

    @functools.cached_property
    def _stream_and_pool(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()


def _has_room() -> bool:
    """A graph keeps its memory for good, which must not be why a large model fails."""
    free, total = torch.cuda.mem_get_info()
    return 2 * free > total
