"""Fourier transforms. A last axis of 1 or 2 holds real or complex numbers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnxval.ops.composite import Bounded, composite
from onnxval.ops.core.call import Call
from onnxval.ops.core.element_types import require
from onnxval.ops.core.geometry import positive_axis


def _units(length: int) -> float:
    """The error of each bin, in roundings of the signal's Euclidean norm plus the largest bin.

    Lengths other than powers of two go through Bluestein's chirp, whose phases grow with the length and are rounded.
    """
    is_power_of_two = length & (length - 1) == 0
    return 8 + 4 * math.log2(length) + (0 if is_power_of_two else 8 * length)


def _transformed(x: Bounded, axis: int, length: int, inverse: bool, onesided: bool) -> Bounded:
    require(x.value.numel() and length > 0, "a Fourier transform of nothing")
    is_complex = x.shape[-1] == 2
    signal = torch.view_as_complex(x.value.double().contiguous()) if is_complex else x.value[..., 0].double()
    if inverse and onesided:
        value = torch.fft.irfft(signal, length, axis)[..., None]
    else:
        value = torch.view_as_real((torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis).resolve_conj())
        value = value.narrow(axis, 0, length // 2 + 1) if onesided else value
    if x.call is None:
        return x.exact(value)
    read = x.moved(lambda x: x.narrow(axis, 0, min(length, x.shape[axis])))
    norm = torch.linalg.vector_norm(read.value, 2, (axis, -1), keepdim=True)
    # A one-sided spectrum stands for its mirror image too.
    gain = (1 + onesided) / length if inverse else 1
    size = norm * gain + value.abs().amax((axis, -1), keepdim=True)
    carried = read.bound.sum((axis, -1), keepdim=True) * gain
    return Bounded(value, size * x.call.units(_units(length), 1) + carried, x.call)


def dft(
    x: Bounded,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int = 20,
) -> Bounded:
    """`axis` is an attribute before opset 20."""
    dim = positive_axis((-2 if opset >= 20 else 1) if axis is None else int(axis), len(x.shape))
    whole = 2 * (x.shape[dim] - 1) if inverse and onesided else x.shape[dim]
    return _transformed(x, dim, whole if dft_length is None else int(dft_length), bool(inverse), bool(onesided))


def stft(
    signal: Bounded,
    frame_step: Tensor,
    window: Bounded | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Bounded:
    length = int(frame_length) if frame_length is not None else window.shape[0] if window else signal.shape[1]
    # ONNX Runtime also takes a real signal without the last axis.
    frames = signal.moved(lambda x: x.reshape(*x.shape[:2], -1).unfold(1, length, int(frame_step)).mT)
    return _transformed(frames * window[:, None] if window else frames, 2, length, False, bool(onesided))


def _complex_signal(call: Call) -> str | None:
    is_complex = call[0].held.shape[2:] == (2,)
    return "ONNX Runtime's STFT misreads a complex signal." if is_complex else None


OPS = [
    composite("DFT", dft, since=17, host=(1, 2)),
    composite("STFT", stft, since=17, host=(1, 3), departure=_complex_signal),
]
