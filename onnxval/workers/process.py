"""Starting, calling and reusing worker processes."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxval.environment import HUGE_PAGES
from onnxval.errors import InputError, ProviderError
from onnxval.workers.wire import CurrentNode, Wire, shared_memory

_MOST_IDLE = 6
_PIPE_BYTES = 1 << 20
_READ_AT_START = ("ONNXVAL_", "CUDA_", "NVIDIA_", "ORT_", "TRITON_", "PYTHONPATH")


class Worker:
    def __init__(self, provider: str, key: object):
        self.key = key
        self.scratch = Path(tempfile.mkdtemp(prefix="onnxval-"))
        # The files of user code that it has loaded, and so would not read again.
        self.loaded_files: list[str] = []
        self._started = time.time()
        self._timed_out = False
        self._turn = threading.Lock()
        self._node = CurrentNode(self.scratch)
        shared = shared_memory()
        passed = [] if shared is None else [shared]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "onnxval.workers.server", provider, str(self.scratch), *map(str, passed)],
            pass_fds=passed,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=HUGE_PAGES | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pipesize=_PIPE_BYTES,
            start_new_session=True,  # Ctrl-C is for this process, which then stops its workers.
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._wire = Wire(self._process.stdout, self._process.stdin, shared)
        self.pid = self._process.pid
        _living.add(self)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def reusable(self) -> bool:
        try:
            return self.alive and all(os.stat(file).st_ctime < self._started for file in self.loaded_files)
        except OSError:
            return False

    def call(
        self,
        method: str,
        *arguments: Any,
        timeout: float | None = None,
        on_step: Callable[[int, int], None] | None = None,
    ) -> Any:
        """Before it answers, the worker may say how far an audit has come."""
        with self._turn:
            return self._call(method, arguments, timeout, on_step)

    def _call(
        self, method: str, arguments: tuple[Any, ...], timeout: float | None, on_step: Callable[[int, int], None] | None
    ) -> Any:
        watchdog = threading.Timer(timeout or 0, self._give_up)
        self._node.set("")
        try:
            if timeout:
                watchdog.start()
            self._wire.send([method, arguments])
            while "result" not in (reply := self._wire.receive()) and "error" not in reply:
                if on_step is not None:
                    on_step(*reply["step"])
        except (EOFError, OSError, ValueError):
            raise self._death(self._node.get(), timeout) from None
        except BaseException:
            self.stop()  # A message was cut short, so the pipe is of no further use.
            raise
        finally:
            watchdog.cancel()
        if "error" not in reply:
            return reply["result"]
        if reply["kind"] == "input":
            raise InputError(reply["error"])
        self.stop_if_spoiled(reply["error"])
        raise ProviderError(reply["error"], reply["kind"], reply["node"])

    def stop_if_spoiled(self, error: str) -> None:
        if any(sign in error for sign in ("CUDA error", "CUDA failure", "[CUDA]")):
            self.stop()  # Such an error sticks to the process.

    def kill(self) -> None:
        """With what it has started: a compiler that lived on would complain on the user's terminal."""
        if self.alive and hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def stop(self) -> None:
        """Safe from any thread: a call in progress ends with an error."""
        self.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()  # type: ignore[union-attr]
        shutil.rmtree(self.scratch, ignore_errors=True)
        _living.discard(self)

    def _give_up(self) -> None:
        self._timed_out = True
        self.kill()

    def _death(self, node: str | None, timeout: float | None) -> ProviderError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        code = self._process.returncode
        if self._timed_out and timeout:
            return ProviderError(f"gave no answer in {timeout:g} s and was stopped (--timeout)", "timeout", node)
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        if cause == "SIGKILL":
            return ProviderError("was killed (SIGKILL), most likely for lack of memory", "memory", node)
        return ProviderError(f"crashed ({cause})", "crash", node)


_living: set[Worker] = set()
_idle: list[Worker] = []
_lock = threading.Lock()


def acquire(provider: str, key: object) -> Worker:
    """An idle worker that was used with the same provider and key, or a new one: importing torch takes seconds."""
    key = (provider, key, sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_START)))
    with _lock:
        for worker in [worker for worker in reversed(_idle) if worker.key == key]:
            _idle.remove(worker)
            if worker.reusable:
                return worker
            worker.stop()
    return Worker(provider, key)


def release(worker: Worker) -> None:
    with _lock:
        _idle.append(worker)
        if len(_idle) > _MOST_IDLE:
            _idle.pop(0).stop()


@atexit.register
def stop_all() -> None:
    """A process that holds a GPU takes a while to end, so they all end at once."""
    workers = list(_living)
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.stop()


if hasattr(os, "register_at_fork"):
    # A forked child shares the pipes, and must neither use nor stop its parent's workers.
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_living.clear)
