"""Any value as one safetensors file, with a JSON layout that says how its tensors make the value."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from onnxval.load.fit import family
from onnxval.load.model import Value

# The types that safetensors' NumPy interface holds in every version. Others are stored as their bytes.
_PLAIN = {"bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}


def encode(value: Value) -> tuple[Any, bytes]:
    tensors: dict[str, NDArray[Any]] = {}
    return _layout(value, tensors), safetensors.numpy.save(tensors)


def decode(layout: Any, content: bytes) -> Value:
    return _build(layout, safetensors.numpy.load(content))


def _layout(value: Value, tensors: dict[str, NDArray[Any]]) -> Any:
    def store(array: NDArray[Any]) -> str:
        key = str(len(tensors))
        tensors[key] = array
        return key

    if value is None:
        return None
    if isinstance(value, list | tuple):
        return {"sequence": [_layout(item, tensors) for item in value]}
    if isinstance(value, dict):
        return {"keys": _layout(np.array(list(value)), tensors), "values": _layout(list(value.values()), tensors)}
    if not hasattr(value, "shape"):
        return {"scalar": _layout(np.array(value), tensors)}
    # Another runtime's tensor, given to a RecordingWriter, need not be NumPy's.
    array = np.asarray(value)
    array = np.asarray(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")
    if family(array.dtype) == "string":
        texts = [item if isinstance(item, bytes) else str(item).encode(errors="surrogateescape") for item in array.flat]
        ends = np.cumsum([len(text) for text in texts], dtype=np.int64)
        return {"utf8": store(np.frombuffer(b"".join(texts), np.uint8)), "ends": store(ends), "shape": array.shape}
    if array.dtype.name in _PLAIN:
        return {"tensor": store(array)}
    return {"bytes": store(array.reshape(-1).view(np.uint8)), "dtype": array.dtype.name, "shape": array.shape}


def _build(layout: Any, tensors: Mapping[str, NDArray[Any]]) -> Value:
    if layout is None:
        return None
    if "sequence" in layout:
        return [_build(item, tensors) for item in layout["sequence"]]
    if "keys" in layout:
        return dict(zip(_build(layout["keys"], tensors).tolist(), _build(layout["values"], tensors), strict=True))
    if "scalar" in layout:
        return _build(layout["scalar"], tensors).item()
    if "utf8" in layout:
        content, bounds = tensors[layout["utf8"]].tobytes(), itertools.pairwise([0, *tensors[layout["ends"]]])
        texts = [content[start:end].decode(errors="surrogateescape") for start, end in bounds]
        return np.array(texts, dtype=object).reshape(layout["shape"])
    if "bytes" in layout:
        dtype = np.dtype(getattr(ml_dtypes, layout["dtype"], layout["dtype"]))
        return tensors[layout["bytes"]].view(dtype).reshape(layout["shape"])
    return tensors[layout["tensor"]]
