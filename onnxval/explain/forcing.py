"""Making the candidate take the reference's decisions, which realigns its rows and shows which decision mattered."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx_ir as ir

from onnxval.judge.trace import Subject
from onnxval.load.model import Model, Value, load_model


@contextmanager
def forced(subject: Subject, choices: Mapping[str, Value]) -> Iterator[Subject]:
    """Each deciding node still runs, so its own choice can be seen; its consumers read the given one."""
    model, names = _rewired(subject.model, choices)
    with subject.provider.load(model, subject.spec) as session:
        inputs = {**subject.inputs, **{names[name]: value for name, value in choices.items()}}
        yield dataclasses.replace(subject, model=model, session=session, inputs=inputs)


def forced_outputs(subject: Subject, original: Model) -> dict[str, Value]:
    """The outputs of a forced run, under the original's names."""
    outputs = subject.session.run(subject.inputs)
    return {own.name: outputs[new.name] for own, new in zip(original.outputs, subject.model.outputs, strict=False)}


def _rewired(model: Model, choices: Mapping[str, Value]) -> tuple[Model, dict[str, str]]:
    copy = model.onnx.clone()
    graph, names = copy.graph, {}
    for node in list(graph):
        for value in node.outputs:
            if value.name not in choices:
                continue
            choice = choices[value.name or ""]
            given = ir.val(f"{value.name}/forced", ir.DataType.from_numpy(choice.dtype), ir.Shape([None] * choice.ndim))
            names[value.name or ""] = given.name or ""
            graph.inputs.append(given)
            _redirect(graph, node, value, ir.node("Identity", [given]))
            if node.op_type == "TopK":
                axis = node.attributes.get_int("axis", -1)
                _redirect(
                    graph, node, node.outputs[0], ir.node("GatherElements", [node.inputs[0], given], {"axis": axis})
                )
    return load_model(copy), names


def _redirect(graph: ir.Graph, node: ir.Node, value: ir.Value, replacement: ir.Node) -> None:
    result = replacement.outputs[0]
    replacement.name = result.name = f"{value.name}/followed"
    result.type, result.shape = value.type, value.shape
    graph.insert_after(node, replacement)
    ir.convenience.replace_all_uses_with(value, result, replace_graph_outputs=True)
    # As an output, the node's own choice is not optimized away.
    graph.outputs.append(value)
