"""Messages between onnxval and its workers: a line of JSON, then the bytes of each array that it mentions.

Pipes are slow in sandboxed containers, so arrays go through shared memory as far as they fit in it.
"""

from __future__ import annotations

import dataclasses
import json
import mmap
import os
from collections.abc import Callable
from typing import IO, Any

import ml_dtypes
import numpy as np

from onnxval import report
from onnxval.audit import findings
from onnxval.runtimes.session import as_array

# Only the pages that a message has used take up memory.
_SHARED_BYTES = 128 << 20
_NAME_BYTES = 4096
# The only classes that a message can name, so that nothing like unpickling takes place.
_RECORDS = {
    name: kind for module in (report, findings) for name, kind in vars(module).items() if dataclasses.is_dataclass(kind)
}
_CONTAINERS = {"tuple": tuple, "frozenset": frozenset}


def shared_memory() -> int | None:
    """A descriptor for both ends of a Wire. None where the system has no such files, or a limit on their size."""
    if not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("onnxval")
    try:
        os.ftruncate(descriptor, _SHARED_BYTES)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


class CurrentNode:
    """The node that a worker is about to run, in a file that outlives its crash. A message for each would be slow."""

    def __init__(self, folder: str | os.PathLike[str]):
        with open(os.path.join(folder, "node"), "a+b") as file:
            file.truncate(_NAME_BYTES)
            self._area = mmap.mmap(file.fileno(), _NAME_BYTES)

    def set(self, name: str) -> None:
        text = name.encode()[: _NAME_BYTES - 1] + b"\0"
        self._area[: len(text)] = text

    def get(self) -> str | None:
        return self._area[: self._area.find(b"\0", 0)].decode(errors="replace") or None


class Wire:
    """The two ends take turns, and a receiver copies the arrays out, so one area serves every message.

    It takes over the descriptor `shared`.
    """

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], shared: int | None):
        self._incoming, self._outgoing = incoming, outgoing
        self._area = np.frombuffer(bytearray() if shared is None else mmap.mmap(shared, _SHARED_BYTES), np.uint8)
        if shared is not None:
            os.close(shared)

    def send(self, message: Any) -> None:
        piped: list[np.ndarray] = []
        used = 0

        def place(array: np.ndarray) -> int | None:
            nonlocal used
            if used + array.nbytes > self._area.size:
                piped.append(array)
                return None
            offset, used = used, used + array.nbytes
            self._area[offset : offset + array.nbytes] = _bytes_of(array)
            return offset

        self._outgoing.write(json.dumps(_encode(message, place)).encode() + b"\n")
        for array in piped:
            self._outgoing.write(_bytes_of(array).data)
        self._outgoing.flush()

    def receive(self) -> Any:
        """Raises EOFError if the other end has gone."""
        line = self._incoming.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return self._decode(json.loads(line))

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "items" in value:
            return {key: self._decode(item) for key, item in value["items"]}
        if "record" in value:
            return _RECORDS[value["record"]](*self._decode(value["fields"]))  # type: ignore[operator]
        if "container" in value:
            return _CONTAINERS[value["container"]](self._decode(value["members"]))
        if "strings" in value:
            return np.array(value["strings"], object).reshape(value["shape"])
        array, offset = np.empty(value["shape"], getattr(ml_dtypes, value["dtype"], value["dtype"])), value["offset"]
        if offset is not None:
            _bytes_of(array)[:] = self._area[offset : offset + array.nbytes]
        elif self._incoming.readinto(_bytes_of(array).data) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array


def size_of(value: Any) -> int:
    return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _encode(value: Any, place: Callable[[np.ndarray], int | None]) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list):
        return [_encode(item, place) for item in value]
    value = as_array(value)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value, order="C")
        if array.dtype.kind in "OUS":
            texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
            return {"strings": texts, "shape": array.shape}
        return {"dtype": array.dtype.name, "shape": array.shape, "offset": place(array)}
    if isinstance(value, dict):
        return {"items": [[key, _encode(item, place)] for key, item in value.items()]}
    if isinstance(value, tuple | frozenset):
        return {"container": type(value).__name__, "members": _encode(list(value), place)}
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, name) for name in value.__dataclass_fields__]
        return {"record": type(value).__name__, "fields": _encode(fields, place)}
    return value
