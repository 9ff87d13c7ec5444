"""A model's fingerprint: its graph and weights, wherever and however they are stored."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxval.load.model import Model, input_names, output_names
from onnxval.load.values import WEIGHTS_LOCK

_CHUNK = 2**24


def model_hash(model: Model) -> str:
    """SHA-256 of what decides the results and their names. Doc strings, metadata and shape annotations do not count.

    Recordings store this, so it must not change within a format version.
    """
    functions = sorted(model.onnx.functions.items())
    with WEIGHTS_LOCK:
        description = [_graph(model.graph), [[key, _graph(function.graph)] for key, function in functions]]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


def _graph(graph: ir.Graph) -> list[Any]:
    return [
        [[value.name, int(value.dtype or 0)] for value in graph.inputs],
        [value.name for value in graph.outputs],
        [[name, _content(graph.initializers[name].const_value)] for name in sorted(graph.initializers)],
        [_node(node) for node in graph],
    ]


def _node(node: ir.Node) -> list[Any]:
    attributes = [[name, a.ref_attr_name, _content(a.value)] for name, a in sorted(node.attributes.items())]
    return [node.name, node.op_identifier(), node.version, input_names(node), output_names(node), attributes]


def _content(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return np.array(value, "<f4").tobytes().hex()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, ir.Graph):
        return _graph(value)
    if isinstance(value, ir.TypeAndShape):
        return _type(value.type)
    if value.dtype == ir.DataType.STRING:
        return [value.shape.numpy(), _content(value.numpy().ravel().tolist())]
    digest = hashlib.sha256()
    for chunk in _chunks(value):
        digest.update(chunk)
    return [int(value.dtype), value.shape.numpy(), digest.hexdigest()]


def _type(declared: ir.TypeProtocol | None) -> Any:
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return ["sequence" if isinstance(declared, ir.SequenceType) else "optional", _type(declared.elem_type)]
    return None if declared is None else int(declared.dtype or 0)


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK):
            yield file.read(min(_CHUNK, tensor.nbytes - start))
