"""Find where an ONNX model diverges between providers, and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxval.environment import quiet_onnxruntime
from onnxval.errors import InputError, OnnxvalError, ProviderError
from onnxval.report import Report

if TYPE_CHECKING:
    from onnxval import testing
    from onnxval.interpreter.user_kernels import kernel
    from onnxval.pipeline.api import compare
    from onnxval.pipeline.record import record
    from onnxval.reduction.api import reduce
    from onnxval.repairs.api import repair

__all__ = [
    "InputError",
    "OnnxvalError",
    "ProviderError",
    "Report",
    "compare",
    "kernel",
    "record",
    "reduce",
    "repair",
    "testing",
]

quiet_onnxruntime()

# Imported on first use, so that `--help` and the workers start quickly.
_HOMES = {
    "compare": "onnxval.pipeline.api",
    "kernel": "onnxval.interpreter.user_kernels",
    "record": "onnxval.pipeline.record",
    "reduce": "onnxval.reduction.api",
    "repair": "onnxval.repairs.api",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("onnxval.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxval' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
