"""The `reference` provider: onnx.reference, which has bugs of its own and is judged like any other."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnxval.errors import ProviderError
from onnxval.load.model import Model, Value
from onnxval.load.model_file import serialise
from onnxval.runtimes.base import Runtime
from onnxval.runtimes.outline import outline
from onnxval.runtimes.session import Arrays, Session, Tap
from onnxval.runtimes.tensor_types import tensor_sizes, tensor_types
from onnxval.runtimes.windows import RunWindow, Windows


class ReferenceRuntime(Runtime):
    precisions = ("f32",)

    def info(self) -> dict[str, str]:
        return {"device": "CPU", "onnx": onnx.__version__, "numpy": np.__version__}

    def load(self, model: Model) -> Session:
        return ReferenceSession(model, self.on_node)

    def reproducer(self) -> dict[str, Any]:
        return {"runner": "reference"}


class ReferenceSession(Session):
    def __init__(self, model: Model, on_node: Callable[[str], None]):
        self._on_node = on_node
        self._outline = outline(model)
        self._proto = serialise(model.onnx)
        onnx.load_external_data_for_model(self._proto, str(model.data_folder))
        self._whole = evaluator(self._proto)
        self._windows = Windows(self._proto, list(self._proto.graph.node), evaluator)

    def run(self, inputs: Arrays) -> dict[str, Value]:
        return self._whole(inputs)

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        names = frozenset(name for node in self._proto.graph.node for name in node.output if name)
        sizes = tensor_sizes(tensor_types(self._outline, inputs))
        return Tap(
            names, self._windows.run(list(self._windows.plan(inputs, sizes, budget)), inputs, budget, self._on_node)
        )

    def placement(self) -> dict[str, str]:
        return {node.name: "reference" for node in self._proto.graph.node}


def evaluator(model: onnx.ModelProto) -> RunWindow:
    from onnx.reference import ReferenceEvaluator  # It takes long to import, and only the worker needs it.

    try:
        session = ReferenceEvaluator(model)
    except Exception as error:
        raise _failure(error) from error

    def run(inputs: Arrays) -> dict[str, Value]:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                results = session.run(None, dict(inputs))
        except Exception as error:
            raise _failure(error) from error
        return dict(zip(session.output_names, results, strict=True))

    return run


def _failure(error: Exception) -> ProviderError:
    missing = isinstance(error, NotImplementedError) or type(error).__name__ == "RuntimeImplementationError"
    message = str(error).strip().partition("\n")[0][:300]
    return ProviderError(f"{type(error).__name__}: {message}", "unsupported" if missing else "error")
