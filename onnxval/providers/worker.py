"""The process in which a provider runs, so that its crash or hang cannot take the others with it."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from onnxval.environment import collector_paused
from onnxval.errors import InputError, ProviderError
from onnxval.load.values import Value
from onnxval.providers.base import Arrays, Provider, ProviderSettings, Session
from onnxval.providers.local import import_libraries, local_provider
from onnxval.providers.ort.provider import OrtProvider
from onnxval.providers.ort.stored import StoredModel
from onnxval.providers.spec import parse_provider
from onnxval.providers.wire import Wire, size_of

_BATCH_BYTES = 4 << 20
_BATCH_TENSORS = 256
_OUT_OF_MEMORY = ("bad_alloc", "bad allocation", "failed to allocate", "out of memory", "can't allocate", "memoryerror")


class Server:
    """Each public method is a request that `remote.py` can make."""

    def __init__(self, on_node: Callable[[str], None]):
        self._on_node = on_node
        self._handles = itertools.count()
        self._provider: Provider | None = None
        self._sessions: dict[int, Session] = {}
        self._taps: dict[int, Iterator[tuple[str, Value]]] = {}

    def open(self, spec: str, kernels: str | None, libraries: list[str], folder: str) -> dict[str, str]:
        for handle in list(self._sessions):
            self.unload(handle)
        os.chdir(folder)
        # Cached bytecode misses an edit made within the same second, and would litter the user's folder.
        sys.dont_write_bytecode |= kernels is not None
        settings = ProviderSettings(kernels, tuple(libraries))
        self._provider = local_provider(parse_provider(spec), settings, self._on_node)
        return self._provider.info()

    def passes(self) -> list[str]:
        assert self._provider is not None
        return self._provider.passes()

    def module_files(self) -> list[str]:
        files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        return [file for file in files if isinstance(file, str) and os.path.isabs(file) and os.path.exists(file)]

    def load(self, source: Any, spec: str) -> int:
        """`source` is a path or, for ORT, the fields of a StoredModel."""
        assert self._provider is not None
        handle = next(self._handles)
        if isinstance(self._provider, OrtProvider):
            self._sessions[handle] = self._provider.load_stored(StoredModel(**source), parse_provider(spec))
        else:
            from onnxval.load.model import load_model

            self._sessions[handle] = self._provider.load(load_model(source), parse_provider(spec))
        return handle

    def unload(self, handle: int) -> None:
        self._taps.pop(handle, None)
        self._sessions.pop(handle).close()

    def run(self, handle: int, inputs: Arrays) -> dict[str, Value]:
        return self._sessions[handle].run(inputs)

    def placement(self, handle: int) -> dict[str, str]:
        return self._sessions[handle].placement()

    def idle_reason(self, handle: int) -> str | None:
        return self._sessions[handle].idle_reason()

    def tap(self, handle: int, inputs: Arrays, budget: int) -> list[list[str]]:
        tap = self._sessions[handle].tap(inputs, budget)
        self._taps[handle] = tap.tensors
        return [sorted(tap.names), sorted(tap.loose), sorted(tap.widened), tap.notes]

    def pull(self, handle: int, singly: bool) -> list[tuple[str, Value]]:
        """The next few tensors of the session's tap; none at its end."""
        batch, size = [], 0
        for name, value in self._taps[handle]:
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
    with collector_paused():
        import_libraries(provider)
    server = Server(lambda node: wire.send({"at": node}))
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
