"""Preprocess: uint8 HWC images to normalised float32 CHW, stretched or letterboxed, in one pass.

    level = bilinear sample at half-pixel centres, or the pad colour;   y = (level/divisor − mean)/std

Samples are blended as a + t·(b − a), so a solid colour keeps its level exactly. Every step is rounded to float32:
the same bits as the ONNX expansion.
"""

from collections.abc import Sequence
from numbers import Real

import torch
import triton
import triton.language as tl

from onnxval_ops.image_tiles import check_sides, plan_tiles, tile_pixels
from onnxval_ops.launch import EXACT, check_choice, check_tensor, launching, output, span

_GPU_TILE = (2, 128)


@triton.jit
def _axis(
    position: tl.tensor, content: tl.tensor, extent: tl.tensor, stride: tl.tensor, WIDE: tl.constexpr
) -> tl.tuple:
    """The offsets in memory of the two source pixels round each position, and the share of the second."""
    length = tl.cast(extent, tl.float32)
    scale = tl.div_rn(tl.cast(content, tl.float32), length)
    coordinate = tl.minimum(tl.maximum(tl.div_rn(position.to(tl.float32) + 0.5, scale) - 0.5, 0.0), length - 1.0)
    low = tl.floor(coordinate)
    offset: tl.constexpr = tl.int64 if WIDE else tl.int32
    return low.to(offset) * stride, tl.ceil(coordinate).to(offset) * stride, coordinate - low


@triton.jit
def _blend_across(line: tl.tensor, left: tl.tensor, right: tl.tensor, share: tl.tensor, mask: tl.tensor) -> tl.tensor:
    first = tl.load(line + left, mask).to(tl.float32)
    return first + share * (tl.load(line + right, mask).to(tl.float32) - first)


@triton.jit(
    do_not_specialize=["count", "source_height", "source_width", "content_height", "content_width"],
    do_not_specialize_on_alignment=["out"],
)
def _preprocess(
    images: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    source_height: tl.tensor,
    source_width: tl.tensor,
    content_height: tl.tensor,
    content_width: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    divisor: tl.tensor,
    mean: tl.tuple,
    std: tl.tuple,
    pad: tl.tuple,
    count: tl.tensor,
    IMAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    image, y, x, live = tile_pixels(count, height, width, IMAGES, ROWS, COLUMNS, WIDE)
    # An odd margin leaves its extra pixel at the bottom or right.
    content_y = y - (height - content_height) // 2
    content_x = x - (width - content_width) // 2
    inside = (content_y >= 0) & (content_y < content_height) & (content_x >= 0) & (content_x < content_width)
    top, bottom, down = _axis(content_y, content_height, source_height, strides[1], WIDE)
    left, right, across = _axis(content_x, content_width, source_width, strides[2], WIDE)

    plane = images + image * strides[0]
    for channel in tl.static_range(3):
        colour = plane + tl.cast(2 - channel if REVERSE else channel, image.dtype) * strides[3]
        upper = _blend_across(colour + top, left, right, across, inside)
        lower = _blend_across(colour + bottom, left, right, across, inside)
        level = tl.where(inside, upper + down * (lower - upper), tl.cast(pad[channel], tl.float32))
        centred = tl.div_rn(level, tl.cast(divisor, tl.float32)) - tl.cast(mean[channel], tl.float32)
        target = out + (((image * 3 + channel) * height + y) * width + x)
        tl.store(target, tl.div_rn(centred, tl.cast(std[channel], tl.float32)), live)


def content_size(source: Sequence[int], size: Sequence[int], resize: str) -> tuple[int, int]:
    """The height and width that an image of `source` takes up within `size`."""
    if resize == "stretch":
        return size[0], size[1]
    ratio = min(size[0] / source[0], size[1] / source[1])
    return max(round(source[0] * ratio), 1), max(round(source[1] * ratio), 1)


def preprocess(
    images: torch.Tensor,
    *,
    size: Sequence[int],
    resize: str = "stretch",
    channels: str = "rgb",
    divisor: float = 255.0,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    pad: float | Sequence[float] = 114.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Turn [N, H, W, 3] or [H, W, 3] into [N, 3, *size] or [3, *size]. Given `out`, nothing is allocated.

    `channels="bgr"` reverses the channels. `mean`, `std` and `pad` (in 8-bit levels) are in the output's order.
    """
    check_choice("resize", resize, ("stretch", "letterbox"))
    check_choice("channels", channels, ("rgb", "bgr"))
    check_tensor("images", images, (torch.uint8,))
    shape = tuple(images.shape)
    if len(shape) not in (3, 4) or shape[-1] != 3:
        raise ValueError(f"images must have shape [N, H, W, 3] or [H, W, 3], not {list(shape)}")
    mean, std, pad = _per_channel("mean", mean), _per_channel("std", std), _per_channel("pad", pad)
    if not divisor or not all(std):
        raise ValueError(f"divisor and std must not be 0, but are {divisor} and {std}")
    height, width = check_sides("size", size, shortest=0)
    out = output(out, (*shape[:-3], 3, height, width), torch.float32, images)
    if not out.numel():
        return out
    source = check_sides("the images' size", shape[-3:-1], shortest=1)

    count, strides = (shape[0], images.stride()) if len(shape) == 4 else (1, (0, *images.stride()))
    grid, tiles = plan_tiles(count, height, width, _GPU_TILE)
    with launching(images):
        _preprocess[grid](
            images,
            out,
            strides,
            *source,
            *content_size(source, (height, width), resize),
            height,
            width,
            float(divisor),
            mean,
            std,
            pad,
            count,
            REVERSE=channels == "bgr",
            WIDE=max(span(images), out.numel()) >= 1 << 30,
            **tiles,
            **EXACT,
        )
    return out


def _per_channel(name: str, value: float | Sequence[float]) -> tuple[float, ...]:
    values = (value,) * 3 if isinstance(value, float | Real) else value
    if len(values) != 3:
        raise ValueError(f"{name} must be one number or three, not {value}")
    return tuple(map(float, values))
