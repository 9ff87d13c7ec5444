"""The base of a runtime that can only compile a model and run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from onnxval.load.values import Value
from onnxval.runtimes.base import Kernels, Runtime
from onnxval.runtimes.session import Arrays, Session

if TYPE_CHECKING:
    import onnx

    from onnxval.load.model import Model

RunModel: TypeAlias = "Callable[[Arrays], Mapping[str, Value] | Sequence[Value]]"


class SimpleRuntime(Runtime):
    """A subclass needs only `compile`. Its nodes are judged by cutting the graph open, with more outputs.

    Its option `fuse=off` makes every tensor an output, so that no two nodes can be fused.
    """

    preloaded_modules = ("onnxval.runtimes.cutting",)

    def __init__(
        self, name: str, options: Mapping[str, str], kernels: Kernels = None, libraries: Sequence[str] = ()
    ) -> None:
        # A user may build one by hand, with options that no parser has seen.
        checked = {key: self.checked_option(name, key, str(value)) for key, value in options.items()}
        super().__init__(name, checked, kernels, libraries)

    def compile(self, model: onnx.ModelProto) -> RunModel:
        """A function from the inputs, by name, to the outputs, by name or in order.

        Raise NotImplementedError for a model that the runtime does not support.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method compile")

    @classmethod
    def all_options(cls) -> Mapping[str, tuple[str, ...] | None]:
        return {**cls.known_options, "fuse": ("on", "off")}

    @property
    def needs_worker(self) -> bool:
        """A worker finds its runtime by name, so a class that is not registered runs in the caller's process."""
        from onnxval.runtimes.registry import registered_class

        return registered_class(self.name) is type(self)

    @property
    def fuses(self) -> bool:
        return self.options.get("fuse") != "off"

    def unoptimized(self) -> Runtime | None:
        return self.with_options({"fuse": "off"}) if self.fuses else None

    def load(self, model: Model) -> Session:
        from onnxval.runtimes.cutting import CutSession

        return CutSession(model, self)
