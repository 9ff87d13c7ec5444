"""A model in the graph interpreter: the user's kernels first, then Triton's, then torch's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from onnxval.interpreter.run import FALLBACK, Interpreter
from onnxval.load.model import Model, Value, output_names
from onnxval.numerics.convert import stored_array, to_numpy
from onnxval.ops import OPERATORS, triton_operators
from onnxval.runtimes.session import USER_KERNEL, Arrays, Session, Tap
from onnxval.runtimes.triton.runtime import TritonRuntime


class TritonSession(Session):
    def __init__(self, model: Model, runtime: TritonRuntime):
        self._graph, self._user, self._on_node = model.graph, runtime.user, runtime.on_node
        all_kernels = runtime.is_compiled or runtime.options.get("kernels") == "all"
        layers = [("triton", triton_operators(all_kernels)), ("torch", OPERATORS)]
        if self._user is not None:
            layers.insert(0, (USER_KERNEL, self._user))
        self._interpreter = Interpreter(model, "cuda" if runtime.is_compiled else "cpu", layers)
        self._interpreter.on_cpu.update(runtime.nodes_on_cpu)
        self._interpreter.libraries = runtime.libraries

    def run(self, inputs: Arrays) -> dict[str, Value]:
        wanted = [value.name or "" for value in self._graph.outputs]
        found = {name: to_numpy(value) for name, value in self._steps(inputs) if name in wanted}
        stored = {v.name or "": stored_array(v.const_value) for v in self._graph.outputs if v.const_value is not None}
        known = {**stored, **inputs, **found}
        return {name: known[name] for name in wanted}

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        names = frozenset(name for node in self._graph for name in output_names(node) if name)
        return Tap(names, self._steps(inputs))

    def tap_on(self, device: str, inputs: Arrays, budget: int) -> Tap:
        return self.tap(inputs, budget)

    def _steps(self, inputs: Arrays) -> Iterator[tuple[str, torch.Tensor]]:
        steps = self._interpreter.steps(inputs)
        for node in self._graph:
            self._on_node(node.name or "")
            _, results = next(steps)
            yield from ((name, value) for name, value in zip(output_names(node), results, strict=True) if name)

    def placement(self) -> dict[str, str]:
        return dict(self._interpreter.ran_on)

    def misconduct(self) -> dict[str, str]:
        found, self._interpreter.misconduct = self._interpreter.misconduct, {}
        return found

    def idle_reason(self) -> str | None:
        ran = self._interpreter.layer_calls
        # A kernel whose nodes were moved to the CPU on request is not idle by mistake.
        moved = {node.op_type for node in self._graph if node.name in self._interpreter.on_cpu}
        unused = sorted({entry.op_type for entry in self._user or () if not ran[USER_KERNEL, entry.op_type]} - moved)
        if unused:
            return f"the given kernel for {', '.join(unused)} never ran: no node of the model called it"
        if all(label == FALLBACK for label, _ in ran):
            return "no node ran on triton: every one fell back to ONNX Runtime's CPU provider"
        return None
