"""Moves channels innermost, so that a sampler's scattered reads each fetch a run of channels.

The copy is the first of two stages in the sampler's own launch. It is laid out as [slices, images, pixels, channels of
a slice]. A group is one slice, of one image or of all, and is sampled while it is still in L2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.launch import INTERPRETED, cdiv, span

# The copy pays once channels fill a 32-byte sector, and only on a GPU.
FEWEST_CHANNELS = 2**31 if INTERPRETED else 8
# A smaller image lies in a cache line or so for each channel.
_FEWEST_PIXELS = 16
# A program copies tiles of so many pixels.
PIXELS = tl.constexpr(64)


class Source(NamedTuple):
    """What a sampler reads, and the programs that it launches."""

    maps: torch.Tensor
    strides: tuple[int, ...]  # of slices, images, channels, rows and columns
    extent: int
    grid: stages.Grid
    plan: tuple | None  # of the two stages, if there is a copy


def for_sampling(
    x: torch.Tensor, taps: int, channels: int, tiles: int, samplers: int, stride: int, *, by_image: bool
) -> Source:
    """`x`, [N, C, H, W], laid out as suits `taps` scattered reads of every channel.

    A slice has so many `channels`, and a program copies so many `tiles` of it. `samplers` programs read each slice, or
    with `by_image` each image of a slice. `stride` is that of `stages.schedule`.
    """
    images, _, height, width = x.shape
    slices, strides = cdiv(x.shape[1], channels), x.stride()
    groups = slices * images if by_image else slices
    pays = x.shape[1] >= FEWEST_CHANNELS and height * width >= _FEWEST_PIXELS and taps >= images * height * width
    if not pays or not x.is_contiguous():
        return Source(x, (channels * strides[1], *strides), span(x), stages.grid(samplers, groups), None)
    copy = x.new_empty((slices, images, height, width, channels))
    copiers = cdiv(height * width, tiles * PIXELS.value) * (1 if by_image else images)
    grid, plan = stages.schedule(groups, copiers, samplers, 1, stride, x.device)
    per_slice, per_image, per_row, per_column, _ = copy.stride()
    return Source(copy, (per_slice, per_image, 1, per_row, per_column), copy.numel(), grid, plan)


@triton.jit
def copy_if_due(
    x: tl.tensor,
    maps: tl.tensor,
    shape: tl.tuple,
    plan: tl.tuple,
    BY_IMAGE: tl.constexpr,
    INDEX: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tuple:
    """Whether this program is a sampler, its group, and its number among the group's samplers."""
    images, channels, height, width = shape
    if plan is None:
        group, number = stages.turn(), tl.program_id(0)
        samples = group < tl.cdiv(channels, CHANNELS) * (images if BY_IMAGE else 1)
    else:
        copies, samples, group, number = stages.assignment(plan)
        if copies:
            pixels = tl.cast(height, INDEX) * width
            if BY_IMAGE:
                part, image, first = group // images, group % images, number.to(INDEX)
            else:
                copiers = tl.cdiv(pixels, TILES * PIXELS)
                part, image, first = group, number // copiers, number % copiers
            source = x + (image.to(tl.int64) * channels + part * CHANNELS) * pixels
            lane = tl.arange(0, CHANNELS).to(INDEX)[:, None]
            tiles: tl.tuple = ()
            for i in tl.static_range(TILES):
                pixel = ((first * TILES + i) * PIXELS + tl.arange(0, PIXELS))[None, :]
                exists = (part * CHANNELS + lane < channels) & (pixel < pixels)
                tiles += (tl.load(source + (lane * pixels + pixel), exists, eviction_policy="evict_first"),)
            target = maps + (part * images + image).to(tl.int64) * pixels * CHANNELS
            for i in tl.static_range(TILES):
                pixel = ((first * TILES + i) * PIXELS + tl.arange(0, PIXELS))[None, :]
                tl.store(target + (pixel * CHANNELS + lane), tiles[i], pixel < pixels)
            stages.announce(plan, group)
    return samples, group, number
