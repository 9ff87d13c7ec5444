"""Which nodes of a model a user's fused kernels replace, and the order in which a graph then runs."""

from __future__ import annotations

import difflib
import functools
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxval.errors import InputError
from onnxval.interpreter.user_kernels import FusedKernel, NodesBetween
from onnxval.load.model import Model, reads, subgraphs
from onnxval.ops import is_random

# An experiment that forces a decision makes the readers of a tensor read one with this suffix.
_FORCED = "/followed"


class BadRegion(Exception):
    """The nodes cannot be replaced by one call."""


@dataclass(frozen=True, eq=False)
class Fusion:
    """One call of a fused kernel, in place of `nodes`. `arguments` are tensors, and attributes that a pattern bound.

    `prefix` leads the names of a subgraph's nodes.
    """

    kernel: FusedKernel
    nodes: tuple[ir.Node, ...]
    arguments: tuple[Any, ...]
    outputs: tuple[ir.Value, ...]
    prefix: str

    @functools.cached_property
    def names(self) -> list[str]:
        return [f"{self.prefix}{node.name}" for node in self.nodes]

    @functools.cached_property
    def reads(self) -> list[ir.Value]:
        """What its nodes take from outside."""
        made = {value for node in self.nodes for value in node.outputs}
        return list(dict.fromkeys(value for node in self.nodes for value in reads(node) if value not in made))


class GraphView:
    """A graph with the look-ups that finding regions in it needs."""

    def __init__(self, graph: ir.Graph, prefix: str, outer_constants: Collection[ir.Value]):
        self.graph, self.prefix = graph, prefix
        self.positions = {node: position for position, node in enumerate(graph)}
        self.made = {value.name: value for node in graph for value in node.outputs if value.name}
        self.readers: defaultdict[ir.Value, list[ir.Node]] = defaultdict(list)
        self.constants = {*outer_constants, *graph.initializers.values()}
        for node in graph:
            values = reads(node)
            for value in values:
                self.readers[value].append(node)
            if self.constants.issuperset(values) and not is_random(node):
                self.constants.update(node.outputs)

    def fusion(
        self, kernel: FusedKernel, nodes: Iterable[ir.Node], arguments: Iterable[Any], outputs: Iterable[ir.Value]
    ) -> Fusion:
        """Raises BadRegion unless one call can stand for the nodes."""
        members = set(nodes)
        ordered = tuple(sorted(members, key=self.positions.__getitem__))
        found = Fusion(kernel, ordered, tuple(arguments), tuple(outputs), self.prefix)
        for value in found.arguments:
            if isinstance(value, ir.Value) and value.producer() in members:
                raise BadRegion(f"its input {value.name!r} is made inside it")
        for value in (value for node in ordered for value in node.outputs if value not in found.outputs):
            if value.is_graph_output():
                raise BadRegion(f"its inner tensor {value.name!r} is an output of the graph: make it an output too")
            if reader := next((node for node in self.readers[value] if node not in members), None):
                raise BadRegion(f"its inner tensor {value.name!r} is also read by {reader.name}: make it an output too")
        last = self.positions[ordered[-1]]
        after = self.downstream(found.outputs, lambda node: node not in members and self.positions[node] < last)
        if cyclic := next((value for value in found.reads if value.producer() in after), None):
            raise BadRegion(f"its input {cyclic.name!r} is computed from one of its outputs")
        return found

    def downstream(self, values: Iterable[ir.Value], admits: Any) -> set[ir.Node]:
        """The nodes that these tensors feed, by way of nodes that `admits` is true of."""
        found: set[ir.Node] = set()
        stack = list(values)
        while stack:
            new = {node for node in self.readers[stack.pop()] if node not in found and admits(node)}
            found |= new
            stack += (value for node in new for value in node.outputs)
        return found


def _views(graph: ir.Graph, prefix: str = "", constants: Collection[ir.Value] = ()) -> Iterator[GraphView]:
    view = GraphView(graph, prefix, constants)
    yield view
    for node in graph:
        for body in subgraphs(node):
            yield from _views(body, f"{prefix}{node.name}/", view.constants)


