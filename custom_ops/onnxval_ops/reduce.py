"""Reductions over any axes, and the passes along rows that Softmax and LayerNormalization share with them.

Sums and products accumulate in float64, and are rounded at the end.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from onnxval_ops.dense import FLOATS, INF, checked_axis, lanes, larger, row_tile, tile_grid, unspecialised
from onnxval_ops.launch import EXACT, check_choice, check_tensor, launching, output

KINDS = ("sum", "mean", "sum_square", "l1", "l2", "log_sum", "log_sum_exp", "max", "min", "prod")


@triton.jit
def row_indices(rows: tl.tensor, length: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows as a column, and how long each is: 0 past the last."""
    row = lanes(tl.program_id(0), ROWS)[:, None]
    return row, tl.where(row < rows, length, 0)


@triton.jit
def row_sum(
    starts: tl.tensor, ends: tl.tensor, length: tl.tensor, shift: tl.tensor, TERM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The float64 sum along each row of x − shift, or of its "square", "abs" or "exp"."""
    total = tl.full((starts.shape[0], COLUMNS), 0, tl.float64)
    done = tl.full((), 0, tl.int64)
    while done < length:
        column = done + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(starts + column, column < ends).to(tl.float64) - shift
        if TERM == "square":
            x = x * x
        elif TERM == "abs":
            x = tl.abs(x)
        elif TERM == "exp":
            x = tl.exp(x)
        total += tl.where(column < ends, x, 0.0)
        done += COLUMNS
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def row_max(
    starts: tl.tensor, ends: tl.tensor, length: tl.tensor, SIGN: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The largest SIGN·x along each row, or NaN if the row holds one."""
    best = tl.full((starts.shape[0], COLUMNS), -INF, tl.float32)
    done = tl.full((), 0, tl.int64)
    while done < length:
        column = done + tl.arange(0, COLUMNS)[None, :]
        best = larger(best, tl.load(starts + column, column < ends, -INF * SIGN).to(tl.float32) * SIGN)
        done += COLUMNS
    is_nan = best != best
    largest = tl.max(tl.where(is_nan, -INF, best), 1, keep_dims=True)
    return tl.where(tl.max(is_nan.to(tl.int32), 1, keep_dims=True) != 0, INF - INF, largest)


@triton.jit
def _row_product(starts: tl.tensor, ends: tl.tensor, length: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    product = tl.full((starts.shape[0], COLUMNS), 1, tl.float64)
    done = tl.full((), 0, tl.int64)
    while done < length:
        column = done + tl.arange(0, COLUMNS)[None, :]
        product *= tl.load(starts + column, column < ends, 1.0).to(tl.float64)
        done += COLUMNS
    # By halves: the interpreter runs a custom tl.reduce one element at a time.
    for _ in tl.static_range(tl.constexpr(COLUMNS).value.bit_length() - 1):
        even, odd = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
        product = even * odd
    return product


@unspecialised
def _reduce(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, ends = row_indices(rows, length, ROWS)
    starts = x_ptr + row * length
    if KIND == "max":
        y = row_max(starts, ends, length, 1.0, COLUMNS)
    elif KIND == "min":
        y = row_max(starts, ends, length, -1.0, COLUMNS) * -1.0
    elif KIND == "prod":
        y = _row_product(starts, ends, length, COLUMNS)
    elif KIND == "log_sum_exp":
        peak = row_max(starts, ends, length, 1.0, COLUMNS)
        peak = tl.where(tl.abs(peak) == INF, 0.0, peak)
        y = tl.log(row_sum(starts, ends, length, peak, "exp", COLUMNS)) + peak
    else:
        term: tl.constexpr = "square" if KIND == "sum_square" or KIND == "l2" else "abs" if KIND == "l1" else "x"
        y = row_sum(starts, ends, length, 0.0, term, COLUMNS)
        if KIND == "mean":
            y /= tl.maximum(length, 1).to(tl.float64)  # ORT's mean of nothing is 0
        elif KIND == "l2":
            y = tl.sqrt(y)
        elif KIND == "log_sum":
            y = tl.log(y)
    tl.store(y_ptr + row, y.to(tl.float32), row < rows)


def launch_on_rows(kernel: Any, x: torch.Tensor, first_axis: int, *arguments: object, **constants: object) -> None:
    """Run `kernel(x, *arguments, rows, length, ...)`, where a row is x's axes from `first_axis` on, made contiguous."""
    rows, length = math.prod(x.shape[:first_axis]), math.prod(x.shape[first_axis:])
    if rows:
        block = row_tile(rows, length)
        with launching(x):
            kernel[tile_grid(rows, 1, block)](
                x.contiguous(), *arguments, rows, length, ROWS=block[0], COLUMNS=block[1], **constants, **EXACT
            )


def reduce(kind: str, x: torch.Tensor, axes: Sequence[int] | None = None, *, keepdims: bool = True) -> torch.Tensor:
    """One of KINDS over `axes`: all of them if None, none if empty. Reducing no elements gives the identity."""
    check_choice("kind", kind, KINDS)
    check_tensor("x", x, FLOATS)
    reduced = sorted(range(x.ndim) if axes is None else {checked_axis(x, axis) for axis in axes})
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    shape = [length if axis in kept else 1 for axis, length in enumerate(x.shape) if keepdims or axis in kept]
    y = output(None, shape, x.dtype, x)
    launch_on_rows(_reduce, x.permute([*kept, *reduced]), len(kept), y, KIND=kind)
    return y
