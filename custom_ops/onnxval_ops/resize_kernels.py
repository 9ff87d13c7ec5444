"""Resize's kernels. They see a tensor as [planes, rows, columns, inner], and read taps from tables.

A table of offsets or weights is [taps, outputs]. A program takes a run of a plane's outputs, looks their taps up once,
and applies them to several planes.
"""

import triton
import triton.language as tl

from onnxval_ops import resize_taps

LINEAR_ONE = tl.constexpr(1 << 2 * resize_taps.LINEAR_BITS)
ANTIALIAS_BITS = tl.constexpr(resize_taps.ANTIALIAS_BITS)


@triton.jit
def _locate(x: tl.tensor, y: tl.tensor, shape: tl.tuple, TILE: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """This program's planes in x, its outputs in y with their mask, and each output's row and column.

    Spare lanes repeat the last plane or output, so loads need no mask. Outputs come first in the tile: where reads are
    scattered, Triton lays a warp along the first axis.
    """
    planes, input_plane, rows, columns, inner = shape
    output_plane = tl.cast(rows, INDEX) * columns * inner
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(output_plane, TILE[1])
    plane = ((program // tiles).to(tl.int64) * TILE[0] + tl.arange(0, TILE[0]))[None, :]
    place = (program % tiles * TILE[1] + tl.arange(0, TILE[1]))[:, None]
    if len(TILE) > 2:
        place = tl.max_contiguous(place, [1, 1])
    target = y + plane * output_plane + place
    wanted = (plane < planes) & (place < output_plane)
    place = tl.minimum(place, output_plane - 1)
    source = x + tl.minimum(plane, planes - 1) * input_plane
    return source, place % inner, target, wanted, place // inner // columns, place // inner % columns


@triton.jit
def _store(target: tl.tensor, result: tl.tensor, wanted: tl.tensor) -> None:
    """Integers are clamped to their type's range, and truncated."""
    kind: tl.constexpr = target.dtype.element_ty
    if kind.is_int():
        result = tl.minimum(tl.maximum(result, kind.get_int_min_value()), kind.get_int_max_value())
    tl.store(target, result.to(kind), mask=wanted)


@triton.jit
def nearest(
    x: tl.tensor, y: tl.tensor, shape: tl.tuple, tables: tl.tuple, TILE: tl.constexpr, INDEX: tl.constexpr
) -> None:
    source, lane, target, wanted, row, column = _locate(x, y, shape, TILE, INDEX)
    row_offsets, _, column_offsets, _ = tables
    offset = tl.load(row_offsets + row) + tl.load(column_offsets + column) + lane
    tl.store(target, tl.load(source + offset), mask=wanted)


@triton.jit
def linear(
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    tables: tl.tuple,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    ROW_TAPS: tl.constexpr,
) -> None:
    """One flat sum of (wx·wy)·v. A volume's rows have four taps, and four more weights for the depth: (wx·wy·wz)·v."""
    source, lane, target, wanted, row, column = _locate(x, y, shape, TILE, INDEX)
    row_offsets, row_weights, column_offsets, column_weights = tables
    rows, columns = tl.cast(shape[2], INDEX), tl.cast(shape[3], INDEX)
    for i in tl.static_range(ROW_TAPS):
        start = tl.load(row_offsets + i * rows + row) + lane
        for j in tl.static_range(2):
            weight = tl.load(column_weights + j * columns + column) * tl.load(row_weights + i * rows + row)
            if ROW_TAPS == 4:
                weight *= tl.load(row_weights + (4 + i) * rows + row)
            term = weight * tl.load(source + (start + tl.load(column_offsets + j * columns + column))).to(weight.dtype)
            if i + j == 0:
                result = term
            else:
                result += term
    if result.dtype.is_int():
        result //= LINEAR_ONE
    _store(target, result, wanted)


@triton.jit
def cubic(
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    tables: tl.tuple,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Σ (r·wy)/Sy over rows r = Σ (wx/Sx)·v. The totals S are 1 unless weights outside the input were dropped."""
    source, lane, target, wanted, row, column = _locate(x, y, shape, TILE, INDEX)
    row_offsets, row_weights, column_offsets, column_weights = tables
    rows, columns = tl.cast(shape[2], INDEX), tl.cast(shape[3], INDEX)
    result = 0.0
    for i in tl.static_range(4):
        start = tl.load(row_offsets + i * rows + row) + lane
        along_row = 0.0
        for j in tl.static_range(4):
            weight = tl.load(column_weights + j * columns + column)
            if RENORMALIZE:
                weight = tl.div_rn(weight, tl.load(column_weights + 4 * columns + column))
            value = tl.load(source + (start + tl.load(column_offsets + j * columns + column)))
            along_row += weight * value.to(tl.float32)
        term = along_row * tl.load(row_weights + i * rows + row)
        result += tl.div_rn(term, tl.load(row_weights + 4 * rows + row)) if RENORMALIZE else term
    if y.dtype.element_ty.is_int():
        result = tl.floor(result + 0.5)
    _store(target, result, wanted)


@triton.jit
def antialias(
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    tables: tl.tuple,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    taps: tl.tensor,
) -> None:
    """A filter of any width along the columns, of which a plane has one row."""
    source, lane, target, wanted, _, column = _locate(x, y, shape, TILE, INDEX)
    offsets, weights = tables[2] + column, tables[3] + column
    result = tl.zeros(target.shape, weights.dtype.element_ty)
    tap = 0
    while tap < taps:
        weight = tl.load(weights)
        # The table is padded with zeros, which must not turn an infinity beyond the filter into NaN.
        result += weight * tl.load(source + (tl.load(offsets) + lane), mask=weight != 0, other=0).to(weight.dtype)
        offsets += shape[3]
        weights += shape[3]
        tap += 1
    if result.dtype.is_int():
        result = ((result >> (ANTIALIAS_BITS - 1)) + 1) >> 1  # to nearest
    _store(target, result, wanted)
