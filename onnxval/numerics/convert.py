"""Moving values between NumPy and torch. What torch cannot hold (strings, 4-bit types, maps) stays as it is."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from onnxval.load.values import WEIGHTS_LOCK, Value

Device: TypeAlias = "str | torch.device"

_NATIVE = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
# Both libraries know these, but exchange them only as bits.
_AS_BITS = {np.dtype(getattr(ml_dtypes, name)): getattr(torch, name) for name in _EXTENDED.split()}
TORCH_TYPES: dict[np.dtype[Any], torch.dtype] = {np.dtype(n): getattr(torch, n) for n in _NATIVE.split()} | _AS_BITS
NUMPY_TYPES = {torch_type: numpy_type for numpy_type, torch_type in TORCH_TYPES.items()}
_CANONICAL = {dtype: dtype for dtype in TORCH_TYPES}
SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A copy from a GPU into fresh memory is mostly page faults. torch keeps pinned memory for reuse, so not the largest.
_PINNED_BYTES = range(4 << 20, 256 << 20)


def to_torch(value: Value, device: Device = "cpu") -> Any:
    """On the CPU the result shares the array's memory, which may be read-only: never write to it."""
    if isinstance(value, torch.Tensor):
        # A copy from the host is staged at once or, if pinned, queued before any reuse. So it need not be waited for.
        return value.to(device, non_blocking=value.is_cpu)
    if isinstance(value, list):
        return [to_torch(item, device) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    if array.dtype not in TORCH_TYPES:
        return array
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if not array.flags.writeable:
        array = _writable_view(array)
    if array.dtype in _AS_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(TORCH_TYPES[array.dtype]).to(device)
    # NumPy has two names for some integer types, of which torch knows one.
    return torch.from_numpy(array.view(_CANONICAL[array.dtype])).to(device, non_blocking=True)


def _writable_view(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """torch warns of a read-only array, and silencing a warning is slow and not safe among threads."""
    bits = array.view(f"V{array.itemsize}")
    interface = bits.__array_interface__ | {"data": (bits.__array_interface__["data"][0], False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array)).view(array.dtype)


def to_numpy(value: Any) -> Value:
    """A C-contiguous array, which shares the memory of a contiguous CPU tensor."""
    if isinstance(value, list | tuple):
        return [to_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    tensor, dtype = value.detach(), NUMPY_TYPES[value.dtype]
    if dtype in _AS_BITS:
        tensor = tensor.view(SIGNED_OF_SIZE[dtype.itemsize])
    if tensor.is_cuda and tensor.nbytes in _PINNED_BYTES:
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return tensor.contiguous().cpu().numpy().view(dtype)


def stored_array(tensor: ir.TensorProtocol) -> np.ndarray[Any, Any]:
    """An initializer or tensor attribute as a Value: strings are `str` objects."""
    with WEIGHTS_LOCK:
        array = tensor.numpy()
    if tensor.dtype != ir.DataType.STRING:
        return array
    return np.array([bytes(text).decode(errors="replace") for text in array.flat], object).reshape(array.shape)


def numpy_type(value: Any) -> np.dtype[Any]:
    return NUMPY_TYPES[value.dtype] if isinstance(value, torch.Tensor) else value.dtype
