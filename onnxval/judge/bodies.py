"""The subgraphs of If, Loop and Scan, as models of their own that a provider can run and tap."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxval.judge.own_error import slot_value
from onnxval.judge.trace import Step, Subject
from onnxval.load.model import Model, Value, captures, load_model
from onnxval.numerics.convert import to_numpy, to_torch
from onnxval.numerics.difference import same_bits
from onnxval.ops import op_of
from onnxval.providers.windows import describe
from onnxval.providers.wire import size_of

# A long loop is inspected for as many iterations as make up this many nodes.
MOST_INNER_NODES = 4000
# A loop that grows a tensor moves it whole in each iteration: Mask R-CNN's moves 10 GB.
MOST_CARRIED_BYTES = 1 << 28


@dataclass
class Unrolled:
    """`runs` has the first runs of the node's subgraphs, each with the name of its attribute.

    `total` counts all, unless the loop was `abandoned` there.
    """

    runs: list[tuple[str, Subject]] = field(default_factory=list)
    total: int = 0
    reproduced: bool = False
    abandoned: bool = False


class _Abandon(Exception):
    pass


def has_bodies(node: ir.Node) -> bool:
    return op_of(node).control_flow is not None


def unroll(step: Step, subject: Subject, sessions: ExitStack) -> Unrolled:
    """Drive the node by hand, with its subgraphs running on the provider and fed with the provider's own tensors."""
    values = {value: slot_value(slot, step.device) for value, slot in step.slots.items()}
    constants = {value for value, slot in step.slots.items() if slot.constant and isinstance(values[value], np.ndarray)}
    names = {a.as_graph(): name for name, a in step.node.attributes.items() if a.type == ir.AttributeType.GRAPH}
    opened: dict[ir.Graph, Subject] = {}
    result, carried = Unrolled(), 0

    def run(graph: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
        nonlocal carried
        if carried > MOST_CARRIED_BYTES:
            raise _Abandon
        carried += size_of(list(arguments))
        outer = captures(graph)
        fed = {value.name or "": to_numpy(argument) for value, argument in zip(graph.inputs, arguments, strict=False)}
        fed |= {value.name or "": values[value] for value in outer if value not in constants}
        if graph not in opened:
            weights = {value.name or "": values[value] for value in outer if value in constants}
            model = _standalone(graph, subject.model, fed, weights)
            session = sessions.enter_context(subject.provider.load(model, subject.spec))
            opened[graph] = dataclasses.replace(subject, model=model, session=session, hidden=frozenset())
        body = dataclasses.replace(opened[graph], inputs=fed)
        if result.total * len(graph) < MOST_INNER_NODES:
            result.runs.append((names[graph], body))
        result.total += 1
        outputs = body.session.run(fed)
        return [to_torch(outputs[value.name or ""]) for value in graph.outputs]

    inputs = [to_torch(values[value]) if value in values else None for value in step.node.inputs]
    control_flow = op_of(step.node).control_flow
    assert control_flow is not None
    try:
        outputs = control_flow(step.node, inputs, run, "cpu")
    except _Abandon:
        result.abandoned = True
        return result
    result.reproduced = all(same_bits(to_numpy(outputs[i]), to_numpy(seen)) for i, seen in step.observed.items())
    return result


def paired_runs(reference: Unrolled | None, candidate: Unrolled) -> list[tuple[Subject | None, Subject]]:
    """Runs of one subgraph in one iteration go together. A branch that only one side took is judged by itself."""
    unpaired = dict(enumerate(reference.runs if reference else []))
    pairs = []
    for index, (branch, body) in enumerate(candidate.runs):
        same_branch = index in unpaired and unpaired[index][0] == branch
        pairs.append((unpaired.pop(index)[1] if same_branch else None, body))
    return [*pairs, *((None, body) for _, body in unpaired.values())]


def _standalone(graph: ir.Graph, parent: Model, fed: dict[str, Value], weights: dict[str, Value]) -> Model:
    declared = {value.name: ir.serde.serialize_value(value) for value in [*graph.inputs, *captures(graph)]}
    inputs = [describe(name, value, declared.get(name)) for name, value in fed.items()]
    for info in inputs:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")  # What a loop carries may change rank.
    stored = {
        name: value.const_value.numpy() for name, value in graph.initializers.items() if value.const_value is not None
    }
    proto = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in graph],
        graph.name or "body",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(value.name for value in graph.outputs)],
        [onnx.numpy_helper.from_array(array, name) for name, array in (stored | weights).items()],
    )
    return load_model(
        onnx.helper.make_model(
            proto,
            ir_version=max(parent.onnx.ir_version, onnx.IR_VERSION_2019_1_22),
            opset_imports=[onnx.helper.make_opsetid(*opset) for opset in parent.onnx.opset_imports.items()],
            functions=[ir.serde.serialize_function(function) for function in parent.onnx.functions.values()],
        )
    )
