"""Conv and ConvTranspose over any number of spatial axes, in IEEE float32 with compensated sums.

Each output gathers its inputs, so nothing is added atomically and the bits repeat. A group with many filters is a
matrix product per tap; one with few, as in a depthwise convolution, is summed directly.

Pixels come first in the tiles that are read: where Triton knows of no contiguous axis, it lays a warp along the first.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from onnxval_ops import dot
from onnxval_ops.dense import FLOATS, add_compensated, check_like, tile, tile_grid, tile_indices, unspecialised
from onnxval_ops.dot import add_product
from onnxval_ops.launch import EXACT, check_tensor, launching, output
from onnxval_ops.sliding import Axis, locate_windows, tap_offsets, window_axes, window_index_type, window_table

# With fewer filters a group would leave most of a matrix tile empty.
_FILTERS_FOR_DOT = 8
DIRECT_TILE = (8, 128)  # filters × pixels


@triton.jit
def _load_run(operands: tl.tuple, channel: tl.tensor, last: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """Weights as [filters, channels], and inputs as [pixels, channels]."""
    w_at, filter_live, x_at, inside, x_channel = operands
    k = channel + tl.arange(0, RUN)[None, :]
    return tl.load(w_at + k, filter_live & (k < last), 0.0), tl.load(x_at + k * x_channel, inside & (k < last), 0.0)


@unspecialised
def _conv_by_products(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,  # [taps, filters, channels of a group]
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    window: tl.tensor,
    x_image: tl.tensor,
    x_channel: tl.tensor,
    filters: tl.tensor,
    group_filters: tl.tensor,
    group_channels: tl.tensor,
    pixels: tl.tensor,
    taps: tl.tensor,
    part: tl.tensor,  # steps that one program takes. A step is a run of channels at one tap
    count: tl.tensor,
    biases: tl.tensor,  # how many to add: none to a part of a sum
    RANK: tl.constexpr,
    INDEX: tl.constexpr,
    FILTERS: tl.constexpr,
    PIXELS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    batch, row, pixel = tile_indices(group_filters, pixels, FILTERS, PIXELS, INDEX)
    image, group = batch // (filters // group_filters), batch % (filters // group_filters)
    filter_live, filter_at = row[:, None] < group_filters, group * group_filters + row[:, None]
    windows = locate_windows(window, pixel[:, None], RANK)
    x_at = x_ptr + image * x_image + group * group_channels * x_channel
    total = tl.full((FILTERS, PIXELS), 0, tl.float32)
    lost = total
    tap_steps = (group_channels + (RUN - 1)) // RUN
    step = tl.program_id(1).to(INDEX) * part
    end = tl.minimum(step + part, tl.cast(taps, INDEX) * tap_steps)
    while step < end:
        tap = step // tap_steps
        offset, inside, _in_padded = tap_offsets(windows, tap)
        w_at = w_ptr + (tap * filters + filter_at) * group_channels
        operands = (w_at, filter_live, x_at + offset, inside & (pixel[:, None] < pixels), x_channel)
        channel, step = (step - tap * tap_steps) * RUN, tl.minimum(end, (tap + 1) * tap_steps)
        last = tl.minimum((step - tap * tap_steps) * RUN, group_channels)
        w, x = _load_run(operands, channel, last, RUN)
        while channel < last:
            channel += RUN
            next_w, next_x = _load_run(operands, channel, last, RUN)  # in flight during the product
            total, lost = add_product(total, lost, w, tl.trans(x))
            w, x = next_w, next_x
    y = total + tl.load(bias_ptr + filter_at, filter_at < biases, 0.0).to(tl.float32)
    y_ptr += tl.program_id(1).to(INDEX) * count + (image * filters + filter_at) * pixels
    tl.store(y_ptr + pixel[None, :], y, filter_live & (pixel[None, :] < pixels))


@unspecialised
def _conv_directly(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,  # [taps, filters, channels of a group]
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    window: tl.tensor,
    x_image: tl.tensor,
    x_channel: tl.tensor,
    filters: tl.tensor,
    group_filters: tl.tensor,
    group_channels: tl.tensor,
    pixels: tl.tensor,
    taps: tl.tensor,
    RANK: tl.constexpr,
    INDEX: tl.constexpr,
    FILTERS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A tile may span groups."""
    image, filter_at, pixel = tile_indices(filters, pixels, FILTERS, PIXELS, INDEX)
    filter_at, pixel = filter_at[None, :], pixel[:, None]
    live = (filter_at < filters) & (pixel < pixels)
    windows = locate_windows(window, pixel, RANK)
    x_at = x_ptr + image * x_image + filter_at // group_filters * group_channels * x_channel
    total = tl.full((PIXELS, FILTERS), 0, tl.float32)
    lost = total
    tap = image * 0
    while tap < taps:
        offset, inside, _in_padded = tap_offsets(windows, tap)
        w_at = w_ptr + (tap * filters + filter_at) * group_channels
        channel = image * 0
        while channel < group_channels:
            w = tl.load(w_at + channel, filter_at < filters, 0.0).to(tl.float32)
            x = tl.load(x_at + (channel * x_channel + offset), inside & live, 0.0).to(tl.float32)
            total, lost = add_compensated(total, w * x + lost)
            channel += 1
        tap += 1
    y = total + tl.load(bias_ptr + filter_at, filter_at < filters).to(tl.float32)
    tl.store(y_ptr + ((image * filters + filter_at) * pixels + pixel), y, live)


