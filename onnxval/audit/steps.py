"""A tapped run, as steps through the original graph.

A tensor that the runtime did not expose, because a fusion swallowed it, is derived on demand by the oracle.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from onnxval.arithmetic import Arithmetic
from onnxval.errors import ProviderError
from onnxval.load.model import Model, Value, output_names, reads
from onnxval.numerics.convert import stored_array, to_torch
from onnxval.numerics.device import started_device
from onnxval.ops import is_random
from onnxval.ops.oracle import Estimate
from onnxval.runtimes import Run

_Result = TypeVar("_Result")
_MOST_ON_HOST = 64


@dataclass(eq=False)
class Slot:
    """A tensor that a node reads: a value, a weight not yet loaded, or output `position` of an unexposed step."""

    value: Any = None
    weight: ir.TensorProtocol | None = None
    source: Step | None = None
    position: int = 0
    widened: bool = False
    constant: bool = False

    def known(self, device: str) -> Any:
        return to_torch(self.value if self.weight is None else stored_array(self.weight), device)

    @property
    def is_on_host(self) -> bool:
        return self.source.device == "cpu" if self.source else self.weight is None and _is_on_host(self.value)


def _is_on_host(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _placed(value: Value, device: str) -> Any:
    """Shapes and indices stay on the host: on a GPU, each look at one would cost a wait."""
    value = value if isinstance(value, torch.Tensor) else to_torch(value)
    is_shape = isinstance(value, torch.Tensor) and not value.is_floating_point() and value.numel() <= _MOST_ON_HOST
    return to_torch(value, "cpu" if is_shape else device)


@dataclass(eq=False)
class Step:
    """A node with what it read and, by position, the outputs that were seen.

    A step keeps its inputs alive, and an unexposed slot its step: so a region lives until its last node is judged.
    """

    node: ir.Node
    index: int
    slots: dict[ir.Value, Slot]
    observed: dict[int, Any]
    constant: bool
    device: str
    # The custom-operator libraries with which ORT CPU can replay the node.
    libraries: tuple[str, ...]
    estimates: dict[Arithmetic, list[Estimate]] = field(default_factory=dict)
    # Why ORT CPU stood in for the oracle, if it did.
    replayed: str | None = None

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def inputs(self) -> list[Slot | None]:
        return [self.slots.get(value) if value is not None else None for value in self.node.inputs]

    def region(self, limit: int | None = None) -> list[Step]:
        """This step and the unexposed ones behind it, in the graph's order. The search stops past `limit`."""
        found, stack = {self}, [self]
        while stack and (limit is None or len(found) <= limit):
            sources = {slot.source for slot in stack.pop().slots.values() if slot.source is not None} - found
            found |= sources
            stack += sources
        return sorted(found, key=lambda step: step.index)


@dataclass(frozen=True)
class _Plan:
    """What a walk needs of a node, whatever the sample. `kept` are the positions of the outputs that are read later."""

    node: ir.Node
    reads: list[ir.Value]
    last_reads: list[ir.Value]
    names: list[str]
    kept: list[int]
    is_random: bool


_plans: weakref.WeakKeyDictionary[Model, list[_Plan]] = weakref.WeakKeyDictionary()
_weights: weakref.WeakKeyDictionary[Model, dict[ir.Value, Slot]] = weakref.WeakKeyDictionary()


def _plan_of(model: Model) -> list[_Plan]:
    if model not in _plans:
        nodes = [(node, reads(node)) for node in model.graph]
        last = {value: node for node, values in nodes for value in values}
        _plans[model] = [
            _Plan(
                node,
                values,
                [value for value in values if last[value] is node],
                output_names(node),
                [position for position, value in enumerate(node.outputs) if value in last],
                is_random(node),
            )
            for node, values in nodes
        ]
    return _plans[model]


def _weights_of(model: Model, device: str, budget: int) -> dict[ir.Value, Slot]:
    """The smallest are kept on the device from sample to sample, as far as the budget goes."""
    if model not in _weights:
        stored = [
            (value, value.const_value) for value in model.graph.initializers.values() if value.const_value is not None
        ]
        slots = {}
        for value, weight in sorted(stored, key=lambda pair: pair[1].nbytes):
            budget -= weight.nbytes
            kept = Slot(_placed(stored_array(weight), device), constant=True) if budget > 0 else None
            slots[value] = kept or Slot(weight=weight, constant=True)
        _weights[model] = slots
    return _weights[model]


