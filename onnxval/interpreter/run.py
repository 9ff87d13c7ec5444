"""Running a whole graph through layers of operator tables."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch

from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.cuda_graphs import CudaGraphs, Stretch, Tensors, in_stretches
from onnxval.interpreter.fusions import Fusion, in_running_order
from onnxval.interpreter.kernel_calls import KernelCall
from onnxval.interpreter.replay import replay
from onnxval.interpreter.user_kernels import FusedKernel, KernelError, Misconduct
from onnxval.load.model import Model, Value, captures, name_nodes, reads, subgraphs
from onnxval.numerics.convert import Device, stored_array, to_numpy, to_torch
from onnxval.ops import OPERATORS, Op, Table, Unsupported, op_of
from onnxval.ops.core.element_types import require
from onnxval.ops.core.evaluation import run_semantics

Scope: TypeAlias = MutableMapping[ir.Value, Any]
Unit: TypeAlias = ir.Node | Fusion | Stretch
# What runs next, and the tensors that nothing needs after it.
Plan: TypeAlias = list[tuple[Unit, list[ir.Value]]]
FALLBACK = "cpu"
USER = "user"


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
        # The calls that replace several nodes. Their nodes get the label `USER`, and their inner tensors are None.
        self.fusions: Sequence[Fusion] = ()
        # Hears of each top-level node before it runs.
        self.on_node: Callable[[str], None] | None = None
        self.ran_on: dict[str, str] = {}
        self.layer_calls: Counter[tuple[str, str]] = Counter()
        self.fused_calls: Counter[FusedKernel] = Counter()
        # For each node whose kernel broke the rules, what it did.
        self.misconduct: dict[str, str] = {}
        # Gets each node's name and each of its outputs, and returns what later nodes read.
        self.disturb: Callable[[str, Any], Any] | None = None
        # Says whether a node, as it last ran, only launched kernels. `results` replays those, and skips their hooks.
        self.only_launches: Callable[[ir.Node], bool] | None = None
        self.cuda_graphs = CudaGraphs()
        self._weights: dict[ir.Value, Any] = {}
        self._bodies: dict[ir.Node, ir.Graph] = {}
        self._records: dict[tuple[str, str, int | None], list[tuple[str, Op]]] = {}
        self._plans: dict[ir.Graph | Stretch, Plan] = {}
        self._replaying_plan: Plan | None = None

    def steps(self, inputs: Mapping[str, Value]) -> Iterator[tuple[ir.Node, list[Any]]]:
        """Each top-level node with its outputs, which may be views of other tensors: never write to them."""
        return self._walk(self._plan_of(self.model.graph), self._feed(inputs), "")

    def results(self, inputs: Mapping[str, Value]) -> dict[str, Any]:
        """The graph's outputs that nodes make, with the same bits as from `steps`."""
        graph, scope = self.model.graph, self._feed(inputs)
        for _ in self._walk(self._replaying_plan or self._plan_of(graph), scope, ""):
            pass
        if self.only_launches is not None and self._replaying_plan is None:
            self._replaying_plan = _plan(in_stretches(graph, self.only_launches), graph.outputs)
        return {value.name or "": scope[value] for value in graph.outputs if value.producer() is not None}

    def run(self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        graph = self.model.graph
        results = self._finish(graph, self._feed(inputs), "")
        return {value.name or "": to_numpy(result) for value, result in zip(graph.outputs, results, strict=True)}

    def evaluate(self, node: ir.Node, scope: Mapping[ir.Value, Any]) -> list[Any]:
        """One top-level node's outputs. `scope` has all that it reads, apart from weights."""
        return self._run_node(node, dict(scope), "")[1]

    def _feed(self, inputs: Mapping[str, Value]) -> Scope:
        for spec in self.model.inputs:
            if spec.name not in inputs:
                raise InputError(f"no value was given for the input {spec.name!r}")
        fed = [value for value in self.model.graph.inputs if value.name in inputs]
        return {value: to_torch(inputs[value.name or ""], self.device) for value in fed}

    def _value(self, value: ir.Value | None, scope: Scope) -> Any:
        if value is None or not value.name:
            return None
        if value.const_value is None or value in scope:
            return scope[value]
        if value not in self._weights:
            self._weights[value] = to_torch(stored_array(value.const_value), self.device)
        return self._weights[value]

    def _finish(self, graph: ir.Graph, scope: Scope, prefix: str) -> list[Any]:
        for _ in self._walk(self._plan_of(graph), scope, prefix):
            pass
        return [self._value(value, scope) for value in graph.outputs]

    def _plan_of(self, part: ir.Graph | Stretch) -> Plan:
        if part not in self._plans:
            units = part.nodes if isinstance(part, Stretch) else in_running_order(part, self.fusions)
            self._plans[part] = _plan(units, part.outputs)
        return self._plans[part]

    def _walk(self, plan: Plan, scope: Scope, prefix: str) -> Iterator[tuple[ir.Node, list[Any]]]:
        for unit, dying in plan:
            if isinstance(unit, ir.Node):
                ran = [self._run_node(unit, scope, prefix)]
            else:
                ran = self._run_fusion(unit, scope) if isinstance(unit, Fusion) else self._run_stretch(unit, scope)
            for value in dying:
                del scope[value]
            yield from ran

    def _run_node(self, node: ir.Node, scope: Scope, prefix: str) -> tuple[ir.Node, list[Any]]:
        name = f"{prefix}{node.name}"
        if self.on_node is not None and not prefix:
            self.on_node(name)
        try:
            label, results = self._execute(node, scope, name)
        except ProviderError:
            raise
        except Exception as error:
            raise _failure(f"the node {name!r} ({node.op_type})", name, error) from error
        if self.disturb is not None:
            results = [self.disturb(name, result) for result in results]
        self.ran_on[name] = label
        self.layer_calls[label, node.op_type] += 1
        scope.update(zip(node.outputs, results, strict=True))
        return node, results

    def _run_stretch(self, stretch: Stretch, scope: Scope) -> list[tuple[ir.Node, list[Any]]]:
        def compute(inputs: Tensors) -> Tensors:
            inner = dict(inputs)
            for _ in self._walk(self._plan_of(stretch), inner, ""):
                pass
            return {value: inner[value] for value in stretch.outputs}

        assert self.only_launches is not None
        # Weights are not in the scope, and stay where they are.
        inputs = {value: scope[value] for value in stretch.reads if value in scope}
        scope.update(self.cuda_graphs.run(stretch, inputs, compute, self.only_launches))
        return []

    def _run_fusion(self, fusion: Fusion, scope: Scope) -> list[tuple[ir.Node, list[Any]]]:
        try:
            results = self._call_kernel(fusion, scope)
        except Unsupported:
            inner: Scope = ChainMap({}, scope)
            for node in fusion.nodes:
                self._run_node(node, inner, fusion.prefix)
            results = [inner[value] for value in fusion.outputs]
        else:
            self.ran_on |= dict.fromkeys(fusion.names, USER)
            self.fused_calls[fusion.kernel] += 1
        made = dict(zip(fusion.outputs, results, strict=True))
        scope.update(made)
        return [(node, [made.get(value) for value in node.outputs]) for node in fusion.nodes]

    def _call_kernel(self, fusion: Fusion, scope: Scope) -> list[Any]:
        name = fusion.names[-1]
        if self.on_node is not None and not fusion.prefix:
            self.on_node(name)
        read = {value: self._value(value, scope) for value in fusion.reads}
        inputs = [each if isinstance(each, ir.Value) else None for each in fusion.arguments]
        arguments = [read.get(each) if isinstance(each, ir.Value) else each for each in fusion.arguments]
        require(not any(isinstance(each, np.ndarray) for each in arguments), "a type that torch lacks")
        call = KernelCall(fusion.kernel.function, fusion.nodes, inputs, fusion.outputs, self.device)
        try:
            return call.run(arguments, {}, read)
        except Misconduct as misconduct:
            self.misconduct.setdefault(name, str(misconduct))
            return misconduct.results
        except Unsupported:
            raise
        except Exception as error:
            raise _failure(f"the fused kernel {fusion.kernel}, up to the node {name!r},", name, error) from error

    def _execute(self, node: ir.Node, scope: Scope, name: str) -> tuple[str, list[Any]]:
        inputs = [self._value(value, scope) for value in node.inputs]
        if name in self.on_cpu:
            return FALLBACK, self._replay(node, inputs, scope, name)
        for label, op in self._candidates(node):
            try:
                return label, run_semantics(op, node, inputs, self.device, native=True)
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

    def _candidates(self, node: ir.Node) -> list[tuple[str, Op]]:
        key = node.domain, node.op_type, node.version
        if key not in self._records:
            found = ((label, table.find(*key)) for label, table in self.layers)
            self._records[key] = [(label, op) for label, op in found if op is not None and op.semantics is not None]
        return self._records[key]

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


def _failure(subject: str, name: str, error: Exception) -> ProviderError:
    cause = str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}"
    kind = "memory" if isinstance(error, MemoryError | torch.OutOfMemoryError) else "error"
    return ProviderError(f"{subject} failed: {cause}", kind, name)


def _plan(units: Iterable[Unit], kept: Iterable[ir.Value]) -> Plan:
    plan: Plan = [(unit, []) for unit in units]
    last: dict[ir.Value, list[ir.Value]] = {}
    for unit, dying in plan:
        read = reads(unit) if isinstance(unit, ir.Node) else unit.reads
        last.update({value: dying for value in read if value in last})
        last.update(dict.fromkeys(unit.outputs, dying))
    for value in kept:
        last.pop(value, None)
    for value, dying in last.items():
        dying.append(value)
    return plan
