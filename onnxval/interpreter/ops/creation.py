"""Constants, ranges and casts."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.interpreter.element_types import FLOAT8_TYPES, as_given, moved, require, tensors_only, torch_type, widen
from onnxval.interpreter.geometry import ints
from onnxval.interpreter.table import operator
from onnxval.interpreter.tensors import NUMPY_TYPES, Device, numpy_type, to_numpy, to_torch

_LITERALS = {"float": np.float32, "int": np.int64, "string": object}


@operator("Constant", types=as_given)
def constant(*, device: Device = "cpu", **attributes: Any) -> Any:
    ((name, value),) = attributes.items()
    if name != "value":
        kind = name.removeprefix("value_").removesuffix("s")
        require(kind in _LITERALS, f"Constant with {name}")
        value = np.array(value, _LITERALS[kind])
    return to_torch(value, device)


@operator("ConstantOfShape", since=9, host=(0,), types=tensors_only)
def constant_of_shape(shape: Tensor, *, value: Any = None, device: Device = "cpu") -> Tensor:
    fill = torch.zeros(1, dtype=torch.float32) if value is None else to_torch(value, "cpu")
    return moved(lambda x: x.to(device).reshape(()).expand(ints(shape)).contiguous(), [fill], {})[0]


@operator("EyeLike", since=9, types=tensors_only)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else torch_type(dtype))


@operator("Range", since=11, host=(0, 1, 2))
def make_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, device: Device = "cpu") -> Tensor:
    first, span, step = start.item(), limit.item() - start.item(), delta.item()
    count = math.ceil(span / step) if start.is_floating_point() else -(-span // step)
    indices = torch.arange(max(count, 0), dtype=torch.float64 if start.is_floating_point() else None, device=device)
    return (first + indices * step).to(start.dtype)


def plain_numbers(x: Any, device: Device) -> Tensor:
    """A tensor that torch can compute with: every type of 16 bits or fewer that it cannot fits float32 or int32."""
    if isinstance(x, Tensor):
        return x.float() if x.dtype in FLOAT8_TYPES else widen(x)
    require(isinstance(x, np.ndarray) and x.dtype.type.__module__ == "ml_dtypes", "strings where numbers are needed")
    return to_torch(x.astype(np.int32 if "int" in x.dtype.name else np.float32), device)


def to_float8(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    """By way of ml_dtypes, since what torch does on overflow depends on its version."""
    if saturate:
        largest = float(ml_dtypes.finfo(NUMPY_TYPES[dtype]).max)
        x = x.clamp(-largest, largest)
    return to_torch(to_numpy(x).astype(NUMPY_TYPES[dtype]), x.device)


@operator("Cast", since=6, types=as_given)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int = 24, device: Device = "cpu") -> Any:
    if ir.DataType(to).numpy() == numpy_type(x):
        return x
    dtype, numbers = torch_type(to), plain_numbers(x, device)
    if dtype in FLOAT8_TYPES:
        numbers = numbers if numbers.is_floating_point() else numbers.float()
        if opset < 24 and dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
            numbers = numbers.masked_fill(numbers.isinf(), math.nan)
        return to_float8(numbers, dtype, saturate)
    if numbers.is_floating_point() and dtype in (torch.uint8, torch.uint16, torch.uint32):
        numbers = numbers.long()  # undefined below zero: wrap on every device, as x86 does
    return numbers.to(dtype)


@operator("CastLike", since=15, types=as_given)
def cast_like(
    x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up", opset: int = 24, device: Device = "cpu"
) -> Any:
    return cast(x, to=ir.DataType.from_numpy(numpy_type(like)), saturate=saturate, opset=opset, device=device)
