"""A saved run as a runtime."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxval.arithmetic import Arithmetic, with_half_sums
from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, Value, output_names
from onnxval.load.recorded import RecordedSample, Recording
from onnxval.load.recording import open_recording
from onnxval.runtimes.base import Runtime
from onnxval.runtimes.registry import parse_provider
from onnxval.runtimes.session import Arrays, Session, Tap


class RecordedRuntime(Runtime):
    """It is written `recorded:PATH`, or `recorded:PATH:precision=f16` to say how the run was made."""

    can_rerun = False
    _recording: Recording | None = None

    @classmethod
    def parse_options(cls, name: str, text: str) -> dict[str, str]:
        if not text.strip():
            raise InputError("a recording needs its path: recorded:PATH")
        path, given, precision = text.strip().rpartition(":precision=")
        return (
            {"path": path, "precision": cls.checked_option(name, "precision", precision)}
            if given
            else {"path": precision}
        )

    def __str__(self) -> str:
        declared = f":precision={self.options['precision']}" if "precision" in self.options else ""
        return f"{self.name}:{self.options['path']}{declared}"

    def info(self) -> dict[str, str]:
        return {} if self._recording is None else {"recorded": self._recording.label, **self._recording.info}

    def load(self, model: Model) -> Session:
        if self._recording is not None:
            raise ProviderError(f"{self} cannot be run again", "unsupported", provider=str(self))
        self._recording = open_recording(self.options["path"], model)
        return RecordedSession(self._recording, model, str(self))

    def saved_inputs(self, model: Model) -> str | None:
        path = self.options["path"]
        return None if open_recording(path, model).samples[0].inputs() is None else path

    @property
    def executed_by(self) -> Runtime:
        # Only onnxval's own recordings say how they were run.
        recorded = self._recording.meta.get("provider") if self._recording is not None else None
        if not recorded:
            return self
        runtime = parse_provider(recorded, libraries=self.libraries)
        # A file from elsewhere must not choose a program to run here.
        runtime.options.pop("python", None)
        runtime.learn(self.info())
        return runtime

    @property
    def precision(self) -> str | None:
        recorded = self.executed_by
        if "precision" in self.options or recorded is self:
            return super().precision
        # The kernels that it may have been recorded with are not at hand.
        is_declared = not recorded.takes_kernels or recorded.options.keys() & {"precision", "tf32"}
        return recorded.precision if is_declared else None

    def reduced_arithmetic(self, quantized: bool, halves: bool) -> list[Arithmetic]:
        if declared := self.options.get("precision"):
            return with_half_sums(Arithmetic.of(declared), halves)
        if (recorded := self.executed_by) is not self:
            return recorded.reduced_arithmetic(quantized, halves)
        # Nothing is known of the settings behind another tool's recording.
        return [Arithmetic(tf32=True), *[Arithmetic(tf32=True, low_precision=True)] * halves]

    def reproducer(self) -> dict[str, Any]:
        script = self.executed_by.reproducer() if self.executed_by is not self else {}
        # Without the kernels that it may have been recorded with, onnxval could not run it again.
        return script if script.get("runner", "onnxval") != "onnxval" else {"runner": "saved"}


class RecordedSession(Session):
    """Samples are found by their inputs or, where those were not saved, taken in order."""

    def __init__(self, recording: Recording, model: Model, label: str):
        self._recording, self._label = recording, label
        self._order = [name for node in model.graph for name in output_names(node) if name]
        self._unread = iter(recording.samples)
        self._found: dict[bytes, RecordedSample] = {}

    def run(self, inputs: Arrays) -> dict[str, Value]:
        return self._sample(inputs).outputs()

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        sample, meta = self._sample(inputs), self._recording.meta
        names = frozenset(sample.tensor_names)
        tensors = ((name, sample.tensor(name)) for name in self._order if name in names)
        notes = meta.get("notes", []) if names else [f"{self._label} holds only final outputs: its nodes are unjudged"]
        loose, widened = frozenset(meta.get("loose", ())), frozenset(meta.get("widened", ()))
        return Tap(names, tensors, loose, widened, list(notes), meta.get("fused", []))

    def placement(self) -> dict[str, str]:
        return dict(self._recording.samples[0].placement)

    def misconduct(self) -> dict[str, str]:
        return dict(self._recording.meta.get("misconduct", {}))

    def idle_reason(self) -> str | None:
        return self._recording.meta.get("idle_reason")

    def _sample(self, inputs: Arrays) -> RecordedSample:
        key = _fingerprint(inputs)
        while key not in self._found:
            sample = next(self._unread, None)
            if sample is None:
                raise InputError(f"{self._label} holds no run on these inputs: give the inputs that it was made with")
            saved = sample.inputs()
            self._found[key if saved is None else _fingerprint(saved)] = sample
        return self._found[key]


def _fingerprint(value: Value) -> bytes:
    if isinstance(value, Mapping):
        value = [part for name in sorted(value) for part in (name, value[name])]
    if isinstance(value, list):
        content = b"".join(map(_fingerprint, value))
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "OUS":
        content = f"{value.dtype.name}{value.shape}".encode() + value.tobytes()
    else:
        content = repr(np.asarray(value).tolist()).encode()
    return hashlib.sha256(content).digest()
