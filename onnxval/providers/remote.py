"""A provider that runs in a worker process, and starts a new one after a crash."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxval.errors import InputError, ProviderError
from onnxval.load.values import WEIGHTS_LOCK, Value
from onnxval.providers import process
from onnxval.providers.base import Arrays, Provider, ProviderSettings, Session, Tap
from onnxval.providers.ort.stored import StoredModel
from onnxval.providers.spec import ProviderSpec

if TYPE_CHECKING:
    from onnxval.load.model import Model


class RemoteProvider(Provider):
    def __init__(self, spec: ProviderSpec, settings: ProviderSettings):
        super().__init__(spec, settings)
        kernels = settings.kernels if spec.name == "triton" else None
        self._kernels = os.fspath(kernels) if isinstance(kernels, str | os.PathLike) else None
        self._libraries = [_existing(path, "custom operator library") for path in settings.custom_op_libraries]
        self._key = (self._kernels and _existing(self._kernels, "kernels file"), self._libraries)
        self._info: dict[str, str] | None = None
        self.sessions: set[RemoteSession] = set()
        self._ended = False
        self._lock = threading.Lock()
        # Started now, so that it imports its libraries while the caller reads the model.
        self._worker = process.acquire(spec.name, self._key)

    def info(self) -> dict[str, str]:
        self.worker()
        return dict(self._info or {})

    def load(self, model: Model, spec: ProviderSpec | None = None) -> Session:
        session = RemoteSession(self, model, spec or self.spec)
        self.sessions.add(session)
        return session

    def passes(self) -> list[str]:
        return list(self.worker().call("passes"))

    def worker(self) -> process.Worker:
        with self._lock:
            if self._ended:
                raise ProviderError(f"{self.label} has been closed", provider=self.label)
            if not self._worker.alive:
                self._worker.stop()
                self._worker, self._info = process.acquire(self.spec.name, self._key), None
        if self._info is None:
            with self.named_errors(self.spec):
                self._info = self._open()
        return self._worker

    def _open(self) -> dict[str, str]:
        """The timeout is for the user's code, not for importing ORT or torch."""
        info = self._worker.call("open", self.label, None, self._libraries, os.getcwd())
        if self._kernels is not None:
            arguments = (self.label, self._kernels, self._libraries, os.getcwd())
            self._worker.call("open", *arguments, timeout=self.settings.timeout)
        return dict(info)

    @contextlib.contextmanager
    def named_errors(self, spec: ProviderSpec) -> Iterator[None]:
        try:
            yield
        except ProviderError as error:
            if error.provider is not None:
                raise
            raise ProviderError(f"{spec}: {error}", error.kind, error.node, str(spec)) from None

    def close(self) -> None:
        if self._ended:
            return
        self._ended = True
        try:
            for session in list(self.sessions):
                session.close()
            self._worker.loaded_files = self._libraries + (self._worker.call("module_files") if self._kernels else [])
        except ProviderError:
            self._worker.stop()
        if self._worker.alive:
            process.release(self._worker)

    def abort(self) -> None:
        with self._lock:
            if not self._ended:
                self._ended = True
                self._worker.stop()


class RemoteSession(Session):
    def __init__(self, provider: RemoteProvider, model: Model, spec: ProviderSpec):
        self._provider, self._model, self._spec = provider, model, spec
        self._worker: process.Worker | None = None
        self._handle = -1
        self._copy: str | None = None
        try:
            with provider.named_errors(spec):
                self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> process.Worker:
        worker = self._provider.worker()
        if worker is not self._worker:
            with WEIGHTS_LOCK:
                path = self._model.path or self._save_copy(worker.scratch)
                source = vars(StoredModel.of(self._model, path)) if self._spec.is_ort else str(path)
            self._handle = worker.call("load", source, str(self._spec), timeout=self._provider.settings.timeout)
            self._worker = worker
        return worker

    def _save_copy(self, scratch: Path) -> Path:
        from onnxval.load.model import save_model  # Workers are started before onnx is imported.

        try:
            self._copy = tempfile.mkdtemp(dir=scratch)
            return save_model(self._model.onnx, Path(self._copy, "model.onnx"))
        except OSError as error:
            raise InputError(f"cannot write the model to {scratch}: {error.strerror} (TMPDIR moves it)") from error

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
        self._provider.sessions.discard(self)
        if self._copy is not None:
            shutil.rmtree(self._copy, ignore_errors=True)


def _existing(path: str, what: str) -> str:
    if not os.path.isfile(path):
        raise InputError(f"cannot read the {what} {path}: there is no such file")
    return os.path.abspath(path)
