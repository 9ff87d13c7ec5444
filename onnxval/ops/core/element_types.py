"""Adapters that let one operator function serve the element types in which torch cannot, or should not, work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxval.numerics.convert import NUMPY_TYPES, SIGNED_OF_SIZE, TORCH_TYPES, Device, to_numpy, to_torch

Adapter: TypeAlias = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], tuple[Any, ...]]
FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
WIDE_UNSIGNED_TYPES = (torch.uint16, torch.uint32, torch.uint64)
_WORKING_TYPES = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.uint16, torch.uint32), torch.int64),
}


class Unsupported(Exception):
    """An operator function does not cover this case; the caller tries something else."""


def require(condition: object, case: str) -> None:
    if not condition:
        raise Unsupported(case)


def torch_type(onnx_type: int) -> torch.dtype:
    dtype = ir.DataType(onnx_type)
    require(dtype != ir.DataType.UNDEFINED and dtype.numpy() in TORCH_TYPES, f"the type {dtype.name}")
    return TORCH_TYPES[dtype.numpy()]


def widen(tensor: Tensor) -> Tensor:
    """Half-precision floats as float32, and uint16 and uint32 as int64."""
    return tensor.to(_WORKING_TYPES.get(tensor.dtype, tensor.dtype))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Forbid TF32 in torch's CUDA matrix products, whatever the process has chosen."""
    matmul = torch.backends.cuda.matmul
    # torch 2.9 replaced the switch, and objects if both are used.
    switch, off = ("fp32_precision", "ieee") if hasattr(matmul, "fp32_precision") else ("allow_tf32", False)
    before = getattr(matmul, switch)
    setattr(matmul, switch, off)
    try:
        yield
    finally:
        setattr(matmul, switch, before)


def as_given(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The function handles every kind of value itself."""
    results = function(*inputs, **keywords)
    return tuple(results) if isinstance(results, tuple) else (results,)


def tensors_only(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The function takes torch tensors, and sequences of them, unconverted."""
    for value in inputs:
        for item in value if isinstance(value, list) else [value]:
            if item is not None and not isinstance(item, Tensor):
                raise Unsupported(f"an input of type {getattr(item, 'dtype', type(item).__name__)}")
    return as_given(function, inputs, keywords)


def _is_plain(tensor: Tensor) -> bool:
    """Whether torch computes on it as it is, with no TF32 to guard against."""
    return tensor.dtype in (torch.float64, torch.int64) or (tensor.dtype == torch.float32 and tensor.is_cpu)


def computed(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Arithmetic: work in the widened type, and round once to the type of the first input."""
    if all(value is None or (type(value) is Tensor and _is_plain(value)) for value in inputs):
        return as_given(function, inputs, keywords)
    dtypes = [value.dtype for value in inputs if isinstance(value, Tensor)]
    for dtype in dtypes:
        require(dtype not in (torch.uint64, *FLOAT8_TYPES) and not dtype.is_complex, f"arithmetic in {dtype}")
    with true_float32():
        results = tensors_only(function, [widen(x) if isinstance(x, Tensor) else x for x in inputs], keywords)
    if not dtypes or dtypes[0] not in _WORKING_TYPES:
        return results
    return tuple(x.to(dtypes[0]) if x is not None and x.dtype == _WORKING_TYPES[dtypes[0]] else x for x in results)


def indexed(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """As `computed`, for operators that return int64 indices, which must not be taken for widened unsigned values."""
    require(getattr(inputs[0], "dtype", None) not in WIDE_UNSIGNED_TYPES, "indices into unsigned values")
    return computed(function, inputs, keywords)


def moved(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Data movement: types for which torch has few kernels travel as signed integers of their size."""
    opaque = (*FLOAT8_TYPES, *WIDE_UNSIGNED_TYPES)
    dtype = next((x.dtype for x in inputs if isinstance(x, Tensor) and x.dtype in opaque), None)
    if dtype is None:
        return tensors_only(function, inputs, keywords)
    bits = [x.view(SIGNED_OF_SIZE[dtype.itemsize]) if getattr(x, "dtype", None) == dtype else x for x in inputs]
    return tuple(result.view(dtype) for result in tensors_only(function, bits, keywords))


def covering(*dtypes: torch.dtype, inputs: slice = slice(1)) -> Adapter:
    """For a Triton kernel: refuse the node unless those inputs have these types and the launcher has the case."""

    def adapter(function: Callable[..., Any], values: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        for value in values[inputs]:
            require(value is None or getattr(value, "dtype", None) in dtypes, "this element type in Triton")
        try:
            return tensors_only(function, values, keywords)
        except NotImplementedError as error:
            raise Unsupported(str(error)) from error

    return adapter


TRITON_FLOATS = (torch.float32, torch.float16)
all_floats = covering(*TRITON_FLOATS, inputs=slice(None))
first_float = covering(*TRITON_FLOATS)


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
