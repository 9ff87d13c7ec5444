"""Inlining local functions, so that a wrong node inside one can be named: as `<call>/<node>`."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxval.errors import InputError
from onnxval.load.limits import MAX_INLINED_NODES, MAX_NESTING


def inline_functions(model: ir.Model, kept_domain: str, label: str) -> None:
    """Every node must have a name. The functions of `kept_domain` stay as they are."""
    functions = {key: function for key, function in model.functions.items() if function.domain != kept_domain}

    @functools.cache
    def size(key: ir.OperatorIdentifier, depth: int) -> int:
        if key not in functions:
            return 1
        if depth > MAX_NESTING:
            raise InputError(f"{label} has a function that calls itself, or nests them more than {MAX_NESTING} deep")
        return sum(size(node.op_identifier(), depth + 1) for node in functions[key].all_nodes())

    if sum(size(node.op_identifier(), 1) for node in model.graph.all_nodes()) > MAX_INLINED_NODES:
        raise InputError(f"{label} has more than {MAX_INLINED_NODES:,} nodes once its functions are inlined")
    taken = {name for node in model.graph.all_nodes() for name in (node.name, *(v.name for v in node.outputs))}
    while calls := [node for node in model.graph.all_nodes() if node.op_identifier() in functions]:
        for call in calls:
            _inline(model, call, taken)
    for key in functions:
        del model.functions[key]


def unused_name(name: str, taken: set[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _inline(model: ir.Model, call: ir.Node, taken: set[str | None]) -> None:
    function = model.functions[call.op_identifier()]
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    body = function.graph.clone()
    given = {name: a for name, a in {**function.attributes, **call.attributes}.items() if a.value is not None}
    actual = dict(zip(body.inputs, [*call.inputs, *[None] * len(body.inputs)], strict=False))
    inner = list(body.all_nodes())
    own = [value for graph in body.subgraphs() for value in (*graph.inputs, *graph.initializers.values())]
    for value in dict.fromkeys([*own, *(value for node in inner for value in node.outputs)]):
        value.name = value.name and unused_name(f"{call.name}/{value.name}", taken)
    for node in inner:
        _bind(node, actual, given)
    results = [actual.get(value, value) for value in body.outputs[: len(call.outputs)]]
    body.outputs.clear()
    nodes = list(body)
    body.remove(nodes)
    for node in nodes:
        node.name = unused_name(f"{call.name}/{node.name}", taken)
    used = [index for index, value in enumerate(call.outputs) if value.name]
    for index in used:
        result = results[index]
        if result is None or result.producer() not in nodes or result in results[:index]:
            nodes.append(ir.node("Identity", [result], name=unused_name(f"{call.name}/output_{index}", taken)))
            results[index] = nodes[-1].outputs[0]
    assert call.graph is not None
    old, new = [call.outputs[index] for index in used], [results[index] for index in used]
    ir.convenience.replace_nodes_and_values(call.graph, call, [call], nodes, old, new)  # type: ignore[arg-type]


def _bind(node: ir.Node, actual: dict[ir.Value, ir.Value | None], given: dict[str, ir.Attr]) -> None:
    """Put the call's inputs and attributes in place of the function's formal ones."""
    for index, value in enumerate(node.inputs):
        if value in actual:
            node.replace_input_with(index, actual[value])
    for name, attribute in list(node.attributes.items()):
        if attribute.is_ref():
            del node.attributes[name]
            if found := given.get(attribute.ref_attr_name or ""):
                node.attributes.add(ir.Attr(name, found.type, found.value))
