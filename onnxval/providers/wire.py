"""Messages between onnxval and its workers: a line of JSON, then the bytes of each array that it mentions."""

from __future__ import annotations

import json
from typing import IO, Any

import ml_dtypes
import numpy as np


def send(stream: IO[bytes], message: Any) -> None:
    buffers: list[np.ndarray] = []
    stream.write(json.dumps(_encode(message, buffers)).encode() + b"\n")
    for array in buffers:
        stream.write(_bytes_of(array))
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other end has gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return _decode(json.loads(line), stream)


def size_of(value: Any) -> int:
    return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _encode(value: Any, buffers: list[np.ndarray]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value, order="C")
        if array.dtype.kind in "OUS":
            texts = [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.flat]
            return {"strings": texts, "shape": array.shape}
        buffers.append(array)
        return {"dtype": array.dtype.name, "shape": array.shape}
    if isinstance(value, dict):
        return {"items": [[key, _encode(item, buffers)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode(item, buffers) for item in value]
    return value


def _decode(value: Any, stream: IO[bytes]) -> Any:
    if isinstance(value, list):
        return [_decode(item, stream) for item in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {key: _decode(item, stream) for key, item in value["items"]}
    if "strings" in value:
        return np.array(value["strings"], object).reshape(value["shape"])
    array = np.empty(value["shape"], getattr(ml_dtypes, value["dtype"], value["dtype"]))
    if array.size and stream.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
        raise EOFError
    return array
