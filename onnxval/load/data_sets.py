"""ONNX's `test_data_set_N` folders: one protobuf file for each input and expected output."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxval.errors import InputError
from onnxval.files import atomic_path
from onnxval.load.folders import entries, read_whole
from onnxval.load.model import Model, Value

Role = Literal["input", "output"]


def data_set_folders(folder: Path) -> list[Path]:
    """The folder itself if it is a data set, or else the data sets in it."""
    if data_files(folder, "input") or data_files(folder, "output"):
        return [folder]
    return [path for path in entries(folder) if re.fullmatch(r"test_data_set_\d+", path.name) and path.is_dir()]


def data_files(folder: Path, role: Role) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{role}_(\d+)\.pb", path.name), path) for path in entries(folder))
    return {int(match[1]): path for match, path in matches if match}


def read_values(files: Mapping[int, Path], model: Model, role: Role) -> dict[str, Value]:
    """Each file's value, under its own name where the model has that name, or else by its position."""
    declared = list(model.graph.inputs if role == "input" else model.graph.outputs)
    by_name = {value.name: value for value in declared}
    by_position = sorted(declared, key=lambda value: role == "input" and value.is_initializer())
    values: dict[str, Value] = {}
    for index, path in files.items():
        positional = by_position[index] if index < len(by_position) else None
        name, value = _read(path, positional.type if positional is not None else None)
        if name not in by_name:
            if positional is None:
                raise InputError(f"{path} has no place in {model.name}, which has {len(declared)} {role}(s)")
            name = positional.name or ""
        if name in values:
            raise InputError(f"{path} is the second file in its folder for the {role} {name!r}")
        values[name] = value
    return values


def write_test_data_set(
    folder: str | os.PathLike[str], inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> None:
    """Create `folder`, itself the `test_data_set_N`. Give the values in the model's order."""
    with atomic_path(folder) as staging:
        staging.mkdir()
        for role, values in (("input", inputs), ("output", outputs)):
            for index, (name, value) in enumerate(values.items()):
                (staging / f"{role}_{index}.pb").write_bytes(_to_proto(name, value).SerializeToString())


def _to_proto(name: str, value: Value) -> Any:
    if value is None:
        return numpy_helper.from_optional(None, name)
    if isinstance(value, list):
        return numpy_helper.from_list(value, name)
    if isinstance(value, dict):
        return numpy_helper.from_dict(value, name)
    return numpy_helper.from_array(np.asarray(value), name)


def _read(path: Path, declared: ir.TypeProtocol | None) -> tuple[str, Value]:
    content = read_whole(path)
    try:
        if isinstance(declared, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, _sequence(sequence, path)
        if isinstance(declared, ir.OptionalType):
            optional = onnx.OptionalProto.FromString(content)
            if optional.HasField("sequence_value"):
                return optional.name, _sequence(optional.sequence_value, path)
            return optional.name, _array(optional.tensor_value, path) if optional.HasField("tensor_value") else None
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, _array(tensor, path)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is truncated or is not an ONNX tensor: save it again") from error


def _sequence(sequence: onnx.SequenceProto, path: Path) -> list[Value]:
    if sequence.elem_type == onnx.SequenceProto.MAP:
        return [numpy_helper.to_dict(item) for item in sequence.map_values]
    if sequence.elem_type == onnx.SequenceProto.SEQUENCE:
        return [_sequence(item, path) for item in sequence.sequence_values]
    return [_array(tensor, path) for tensor in sequence.tensor_values]


def _array(tensor: onnx.TensorProto, path: Path) -> Value:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError(f"{path} keeps its values in another file: save it with the values inside")
    return numpy_helper.to_array(tensor)
