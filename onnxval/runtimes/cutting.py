"""The session of a `SimpleRuntime`, which is handed the graph as it is, with more outputs, or a node at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from onnxval.errors import OnnxvalError, ProviderError
from onnxval.load.model_file import serialise
from onnxval.load.values import Value
from onnxval.runtimes.exposing import Compiled, ExposingSession
from onnxval.runtimes.outline import outline
from onnxval.runtimes.session import Arrays, Tap, as_array
from onnxval.runtimes.tensor_types import tensor_types
from onnxval.runtimes.windows import Windows, consumers_of

# Fusions nearly always start at one of these, so what they read is there to be seen.
_STARTS_A_KERNEL = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MaxPool", "AveragePool", "Resize", "Concat")
_FUSES_INTO_ITS_READER = ("Pad", "Transpose", "DequantizeLinear")


class CutSession(ExposingSession):
    def read(self) -> None:
        self._proto = serialise(self.model.onnx)
        onnx.load_external_data_for_model(self._proto, str(self.model.data_folder))
        self._types = tensor_types(outline(self.model), {})

    def compile(self, exposed: Sequence[str]) -> Compiled:
        model = onnx.ModelProto()
        model.CopyFrom(self._proto)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in exposed)
        return self._compiled(model)

    def _compiled(self, model: onnx.ModelProto) -> Compiled:
        for info in model.graph.output:
            if not info.HasField("type") and info.name in self._types and self._types[info.name].elem_type:
                info.type.tensor_type.CopyFrom(self._types[info.name])
        fed, names = [info.name for info in model.graph.input], [info.name for info in model.graph.output]
        singles = {
            info.name for info in model.graph.output if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        with _explained_errors():
            run = self.runtime.compile(model)

        def compiled(inputs: Arrays) -> dict[str, Value]:
            with _explained_errors():
                # Many runtimes work in place, and reuse their buffers.
                results = run({name: _copy(inputs[name]) for name in fed if name in inputs})
                named = results if isinstance(results, Mapping) else dict(zip(names, results, strict=True))
                if missing := [name for name in names if name not in named]:
                    raise ProviderError(f"it gave no output called {missing[0]!r}")
                return {name: _copy(as_array(named[name]), name in singles) for name in names}

        return compiled

    def choices(self, among: list[str]) -> Iterator[list[str]]:
        yield among
        graph = self._proto.graph
        readers = consumers_of(graph)
        fused = {name for node in graph.node if node.op_type in _FUSES_INTO_ITS_READER for name in node.output}
        yield [
            name
            for name in among
            if name not in fused and any(node.op_type in _STARTS_A_KERNEL for node in readers[name])
        ]

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        if budget:
            return super().tap(inputs, budget)
        self._fit(inputs)
        nodes = list(self._proto.graph.node)
        windows = Windows(self._proto, nodes, self._compiled)
        tensors = windows.run(list(windows.plan(inputs, {}, 0)), inputs, 0, self.runtime.on_node)
        return Tap(frozenset(name for node in nodes for name in node.output if name), tensors)


def _copy(value: Value, is_single: bool = False) -> Value:
    """A float32 tensor that comes back as float64 would be held to float64's allowance."""
    if is_single and isinstance(value, np.ndarray) and value.dtype == np.float64:
        return value.astype(np.float32)
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.array(value)


@contextlib.contextmanager
def _explained_errors() -> Iterator[None]:
    try:
        yield
    except OnnxvalError:
        raise
    except Exception as error:
        kind = "unsupported" if isinstance(error, NotImplementedError) else "error"
        raise ProviderError(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", kind) from error
