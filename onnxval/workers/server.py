"""The process in which a provider runs, so that its crash or hang cannot take the others with it."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxval.audit.findings import Audit, Scope
from onnxval.environment import collect_rarely, collector_paused, reuse_freed_memory, start_gpu_meanwhile
from onnxval.errors import InputError, ProviderError
from onnxval.load.values import Value
from onnxval.runtimes import Arrays, Provider, Run, Runtime, Session, Side, parse_provider
from onnxval.runtimes.registry import runtime_class
from onnxval.workers.wire import CurrentNode, Wire, size_of

_SECONDS_BETWEEN_STEPS = 0.2
_BATCH_BYTES = 16 << 20
_BATCH_TENSORS = 256
_OUT_OF_MEMORY = ("bad_alloc", "bad allocation", "failed to allocate", "out of memory", "can't allocate", "memoryerror")


@dataclass
class _Loaded:
    session: Session
    runtime: Runtime
    path: str
    taps: int = 0
    # Only an audit needs the model itself.
    side: Side | None = None
    tensors: Iterator[tuple[str, Value]] = field(default_factory=lambda: iter(()))


class Server:
    """Each public method is a request that `remote.py` can make. `tell` sends word ahead of the answer."""

    def __init__(self, tell: Callable[[dict[str, Any]], None], on_node: Callable[[str], None]):
        self._tell, self._on_node = tell, on_node
        self._told = 0.0
        self._handles = itertools.count()
        self._provider: Provider
        self._loaded: dict[int, _Loaded] = {}

    def open(self, provider: str, kernels: str | None, libraries: list[str], folder: str) -> dict[str, str]:
        for handle in list(self._loaded):
            self.unload(handle)
        os.chdir(folder)
        # Cached bytecode misses an edit made within the same second, and would litter the user's folder.
        sys.dont_write_bytecode |= kernels is not None
        runtime = parse_provider(provider, kernels, libraries)
        runtime.on_node = self._on_node
        self._provider = Provider(runtime)
        self._provider.on_step = self._tell_step
        return self._provider.info()

    def _tell_step(self, done: int, total: int | None) -> None:
        if time.monotonic() - self._told > _SECONDS_BETWEEN_STEPS:
            self._told = time.monotonic()
            self._tell({"step": [done, total]})

    def expect_audits(self) -> None:
        start_gpu_meanwhile()

    def passes(self) -> list[str]:
        return self._provider.passes()

    def module_files(self) -> list[str]:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        return [file for file in files if isinstance(file, str) and os.path.isabs(file) and os.path.exists(file)]

    def load(self, packed: Any, path: str, options: dict[str, str]) -> int:
        handle, runtime = next(self._handles), self._provider.runtime.with_options(options)
        self._loaded[handle] = _Loaded(runtime.load_packed(packed), runtime, path)
        return handle

    def unload(self, handle: int) -> None:
        self._loaded.pop(handle).session.close()

    def run(self, handle: int, inputs: Arrays) -> dict[str, Value]:
        return self._loaded[handle].session.run(inputs)

    def placement(self, handle: int) -> dict[str, str]:
        return self._loaded[handle].session.placement()

    def misconduct(self, handle: int) -> dict[str, str]:
        return self._loaded[handle].session.misconduct()

    def idle_reason(self, handle: int) -> str | None:
        return self._loaded[handle].session.idle_reason()

    def audit(self, handle: int, inputs: Arrays, outputs: Arrays | None, scope: Scope) -> Audit:
        from onnxval.audit.side import audit
        from onnxval.load.model import load_model

        loaded = self._loaded[handle]
        loaded.side = loaded.side or Side(load_model(loaded.path), loaded.runtime)
        return audit(Run(loaded.side, self._provider, loaded.session, inputs, outputs), scope)

    def tap(self, handle: int, inputs: Arrays, budget: int, wanted: frozenset[str] | None) -> list[Any]:
        loaded = self._loaded[handle]
        tap = loaded.session.tap(inputs, budget) if wanted is None else loaded.session.tap_only(inputs, budget, wanted)
        loaded.tensors, loaded.taps = tap.tensors, loaded.taps + 1
        return [loaded.taps, tap.names, tap.loose, tap.widened, tap.notes, tap.fused]

    def pull(self, handle: int, tap: int, singly: bool) -> list[tuple[str, Value]]:
        """The next few tensors of the session's tap; none at its end, or once another has begun."""
        loaded = self._loaded.get(handle)
        if loaded is None or loaded.taps != tap:
            return []
        batch, size = [], 0
        for name, value in loaded.tensors:
            batch.append((name, value))
            size += size_of(value)
            if singly or size >= _BATCH_BYTES or len(batch) >= _BATCH_TENSORS:
                break
        return batch


def _describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, InputError):
        return {"error": str(error), "kind": "input", "node": None}
    known = isinstance(error, ProviderError)
    message = str(error) if known else f"{type(error).__name__}: {error}"
    if not known and os.environ.get("ONNXVAL_DEBUG"):
        traceback.print_exception(error)
    kind = "memory" if any(sign in message.lower() for sign in _OUT_OF_MEMORY) else getattr(error, "kind", "error")
    return {"error": message, "kind": kind, "node": getattr(error, "node", None)}


def _end_with_parent(parent: int, scratch: str) -> None:
    """A hung worker would never notice that its pipe has closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def serve(provider: str, scratch: str, shared: int | None = None) -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(), scratch), daemon=True).start()
    # Whatever a kernel prints must stay out of the replies.
    wire = Wire(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), shared)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    tempfile.tempdir = scratch
    collect_rarely()
    reuse_freed_memory()
    # If a library cannot be imported, `open` meets the same failure and explains it.
    with collector_paused(), contextlib.suppress(Exception):
        for module in runtime_class(provider).preloaded_modules:
            importlib.import_module(module)
    server = Server(wire.send, CurrentNode(scratch).set)
    try:
        while True:
            method, arguments = wire.receive()
            try:
                reply = {"result": getattr(server, method)(*arguments)}
            except Exception as error:
                reply = _describe(error)
            sys.stdout.flush()
            wire.send(reply)
            del reply, arguments
    except (EOFError, BrokenPipeError):
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
