"""Matrix products and convolutions.

Convolutions are built from matrix products. torch's own are slow in float64 and unfold whole images there, and cuDNN
may choose Winograd or FFT algorithms, whose errors are not those of a sum of products.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnxval.interpreter.element_types import require
from onnxval.interpreter.geometry import Window, along, pad_ends, transposed_window, window
from onnxval.interpreter.table import operator


def chunk_elements(x: Tensor) -> int:
    """The size of temporaries: within the last cache on a CPU, and large enough to fill a GPU."""
    return 1 << (25 if x.is_cuda else 20)


def _contract(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    first = operands[0]
    if first.is_floating_point():
        return function(*operands)
    # CUDA has no integer matrix product.
    return function(*(operand.cpu() for operand in operands)).to(first.device, first.dtype)


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _contract(torch.matmul, a, b)


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return _contract(lambda *tensors: torch.einsum(equation.replace(" ", ""), *tensors), *operands)


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.ndim == 2, "Gemm of a vector or of a batch")
    require(a.is_floating_point() or alpha == beta == 1, "Gemm of integers with alpha or beta")
    y = matmul(a.T if transA else a, b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    return y if c is None or beta == 0 else y + (c if beta == 1 else beta * c)


@operator("Det", since=11)
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


def _check_weights(x: Tensor, w: Tensor, channels: int, kernel_shape: Sequence[int] | None) -> None:
    if x.ndim != w.ndim or x.shape[1] != channels or list(kernel_shape or w.shape[2:]) != list(w.shape[2:]):
        raise ValueError(f"weights of shape {list(w.shape)} do not fit an input of shape {list(x.shape)}")


@operator("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    _check_weights(x, w, w.shape[1] * group, kernel_shape)
    sliding = window(x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    y = x.new_empty(len(x), len(w), *sliding.output)
    for image, result in zip(x, y, strict=True):
        (_depthwise if w.shape[1] == 1 < group else _unfolded)(sliding.pad(image), w, group, sliding, result)
    return y if b is None else y.add_(along(b, 1, y.ndim))


def _depthwise(image: Tensor, w: Tensor, group: int, sliding: Window, result: Tensor) -> None:
    """One multiply-add for each kernel element, over as many channels as stay in the cache."""
    planes = result.zero_().unflatten(0, (group, -1))
    weights = w.reshape(*planes.shape[:2], -1, *[1] * len(sliding.kernel))
    step = max(chunk_elements(image) // 8 // planes[0].numel(), 1)
    for source, weight, target in zip(image[:, None].split(step), weights.split(step), planes.split(step), strict=True):
        for index, tap in enumerate(sliding.taps(sliding.output)):
            target.addcmul_(source[tap], weight[:, :, index])


def _unfolded(image: Tensor, w: Tensor, group: int, sliding: Window, result: Tensor) -> None:
    """Unfold a band of output rows at a time into a matrix, and multiply by the weights."""
    channel_stride, *strides = image.stride()
    within = [stride * dilation for stride, dilation in zip(strides, sliding.dilations, strict=True)]
    between = [stride * step for stride, step in zip(strides, sliding.strides, strict=True)]
    patches = image.as_strided((len(image), *sliding.kernel, *sliding.output), (channel_stride, *within, *between))
    weights = w.reshape(group, len(w) // group, -1)
    row = math.prod(sliding.output[1:])
    rows = max(chunk_elements(image) // (group * weights.shape[2] * row), math.ceil(256 / row))
    for band, target in zip(patches.split(rows, image.ndim), result.split(rows, 1), strict=True):
        target.copy_((weights @ band.reshape(group, weights.shape[2], -1)).reshape(target.shape))


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    _check_weights(x, w, len(w), kernel_shape)
    lengths, channels = x.shape[2:], w.shape[1] * group
    placing: dict[str, Any] = {"auto_pad": auto_pad, "pads": pads, "strides": strides, "dilations": dilations}
    sliding = transposed_window(
        lengths, w.shape[2:], output_padding=output_padding, output_shape=output_shape, **placing
    )
    sources = x.reshape(len(x), group, len(w) // group, math.prod(lengths))
    weights = w.reshape(group, len(w) // group, w.shape[1], -1).permute(3, 0, 2, 1).contiguous()
    full = x.new_zeros(len(x), channels, *sliding.reach(lengths))
    for weight, tap in zip(weights, sliding.taps(lengths), strict=True):
        full[tap].add_((weight @ sources).reshape(len(x), channels, *lengths))
    y = pad_ends(full, [-amount for amount in sliding.begin], [-amount for amount in sliding.end])
    return y if b is None else y.add_(along(b, 1, y.ndim))
