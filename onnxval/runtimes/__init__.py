"""The things that run a model. All that onnxval knows of one runtime is in its module; none knows of tolerances."""

from onnxval.runtimes.base import Edit, Kernels, Runtime, Side, Workaround
from onnxval.runtimes.provider import Provider, Run
from onnxval.runtimes.registry import parse_provider, parse_providers
from onnxval.runtimes.session import Arrays, Session, Tap
from onnxval.runtimes.simple import SimpleRuntime

__all__ = [
    "Arrays",
    "Edit",
    "Kernels",
    "Provider",
    "Run",
    "Runtime",
    "Session",
    "Side",
    "SimpleRuntime",
    "Tap",
    "Workaround",
    "parse_provider",
    "parse_providers",
]
