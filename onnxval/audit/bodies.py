"""The subgraphs of If, Loop and Scan, as models of their own that a runtime can run and tap."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import onnx_ir as ir

from onnxval.audit.own_error import slot_tensor
from onnxval.audit.steps import Step
from onnxval.load.model import Model, Value, captures, load_model
from onnxval.load.partial import input_for, partial_model
from onnxval.numerics.convert import stored_array, to_numpy, to_torch
from onnxval.ops import op_of
from onnxval.runtimes import Arrays, Run, Side

# Runs a subgraph once and returns its outputs. It is told the name of the attribute that holds the subgraph.
Execute = Callable[[str, Run], Arrays]


def has_bodies(node: ir.Node) -> bool:
    return op_of(node).control_flow is not None


def untouched(body: Run) -> Run:
    """The run with its inputs on the host, and with its outputs."""
    inputs = {name: to_numpy(value) for name, value in body.inputs.items()}
    return dataclasses.replace(body, inputs=inputs, outputs=body.session.run(inputs))


def unroll(step: Step, outer: Run, sessions: ExitStack, execute: Execute) -> list[Any]:
    """Drive the node by hand, with its subgraphs on the runtime and fed with its own tensors. Returns its outputs.

    What a loop carries stays on the judging device.
    """
    values = {value: slot_tensor(slot, step.device) for value, slot in step.slots.items()}
    constants = {value for value, slot in step.slots.items() if slot.constant and hasattr(values[value], "shape")}
    names = {a.as_graph(): name for name, a in step.node.attributes.items() if a.type == ir.AttributeType.GRAPH}
    captured = {graph: captures(graph) for graph in names}
    opened: dict[ir.Graph, Run] = {}
    runtime = outer.runtime.inside(step.name)

    def run(graph: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
        fed = {value.name or "": argument for value, argument in zip(graph.inputs, arguments, strict=False)}
        fed |= {value.name or "": values[value] for value in captured[graph] if value not in constants}
        if graph not in opened:
            weights = {value.name or "": to_numpy(values[value]) for value in captured[graph] if value in constants}
            model = _standalone(graph, outer.model, {name: to_numpy(value) for name, value in fed.items()}, weights)
            session = sessions.enter_context(outer.provider.load(model, runtime))
            opened[graph] = Run(Side(model, runtime), outer.provider, session, fed)
        outputs = execute(names[graph], dataclasses.replace(opened[graph], inputs=fed))
        return [to_torch(outputs[value.name or ""], step.device) for value in graph.outputs]

    drive = op_of(step.node).control_flow
    assert drive is not None
    return drive(step.node, [values.get(value) if value else None for value in step.node.inputs], run, step.device)


class _Enough(Exception):
    pass


def first_runs(
    steps: Sequence[Step], outer: Sequence[Run], sessions: ExitStack, budget: int, most_nodes: int
) -> list[list[tuple[str, Run]]]:
    """For each side, the runs of its node's subgraphs, one at least, up to `budget` bytes read or so many nodes run."""
    with ThreadPoolExecutor(len(steps)) as threads:
        return list(threads.map(lambda step, run: _first_runs(step, run, sessions, budget, most_nodes), steps, outer))


def _first_runs(step: Step, outer: Run, sessions: ExitStack, budget: int, most_nodes: int) -> list[tuple[str, Run]]:
    runs: list[tuple[str, Run]] = []
    held = 0

    def keep(branch: str, body: Run) -> Arrays:
        nonlocal held
        held += sum(getattr(body.inputs[spec.name], "nbytes", 0) for spec in body.model.inputs)
        if runs and (held > budget or len(runs) * len(body.model.graph) >= most_nodes):
            raise _Enough
        runs.append((branch, untouched(body)))
        return runs[-1][1].outputs or {}

    with suppress(_Enough):
        unroll(step, outer, sessions, keep)
    return runs


def _standalone(graph: ir.Graph, parent: Model, fed: dict[str, Value], weights: dict[str, Value]) -> Model:
    declared = {value.name: ir.serde.serialize_value(value) for value in [*graph.inputs, *captures(graph)]}
    inputs = [input_for(name, value, declared.get(name)) for name, value in fed.items()]
    for info in inputs:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")  # What a loop carries may change rank.
    stored = {name: stored_array(v.const_value) for name, v in graph.initializers.items() if v.const_value is not None}
    nodes, outputs = map(ir.serde.serialize_node, graph), (value.name or "" for value in graph.outputs)
    return load_model(partial_model(nodes, inputs, outputs, stored | weights, parent.header()))
