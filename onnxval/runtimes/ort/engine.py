"""The calls into ONNX Runtime 1.17 and later, with the differences between its versions.

This file also runs as a script in another environment, for `python=PATH`. So it imports nothing but ONNX Runtime and
NumPy, and keeps to the syntax of Python 3.8. `foreign.py` is the other end of its pipes.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import onnxruntime as ort

EXTERNAL_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_RECORDS_PLACEMENT = "session.record_ep_graph_assignment_info"
_VERBOSE, _ERRORS, _FATAL_ONLY = 0, 3, 4


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


class Engine:
    """The ONNX Runtime of this process."""

    version = ort.__version__

    def providers(self) -> list[str]:
        return list(ort.get_available_providers())

    def check_library(self, path: str) -> None:
        ort.SessionOptions().register_custom_ops_library(path)

    def log_of(self, model: bytes, settings: dict[str, Any], loads_cuda: bool = False) -> list[str]:
        """What ORT prints while it loads the model, where alone it explains a provider that will not start."""
        ort.set_default_logger_severity(_ERRORS)
        # The caller meets any failure again.
        with _captured_output() as lines, contextlib.suppress(Exception):
            # Before 1.21, CUDA's libraries must be on the loader's path.
            if loads_cuda and hasattr(ort, "preload_dlls"):
                ort.preload_dlls()
            _create(model, settings)
        ort.set_default_logger_severity(_FATAL_ONLY)
        return lines

    def create(self, model: str | bytes, settings: dict[str, Any]) -> Any:
        """An InferenceSession. If its placement was to be recorded, `assigned` has each node with its provider."""
        if _RECORDS_PLACEMENT not in settings["config"]:
            return _create(model, settings)
        if hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
            session = _create(model, settings)
            parts = session.get_provider_graph_assignment_info()
            session.assigned = [(node.name, part.ep_name) for part in parts for node in part.get_nodes()]
        else:
            with _captured_output() as lines:
                session = _create(model, {**settings, "log_severity_level": _VERBOSE})
            session.assigned = logged_placement(lines)
        return session


def _create(model: str | bytes, settings: dict[str, Any]) -> Any:
    """A setting that is not taken out here is an attribute of SessionOptions."""
    settings, options = dict(settings), ort.SessionOptions()
    providers, disabled, config = [tuple(settings.pop("provider"))], settings.pop("disabled"), settings.pop("config")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, settings.pop("level"))
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    for library in settings.pop("libraries"):
        options.register_custom_ops_library(library)
    for name, value in settings.items():
        setattr(options, name, value)
    # An old version looks for the external data of a model in memory in the working folder.
    here, is_old = os.getcwd(), version_of(ort.__version__) < (1, 23) and isinstance(model, bytes)
    try:
        if is_old:
            os.chdir(config.get(EXTERNAL_DATA_FOLDER, here))
        session = ort.InferenceSession(
            model, options, providers=providers, disabled_optimizers=disabled, enable_fallback=False
        )
    finally:
        if is_old:
            os.chdir(here)
    session.disable_fallback()
    session._model_bytes = None  # Kept only for a fall-back.
    return session


def logged_placement(lines: list[str]) -> list[tuple[str, str]]:
    """Where all nodes are on one provider, the log names none, and the one name given is empty."""
    assigned, provider = [], ""
    for text in (line.partition("VerifyEachNodeIsAssignedToAnEp]")[2] for line in lines):
        heading, node = re.search(r"placed on \[(\w+)\]", text), re.fullmatch(r"\s+\S+ \((.*)\)", text)
        if heading:
            provider = heading[1]
            assigned += [("", provider)] * ("All nodes" in text)
        elif node and provider:
            assigned.append((node[1], provider))
    return assigned


@contextlib.contextmanager
def _captured_output() -> Iterator[list[str]]:
    """The list fills on exit."""
    lines: list[str] = []
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as file:
        for descriptor in saved:
            os.dup2(file.fileno(), descriptor)
        try:
            yield lines
        finally:
            sys.stdout.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            file.seek(0)
            lines += re.sub(r"\x1b\[[0-9;]*m", "", file.read().decode(errors="replace")).splitlines()


def run_options(free_memory: bool) -> Any:
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    if free_memory:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def send(pipe: IO[bytes], message: Any) -> None:
    """A line of JSON, then the bytes of the arrays and strings of bytes that it mentions."""
    contents: list[Any] = []

    def encode(value: Any) -> Any:
        if isinstance(value, dict):
            return {"items": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, (list, tuple)):
            return [encode(item) for item in value]
        if isinstance(value, bytes):
            contents.append(value)
            return {"bytes": len(value)}
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        if value.dtype.kind in "OU":
            return {"strings": [str(item) for item in value.flat], "shape": value.shape}
        contents.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return {"dtype": value.dtype.str, "shape": value.shape}

    pipe.write(json.dumps(encode(message)).encode() + b"\n")
    pipe.writelines(contents)
    pipe.flush()


def receive(pipe: Any) -> Any:
    """Raises EOFError if the other end has gone."""

    def fill(array: np.ndarray) -> np.ndarray:
        if pipe.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise EOFError
        return array

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "items" in value:
            return {key: decode(item) for key, item in value["items"]}
        if "bytes" in value:
            return fill(np.empty(value["bytes"], np.uint8)).tobytes()
        if "strings" in value:
            return np.array(value["strings"], object).reshape(value["shape"])
        return fill(np.empty(value["shape"], value["dtype"]))

    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return decode(json.loads(line))


class _Served(Engine):
    """Each public method is a request. Sessions go by number."""

    def __init__(self) -> None:
        self._sessions: dict[int, Any] = {}
        self._numbers = itertools.count()

    def hello(self) -> str:
        return self.version

    def open(self, model: str | bytes, settings: dict[str, Any]) -> dict[str, Any]:
        number = next(self._numbers)
        session = self._sessions[number] = self.create(model, settings)
        getters = ("get_inputs", "get_outputs", "get_overridable_initializers")
        described = {name: [(each.name, each.type) for each in getattr(session, name)()] for name in getters}
        assigned = getattr(session, "assigned", [])
        return {"number": number, "providers": session.get_providers(), "assigned": assigned, "values": described}

    def run(self, number: int, outputs: list[str], feeds: dict[str, Any], free_memory: bool) -> list[Any]:
        return list(self._sessions[number].run(outputs, feeds, run_options(free_memory)))

    def serve(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        while True:
            method, arguments, closed = receive(incoming)
            for number in closed:
                del self._sessions[number]
            try:
                reply = {"result": getattr(self, method)(*arguments)}
            except Exception as error:  # ORT's exceptions share no base class
                reply = {"error": str(error) or type(error).__name__}
            send(outgoing, reply)
            del reply, arguments


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        _Served().serve(sys.stdin.buffer, os.fdopen(int(sys.argv[1]), "wb"))
