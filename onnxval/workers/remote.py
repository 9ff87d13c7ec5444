"""A provider that runs in a worker process, and starts a new one after a crash."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxval.audit.findings import Audit, Scope
from onnxval.errors import InputError, ProviderError
from onnxval.load.values import WEIGHTS_LOCK, Value
from onnxval.runtimes import Arrays, Provider, Runtime, Session, Tap
from onnxval.workers import process

if TYPE_CHECKING:
    from onnxval.load.model import Model

# External weights are written and read several times as fast.
_LARGEST_EMBEDDED = 32 << 20


class RemoteProvider(Provider):
    def __init__(self, runtime: Runtime, timeout: float | None):
        self.timeout = timeout
        self.sessions: set[RemoteSession] = set()
        self._info: dict[str, str] | None = None
        self._lock = threading.Lock()
        super().__init__(runtime)

    def _start(self) -> None:
        """Only the process, so that it imports its libraries while the caller reads the model."""
        file = self.runtime.kernel_file
        self._kernels = file and str(file)
        libraries = [_existing(path, "custom operator library") for path in self.runtime.libraries]
        self._key = (self._kernels and _existing(self._kernels, "kernels file"), libraries)
        self._worker = process.acquire(self.runtime.name, self._key)

    def info(self) -> dict[str, str]:
        self.worker()
        return dict(self._info or {})

    def load(self, model: Model, runtime: Runtime | None = None) -> Session:
        session = RemoteSession(self, model, runtime or self.runtime)
        self.sessions.add(session)
        return session

    def expect_audits(self) -> None:
        if self.timeout is None:
            with named_errors(self.runtime):
                self._worker.call("expect_audits")

    def passes(self) -> list[str]:
        return list(self.worker().call("passes"))

    def worker(self) -> process.Worker:
        with self._lock:
            self.require_open()
            if not self._worker.alive:
                self._worker.stop()
                self._worker, self._info = process.acquire(self.runtime.name, self._key), None
        if self._info is None:
            with named_errors(self.runtime):
                self._info = self._open()
        return self._worker

    def _open(self) -> dict[str, str]:
        """The timeout is for the user's code, not for importing ORT or torch."""
        info = self._worker.call("open", self.label, None, self.runtime.libraries, os.getcwd())
        if self._kernels is not None:
            self._worker.call(
                "open", self.label, self._kernels, self.runtime.libraries, os.getcwd(), timeout=self.timeout
            )
        self.runtime.learn(info)
        return dict(info)

    def close(self) -> None:
        if self._ended:
            return
        self._ended = True
        try:
            for session in list(self.sessions):
                session.close()
            imported = self._worker.call("module_files") if self._kernels else []
            self._worker.loaded_files = [*self.runtime.libraries, *imported]
        except ProviderError:
            self._worker.stop()
        if self._worker.alive:
            process.release(self._worker)

    def abort(self) -> None:
        with self._lock:
            if not self._ended:
                self._ended = True
                self._worker.stop()


@contextlib.contextmanager
def named_errors(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        if error.provider is not None:
            raise
        raise ProviderError(f"{runtime}: {error}", error.kind, error.node, str(runtime)) from None


class RemoteSession(Session):
    def __init__(self, provider: RemoteProvider, model: Model, runtime: Runtime):
        self._provider, self._model, self._runtime = provider, model, runtime
        self._worker: process.Worker | None = None
        self._handle = -1
        self._copy: str | None = None
        try:
            with named_errors(runtime):
                self._connect()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> process.Worker:
        worker = self._provider.worker()
        if worker is not self._worker:
            with WEIGHTS_LOCK:
                path = self._model.path or self._save_copy(worker.scratch)
                packed = self._runtime.pack(self._model, path)
            arguments = packed, str(path), self._runtime.options
            self._handle, self._worker = worker.call("load", *arguments, timeout=self._provider.timeout), worker
        return worker

    def _save_copy(self, scratch: Path) -> Path:
        from onnxval.load.model import save_model  # Workers are started before onnx is imported.

        try:
            self._copy = tempfile.mkdtemp(dir=scratch)
            return save_model(self._model.onnx, Path(self._copy, "model.onnx"), _LARGEST_EMBEDDED)
        except OSError as error:
            raise InputError(f"cannot write the model to {scratch}: {error.strerror} (TMPDIR moves it)") from error

    def _call(self, method: str, *arguments: Any) -> Any:
        with named_errors(self._runtime):
            worker, provider = self._connect(), self._provider
            return worker.call(method, self._handle, *arguments, timeout=provider.timeout, on_step=provider.on_step)

    def run(self, inputs: Arrays) -> dict[str, Value]:
        return dict(self._call("run", dict(inputs)))

    def placement(self) -> dict[str, str]:
        return dict(self._call("placement"))

    def misconduct(self) -> dict[str, str]:
        return dict(self._call("misconduct"))

    def idle_reason(self) -> str | None:
        return self._call("idle_reason")  # type: ignore[no-any-return]

    def audit(self, inputs: Arrays, outputs: Arrays | None, scope: Scope) -> Audit:
        """In the worker, which sends back figures and no tensors."""
        found: Audit = self._call("audit", dict(inputs), outputs and dict(outputs), scope)
        if found.failure is None or self._worker is None:
            return found
        self._worker.stop_if_spoiled(found.failure.message)
        return replace(found, failure=replace(found.failure, message=f"{self._runtime}: {found.failure.message}"))

    @property
    def has_timeout(self) -> bool:
        return self._provider.timeout is not None

    def tap(self, inputs: Arrays, budget: int) -> Tap:
        return self._tap(inputs, budget, None)

    def tap_only(self, inputs: Arrays, budget: int, wanted: Collection[str]) -> Tap:
        return self._tap(inputs, budget, frozenset(wanted))

    def _tap(self, inputs: Arrays, budget: int, wanted: frozenset[str] | None) -> Tap:
        number, names, *rest = self._call("tap", dict(inputs), budget, wanted)
        return Tap(names, self._pull(number, singly=budget == 0), *rest)

    def _pull(self, tap: int, singly: bool) -> Iterator[tuple[str, Value]]:
        """The next batch is fetched while the caller works on this one, unless a crash is to be pinned on a node."""
        with ThreadPoolExecutor(max_workers=1) as thread:
            batch = self._call("pull", tap, singly)
            while batch:
                ahead = None if singly else thread.submit(self._call, "pull", tap, singly)
                batch.reverse()
                while batch:
                    yield batch.pop()
                batch = self._call("pull", tap, singly) if ahead is None else ahead.result()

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
