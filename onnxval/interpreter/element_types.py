"""Adapters that let one operator function serve the element types in which torch cannot, or should not, work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir
import torch

from onnxval.interpreter.tensors import SIGNED_OF_SIZE, TORCH_TYPES

Adapter: TypeAlias = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], tuple[Any, ...]]

HALF_TYPES = (torch.float16, torch.bfloat16)
FLOAT8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
WIDE_UNSIGNED_TYPES = (torch.uint16, torch.uint32, torch.uint64)
_WORKING_TYPES = dict.fromkeys(HALF_TYPES, torch.float32) | dict.fromkeys((torch.uint16, torch.uint32), torch.int64)


class Unsupported(Exception):
    """An operator function does not cover this case; the caller tries something else."""


def require(condition: object, case: str) -> None:
    if not condition:
        raise Unsupported(case)


def torch_type(onnx_type: int) -> torch.dtype:
    dtype = ir.DataType(onnx_type)
    require(dtype != ir.DataType.UNDEFINED and dtype.numpy() in TORCH_TYPES, f"the type {dtype.name}")
    return TORCH_TYPES[dtype.numpy()]


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Half-precision floats as float32, and uint16 and uint32 as int64."""
    return tensor.to(_WORKING_TYPES.get(tensor.dtype, tensor.dtype))


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Forbid TF32 in torch's CUDA matrix products, whatever the process has chosen."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def as_given(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The function handles every kind of value itself."""
    results = function(*inputs, **keywords)
    return tuple(results) if isinstance(results, tuple) else (results,)


def tensors_only(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The function takes torch tensors, and sequences of them, unconverted."""
    for value in inputs:
        for item in value if isinstance(value, list) else [value]:
            if item is not None and not isinstance(item, torch.Tensor):
                raise Unsupported(f"an input of type {getattr(item, 'dtype', type(item).__name__)}")
    return as_given(function, inputs, keywords)


def computed(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Arithmetic: work in the widened type, and round once to the type of the first input."""
    dtypes = [value.dtype for value in inputs if isinstance(value, torch.Tensor)]
    for dtype in dtypes:
        require(dtype not in (torch.uint64, *FLOAT8_TYPES) and not dtype.is_complex, f"arithmetic in {dtype}")
    with true_float32():
        results = tensors_only(function, [widen(x) if isinstance(x, torch.Tensor) else x for x in inputs], keywords)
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
    dtype = next((x.dtype for x in inputs if isinstance(x, torch.Tensor) and x.dtype in opaque), None)
    if dtype is None:
        return tensors_only(function, inputs, keywords)
    bits = [x.view(SIGNED_OF_SIZE[dtype.itemsize]) if getattr(x, "dtype", None) == dtype else x for x in inputs]
    return tuple(result.view(dtype) for result in tensors_only(function, bits, keywords))
