"""MatMul and Gemm in IEEE float32, never TF32.

Products are summed in short runs, and the runs by Kahan's method, so the error does not grow with the inner length.
"""

import math

import torch
import triton
import triton.language as tl

from onnxval_ops.dense import (
    FLOATS,
    add_compensated,
    broadcast_shape,
    check_like,
    expanded,
    stride_table,
    strided_offsets,
    tile,
    tile_grid,
    tile_indices,
    unspecialised,
)
from onnxval_ops.launch import EXACT, INTERPRETED, block_size, check_tensor, launching, output


def dot_tile(rows: int, columns: int, inner: int) -> tuple[tuple[int, int], int]:
    """A program's tile of the result, and how many products it sums in one run."""
    return tile(rows, columns, (32, 64)), block_size(inner, 64) if INTERPRETED else 16


@triton.jit
def add_product(total: tl.tensor, lost: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return add_compensated(total, tl.dot(a.to(tl.float32), b.to(tl.float32), lost, input_precision="ieee"))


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
    a_row: tl.tensor,
    a_column: tl.tensor,
    b_row: tl.tensor,
    b_column: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    batch, row, column = tile_indices(rows, columns, ROWS, COLUMNS)
    row, column = row[:, None], column[None, :]
    a_at, b_at, _ = strided_offsets(batch_strides, batch)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    lost = total
    start = batch * 0
    while start < inner:
        k = start + tl.arange(0, RUN)
        a = tl.load(a_ptr + a_at + row * a_row + k[None, :] * a_column, (row < rows) & (k[None, :] < inner), 0.0)
        b = tl.load(
            b_ptr + b_at + k[:, None] * b_row + column * b_column, (k[:, None] < inner) & (column < columns), 0.0
        )
        total, lost = add_product(total, lost, a, b)
        start += RUN
    live = (row < rows) & (column < columns)
    c = tl.load(c_ptr + row * c_row + column * c_column, live & (beta != 0), 0.0).to(tl.float32)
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
    if y.numel():
        a, b = a.expand(*batch, rows, inner), b.expand(*batch, inner, columns)
        block, run = dot_tile(rows, columns, inner)
        table = stride_table(batch, [a.stride(), b.stride()], y.device)
        strides = [stride for matrix in (a, b, c) for stride in matrix.stride()[-2:]]
        with launching(y):
            _matmul[tile_grid(rows, columns, block, math.prod(batch))](
                a, b, c, y, table, rows, columns, inner, *strides, alpha, beta, *block, run, **EXACT
            )
    return y
