"""A saved run as a provider."""

from __future__ import annotations

import hashlib
import io

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, Value, output_names
from onnxval.load.recorded import RecordedSample, Recording
from onnxval.load.recording import open_recording
from onnxval.providers.base import Arrays, Provider, ProviderSettings, Session, Tap
from onnxval.providers.spec import ProviderSpec, parse_provider
from onnxval.providers.wire import Wire


class RecordedProvider(Provider):
    def __init__(self, spec: ProviderSpec, settings: ProviderSettings):
        super().__init__(spec, settings)
        self._recording: Recording | None = None

    @property
    def behaves_as(self) -> ProviderSpec:
        # Only onnxval's own recordings say how they were run.
        recorded = self._recording.meta.get("provider") if self._recording is not None else None
        return parse_provider(recorded) if recorded else self.spec

    def info(self) -> dict[str, str]:
        return {} if self._recording is None else {"recorded": self._recording.label, **self._recording.info}

    def load(self, model: Model, spec: ProviderSpec | None = None) -> Session:
        if self._recording is not None:
            raise ProviderError(f"{self.label} cannot be run again", "unsupported", provider=self.label)
        self._recording = open_recording(self.spec.options["path"], model)
        return RecordedSession(self._recording, model, self.label)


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
        return Tap(names, tensors, frozenset(meta.get("loose", ())), frozenset(meta.get("widened", ())), list(notes))

    def placement(self) -> dict[str, str]:
        return dict(self._recording.samples[0].placement)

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


def _fingerprint(inputs: Arrays) -> bytes:
    content = io.BytesIO()
    Wire(content, content, shared=None).send(sorted(inputs.items()))
    return hashlib.sha256(content.getbuffer()).digest()
