"""2-D GridSample in the operation order of ONNX Runtime's CPU kernel.

Padding applies to each tap's index, not to the coordinate. ORT sums the four bilinear terms flat for zero padding
without align_corners, and row by row otherwise. float16 is computed in float32 and rounded once.
"""

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.channels_last import copy_if_due, for_sampling, place_of, release
from onnxval_ops.launch import EXACT, INTERPRETED, cdiv, check_choice, check_tensor, index_type, launching, output, tile

TILE = (64, 32)  # points × channels
WARPS = 8
SAMPLED_TILES = 1 if INTERPRETED else 2  # of one program
# For `for_sampling`. These and the tile were among the quickest on an H100.
COPIED_TILES, LAG = 4, 0.7

_FLOATS = (torch.float32, torch.float16)
_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}  # opset 20 dropped the "bi"


@triton.jit
def _pad(index: tl.tensor, length: tl.tensor, PADDING: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """The pixel that a whole-numbered float reads, always on the map, and whether it lay there to begin with."""
    inside = (index >= 0) & (index < length)
    if PADDING == "reflection":
        period = tl.maximum(2.0 * (length - ALIGN), 1.0)
        index = tl.abs(index + 0.5 * (1 - ALIGN))
        index -= tl.floor(tl.div_rn(index, period)) * period
        index = tl.minimum(index, period - index)
    index = tl.minimum(tl.where(index > 0, index, 0.0), length - 1.0)
    return tl.minimum(index.to(tl.int32), length - 1), inside


@triton.jit
def _cubic_weights(t: tl.tensor) -> tl.tuple:
    """Keys' kernel with A = −0.75, at distances t + 1, t, 1 − t and 2 − t."""
    before, after, last = t + 1.0, 1.0 - t, 2.0 - t
    return (
        ((-0.75 * before + 3.75) * before - 6.0) * before + 3.0,
        (1.25 * t - 2.25) * t * t + 1.0,
        (1.25 * after - 2.25) * after * after + 1.0,
        ((-0.75 * last + 3.75) * last - 6.0) * last + 3.0,
    )


@triton.jit
def _taps(normalized: tl.tensor, length: tl.tensor, TAPS: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """One axis of a point: the index of its first tap, as a float, and the taps' weights."""
    shifted = normalized.to(tl.float32) + 1.0
    position = shifted * 0.5 * (length - 1) if ALIGN else (shifted * length - 1.0) * 0.5
    first = tl.floor(position)
    fraction = position - first
    if TAPS == 1:
        odd = tl.floor(first * 0.5) * 2.0 != first
        middle = first + 0.5
        first += tl.where((fraction > 0) & ((position > middle) | ((position == middle) & odd)), 1.0, 0.0)
        weights: tl.tuple = (1.0,)
    elif TAPS == 2:
        weights = ((first + 1.0) - position, fraction)
    else:
        first -= 1.0
        weights = _cubic_weights((position - first) - 1.0)
    return first, weights


@triton.jit
def _sample(
    source: tl.tuple, at: tl.tuple, wanted: tl.tensor, TAPS: tl.constexpr, PADDING: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    maps, height, width, row_stride, column_stride = source
    left, weights_x = _taps(at[0], width, TAPS, ALIGN)
    top, weights_y = _taps(at[1], height, TAPS, ALIGN)
    FLAT: tl.constexpr = TAPS == 2 and PADDING == "zeros" and not ALIGN
    result = tl.zeros(wanted.shape, tl.float32)
    for i in tl.static_range(TAPS):
        row, row_inside = _pad(top + i, height, PADDING, ALIGN)
        along_row = result
        for j in tl.static_range(TAPS):
            column, column_inside = _pad(left + j, width, PADDING, ALIGN)
            read = wanted & row_inside & column_inside if PADDING == "zeros" else wanted
            value = tl.load(maps + (row * row_stride + column * column_stride), mask=read, other=0.0).to(tl.float32)
            if TAPS == 1:
                result = value
            elif FLAT:
                term = weights_y[i] * weights_x[j] * value
                result = term if i + j == 0 else result + term
            else:
                along_row = weights_x[j] * value if j == 0 else along_row + weights_x[j] * value
        if TAPS > 1 and not FLAT:
            result = weights_y[i] * along_row if i == 0 else result + weights_y[i] * along_row
    return result


@triton.jit
def _grid_sample(
    x: tl.tensor,
    maps: tl.tensor,
    grid: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    plan: tl.tuple,
    slots: tl.tensor,
    points: tl.tensor,
    TAPS: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SAMPLED: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    samples, group, number = copy_if_due(x, maps, shape, plan, slots, True, INDEX, CHANNELS, COPIED)
    if not samples:
        return
    images, channels, height, width = shape
    part, image = (group // images).to(INDEX), (group % images).to(INDEX)
    first = (number.to(INDEX) * (SAMPLED * POINTS) + tl.arange(0, POINTS))[:, None]
    lane = tl.arange(0, CHANNELS).to(INDEX)[None, :]
    channel = part * CHANNELS + lane

    coordinates: tl.tuple = ()
    for i in tl.static_range(SAMPLED):
        pair = grid + (image * points + tl.minimum(first + i * POINTS, points - 1)) * 2
        coordinates += (tl.load(pair), tl.load(pair + 1))
    stages.await_all(plan, group, stages.PRODUCED)
    maps += place_of(plan, slots, group, part).to(INDEX) * strides[0] + image * strides[1] + lane * strides[2]
    source = maps, height, width, tl.cast(strides[3], INDEX), tl.cast(strides[4], INDEX)
    results: tl.tuple = ()
    for i in tl.static_range(SAMPLED):
        # The copy has whole slices, and a spare point repeats the last.
        readable = tl.broadcast_to(channel < channels if plan is None else lane >= 0, (POINTS, CHANNELS))
        results += (_sample(source, (coordinates[2 * i], coordinates[2 * i + 1]), readable, TAPS, PADDING, ALIGN),)
    for i in tl.static_range(SAMPLED):
        point = first + i * POINTS
        wanted = (point < points) & (channel < channels)
        tl.store(y + ((image * channels + channel) * points + point), results[i], mask=wanted, cache_modifier=".cs")
    release(plan, slots, group)


def grid_sample(
    x: torch.Tensor,
    grid: torch.Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Sample `x` [N, C, H, W] at `grid` [N, OH, OW, 2], pairs (x, y) in [−1, 1], into [N, C, OH, OW]."""
    check_tensor("x", x, _FLOATS)
    check_tensor("grid", grid, _FLOATS, device=x.device)
    if x.ndim == grid.ndim != 4 and x.ndim > 2 and grid.shape[-1] == x.ndim - 2:
        raise NotImplementedError(f"grid_sample covers 2 spatial axes, not {x.ndim - 2}")
    check_tensor("x", x, _FLOATS, ("N", "C", "H", "W"))
    check_tensor("grid", grid, _FLOATS, (len(x), "OH", "OW", 2))
    check_choice("mode", mode, _TAPS)
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    images, channels = x.shape[:2]
    y = output(out, (images, channels, *grid.shape[1:3]), x.dtype, x, grid)
    if not y.numel():
        return y
    if not x.numel():
        raise ValueError(f"x has shape {list(x.shape)}: there are no pixels for the grid to sample")

    points = grid.shape[1] * grid.shape[2]
    point_block, channel_block = tile(points, channels, TILE)
    taps, samplers = images * points * _TAPS[mode] ** 2, cdiv(points, point_block * SAMPLED_TILES)
    source = for_sampling(x, taps, channel_block, COPIED_TILES, samplers, LAG, by_image=True)
    with launching(x):
        _grid_sample[source.grid](
            x,
            source.maps,
            grid.contiguous(),
            y,
            tuple(x.shape),
            source.strides,
            source.plan,
            source.slots,
            points,
            TAPS=_TAPS[mode],
            PADDING=padding_mode,
            ALIGN=int(bool(align_corners)),
            INDEX=index_type(source.extent, y.numel(), grid.numel()),
            POINTS=point_block,
            CHANNELS=channel_block,
            SAMPLED=SAMPLED_TILES,
            COPIED=COPIED_TILES,
            num_warps=WARPS,
            **EXACT,
        )
    return y
