"""WarpPerspective: OpenCV's `warpPerspective` with `WARP_INVERSE_MAP`, over a batch of matrices.

    (X, Y, W) = matrix·(x, y, 1);  y[y, x] = Σ row weight·Σ column weight·(image at the taps round (Y/W, X/W))

Coordinates are float32, rounded at every step as in the ONNX expansion, so both read the same pixels. Weights are
not quantised. Integers are sampled as `pixel − zero_point`, then rounded half to even, shifted back and saturated.
"""

import math
import operator
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from onnxval_ops.image_tiles import LONGEST_SIDE, check_sides, plan_tiles, tile_pixels
from onnxval_ops.launch import EXACT, check_choice, check_indices, check_tensor, launching, output, span

TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "lanczos4": 8}
BORDERS = ("constant", "replicate", "reflect", "reflect101", "wrap")

_FAR = tl.constexpr(float(LONGEST_SIDE))
_NEAR = tl.constexpr(2.0**-24)
_QUARTER_PI = tl.constexpr(math.pi / 4)
# Rows × columns of a program, by taps per axis: the more taps a pixel keeps in registers, the fewer pixels a thread.
_GPU_TILES = {1: (8, 32), 2: (4, 32), 4: (4, 32), 8: (4, 32)}


@triton.jit
def _round_half_even(value: tl.tensor) -> tl.tensor:
    below = tl.floor(value)
    fraction = value - below
    odd = (below.to(tl.int32) & 1) == 1
    return below.to(tl.int32) + ((fraction > 0.5) | ((fraction == 0.5) & odd)).to(tl.int32)


