"""A model's nodes by name, those inside If, Loop and Scan included: what feeds each, and whether it counts."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxval.load.lineage import upstream
from onnxval.load.model import Model, reads, subgraphs
from onnxval.ops import Trait, is_random, op_of

# Coverage leaves out these kinds of node.
CONSTANT, SHAPE_ARITHMETIC, UNUSED = "a constant", "shape arithmetic", "nothing uses it"


@dataclass(frozen=True)
class IndexedNode:
    """`top` is the top-level node that it is, or lies inside. `position` puts an outer node before its inner ones."""

    node: ir.Node
    sources: tuple[str, ...]
    top: str
    position: int
    uncounted: str | None


class GraphIndex:
    """In `nodes`, each comes after its sources, and so an If, Loop or Scan after its inner nodes."""

    def __init__(self, graph: ir.Graph):
        self.nodes: dict[str, IndexedNode] = {}
        self._names: dict[ir.Node | None, str] = {}
        self._kinds: dict[ir.Value, str | None] = {}
        self._add(graph)
        self._makers = {value.name or "": self._names.get(value.producer()) for value in graph.outputs}

    def _add(
        self,
        graph: ir.Graph,
        prefix: str = "",
        top: str = "",
        fed_by: tuple[str, ...] = (),
        outer_kind: str | None = None,
    ) -> None:
        self._kinds |= dict.fromkeys(graph.initializers.values(), CONSTANT)
        used = upstream(value.producer() for value in graph.outputs)
        for node in graph:
            name, values, position = prefix + (node.name or ""), reads(node), len(self._names)
            self._names[node] = name
            sources = self._sources(values) + (fed_by if any(value.is_graph_input() for value in values) else ())
            kind = _kind(node, {self._kinds.get(value) for value in values})
            self._kinds |= dict.fromkeys(node.outputs, kind)
            uncounted = outer_kind or kind or (None if node in used else UNUSED)
            for body in subgraphs(node):
                self._add(body, f"{name}/", top or name, sources, uncounted)
                sources += self._sources(body.outputs)
            self.nodes[name] = IndexedNode(node, tuple(dict.fromkeys(sources)), top or name, position, uncounted)

    def _sources(self, values: Iterable[ir.Value]) -> tuple[str, ...]:
        return tuple(self._names[maker] for value in values if (maker := value.producer()) is not None)

    def feeding(self, outputs: Iterable[str]) -> set[str]:
        """The nodes that these outputs of the graph are computed from."""
        return self.ancestors(maker for name in outputs if (maker := self._makers.get(name)))

    def is_constant(self, output: str) -> bool:
        """Whether a node makes this output of the graph from constants alone."""
        maker = self._makers.get(output)
        return maker is not None and self.nodes[maker].uncounted == CONSTANT

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """These nodes and all that feed them."""
        found = {name for name in names if name in self.nodes}
        stack = list(found)
        while stack:
            new = set(self.nodes[stack.pop()].sources) - found
            found |= new
            stack += new
        return found

    def descendants(self, names: Iterable[str]) -> set[str]:
        """The nodes that these feed."""
        given, found = set(names), set[str]()
        for name, indexed in self.nodes.items():
            if any(source in given or source in found for source in indexed.sources):
                found.add(name)
        return found

    def random_node_behind(self, output: str) -> str | None:
        feeding = self.feeding([output]) if self._random else set()
        return next((name for name in self._random if name in feeding), None)

    @functools.cached_property
    def _random(self) -> list[str]:
        return [name for name, indexed in self.nodes.items() if is_random(indexed.node)]


def _kind(node: ir.Node, read: set[str | None]) -> str | None:
    inner = (each for body in subgraphs(node) for each in body.all_nodes())
    if is_random(node) or any(map(is_random, inner)):
        return None
    if read <= {CONSTANT}:
        return CONSTANT
    return SHAPE_ARITHMETIC if None not in read or op_of(node).has(Trait.READS_SHAPE) else None


_indexes: weakref.WeakKeyDictionary[Model, GraphIndex] = weakref.WeakKeyDictionary()


def index_of(model: Model) -> GraphIndex:
    if model not in _indexes:
        _indexes[model] = GraphIndex(model.graph)
    return _indexes[model]
