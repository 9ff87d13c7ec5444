"""Moves channels innermost, so that a sampler's scattered reads each fetch a run of channels.

The copy is the first of two stages in the sampler's own launch. It is laid out as [slices, images, pixels, channels of
a slice], and each slice is sampled while it is still in L2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.launch import INTERPRETED, cdiv, span

# The copy pays once channels fill a 32-byte sector, and only on a GPU.
FEWEST_CHANNELS = 2**31 if INTERPRETED else 8


class Source(NamedTuple):
    """What a sampler reads, and how many programs it launches."""

    maps: torch.Tensor
    strides: tuple[int, ...]  # of slices, images, channels, rows and columns
    extent: int
    programs: int
    plan: tuple | None  # of the two stages, if there is a copy


def for_sampling(
    x: torch.Tensor, taps: int, channels: int, pixels: int, samplers: int, lag: float, *, by_image: bool
) -> Source:
    """`x`, [N, C, H, W], laid out as suits `taps` scattered reads of every channel.

    A slice has so many `channels`, and a program copies so many `pixels` of it. `samplers` programs read each slice, or
    with `by_image` each image of a slice. They start later by the share `lag` of their number.
    """
    images, _, height, width = x.shape
    slices, strides = cdiv(x.shape[1], channels), x.stride()
    groups = slices * images if by_image else slices
    if x.shape[1] < FEWEST_CHANNELS or taps < images * height * width or not x.is_contiguous():
        return Source(x, (channels * strides[1], *strides), span(x), groups * samplers, None)
    copy = x.new_empty((slices, images, height, width, channels))
    copiers = cdiv(height * width, pixels) * (1 if by_image else images)
    programs, plan = stages.schedule(groups, copiers, samplers, int(lag * samplers), x.device)
    per_slice, per_image, per_row, per_column, _ = copy.stride()
    return Source(copy, (per_slice, per_image, 1, per_row, per_column), copy.numel(), programs, plan)


@triton.jit
def copy_if_due(
    x: tl.tensor, maps: tl.tensor, shape: tl.tuple, plan: tl.tuple, CHANNELS: tl.constexpr, PIXELS: tl.constexpr
) -> tl.tuple:
    """Whether this program is a sampler, and its number among the samplers."""
    if plan is None:
        samples, number = True, tl.program_id(0)
    else:
        copies, samples, number = stages.assignment(plan)
        if copies:
            images, channels, height, width = shape
            pixels = tl.cast(height, tl.int64) * width
            tiles = tl.cdiv(pixels, PIXELS).to(tl.int32)
            plane = number // tiles
            channel = (plane // images * CHANNELS + tl.arange(0, CHANNELS))[:, None]
            pixel = ((number % tiles).to(tl.int64) * PIXELS + tl.arange(0, PIXELS))[None, :]
            source = x + ((plane % images).to(tl.int64) * channels + channel) * pixels + pixel
            values = tl.load(source, (channel < channels) & (pixel < pixels), eviction_policy="evict_first")
            target = maps + (plane * pixels + pixel) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
            tl.store(target, values, pixel < pixels)
            stages.announce(plan, number)
    return samples, number
