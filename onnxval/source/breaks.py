"""The places where the graph stops computing what the module does.

Past a wrong module no values match, so its counterpart in the graph is found by trial: it is the tensor in whose place
the module's own makes later ones match again. The alignment goes on from there, so each wrong module is found once.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import onnx_ir as ir
import torch
from torch import nn

from onnxval.errors import ProviderError
from onnxval.ops import Trait, op_of
from onnxval.source.alignment import Alignment, Site
from onnxval.source.binding import UNRELATED
from onnxval.source.capture import Point
from onnxval.source.lookup import difference, is_comparable
from onnxval.source.rounding import ROUNDING_RANGE
from onnxval.source.scopes import Scopes
from onnxval.source.weights import is_normalisation

# Limits on the trials. Where they are not enough, the blame falls on a module further out.
_MOST_POINTS, _MOST_POINTS_AFTER_HINT = 40, 4
_MOST_SITES, _MOST_SITES_OF_OTHER_SHAPE = 3, 16
_MOST_PRODUCTS = 8
_MOST_NARROWINGS, _MOST_TRANSPOSITIONS, _MOST_AXES = 80, 40, 5
_MOST_STEPS = 500
_HINT, _NEAR_PROOF, _PROOF = 1, 2, 3


@dataclass(frozen=True)
class Break:
    """The graph should have `point` at `site`, and has `actual`, or None if it failed before that.

    `nodes` made it from tensors that agree. `chain` has the module's tensors on that way, which the graph lacks; it is
    empty where the graph had the point already, and went on to do more. `output` names the site if it is one.
    """

    site: Site
    point: Point
    actual: Any
    nodes: list[ir.Node]
    chain: list[Point]
    output: str | None = None


class BreakSearch:
    def __init__(self, alignment: Alignment, scopes: Scopes):
        self._alignment, self._scopes = alignment, scopes
        self._outputs = {value.name or "": value for value in alignment.graph.outputs}
        self._settled: set[str] = set()
        self._behind: dict[ir.Value, frozenset[ir.Value]] = {}
        # A convolution that was folded with its normalisation has no tensor of its own.
        normalised = (point for point in alignment.captured.points if self._is_folded(point.owner.module))
        self._folded = {source: point for point in normalised for source in point.sources}

    def _is_folded(self, module: nn.Module) -> bool:
        """The file may have other weights, so a node of its own shows by its name, or by its variances."""
        if not is_normalisation(module):
            return False
        alignment = self._alignment
        names = {call.name for call in alignment.captured.calls if call.module is module}
        # A lone scale or shift may be what is left of one that was folded in part.
        own = [node for node in alignment.graph if op_of(node).has(Trait.FOLDS_INTO_WEIGHTS) and len(node.inputs) > 2]
        if any(self._scopes.of(node) in names for node in own):
            return False
        variances = cast(torch.Tensor, module.running_var)
        stored = (
            alignment.tensor(value) for node in own for value in alignment.reads[node] if value is node.inputs[-1]
        )
        # All untrained ones have the same.
        is_telling = bool((variances != 1).any())
        return not (
            is_telling and any(is_comparable(each) and torch.equal(each, variances.to(each)) for each in stored)
        )

    def __iter__(self) -> Iterator[Break]:
        """Each break is mended only once the caller has looked at it."""
        alignment = self._alignment
        for _ in range(_MOST_STEPS):
            self._behind = alignment.anchors_behind()
            outputs = self.open_outputs()
            if (found := self._narrowed(self._first_break(outputs)) if outputs else self._faded_break()) is None:
                return
            # Another reader of a dropped module's output is no new break.
            if (found.site.value, found.point) not in alignment.detours:
                yield found
            self._settled |= {found.output} if found.output else set()
            alignment.force(found.site, found.point)
        raise ProviderError("the search for the wrong module did not end", provider="pytorch")

    def open_outputs(self) -> dict[str, Point]:
        expected = self._alignment.captured.outputs
        return {
            name: point
            for name, point in expected.items()
            if name not in self._settled and point not in self._alignment.anchors.get(self._outputs[name], ())
            if not self._equals(point, self._alignment.tensor(self._outputs[name]))
        }

    def _equals(self, point: Point, tensor: Any, slack: float = 1) -> bool:
        tolerance = slack * self._alignment.tolerance
        if point.original is None and point not in self._alignment.lookup.near(tensor, tolerance):
            return False
        return is_comparable(tensor) and difference(point.value, tensor).size <= tolerance

    def _break_at(self, site: Site, point: Point, output: str | None = None) -> Break:
        alignment = self._alignment
        chain = [] if point in alignment.paired else alignment.unpaired_behind([point])[0]
        nodes = alignment.region(site.value) if site.readers is None else []
        varying = [each for each in chain if each.varies or each is point]
        return Break(site, point, alignment.tensor(site.value), nodes, varying, output)

    def _break_at_output(self, name: str, point: Point) -> Break:
        value = self._outputs[name]
        return self._break_at(Site(value, () if value in self._alignment.anchors else None), point, name)

    # Finding a break

    def _first_break(self, outputs: dict[str, Point]) -> Break:
        names = {point: name for name, point in reversed(outputs.items())}
        unpaired = self._alignment.unpaired_behind(point for point in names if point not in self._alignment.paired)[0]
        before_outputs = itertools.takewhile(lambda point: point not in names, unpaired)
        # Where a normalisation changes little, its convolution's tensor would nearly fit in its place.
        in_order = sorted(before_outputs, key=lambda point: ((self._folded.get(point) or point).index, -point.index))
        trials = ((point, sites) for point in in_order if (sites := self._sites_for(point)))
        hinted: Break | None = None
        left = _MOST_POINTS
        for point, sites in trials:
            proved = None
            for site in sites:
                evidence = self._evidence(site, point, outputs)
                if evidence == _PROOF:
                    proved = site
                    break
                if evidence == _NEAR_PROOF:
                    proved = proved or site
                if evidence == _HINT and hinted is None and proved is None:
                    hinted, left = self._break_at(site, point), min(left, _MOST_POINTS_AFTER_HINT)
            if proved is not None:
                found = self._break_at(proved, point)
                return hinted if hinted and hinted.site.value.producer() in found.nodes else found
            if not (left := left - 1):
                break
        if hinted is not None:
            return hinted
        point = min(names, key=lambda point: point.index)
        return self._break_at_output(names[point], point)

    def _sites_for(self, point: Point) -> list[Site]:
        """The likeliest first: those that come from the same tensors, are alike, bear its name, or come early."""
        alignment, shape = self._alignment, point.value.shape
        if not point.varies:
            constants = (v for node in alignment.varying for v in alignment.reads[node] if not alignment.varies(v))
            fitting = (value for value in self._free(dict.fromkeys(constants)) if self._shape_of(value) == shape)
            ranked = sorted(fitting, key=lambda value: (self._rough_gap(point, value), value.name or ""))
            return [Site(value) for value in ranked[:_MOST_SITES]]
        sources = alignment.unpaired_behind([point])[1]
        free = self._free(value for value in self._behind if alignment.varies(value))
        shapes = {value: self._shape_of(value) for value in free}

        def rank(value: ir.Value) -> tuple[Any, ...]:
            gap = self._rough_gap(point, value) if shapes[value] == shape else UNRELATED
            return gap, not self._is_named_for(value, [point])

        related = [value for value in free if self._comes_from(value, sources)] or free
        alike = sorted((value for value in related if shapes[value] == shape), key=rank)[:_MOST_SITES]
        gaps = {Site(value): self._rough_gap(point, value) for value in alike}
        unmatched = [site for site in self._detours(point, sources) if self._free(site.readers[0].outputs)]  # type: ignore[index]
        detours = {site: self._rough_gap(point, site.value) for site in unmatched[:_MOST_SITES]}
        # Of two sites that are as alike, the one with a node of its own is the better story.
        gaps = {site: min(1.01 * gap, UNRELATED) for site, gap in detours.items()} | gaps
        if min(gaps.values(), default=UNRELATED) < UNRELATED:
            return sorted(gaps, key=gaps.__getitem__)
        # A frozen shape leaves the counterpart with other sizes, or makes a node fail.
        others = [v for v in related if (own := shapes[v]) is None or (own != shape and len(own) == len(shape))]
        return [*gaps, *map(Site, sorted(others, key=rank)[:_MOST_SITES_OF_OTHER_SHAPE])]

    def _detours(self, point: Point, sources: set[Point]) -> list[Site]:
        """Where the point belongs if the file has dropped its module: between that module's input and a reader."""
        alignment = self._alignment
        inputs = (value for value, points in alignment.anchors.items() if not sources.isdisjoint(points))
        return [
            Site(value, (reader,))
            for value in inputs
            if self._shape_of(value) == point.value.shape
            for reader in value.consumers()
            if reader in alignment.varying
        ]

    def _free(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [value for value in values if value not in self._alignment.anchors and value.name]

    def _shape_of(self, value: ir.Value) -> tuple[int, ...] | None:
        if value.const_value is not None and value not in self._alignment.values:
            return tuple(value.const_value.shape.numpy())
        tensor = self._alignment.values.get(value)
        return tuple(tensor.shape) if is_comparable(tensor) else None  # type: ignore[union-attr]

    def _rough_gap(self, point: Point, value: ir.Value) -> float:
        tensor = self._alignment.tensor(value)
        return min(self._alignment.lookup.rough_gap(point, tensor), UNRELATED) if is_comparable(tensor) else UNRELATED

    def _comes_from(self, value: ir.Value, sources: set[Point]) -> bool:
        anchors = self._behind.get(value)
        return bool(anchors) and all(not sources.isdisjoint(self._alignment.anchors[each]) for each in anchors or ())

    def _is_named_for(self, value: ir.Value, points: Iterable[Point]) -> bool:
        """Whether the exporter's names say that it leaves the module which returned one of these points."""
        scope = self._scopes.of(value.producer())
        is_last = all(self._scopes.of(reader) != scope for reader in value.consumers())
        return is_last and any(
            point.owner.name == scope and (point.original or point) in point.owner.results for point in points
        )

    def _evidence(self, site: Site, point: Point, outputs: dict[str, Point]) -> int:
        """What later tensors say for the point at this site. Any Relu would match, so proof takes a product."""
        alignment, products, found = self._alignment, 0, 0
        for value, tensor in alignment.consequences(site, point, alignment.graph):
            products += op_of(value.producer()).has(Trait.PRODUCT)  # type: ignore[arg-type]
            if value.is_graph_output() and value.name in outputs and self._equals(outputs[value.name], tensor):
                return _PROOF
            later = (each for each in alignment.lookup.near(tensor, alignment.tolerance) if each.index > point.index)
            if close := [each for each in later if each not in alignment.paired and self._equals(each, tensor, 10)]:
                is_equal = any(self._equals(each, tensor) for each in close)
                found = _HINT if not products else _PROOF if is_equal else _NEAR_PROOF
            if found > _HINT or products > _MOST_PRODUCTS:
                break
        return found

    # Narrowing it

    def _narrowed(self, found: Break) -> Break:
        """A break further in, if mending that one mends this one too, or if it is plainly a break of its own."""
        for site, point in itertools.islice(self._inner_trials(found), _MOST_NARROWINGS):
            results = dict(self._alignment.consequences(site, point, found.nodes))
            if self._equals(found.point, results.get(found.site.value), 10):
                return self._narrowed(self._break_at(site, point))
        inner = [value for node in found.nodes for value in node.outputs if value is not found.site.value]
        if likely := next(self._likely_pairs(found.chain[:-1], inner), None):
            return self._narrowed(self._break_at(*likely))
        return self._narrowed_in_other_layouts(found, inner)

    def _narrowed_in_other_layouts(self, found: Break, inner: list[ir.Value]) -> Break:
        """Between two modules that each transpose, as recurrent layers do, the file may lack the tensor itself."""
        alignment = self._alignment
        trials = (
            (Site(value), each)
            for point in reversed(found.chain[:-1])
            for value in self._free(inner)
            if point.varies and self._comes_from(value, alignment.unpaired_behind([point])[1])
            for each in _transposed(point, self._shape_of(value))
        )
        alike = []
        for site, point in itertools.islice(trials, _MOST_TRANSPOSITIONS):
            if self._equals(point, alignment.tensor(site.value)):
                alignment.force(site, point)
                return self._narrowed(self._break_at(found.site, found.point, found.output))
            results = dict(alignment.consequences(site, point, found.nodes))
            if self._equals(found.point, results.get(found.site.value), 10):
                return self._narrowed(self._break_at(site, point))
            if self._rough_gap(point, site.value) < UNRELATED or self._is_named_for(site.value, [point]):
                alike.append((site, point))
        closest = min(alike, key=lambda each: self._rough_gap(each[1], each[0].value), default=None)
        return found if closest is None else self._narrowed(self._break_at(*closest))

    def _inner_trials(self, found: Break) -> Iterator[tuple[Site, Point]]:
        """A point of the chain may belong anywhere. A paired one belongs further on if the graph has nodes too many."""
        alignment = self._alignment
        if not found.chain:
            return
        readers: dict[ir.Value, list[ir.Node]] = {}
        for node in found.nodes:
            for value in filter(alignment.varies, alignment.reads[node]):
                readers.setdefault(value, []).append(node)
        sources = sorted(alignment.unpaired_behind([found.point])[1], key=lambda point: point.index)
        for point in [*found.chain[:-1], *sources]:
            for value in (value for value in readers if self._shape_of(value) == point.value.shape):
                if value not in alignment.anchors:
                    if point not in alignment.paired or self._comes_from(value, {point}):
                        yield Site(value), point
                elif self._may_replace(point, value, found):
                    groups = dict.fromkeys([tuple(readers[value]), *((each,) for each in readers[value])])
                    yield from ((Site(value, group), point) for group in groups)

    def _may_replace(self, point: Point, anchor: ir.Value, found: Break) -> bool:
        if point in self._alignment.paired:
            return (anchor, point) in self._alignment.detours
        return not point.sources.isdisjoint([*self._alignment.anchors[anchor], *found.chain])

    def _likely_pairs(self, points: list[Point], values: Iterable[ir.Value]) -> Iterator[tuple[Site, Point]]:
        """Unpaired tensors that come from the same ones on both sides, and are alike or named alike."""
        alignment, by_shape = self._alignment, dict[Any, list[ir.Value]]()
        for value in self._free(values):
            by_shape.setdefault(self._shape_of(value), []).append(value)
        folded = self._folded
        for point in (each for each in points if each.varies and each not in folded):
            if fitting := by_shape.get(tuple(point.value.shape)):
                chain, sources = alignment.unpaired_behind([point])
                gaps = {value: self._rough_gap(point, value) for value in fitting if self._comes_from(value, sources)}
                named = [point, *(each for each in chain if each in folded and each in point.sources)]
                likely = [value for value, gap in gaps.items() if gap < UNRELATED or self._is_named_for(value, named)]
                if likely:
                    yield Site(min(likely, key=gaps.__getitem__)), point

    def _faded_break(self) -> Break | None:
        """One that the outputs do not show on this sample: a sum, a normalisation or a choice of rows has hidden it."""
        alignment = self._alignment
        unpaired = [point for point in alignment.captured.points if point not in alignment.paired]
        for site, point in self._likely_pairs(unpaired, filter(alignment.varies, self._behind)):
            if self._upheld(site, point):
                return self._narrowed(self._break_at(site, point))
        for point in (each for each in unpaired if each.varies and each not in self._folded):
            for site in self._detours(point, set(point.sources)):
                is_step = _changes_all(alignment.values[site.value], point.value)
                if is_step and any(point in later.sources for later in self._upheld(site, point)):
                    return self._break_at(site, point)
        return None

    def _upheld(self, site: Site, point: Point) -> list[Point]:
        """The next paired points, if all stay so. What only resembles the point, as after a folded scale, fails."""
        anchors, found = self._alignment.anchors, []
        for value, tensor in self._alignment.consequences(site, point, self._alignment.graph):
            if value in anchors and value not in self._alignment.forced:
                if not self._equals(anchors[value][0], tensor, ROUNDING_RANGE / 10):
                    return []
                found += anchors[value]
        return found


def _transposed(point: Point, shape: tuple[int, ...] | None) -> Iterator[Point]:
    """The point with its axes in each other order that gives this shape."""
    own = point.value.shape
    if shape is not None and sorted(shape) == sorted(own) and len(own) <= _MOST_AXES:
        for axes in itertools.islice(itertools.permutations(range(len(own))), 1, None):
            if tuple(own[axis] for axis in axes) == shape:
                yield dataclasses.replace(point, value=point.value.permute(axes).contiguous(), original=point)


def _changes_all(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Unlike a Relu or a clamp, which an optimizer may rightly merge with the next node or move past it."""
    return after.is_floating_point() and bool(after.any()) and not ((before == after) & (before != 0)).any()
