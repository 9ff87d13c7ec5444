"""The `triton` provider: the graph interpreter, with Triton kernels and the user's laid over its table."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version

import torch

from onnxval.errors import InputError, ProviderError
from onnxval.interpreter.run import FALLBACK, Interpreter
from onnxval.interpreter.user_kernels import load_kernels, table_of
from onnxval.load.model import Model, Value, output_names
from onnxval.numerics.convert import stored_array, to_numpy
from onnxval.ops import OPERATORS, Table, triton_operators
from onnxval.providers.base import Arrays, Provider, ProviderSettings, Session, Tap
from onnxval.providers.spec import ProviderSpec

USER = "user"


class TritonProvider(Provider):
    def __init__(self, spec: ProviderSpec, settings: ProviderSettings, on_node: Callable[[str], None]):
        super().__init__(spec, settings)
        if importlib.util.find_spec("triton") is None:
            remedy = "pip install triton" if sys.platform == "linux" else "it is published for Linux only"
            raise ProviderError(f"Triton is not installed: {remedy}", "unavailable")
        self._on_node = on_node
        if not torch.cuda.is_available():
            # Triton reads this when a kernel is defined, so before any kernel file is imported.
            os.environ["TRITON_INTERPRET"] = "1"
        self._compiled = os.environ.get("TRITON_INTERPRET") != "1"
        try:
            triton_operators(all_kernels=True)
        except ImportError as error:
            raise ProviderError(f"Triton cannot be imported ({error}): reinstall it", "unavailable") from error
        kernels = settings.kernels
        self._user = table_of(kernels) if isinstance(kernels, Mapping) else load_kernels(kernels) if kernels else None

    def info(self) -> dict[str, str]:
        return {
            "device": torch.cuda.get_device_name() if self._compiled else "CPU",
            "kernels": "compiled" if self._compiled else "interpreted",
            "triton": version("triton"),
            "torch": str(torch.__version__),
        }

    def load(self, model: Model, spec: ProviderSpec | None = None) -> Session:
        spec = spec or self.spec
        all_kernels = self._compiled or spec.options.get("kernels") == "all"
        layers = [("triton", triton_operators(all_kernels)), ("torch", OPERATORS)]
        if self._user is not None:
            layers.insert(0, (USER, self._user))
        interpreter = Interpreter(model, "cuda" if self._compiled else "cpu", layers)
        names = {node.name for node in model.graph}
        if unknown := [name for name in spec.cpu_nodes if name not in names and "/" not in name]:
            raise InputError(f"{spec}: the model has no node called {unknown[0]!r}")
        interpreter.on_cpu.update(spec.cpu_nodes)
        interpreter.libraries = self.settings.custom_op_libraries
        return TritonSession(interpreter, self._user, self._on_node)


class TritonSession(Session):
    def __init__(self, interpreter: Interpreter, user: Table | None, on_node: Callable[[str], None]):
        self._interpreter, self._user, self._on_node = interpreter, user, on_node
        self._graph = interpreter.model.graph

    def run(self, inputs: Arrays) -> dict[str, Value]:
        wanted = [value.name or "" for value in self._graph.outputs]
        found = {name: to_numpy(value) for name, value in self._steps(inputs) if name in wanted}
        stored = {v.name or "": stored_array(v.const_value) for v in self._graph.outputs if v.const_value is not None}
        known = {**stored, **inputs, **found}
        return {name: known[name] for name in wanted}

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        names = frozenset(name for node in self._graph for name in output_names(node) if name)
        return Tap(names, ((name, to_numpy(value)) for name, value in self._steps(inputs)))

    def _steps(self, inputs: Arrays) -> Iterator[tuple[str, torch.Tensor]]:
        steps = self._interpreter.steps(inputs)
        for node in self._graph:
            self._on_node(node.name or "")
            _, results = next(steps)
            yield from ((name, value) for name, value in zip(output_names(node), results, strict=True) if name)

    def placement(self) -> dict[str, str]:
        return dict(self._interpreter.ran_on)

    def idle_reason(self) -> str | None:
        ran = self._interpreter.layer_calls
        # A kernel whose nodes were moved to the CPU on request is not idle by mistake.
        moved = {node.op_type for node in self._graph if node.name in self._interpreter.on_cpu}
        unused = sorted({entry.op_type for entry in self._user or () if not ran[USER, entry.op_type]} - moved)
        if unused:
            return f"the given kernel for {', '.join(unused)} never ran: no node of the model called it"
        if all(label == FALLBACK for label, _ in ran):
            return "no node ran on triton: every one fell back to ONNX Runtime's CPU provider"
        return None