def conv(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
) -> torch.Tensor:
    """x is [N, C, ...] and w is [M, C/group, ...]. `pads` holds every axis's start, then every axis's end."""
    _check(x, w, group)
    if w.shape[1] * group != x.shape[1]:
        raise ValueError(f"x has {x.shape[1]} channels, but w of shape {list(w.shape)} takes {group}×{w.shape[1]}")
    axes = window_axes(x, w.shape[2:], strides, pads, dilations)
    return _launch(x, w.flatten(2).permute(2, 0, 1), bias, axes, group)


def conv_transpose(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    group: int = 1,
) -> torch.Tensor:
    """x is [N, C, ...] and w is [C, M/group, ...]. `pads` crop the result; a negative one extends it."""
    _check(x, w, group)
    if w.shape[0] != x.shape[1]:
        raise ValueError(f"x has {x.shape[1]} channels, but w of shape {list(w.shape)} takes {w.shape[0]}")
    axes = window_axes(x, w.shape[2:], strides, pads, dilations, output_padding=output_padding, transposed=True)
    by_group = w.flatten(2).unflatten(0, (group, w.shape[0] // group))
    return _launch(x, by_group.permute(3, 0, 2, 1).flatten(1, 2), bias, axes, group)


def _check(x: torch.Tensor, w: torch.Tensor, group: int) -> None:
    check_tensor("x", x, FLOATS)
    check_like(x, "w", w)
    if w.ndim != x.ndim:
        raise ValueError(f"w of shape {list(w.shape)} must have as many axes as x of shape {list(x.shape)}")
    if group < 1 or (w.ndim and w.shape[0] % group):
        raise ValueError(f"group must be a divisor of the first axis of w, of shape {list(w.shape)}, not {group}")


def _launch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, axes: list[Axis], group: int) -> torch.Tensor:
    taps, filters, channels = w.shape
    bias = x.new_zeros(filters) if bias is None else bias
    check_like(x, "bias", bias, (filters,))
    y = output(None, (x.shape[0], filters, *(axis.outputs for axis in axes)), x.dtype, x)
    if not y.numel():
        return y
    pixels, group_filters = math.prod(y.shape[2:]), filters // group
    w, bias, window = w.contiguous(), bias.contiguous(), window_table(axes, x)
    sizes = *x.stride()[:2], filters, group_filters, channels, pixels, taps
    with launching(y):
        if group_filters < _FILTERS_FOR_DOT:
            block = tile(filters, pixels, DIRECT_TILE)
            _conv_directly[tile_grid(filters, pixels, block, x.shape[0])](
                x, w, bias, y, window, *sizes, len(axes), window_index_type(axes, x, w, y), *block, **EXACT
            )
            return y
        division = dot.divide(group_filters, pixels, channels, taps, group)
        parts = dot.new_parts(y, division)
        sizes = *sizes, division.part, y.numel(), filters * (parts is y)
        constants = len(axes), window_index_type(axes, x, w, parts), *division.tile, division.run
        _conv_by_products[*tile_grid(group_filters, pixels, division.tile, x.shape[0] * group), division.parts](
            x, w, bias, parts, window, *sizes, *constants, **dot.OPTIONS, **EXACT
        )
        if parts is not y:
            dot.add_parts(parts, y, bias[:, None].expand(filters, pixels))
    return y
