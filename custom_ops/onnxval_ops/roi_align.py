"""RoiAlign, equal in every bit to ONNX Runtime's CPU kernel on float32.

A cell is one bin of one ROI. Along each axis, sample i of g in bin p lies at (start + p·bin) + ((i + 0.5)·bin)/g.
`avg` adds the bilinear samples row by row and divides once. `max` takes the largest *weighted* tap, as ORT and ONNX's
reference do. float16 is computed in float32 and rounded once.
"""

import math

import torch
import triton
import triton.language as tl

from onnxval_ops import stages
from onnxval_ops.channels_last import copy_if_due, for_sampling
from onnxval_ops.launch import (
    EXACT,
    cdiv,
    check_choice,
    check_indices,
    check_tensor,
    fetch,
    index_type,
    launching,
    output,
    tile,
)

TILE = (64, 32)  # cells × channels
WARPS = 8
REGISTERS = 64  # so that four programs fit on a multiprocessor
# For `for_sampling`. These and the tile were the quickest on an H100.
COPIED_TILES, COPIER_STRIDE = 3, 2

# An adaptive grid grows with its ROI, so one wild coordinate could occupy the GPU for hours.
MAX_GRID = tl.constexpr(4096)


@triton.jit
def _bins(
    start: tl.tensor, end: tl.tensor, bins: tl.constexpr, RATIO: tl.constexpr, HALF_PIXEL: tl.constexpr
) -> tl.tuple:
    """One axis of a ROI: where it starts, the size of a bin, and the samples in a bin."""
    if HALF_PIXEL:
        start -= 0.5
        size = (end - 0.5) - start
    else:
        size = tl.maximum(end - start, 1.0)
    step = tl.div_rn(size, bins * 1.0)
    if RATIO > 0:
        samples = tl.full(step.shape, RATIO, tl.float32)
    else:
        samples = tl.where((step > 0) & (step <= MAX_GRID), tl.ceil(step), 0.0)
    return start, step, samples


@triton.jit
def _over(dividend: tl.tensor, divisor: tl.tensor, KNOWN: tl.constexpr) -> tl.tensor:
    """The quotient. Where the divisor is KNOWN to be a power of two, a product has the same bits and costs far less."""
    IS_POWER: tl.constexpr = KNOWN > 0 and (KNOWN & (KNOWN - 1)) == 0
    return dividend * (1.0 / KNOWN) if IS_POWER else tl.div_rn(dividend, divisor)


@triton.jit
def _taps(
    first: tl.tensor, step: tl.tensor, i: tl.tensor, samples: tl.tensor, axis: tl.tuple, RATIO: tl.constexpr
) -> tl.tuple:
    """Sample i of a bin along one axis: the offsets of its two pixels, and their weights.

    Off the map, the offsets are so far below zero that adding the other axis's leaves them there.
    """
    length, stride = axis
    OFF: tl.constexpr = -(1 << (stride.dtype.primitive_bitwidth - 2))
    position = first + _over((i + 0.5) * step, samples, RATIO)
    on_map = (position >= -1.0) & (position <= length)
    position = tl.minimum(tl.where(position > 0, position, 0.0), length - 1.0)
    low = tl.minimum(position.to(tl.int32), length - 1)
    fraction = position - low.to(tl.float32)
    offsets = tl.where(on_map, low * stride, OFF), tl.where(on_map, tl.minimum(low + 1, length - 1) * stride, OFF)
    return offsets[0], offsets[1], tl.where(on_map, 1.0 - fraction, 0.0), tl.where(on_map, fraction, 0.0)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a < b, b, a)  # C++'s std::max, which keeps a NaN only on the left


