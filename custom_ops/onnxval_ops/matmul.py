"""MatMul and Gemm in IEEE float32, never TF32: see `onnxval_ops.dot`."""

import math

import torch
import triton.language as tl

from onnxval_ops import dot
from onnxval_ops.dense import (
    FLOATS,
    broadcast_shape,
    check_like,
    expanded,
    stride_table,
    strided_offsets,
    tile_grid,
    tile_indices,
    unspecialised,
)
from onnxval_ops.dot import add_product
from onnxval_ops.launch import EXACT, check_tensor, index_type, launching, output, span


@unspecialised
def _matmul(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    y_ptr: tl.tensor,
    batch_strides: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inner: tl.tensor,
    part: tl.tensor,  # products that one program sums
    count: tl.tensor,
    a_row: tl.tensor,
    a_column: tl.tensor,
    b_row: tl.tensor,
    b_column: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    A_BY_ROW: tl.constexpr,  # whether its rows are contiguous, which Triton must know to lay its warps along them
    B_BY_ROW: tl.constexpr,
) -> None:
    batch, row, column = tile_indices(rows, columns, ROWS, COLUMNS, INDEX)
    row, column = row[:, None], column[None, :]
    a_step, b_step = 1 if A_BY_ROW else a_column, 1 if B_BY_ROW else b_column
    a_at, b_at, _ = strided_offsets(batch_strides, batch)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    lost = total
    start = tl.program_id(1).to(INDEX) * part
    end = start + tl.minimum(part, inner - start)
    while start < end:
        k = start + tl.arange(0, RUN)
        a = tl.load(a_ptr + a_at + row * a_row + k[None, :] * a_step, (row < rows) & (k[None, :] < inner), 0.0)
        b = tl.load(b_ptr + b_at + k[:, None] * b_row + column * b_step, (k[:, None] < inner) & (column < columns), 0.0)
        total, lost = add_product(total, lost, a, b)
        start += RUN
    live = (row < rows) & (column < columns)
    c = tl.load(c_ptr + row * c_row + column * c_column, live & (beta != 0), 0.0).to(tl.float32)
    y_ptr += tl.program_id(1).to(INDEX) * count
    tl.store(y_ptr + (batch * rows + row) * columns + column, total * alpha + c * beta, live)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """As `numpy.matmul`: leading axes broadcast, and a vector counts as one row of `a` or one column of `b`."""
    check_tensor("a", a, FLOATS)
    check_like(a, "b", b)
    if not a.ndim or not b.ndim:
        raise ValueError("a and b must have at least one axis")
    y = _launch(a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None], None, 1.0, 0.0)
    y = y if a.ndim > 1 else y.squeeze(-2)
    return y if b.ndim > 1 else y.squeeze(-1)


def gemm(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0
) -> torch.Tensor:
    """alpha·a·b + beta·c. Transpose by passing `a.T`, which copies nothing. With beta 0, c is not read."""
    check_tensor("a", a, FLOATS, ("M", "K"))
    check_like(a, "b", b, ("K", "N"))
    if c is not None:
        check_like(a, "c", c)
    return _launch(a, b, c, float(alpha), 0.0 if c is None else float(beta))


def _launch(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor | None, alpha: float, beta: float) -> torch.Tensor:
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if b.shape[-2] != inner:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}: the inner lengths differ")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    y = output(None, (*batch, rows, columns), a.dtype, a)
    c = y if c is None else expanded("c", c, y.shape)
    if not y.numel():
        return y
    a, b = a.expand(*batch, rows, inner), b.expand(*batch, inner, columns)
    division = dot.divide(rows, columns, inner)
    parts = dot.new_parts(y, division)
    grid = *tile_grid(rows, columns, division.tile, math.prod(batch)), division.parts
    tensors = a, b, c, parts, stride_table(batch, [a.stride(), b.stride()], y.device)
    sizes = rows, columns, inner, division.part * division.run, y.numel()
    strides = [stride for matrix in (a, b, c) for stride in matrix.stride()[-2:]]
    factors = (alpha, beta) if parts is y else (1.0, 0.0)
    constants = index_type(inner, *map(span, (a, b, c, parts))), *division.tile, division.run
    with launching(y):
        _matmul[grid](
            *tensors,
            *sizes,
            *strides,
            *factors,
            *constants,
            a.stride(-1) == 1,
            b.stride(-1) == 1,
            **dot.OPTIONS,
            **EXACT,
        )
        if parts is not y:
            dot.add_parts(parts, y, c, alpha, beta)
    return y
