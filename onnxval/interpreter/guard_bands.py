"""Memory that shows what a kernel did to it: a guard band at each end of a tensor, and poison in a fresh one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxval.numerics.convert import SIGNED_OF_SIZE

_UNINITIALISED = {
    *(getattr(torch, name) for name in ("empty", "empty_like", "empty_strided", "empty_permuted")),
    *(Tensor.new_empty, Tensor.new_empty_strided),
}
_INITIALISED = {
    *(getattr(torch, name + like) for name in ("zeros", "ones", "full") for like in ("", "_like")),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.clone, torch.clone),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A band takes the overrun of a block, or of a tile of this many rows.
_TILE_ROWS = 128
_NARROWEST_BAND, _WIDEST_BAND = 1 << 17, 1 << 23
# That of torch's CUDA allocator, so that Triton specialises on a pointer as it would without the band.
_ALIGNMENT = 512
# Markers are told apart by a number under this, which is what bfloat16 has room for in a signalling NaN.
_MARKERS = 64
POISON, OTHER_POISON = 37, 26
_BAND_MARKERS = [number for number in range(1, _MARKERS) if number not in (POISON, OTHER_POISON)]


@functools.cache
def _marker(dtype: torch.dtype, number: int) -> int:
    """The bits of an element. For floats they are a signalling NaN, which no arithmetic gives or leaves as it is."""
    if dtype in _FLOATS:
        return int(_bits(torch.tensor(torch.inf, dtype=dtype))) | number
    return int.from_bytes(bytes([_MARKERS + number]) * dtype.itemsize)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(SIGNED_OF_SIZE[tensor.element_size()])


def _can_guard(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.numel() > 0 and not tensor.is_complex()


def holds_poison(tensor: Tensor, poison: int) -> Tensor:
    """For each element, whether it has the poison's bits."""
    if not _can_guard(tensor):
        return torch.zeros_like(tensor, dtype=torch.bool)
    return _bits(tensor) == _marker(tensor.dtype, poison)


@dataclass(frozen=True)
class _Guarded:
    """`bands` are the elements before and after the memory at `address`, as integers that all equal `marker`."""

    address: int
    shape: list[int]
    bands: Tensor
    marker: int


class GuardedMemory(TorchFunctionMode):
    """Inside `with`, this thread's new tensors are guarded too, and uninitialised ones are filled with `poison`."""

    def __init__(self, poison: int):
        super().__init__()
        self._poison = poison
        self._guarded: list[_Guarded] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or not (func in _UNINITIALISED or func in _INITIALISED):
            return result
        # Triton's own tensors are not the kernel's, and its autotuner takes 256 MB for each configuration.
        is_tritons = sys._getframe(1).f_globals.get("__name__", "").startswith("triton.")
        if is_tritons or kwargs.get("out") is not None or kwargs.get("pin_memory") or not _can_guard(result):
            return result
        guarded = self._allocate_like(result)
        return guarded.copy_(result) if func in _INITIALISED else guarded

    def lend(self, value: Any) -> Any:
        """A contiguous, guarded copy. The original is read by other nodes, and may be mapped read-only."""
        if isinstance(value, list):
            return [self.lend(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        fresh = torch.empty_like(value, memory_format=torch.contiguous_format)
        return (self._allocate_like(fresh) if _can_guard(fresh) else fresh).copy_(value)

    def _allocate_like(self, model: Tensor) -> Tensor:
        size, width = model.untyped_storage().nbytes(), model.element_size()
        tile = _TILE_ROWS * width * (model.shape[-1] if model.ndim > 1 else 1)
        band = min(max(tile, _NARROWEST_BAND), _WIDEST_BAND) // _ALIGNMENT * _ALIGNMENT
        whole = torch.empty((size + 2 * band) // width, dtype=SIGNED_OF_SIZE[width], device=model.device)
        whole[band // width : -band // width] = _marker(model.dtype, self._poison)
        bands = whole.as_strided((2, band // width), ((band + size) // width, 1))
        # Each tensor has its own marker, or a copy from beyond one to beyond another would leave no trace.
        marker = _marker(model.dtype, _BAND_MARKERS[len(self._guarded) % len(_BAND_MARKERS)])
        # With a storage of its own, the tensor shows no sign of the bands.
        storage = whole.untyped_storage()[band : band + size]
        self._guarded.append(_Guarded(storage.data_ptr(), list(model.shape), bands.fill_(marker), marker))
        return model.new_empty(0).set_(storage, 0, model.shape, model.stride())

    def overruns(self, described: Sequence[tuple[str, Tensor]]) -> Iterator[str]:
        """Each write to a band, in words. `described` says what to call some of the tensors."""
        names = {tensor.untyped_storage().data_ptr(): name for name, tensor in reversed(described)}
        for each in self._guarded:
            counts = torch.count_nonzero(each.bands != each.marker, dim=1).tolist()
            name = names.get(each.address, f"a tensor of shape {each.shape} that it allocated")
            for count, side in zip(counts, ("before the start", "past the end"), strict=True):
                if count:
                    yield f"{count:,} {'element' if count == 1 else 'elements'} {side} of {name}"
