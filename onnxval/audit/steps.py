"""A tapped run, as steps through the original graph.

A tensor that the runtime did not expose, because a fusion swallowed it, is derived on demand by the oracle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import onnx_ir as ir
import torch

from onnxval.arithmetic import Arithmetic
from onnxval.errors import ProviderError
from onnxval.load.model import Value, output_names, reads
from onnxval.numerics.convert import stored_array, to_numpy, to_torch
from onnxval.ops import is_random
from onnxval.ops.oracle import Estimate
from onnxval.runtimes import Run

_Result = TypeVar("_Result")


@functools.cache
def judging_device() -> str:
    """Where the oracle and the statistics run. The first call starts CUDA, which takes a while."""
    if not torch.cuda.is_available():
        return "cpu"
    probe = torch.ones(1, 1, 2, 2, device="cuda", dtype=torch.float64)
    torch.nn.functional.conv2d(probe @ probe, probe)
    return "cuda"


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
        return self.value if self.weight is None else to_torch(stored_array(self.weight), device)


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


class Steps:
    """`outputs` fills with the graph's outputs as the tapped run gave them. `wanted` limits the tensors fetched."""

    def __init__(
        self, run: Run, budget: int, hidden: frozenset[str] = frozenset(), wanted: Collection[str] | None = None
    ):
        self._run, self._device = run, judging_device()
        session = run.session
        self._tap = session.tap(run.inputs, budget) if wanted is None else session.tap_only(run.inputs, budget, wanted)
        self._exposed = self._tap.names - hidden
        self._early: dict[str, Value] = {}
        self.notes = self._tap.notes
        self.outputs: dict[str, Value] = {}

    def __iter__(self) -> Iterator[Step]:
        graph, inputs, libraries = self._run.model.graph, self._run.inputs, self._run.runtime.libraries
        nodes = [(node, reads(node)) for node in graph]
        last_read = {value: index for index, (_, values) in enumerate(nodes) for value in values}
        live = {v: Slot(to_torch(inputs[v.name], self._device)) for v in graph.inputs if v.name and v.name in inputs}
        for index, (node, values) in enumerate(nodes):
            slots = {value: live.get(value) or Slot(weight=value.const_value, constant=True) for value in values}
            constant = all(slot.constant for slot in slots.values()) and not is_random(node)
            names = output_names(node)
            observed = {i: self._take(name, node.outputs[i]) for i, name in enumerate(names) if name in self._exposed}
            step = Step(node, index, slots, observed, constant, self._device, libraries)
            for value in values:
                if last_read[value] == index:
                    live.pop(value, None)
            for position, value in enumerate(node.outputs):
                if value not in last_read:
                    continue
                if position in observed and value.name not in self._tap.loose:
                    live[value] = Slot(observed[position], widened=value.name in self._tap.widened, constant=constant)
                else:
                    live[value] = Slot(source=step, position=position, constant=constant)
            del slots, observed
            yield step

    def _take(self, name: str, declared: ir.Value) -> Any:
        while name not in self._early:
            arrived, value = next(self._tap.tensors, (None, None))
            if arrived is None:
                label = self._run.side.label
                raise ProviderError(f"{label}: its tapped run ended without the tensor {name!r}", provider=label)
            if arrived in self._exposed:
                self._early[arrived] = value
        value = self._early.pop(name)
        if declared.is_graph_output():
            self.outputs[name] = to_numpy(value)
        return to_torch(value, self._device)


def retapping(walk: Callable[[], _Result], sides: int = 1) -> _Result:
    """A session may find halfway that it must tap in another way, and then asks, once, for a fresh start."""
    try:
        return walk()
    except ProviderError as error:
        if error.kind != "retap" or not sides:
            raise
    return retapping(walk, sides - 1)