def find_fusions(
    model: Model, kernels: Sequence[FusedKernel], strict: bool = True
) -> tuple[list[Fusion], dict[FusedKernel, str]]:
    """The fusions, subgraphs included, and for each kernel that has none, why.

    If `strict`, it is an InputError where a kernel's tensors bound no region of this model.
    """
    views = list(_views(model.graph)) if kernels else []
    owners: dict[ir.Node, Fusion] = {}
    unused = {}
    for kernel in kernels:
        try:
            if isinstance(kernel.target, NodesBetween):
                found = _named_regions(kernel, kernel.target, views)
            else:
                from onnxval.interpreter.patterns import matches  # onnxscript takes a second to import

                found = matches(kernel, model, views)
        except BadRegion as error:
            if strict and isinstance(kernel.target, NodesBetween):
                raise InputError(f"the fused kernel {kernel} does not fit the model: {error}") from None
            unused[kernel] = str(error)
            continue
        for fusion in found:
            for node, name in zip(fusion.nodes, fusion.names, strict=True):
                if (other := owners.setdefault(node, fusion)) is not fusion:
                    raise InputError(f"the fused kernels {other.kernel} and {kernel} overlap: both replace {name}")
    return list(dict.fromkeys(owners.values())), unused


def _named_regions(kernel: FusedKernel, target: NodesBetween, views: Sequence[GraphView]) -> list[Fusion]:
    """There are several only where subgraphs use the same names."""
    known = {value.name or "" for view in views for value in (*view.made.values(), *view.readers, *view.graph.inputs)}
    for name in (*target.inputs, *target.outputs):
        if name not in known:
            nearest = "".join(f" (the nearest is {each!r})" for each in difflib.get_close_matches(name, known, n=1))
            raise BadRegion(f"there is no tensor called {name!r}{nearest}")
    homes = [view for view in views if all(name in view.made for name in target.outputs)]
    if not homes:
        raise BadRegion(f"its outputs ({', '.join(target.outputs)}) are not made by nodes of one graph")
    return [_between(kernel, target, view) for view in homes]


def _between(kernel: FusedKernel, target: NodesBetween, view: GraphView) -> Fusion:
    """The nodes that lie after an input and before an output. Constants need not be among the inputs."""
    outputs = [view.made[name] for name in target.outputs]
    inputs: dict[str, ir.Value] = {}
    before = {node for value in outputs if (node := value.producer()) is not None}
    nodes, stack = set(before), list(before)
    while stack:
        for value in reads(stack.pop()):
            name, producer = value.name or "", value.producer()
            if name in target.inputs or (name := name.removesuffix(_FORCED)) in target.inputs:
                inputs[name] = value
            elif producer in view.positions and producer not in before:
                before.add(producer)
                stack.append(producer)
    if stray := next((name for name in target.inputs if name not in inputs), None):
        raise BadRegion(f"its input {stray!r} is not read by any node between its other inputs and its outputs")
    nodes |= view.downstream(inputs.values(), before.__contains__)
    found = view.fusion(kernel, nodes, (inputs[name] for name in target.inputs), outputs)
    if missing := [value.name for value in found.reads if value not in view.constants and value not in found.arguments]:
        raise BadRegion(f"its nodes also read {', '.join(map(repr, missing))}, which its inputs lack")
    return found


def in_running_order(graph: ir.Graph, fusions: Iterable[Fusion]) -> list[ir.Node | Fusion]:
    """The graph's own order, but for nodes that must wait for a fusion."""
    owners = {node: fusion for fusion in fusions for node in fusion.nodes if node.graph is graph}
    if not owners:
        return list(graph)
    units = list(dict.fromkeys(owners.get(node, node) for node in graph))
    positions: dict[Any, int] = {unit: position for position, unit in enumerate(units)}
    waits_for, followers = [], defaultdict(list)
    for position, unit in enumerate(units):
        producers = (value.producer() for value in (unit.reads if isinstance(unit, Fusion) else reads(unit)))
        waits_for.append({positions[owners.get(node, node)] for node in producers if node and node.graph is graph})
        for source in waits_for[-1]:
            followers[source].append(position)
    ready, order = [position for position, sources in enumerate(waits_for) if not sources], []
    while ready:
        order.append(units[position := heapq.heappop(ready)])
        for follower in followers[position]:
            waits_for[follower].remove(position)
            if not waits_for[follower]:
                heapq.heappush(ready, follower)
    if stuck := [unit for unit, sources in zip(units, waits_for, strict=True) if sources and isinstance(unit, Fusion)]:
        names = " and ".join(str(fusion.kernel) for fusion in stuck[:2])
        raise InputError(f"the fused kernels {names} cannot run in any order: each reads an output of the other")
    return order
