"""2-D GridSample in the operation order of ONNX Runtime's CPU kernel.

Padding applies to each tap's index, not to the coordinate. ORT sums the four bilinear terms flat for zero padding
without align_corners, and row by row otherwise. float16 is computed in float32 and rounded once.
"""

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.channels_last import copy_if_due, for_sampling
from onnxval_ops.launch import EXACT, cdiv, check_choice, check_tensor, index_type, launching, output, tile

TILE = (64, 32)  # points × channels
WARPS = 8
# For `for_sampling`. These and the tile were among the quickest on an H100.
COPIED_TILES, COPIER_STRIDE = 4, 3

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
def _grid_sample(
    x: tl.tensor,
    maps: tl.tensor,
    grid: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    plan: tl.tuple,
    points: tl.tensor,
    TAPS: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    INDEX: tl.constexpr,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    samples, group, number = copy_if_due(x, maps, shape, plan, True, INDEX, CHANNELS, COPIED)
    if not samples:
        return
    images, channels, height, width = shape
    part, image = (group // images).to(INDEX), (group % images).to(INDEX)
    point = (number.to(INDEX) * POINTS + tl.arange(0, POINTS))[:, None]
    lane = tl.arange(0, CHANNELS).to(INDEX)[None, :]
    channel = part * CHANNELS + lane
    wanted = (point < points) & (channel < channels)

    pair = grid + (image * points + tl.minimum(point, points - 1)) * 2
    across, down = tl.load(pair), tl.load(pair + 1)
    stages.await_producers(plan, group)
    left, weights_x = _taps(across, width, TAPS, ALIGN)
    top, weights_y = _taps(down, height, TAPS, ALIGN)
    maps += part * strides[0] + image * strides[1] + lane * strides[2]
    # The copy has whole slices, so it needs no mask.
    readable = wanted if plan is None else tl.full(wanted.shape, True, tl.int1)
    FLAT: tl.constexpr = TAPS == 2 and PADDING == "zeros" and not ALIGN

    result = tl.zeros((POINTS, CHANNELS), tl.float32)
    for i in tl.static_range(TAPS):
        row, row_inside = _pad(top + i, height, PADDING, ALIGN)
        along_row = result
        for j in tl.static_range(TAPS):
            column, column_inside = _pad(left + j, width, PADDING, ALIGN)
            offset = row.to(INDEX) * strides[3] + column.to(INDEX) * strides[4]
            read = readable & row_inside & column_inside if PADDING == "zeros" else readable
            value = tl.load(maps + offset, mask=read, other=0.0).to(tl.float32)
            if TAPS == 1:
                result = value
            elif FLAT:
                term = weights_y[i] * weights_x[j] * value
                result = term if i + j == 0 else result + term
            else:
                along_row = weights_x[j] * value if j == 0 else along_row + weights_x[j] * value
        if TAPS > 1 and not FLAT:
            result = weights_y[i] * along_row if i == 0 else result + weights_y[i] * along_row
    tl.store(y + ((image * channels + channel) * points + point), result, mask=wanted, cache_modifier=".cs")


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
    taps, samplers = images * points * _TAPS[mode] ** 2, cdiv(points, point_block)
    source = for_sampling(x, taps, channel_block, COPIED_TILES, samplers, COPIER_STRIDE, by_image=True)
    with launching(x):
        _grid_sample[source.grid](
            x,
            source.maps,
            grid.contiguous(),
            y,
            tuple(x.shape),
            source.strides,
            source.plan,
            points,
            TAPS=_TAPS[mode],
            PADDING=padding_mode,
            ALIGN=int(bool(align_corners)),
            INDEX=index_type(source.extent, y.numel(), grid.numel()),
            POINTS=point_block,
            CHANNELS=channel_block,
            COPIED=COPIED_TILES,
            num_warps=WARPS,
            **EXACT,
        )
    return y
