"""The graph interpreter as a runtime, with Triton kernels and the user's laid over torch's."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar

from onnxval.errors import InputError, ProviderError
from onnxval.runtimes.base import Runtime
from onnxval.runtimes.session import Session

if TYPE_CHECKING:
    from onnxval.load.model import Model

# The option that says which of the user's kernels apply: all must run, those that fit, or those for single operators.
USER_OPTION = "user"

_OLDEST = (3, 6)


class TritonRuntime(Runtime):
    known_options: ClassVar = {"kernels": ("default", "all"), "cpu": None, USER_OPTION: ("all", "fitting", "operators")}
    # Not Triton itself: its import defines kernels, such as `tl.sum`, and so must wait for `start`.
    preloaded_modules = ("onnxval.runtimes.triton.session",)
    takes_kernels = True
    uses_torch = True

    @property
    def precision(self) -> str | None:
        """Its own kernels compute in float32. Only the user knows what theirs do."""
        return super().precision or ("f32" if self.kernels is None else None)

    def check(self, model: Model) -> None:
        super().check(model)
        if self.kernels is None and self.precision != "f32":
            raise InputError(f"{self}: its own kernels compute in float32; precision= describes those of --kernels")

    def __str__(self) -> str:
        """A part of a model is reported under the name of the side that it was cut from."""
        return ":".join([self.name, *(f"{key}={value}" for key, value in self.options.items() if key != USER_OPTION)])

    @property
    def needs_worker(self) -> bool:
        """Kernels that are given as functions exist only in the caller's process."""
        return self.kernels is None or self.kernel_file is not None

    def for_part(self) -> Runtime:
        return self if USER_OPTION in self.options else self.with_options({USER_OPTION: "fitting"})

    def for_operator_cases(self) -> Runtime:
        """A case's tensors may by chance have the names that a fused kernel gives."""
        return self.with_options({USER_OPTION: "operators"})

    def inside(self, outer: str) -> Runtime:
        return super().inside(outer).for_part()

    def start(self) -> None:
        if importlib.util.find_spec("triton") is None:
            remedy = "pip install triton" if sys.platform == "linux" else "it is published for Linux only"
            raise ProviderError(f"Triton is not installed: {remedy}", "unavailable")
        import torch

        from onnxval.interpreter.user_kernels import kernels_from

        if not torch.cuda.is_available():
            # Triton reads this when a kernel is defined, so before any kernel file is imported.
            os.environ["TRITON_INTERPRET"] = "1"
        self.is_compiled = os.environ.get("TRITON_INTERPRET") != "1"
        try:
            found = importlib.import_module("triton").__version__
        except ImportError as error:
            raise ProviderError(f"Triton cannot be imported ({error}): reinstall it", "unavailable") from error
        if tuple(map(int, found.split(".")[:2])) < _OLDEST:
            raise ProviderError(f"Triton {found} is too old: the kernels need 3.6, as in torch 2.10", "unavailable")
        self.user = None if self.kernels is None else kernels_from(self.kernels)

    def info(self) -> dict[str, str]:
        import torch

        return {
            "device": torch.cuda.get_device_name() if self.is_compiled else "CPU",
            "kernels": "compiled" if self.is_compiled else "interpreted",
            "triton": version("triton"),
            "torch": str(torch.__version__),
        }

    def load(self, model: Model) -> Session:
        from onnxval.runtimes.triton.session import TritonSession

        return TritonSession(model, self)

    def reproducer(self) -> dict[str, Any]:
        return super().reproducer() if self.needs_worker else {"runner": "saved"}
