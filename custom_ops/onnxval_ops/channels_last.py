"""Moves channels innermost, so that a sampler's scattered reads each fetch a run of channels.

The copy is the first of two stages in the sampler's own launch. A group is one slice of channels, of one image or of
all, and is sampled while it is still in L2. The copy is laid out as [slots, images, pixels, channels of a slice].
Groups take the slots in turn, so that much of the copy is overwritten before it ever reaches memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.launch import INTERPRETED, cdiv, span

# The copy pays once channels fill a 32-byte sector, and only on a GPU.
FEWEST_CHANNELS = 2**31 if INTERPRETED else 8
# A program copies tiles of so many pixels.
PIXELS = tl.constexpr(64)
# Half of an H100's L2. The interpreter runs all producers before any consumer, so it needs a slot for each group.
SLOT_BYTES = 2**62 if INTERPRETED else 24 << 20


class Source(NamedTuple):
    """What a sampler reads, and the programs that it launches."""

    maps: torch.Tensor
    strides: tuple[int, ...]  # of slices or slots, images, channels, rows and columns
    extent: int
    grid: stages.Grid
    plan: tuple | None  # of the two stages, if there is a copy
    slots: int | None  # if there are fewer than groups


def for_sampling(
    x: torch.Tensor, taps: int, channels: int, tiles: int, samplers: int, lag: float, *, by_image: bool
) -> Source:
    """`x`, [N, C, H, W], laid out as suits `taps` scattered reads of every channel.

    A slice has so many `channels`, and a program copies so many `tiles` of it. `samplers` programs read each slice, or
    with `by_image` each image of a slice. They start later by the share `lag` of their number, which is at most 1.
    """
    images, _, height, width = x.shape
    slices, strides = cdiv(x.shape[1], channels), x.stride()
    groups, together = (slices * images, 1) if by_image else (slices, images)
    if x.shape[1] < FEWEST_CHANNELS or taps < images * height * width or not x.is_contiguous():
        return Source(x, (channels * strides[1], *strides), span(x), stages.grid(samplers, groups), None, None)
    per_image = height * width * channels
    slots = min(max(SLOT_BYTES // (together * per_image * x.itemsize), 2), groups)
    copy, copiers = x.new_empty(slots * together * per_image), cdiv(height * width, tiles * PIXELS.value) * together
    grid, plan = stages.schedule(groups, copiers, samplers, int(lag * samplers), x.device)
    layout = together * per_image, 0 if by_image else per_image, 1, width * channels, channels
    return Source(copy, layout, len(copy), grid, plan, slots if slots < groups else None)


@triton.jit
def copy_if_due(
    x: tl.tensor,
    maps: tl.tensor,
    shape: tl.tuple,
    plan: tl.tuple,
    slots: tl.tensor,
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
            pixels, slot = tl.cast(height, INDEX) * width, place_of(plan, slots, group, group)
            if BY_IMAGE:
                part, image, first, plane = group // images, group % images, number.to(INDEX), slot
            else:
                copiers = tl.cdiv(pixels, TILES * PIXELS)
                part, image, first = group, number // copiers, number % copiers
                plane = slot * images + image
            source = x + (image.to(tl.int64) * channels + part * CHANNELS) * pixels
            lane = tl.arange(0, CHANNELS).to(INDEX)[:, None]
            tiles: tl.tuple = ()
            for i in tl.static_range(TILES):
                pixel = ((first * TILES + i) * PIXELS + tl.arange(0, PIXELS))[None, :]
                exists = (part * CHANNELS + lane < channels) & (pixel < pixels)
                tiles += (tl.load(source + (lane * pixels + pixel), exists, eviction_policy="evict_first"),)
            if slots is not None and group >= slots:
                stages.await_all(plan, group - slots, stages.CONSUMED)
            target = maps + plane.to(tl.int64) * pixels * CHANNELS
            for i in tl.static_range(TILES):
                pixel = ((first * TILES + i) * PIXELS + tl.arange(0, PIXELS))[None, :]
                tl.store(target + (pixel * CHANNELS + lane), tiles[i], pixel < pixels)
            stages.announce(plan, group, stages.PRODUCED)
    return samples, group, number


@triton.jit
def place_of(plan: tl.tuple, slots: tl.tensor, group: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where a group lies along the first stride. `part` is its slice's number."""
    return part if plan is None else group if slots is None else group % slots


@triton.jit
def release(plan: tl.tuple, slots: tl.tensor, group: tl.tensor) -> None:
    """Says that this sampler has made all its reads."""
    if slots is not None:
        stages.announce(plan, group, stages.CONSUMED)
