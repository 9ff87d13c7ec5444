"""Tapping a runtime by giving the model more outputs, but only those that leave the bits of its results as they were.

An output in the middle of a fusion undoes it, and what is then judged is not what was deployed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxval.errors import ProviderError
from onnxval.load.model import Model, Value, output_names, reads
from onnxval.runtimes.outline import outline
from onnxval.runtimes.session import Arrays, Session, Tap
from onnxval.runtimes.simple import SimpleRuntime
from onnxval.runtimes.tensor_types import tensor_sizes, tensor_types

Compiled: TypeAlias = "Callable[[Arrays], dict[str, Value]]"
# Each group is a compiled copy of the model, and each trial compiles one.
_MOST_GROUPS = 8
_MOST_TRIALS = 24


@dataclass
class _Group:
    """The tensors of a stretch of the graph, and the model that gives those of them that can be `exposed`."""

    stretch: list[str]
    exposed: list[str] = dataclasses.field(default_factory=list)
    compiled: Compiled | None = None


class ExposingSession(Session):
    """`computed` are the tensors that depend on the inputs, in order. The oracle derives the others."""

    def __init__(self, model: Model, runtime: SimpleRuntime):
        self.model, self.runtime, self._given = model, runtime, model
        self.computed = _computed(model.graph)
        self.outputs = [value.name or "" for value in model.graph.outputs]
        self._open = [spec.name for spec in model.inputs if spec.shape is None and spec.dtype is not None]
        self._ranks: dict[str, int] = {}
        self._groups: list[_Group] = []
        if not self._open:
            self._start()

    def _start(self) -> None:
        self._groups = []
        self.read()
        self._inner = [name for name in self.exposable() if name not in self.outputs]
        self._whole = self.compile([] if self.runtime.fuses else self._inner)

    def read(self) -> None:
        """Get `model` ready to be compiled."""

    def exposable(self) -> list[str]:
        return self.computed

    def compile(self, exposed: Sequence[str]) -> Compiled:
        """The model with these further outputs."""
        raise NotImplementedError

    def choices(self, among: list[str]) -> Iterator[list[str]]:
        """Sets of these tensors to expose, the fullest first. Each is asked for once the one before it has failed."""
        yield among

    def _fit(self, inputs: Arrays) -> None:
        """Few runtimes compile a model whose inputs have no rank, as those of a subgraph have none."""
        ranks = {name: np.ndim(inputs[name]) for name in self._open}
        if ranks != self._ranks:
            self.model = dataclasses.replace(self._given, onnx=self._given.onnx.clone(), rewritten=True)
            for value in (each for each in self.model.graph.inputs if each.name in ranks):
                value.shape = ir.Shape([None] * ranks[value.name or ""])
            self._start()
            self._ranks = ranks

    def run(self, inputs: Arrays) -> dict[str, Value]:
        self._fit(inputs)
        results = self._whole(inputs)
        return {name: results[name] for name in self.outputs}

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        self._fit(inputs)
        untouched = self._whole(inputs)
        if not self.runtime.fuses:
            names = [name for name in self.computed if name in untouched]
            return self.as_tap(names, ((name, untouched.pop(name)) for name in names))
        self._groups = groups = self._groups or self._planned(inputs, budget)
        earlier: Arrays = {}
        for at, group in enumerate(groups):
            borrowed = {name: earlier[name] for name in self._read_among(earlier, [group])}
            earlier = {**earlier, **self._settle(group, inputs, untouched, borrowed, groups[at + 1 :])}
            earlier = {name: earlier[name] for name in self._read_among(earlier, groups[at + 1 :])}
        seen = {*self.outputs, *(name for each in groups for name in each.exposed)}
        given = [[name for name in each.stretch if name in seen] for each in groups]

        def tensors() -> Iterator[tuple[str, Value]]:
            for group, names in zip(groups, given, strict=True):
                results = (group.compiled or self._whole)(inputs)
                yield from ((name, results.pop(name)) for name in names)

        return self.as_tap([name for names in given for name in names], tensors())

    def as_tap(self, names: list[str], tensors: Iterator[tuple[str, Value]]) -> Tap:
        return Tap(frozenset(names), tensors)

    def _planned(self, inputs: Arrays, budget: int) -> list[_Group]:
        sizes = tensor_sizes(tensor_types(outline(self.model), inputs))
        budget = max(budget, sum(sizes.get(name, 0) for name in self.computed) // _MOST_GROUPS)
        groups, held = [_Group([])], 0
        for name in self.computed:
            if held > budget:
                groups, held = [*groups, _Group([])], 0
            groups[-1].stretch.append(name)
            held += sizes.get(name, 0)
        return groups

    def _read_among(self, exposed: Collection[str], groups: Iterable[_Group]) -> list[str]:
        """The exposed tensors that these groups are computed from, directly or through unexposed ones."""
        needed = {name for group in groups for name in group.stretch}
        for node in reversed(self.model.graph) if exposed else ():
            if any(name in needed and name not in exposed for name in output_names(node)):
                needed.update(value.name or "" for value in reads(node))
        return [name for name in exposed if name in needed]

    def _settle(
        self, group: _Group, inputs: Arrays, untouched: Arrays, borrowed: Arrays, later: list[_Group]
    ) -> Arrays:
        """A choice that has served for other samples is kept, unless this one shows that it disturbs the model.

        The group's nodes are judged on the tensors `borrowed` from earlier groups, so it must give their bits too:
        a few results may well survive a change in those. Returns the group's own tensors, unless the runs vary.
        """
        expected, own = {**{name: untouched[name] for name in self.outputs}, **borrowed}, dict[str, Value]()

        def agrees(compiled: Compiled, lent: Arrays) -> bool:
            results, wanted = compiled(inputs), {**lent, **expected}
            if is_same := all(name in results and _same(value, results[name]) for name, value in wanted.items()):
                own.clear()
                own.update({name: results[name] for name in group.stretch if name in results and name not in expected})
            return is_same

        def take(names: list[str], unchecked: bool = False) -> bool:
            try:
                # What later groups borrow must not depend on this group's other outputs, which they will lack.
                lent = [] if unchecked else self._read_among(dict.fromkeys(names), later)
                alone = self.compile(lent)(inputs) if 0 < len(lent) < len(names) else {}
                compiled = self.compile([*borrowed, *names])
                if not unchecked and not agrees(compiled, {name: alone[name] for name in lent if alone}):
                    return False
            except ProviderError:
                return False
            group.exposed, group.compiled = names, compiled
            return True

        if group.compiled is not None and agrees(group.compiled, {}):
            return own
        # Bits say nothing where even untouched runs differ. The audit then goes by how much they do.
        again, inner = self._whole(inputs), set(self._inner)
        varies = not all(_same(untouched[name], again[name]) for name in self.outputs)
        names = group.exposed if group.compiled else [name for name in group.stretch if name in inner]
        for names in self.choices(names):  # noqa: B020
            if take(names, unchecked=varies):
                return own
        group.exposed, group.compiled = [], self._whole
        waiting = _halves(names)
        for _ in range(_MOST_TRIALS):
            if waiting and not take([*group.exposed, *(part := waiting.pop(0))]):
                waiting += _halves(part)
        return own

    def close(self) -> None:
        self._groups = []
        vars(self).pop("_whole", None)


def _halves(names: list[str]) -> list[list[str]]:
    return [names[: len(names) // 2], names[len(names) // 2 :]] if len(names) > 1 else []


def _same(a: Value, b: Value) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype != object:
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return bool(np.array_equal(a, b))


def _computed(graph: ir.Graph) -> list[str]:
    varying, names = {value for value in graph.inputs if not value.is_initializer()}, list[str]()
    for node in graph:
        if not varying.isdisjoint(reads(node)) or any(value.is_graph_output() for value in node.outputs):
            varying.update(node.outputs)
            names += filter(None, output_names(node))
    return names
