"""Putting the elements of sliding windows back into an image."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onnxval.ops.core.allowances import rearranged
from onnxval.ops.core.call import Call
from onnxval.ops.core.element_types import moved, require
from onnxval.ops.core.estimates import Estimate
from onnxval.ops.core.geometry import ints, pad_ends, window
from onnxval.ops.core.record import Op
from onnxval.ops.core.sums import weighted_sum
from onnxval.ops.indexing import scatter_elements


def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = len(kernel_shape)
    padding = pads or [0] * 2 * rank
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, padding[:rank], padding[rank:], strict=True)
    shape = [*x.shape[:2], *((count - 1) * stride + size - begin - end for count, size, stride, begin, end in axes)]
    # ONNX Runtime counts the indices in the stated shape, and ONNX's reference in the inferred one.
    require(output_shape is None or ints(output_shape) == shape, "MaxUnpool to another shape than the inferred one")
    return scatter_elements(x.new_zeros(math.prod(shape)), indices.flatten(), x.flatten()).reshape(shape)


def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    lengths = ints(image_shape)
    sliding = window(lengths, ints(block_shape), pads=pads, strides=strides, dilations=dilations)
    blocks = columns.unflatten(2, sliding.output).unflatten(1, (-1, math.prod(sliding.kernel)))
    padded = columns.new_zeros(*blocks.shape[:2], *map(sum, zip(sliding.begin, lengths, sliding.end, strict=True)))
    for tap, block in zip(sliding.taps(sliding.output), blocks.unbind(2), strict=True):
        padded[tap] += block
    return pad_ends(padded, [-begin for begin in sliding.begin], [-end for end in sliding.end])


def _unpool_allowance(call: Call) -> list[Estimate]:
    require(call[1].is_exact, "indices that may go either way")
    return rearranged(call)


def _repeated_indices(call: Call) -> str | None:
    indices = call[1].held
    return "MaxUnpool with a repeated index" if torch.unique(indices).numel() < indices.numel() else None


OPS = [
    Op(
        "MaxUnpool",
        max_unpool,
        since=9,
        host=(2,),
        types=moved,
        allowance=_unpool_allowance,
        undefined=_repeated_indices,
    ),
    Op(
        "Col2Im",
        col2im,
        since=18,
        host=(1, 2),
        allowance=lambda call: weighted_sum(call, math.prod(ints(call[2].held))),
    ),
]
