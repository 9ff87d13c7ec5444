"""A provider that runs in a worker process, and starts a new one after a crash."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxval.errors import InputError, ProviderError
from onnxval.load.model import Model, Value, save_model
from onnxval.providers import process
from onnxval.providers.base import Arrays, Provider, ProviderSettings, Session, Tap
from onnxval.providers.spec import ProviderSpec


class RemoteProvider(Provider):
    def __init__(self, spec: ProviderSpec, settings: ProviderSettings):
        super().__init__(spec, settings)
        kernels = settings.kernels if spec.name == "triton" else None
        self._kernels = os.fspath(kernels) if isinstance(kernels, str | os.PathLike) else None
        self._key = (spec.name, self._kernels and _version_of(self._kernels))
        self._info: dict[str, str] | None = None
        # Started now, so that it imports its libraries while the caller reads the model.
        self._worker = process.acquire(self._key)

    def info(self) -> dict[str, str]:
        self.worker()
        return dict(self._info or {})

    def load(self, model: Model, spec: ProviderSpec | None = None) -> Session:
        return RemoteSession(self, model, spec or self.spec)

    def passes(self) -> list[str]:
        return list(self.worker().call("passes"))

    def worker(self) -> process.Worker:
        if not self._worker.alive:
            self._worker.stop()
            self._worker, self._info = process.acquire(self._key), None
        if self._info is None:
            libraries = self.settings.custom_op_libraries
            with self.named_errors(self.spec):
                self._info = self._worker.call("open", self.label, self._kernels, libraries, os.getcwd())
        return self._worker

    @contextlib.contextmanager
    def named_errors(self, spec: ProviderSpec) -> Iterator[None]:
        try:
            yield
        except ProviderError as error:
            if error.provider is not None:
                raise
            raise ProviderError(f"{spec}: {error}", error.kind, error.node, str(spec)) from None

    def close(self) -> None:
        if self._worker.alive and self._info is not None:
            with contextlib.suppress(ProviderError):
                self._worker.call("reset")
        if self._worker.alive:
            process.release(self._worker)

    def abort(self) -> None:
        self._worker.stop()


class RemoteSession(Session):
    def __init__(self, provider: RemoteProvider, model: Model, spec: ProviderSpec):
        self._provider, self._model, self._spec = provider, model, spec
        self._worker: process.Worker | None = None
        self._handle = -1
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        with provider.named_errors(spec):
            self._connect()

    def _connect(self) -> process.Worker:
        worker = self._provider.worker()
        if worker is not self._worker:
            path = self._model.path
            if path is None:
                self._copy = tempfile.TemporaryDirectory(dir=worker.scratch, ignore_cleanup_errors=True)
                path = save_model(self._model.onnx, Path(self._copy.name, "model.onnx"))
            self._handle = worker.call("load", str(path), str(self._spec), timeout=self._provider.settings.timeout)
            self._worker = worker
        return worker

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._provider.named_errors(self._spec):
            worker = self._connect()
            return worker.call(method, self._handle, *arguments, timeout=self._provider.settings.timeout)

    def run(self, inputs: Arrays) -> dict[str, Value]:
        return dict(self._call("run", dict(inputs)))

    def placement(self) -> dict[str, str]:
        return dict(self._call("placement"))

    def idle_reason(self) -> str | None:
        return self._call("idle_reason")

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        names, loose, widened, notes = self._call("tap", dict(inputs), budget)
        return Tap(frozenset(names), self._pull(singly=budget == 0), frozenset(loose), frozenset(widened), notes)

    def _pull(self, singly: bool) -> Iterator[tuple[str, Value]]:
        while batch := self._call("pull", singly):
            batch.reverse()
            while batch:
                yield tuple(batch.pop())

    def close(self) -> None:
        if self._worker is not None and self._worker.alive:
            with contextlib.suppress(ProviderError):
                self._worker.call("unload", self._handle)
        self._worker = None
        if self._copy is not None:
            self._copy.cleanup()


def _version_of(path: str) -> tuple[str, bytes]:
    try:
        return os.path.abspath(path), Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the kernels file {path}: {error.strerror}") from error
