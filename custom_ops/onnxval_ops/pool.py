"""MaxPool and AveragePool over any number of spatial axes. A NaN in a window gives NaN.

The global pools are reductions: see `onnxval_ops.reduce`.
"""

import math
from collections.abc import Sequence

import torch
import triton.language as tl

from onnxval_ops.dense import FLOATS, INF, add_compensated, larger, tile, tile_grid, tile_indices, unspecialised
from onnxval_ops.launch import EXACT, check_choice, check_tensor, launching, output
from onnxval_ops.sliding import locate_windows, tap_offsets, window_axes, window_index_type, window_table


@unspecialised
def _pool(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    window: tl.tensor,
    x_image: tl.tensor,
    x_channel: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    taps: tl.tensor,
    count_padding: tl.tensor,
    MAX: tl.constexpr,
    RANK: tl.constexpr,
    INDEX: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    image, channel, pixel = tile_indices(channels, pixels, CHANNELS, PIXELS, INDEX)
    channel, pixel = channel[None, :], pixel[:, None]  # Triton lays a warp along the first axis
    live = (channel < channels) & (pixel < pixels)
    planes = x_ptr + image * x_image + channel * x_channel
    neutral: tl.constexpr = -INF if MAX else 0.0
    result = tl.full((PIXELS, CHANNELS), neutral, tl.float32)
    lost = tl.full((PIXELS, CHANNELS), 0, tl.float32)
    count = pixel * 0
    windows = locate_windows(window, pixel, RANK)
    tap = image * 0
    while tap < taps:
        offset, inside, in_padded = tap_offsets(windows, tap)
        x = tl.load(planes + offset, live & inside, neutral).to(tl.float32)
        if MAX:
            result = larger(result, x)
        else:
            result, lost = add_compensated(result, x + lost)
            count += tl.where(count_padding != 0, in_padded, inside).to(INDEX)
        tap += 1
    if not MAX:
        result = tl.div_rn(result, tl.maximum(count, 1).to(tl.float32))
    tl.store(y_ptr + (image * channels + channel) * pixels + pixel, result, live)


def pool(
    mode: str,
    x: torch.Tensor,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> torch.Tensor:
    """`mode` is "max" or "average"; x is [N, C, ...]. `pads` holds every axis's start, then every axis's end."""
    check_choice("mode", mode, ("max", "average"))
    check_tensor("x", x, FLOATS)
    axes = window_axes(x, kernel_shape, strides, pads, dilations, ceil_mode=ceil_mode)
    y = output(None, (*x.shape[:2], *(axis.outputs for axis in axes)), x.dtype, x)
    if y.numel():
        channels, pixels = x.shape[1], math.prod(y.shape[2:])
        block = tile(channels, pixels, (8, 128))
        sizes = *x.stride()[:2], channels, pixels, math.prod(kernel_shape)
        constants = mode == "max", len(axes), window_index_type(axes, x, y), *block
        with launching(y):
            _pool[tile_grid(channels, pixels, block, x.shape[0])](
                x, y, window_table(axes, x), *sizes, int(count_include_pad), *constants, **EXACT
            )
    return y
