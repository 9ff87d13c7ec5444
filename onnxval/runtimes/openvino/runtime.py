"""OpenVINO's options and arithmetic."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any, ClassVar

from onnxval.arithmetic import FORMATS, Arithmetic
from onnxval.errors import InputError, ProviderError
from onnxval.runtimes.base import Runtime
from onnxval.runtimes.session import Session
from onnxval.runtimes.simple import SimpleRuntime

if TYPE_CHECKING:
    from onnxval.load.model import Model

_HINT = "INFERENCE_PRECISION_HINT"
_CAPABILITIES = {"f32": "FP32", "f16": "FP16", "bf16": "BF16"}
# `import openvino` imports its model converter if it can, and that reports the import to Google Analytics.
_CONVERTER = "openvino.tools.ovc"


@functools.cache
def library() -> Any:
    """OpenVINO, without its telemetry."""
    is_hidden = sys.modules.setdefault(_CONVERTER, None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise ProviderError(f"OpenVINO cannot be imported ({error}): pip install openvino", "unavailable") from error
    finally:
        if is_hidden:
            del sys.modules[_CONVERTER]


@functools.cache
def core() -> Any:
    return library().Core()


class OpenVinoRuntime(SimpleRuntime):
    known_options: ClassVar = {"device": None, "threads": None}
    precisions = tuple(_CAPABILITIES)
    preloaded_modules = ("onnxval.runtimes.openvino.session",)

    @classmethod
    def checked_option(cls, name: str, key: str, value: str) -> str:
        if key == "threads" and not value.isdecimal():
            raise InputError(f"{name}:threads={value} is not a whole number")
        return value.upper() if key == "device" else super().checked_option(name, key, value)

    @property
    def device(self) -> str:
        return self.options.get("device", "CPU")

    @property
    def config(self) -> dict[str, str]:
        properties = {"precision": _HINT, "threads": "INFERENCE_NUM_THREADS"}
        return {name: self.options[key] for key, name in properties.items() if key in self.options}

    def start(self) -> None:
        devices = core().available_devices
        if not any(self.device in (each, each.partition(".")[0]) for each in devices):
            raise ProviderError(f"OpenVINO has no device {self.device} here, only {', '.join(devices)}", "unavailable")
        asked = self.options.get("precision")
        # It would take the hint, and compute in something else.
        if asked and _CAPABILITIES[asked] not in core().get_property(self.device, "OPTIMIZATION_CAPABILITIES"):
            raise InputError(f"{self}: this {self.device} cannot compute in {FORMATS[asked]}")
        self.default_precision = core().get_property(self.device, _HINT).get_type_name()

    def info(self) -> dict[str, str]:
        return {
            "device": core().get_property(self.device, "FULL_DEVICE_NAME").strip(),
            "precision": self.precision or "",
            "openvino": library().__version__.partition("-")[0],
        }

    def load(self, model: Model) -> Session:
        from onnxval.runtimes.openvino.session import OpenVinoSession

        return OpenVinoSession(model, self)

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        """It has no float64, and may quantize the float operands of a quantized region. Only a CPU sums in float32."""
        is_low = quantized or (self.precision == "f16" and self.device != "CPU")
        return [Arithmetic(storage=self.precision), *[Arithmetic(low_precision=True, storage=self.precision)] * is_low]

    def in_full_precision(self) -> Runtime | None:
        return None if self.precision == "f32" else self.with_options({"precision": "f32"})

    def session_code(self, model: str) -> str | None:
        return (
            f"compiled = ov.Core().compile_model({model!r}, {self.device!r}, {self.config!r})" if self.fuses else None
        )

    def reproducer(self) -> dict[str, Any]:
        if not self.fuses:
            return super().reproducer()
        config = self.config | ({_HINT: self.precision} if self.precision else {})
        return {"runner": "openvino", "device": self.device, "config": config}
