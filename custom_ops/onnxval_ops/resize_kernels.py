"""Resize's kernels. They see a tensor as [planes, rows, columns, inner], and read taps from tables.

A table of indices or weights is [taps, outputs]. A program takes a run of a plane's outputs, looks their taps up once,
and applies them to several planes.
"""

import triton
import triton.language as tl

from onnxval_ops import resize_taps
from onnxval_ops.prefetch import prefetch_ahead

LINEAR_ONE = tl.constexpr(1 << 2 * resize_taps.LINEAR_BITS)
ANTIALIAS_BITS = tl.constexpr(resize_taps.ANTIALIAS_BITS)


@triton.jit
def _locate(x: tl.tensor, y: tl.tensor, shape: tl.tuple, TILE: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """This program's tile: where each lane starts reading, where it writes and whether, and its row and column.

    Spare lanes repeat the last plane or pixel, so loads need no mask. Outputs come first in the tile: where reads are
    scattered, Triton lays a warp along the first axis.
    """
    planes, input_plane, rows, columns, inner = shape
    pixels = tl.cast(rows, INDEX) * columns
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(pixels * inner, TILE[1])
    plane = ((program // tiles).to(tl.int64) * TILE[0] + tl.arange(0, TILE[0]))[None, :]
    place = (program % tiles * TILE[1] + tl.arange(0, TILE[1]))[:, None]
    pixel, channel = tl.minimum(place // inner, pixels - 1), place % inner
    source = x + tl.minimum(plane, planes - 1) * input_plane + channel
    target = y + plane * (pixels * inner) + (pixel * inner + channel)
    return source, target, (plane < planes) & (place < pixels * inner), pixel // columns, pixel % columns


@triton.jit
def _store(target: tl.tensor, result: tl.tensor, wanted: tl.tensor) -> None:
    """Integers are clamped to their type's range, and truncated."""
    kind: tl.constexpr = target.dtype.element_ty
    if kind.is_int():
        result = tl.minimum(tl.maximum(result, kind.get_int_min_value()), kind.get_int_max_value())
    tl.store(target, result.to(kind), mask=wanted)


@triton.jit
def nearest(
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    tables: tl.tuple,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    source, target, wanted, row, column = _locate(x, y, shape, TILE, INDEX)
    column_indices, _, row_starts, _ = tables
    if PREFETCH:
        prefetch_ahead(x, tl.cast(shape[0], INDEX) * shape[1])
    pixel = tl.load(row_starts + row) + tl.load(column_indices + column)
    tl.store(target, tl.load(source + pixel * shape[4]), mask=wanted)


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
    source, target, wanted, row, column = _locate(x, y, shape, TILE, INDEX)
    column_indices, column_weights, row_starts, row_weights = tables
    rows, columns = tl.cast(shape[2], INDEX), tl.cast(shape[3], INDEX)
    for i in tl.static_range(ROW_TAPS):
        for j in tl.static_range(2):
            row_tap, column_tap = i * rows + row, j * columns + column
            weight = tl.load(column_weights + column_tap) * tl.load(row_weights + row_tap)
            if ROW_TAPS == 4:
                weight *= tl.load(row_weights + 4 * rows + row_tap)
            pixel = tl.load(row_starts + row_tap) + tl.load(column_indices + column_tap)
            term = weight * tl.load(source + pixel * shape[4]).to(weight.dtype)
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
    DIVIDE: tl.constexpr,
) -> None:
    """Four taps along the columns, of which a plane has one row. With DIVIDE, each term is over a fifth weight."""
    source, target, wanted, _, column = _locate(x, y, shape, TILE, INDEX)
    indices, weights, columns = tables[0] + column, tables[1] + column, tl.cast(shape[3], INDEX)
    result = 0.0
    for i in tl.static_range(4):
        value = tl.load(source + tl.load(indices + i * columns) * shape[4])
        term = tl.load(weights + i * columns) * value.to(tl.float32)
        result += tl.div_rn(term, tl.load(weights + 4 * columns)) if DIVIDE else term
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
    """Any number of taps along the columns, of which a plane has one row."""
    source, target, wanted, _, column = _locate(x, y, shape, TILE, INDEX)
    indices, weights = tables[0] + column, tables[1] + column
    result = tl.zeros(target.shape, weights.dtype.element_ty)
    tap = 0
    while tap < taps:
        index, weight = tl.load(indices), tl.load(weights)
        result += weight * tl.load(source + index * shape[4], mask=index >= 0, other=0).to(weight.dtype)
        indices += shape[3]
        weights += shape[3]
        tap += 1
    if result.dtype.is_int():
        result = ((result >> (ANTIALIAS_BITS - 1)) + 1) >> 1  # to nearest
    _store(target, result, wanted)


@triton.jit
def _pair(pointer: tl.tensor) -> tl.tuple:
    """Two neighbouring floats in one load."""
    bits = tl.load(pointer.to(tl.pointer_type(tl.int64)))
    return bits.to(tl.int32).to(tl.float32, bitcast=True), (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def strips(
    x: tl.tensor,
    y: tl.tensor,
    shape: tl.tuple,
    tables: tl.tuple,
    WINDOWS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    INDEX: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDE: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    """`linear` with 2 TAPS, or both passes of `cubic` with 4, where neighbouring output rows share their input rows.

    A window is TAPS neighbours in `row_starts`, and gives the output rows from its entry in `first_rows` to the next:
    ROWS at most. `row_weights` is [windows, ROWS, TAPS], and `row_totals` [windows, ROWS]. Each lane takes one column
    of one plane through so many WINDOWS, and reads each of their rows once.
    """
    planes, input_plane, rows, columns, strips_in_plane = shape
    column_indices, column_weights, row_starts, first_rows, row_weights, row_totals = tables
    program = tl.program_id(0).to(INDEX)
    lane, window = program // strips_in_plane * LANES + tl.arange(0, LANES), program % strips_in_plane * WINDOWS
    plane, column = lane // columns, lane % columns
    source = x + tl.minimum(plane, planes - 1) * input_plane
    if PREFETCH:
        prefetch_ahead(x, tl.cast(planes, INDEX) * input_plane)
    sources: tl.tuple = ()
    across: tl.tuple = ()
    for i in tl.static_range(TAPS):
        sources += (source + tl.load(column_indices + i * columns + column),)
        across += (tl.load(column_weights + i * columns + column),)

    # Of each row, linear keeps the two pixels, and cubic the sum along the four.
    kept: tl.tuple = ()
    for j in tl.static_range(WINDOWS + TAPS - 1):
        start, along = tl.load(row_starts + window + j), 0.0
        for i in tl.static_range(TAPS):
            value = tl.load(sources[i] + start).to(tl.float32)
            if TAPS == 2:
                kept += (value,)
            else:
                along += across[i] * value
        if TAPS == 4:
            kept += (along,)

    firsts: tl.tuple = ()
    for j in tl.static_range(WINDOWS + 1):
        firsts += (tl.load(first_rows + window + j),)
    target, idle = y + (plane * rows * columns + column), tl.where(plane < planes, 0, ROWS)
    row_weights += window * ROWS * TAPS
    for j in tl.static_range(WINDOWS):
        for k in tl.static_range(ROWS):
            weights, result = row_weights + (j * ROWS + k) * TAPS, 0.0
            if TAPS == 2:
                down = _pair(weights)
                for i in tl.static_range(4):
                    term = (across[i % 2] * down[i // 2]) * kept[2 * j + i]
                    result = term if i == 0 else result + term
            else:
                down = _pair(weights) + _pair(weights + 2)
                for i in tl.static_range(4):
                    term = down[i] * kept[j + i]
                    result += tl.div_rn(term, tl.load(row_totals + (window + j) * ROWS + k)) if DIVIDE else term
                if y.dtype.element_ty.is_int():
                    result = tl.floor(result + 0.5)
            _store(target + (firsts[j] + k) * columns, result, idle < firsts[j + 1] - firsts[j] - k)
