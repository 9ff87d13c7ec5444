"""Sliding windows over any number of spatial axes, for convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from onnxval_ops.dense import axis_table, load_fields
from onnxval_ops.launch import index_type, span


@dataclass(frozen=True)
class Axis:
    """Along one axis, tap t of output o reads the input at (o·stride + t·dilation − before) / holes, if that is whole.

    `holes` is 1 except in a transposed convolution. The padding ends at `length + after`.
    """

    length: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    holes: int = 1


def window_axes(
    x: torch.Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None,
    pads: Sequence[int] | None,
    dilations: Sequence[int] | None,
    *,
    ceil_mode: bool = False,
    output_padding: Sequence[int] | None = None,
    transposed: bool = False,
) -> list[Axis]:
    """Check ONNX's attributes against x, of shape [N, C, spatial axes], and work out the outputs."""
    rank = x.ndim - 2
    if rank < 1:
        raise ValueError(f"x must have shape [N, C, at least one spatial axis], not {list(x.shape)}")
    pads = _per_axis("pads", pads, 2 * rank, 0, least=-math.inf)
    axes = []
    for length, taps, stride, dilation, before, after, extra in zip(
        x.shape[2:],
        _per_axis("kernel_shape", kernel_shape, rank, 1),
        _per_axis("strides", strides, rank, 1),
        _per_axis("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
        _per_axis("output_padding", output_padding, rank, 0, least=0),
        strict=True,
    ):
        reach = (taps - 1) * dilation + 1
        if transposed:
            outputs = (length - 1) * stride + reach + extra - before - after
            axes.append(Axis(length, outputs, taps, 1, -dilation, -before, 0, holes=stride))
        else:
            outputs = (length + before + after - reach + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (outputs - 1) * stride >= length + before:
                outputs -= 1  # no window starts in the padding
            axes.append(Axis(length, outputs, taps, stride, dilation, before, after))
        if outputs < 0:
            raise ValueError(
                f"a window of {list(kernel_shape)} with pads {pads} does not fit x of shape {list(x.shape)}"
            )
    return axes


def _per_axis(name: str, values: Sequence[int] | None, count: int, default: int, least: float = 1) -> list[int]:
    if values is None:
        return [default] * count
    if len(values) != count:
        raise ValueError(f"{name} must hold {count} values, not {list(values)}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, not {list(values)}")
    return list(values)


def window_table(axes: Sequence[Axis], x: torch.Tensor) -> torch.Tensor:
    """For `locate_windows`: the axes and x's strides along them, innermost first."""
    fields = [
        (a.length, a.outputs, a.taps, a.stride, a.dilation, a.before, a.after, a.holes, step)
        for a, step in zip(axes, x.stride()[2:], strict=True)
    ]
    return axis_table(tuple(reversed(fields)), x.device)


def window_index_type(axes: Sequence[Axis], *tensors: torch.Tensor) -> tl.dtype:
    """The type for offsets into the tensors, and for positions along the padded axes."""
    reaches = (a.outputs * a.stride + a.taps * abs(a.dilation) + abs(a.before) + a.length + abs(a.after) for a in axes)
    return index_type(*map(span, tensors), *reaches)


@triton.jit
def locate_windows(table: tl.tensor, pixel: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """For `tap_offsets`: along each axis, where the window of each output pixel starts, and the axis's fields."""
    windows: tl.tuple = ()
    for axis in tl.static_range(RANK):
        fields = load_fields(table + 1 + 9 * axis, 9, pixel.dtype)
        length, outputs, taps, stride, dilation, before, after, holes, step = fields
        outer = pixel // outputs
        windows += (((pixel - outer * outputs) * stride - before, length, taps, dilation, after, holes, step),)
        pixel = outer
    return windows


@triton.jit
def tap_offsets(windows: tl.tuple, tap: tl.tensor) -> tl.tuple:
    """Where a tap of each output pixel lies in its plane; whether that is in the input; whether in the padded input."""
    offset, inside, in_padded = 0, True, True
    for axis in tl.static_range(len(windows)):
        start, length, taps, dilation, after, holes, step = windows[axis]
        at = start + tap % taps * dilation
        inside &= at >= 0
        if holes > 1:
            whole = at // holes
            inside &= whole * holes == at
            at = whole
        inside &= at < length
        in_padded &= at < length + after
        offset += at * step
        tap //= taps
    return offset, inside, in_padded