class Steps:
    """`outputs` fills with the graph's outputs as the tapped run gave them. `wanted` limits the tensors fetched.

    All steps are on the judging device, unless `shapes_on_host` leaves the arithmetic on shapes where its tensors are.
    """

    def __init__(
        self,
        run: Run,
        budget: int,
        hidden: frozenset[str] = frozenset(),
        wanted: Collection[str] | None = None,
        shapes_on_host: bool = False,
    ):
        self._run, self._device = run, started_device()
        self._weights = _weights_of(run.model, self._device, budget)
        session, inputs = run.session, run.inputs
        self.tap = (
            session.tap_on(self._device, inputs, budget) if wanted is None else session.tap_only(inputs, budget, wanted)
        )
        self._shapes_on_host = shapes_on_host
        self._exposed = self.tap.names - hidden
        self._early: dict[str, Value] = {}
        self.notes, self.fused = self.tap.notes, self.tap.fused
        self.outputs: dict[str, Value] = {}

    def __iter__(self) -> Iterator[Step]:
        graph, inputs, libraries = self._run.model.graph, self._run.inputs, self._run.runtime.libraries
        live = {v: Slot(_placed(inputs[v.name], self._device)) for v in graph.inputs if v.name and v.name in inputs}
        for index, plan in enumerate(_plan_of(self._run.model)):
            node, outputs = plan.node, plan.node.outputs
            slots = {value: live.get(value) or self._weights[value] for value in plan.reads}
            constant = not plan.is_random and all(slot.constant for slot in slots.values())
            observed = {i: self._take(name, outputs[i]) for i, name in enumerate(plan.names) if name in self._exposed}
            device = self._device_for(slots.values(), observed.values())
            moved = {position: to_torch(value, device) for position, value in observed.items()}
            step = Step(node, index, slots, moved, constant, device, libraries)
            for value in plan.last_reads:
                live.pop(value, None)
            for position in plan.kept:
                name = plan.names[position]
                if position in observed and name not in self.tap.loose:
                    live[outputs[position]] = Slot(
                        observed[position], widened=name in self.tap.widened, constant=constant
                    )
                else:
                    live[outputs[position]] = Slot(source=step, position=position, constant=constant)
            del slots, observed, moved
            yield step

    def _device_for(self, slots: Iterable[Slot], observed: Iterable[Any]) -> str:
        if self._device == "cpu" or not self._shapes_on_host:
            return self._device
        return "cpu" if all(slot.is_on_host for slot in slots) and all(map(_is_on_host, observed)) else self._device

    def _take(self, name: str, declared: ir.Value) -> Any:
        while name not in self._early:
            arrived, value = next(self.tap.tensors, (None, None))
            if arrived is None:
                label = self._run.side.label
                raise ProviderError(
                    f"{label}: the run that reads its inner tensors ended without {name!r}", provider=label
                )
            if arrived in self._exposed:
                self._early[arrived] = value
        value = self._early.pop(name)
        if declared.is_graph_output():
            self.outputs[name] = value
        return _placed(value, self._device)


# Takes each step of a tapped run after another walk has, which spares it a run of its own.
Follower = Callable[[Iterable[Step]], None]


def share(steps: Iterator[Step], follower: Follower | None) -> None:
    """Go through all the steps. If they fail, so does this, whatever the follower makes of that."""
    failures: list[ProviderError] = []

    def watched() -> Iterator[Step]:
        try:
            yield from steps
        except ProviderError as error:
            failures.append(error)
            raise

    if follower is not None:
        follower(shared := watched())
        deque(shared, maxlen=0)
    if failures:
        raise failures[0]
    deque(steps, maxlen=0)


def retapping(walk: Callable[[], _Result], sides: int = 1) -> _Result:
    """A session may find halfway that it must tap in another way, and then asks, once, for a fresh start."""
    try:
        return walk()
    except ProviderError as error:
        if error.kind != "retap" or not sides:
            raise
    return retapping(walk, sides - 1)
