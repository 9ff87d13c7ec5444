"""Seeded random values that suit each input: valid token ids, full masks, whole pixels."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxval.errors import InputError
from onnxval.load.fit import family, shape_text
from onnxval.load.images import image_axes
from onnxval.load.limits import check_size
from onnxval.load.model import Model, Value
from onnxval.load.shapes import check_names, complete_shapes, fed_inputs

_SEQUENCE_LENGTH = 2
_KEEPS_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_WORDS = ("cat", "dog", "bird", "car", "Person", "traffic light")


class RandomInputs:
    def __init__(
        self,
        model: Model,
        shapes: Mapping[str, tuple[int, ...]],
        ranges: Mapping[str, tuple[float, float]],
        seed: int,
    ):
        check_names(model, ranges, "--val-range")
        if seed < 0:
            raise InputError("--seed cannot be negative")
        self._inputs = fed_inputs(model)
        self._dtypes: dict[str, np.dtype[Any]] = {}
        for name, value in self._inputs.items():
            if not value.dtype:
                raise InputError(f"cannot make random values for {name!r}, which has no tensor type: give --inputs")
            self._dtypes[name] = value.dtype.numpy()
        self._shapes = complete_shapes(model, shapes)
        self._ranges = ranges
        self._seed = seed
        self.description = ", ".join(f"{name} {shape_text(shape)}" for name, shape in self._shapes.items())
        size = sum(math.prod(shape) * self._dtypes[name].itemsize for name, shape in self._shapes.items())
        check_size(f"the input {self.description}", size)

    def draw(self, iteration: int) -> dict[str, Value]:
        random = np.random.default_rng([self._seed, iteration])
        return {name: self._value(name, value.type, random) for name, value in self._inputs.items()}

    def _value(self, name: str, declared: ir.TypeProtocol | None, random: np.random.Generator) -> Value:
        if isinstance(declared, ir.OptionalType):
            return self._value(name, declared.elem_type, random)
        if isinstance(declared, ir.SequenceType):
            return [self._value(name, declared.elem_type, random) for _ in range(_SEQUENCE_LENGTH)]
        dtype, shape = self._dtypes[name], self._shapes[name]
        if family(dtype) == "string":
            return np.asarray(random.choice(_WORDS, shape)).astype(object)
        # A range given for all inputs is meant for the data, not for its mask or size.
        if name not in self._ranges and (fixed := companion(name, dtype, shape, self._image_size())) is not None:
            return fixed
        bounds = self._ranges.get(name, self._ranges.get(""))
        if family(dtype) in ("float", "complex"):
            return _floats(name, dtype, shape, bounds or (0, 1), random)
        return _integers(name, dtype, shape, bounds or _usual_range(self._inputs[name], dtype), random)

    def _image_size(self) -> tuple[int, int] | None:
        for shape in sorted(self._shapes.values(), key=math.prod, reverse=True):
            if axes := image_axes(shape):
                return shape[axes[1]], shape[axes[2]]
        return None


def companion(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], image_size: tuple[int, int] | None
) -> NDArray[Any] | None:
    """The neutral value of an input that, by its name, only describes another: a mask, positions, an image's size."""
    name = name.lower()
    if re.search(r"(attention|attn|pixel|input)_?mask", name) or (name == "mask" and family(dtype) == "int"):
        return np.ones(shape, dtype)
    if re.search(r"(token_type|segment)_?ids", name):
        return np.zeros(shape, dtype)
    if re.search(r"position_?ids", name) and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype, order="C")
    if image_size and shape[-1:] == (2,):
        if "scale_factor" in name:
            return np.ones(shape, dtype)
        # RT-DETR, D-FINE and DEIM multiply x, y by this pair. Everyone else puts the height first.
        if "orig_target_size" in name:
            return np.broadcast_to(image_size[::-1], shape).astype(dtype, order="C")
        if "size" in name or "shape" in name:
            return np.broadcast_to(image_size, shape).astype(dtype, order="C")
    return None


def _floats(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], bounds: tuple[float, float], random: np.random.Generator
) -> NDArray[Any]:
    low, high = bounds
    if max(-low, high) > float(ml_dtypes.finfo(dtype).max):
        raise InputError(f"--val-range [{low:g},{high:g}] is more than the {dtype.name} input {name!r} can hold")
    return np.asarray(random.uniform(low, high, shape)).astype(dtype)


def _integers(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], bounds: tuple[float, float], random: np.random.Generator
) -> NDArray[Any]:
    """Both ends are included, as in Polygraphy."""
    least, most = (0, 1) if dtype.kind == "b" else (int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max))
    low, high = max(math.ceil(bounds[0]), least), min(math.floor(bounds[1]), most)
    if low > high:
        raise InputError(f"--val-range [{bounds[0]:g},{bounds[1]:g}] holds no value of the {dtype.name} input {name!r}")
    drawn = dtype if dtype.kind in "iu" else np.dtype(np.int8)
    return np.asarray(random.integers(low, high, shape, drawn, endpoint=True)).astype(dtype, copy=False)


def _usual_range(value: ir.Value, dtype: np.dtype[Any]) -> tuple[float, float]:
    if rows := _rows_indexed(value):
        return 0, min(rows) - 1
    # Narrow integers are pixels or quantized data; of wider ones, only 0 and 1 are safe as an index or a count.
    return (-128, 255) if dtype.itemsize == 1 else (0, 1)


def _rows_indexed(source: ir.Value) -> list[int]:
    """The length of each table in which the value is looked up."""
    rows, pending = [], [source]
    while pending:
        for node, position in pending.pop().uses():
            if node.op_type in _KEEPS_VALUES and position == 0:
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and position == 1:
                rows.append(_length(node.inputs[0], node.attributes.get_int("axis", 0)))
            elif node.op_type == "EmbedLayerNormalization" and position == 0:
                rows.append(_length(node.inputs[2], 0))
    return [length for length in rows if length]


def _length(table: ir.Value | None, axis: int) -> int | None:
    while table is not None and (node := table.producer()) and node.op_type in ("Cast", "DequantizeLinear"):
        table = node.inputs[0]
    if table is None:
        return None
    constant = ir.convenience.get_const_tensor(table)
    shape = constant.shape if constant is not None else table.shape
    length = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return length if isinstance(length, int) and length > 0 else None