@triton.jit
def _pool(
    pooled: tl.tensor, source: tl.tuple, rows: tl.tuple, columns: tl.tuple, first: tl.tensor, MAX: tl.constexpr
) -> tl.tensor:
    """Takes one sample into `pooled`. Off the map, ORT still reads pixel (0, 0), with weight 0."""
    maps, unit, readable = source
    for tap in tl.static_range(4):
        value = tl.load(maps + tl.maximum(rows[tap // 2] + columns[tap % 2], 0) * unit, readable)
        term = (rows[2 + tap // 2] * columns[2 + tap % 2]) * value.to(tl.float32)
        if tap == 0:
            sample = term
        elif MAX:
            sample = _larger(sample, term)
        else:
            sample += term
    return tl.where(first, sample, _larger(pooled, sample)) if MAX else pooled + sample


@triton.jit
def _roi_align(
    x: tl.tensor,
    maps: tl.tensor,
    rois: tl.tensor,
    batch_indices: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    strides: tl.tuple,
    plan: tl.tuple,
    cells: tl.tensor,
    scale: tl.tensor,
    BINS_Y: tl.constexpr,
    BINS_X: tl.constexpr,
    RATIO: tl.constexpr,
    HALF_PIXEL: tl.constexpr,
    MAX: tl.constexpr,
    INDEX: tl.constexpr,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    samples, part, number = copy_if_due(x, maps, shape, plan, False, INDEX, CHANNELS, COPIED)
    if not samples:
        return
    images, channels, height, width = shape
    cell = (number.to(INDEX) * CELLS + tl.arange(0, CELLS))[:, None]
    roi, place = tl.minimum(cell, cells - 1) // (BINS_Y * BINS_X), cell % (BINS_Y * BINS_X)
    image = tl.load(batch_indices + roi)
    corners: tl.tuple = ()
    for i in tl.static_range(4):
        corners += (tl.load(rois + roi * 4 + i).to(tl.float32),)
    stages.await_producers(plan, part)
    # The launcher raises on a bad index, but only after this has started.
    image = tl.minimum(tl.maximum(image, 0), images - 1).to(INDEX)
    left, step_x, samples_x = _bins(corners[0] * scale, corners[2] * scale, BINS_X, RATIO, HALF_PIXEL)
    top, step_y, samples_y = _bins(corners[1] * scale, corners[3] * scale, BINS_Y, RATIO, HALF_PIXEL)
    left += (place % BINS_X).to(tl.float32) * step_x
    top += (place // BINS_X).to(tl.float32) * step_y

    part, lane = part.to(INDEX), tl.arange(0, CHANNELS).to(INDEX)[None, :]
    maps += part * strides[0] + image * strides[1] + lane * strides[2]
    channel = part * CHANNELS + lane
    wanted = (cell < cells) & (channel < channels)
    # The copy has whole slices, so it needs no mask.
    readable = wanted if plan is None else tl.full(wanted.shape, True, tl.int1)
    source = maps, strides[5], readable
    down, across = (height, tl.cast(strides[3], INDEX)), (width, tl.cast(strides[4], INDEX))
    pooled = tl.zeros((CELLS, CHANNELS), tl.float32)
    if RATIO == 1 or RATIO == 2:  # unrolled, so that all of a cell's loads are in flight together
        for i in tl.static_range(RATIO):
            rows = _taps(top, step_y, i, samples_y, down, RATIO)
            for j in tl.static_range(RATIO):
                columns = _taps(left, step_x, j, samples_x, across, RATIO)
                pooled = _pool(pooled, source, rows, columns, i + j == 0, MAX)
    else:
        most_y, most_x = tl.max(samples_y), tl.max(samples_x)
        row = 0.0
        while row < most_y:
            rows = _taps(top, step_y, row, samples_y, down, RATIO)
            column = 0.0
            while column < most_x:
                columns = _taps(left, step_x, column, samples_x, across, RATIO)
                taken = _pool(pooled, source, rows, columns, row + column == 0, MAX)
                pooled = tl.where((row < samples_y) & (column < samples_x), taken, pooled)
                column += 1.0
            row += 1.0
    if not MAX:
        pooled = _over(pooled, tl.maximum(samples_y * samples_x, 1.0), RATIO * RATIO)
    tl.store(y + ((roi * channels + channel) * (BINS_Y * BINS_X) + place), pooled, mask=wanted, cache_modifier=".cs")


def roi_align(
    x: torch.Tensor,
    rois: torch.Tensor,
    batch_indices: torch.Tensor,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Pool `x` [N, C, H, W] over `rois` [R, 4] (x1, y1, x2, y2) into [R, C, output_height, output_width].

    Before opset 16, ONNX's behaviour is that of `coordinate_transformation_mode="output_half_pixel"`.
    """
    check_tensor("x", x, (torch.float32, torch.float16), ("N", "C", "H", "W"))
    check_tensor("rois", rois, (x.dtype,), ("R", 4), device=x.device)
    check_tensor("batch_indices", batch_indices, (torch.int64, torch.int32), (rois.shape[0],), device=x.device)
    check_choice("mode", mode, ("avg", "max"))
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    if min(output_height, output_width) < 1:
        raise ValueError(f"output_height and output_width must be positive, not {output_height} and {output_width}")
    if not 0 <= sampling_ratio <= MAX_GRID.value:
        raise ValueError(f"sampling_ratio must be from 0 to {MAX_GRID.value}, not {sampling_ratio}")
    images, channels = x.shape[:2]
    y = output(out, (rois.shape[0], channels, output_height, output_width), x.dtype, x, rois, batch_indices)
    if not y.numel():
        return y
    if not x.numel():
        raise ValueError(f"x has shape {list(x.shape)}: there are no pixels for the ROIs to sample")

    fetched_indices = fetch(batch_indices)
    fetched_rois = None if sampling_ratio else fetch(rois)
    cells = y.numel() // channels
    cell_block, channel_block = tile(cells, channels, TILE)
    taps, samplers = 4 * cells * (sampling_ratio or 2) ** 2, cdiv(cells, cell_block)
    source = for_sampling(x, taps, channel_block, COPIED_TILES, samplers, COPIER_STRIDE, by_image=False)
    # Rows and columns go in units of their common factor, from which Triton can tell that the reads are aligned.
    *outer, per_row, per_column = source.strides
    unit = math.gcd(per_row, per_column) or 1
    with launching(x):
        _roi_align[source.grid](
            x,
            source.maps,
            rois.contiguous(),
            batch_indices.contiguous(),
            y,
            tuple(x.shape),
            (*outer, per_row // unit, per_column // unit, unit),
            source.plan,
            cells,
            float(spatial_scale),
            BINS_Y=output_height,
            BINS_X=output_width,
            RATIO=sampling_ratio,
            HALF_PIXEL=coordinate_transformation_mode == "half_pixel",
            MAX=mode == "max",
            INDEX=index_type(2 * source.extent, y.numel(), rois.numel()),
            CELLS=cell_block,
            CHANNELS=channel_block,
            COPIED=COPIED_TILES,
            num_warps=WARPS,
            maxnreg=REGISTERS,
            **EXACT,
        )
    check_indices("batch_indices", fetched_indices(), images)
    if fetched_rois:
        _check_adaptive_grids(fetched_rois().float() * spatial_scale, output_height, output_width)
    return y


def _check_adaptive_grids(rois: torch.Tensor, bins_y: int, bins_x: int) -> None:
    steps = (rois[:, 2:] - rois[:, :2]) / torch.tensor([bins_x, bins_y])
    # One short of the kernel's limit, which it meets with differently rounded steps.
    wild = ~(steps < MAX_GRID.value - 1).all(dim=1)
    if wild.any():
        raise ValueError(
            f"ROI {int(wild.nonzero()[0])} is not finite, or needs {MAX_GRID.value} or more samples across a bin: "
            "clip the ROIs, or set sampling_ratio"
        )
