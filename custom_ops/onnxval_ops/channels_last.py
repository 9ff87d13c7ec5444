"""Moves channels innermost, so that a sampler's scattered reads each fetch a run of channels."""

import torch
import triton
import triton.language as tl

from onnxval_ops.launch import INTERPRETED, cdiv, launching, tile

TILE = (64, 64)  # channels × pixels
WARPS = 8


@triton.jit
def _transpose(
    x: tl.tensor, y: tl.tensor, channels: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
) -> None:
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(channels, CHANNELS), tl.cdiv(pixels, PIXELS)
    channel = (program % across * CHANNELS + tl.arange(0, CHANNELS))[:, None]
    pixel = (program // across % down * PIXELS + tl.arange(0, PIXELS))[None, :]
    image = program // across // down * channels * pixels
    inside = (channel < channels) & (pixel < pixels)
    values = tl.load(x + image + channel * pixels + pixel, mask=inside, eviction_policy="evict_first")
    tl.store(y + image + pixel * channels + channel, values, mask=inside)


def for_sampling(x: torch.Tensor, taps: int) -> torch.Tensor:
    """`x`, [N, C, H, W], laid out as suits `taps` scattered reads of every channel."""
    images, channels, height, width = x.shape
    # The copy pays once channels fill a 32-byte sector and the average pixel is read.
    if INTERPRETED or channels < 8 or taps < images * height * width or not x.is_contiguous():
        return x
    return channels_last(x)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """A contiguous [N, C, H, W] in torch's channels-last format."""
    images, channels, height, width = x.shape
    y = torch.empty_like(x, memory_format=torch.channels_last)
    pixel_block, channel_block = tile(height * width, channels, TILE[::-1])
    programs = images * cdiv(channels, channel_block) * cdiv(height * width, pixel_block)
    with launching(x):
        _transpose[(programs,)](x, y, channels, height * width, channel_block, pixel_block, num_warps=WARPS)
    return y
