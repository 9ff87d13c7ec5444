"""A model in the graph interpreter: the user's kernels first, then Triton's, then torch's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir
import torch

from onnxval.interpreter.fusions import find_fusions
from onnxval.interpreter.run import FALLBACK, Interpreter
from onnxval.load.model import Model, Value, output_names
from onnxval.numerics.convert import stored_array, to_numpy
from onnxval.ops import OPERATORS, op_of, triton_operators
from onnxval.runtimes.session import USER_KERNEL, Arrays, Session, Tap
from onnxval.runtimes.triton.runtime import USER_OPTION, TritonRuntime

_triton_operators = functools.cache(triton_operators)


def _only_launches(ran_on: Mapping[str, str], node: ir.Node) -> bool:
    """The dense kernels never wait for the device, unless they are given an input that they read on the host."""
    kernel = op_of(node).triton
    if kernel is None or kernel.always or ran_on.get(node.name or "") != "triton":
        return False
    return all(value is None for index, value in enumerate(node.inputs) if index in kernel.host)


class TritonSession(Session):
    def __init__(self, model: Model, runtime: TritonRuntime):
        self._graph, self._user, self._use = model.graph, runtime.user, runtime.options.get(USER_OPTION, "all")
        # An operator's cases are small enough for Triton's interpreter, and are there to test its kernel.
        all_kernels = runtime.is_compiled or runtime.options.get("kernels") == "all" or self._use == "operators"
        layers = [("triton", _triton_operators(all_kernels)), ("torch", OPERATORS)]
        if self._user is not None and self._user.operators:
            layers.insert(0, (USER_KERNEL, self._user))
        interpreter = self._interpreter = Interpreter(model, "cuda" if runtime.is_compiled else "cpu", layers)
        interpreter.on_cpu.update(runtime.nodes_on_cpu)
        interpreter.libraries, self._on_node = runtime.libraries, runtime.on_node
        fused = self._user.fused if self._user is not None and self._use != "operators" else []
        self._fusions, self._unmatched = find_fusions(model, fused, strict=self._use == "all")
        # With any of its nodes moved to the CPU, a region runs node by node.
        interpreter.fusions = [fusion for fusion in self._fusions if interpreter.on_cpu.isdisjoint(fusion.names)]
        if runtime.is_compiled and self._user is None:
            interpreter.only_launches = functools.partial(_only_launches, interpreter.ran_on)

    def run(self, inputs: Arrays) -> dict[str, Value]:
        self._name_nodes(singly=False)
        found = {name: to_numpy(value) for name, value in self._interpreter.results(inputs).items()}
        stored = {v.name or "": stored_array(v.const_value) for v in self._graph.outputs if v.const_value is not None}
        known = {**stored, **inputs, **found}
        return {value.name or "": known[value.name or ""] for value in self._graph.outputs}

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        fusions = [fusion for fusion in self._interpreter.fusions if not fusion.prefix]
        inner = {v.name for each in fusions for node in each.nodes for v in node.outputs if v not in each.outputs}
        names = frozenset(name for node in self._graph for name in output_names(node) if name and name not in inner)
        return Tap(names, self._tensors(inputs, names, singly=not budget), fused=[fusion.names for fusion in fusions])

    def tap_on(self, device: str, inputs: Arrays, budget: int) -> Tap:
        return self.tap(inputs, budget)

    def _name_nodes(self, singly: bool) -> None:
        # Naming a node costs as much as running a small one. A run that crashes is made again, one node at a time.
        self._interpreter.on_node = self._on_node if singly or self._user is not None else None

    def _tensors(self, inputs: Arrays, wanted: Collection[str], singly: bool) -> Iterator[tuple[str, torch.Tensor]]:
        self._name_nodes(singly)
        for node, results in self._interpreter.steps(inputs):
            yield from ((name, each) for name, each in zip(output_names(node), results, strict=True) if name in wanted)

    def placement(self) -> dict[str, str]:
        return dict(self._interpreter.ran_on)

    def misconduct(self) -> dict[str, str]:
        found, self._interpreter.misconduct = self._interpreter.misconduct, {}
        return found

    def idle_reason(self) -> str | None:
        if self._use == "all" and (reason := next(self._idle_kernels(), None)):
            return reason
        if all(label == FALLBACK for label in self._interpreter.ran_on.values()):
            return "no node ran on triton: every one fell back to ONNX Runtime's CPU provider"
        # What no audit has asked for, as with `--inspect 0`, still rules out a pass.
        return next(iter(self._interpreter.misconduct.values()), None)

    def _idle_kernels(self) -> Iterator[str]:
        """A kernel whose nodes were moved to the CPU on request is not idle by mistake."""
        interpreter = self._interpreter
        ran = {op_type for label, op_type in interpreter.layer_calls if label == USER_KERNEL}
        moved = {node.op_type for node in self._graph if node.name in interpreter.on_cpu}
        if unused := sorted({entry.op_type for entry in self._user or ()} - ran - moved):
            yield f"the given kernel for {', '.join(unused)} never ran: no node of the model called it"
        excused = {fusion.kernel for fusion in set(self._fusions).difference(interpreter.fusions)}
        for kernel in self._user.fused if self._user is not None else ():
            if not interpreter.fused_calls[kernel] and kernel not in excused:
                why = self._unmatched.get(kernel, "its nodes were not reached, or it declined them")
                yield f"the fused kernel {kernel} never ran: {why}"