@triton.jit
def _weights(fraction: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """A weight for each tap; tap k lies k + 1 − TAPS/2 pixels past the coordinate's floor."""
    weights: tl.tuple = ()
    if TAPS == 1:
        weights = (1.0,)
    elif TAPS == 2:
        weights = (1.0 - fraction, fraction)
    elif TAPS == 4:
        for k in tl.static_range(4):
            reach = tl.abs(fraction - (k - 1))
            if k == 1 or k == 2:
                weights += ((reach - 1.0) * ((1.25 * reach - 1.0) * reach - 1.0),)
            else:
                weights += ((reach - 1.0) * ((-0.75 * (reach - 2.0)) * (reach - 2.0)),)
    else:
        # sin(π·distance) is the same at every tap but for its sign, so normalising cancels it.
        held = tl.minimum(tl.maximum(fraction, _NEAR), 1.0 - _NEAR)
        window: tl.tuple = ()
        total = tl.zeros_like(fraction)
        for k in tl.static_range(8):
            distance = held - (k - 3)
            window += (tl.div_rn((k % 2 * 2.0 - 1.0) * tl.sin(distance * _QUARTER_PI), distance * distance),)
            total += window[k]
        for k in tl.static_range(8):
            weights += (tl.div_rn(window[k], total),)
    return weights


@triton.jit
def _modulo(value: tl.tensor, period: tl.tensor) -> tl.tensor:
    remainder = value % period
    return tl.where(remainder < 0, remainder + period, remainder)


@triton.jit
def _within(tap: tl.tensor, extent: tl.tensor, BORDER: tl.constexpr) -> tl.tensor:
    if BORDER == "reflect":
        turn = _modulo(tap, 2 * extent)
        found = tl.minimum(turn, 2 * extent - 1 - turn)
    elif BORDER == "reflect101":
        period = tl.maximum(2 * extent - 2, 1)
        turn = _modulo(tap, period)
        found = tl.minimum(turn, period - turn)
    elif BORDER == "wrap":
        found = _modulo(tap, extent)
    else:
        found = tl.minimum(tl.maximum(tap, 0), extent - 1)
    return found


@triton.jit
def _axis(
    coordinate: tl.tensor,
    extent: tl.tensor,
    stride: tl.tensor,
    TAPS: tl.constexpr,
    BORDER: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """For each tap along one axis: its offset in memory, whether it lay inside the image, and its weight."""
    # A NaN, which the horizon's 0/0 gives, goes to −_FAR.
    coordinate = tl.minimum(tl.where(coordinate > -_FAR, coordinate, -_FAR), _FAR)
    base = tl.floor(coordinate)
    first = _round_half_even(coordinate) if TAPS == 1 else base.to(tl.int32) + (1 - TAPS // 2)
    offsets: tl.tuple = ()
    inside: tl.tuple = ()
    for k in tl.static_range(TAPS):
        found = _within(first + k, extent, BORDER)
        inside += (found == first + k,)
        offsets += (found.to(tl.int64 if WIDE else tl.int32) * stride,)
    return offsets, inside, _weights(coordinate - base, TAPS)


@triton.jit
def _project(matrix_row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (tl.load(matrix_row) * x + tl.load(matrix_row + 1) * y) + tl.load(matrix_row + 2)


@triton.jit
def _blend(values: tl.tuple, weights: tl.tuple, TAPS: tl.constexpr) -> tl.tensor:
    total = values[0] * weights[0]
    for k in tl.static_range(1, TAPS):
        total += values[k] * weights[k]
    return total


@triton.jit(
    do_not_specialize=["zero_point", "count", "source_height", "source_width"], do_not_specialize_on_alignment=["out"]
)
def _warp(
    images: tl.tensor,
    matrices: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    channels: tl.tensor,
    source_height: tl.tensor,
    source_width: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    border_value: tl.tensor,
    zero_point: tl.tensor,
    count: tl.tensor,
    IMAGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAPS: tl.constexpr,
    BORDER: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Strides are in NCHW order, whatever the layout."""
    matrix, y, x, live = tile_pixels(count, height, width, IMAGES, ROWS, COLUMNS, WIDE)
    source = matrix if index is None else tl.load(index + matrix).to(matrix.dtype)
    entries = matrices + matrix * 9
    at_x, at_y = x.to(tl.float32), y.to(tl.float32)
    depth = _project(entries + 6, at_x, at_y)
    source_x = tl.div_rn(_project(entries, at_x, at_y), depth)
    source_y = tl.div_rn(_project(entries + 3, at_x, at_y), depth)
    x_offsets, x_inside, x_weights = _axis(source_x, source_width, strides[3], TAPS, BORDER, WIDE)
    y_offsets, y_inside, y_weights = _axis(source_y, source_height, strides[2], TAPS, BORDER, WIDE)

    plane = images + source * strides[0]
    target = out + (matrix * out_strides[0] + y * out_strides[2] + x * out_strides[3])
    kind: tl.constexpr = out.dtype.element_ty
    lowest: tl.constexpr = -128 if kind.is_int_signed() else 0
    done = 0
    while done < channels:
        for _ in tl.static_range(UNROLL):
            lines: tl.tuple = ()
            for i in tl.static_range(TAPS):
                samples: tl.tuple = ()
                for j in tl.static_range(TAPS):
                    sample = tl.load(plane + (y_offsets[i] + x_offsets[j]))
                    if kind.is_int():
                        sample = (sample.to(tl.int32) - zero_point).to(tl.float32)
                    if BORDER == "constant":
                        sample = tl.where(y_inside[i] & x_inside[j], sample, tl.cast(border_value, tl.float32))
                    samples += (sample,)
                lines += (_blend(samples, x_weights, TAPS),)
            blended = _blend(lines, y_weights, TAPS)
            if kind.is_int():
                level = _round_half_even(tl.minimum(tl.maximum(blended, -512.0), 512.0)) + zero_point
                tl.store(target, tl.minimum(tl.maximum(level, lowest), lowest + 255).to(kind), live)
            else:
                tl.store(target, blended, live)
            plane += strides[1]
            target += out_strides[1]
        done += UNROLL


def warp_perspective(
    images: torch.Tensor,
    matrices: torch.Tensor,
    index: torch.Tensor | None = None,
    *,
    size: Sequence[int],
    interpolation: str = "linear",
    border: str = "constant",
    border_value: float = 0.0,
    layout: str = "NCHW",
    zero_point: int = 0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Warp `images[index[m]]`, or `images[m]`, to `size` = (height, width) with each of the [M, 3, 3] `matrices`.

    A matrix maps an output pixel to its source. `border_value` counts from `zero_point`, as the samples do.
    """
    check_choice("interpolation", interpolation, TAPS)
    check_choice("border", border, BORDERS)
    check_choice("layout", layout, ("NCHW", "NHWC"))
    check_tensor("images", images, (torch.float32, torch.uint8, torch.int8), list(layout))
    count = len(images) if index is None else "M"
    check_tensor("matrices", matrices, (torch.float32,), (count, 3, 3), device=images.device)
    if index is not None:
        check_tensor("index", index, (torch.int32, torch.int64), matrices.shape[:1], device=images.device)
        check_indices("index", index, len(images))
    _check_levels(images.dtype, zero_point, border_value)
    height, width = check_sides("size", size, shortest=0)

    to_planar = operator.itemgetter(*map(layout.index, "NCHW"))
    _, channels, *source = to_planar(images.shape)
    lengths = {"N": matrices.shape[0], "C": channels, "H": height, "W": width}
    out = output(out, [lengths[axis] for axis in layout], images.dtype, images, matrices, index)
    if not out.numel():
        return out
    check_sides("the images' size", source, shortest=1)

    taps = TAPS[interpolation]
    grid, tiles = plan_tiles(lengths["N"], height, width, _GPU_TILES[taps])
    with launching(images):
        _warp[grid](
            images,
            matrices.contiguous(),
            None if index is None else index.contiguous(),
            out,
            to_planar(images.stride()),
            to_planar(out.stride()),
            channels,
            *source,
            height,
            width,
            float(border_value),
            int(zero_point),
            lengths["N"],
            TAPS=taps,
            BORDER=border,
            # With few taps, a pixel's channels are read together to keep more loads in flight.
            UNROLL=channels if channels <= 4 and taps <= 2 else 1,
            WIDE=max(span(images), out.numel(), matrices.numel()) >= 1 << 30,
            **tiles,
            **EXACT,
        )
    return out


def _check_levels(dtype: torch.dtype, zero_point: int, border_value: float) -> None:
    if dtype.is_floating_point:
        if zero_point:
            raise ValueError(f"zero_point must be 0 for {dtype} images, not {zero_point}")
        return
    levels = torch.iinfo(dtype)
    if not levels.min <= zero_point <= levels.max:
        raise ValueError(f"zero_point must lie in [{levels.min}, {levels.max}] for {dtype} images, not {zero_point}")
    if not math.isfinite(border_value):
        raise ValueError(f"border_value must be finite for {dtype} images, not {border_value}")
