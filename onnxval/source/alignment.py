"""The graph, run in step with a module: a tensor that equals one of the module's is replaced by it.

So the nodes of each module read the very bits that the module read, and rounding never adds up along the model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxval.audit.graph_index import CONSTANT, SHAPE_ARITHMETIC, index_of
from onnxval.errors import ProviderError
from onnxval.interpreter.run import Interpreter
from onnxval.load.model import reads
from onnxval.numerics.convert import stored_array, to_torch
from onnxval.ops import Trait, op_of
from onnxval.report import Difference
from onnxval.runtimes import Arrays
from onnxval.source.capture import Capture, Point, behind
from onnxval.source.lookup import Lookup, difference, is_comparable
from onnxval.source.rounding import ROUNDING_RANGE, Disturbance, is_rounding, tolerances_in

Scope: TypeAlias = dict[ir.Value, Any]


@dataclass(frozen=True)
class Site:
    """A tensor of the graph; with `readers`, only as those nodes see it."""

    value: ir.Value
    readers: tuple[ir.Node, ...] | None = None


class Alignment:
    """`anchors` has the points that each tensor stands for, the nearest first. `values` lacks what failed.

    `tolerance` is the widest that any tensor gets, and none gets less than `floor`.
    """

    def __init__(self, interpreter: Interpreter, captured: Capture, inputs: Arrays, floor: float):
        self.interpreter, self.captured, self._floor = interpreter, captured, floor
        self.graph, self.lookup = interpreter.model.graph, Lookup(captured.points)
        self.reads = {node: reads(node) for node in self.graph}
        index = index_of(interpreter.model).nodes
        self.varying = {n for n in self.graph if index[n.name or ""].uncounted not in (CONSTANT, SHAPE_ARITHMETIC)}
        self._tolerances = tolerances_in(self.graph)
        self.tolerance = max([floor, *self._tolerances.values(), *(point.tolerance for point in captured.points)])
        # The points that a tensor missed by less than a later, narrower type would show, and their tolerances.
        self._missed: dict[Point, float] = {}
        self.values: Scope = {}
        self.anchors: dict[ir.Value, list[Point]] = {}
        self.gaps: dict[ir.Value, Difference] = {}
        self.failures: dict[ir.Node, str] = {}
        self.paired = {point for point in captured.points if point.is_input}
        self.forced: set[ir.Value] = set()
        # The points that some readers of a tensor get in its place.
        self.detours: set[tuple[ir.Value, Point]] = set()
        self._rerouted: dict[tuple[ir.Node, ir.Value], Any] = {}
        self._start(inputs)
        self._walk(None)

    def _start(self, inputs: Arrays) -> None:
        device = self.interpreter.device
        for value in (value for value in self.graph.inputs if value.name in inputs):
            self.values[value] = to_torch(inputs[value.name or ""], device)
            self.anchors[value] = [point for point, _ in self._equal_points(value, self.values[value])]
        # A module whose output does not depend on the inputs may have been folded into a weight.
        for value in self.graph.initializers.values():
            stored = value.const_value
            if stored is not None and value not in self.values and self.lookup.has_shape(stored.shape.numpy()):
                self._settle(value, to_torch(stored_array(stored), device))

    def _walk(self, changed: set[ir.Value] | None, readers: Iterable[ir.Node] = ()) -> None:
        """Compute these `readers` and all that follows from them or from what has `changed`; None for everything."""
        for node in self.graph:
            if changed is not None and changed.isdisjoint(self.reads[node]) and node not in readers:
                continue
            self.failures.pop(node, None)
            try:
                results = self._compute(node, self.scope_of(node), self.interpreter)
            except ProviderError as error:
                results, self.failures[node] = {}, str(error)
            for value in (value for value in node.outputs if value not in self.forced):
                if self._settle(value, results.get(value)) and changed is not None:
                    changed.add(value)

    def _settle(self, value: ir.Value, tensor: Any) -> bool:
        """Returns whether later nodes now read something else."""
        equal = self._equal_points(value, tensor)
        if value in self.anchors and all(point in self.paired for point, _ in equal):
            return False
        self.values.pop(value, None)
        if tensor is not None:
            self.values[value] = tensor
        if equal := equal or self._equal_but_for_rounding(value, tensor):
            self.anchors[value], self.gaps[value] = [point for point, _ in equal], equal[0][1]
            self.paired.update(self.anchors[value])
            self.values[value] = equal[0][0].value.to(tensor.dtype)
        return True

    def tolerance_at(self, value: ir.Value, point: Point) -> float:
        return self._missed.get(point) or max(self._floor, self._tolerances.get(value, self.tolerance), point.tolerance)

    def _equal_points(self, value: ir.Value, tensor: Any) -> list[tuple[Point, Difference]]:
        """The tightest tolerance among the near points decides, so that a cast cannot hide a difference before it."""
        gaps = ((point, difference(point.value, tensor)) for point in self.lookup.near(tensor, self.tolerance))
        near = sorted((each for each in gaps if each[1].size <= self.tolerance), key=lambda each: each[1].size)
        equal = [(point, gap) for point, gap in near if gap.size <= self.tolerance_at(value, point)]
        tightest = min((self.tolerance_at(value, point) for point, _ in equal), default=self.tolerance)
        tighter = {point: self.tolerance_at(value, point) for point, _ in near if point not in self.paired}
        missed = {point: each for point, each in tighter.items() if each < tightest and point not in self._missed}
        self._missed |= missed
        return [] if missed else equal

    def _equal_but_for_rounding(self, value: ir.Value, tensor: Any) -> list[tuple[Point, Difference]]:
        """Where nodes cancel or amplify, honest rounding exceeds the tolerance."""
        near = (point for point in self.lookup.near(tensor, 10 * self.tolerance) if point not in self.paired)
        if (point := next(near, None)) is None:
            return []
        gap = difference(point.value, tensor)
        is_equal = gap.size <= ROUNDING_RANGE * self.tolerance_at(value, point) and self.may_be_rounding(value, point)
        return [(point, gap)] if is_equal else []

    def may_be_rounding(self, value: ir.Value, point: Point) -> bool:
        region = self.region(value)

        def disturbed(disturbance: Disturbance) -> Any:
            return self.recompute(region, disturb=disturbance).get(value)

        return bool(region) and is_rounding(
            point.value, self.values[value], region, disturbed, self.tolerance_at(value, point)
        )

    def force(self, site: Site, point: Point) -> None:
        """Go on from the module's tensor, although the graph's is another."""
        tensor = self.cast_for(site, point)
        # A module that changes next to nothing, such as an untrained BatchNorm, is mended with the one before it.
        near = (each for each in self.lookup.near(point.value, point.tolerance) if point in each.sources)
        same = [each for each in near if difference(each.value, point.value).size <= point.tolerance]
        points = [point, *filter(None, [point.original]), *same]
        self.paired.update(points)
        if site.readers is None:
            self.values[site.value], self.anchors[site.value] = tensor, points
            self.forced.add(site.value)
            self.failures.pop(site.value.producer(), None)  # type: ignore[arg-type]
            self._walk({site.value})
        else:
            self._rerouted |= {(reader, site.value): tensor for reader in site.readers}
            self.detours.add((site.value, point))
            self._walk(set(), site.readers)

    def cast_for(self, site: Site, point: Point) -> torch.Tensor:
        own = self.tensor(site.value)
        return point.value.to(own.dtype) if is_comparable(own) else point.value

    def tensor(self, value: ir.Value) -> Any:
        """None if it could not be computed."""
        if value in self.values or value.const_value is None:
            return self.values.get(value)
        return to_torch(stored_array(value.const_value), self.interpreter.device)

    # Experiments, which change nothing

    def scope_of(self, node: ir.Node) -> Scope:
        known = (value for value in self.reads[node] if value in self.values)
        return {value: self._rerouted.get((node, value), self.values[value]) for value in known}

    def _compute(self, node: ir.Node, scope: Scope, interpreter: Interpreter) -> Scope:
        if any(value not in scope and value.const_value is None for value in self.reads[node]):
            return {}
        return dict(zip(node.outputs, interpreter.evaluate(node, scope), strict=True))

    def recompute(
        self,
        nodes: Iterable[ir.Node],
        disturb: Callable[[ir.Node, Scope], Scope] = lambda node, scope: scope,
        interpreter: Interpreter | None = None,
    ) -> Scope:
        """The outputs of these nodes, as far as they can be computed. `disturb` changes what a node reads."""
        made: Scope = {}
        for node in nodes:
            scope = self.scope_of(node) | {value: made[value] for value in self.reads[node] if value in made}
            fixed = {value: scope.pop(value) for value in list(scope) if not self.varies(value)}
            try:
                results = self._compute(node, fixed | disturb(node, scope), interpreter or self.interpreter)
            except ProviderError:
                return {}
            made |= {value: tensor for value, tensor in results.items() if value not in self.anchors}
        return made

    def consequences(self, site: Site, point: Point, within: Iterable[ir.Node]) -> Iterator[tuple[ir.Value, Any]]:
        """The tensors that follow, up to the next anchors, if the graph had this point at this site."""
        tensor = self.cast_for(site, point)
        made: Scope = {site.value: tensor} if site.readers is None else {}
        for node in within:
            changed = {value: made[value] for value in self.reads[node] if value in made}
            changed |= {site.value: tensor} if node in (site.readers or ()) else {}
            try:
                results = self._compute(node, self.scope_of(node) | changed, self.interpreter) if changed else {}
            except ProviderError:
                continue
            made |= {value: each for value, each in results.items() if value not in self.anchors}
            yield from results.items()

    # The two dataflows

    def varies(self, value: ir.Value) -> bool:
        return value.producer() in self.varying or (value.producer() is None and value.const_value is None)

    def region(self, value: ir.Value) -> list[ir.Node]:
        """The nodes that make this tensor from the anchors before it, without constants and shape arithmetic."""
        found, stack = set[ir.Node](), [value]
        while stack:
            node = stack.pop().producer()
            if node is not None and node in self.varying and node not in found:
                found.add(node)
                stack += [each for each in self.reads[node] if each not in self.anchors]
        return [node for node in self.graph if node in found]

    def anchors_behind(self) -> dict[ir.Value, frozenset[ir.Value]]:
        """For each computed tensor, the nearest anchors that it varies with."""
        found: dict[ir.Value, frozenset[ir.Value]] = {}
        for node in self.graph:
            read = self.reads[node] if node in self.varying and not op_of(node).has(Trait.READS_SHAPE) else ()
            each = ({value} if value in self.anchors else found.get(value, ()) for value in read if self.varies(value))
            found |= dict.fromkeys(node.outputs, frozenset[ir.Value]().union(*each))
        return found

    def unpaired_behind(self, points: Iterable[Point]) -> tuple[list[Point], set[Point]]:
        """These points with the unpaired ones that they came from, and the paired ones before those."""
        return behind(points, self.paired.__contains__)

    def exposed(self) -> Mapping[str, Any]:
        return {value.name: tensor for value, tensor in self.values.items() if value.name and value.producer()}
