"""What every launcher shares: argument checks, compile options and the size of a program."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl

Tables = TypeVar("Tables")

INTERPRETED: bool = triton.knobs.runtime.interpret

# Launch options that round every operation as a CPU does: no fused multiply-add, no flushed subnormals.
# Divide with tl.div_rn and take roots with tl.sqrt_rn as well: `/` and tl.sqrt are approximate.
EXACT: dict[str, Any] = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

# The interpreter's cost is mostly per operation, not per lane, so its programs are made this wide.
INTERPRETER_LANES = 1 << 16


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None = None,
    *,
    device: torch.device | None = None,
) -> None:
    """Reject a wrong type, shape or device. In `shape`, a string names an axis of any length."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(not isinstance(wanted, str) and wanted != got for wanted, got in zip(shape, tensor.shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    if not (tensor.is_cuda or (INTERPRETED and tensor.is_cpu)):
        raise ValueError(f"{name} is on {tensor.device}: move it to a CUDA device, or set TRITON_INTERPRET=1")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_indices(name: str, indices: torch.Tensor, length: int) -> None:
    """Reject an index outside [0, length). For indices on a GPU this waits for the device: see `fetch`."""
    if indices.numel():
        on_host = indices.cpu().numpy()
        for index in (on_host.min(), on_host.max()):
            if not 0 <= index < length:
                raise IndexError(f"{name} holds {index}, outside [0, {length})")


_copying_stream = functools.cache(lambda device: torch.cuda.Stream(device))


def fetch(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start a copy to the host, which later kernels do not wait for. The function returned does, and must be called."""
    if not tensor.is_cuda:
        return lambda: tensor
    stream = _copying_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with stream:
        copy = tensor.to("cpu", non_blocking=True)

    def wait() -> torch.Tensor:
        stream.synchronize()
        return copy

    return wait


def output(
    out: torch.Tensor | None, shape: Sequence[int], dtype: torch.dtype, *inputs: torch.Tensor | None
) -> torch.Tensor:
    """A new contiguous tensor on the first input's device, or `out` once it is known to be as good."""
    given = [tensor for tensor in inputs if tensor is not None]
    if out is None:
        return torch.empty(tuple(shape), dtype=dtype, device=given[0].device)
    check_tensor("out", out, (dtype,), shape, device=given[0].device)
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, not strided as {out.stride()}")
    if any(_overlap(out, tensor) for tensor in given):
        raise ValueError("out must not share memory with an input")
    return out


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from a tensor's first to its last, inclusive."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel()
    return 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    a_start, b_start = a.data_ptr(), b.data_ptr()
    return max(a_start, b_start) < min(a_start + span(a) * a.itemsize, b_start + span(b) * b.itemsize)


def launching(tensor: torch.Tensor) -> AbstractContextManager:
    """Wraps a launch: selects the tensor's GPU, or keeps the interpreter's NumPy quiet about NaN and masked lanes."""
    return np.errstate(all="ignore") if INTERPRETED else torch.accelerator.device_index(tensor.get_device())


def cached_on_device(size: int) -> Callable[[Callable[..., Tables]], Callable[..., Tables]]:
    """`lru_cache` for tables on a GPU. One that is used in a CUDA graph is kept for good: the graph has its address."""

    def decorate(function: Callable[..., Tables]) -> Callable[..., Tables]:
        recent, captured = functools.lru_cache(size)(function), dict[int, Tables]()

        @functools.wraps(function)
        def cached(*arguments: Hashable) -> Tables:
            tables = recent(*arguments)
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                captured[id(tables)] = tables
            return tables

        return cached

    return decorate


def cdiv(length: int, block: int) -> int:
    """Blocks needed to cover `length`. triton.cdiv costs microseconds, which count in a launch of fifty."""
    return -(-length // block)


def block_size(length: int, limit: int) -> int:
    """The power of two that covers `length`, or `limit` if that is smaller."""
    return min(1 << max(length - 1, 0).bit_length(), max(limit, 1))


def tile(rows: int, columns: int, on_gpu: tuple[int, int]) -> tuple[int, int]:
    """A program's share of rows × columns. Where columns are few, it takes more rows."""
    lanes = INTERPRETER_LANES if INTERPRETED else on_gpu[0] * on_gpu[1]
    width = block_size(columns, lanes // block_size(rows, 16) if INTERPRETED else on_gpu[1])
    return block_size(rows, lanes // width), width


def index_type(*extents: int) -> tl.dtype:
    """The type for offsets up to `extents`, with room for a last block's overhang.

    The interpreter checks every 32-bit operation for overflow, so there 64 bits are quicker.
    """
    return tl.int64 if INTERPRETED or max(extents) >= 2**31 - 2**20 else tl.int32
