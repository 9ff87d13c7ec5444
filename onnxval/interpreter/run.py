"""Running a whole graph through layers of operator tables."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.replay import replay
from onnxval.interpreter.user_kernels import KernelError, Misconduct
from onnxval.load.model import Model, Value, captures, name_nodes, reads, subgraphs
from onnxval.numerics.convert import Device, stored_array, to_numpy, to_torch
from onnxval.ops import OPERATORS, Table, Unsupported, op_of

Scope: TypeAlias = MutableMapping[ir.Value, Any]
FALLBACK = "cpu"


class Interpreter:
    """Each node runs in the first of the labelled tables that covers it, or else on ONNX Runtime's CPU provider.

    `ran_on` gives each node's label, with inner nodes as `<outer>/<inner>`; If, Loop, Scan and function calls carry
    that of the last layer. `layer_calls` counts calls by label and operator. Both accumulate over runs.
    """

    def __init__(
        self, model: Model, device: Device = "cpu", layers: Sequence[tuple[str, Table]] = (("torch", OPERATORS),)
    ):
        self.model = model
        self.device = device
        self.layers = list(layers)
        # The nodes to send to ONNX Runtime's CPU provider, whatever the tables hold.
        self.on_cpu: set[str] = set()
        # Custom operator libraries for ONNX Runtime.
        self.libraries: Sequence[str] = ()
        self.ran_on: dict[str, str] = {}
        self.layer_calls: Counter[tuple[str, str]] = Counter()
        # For each node whose kernel broke the rules, what it did.
        self.misconduct: dict[str, str] = {}
        # Gets each node's name and each of its outputs, and returns what later nodes read.
        self.disturb: Callable[[str, Any], Any] | None = None
        self._weights: dict[ir.Value, Any] = {}
        self._bodies: dict[ir.Node, ir.Graph] = {}
        self._dying: dict[ir.Graph, dict[ir.Node, list[ir.Value]]] = {}

    def steps(self, inputs: Mapping[str, Value]) -> Iterator[tuple[ir.Node, list[Any]]]:
        """Each top-level node with its outputs, which may be views of other tensors: never write to them."""
        return self._walk(self.model.graph, self._feed(inputs), "")

    def run(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        graph = self.model.graph
        results = self._finish(graph, self._feed(inputs), "")
        return {value.name or "": to_numpy(result) for value, result in zip(graph.outputs, results, strict=True)}

    def _feed(self, inputs: Mapping[str, Value]) -> Scope:
        for spec in self.model.inputs:
            if spec.name not in inputs:
                raise InputError(f"no value was given for the input {spec.name!r}")
        fed = [value for value in self.model.graph.inputs if value.name in inputs]
        return {value: to_torch(inputs[value.name or ""], self.device) for value in fed}

    def _value(self, value: ir.Value | None, scope: Scope) -> Any:
        if value is None or not value.name:
            return None
        if value in scope or value.const_value is None:
            return scope[value]
        if value not in self._weights:
            self._weights[value] = to_torch(stored_array(value.const_value), self.device)
        return self._weights[value]

    def _finish(self, graph: ir.Graph, scope: Scope, prefix: str) -> list[Any]:
        for _ in self._walk(graph, scope, prefix):
            pass
        return [self._value(value, scope) for value in graph.outputs]

    def _walk(self, graph: ir.Graph, scope: Scope, prefix: str) -> Iterator[tuple[ir.Node, list[Any]]]:
        if graph not in self._dying:
            self._dying[graph] = _last_uses(graph)
        for node in graph:
            name = f"{prefix}{node.name}"
            try:
                label, results = self._execute(node, scope, name)
            except ProviderError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}"
                kind = "memory" if isinstance(error, MemoryError | torch.OutOfMemoryError) else "error"
                raise ProviderError(f"the node {name!r} ({node.op_type}) failed: {cause}", kind, name) from error
            if self.disturb is not None:
                results = [self.disturb(name, result) for result in results]
            self.ran_on[name] = label
            self.layer_calls[label, node.op_type] += 1
            scope.update(zip(node.outputs, results, strict=True))
            for value in self._dying[graph].get(node, ()):
                del scope[value]
            yield node, results

    def _execute(self, node: ir.Node, scope: Scope, name: str) -> tuple[str, list[Any]]:
        inputs = [self._value(value, scope) for value in node.inputs]
        if name in self.on_cpu:
            return FALLBACK, self._replay(node, inputs, scope, name)
        for label, table in self.layers:
            try:
                return label, table.evaluate(node, inputs, self.device, native=True)
            except Misconduct as misconduct:
                self.misconduct.setdefault(name, str(misconduct))
                return label, misconduct.results
            except Unsupported:
                continue
        try:
            results = self._descend(node, inputs, scope, name)
        except Unsupported:
            return FALLBACK, self._replay(node, inputs, scope, name)
        return self.layers[-1][0] if self.layers else FALLBACK, results[: len(node.outputs)]

    def _descend(self, node: ir.Node, inputs: list[Any], scope: Scope, name: str) -> list[Any]:
        def run(graph: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
            return self._finish(graph, ChainMap(dict(zip(graph.inputs, arguments, strict=False)), scope), f"{name}/")

        if control := op_of(node).control_flow:
            return control(node, inputs, run, self.device)
        function = self.model.onnx.functions.get(node.op_identifier())
        if function is None:
            raise Unsupported(node.op_type)
        if node not in self._bodies:
            self._bodies[node] = function_body(function, node)
        return run(self._bodies[node], [*inputs, *[None] * len(function.inputs)])

    def _replay(self, node: ir.Node, inputs: list[Any], scope: Scope, name: str) -> list[Any]:
        outer = [value for graph in subgraphs(node) for value in captures(graph)]
        captured = {value.name or "": to_numpy(self._value(value, scope)) for value in outer}
        try:
            return to_torch(replay(node, to_numpy(inputs), captured, libraries=self.libraries), self.device)
        except ProviderError as error:
            raise ProviderError(f"no kernel covers {node.op_type} here, and {error}", error.kind, name) from error


def function_body(function: ir.Function, call: ir.Node) -> ir.Graph:
    """A copy of the function's graph with named, versioned nodes and the call's attributes filled in."""
    body = function.graph.clone()
    name_nodes(body)
    given = {name: a for name, a in {**function.attributes, **call.attributes}.items() if a.value is not None}
    for node in body.all_nodes():
        node.version = function.opset_imports.get(node.domain)
        for reference in [attribute for attribute in node.attributes.values() if attribute.is_ref()]:
            del node.attributes[reference.name]
            if (actual := given.get(reference.ref_attr_name or "")) is not None:
                node.attributes.add(ir.Attr(reference.name, actual.type, actual.value))
    return body


def _last_uses(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """For each node, the tensors made in this graph that nothing needs after it."""
    last: dict[ir.Value, ir.Node] = {}
    for node in graph:
        last.update({value: node for value in reads(node) if value in last})
        last.update(dict.fromkeys(node.outputs, node))
    for value in graph.outputs:
        last.pop(value, None)
    dying: dict[ir.Node, list[ir.Value]] = {}
    for value, node in last.items():
        dying.setdefault(node, []).append(value)
    return dying
