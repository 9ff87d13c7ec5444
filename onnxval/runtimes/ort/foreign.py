"""The ONNX Runtime of another Python environment, behind the interface of the one in this process."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from types import SimpleNamespace
from typing import Any

from onnxval.errors import InputError, ProviderError
from onnxval.runtimes.ort import engine

# These would lead the other Python to this environment's packages.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME")


def find_python(given: str) -> str:
    """From an interpreter's path or name, or its environment's folder. A link is kept: it selects the environment."""
    path = os.path.expanduser(given)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    if found is None:
        raise InputError(f"python={given} is neither a Python interpreter nor the folder of an environment")
    return os.path.abspath(found)


class ForeignEngine(engine.Engine):
    def __init__(self, python: str):
        self._turn = threading.Lock()
        # The sessions that have been dropped here, and go with the next request.
        self.dropped: list[int] = []
        replies, theirs = os.pipe()
        self._replies, self._log = os.fdopen(replies, "rb"), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [python, engine.__file__, str(theirs)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs],
                env={name: value for name, value in os.environ.items() if name not in _NOT_INHERITED},
            )
        except OSError as error:
            raise InputError(f"cannot run {python}: {error.strerror}") from error
        finally:
            os.close(theirs)
        weakref.finalize(self, _stop, self._process, self._replies, self._log)
        try:
            self.version = self._ask("hello", [])
        except (EOFError, OSError):
            self._process.wait()
            self._log.seek(0)
            last = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])[:200]
            remedy = "that environment needs onnxruntime, and a NumPy that suits it"
            raise ProviderError(f"{python} cannot import ONNX Runtime ({last}): {remedy}", "unavailable") from None

    def _ask(self, method: str, arguments: list[Any]) -> Any:
        assert self._process.stdin is not None
        with self._turn:
            dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
            engine.send(self._process.stdin, [method, arguments, dropped])
            reply = engine.receive(self._replies)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._ask(method, list(arguments))
        except (EOFError, OSError):
            # A worker ends as its ONNX Runtime does, wherever that runs, and so is reported and replaced alike.
            code = self._process.wait()
            if code < 0:
                signal.raise_signal(-code)
            os._exit(abs(code))

    def providers(self) -> list[str]:
        return list(self.call("providers"))

    def check_library(self, path: str) -> None:
        self.call("check_library", path)

    def log_of(self, model: bytes, settings: dict[str, Any], loads_cuda: bool = False) -> list[str]:
        return list(self.call("log_of", model, settings, loads_cuda))

    def create(self, model: str | bytes, settings: dict[str, Any]) -> ForeignSession:
        return ForeignSession(self, **self.call("open", model, settings))


def _stop(process: subprocess.Popen[bytes], *files: Any) -> None:
    process.kill()
    process.communicate()
    for file in files:
        file.close()


class ForeignSession:
    """As much of an InferenceSession as is needed for tensors of NumPy's own types."""

    def __init__(self, owner: ForeignEngine, number: int, providers: list[str], assigned: Any, values: Any):
        self._owner, self._number, self._providers, self.assigned = owner, number, providers, assigned
        self._values = {key: [SimpleNamespace(name=n, type=t) for n, t in each] for key, each in values.items()}
        weakref.finalize(self, owner.dropped.append, number)

    def get_providers(self) -> list[str]:
        return self._providers

    def get_inputs(self) -> list[Any]:
        return self._values["get_inputs"]

    def get_outputs(self) -> list[Any]:
        return self._values["get_outputs"]

    def get_overridable_initializers(self) -> list[Any]:
        return self._values["get_overridable_initializers"]

    def run(self, outputs: list[str], feeds: dict[str, Any], free_memory: bool) -> list[Any]:
        return list(self._owner.call("run", self._number, outputs, feeds, free_memory))
